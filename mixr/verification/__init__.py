"""Check a program against the reference, and find what is wrong with one that fails."""

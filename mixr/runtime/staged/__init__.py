"""A program with control flow runs in stages, each an ordinary program, which a driver calls in turn."""

"""Verification checks a program against the reference, and diagnoses one that fails."""

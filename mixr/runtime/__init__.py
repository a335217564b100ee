"""Compiled programs, and the devices that run their launch plans."""

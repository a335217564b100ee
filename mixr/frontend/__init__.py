"""Readers: from a file to a checked module."""

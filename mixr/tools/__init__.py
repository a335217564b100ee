"""Each command is a thin layer over the library."""

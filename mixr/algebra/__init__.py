"""This package has index and scalar expressions, and the kernel specs made of them. It uses no xDSL."""

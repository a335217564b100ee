"""The compiler's driver: from a source to a program, by way of the cache."""

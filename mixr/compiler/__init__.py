"""The compiler's driver takes a source to a program, by way of the cache."""

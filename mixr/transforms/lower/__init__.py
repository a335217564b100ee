"""Passes from `kernel` ops down: scheduling, expansion of math, and memory planning."""

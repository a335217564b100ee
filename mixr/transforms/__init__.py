"""Rewrite patterns, the passes made of them, and the pipelines made of passes."""

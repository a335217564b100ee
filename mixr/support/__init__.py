"""Plumbing that every layer uses: errors, files, limits, memory, progress and worker processes."""

"""Every layer uses this plumbing: errors, files, limits, memory, progress and worker processes."""

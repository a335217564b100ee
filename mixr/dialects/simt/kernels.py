"""A kernel function: its attributes, and the rules that hold for its body as a whole."""

THREADS = "simt.threads"
SCRATCH_BYTES = "simt.scratch_bytes"
FACTS = {name: f"simt.{name}" for name in ("config", "operations", "bytes", "unit")}
"""The attributes that only reports use: a kernel's schedule, and the least work that it must do."""

"""The CPU device runs launch plans as compiled host code."""

"""The autotuner times each kernel's candidate schedules, and keeps the fastest correct one."""

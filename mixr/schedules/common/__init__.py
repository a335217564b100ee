"""These modules hold the parts of schedules that the CPU and the GPUs share."""

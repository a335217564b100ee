"""The parts of schedules that GPUs and CPUs share."""

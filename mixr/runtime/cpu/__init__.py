"""Run plans as compiled host code."""

"""What each op means, in NumPy and float64. It shares no code with the lowering."""

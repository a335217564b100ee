"""A call of a checked loop nest has a state: a block of zeroed memory, with these fields at these bytes."""

BUDGET = 0
"""The caller puts here how many bytes the nest may allocate."""
STOP = 8
"""The nest returns soon after this becomes nonzero."""
REPORT, REPORT_BYTES = 16, 1008
"""An error's location and message stand here, with a newline between them."""
ALLOCATIONS = REPORT + REPORT_BYTES
"""From here, each allocating op has the address and the size of the memory that it holds."""

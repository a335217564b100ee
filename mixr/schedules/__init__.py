"""How one kernel form becomes a loop nest."""

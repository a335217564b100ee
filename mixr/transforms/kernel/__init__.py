"""Rewrite patterns on `kernel` ops. docs/kernel.md shows each with its IR.

Each is a function from specs to specs, with a pattern and a pass around it. Fusion and the schedules
call the same functions on the specs that they hold, which spares them a trip through the IR.
"""

"""Build `simt` IR from Python expressions.

A `Value` is a thread's array of registers, with named axes. Operands broadcast by name, so
`scores - scores.reduce(max, columns)` reads as math. Indices are expressions over `RegisterAxis`
axes, which are unrolled now, and over variables bound to values, which are known at run time.

`Builder` has a typed method for each `simt` op. Its parts are in this package's modules, by job.
"""

from mixr.schedules.builder.amd import AmdBuilder
from mixr.schedules.builder.axes import (
    Axes,
    RegisterAxis,
    enumerate_coordinates,
    flatten_coordinates,
    sort_axes,
    split_static,
)
from mixr.schedules.builder.cpu import CpuBuilder
from mixr.schedules.builder.indices import Address, Index
from mixr.schedules.builder.nvidia import NvidiaBuilder
from mixr.schedules.builder.rounding import (
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from mixr.schedules.builder.value import IterArg, Value

__all__ = [
    "Address",
    "Axes",
    "Builder",
    "Index",
    "IterArg",
    "RegisterAxis",
    "Value",
    "ceil_div",
    "enumerate_coordinates",
    "flatten_coordinates",
    "next_power_of_two",
    "previous_power_of_two",
    "round_up",
    "sort_axes",
    "split_static",
]


class Builder(NvidiaBuilder, AmdBuilder, CpuBuilder):
    """Builds the body of one kernel. The verifier refuses ops that the kernel's target lacks."""

"""Find the states of an unrolled recurrence, which must be stored for a compile to stay linear.

A state is needed both by the next step and by its own step's result. If each of those computed it
again, every step would repeat all the steps before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.control import STEP
from mixr.dialects.interfaces import OwnKernel
from mixr.transforms.fuse.structure import find_forks

MAX_REPEATED_STEPS = 2
"""So many forks in a row may be computed again. Each later one is a state."""


@dataclass(frozen=True)
class Recurrences:
    states: set[SSAValue] = field(default_factory=set)
    carried: set[SSAValue] = field(default_factory=set)
    """A later state is made from these with no product between, as from an LSTM's cell."""
    results: set[SSAValue] = field(default_factory=set)
    """If the function is one step of a loop, it gives these states."""


def find_recurrences(function: FuncOp, ops: Sequence[mx.TensorOp]) -> Recurrences:
    forks, found = find_forks(ops), Recurrences()
    if STEP in function.attributes and (last := function.body.block.last_op):
        found.results.update(last.operands)
    steps = [op for op in ops if not isinstance(op, mx.ContractionOp | OwnKernel)]
    depths: dict[SSAValue, int] = {}
    for op in steps:
        depth = max((depths.get(value, 0) for value in op.operands), default=0)
        depths[op.result] = depth + 1 if op.result in forks else depth
        if op.result in forks and depth >= MAX_REPEATED_STEPS:
            found.states.add(op.result)
    for op in reversed(steps):
        if op.result in found.states or op.result in found.carried:
            found.carried.update(op.operands)
    return found

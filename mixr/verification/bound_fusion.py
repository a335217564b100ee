"""Report the kernels of a symbolic graph at given sizes.

Fusing the specialized graph could give other kernels than those that run, since fusion decides by
typical sizes and simplifies an axis of length 1. So it is the report that is specialized.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.dialects.migraphx import Shaped
from mixr.transforms.fuse.buffers import Buffer, BufferWindow, Version
from mixr.transforms.fuse.report import FusedKernel, FusionReport
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.graph.specialize import specialize_function


class BoundFusionReport(FusionReport):
    """Its groups are those of a symbolic report that have something to do at these sizes."""

    def __init__(self, symbolic: FusionReport, values: sizes.Values):
        self._symbolic = symbolic
        self.function = specialize_graph(symbolic.function, values)
        moved = pair_values(symbolic.function, self.function)

        def evaluate(each: Sequence[int]) -> tuple[int, ...]:
            return tuple(sizes.substitute(n, values) for n in each)

        @cache
        def bind(old: Buffer) -> Buffer:
            type = Shaped.of(evaluate(old.type.shape), old.type.dtype, evaluate(old.type.strides))
            new = replace(old, type=type, value=None if old.value is None else moved[old.value])
            if isinstance(old, BufferWindow):
                return replace(new, around=bind(old.around), origin=evaluate(old.origin))
            if isinstance(old, Version):
                return replace(
                    new,
                    around=bind(old.around),
                    first=sizes.substitute(old.first, values),
                    history=tuple(map(bind, old.history)),
                    updates=None if old.updates is None else moved[old.updates],
                )
            return new

        self._running = [
            x for x in symbolic.groups if 0 not in evaluate([a.extent for a in x.spec.axes])
        ]
        self.groups: list[FusedKernel] = []
        for number, group in enumerate(self._running):
            ops: list[Any] = [moved[op.result].owner for op in group.ops]
            reads, writes = [*map(bind, group.reads)], [*map(bind, group.writes)]
            self.groups.append(FusedKernel(number, group.spec, reads, writes, ops))
        self.results = [*map(bind, symbolic.results)]
        self.overwritten = {bind(x): bind(first) for x, first in symbolic.overwritten.items()}
        self.allocated = [*map(bind, symbolic.allocated)]

    def explain_boundaries(self, group: FusedKernel, launches: Sequence[int]) -> Iterator[str]:
        """A kernel that does not run at these sizes is named by the launch before it."""
        numbers = {each.number: launch for each, launch in zip(self._running, launches)}
        every = [0]
        for each in self._symbolic.groups:
            every.append(numbers.get(each.number, every[-1]))
        return self._symbolic.explain_boundaries(self._running[group.number], every[1:])


def specialize_graph(function: FuncOp, values: sizes.Values) -> FuncOp:
    """Return a copy of a graph with its calls inlined, and with numbers for its symbols."""
    specialize_function(copy := isolate_function(function)[1], values)
    return copy


def pair_values(graph: FuncOp, copy: FuncOp) -> dict[SSAValue, SSAValue]:
    """Return the value of a copy, which may be specialized, for each value of a graph without calls."""

    def list_values(function: FuncOp) -> list[SSAValue]:
        return [*function.args, *(result for op in function.body.ops for result in op.results)]

    return dict(zip(list_values(graph), list_values(copy), strict=True))

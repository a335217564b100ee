"""Copy boxes of an operand to where a register tile reads them: converted, padded and in order."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, RangeCheck, linearize, simplify_predicate
from mixr.algebra.kernel_spec import find_main_load, measure_step
from mixr.algebra.scalar import Scalar, find_loads
from mixr.dialects import host
from mixr.dtypes import DType
from mixr.schedules.builder import (
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    previous_power_of_two,
    round_up,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import LINE_BYTES, Core
from mixr.schedules.cpu.boxes import Group, Span, flat, indices_of, joined

SQUARE = 8
"""The side of a tile that is transposed in registers."""

Local = Mapping[Group, Expr]
"""Positions from the start of a box."""
Right = Callable[[Local, Expr], Value]
"""Reads a right operand's factors, by depth and column."""


def distance(operand: Scalar, group: Group) -> float:
    """Between neighbours along a group, in the memory that matters most."""
    load = find_main_load(operand)
    return (measure_step(load.offset, group[-1]) if load and group else 0) or math.inf


def is_constant(operand: Scalar) -> bool:
    return all(host.is_constant(load.buffer) for load in find_loads([operand]))


def in_memory_order(box: Sequence[Span], operand: Scalar) -> list[Span]:
    return sorted(box, key=lambda span: -distance(operand, span.group))


def copy(
    core: Core,
    operand: Scalar,
    point: Point,
    box: Sequence[Span],
    write: Callable[[Local, Value], None],
    widest: int,
    together: tuple[Group, int] | None = None,
) -> None:
    """With zeros past the operand's ends. The last span is the inner one where it is written.

    Vectors along it have at most `widest` elements. `together` names a group along which aligned
    runs of some length move as one.
    """
    b, order = core.b, in_memory_order(box, operand)
    read = next((s for s in reversed(order) if s.size > 1), box[-1])
    transposes = read is not box[-1] and distance(operand, read.group) <= 2
    wanted = {box[-1].group: widest}
    if transposes:
        wanted = {read.group: SQUARE, box[-1].group: min(SQUARE, widest)}
    local, ends = dict[Group, Expr](), list[RangeCheck]()
    with ExitStack() as loops:
        for number, span in enumerate(order):
            width = min(wanted.get(span.group, 1), previous_power_of_two(span.size))
            if together and span.group == together[0]:
                width = max(math.gcd(width, span.size), together[1])
            first = loops.enter_context(b.loop(ceil_div(span.size, width))) * width
            if span.size % width:
                first = b.bind_variable(
                    b.index(first).min(span.size - width), span.size - width + 1
                )
            local[span.group] = first + RegisterAxis(f"z{number}", width).expr
            point = point.along(span.group, span.start + local[span.group])
            ends.append(RangeCheck(span.start + local[span.group], span.extent))
        write(local, core.padded(operand, point, simplify_predicate(ends)))


def in_place(
    core: Core, operand: Scalar, point: Point, depth: Sequence[Span], columns: Span
) -> Right:
    """Reads a right operand where it is, for when each factor is used just once."""

    def read(at: Local, column: Expr) -> Value:
        here = point.along(columns.group, columns.start + column)
        for span in depth:
            limits, here = here.limits, here.along(span.group, span.start + at[span.group])
            if not core.b.axes_of(at[span.group]):  # Loops stay inside, but a dot's few may not.
                here = replace(here, limits=limits)
        return core.padded(operand, here, here.inside)

    return read


@dataclass(frozen=True)
class Patch:
    """A box in scratch memory, row-major."""

    core: Core
    memory: SSAValue
    groups: tuple[Group, ...]
    strides: tuple[int, ...]

    @staticmethod
    def new(core: Core, dtype: DType, box: Sequence[Span]) -> "Patch":
        lanes, strides = core.cpu.vector_bytes // dtype.bytes, [1]
        for span in reversed(box):
            stride = strides[0] * span.size
            stride = round_up(stride, lanes) if strides[0] < stride > lanes else stride
            # Lines that are a multiple of this apart would crowd a few sets of the cache.
            strides.insert(
                0, stride + LINE_BYTES // dtype.bytes * (stride * dtype.bytes % 2048 == 0)
            )
        memory = core.b.allocate_scratch(dtype, strides[0])
        return Patch(core, memory, tuple(span.group for span in box), tuple(strides[1:]))

    @staticmethod
    def of(core: Core, operand: Scalar, point: Point, box: Sequence[Span]) -> "Patch":
        patch = Patch.new(core, operand.type, box)
        copy(core, operand, point, box, patch.__setitem__, core.cpu.vector_bytes // 2)
        return patch

    def _offset(self, at: Local) -> Expr:
        return linearize([at[group] for group in self.groups], self.strides)

    def __getitem__(self, at: Local) -> Value:
        return self.core.memory.load(self.memory, self._offset(at))

    def __setitem__(self, at: Local, value: Value) -> None:
        self.core.memory.store(value, self.memory, self._offset(at))


@dataclass(frozen=True)
class Panels:
    """A right operand from `start` on, in panels of `width` columns. Each is read straight through.

    `together` steps of the last depth span lie side by side, for a dot instruction.
    """

    core: Core
    memory: SSAValue
    start: Expr
    depth: Sequence[Span]
    width: int
    together: int = 1

    def _offset(self, deep: Expr, column: Expr) -> Expr:
        length, width, n = math.prod(span.size for span in self.depth), self.width, self.together
        line = column // width * (length // n) + deep // n
        return self.start + (line * width + column % width) * n + deep % n

    def position(self, at: Local) -> Expr:
        return flat(self.depth, [at[span.group] for span in self.depth])

    def load(self, at: Local, column: Expr) -> Value:
        return self.core.memory.load(self.memory, self._offset(self.position(at), column))

    def store(self, deep: Expr, column: Expr, value: Value) -> None:
        self.core.memory.store(value, self.memory, self._offset(deep, column))

    def pack(self, operand: Scalar, point: Point, columns: Span) -> None:
        box = joined(self.depth, indices_of(operand))
        together = (box[-1].group, self.together) if self.together > 1 else None

        def write(at: Local, value: Value) -> None:
            self.store(flat(box, [at[span.group] for span in box]), at[columns.group], value)

        widest = math.gcd(self.width, self.core.cpu.vector_bytes // 2)
        copy(self.core, operand, point, [*box, columns], write, widest, together)


class Totals:
    """Sums in scratch memory, by row and column. There is room for vectors that overhang."""

    def __init__(self, core: Core, dtype: DType, rows: int, columns: int):
        # An odd number of lines a row keeps a column from crowding one set of the cache.
        self.memory, self.stride = core.memory, round_up(columns, 32) + 16
        self.scratch = core.b.allocate_scratch(dtype, (rows + 2 * SQUARE) * self.stride)

    def load(self, row: Expr, column: Expr) -> Value:
        return self.memory.load(self.scratch, row * self.stride + column)

    def store(self, row: Expr, column: Expr, value: Value) -> None:
        self.memory.store(value, self.scratch, row * self.stride + column)

    def add(self, first: Expr, columns: Sequence[Expr], sums: list[list[Value]], k: Expr) -> None:
        """A tile's sums over block `k` of the depth. Summing each apart keeps long sums accurate."""
        b = self.memory.b
        cells = {
            (first + r, column): IterArg(value)
            for r, row in enumerate(sums)
            for column, value in zip(columns, row)
        }
        if k.terms:
            with b.if_then(b.index(k) > 0, list(cells.values())):
                for place, cell in cells.items():
                    cell.value += self.load(*place)
        for place, cell in cells.items():
            self.store(*place, cell.value)

"""This module does cache blocking: it cuts a kernel's axes into the boxes that tasks and caches hold.

Neighbouring axes that every index walks through with one stride are merged into a group, so the
(n, h, w) of a 1x1 NHWC convolution are one long m. A span is a range of one group, and a box is a
list of spans. A grid of 96x256 blocks over a 1000x1000 matrix has 11x4 boxes, the last of which overhang.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.convolution import ConvAxis
from mixr.algebra.guards import find_support
from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    Var,
    delinearize,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
)
from mixr.algebra.kernel_spec import find_main_load, measure_step
from mixr.algebra.scalar import Apply, Constant, InRange, Scalar
from mixr.schedules.builder import Builder, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point

TASK_ELEMENTS = 1 << 14
"""A task that only streams memory takes about so many elements, to pay for handing it to a thread."""

AxisGroup = tuple[Var, ...]
"""A group is some axes that one loop counts through, in row-major order."""
BoxPosition = Mapping[AxisGroup, Expr]
"""This is a position along each group, from the start of a box."""


def list_indices(*roots: Scalar) -> list[Expr]:
    """List the offsets and the checked indices in some expressions."""
    return [index for node in scalar.walk(roots) for index in node.indices]


def has_uniform_stride(group: AxisGroup, indices: Iterable[Expr]) -> bool:
    """Tell whether each index moves by the same step all through a group."""
    flat = Var("flat", num_points(group))
    at = delinearize_onto(flat.expr, group)
    return all(index.substitute(at).stride(flat) is not None for index in indices)


def find_padding(value: Scalar) -> tuple[Predicate, float]:
    """Return a predicate, and the constant that an expression is where that is false."""
    match value:
        case Apply(op="arith.select", operands=[InRange() as inside, _, Constant() as fill]):
            return inside.predicate, fill.value
        case _:
            return find_support(value), 0


def measure_stride(operand: Scalar, group: AxisGroup) -> float:
    """Return the stride of an operand's main load along a group, or infinity if it does not move."""
    load = find_main_load(operand)
    if load is None or not group:
        return math.inf
    return measure_step(load.offset, group[-1]) or math.inf


def merge_axes(
    axes: Sequence[Var], indices: Sequence[Expr], keep_apart: Collection[Var] = ()
) -> list[AxisGroup]:
    """Merge neighbouring axes into the fewest groups along which the indices have uniform strides."""
    if not axes:
        return [()]
    groups: list[AxisGroup] = [(axes[-1],)]
    for axis in reversed(axes[:-1]):
        merged = axis, *groups[0]
        if all(each not in keep_apart for each in merged) and has_uniform_stride(merged, indices):
            groups[0] = merged
        else:
            groups.insert(0, (axis,))
    return groups


def choose_block_size(length: int, limit: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal blocks of about `limit` or less that cover a length.

    A length of 300 with a limit of 256 gives 150, and so no block is nearly empty.
    """
    blocks = ceil_div(length, round_up(limit, multiple))
    return round_up(ceil_div(length, blocks), multiple)


def find_power_of_two_factor(n: int) -> int:
    """Return the largest power of two that divides n."""
    return n & -n


@dataclass(frozen=True)
class Span:
    """A span is `size` positions of a group from `start` on. The last one may overhang the group."""

    group: AxisGroup
    size: int
    start: Expr = ZERO
    unused: Expr = ZERO
    """Loops leave out so many of the group's last positions, which a phase's filter lacks."""

    @property
    def extent(self) -> int:
        """The whole group has so many positions."""
        return num_points(self.group)

    @property
    def min_count(self) -> int:
        """At least so many positions are in bounds, wherever the span starts."""
        return min(self.size, self.extent - (self.start + self.unused).bounds[1])

    def count_in_bounds(self, b: Builder) -> Value | int:
        """Count the positions that are in bounds: at compile time if possible."""
        if self.min_count < self.size and (self.start + self.unused).terms:
            return b.index(self.extent - self.start - self.unused).min(self.size)
        return self.min_count

    def has_remainder(self, step: int) -> bool:
        """Tell whether whole steps may fail to cover exactly the positions that are in bounds."""
        return self.size % step != 0 or self.min_count % step != 0


@dataclass(frozen=True)
class BlockGrid:
    """A grid cuts some groups into equal boxes, with one size for each group."""

    groups: tuple[AxisGroup, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def fit(
        groups: Sequence[AxisGroup],
        limit: int,
        multiple: int = 1,
        preferred: Collection[AxisGroup] = (),
    ) -> "BlockGrid":
        """Choose boxes of about `limit` positions.

        The `preferred` groups are kept whole first, and then the inner ones. The size in the
        innermost group is a `multiple`, unless that group is whole.
        """
        sizes: dict[AxisGroup, int] = {}
        for group in sorted(reversed(groups), key=lambda group: group not in preferred):
            extent = num_points(group)
            unit = multiple if group == groups[-1] else 1
            sizes[group] = min(extent, choose_block_size(extent, max(limit, 1), unit))
            limit //= extent
        return BlockGrid(tuple(groups), tuple(sizes[group] for group in groups))

    @property
    def shape(self) -> list[int]:
        """The grid has so many boxes along each group."""
        return [ceil_div(num_points(group), size) for group, size in zip(self.groups, self.sizes)]

    @property
    def count(self) -> int:
        """The grid has so many boxes in all."""
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """One box has so many positions."""
        return math.prod(self.sizes)

    def locate_box(self, number: Expr) -> list[Span]:
        """Return the box with this number, in row-major order."""
        coordinates = delinearize(number, self.shape)
        return [
            Span(group, size, coordinate * size)
            for group, size, coordinate in zip(self.groups, self.sizes, coordinates)
        ]


def merge_spans(box: Sequence[Span], indices: Sequence[Expr]) -> list[Span]:
    """Merge each span that covers its whole group into the one outside it, if the indices allow."""
    spans = [box[-1]]
    for outer in reversed(box[:-1]):
        inner = spans[0]
        group = outer.group + inner.group
        is_whole = inner.size == inner.extent and inner.start == ZERO
        if is_whole and has_uniform_stride(group, indices):
            spans[0] = Span(group, outer.size * inner.size, outer.start * inner.size)
        else:
            spans.insert(0, outer)
    return spans


def sort_by_stride(box: Sequence[Span], operand: Scalar) -> list[Span]:
    """Sort a box's spans from outermost to innermost in an operand's memory."""
    return sorted(box, key=lambda span: -measure_stride(operand, span.group))


def linearize_in_box(box: Sequence[Span], at: BoxPosition) -> Expr:
    """Return the number of a position in a box, in row-major order."""
    strides = packed_strides([span.size for span in box])
    return linearize([at[span.group] for span in box], strides)


def locate_in_box(point: Point, box: Sequence[Span], number: Expr) -> Point:
    """Move a point to the position that has this number in a box."""
    for span, position in zip(box, delinearize(number, [span.size for span in box])):
        point = point.along(span.group, span.start + position)
    return point


def locate_patch(axis: ConvAxis, rows: Span, taps: Span) -> Span:
    """Return the span of pixels that some rows and taps of a convolution read."""
    start = axis.locate_pixel(rows.start, taps.start, axis.tap.extent - taps.size + 1)
    return Span((axis.pixel,), axis.count_pixels(rows.size, taps.size), start)

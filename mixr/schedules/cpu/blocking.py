"""This module does cache blocking: it cuts a kernel's axes into the boxes that tasks and caches hold.

Neighbouring axes that every index walks through with one stride are merged into a group, so the
(n, h, w) of a 1x1 NHWC convolution are one long m. A span is a range of one group, and a box is a
list of spans. A grid of 96x256 blocks over a 1000x1000 matrix has 11x4 boxes, the last of which overhang.

A group's length may be symbolic. Its blocks still have a static size, for which scratch memory is laid
out. Only their number, and how much of each is in bounds, are left to run time.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mixr.algebra import scalar, sizes
from mixr.algebra.convolution import ConvAxis
from mixr.algebra.guards import find_support
from mixr.algebra.hints import find_upper_bound, hint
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
from mixr.algebra.scalar import Apply, Constant, InRange, Load, Scalar
from mixr.schedules.builder import Builder, Value, ceil_div, round_up

TASK_ELEMENTS = 1 << 14
"""A task that only streams memory takes about so many elements, to pay for handing it to a thread."""
MIN_TYPICAL_LENGTH = 8
"""A block that should hold a whole symbolic length is sized as if that were at least so long."""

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

    A length of 300 with a limit of 256 gives 150, and so no block is nearly empty. A symbolic length
    gets the limit, unless it is always shorter.
    """
    if sizes.is_symbolic(length):
        return round_up(min(limit, find_upper_bound(length) or limit), multiple)
    blocks = ceil_div(length, round_up(limit, multiple))
    return round_up(ceil_div(length, blocks), multiple)


def add_headroom(typical: int) -> int:
    """Return a block size that holds a symbolic length whole while it is near its typical value."""
    return max(typical, MIN_TYPICAL_LENGTH) * 3 // 2


def count_blocks(length: int, size: int) -> int:
    """Count the blocks that cover a length. Both may be symbolic."""
    if not sizes.is_symbolic(length, size):
        return ceil_div(length, size)
    if sizes.is_symbolic(size):
        return (length - 1) // size + 1
    most = find_upper_bound(length)
    return 1 if most is not None and most <= size else ceil_div(length, size)


def find_power_of_two_factor(n: int) -> int:
    """Return the largest power of two that is known to divide n."""
    n = sizes.find_multiple(n)
    return n & -n


@dataclass(frozen=True)
class Span:
    """A span is `size` positions of a group from `start` on. The last one may overhang the group."""

    group: AxisGroup
    size: int
    start: Expr = ZERO
    unused: Expr = ZERO
    """Loops leave out so many of the group's last positions, which a phase's filter lacks."""
    count: Value | None = None
    """If this is set, the span ends after so many positions, which is from 1 to `size`."""

    @property
    def extent(self) -> int:
        """The whole group has so many positions."""
        return num_points(self.group)

    @property
    def is_symbolic(self) -> bool:
        """This holds if a symbolic size decides how many positions are in bounds."""
        return self.count is not None or sizes.is_symbolic(self.size, self._min_left)

    @property
    def _min_left(self) -> int:
        return self.extent - (self.start + self.unused).bounds[1]

    @property
    def _count_factor(self) -> int:
        """This number always divides the count of the positions that are in bounds."""
        factors = map(sizes.find_multiple, (self.size, self.extent))
        return math.gcd(*factors, (self.start + self.unused).alignment)

    @property
    def min_count(self) -> int:
        """At least so many positions are in bounds, wherever the span starts. It is a number."""
        if not self.is_symbolic:
            return min(self.size, self._min_left)
        # A span starts within its group, so only `unused` can leave it empty.
        return self._count_factor if self.unused == ZERO else 0

    def count_in_bounds(self, b: Builder) -> Value | int:
        """Count the positions that are in bounds: at compile time if possible."""
        if self.is_symbolic:
            left = b.index(self.extent - self.start - self.unused)
            return left.min(self.size if self.count is None else self.count)
        if self.min_count < self.size and (self.start + self.unused).terms:
            return b.index(self.extent - self.start - self.unused).min(self.size)
        return self.min_count

    def has_remainder(self, step: int) -> bool:
        """Tell whether whole steps may fail to cover exactly the positions that are in bounds."""
        if self.is_symbolic:
            return self._count_factor % step != 0
        return self.size % step != 0 or self.min_count % step != 0

    def round_count(self, b: Builder, multiple: int) -> "Span":
        """End a symbolic span after the whole steps that cover what is in bounds. They must fit."""
        if not self.is_symbolic:
            return self
        count = self.count_in_bounds(b)
        assert isinstance(count, Value)
        if self.has_remainder(multiple):
            count = b.apply("arith.divui", count + (multiple - 1), multiple) * multiple
        return replace(self, count=count)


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
        innermost group is a `multiple`, unless that group is whole. A symbolic group is never
        whole for certain: it gets room for somewhat more than its typical length.
        """
        chosen: dict[AxisGroup, int] = {}
        order = sorted(reversed(groups), key=lambda group: group not in preferred)
        for group in order:
            extent = num_points(group)
            unit = multiple if group == groups[-1] else 1
            if sizes.is_symbolic(extent):
                room = limit if group == order[-1] else min(limit, add_headroom(hint(extent)))
                chosen[group] = choose_block_size(extent, max(room, 1), unit)
                limit //= max(hint(extent), min(chosen[group], MIN_TYPICAL_LENGTH))
            else:
                chosen[group] = min(extent, choose_block_size(extent, max(limit, 1), unit))
                limit //= extent
        return BlockGrid(tuple(groups), tuple(chosen[group] for group in groups))

    @property
    def shape(self) -> list[int]:
        """The grid has so many boxes along each group."""
        return list(map(count_blocks, map(num_points, self.groups), self.sizes))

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
            count = None if outer.count is None else outer.count * inner.size
            spans[0] = Span(group, outer.size * inner.size, outer.start * inner.size, count=count)
        else:
            spans.insert(0, outer)
    return spans


def sort_by_stride(box: Sequence[Span], operand: Scalar) -> list[Span]:
    """Sort a box's spans from outermost to innermost in an operand's memory."""
    return sorted(box, key=lambda span: -measure_stride(operand, span.group))


def linearize_in_box(box: Sequence[Span], at: BoxPosition) -> Expr:
    """Return the number of a position in a box, in row-major order. A span ends at its `count`."""
    if all(span.count is None for span in box):
        strides = packed_strides([span.size for span in box])
        return linearize([at[span.group] for span in box], strides)
    number, max_stride = ZERO, 1
    stride: Value | int = 1
    for span in reversed(box):
        position = at[span.group]
        number += (
            position * stride
            if isinstance(stride, int)
            else scale_position(position, stride, max_stride)
        )
        stride, max_stride = stride * (span.count or span.size), max_stride * span.size
    return number


def scale_position(position: Expr, factor: Value, max_factor: int) -> Expr:
    """Multiply a position by a value term by term, so that each product stays in its own loop."""
    b = factor.b
    scaled = b.bind_variable(factor, max_factor + 1) * position.constant
    for atom, k in position.terms:
        product = b.index(Expr(((atom, 1),))) * factor
        scaled += b.bind_variable(product, atom.bounds[1] * max_factor + 1) * k
    return scaled


def has_symbolic_index(operand: Scalar) -> bool:
    """Tell whether an expression depends on a symbolic size, by an index or by a check's limit."""
    checked = (node for node in scalar.walk([operand]) if isinstance(node, Load | InRange))
    limits = (check.limit for node in checked for check in node.predicate)
    return sizes.is_symbolic(*limits) or any(index.is_symbolic for index in list_indices(operand))


def locate_patch(axis: ConvAxis, rows: Span, taps: Span) -> Span:
    """Return the span of pixels that some rows and taps of a convolution read."""
    start = axis.locate_pixel(rows.start, taps.start, axis.tap.extent - taps.size + 1)
    count = None
    if rows.count is not None:
        count = (rows.count - 1) * axis.stride + axis.count_pixels(1, taps.size)
    return Span((axis.pixel,), axis.count_pixels(rows.size, taps.size), start, count=count)

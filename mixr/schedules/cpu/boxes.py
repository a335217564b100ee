"""Boxes: the part of a kernel's axes that one task, or one cache block, covers.

Neighbouring axes that every index walks through evenly count as one group, so a 1x1 convolution
has one long run of rows. A box is a span of each group.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    delinearize,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
)
from mixr.algebra.scalar import Scalar
from mixr.schedules.builder import Builder, IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point

Group = tuple[Var, ...]


def indices_of(*roots: Scalar) -> list[Expr]:
    return [index for node in scalar.walk(roots) for index in node.indices]


def is_even(group: Group, indices: Iterable[Expr]) -> bool:
    """Whether each index moves by the same step all through a group."""
    flat = Var("flat", num_points(group))
    at = delinearize_onto(flat.expr, group)
    return all(index.substitute(at).stride(flat) is not None for index in indices)


def grouped(
    axes: Sequence[Var], indices: Sequence[Expr], apart: Collection[Var] = ()
) -> list[Group]:
    groups: list[Group] = []
    for axis in reversed(axes):
        joined = (axis, *groups[0]) if groups else ()
        if joined and not any(each in apart for each in joined) and is_even(joined, indices):
            groups[0] = joined
        else:
            groups.insert(0, (axis,))
    return groups or [()]


def block_size(length: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks that cover a length."""
    return round_up(ceil_div(length, ceil_div(length, round_up(most, multiple))), multiple)


@dataclass(frozen=True)
class Span:
    """`size` positions of a group from `start` on. The last span may hang over its end."""

    group: Group
    size: int
    start: Expr = ZERO

    @property
    def extent(self) -> int:
        return num_points(self.group)

    @property
    def overhangs(self) -> bool:
        return self.start.bounds[1] + self.size > self.extent

    @property
    def least(self) -> int:
        """The fewest positions that are inside."""
        return min(self.size, self.extent - self.start.bounds[1])

    def count(self, b: Builder) -> Value | int:
        """Its positions that are inside."""
        if self.overhangs and self.start.terms:
            return b.index(self.extent - self.start).min(self.size)
        return self.least


@dataclass(frozen=True)
class Blocks:
    """Groups cut into equal boxes."""

    groups: tuple[Group, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def fit(
        groups: Sequence[Group], most: int, multiple: int = 1, first: Collection[Group] = ()
    ) -> "Blocks":
        """Of about `most` positions, with inner groups whole, and before them those in `first`.

        The size in the innermost group is a `multiple`, unless that group is whole.
        """
        sizes: dict[Group, int] = {}
        for group in sorted(reversed(groups), key=lambda group: group not in first):
            extent, unit = num_points(group), multiple if group == groups[-1] else 1
            sizes[group] = min(extent, block_size(extent, max(most, 1), unit))
            most = most // extent
        return Blocks(tuple(groups), tuple(sizes[group] for group in groups))

    @property
    def shape(self) -> list[int]:
        return [ceil_div(num_points(group), size) for group, size in zip(self.groups, self.sizes)]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def box(self, number: Expr) -> list[Span]:
        each = zip(self.groups, self.sizes, delinearize(number, self.shape))
        return [Span(group, size, position * size) for group, size, position in each]


def joined(box: Sequence[Span], indices: Sequence[Expr]) -> list[Span]:
    """With each whole span made part of the one outside it, where the indices allow."""
    spans = [box[-1]]
    for outer in reversed(box[:-1]):
        inner, group = spans[0], outer.group + spans[0].group
        if inner.size == inner.extent and inner.start == ZERO and is_even(group, indices):
            spans[0] = Span(group, outer.size * inner.size, outer.start * inner.size)
        else:
            spans.insert(0, outer)
    return spans


def flat(box: Sequence[Span], local: Sequence[Expr]) -> Expr:
    return linearize(local, packed_strides([span.size for span in box]))


def point_in(point: Point, box: Sequence[Span], number: Expr) -> Point:
    """Move a point to the position that has this number in a box."""
    for span, local in zip(box, delinearize(number, [span.size for span in box])):
        point = point.along(span.group, span.start + local)
    return point


def known_below(b: Builder, position: Expr, limit: int) -> Expr:
    """The same scalar, with the range that the loops around it guarantee."""
    return (
        position
        if RangeCheck(position, limit).always
        else b.bind_variable(b.index(position), limit)
    )


def clamped(b: Builder, position: Expr, limit: int) -> Expr:
    if not position.terms or RangeCheck(position, limit).always:
        return position if position.terms else ZERO + min(position.constant, limit - 1)
    return b.bind_variable(b.index(position).min(limit - 1), limit)


@contextmanager
def steps(
    b: Builder, count: Value | int, most: int, step: int = 1, state: Sequence[IterArg] = ()
) -> Iterator[Expr]:
    """A loop over as many steps as cover `count`, which is from 1 to `most`."""
    if isinstance(count, int) or most <= step:
        with b.loop(ceil_div(count if isinstance(count, int) else most, step), state) as i:
            yield i
        return
    trips = count if step == 1 else b.apply("arith.divui", count + (step - 1), step)
    with b.for_range(b.index(ZERO), trips, 1, state) as i:
        yield b.bind_variable(i, ceil_div(most, step))


@contextmanager
def sweep(
    b: Builder,
    box: Sequence[Span],
    widths: Mapping[Group, int],
    point: Point,
    overlapping: Collection[Group] = (),
    reach_back: bool = False,
) -> Iterator[tuple[dict[Group, Expr], Point]]:
    """Nested loops over the inside of a box, with vectors of these widths along some groups.

    Gives positions from the box's start, and the point. In an `overlapping` group the last vector
    steps back to end where the span does, so it needs no mask. With `reach_back`, it may start
    before the box does.
    """
    local: dict[Group, Expr] = {}
    with ExitStack() as loops:
        for number, span in enumerate(box):
            width, count = widths.get(span.group, 1), span.count(b)
            lane = RegisterAxis(f"z{number}", width).expr
            first = loops.enter_context(steps(b, count, span.size, width)) * width
            ragged = span.size % width or span.least % width
            if ragged and span.group in overlapping and reach_back and span.extent >= width:
                start = b.index(span.start) + b.index(first).min(count - width)
                start = b.bind_variable(start.max(0), span.extent - width + 1)
                first = start - span.start
            elif ragged and span.group in overlapping and span.least >= width:
                first = b.bind_variable(b.index(first).min(count - width), span.size - width + 1)
                start = known_below(b, span.start + first, span.extent - width + 1)
            else:
                start = span.start + first
                start = known_below(b, start, span.extent) if width == 1 else start
                if span.size < span.extent:
                    limit = span.group, RangeCheck(first + lane, span.size)
                    point = replace(point, limits=(*point.limits, limit))
            local[span.group], point = first + lane, point.along(span.group, start + lane)
        yield local, point

"""This module cuts the rows or the columns of a product into even boxes, once their lengths are known.

Only the number of positions in a box is fixed at compile time, since scratch memory must hold them. The
host chooses how many boxes there are along each group, from the innermost outwards, and each task finds
the ends of its own. With room for 192 rows, 200 rows are two boxes of 100, and a batch of 7x7 images
has three to a box. Positions are numbered within the box as it is, so none is computed in vain.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Var, delinearize, num_points
from mixr.schedules.builder import Builder, Value, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.blocking import AxisGroup, BlockGrid, Span, choose_block_size, count_blocks
from mixr.schedules.cpu.loops import assume_below, divide_rounding_up
from mixr.support.lazy_fields import cached_property

IMAGE_BOX_ROWS = 3
"""A box of a large image has at least so many lines, so that they share their halo."""


@dataclass(frozen=True)
class EvenGrid:
    """This grid has a symbolic group. Along it and the groups outside it, the host sizes the boxes."""

    groups: tuple[AxisGroup, ...]
    sizes: tuple[int, ...]
    """A box has at most so many positions along each group."""
    size: int
    """A box has at most so many positions in all."""
    units: tuple[int, ...]
    """Along each group, a box starts at a multiple of this."""
    is_image: bool = False
    parts: int = 1
    """The count of boxes is a multiple of this if the lengths allow, so that every thread has work."""

    @staticmethod
    def fit(
        groups: Sequence[AxisGroup], limit: int, units: Sequence[int], is_image: bool = False
    ) -> "EvenGrid":
        """Choose boxes of about `limit` positions. In an image, the last two groups are its sides."""
        room, size = max(limit // math.prod(units), 1), math.prod(units)
        counts: list[int] = []
        for group, unit in zip(reversed(groups), reversed(units)):
            if sizes.is_symbolic(length := ceil_div(num_points(group), unit)):
                break
            counts.insert(0, choose_block_size(length, room))
            room, size = max(room // length, 1), size * counts[0]
        innermost = max(room // IMAGE_BOX_ROWS, 1) if is_image and not counts else room
        counts.insert(0, innermost)
        for group in reversed(groups[: -len(counts)]):
            counts.insert(0, room if group else 1)
        most = tuple(count * unit for count, unit in zip(counts, units))
        return EvenGrid(tuple(groups), most, size * room, tuple(units), is_image)

    @cached_property
    def _cut_groups(self) -> list[int]:
        """The host sizes the boxes along the groups with these numbers."""
        last = max(i for i, group in enumerate(self.groups) if sizes.is_symbolic(num_points(group)))
        return [i for i in range(last + 1) if self.sizes[i] > self.units[i]]

    def _compute_shape(self, measure: Callable[[int], int]) -> list[int]:
        """Count the boxes along each group, with `measure` applied to each size."""
        cut, room = self._cut_groups, self.size // math.prod(self.units)
        spread = (
            cut[-2:][0] if self.is_image and len(self.groups) - 1 in cut else max(cut, default=-1)
        )
        shape: list[int] = []
        used = 1
        for i in reversed(range(len(self.groups))):
            length = ceil_div(measure(num_points(self.groups[i])), self.units[i])
            most = self.sizes[i] // self.units[i]
            count = count_blocks(length, room // used if i in cut[:-1] else most)
            if i == spread and (parts := measure(self.parts)) != 1:
                count = sizes.minimum(count_blocks(count, parts) * parts, length)
            if cut and i > cut[0]:
                used *= count_blocks(length, count) if i in cut else most
            shape.insert(0, count)
        return shape

    @cached_property
    def shape(self) -> list[int]:
        """The grid has so many boxes along each group."""
        return self._compute_shape(lambda size: size)

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def typical(self) -> BlockGrid:
        """This is the static grid at the typical sizes, for estimates."""
        shape, lengths = (
            self._compute_shape(_measure),
            [_measure(num_points(x)) for x in self.groups],
        )
        chosen = (
            ceil_div(length, count * unit) * unit if i in self._cut_groups else size
            for i, (length, count, unit, size) in enumerate(
                zip(lengths, shape, self.units, self.sizes)
            )
        )
        return BlockGrid(tuple((Var("typical", n),) for n in lengths), tuple(chosen))

    def spread(self, threads: int, other_tasks: int) -> "EvenGrid":
        """Return the grid with enough boxes for some threads, if each box makes so many tasks."""
        return replace(self, parts=count_blocks(threads, other_tasks))

    def locate_box(self, b: Builder, number: Expr) -> list[Span]:
        """Return the box with this number, in row-major order."""
        box: list[Span] = []
        for i, coordinate in enumerate(split_number(b, number, self.shape)):
            group, size, unit = self.groups[i], self.sizes[i], self.units[i]
            if i not in self._cut_groups:
                box.append(Span(group, size, coordinate * size))
                continue
            length = ceil_div(num_points(group), unit)
            start, stop = ZERO, b.index(ZERO + num_points(group))
            if coordinate.terms:
                ends = (b.index(coordinate + end) * length for end in (0, 1))
                first, last = (b.apply("arith.divui", end, self.shape[i]) for end in ends)
                start, stop = b.bind_variable(first, length) * unit, stop.min(last * unit)
            box.append(Span(group, size, start, count=stop - b.index(start)))
        return box


Grid = BlockGrid | EvenGrid


def _measure(size: int) -> int:
    return max(hint(size), 1)


def find_typical_grid(grid: Grid) -> BlockGrid:
    """Return a grid as it is at the typical sizes."""
    if isinstance(grid, EvenGrid):
        return grid.typical
    lengths = [num_points(group) for group in grid.groups]
    if not sizes.is_symbolic(*lengths):
        return grid
    groups = tuple((Var("typical", _measure(n)),) for n in lengths)
    return BlockGrid(groups, tuple(map(min, map(_measure, lengths), grid.sizes)))


def locate_box(b: Builder, grid: Grid, number: Expr) -> list[Span]:
    return grid.locate_box(b, number) if isinstance(grid, EvenGrid) else grid.locate_box(number)


def split_number(b: Builder, number: Expr, shape: Sequence[int]) -> Sequence[Expr]:
    """Do as `delinearize`. With a symbolic shape, each coordinate is a variable with its own range."""
    if not sizes.is_symbolic(*shape):
        return delinearize(number, shape)
    outermost = next(i for i, n in enumerate(shape) if n != 1)
    rest, coordinates = b.index(number), [ZERO] * len(shape)
    for i in range(len(shape) - 1, outermost, -1):
        if shape[i] != 1:
            coordinates[i] = b.bind_variable(b.apply("arith.remui", rest, shape[i]), shape[i])
            rest = b.apply("arith.divui", rest, shape[i])
    coordinates[outermost] = b.bind_variable(rest, shape[outermost])
    return coordinates


class BoxNumbering:
    """This numbers the tiles of a box in row-major order. A tile has `units` positions along each span.

    A span ends at its `count`. Division by that is a multiplication, which is exact for numbers as small
    as a box's.
    """

    def __init__(self, b: Builder, box: Sequence[Span], units: Sequence[int] = ()):
        self.b, self.box, units = b, box, units or [1] * len(box)
        self.max_lengths = [span.size // unit for span, unit in zip(box, units)]
        self.lengths: list[Value | int] = [
            most if span.count is None else divide_rounding_up(b, span.count, unit)
            for span, most, unit in zip(box, self.max_lengths, units)
        ]
        self.outermost = next((i for i, most in enumerate(self.max_lengths) if most > 1), 0)
        self._reciprocals = {
            i: b.apply("arith.divui", length + (2**32 - 1), length)
            for i, length in enumerate(self.lengths)
            if i > self.outermost and isinstance(length, Value)
        }

    def count_from(self, first: int) -> Value | int:
        """Count the tiles of the spans from this one inwards."""
        return reduce(lambda a, b: a * b, self.lengths[first:], 1)

    def locate(self, number: Expr) -> Sequence[Expr]:
        """Return the tile that has this number, by its coordinate along each span."""
        if not self._reciprocals:
            return delinearize(number, self.max_lengths)
        b, coordinates = self.b, [ZERO] * len(self.box)
        for i in range(len(self.box) - 1, self.outermost, -1):
            most = self.max_lengths[i]
            if i in self._reciprocals:
                quotient = b.index(number) * self._reciprocals[i] >> 32
                coordinates[i] = b.bind_variable(b.index(number) - quotient * self.lengths[i], most)
                number = b.bind_variable(quotient, number.bounds[1] + 1)
            else:
                coordinates[i], number = number % most, number // most
        coordinates[self.outermost] = assume_below(b, number, self.max_lengths[self.outermost])
        return coordinates

    def place(self, point: Point, positions: Sequence[Expr]) -> Point:
        """Move a point to a position along each span."""
        for span, position in zip(self.box, positions):
            point = point.along(span.group, span.start + position)
        return point

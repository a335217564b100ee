"""A convolution's image in patches, so that a pixel is fetched once and serves every tap.

Consecutive rows of the result read one stretch of the image's pixels. With rows of 56 pixels, 128
results of a 3x3 window need 242 of them, where a copy for each tap would bring 1152. The copy engine
brings that stretch, a line of channels for each pixel. For each tap, each lane then points at its
row's pixel, or at a line of zeros if that is padding, and the warp reads them into registers.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    Var,
    delinearize_onto,
    num_points,
    packed_strides,
    simplify_predicate,
    sum_exprs,
)
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Load
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import length_of
from mixr.dtypes import i32
from mixr.schedules.builder import Address, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.layout import WARP_ROWS, Layout
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, Box, Corner, Tile, panel_width
from mixr.schedules.gpu.tma.pipeline import Ring
from mixr.schedules.gpu.tma.warp_specialization import Team

MAX_COPIED_LINES = 256


@dataclass(frozen=True)
class Image:
    """A load as pixels of adjacent channels. Those of later rows of the result are never earlier."""

    box: Box
    pixel: Expr
    predicate: Predicate
    rows: Axes

    @staticmethod
    @lru_cache(maxsize=8)  # Each tiling of one kernel asks again.
    def of(load: Load, rows: Axes, taps: Axes, channels: Axes) -> "Image | None":
        channel, moving = Var("channel", num_points(channels)), {*rows, *taps}
        rest = load.offset.substitute(delinearize_onto(channel.expr, channels)) - channel.expr
        pitch = math.gcd(*(k for atom, k in rest.terms if atom in moving))
        plain = (
            channel not in rest.vars and not any(rest.find_divisions()) and pitch >= channel.extent
        )
        if not plain or not all(guard.index.vars <= moving for guard in load.predicate):
            return None
        plane = sum_exprs(
            [rest.constant % pitch, *(Expr((t,)) for t in rest.terms if t[1] % pitch)]
        )
        pixels = (length_of(load.buffer.type) - plane.bounds[1] - channel.extent) // pitch + 1
        line = Var("pixel", pixels)
        box = Box.of(load.buffer, line.expr * pitch + plane + channel.expr, (line,), (channel,))
        image = box and Image(box, (rest - plane) // pitch, load.predicate, rows)
        return image if image and pixels > 1 and min(image.jumps) >= 0 else None

    @cached_property
    def jumps(self) -> list[int]:
        """For each axis of the rows, how many pixels on the next row is when that axis counts up."""
        strides = [self.pixel.stride(axis) or 0 for axis in self.rows]
        spans = [stride * (axis.extent - 1) for stride, axis in zip(strides, self.rows)]
        return [
            stride - sum(spans[i + 1 :]) if axis.extent > 1 else 0
            for i, (stride, axis) in enumerate(zip(strides, self.rows))
        ]

    def advance(self, count: int) -> int:
        """The most pixels from any row to the one that comes `count` later."""
        periods = packed_strides([axis.extent for axis in self.rows])
        most = inner = 0
        for jump, period in zip(reversed(self.jumps), reversed(periods)):
            most += max(0, jump - inner) * ceil_div(count, period)
            inner = max(inner, jump)
        return most


@dataclass(frozen=True)
class Patch:
    """What a tile of `width` rows reads of an image, for all positions of some `taps`."""

    image: Image
    taps: Axes
    width: int

    @cached_property
    def moved(self) -> Expr:
        """The pixels that the taps move by, from the least."""
        moved = sum_exprs(tap.expr * (self.image.pixel.stride(tap) or 0) for tap in self.taps)
        return moved - moved.bounds[0]

    @cached_property
    def copies(self) -> tuple[int, int]:
        """How many copies bring it, and the lines of each."""
        needed = self.image.advance(self.width - 1) + self.moved.bounds[1] + 1
        count = ceil_div(needed, MAX_COPIED_LINES)
        return count, round_up(ceil_div(needed, count), TILE_ALIGNMENT // SWIZZLE_BYTES)

    @property
    def lines(self) -> int:
        return math.prod(self.copies)

    @property
    def bytes(self) -> int:
        return self.lines * SWIZZLE_BYTES

    def first(self, point: Point, row: Expr) -> Expr:
        """The pixel with which it starts, for the tile that starts at this row."""
        return (self.image.pixel - self.moved).substitute(point.along(self.image.rows, row).at)


def patches_of(operand: Operand) -> list[Patch]:
    """Over its innermost axis of taps, its two innermost, and so on, if they save half the lines."""
    load, taps = operand.value, operand.taps
    if not (isinstance(load, Load) and load.type.bytes == 2 and taps and operand.across):
        return []
    image = Image.of(load, operand.across, taps, operand.depth)
    starts = [i for i, tap in enumerate(taps) if tap.extent > 1]
    each = [Patch(image, taps[i:], operand.width) for i in starts[::-1]] if image else []
    return [patch for patch in each if 2 * patch.lines <= num_points(patch.taps) * patch.width]


class Patches:
    """A ring whose stages each hold a patch. A line of zeros follows the last."""

    def __init__(self, team: Team, operand: Operand, patch: Patch, stages: int):
        self.team, self.operand, self.patch, self.stages = team, operand, patch, stages
        dtype, self.zeros = operand.value.type, stages * patch.lines
        memory = team.b.allocate_scratch(
            dtype, (self.zeros + 1) * panel_width(dtype), TILE_ALIGNMENT
        )
        self.tile = Tile(memory, ZERO, self.zeros + 1)
        self.map = patch.image.box.tensor_map(team, patch.copies[1])
        self.outer_taps = operand.taps[: -len(patch.taps)]

    @cached_property
    def ring(self) -> Ring:
        return Ring(self.team, self.stages, self.patch.bytes, through_registers=False)

    def fill(self, point: Point, row: Expr, depth: Expr) -> None:
        team, patch = self.team, self.patch
        with self.ring.filling() as stage:
            for line in range(0, patch.lines, patch.copies[1]):
                where = patch.image.box.coordinates(point, patch.first(point, row) + line, depth)
                team.b.tma_load(
                    self.map,
                    where,
                    into=self.tile.at(stage * patch.lines + line),
                    barrier=self.ring.full_barrier(stage),
                    predicate=team.leader,
                )

    def clear_padding(self) -> None:
        """In the consumers' code, before their first product."""
        tile = self.tile
        self.team.clear(tile.memory, tile.unswizzled(self.zeros, ZERO), panel_width(tile.dtype))
        self.team.consumers_barrier()

    def read(self, layout: Layout, stage: Expr, corner: Corner, tap: Expr) -> tuple[Layout, Value]:
        """The warp's rows of the left operand, at one of the patch's taps."""
        b, patch, lane = self.team.b, self.patch, self.team.lane % WARP_ROWS
        point = corner.point.along(patch.taps, tap)
        row = corner.row + layout.warp * WARP_ROWS + lane
        at = point.along(patch.image.rows, row).at
        along_rows = patch.first(point, row) - patch.first(point, corner.row)
        line = b.index(stage * patch.lines + along_rows, i32)
        line += b.index(patch.moved.substitute(at), i32)
        if inside := simplify_predicate(patch.image.predicate, at):
            line = b.test_predicate(inside).select(line, self.zeros)
        tile, part = self.tile, layout.narrowed(self.operand.step)
        first = tile.offset(b, b.bind_variable(line, tile.lines), self.team.lane // WARP_ROWS * 8)
        # Within a swizzled line, a column's place differs from the first's by its own bits.
        addresses = [b.index(first, i32) ^ column for column in range(0, part.width, 16)]
        piece = part.narrowed(16).axes
        pieces = [b.load_matrix(Address(tile.memory, x), piece) for x in addresses]
        return part, b.concat(pieces, part.axes)

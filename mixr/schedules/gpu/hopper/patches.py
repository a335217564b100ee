"""A convolution can load its image in patches (tiles with a halo), so one load serves every tap.

Consecutive rows of the implicit GEMM read one stretch of the image's pixels. In an image that is 56
pixels wide, 128 results of a 3x3 window need 242 of them, where im2col would load 1152. TMA loads
that stretch, with a line of channels for each pixel. For each tap, each lane then points at its row's
pixel, or at a line of zeros if that is padding, and ldmatrix reads them into registers.

If the width is symbolic and has no bound, a patch serves only one row of the window.
"""

import math
from dataclasses import dataclass

from mixr.algebra import sizes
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
from mixr.dtypes import i8, i32
from mixr.schedules.builder import Address, ceil_div, round_up
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.layout import WARP_M, AccumulatorLayout
from mixr.schedules.gpu.common.lengths import find_longest
from mixr.schedules.gpu.common.mma import RegisterOperand
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, SharedTile, TileOrigin, panel_width
from mixr.schedules.gpu.tma.pipeline import MbarrierPipeline
from mixr.schedules.gpu.tma.tiled import TmaTiledView
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock
from mixr.support.lazy_fields import cached_property

MAX_TMA_LINES = 256
"""A side of TMA's box is at most this long."""


@dataclass(frozen=True)
class ChannelsLastImage:
    """This is a load as a flat list of pixels, each with contiguous channels.

    `pixel` gives the pixel that a row and a tap read. It never decreases from one row to the next.
    """

    view: TmaTiledView
    pixel: Expr
    predicate: Predicate
    m_axes: Axes

    @staticmethod
    @cache_while_scheduling
    def match(load: Load, m_axes: Axes, taps: Axes, channels: Axes) -> "ChannelsLastImage | None":
        channel, spatial = Var("channel", num_points(channels)), {*m_axes, *taps}
        start = load.offset.substitute(delinearize_onto(channel.expr, channels)) - channel.expr
        strides = (stride for atom, stride in start.terms if atom in spatial)
        pixel_stride = math.gcd(*map(sizes.find_multiple, strides))
        if channel in start.vars or pixel_stride < channel.extent:
            return None
        if any(not division.vars.isdisjoint(spatial) for division in start.find_divisions()):
            return None
        if any(not check.index.vars.isdisjoint(channels) for check in load.predicate):
            return None

        # What is no multiple of the stride, such as a group's first channel, selects TMA's plane.
        uneven = [Expr(((atom, k),)) for atom, k in start.terms if k % pixel_stride != 0]
        plane = sum_exprs([start.constant % pixel_stride, *uneven])
        last_start = length_of(load.buffer.type) - plane.bounds[1] - channel.extent
        line = Var("pixel", last_start // pixel_stride + 1)
        offset = line.expr * pixel_stride + plane + channel.expr
        view = TmaTiledView.match(load.buffer, offset, (line,), (channel,))
        if view is None or sizes.is_at_most(line.extent, 1) or not sizes.is_below(0, line.extent):
            return None
        image = ChannelsLastImage(view, (start - plane) // pixel_stride, load.predicate, m_axes)
        return image if all(map(sizes.is_nonnegative, image.jumps)) else None

    def find_stride(self, axis: Var) -> int:
        return dict(self.pixel.terms).get(axis, 0)

    @cached_property
    def jumps(self) -> list[int]:
        """When an axis of m counts up and those inside it wrap, the pixel moves on by its jump."""
        strides = [self.find_stride(axis) for axis in self.m_axes]
        spans = [stride * (axis.extent - 1) for stride, axis in zip(strides, self.m_axes)]
        return [
            sizes.drop_assumptions(stride - sum(spans[i + 1 :])) if axis.extent != 1 else 0
            for i, (stride, axis) in enumerate(zip(strides, self.m_axes))
        ]

    def bound_distance(self, rows: int) -> int:
        """Return the most pixels from any row to the one that comes `rows` later. It may be symbolic."""
        periods = packed_strides([axis.extent for axis in self.m_axes])
        distance = inner_jump = 0
        for jump, period in zip(reversed(self.jumps), reversed(periods)):
            wraps = ceil_div(rows, max(sizes.find_least(period), 1))
            distance += sizes.maximum(0, jump - inner_jump) * wraps
            inner_jump = sizes.maximum(inner_jump, jump)
        return distance


@dataclass(frozen=True)
class ImagePatch:
    """A patch is the stretch of pixels that `block_m` rows read, at all positions of some `taps`."""

    image: ChannelsLastImage
    taps: Axes
    block_m: int

    @cached_property
    def tap_offset(self) -> Expr:
        """A tap reads this many pixels past the earliest tap."""
        offset = sum_exprs(tap.expr * self.image.find_stride(tap) for tap in self.taps)
        return offset - offset.bounds[0]

    @cached_property
    def _needed_lines(self) -> int:
        """This is 0 if the lines have no bound."""
        distance = self.image.bound_distance(self.block_m - 1) + self.tap_offset.bounds[1]
        return find_longest(distance + 1) or 0

    @property
    def saves_loads(self) -> bool:
        """If this holds, it has at most half as many lines as im2col would load."""
        return self._needed_lines > 0 and 2 * self.lines <= num_points(self.taps) * self.block_m

    @property
    def num_loads(self) -> int:
        return ceil_div(self._needed_lines, MAX_TMA_LINES)

    @cached_property
    def lines_per_load(self) -> int:
        even_share = ceil_div(self._needed_lines, self.num_loads)
        return round_up(even_share, TILE_ALIGNMENT // SWIZZLE_BYTES)

    @property
    def lines(self) -> int:
        return self.num_loads * self.lines_per_load

    @property
    def bytes(self) -> int:
        return self.lines * SWIZZLE_BYTES

    def find_first_pixel(self, point: Point, m: Expr) -> Expr:
        """Return the pixel at which the patch starts, for a tile that starts at row `m`."""
        return (self.image.pixel - self.tap_offset).substitute(point.along(self.image.m_axes, m).at)


def list_patches(lhs: TiledOperand) -> list[ImagePatch]:
    """Return the patches over the innermost axis of taps, the two innermost, and so on."""
    load, taps = lhs.value, lhs.taps
    if not isinstance(load, Load) or not taps or not lhs.mn_axes:
        return []
    if load.type.bytes != 2 and load.type is not i8:
        return []
    image = ChannelsLastImage.match(load, lhs.mn_axes, taps, lhs.k_axes)
    if image is None:
        return []
    starts = [i for i, tap in enumerate(taps) if tap.extent > 1]
    patches = [ImagePatch(image, taps[i:], lhs.block_mn) for i in reversed(starts)]
    return [patch for patch in patches if patch.saves_loads]


class PatchLoader:
    """This owns a pipeline whose stages each hold one patch. A line of zeros follows the last."""

    def __init__(
        self, block: WarpSpecializedBlock, lhs: TiledOperand, patch: ImagePatch, stages: int
    ):
        self.block, self.lhs, self.patch, self.stages = block, lhs, patch, stages
        self.zero_line = stages * patch.lines
        size = (self.zero_line + 1) * panel_width(lhs.value.type)
        memory = block.b.allocate_scratch(lhs.value.type, size, TILE_ALIGNMENT)
        self.tile = SharedTile(memory, ZERO, self.zero_line + 1)
        self.tensor_map = patch.image.view.make_tensor_map(block, patch.lines_per_load)
        self.outer_taps = lhs.taps[: -len(patch.taps)]
        """Each position of these taps needs its own patch."""

    @cached_property
    def pipeline(self) -> MbarrierPipeline:
        return MbarrierPipeline(self.block, self.stages, self.patch.bytes, through_registers=False)

    def load(self, point: Point, m: Expr, channel: Expr) -> None:
        """Fill the next stage with one panel of channels, for the tile that starts at row `m`."""
        patch, first_pixel = self.patch, self.patch.find_first_pixel(point, m)
        with self.pipeline.producer_acquire() as stage:
            for line in range(0, patch.lines, patch.lines_per_load):
                self.block.b.tma_load(
                    self.tensor_map,
                    patch.image.view.find_coordinates(point, first_pixel + line, channel),
                    into=self.tile.at(stage * patch.lines + line),
                    barrier=self.pipeline.full_barrier(stage),
                    predicate=self.block.is_leader,
                )

    def clear_padding(self) -> None:
        """The consumers call this before their first product."""
        start = self.tile.linearize(self.zero_line, ZERO)
        self.block.clear_shared(self.tile.memory, start, panel_width(self.tile.dtype))
        self.block.sync_consumers()

    def read(
        self, layout: AccumulatorLayout, stage: Expr, origin: TileOrigin, tap: Expr
    ) -> RegisterOperand:
        """Read the warp's rows of A by ldmatrix, at one of the patch's taps."""
        b, lane, patch, tile = self.block.b, self.block.lane, self.patch, self.tile
        point = origin.point.along(patch.taps, tap)
        m = origin.m + layout.warp_row * WARP_M + lane % WARP_M
        at = point.along(patch.image.m_axes, m).at
        row_offset = patch.find_first_pixel(point, m) - patch.find_first_pixel(point, origin.m)
        line = b.index(stage * patch.lines + row_offset, i32)
        line += b.index(patch.tap_offset.substitute(at), i32)
        if in_image := simplify_predicate(patch.image.predicate, at):
            line = b.test_predicate(in_image).select(line, self.zero_line)

        a_layout, chunk = layout.with_width(self.lhs.block_k), 16 // tile.dtype.bytes
        first = tile.swizzle(b, b.bind_variable(line, tile.lines), lane // WARP_M * chunk)
        # Within a swizzled line, the offset of a later k differs from the first by the bits of k.
        offsets = [b.index(first, i32) ^ k for k in range(0, a_layout.width, 2 * chunk)]
        axes = a_layout.with_width(2 * chunk).axes
        fragments = [b.load_matrix(Address(tile.memory, offset), axes) for offset in offsets]
        return RegisterOperand(a_layout, b.concat(fragments, a_layout.axes))

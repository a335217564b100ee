"""A GEMM's operand is cut into tiles, and its index map decides how those can be loaded.

An operand is K-major if its memory is contiguous along k, and MN-major if it is contiguous along m
(for A) or n (for B). It may be any scalar expression, and not just a load.
"""

from dataclasses import dataclass, replace

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Expr, num_points
from mixr.algebra.kernel_spec import Axes, find_main_load, is_inner, measure_step
from mixr.algebra.scalar import Load, Scalar
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.gpu.common.estimates import ElementWork, measure_element
from mixr.schedules.gpu.common.lengths import count_tiles
from mixr.schedules.gpu.common.tiles import SharedTile
from mixr.schedules.gpu.tma.im2col import TmaIm2colView
from mixr.schedules.gpu.tma.paged import TmaPagedView, find_gathered_load
from mixr.schedules.gpu.tma.tiled import TmaTiledView
from mixr.support.lazy_fields import cached_property

MAX_GATHERED_K = 192


@dataclass(frozen=True)
class TiledOperand:
    """This is one operand of a GEMM, in tiles of `block_mn` by `block_k`."""

    value: Scalar
    mn_axes: Axes
    k_axes: Axes
    block_mn: int = 0
    block_k: int = 0
    taps: Axes = ()
    """These are further axes of the sum, such as a convolution's window. A tile has one tap."""
    is_read_once: bool = False
    """If this is set, no two tiles of the result need the same tile of this operand."""
    may_transpose: bool = True
    """Matrix instructions can transpose only 16-bit types. Other tiles must be K-major."""
    multicast: bool = False
    """If this is set, two paired blocks need the same tile, and each loads half of it for both."""
    panel_bytes: int = SWIZZLE_BYTES
    """Its tile's panels in shared memory are this wide."""

    def with_tile(self, block_mn: int, block_k: int) -> "TiledOperand":
        return replace(self, block_mn=block_mn, block_k=block_k)

    @cached_property
    def num_tiles(self) -> int:
        """This many tiles cover its m, or its n."""
        return count_tiles(num_points(self.mn_axes), self.block_mn)

    # ---- A tile in shared memory

    @cached_property
    def is_mn_major(self) -> bool:
        """This says how the operand lies in global memory."""
        return _is_mn_major(self.value, self.mn_axes, self.k_axes)

    @cached_property
    def transposed(self) -> bool:
        """A transposed tile is MN-major in shared memory too, so each of its lines has one k."""
        return self.is_mn_major and self.may_transpose

    @property
    def tile_lines(self) -> int:
        return self.block_k if self.transposed else self.block_mn

    @property
    def line_length(self) -> int:
        return self.block_mn if self.transposed else self.block_k

    @property
    def tile_elements(self) -> int:
        return SharedTile.count_elements(
            self.value.type, self.tile_lines, self.line_length, self.panel_bytes
        )

    @cached_property
    def tile_bytes(self) -> int:
        return self.tile_elements * self.value.type.bytes

    # ---- Ways to load it

    @property
    def tma_lines(self) -> int:
        """One block's TMA load brings this many of a tile's lines."""
        return self.tile_lines // 2 if self.multicast else self.tile_lines

    @cached_property
    def tma_view(self) -> TmaTiledView | TmaIm2colView | TmaPagedView | None:
        """This is the operand as TMA sees it, or None if it must go through registers."""
        load = self.value
        if self.transposed:
            line_axes, element_axes = self.k_axes, self.mn_axes
        else:
            line_axes, element_axes = self.mn_axes, self.k_axes
        if not isinstance(load, Load):
            return TmaPagedView.match(load, line_axes, element_axes)
        view = None
        if not load.predicate:
            view = TmaTiledView.match(load.buffer, load.offset, line_axes, element_axes)
        if view is None and not self.transposed:
            view = TmaIm2colView.match(load, self.mn_axes, self.taps, self.k_axes)
        return view

    @cached_property
    def has_vector_lines(self) -> bool:
        """If this holds, one access can load 16 bytes of a tile's line."""
        return self._is_vectorizable(self.mn_axes if self.transposed else self.k_axes)

    @cached_property
    def has_vector_loads(self) -> bool:
        """If this holds, one access can load 16 bytes along the operand's contiguous axis."""
        return self._is_vectorizable(self.mn_axes if self.is_mn_major else self.k_axes)

    def _is_vectorizable(self, axes: Axes) -> bool:
        width = 16 // self.value.type.bytes
        if not axes or axes[-1].extent % width != 0:
            return False
        gather = find_gathered_load(self.value)
        if gather and axes[-1] in gather.position.vars:
            return False
        return all(
            load.offset.stride(axes[-1]) in (0, 1)
            and all(stride % width == 0 for atom, stride in load.offset.terms if atom != axes[-1])
            and load.type.bytes <= self.value.type.bytes
            for load in scalar.find_loads([gather.body if gather else self.value])
        )

    @cached_property
    def work(self) -> ElementWork:
        """A thread does this much for each element that it loads through its registers."""
        rows, columns = self.mn_axes, self.k_axes
        if self.is_mn_major:
            rows, columns = columns, rows
        return measure_element((self.value,), rows, columns, 16 // self.value.type.bytes)

    @cached_property
    def is_gathered(self) -> bool:
        """If this holds, one thread loads a whole line by elements, as for an image of 3 channels.

        A tile must span all of k, which makes each element's offset a constant, and neighbouring
        lines must be near in memory.
        """
        if self.tma_view or self.transposed or self.has_vector_lines:
            return False
        load = find_main_load(self.value)
        if not load or not self.mn_axes:
            return False
        lines_are_near = measure_step(load.offset, self.mn_axes[-1]) * load.type.bytes <= 16
        spans_k = sizes.is_at_most(num_points(self.k_axes), self.block_k)
        return lines_are_near and spans_k and self.block_k <= MAX_GATHERED_K


@cache_while_scheduling
def _is_mn_major(value: Scalar, mn_axes: Axes, k_axes: Axes) -> bool:
    return is_inner(value, mn_axes) and not is_inner(value, k_axes)


@dataclass(frozen=True)
class SharedOperand:
    """This is one tile of an operand in shared memory."""

    operand: TiledOperand
    tile: SharedTile

    def orient(self, mn: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Turn (mn, k) into the tile's (line, element). The same swap turns those back."""
        return (k, mn) if self.operand.transposed else (mn, k)

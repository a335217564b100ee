"""The producer loads tiles of operands into shared memory: by TMA, or else through its registers.

TMA takes a plain load with regular, aligned strides. Any other operand, such as one with an
activation fused into it, is computed by the producer's threads, which store it with the same swizzle.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product

from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Load
from mixr.dialects.simt import SWIZZLE_BYTES, WARP_GROUP
from mixr.dtypes import i32
from mixr.schedules.builder import RegisterAxis, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.schedules.gpu.common.tiles import TILE_ALIGNMENT, SharedTile, panel_width
from mixr.schedules.gpu.tma.im2col import TmaIm2colView
from mixr.schedules.gpu.tma.paged import TmaPagedView
from mixr.schedules.gpu.tma.pipeline import MbarrierPipeline
from mixr.schedules.gpu.tma.tiled import TmaTiledView
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock
from mixr.support.lazy_fields import cached_property

CHUNKS_PER_LINE = SWIZZLE_BYTES // 16
LINES_PER_PASS = WARP_GROUP // CHUNKS_PER_LINE
"""With a chunk of 16 bytes for each thread, the producer covers this many lines of a panel at once."""
GATHER_SPARE_REGISTERS = 40
"""A gathering producer keeps this many for addresses and counters."""


class TileLoader:
    """This owns a pipeline whose stages each hold one tile of each operand.

    The last `oob_rows` lines of the first operand's tiles are out of bounds. They are never loaded,
    and `clear_oob_rows` sets them to zero once. Their count may be symbolic, and so is then the box.
    """

    def __init__(
        self,
        block: WarpSpecializedBlock,
        operands: Sequence[TiledOperand],
        stages: int,
        oob_rows: int = 0,
    ):
        self.block, self.operands, self.stages, self.oob_rows = block, operands, stages, oob_rows
        self.buffers = [
            block.b.allocate_scratch(x.value.type, stages * x.tile_elements, TILE_ALIGNMENT)
            for x in operands
        ]
        self.tensor_maps: list[SSAValue | None] = []
        for i, operand in enumerate(operands):
            lines = operand.tma_lines - oob_rows if i == 0 else operand.tma_lines
            view = operand.tma_view
            self.tensor_maps.append(view.make_tensor_map(block, lines) if view else None)

    @cached_property
    def pipeline(self) -> MbarrierPipeline:
        """This is made on first use, so that its mbarriers can come after all the aligned tiles."""
        tma_bytes = sum(operand.tile_bytes for operand in self.operands if operand.tma_view)
        tma_bytes -= self.oob_rows * SWIZZLE_BYTES
        through_registers = any(not operand.tma_view for operand in self.operands)
        return MbarrierPipeline(self.block, self.stages, tma_bytes, through_registers)

    def get_tiles(self, stage: Expr) -> list[SharedOperand]:
        return [
            SharedOperand(x, SharedTile(buffer, stage * x.tile_elements, x.tile_lines))
            for x, buffer in zip(self.operands, self.buffers)
        ]

    def clear_oob_rows(self) -> None:
        """The consumers call this before their first product."""
        block, b, rows = self.block, self.block.b, self.oob_rows
        may_be_none = sizes.is_symbolic(rows)
        with b.if_then(b.constant(i32, rows) > 0) if may_be_none else nullcontext():
            with b.loop(self.stages) as stage:
                tile = self.get_tiles(stage)[0].tile
                start, width = tile.linearize(tile.lines - rows, ZERO), panel_width(tile.dtype)
                most = tile.lines if may_be_none else rows
                block.clear_shared(tile.memory, start, rows * width, most * width)
            b.proxy_fence()
            block.sync_consumers()

    def load(self, point: Point, mn_starts: Sequence[Expr], k: Expr) -> None:
        """Fill the next stage with each operand's tile from these positions on. Overhang is zero."""
        with self.pipeline.producer_acquire() as stage:
            for shared, tensor_map, mn in zip(self.get_tiles(stage), self.tensor_maps, mn_starts):
                if tensor_map is not None:
                    self._load_by_tma(shared, tensor_map, stage, point, mn, k)
                elif shared.operand.is_gathered:
                    self._gather(shared, point, mn)
                else:
                    self._load_through_registers(shared, point, mn, k)

    def _load_by_tma(
        self,
        shared: SharedOperand,
        tensor_map: SSAValue,
        stage: Expr,
        point: Point,
        mn: Expr,
        k: Expr,
    ) -> None:
        """Issue one load for each panel and page. Under multicast, each block loads half of the lines."""
        block, operand, view = self.block, shared.operand, shared.operand.tma_view
        assert view is not None
        first_line = block.cluster_rank * operand.tma_lines if operand.multicast else ZERO
        line, element = shared.orient(mn, k)
        boxes = [(first_line, point, line + first_line)]
        if isinstance(view, TmaPagedView):
            starts = range(0, operand.tile_lines, view.count_box_lines(operand.tile_lines))
            boxes = [(ZERO + i, *view.look_up(block.evaluator, point, line + i)) for i in starts]
            view = view.pool
        panels = range(0, operand.line_length, panel_width(shared.tile.dtype))
        for (into, source, source_line), panel_start in product(boxes, panels):
            block.b.tma_load(
                tensor_map,
                view.find_coordinates(source, source_line, element + panel_start),
                into=shared.tile.at(into, ZERO + panel_start),
                barrier=self.pipeline.full_barrier(stage),
                predicate=block.is_leader,
                im2col_offsets=view.spatial_rank if isinstance(view, TmaIm2colView) else None,
                multicast=operand.multicast,
                evict_first=self._would_flush_cache(operand),
            )

    def _would_flush_cache(self, operand: TiledOperand) -> bool:
        """Return whether it is read only once, and is so large that it would push all else out of L2."""
        if not operand.is_read_once or not isinstance(operand.tma_view, TmaTiledView):
            return False
        size = count_typical(operand.value.vars) * operand.value.type.bytes
        return size > self.block.gpu.cache_bytes

    def _gather(self, shared: SharedOperand, point: Point, mn: Expr) -> None:
        """Each thread computes a whole line, with as many loads in flight as its registers hold."""
        block, b, operand, tile = self.block, self.block.b, shared.operand, shared.tile
        element = RegisterAxis("z", 16 // tile.dtype.bytes)
        loads = scalar.find_loads([operand.value])
        registers_per_chunk = element.extent * sum(ceil_div(x.type.bytes, 4) for x in loads)
        free_registers = block.producer_registers - GATHER_SPARE_REGISTERS
        k_in_flight = max(1, free_registers // registers_per_chunk) * element.extent

        with b.loop(ceil_div(operand.block_mn, WARP_GROUP)) as line_group:
            line = line_group * WARP_GROUP + block.thread % WARP_GROUP
            in_tile = simplify_predicate([RangeCheck(line, operand.block_mn)])
            with b.if_then(b.test_predicate(in_tile)):
                for first in range(0, operand.block_k, k_in_flight):
                    count = min(k_in_flight, operand.block_k - first)
                    chunk = RegisterAxis("y", count // element.extent)
                    k = first + chunk.expr * element.extent + element.expr
                    here = point.along(operand.mn_axes, mn + line).along(operand.k_axes, k)
                    in_bounds = simplify_predicate([RangeCheck(k, num_points(operand.k_axes))])
                    value = block.evaluator.evaluate_padded(operand.value, here, in_bounds)
                    block.evaluator.memory.store(value, tile.memory, tile.swizzle(b, line, k))

    def _load_through_registers(
        self, shared: SharedOperand, point: Point, mn_start: Expr, k_start: Expr
    ) -> None:
        """Each thread computes 16-byte chunks of the tile, a few at a time."""
        block, b, operand, tile = self.block, self.block.b, shared.operand, shared.tile
        in_chunk, thread = RegisterAxis("z", 16 // tile.dtype.bytes), block.thread % WARP_GROUP
        if operand.is_mn_major and not operand.transposed:  # Neighbours take neighbouring lines.
            first_line, chunk = thread % LINES_PER_PASS, thread // LINES_PER_PASS
        else:
            first_line, chunk = thread // CHUNKS_PER_LINE, thread % CHUNKS_PER_LINE
        passes = ceil_div(operand.tile_lines, LINES_PER_PASS)
        in_flight = RegisterAxis("y", _choose_chunks_in_flight(operand))
        width = panel_width(tile.dtype)

        with (
            b.loop(ceil_div(operand.line_length, width)) as panel,
            b.loop(passes // in_flight.extent) as batch,
        ):
            line = (batch * in_flight.extent + in_flight.expr) * LINES_PER_PASS + first_line
            element = panel * width + chunk * in_chunk.extent + in_chunk.expr
            mn, k = shared.orient(line, element)
            here = point.along(operand.mn_axes, mn_start + mn).along(operand.k_axes, k_start + k)
            in_bounds = simplify_predicate([RangeCheck(k_start + k, num_points(operand.k_axes))])
            value = block.evaluator.evaluate_padded(operand.value, here, in_bounds)
            in_tile = simplify_predicate([RangeCheck(line, operand.tile_lines)])
            offset = tile.swizzle(b, line, element)
            block.evaluator.memory.store(value, tile.memory, offset, in_tile)


def count_round_trips(operand: TiledOperand) -> int:
    """Return how often a thread waits for memory, to load one tile through its registers."""
    panels = ceil_div(operand.line_length, panel_width(operand.value.type))
    return (
        panels * ceil_div(operand.tile_lines, LINES_PER_PASS) // _choose_chunks_in_flight(operand)
    )


def _choose_chunks_in_flight(operand: TiledOperand) -> int:
    """Return how many chunks a thread loads before it stores any. The result divides its passes.

    Loads in flight hide latency, but they take registers, and a lone element takes a whole one.
    """
    passes, cost = (
        ceil_div(operand.tile_lines, LINES_PER_PASS),
        len(scalar.find_loads([operand.value])),
    )
    if not operand.has_vector_lines:
        cost *= 16 // operand.value.type.bytes // 2
    budget = 16 if isinstance(operand.value, Load) else 8
    return max((n for n in range(2, 9) if passes % n == 0 and n * cost <= budget), default=1)

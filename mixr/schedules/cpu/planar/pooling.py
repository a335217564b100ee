"""This is the CPU's pool: a reduction whose terms are the pixels in a sliding window.

    parallel for each block of results:
        stage the pixels that the block reads
        for each axis of the window: combine its taps, from one set of planes into the next
        store the block

The window is separable, so a 13x13 one takes 26 loads for each result, and not 169.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce

from mixr.algebra import scalar
from mixr.algebra.convolution import match_conv_axes
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Var
from mixr.algebra.kernel_spec import MapReduce
from mixr.algebra.scalar import Reduce, Scalar
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import MAX_SHUFFLED_STRIDE, CpuEvaluator
from mixr.schedules.cpu.blocking import BlockGrid, choose_block_size
from mixr.schedules.cpu.extreme_keys import KeyedCombiner
from mixr.schedules.cpu.loops import assume_below, loop_over_span, loop_to_reduce
from mixr.schedules.cpu.planar.staging import Planes, stage_patch, store_results
from mixr.schedules.cpu.planar.windows import Window, WindowBlocks
from mixr.targets import Cpu

PATCH_SIZES = 1 << 12, 1 << 13, 1 << 14
"""A block stages up to so many pixels. The first size stays in L1, but whole rows matter more."""
BLOCKS_PER_TASK = 8
"""A task takes up to so many blocks, so that it writes their padding only once."""
MIN_TASKS_PER_THREAD = 4
MIN_DIRECT_STRIDE = 8
"""A row of a window that does not overlap others fills a vector from this length on."""
MAX_UNROLLED_TAPS = 8
MAX_DIRECT_REUSE = 9
"""With the channels innermost, plain loads do as well until each pixel is read so many times."""


@dataclass(frozen=True)
class Pool:
    """A pool is one reduction of a kernel, with its window."""

    node: Reduce
    window: Window

    @property
    def gains_by_staging(self) -> bool:
        """This holds if loading each term from where it is would take masks, shuffles or many loads."""
        window, last = self.window, self.window.axes[-1]
        axes = [axis for axis in window.axes if axis.tap.extent > 1]
        reuse = math.prod(1 / axis.measure_patch_ratio(axis.row.extent) for axis in axes)
        if last.tap.extent == 1 and window.contiguous_axis == last:  # Vectors run along channels.
            return reuse > MAX_DIRECT_REUSE
        if reuse > 1:
            return True
        max_stride = MAX_SHUFFLED_STRIDE if len(axes) == 1 else MIN_DIRECT_STRIDE - 1
        if any(axis.dilation != 1 or axis.stride > max_stride for axis in axes):
            return False
        is_plain_sum = self.node.combiner == "arith.addf" and not window.padding[0]
        return last.tap.extent == 1 or not is_plain_sum


def match_pools(spec: MapReduce) -> list[Pool]:
    """Return a kernel's reductions as pools, or none of them if any is something else."""
    pools: list[Pool] = []
    for node in scalar.find_reductions(spec.roots):
        conv_axes = match_conv_axes(node.body, spec.rows, node.axes)
        is_window = conv_axes and len(conv_axes) == sum(axis.extent > 1 for axis in node.axes)
        if spec.columns or not is_window or scalar.find_reductions([node.body]):
            return []
        window = Window.from_operand(node.body, spec.rows, conv_axes)
        if not window.is_stageable:
            return []
        pools.append(Pool(node, window))
    return pools


def build_pools(spec: MapReduce, pools: list[Pool], cpu: Cpu, vector_width: int) -> ScheduledKernel:
    """Build the loop nest of a kernel whose reductions are all pools. They share their blocks."""
    evaluator = CpuEvaluator(cpu)
    b = evaluator.b
    widest = max(pools, key=lambda pool: math.prod(axis.reach + 1 for axis in pool.window.axes))
    fitted = [WindowBlocks.fit(widest.window, size) for size in PATCH_SIZES]
    blocks = next((each for each in fitted if hint(each.shape[-1]) == 1), fitted[-1])
    repeated = _find_repeated_axis(pools, blocks)
    counts = [1] * len(blocks.axes)
    if repeated is not None:
        limit = min(
            BLOCKS_PER_TASK, ceil_div(hint(blocks.count), MIN_TASKS_PER_THREAD * cpu.threads)
        )
        counts[repeated] = choose_block_size(blocks.shape[repeated], limit)
    grid = BlockGrid(tuple((Var("block", n),) for n in blocks.shape), tuple(counts))
    staged = [_StagedPool(evaluator, pool, blocks.limits, vector_width) for pool in pools]

    def load_results(positions: Sequence[Expr]) -> dict[Scalar, Value]:
        return {each.node: each.load_result(positions) for each in staged}

    with b.parallel(grid.count) as task, ExitStack() as loops:
        for each in staged:
            each.fill_padding()
        box = grid.locate_box(task)
        numbers = [span.start + loops.enter_context(loop_over_span(b, span)) for span in box]
        starts = blocks.locate(b, [assume_below(b, i, n) for i, n in zip(numbers, blocks.shape)])
        for each in staged:
            each.compute(starts)
        store_results(evaluator, spec.stores, blocks, starts, Point(), load_results)
    return ScheduledKernel(b, grid.count)


def _find_repeated_axis(pools: Sequence[Pool], blocks: WindowBlocks) -> int | None:
    """Find the axis with the most blocks whose padding lies alike, as channels' does."""

    def is_unpadded(number: int) -> bool:
        return not any(pool.window.is_padded(pool.window.axes[number]) for pool in pools)

    unpadded = filter(is_unpadded, range(len(blocks.axes)))
    return max(unpadded, key=lambda number: hint(blocks.shape[number]), default=None)


class _StagedPool:
    """This class emits the passes of one pool over one block."""

    def __init__(
        self, evaluator: CpuEvaluator, pool: Pool, limits: tuple[int, ...], vector_width: int
    ):
        self.evaluator, self.b = evaluator, evaluator.b
        self.node, self.window = pool.node, pool.window
        self.blocks = WindowBlocks(pool.window.axes, limits)
        self.combiner = KeyedCombiner.choose(pool.node, evaluator.cpu)
        self.lane = RegisterAxis("z", vector_width)
        factors = [axis.stride for axis in pool.window.axes]
        self.patch = self._allocate_planes(tuple(factors))
        self.passes: dict[int, Planes] = {}
        """For each axis with taps, these planes hold what the pass along it makes."""
        for number, axis in enumerate(pool.window.axes):
            if axis.tap.extent > 1:
                factors[number] = 1
                self.passes[number] = self._allocate_planes(tuple(factors))

    def fill_padding(self) -> None:
        fill = self.b.constant(self.node.type, self.window.padding[1])
        self.patch.fill(self.combiner.encode(fill))

    def compute(self, starts: Sequence[Expr]) -> None:
        """Stage and reduce the block that starts at these lines."""
        source, encode = self.patch, self.combiner.encode
        stage_patch(self.evaluator, source, self.window, self.blocks, starts, Point(), encode)
        for number, result in self.passes.items():
            self._combine_taps(source, number, result)
            source = result

    def load_result(self, positions: Sequence[Expr]) -> Value:
        planes = self.passes[max(self.passes)]
        return self.combiner.decode(planes.load(planes.locate(ZERO, positions)))

    def _allocate_planes(self, factors: Sequence[int]) -> Planes:
        lengths, slack = self.blocks.lengths, self.lane.extent
        size = math.prod(self.blocks.largest.lengths) + slack
        return Planes(self.evaluator, self.combiner.dtype, lengths, factors, size, slack=slack)

    def _combine_taps(self, source: Planes, number: int, result: Planes) -> None:
        """Combine the taps along one axis. The axes before it are done already."""
        b, blocks, lane, axis = self.b, self.blocks, self.lane, self.window.axes[number]
        counts = [*blocks.sizes[: number + 1], *blocks.lengths[number + 1 :]]
        vectors = ceil_div(blocks.measure_flat_length(counts), lane.extent)
        with b.loop(result.phases) as phase, b.loop(vectors) as i:
            flat = i * lane.extent + lane.expr

            def load_tap(tap: Expr) -> Value:
                positions = [ZERO] * len(counts)
                positions[number] = axis.locate_tap(ZERO, tap)
                plane = source.locate(ZERO, positions) + source.locate_plane(ZERO, phase)
                return source.load(plane + flat)

            combined = self._reduce(axis.tap.extent, load_tap)
            result.store(result.locate_plane(ZERO, phase) + flat, combined)

    def _reduce(self, taps: int, load_tap: Callable[[Expr], Value]) -> Value:
        b, name, dtype = self.b, self.combiner.name, self.combiner.dtype
        if taps <= MAX_UNROLLED_TAPS:
            return reduce(partial(b.apply, name), (load_tap(ZERO + tap) for tap in range(taps)))
        acc = IterArg(b.constant(dtype, self.combiner.identity, [self.lane]))
        with loop_to_reduce(b, taps, name, [acc]) as tap:
            acc.value = b.apply(name, acc.value, load_tap(tap))
        return acc.value

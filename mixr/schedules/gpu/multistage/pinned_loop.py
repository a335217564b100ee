"""This is the GEMM's main loop on AMD's chips, where the schedule fixes the order of instructions.

A step of k is cut into phases, each a slice of k for some of a warp's columns. A phase reads the next
one's fragments among its own products, and LLVM moves nothing from one phase to another. The barrier
comes before a step's last phase, which has its fragments already, and so needs its stage no more.

Every load from global memory has a whole step before its wait:

- A direct load refills a stage just after the barrier that frees it.
- Any other tile waits in registers for a step. It is then stored to the next stage, and the same
  registers start to take the tile after it. With one stage, that takes a second barrier, a phase
  earlier, and a tile may fill all of shared memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from mixr.algebra.index import ZERO, Expr, num_points
from mixr.algebra.scalar import Scalar
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.layout import AccumulatorLayout
from mixr.schedules.gpu.common.lengths import count_tiles
from mixr.schedules.gpu.multistage.pipeline import HeldTile, MultistagePipeline
from mixr.schedules.gpu.multistage.warp_mma import WarpMma

Fragments = tuple[Value, Value]


class PinnedLoop:
    """A phase takes `width` columns. `scales` has those of A and B, if the instruction takes any."""

    def __init__(
        self,
        pipeline: MultistagePipeline,
        mma: WarpMma,
        layout: AccumulatorLayout,
        point: Point,
        mn_starts: Sequence[Expr],
        width: int,
        scales: Sequence[Scalar],
    ):
        self.pipeline, self.mma, self.layout, self.point = pipeline, mma, layout, point
        self.b, self.mn_starts, self.scales = pipeline.block.b, mn_starts, scales
        self.block_k = pipeline.operands[0].block_k
        self.steps = count_tiles(num_points(pipeline.operands[0].k_axes), self.block_k)
        self.parts = [
            replace(layout, width=width, first_column=layout.first_column + start)
            for start in range(0, layout.width, width)
        ]
        self.slices = range(0, self.block_k, mma.k_granule)
        self.accs = [IterArg(self.b.constant(mma.accumulator, 0, x.axes)) for x in self.parts]
        self.held: dict[int, HeldTile] = {}
        """These are the tiles that wait in registers, by the number of their operand."""
        self.held_scales: dict[tuple[int, int], IterArg] = {}
        """These are a step's scales, by slice and by part of B. Part -1 is A."""

    def run(self) -> Value:
        """Return the product of the two operands over all of k."""
        self._fill_stages()
        a, b = map(IterArg, self._read_fragments(ZERO, 0, 0, None))
        tiles = [each for tile in self.held.values() for each in tile.registers]
        with self.b.loop(
            self.steps, [*self.accs, a, b, *tiles, *self.held_scales.values()]
        ) as step:
            a.value, b.value = self._run_step(step, (a.value, b.value))
        self.pipeline.drain()
        return self.b.concat([acc.value for acc in self.accs], self.layout.axes)

    # ---- Loads

    def _locate(self, step: Expr) -> Expr:
        """Return a step's first k. Past the end, to load the last tile again is cheaper than a branch.

        The result has the same form for every step, so that each gets the same vectors.
        """
        clamped = self.b.index(step, self.b.type_for(step + self.steps)).min(self.steps - 1)
        return self.b.bind_variable(clamped, self.steps) * self.block_k

    def _fill_stages(self) -> None:
        pipeline, first_k = self.pipeline, self._locate(ZERO)
        for i, mn in enumerate(self.mn_starts):
            if not pipeline.try_direct_load(i, ZERO, self.point, mn, first_k):
                self.held[i] = pipeline.hold_tile(i, self.point, mn, first_k)
        self.held_scales = {key: IterArg(x) for key, x in self._load_scales(ZERO).items()}
        for i in self.held:
            self._pass_on(i, ZERO)
            self.b.sched_barrier()  # The loop's waits assume its own order of loads.
        for stage in range(1, pipeline.stages):
            self._load_directly(ZERO + stage)
        pipeline.wait(pipeline.stages - 1)

    def _load_directly(self, step: Expr) -> None:
        for i, mn in enumerate(self.mn_starts):
            if i not in self.held:
                started = self.pipeline.try_direct_load(i, step, self.point, mn, self._locate(step))
                assert started

    def _pass_on(self, i: int, step: Expr) -> None:
        """Store an operand's tile of this step from its registers, and load the next into them."""
        tile, mn = self.held[i], self.mn_starts[i]
        self.pipeline.store_held_tile(i, tile, step, self.point, mn, self._locate(step))
        if self.steps != 1:
            tile.replace(self.pipeline.hold_tile(i, self.point, mn, self._locate(step + 1)))

    def _load_scales(self, step: Expr) -> dict[tuple[int, int], Value]:
        if not self.scales:
            return {}
        found: dict[tuple[int, int], Value] = {}
        block, rows = self.pipeline.block, {-1: self.layout.row}
        rows |= {i: self.mma.locate_b_columns(part) for i, part in enumerate(self.parts)}
        for k in self.slices:
            first_k = self._locate(step) + k + self.mma.locate_scaled_block(block)
            for part, mn in rows.items():
                side = int(part >= 0)
                operand = self.pipeline.operands[side]
                here = self.point.along(operand.mn_axes, self.mn_starts[side] + mn)
                here = here.along(operand.k_axes, first_k)
                scale = block.evaluator.evaluate(self.scales[side], here)
                found[k, part] = scale.broadcast(self.b.axes_of(mn))
        return found

    # ---- Products

    def _read_fragments(self, step: Expr, k: int, part: int, a: Value | None) -> Fragments:
        """Read a phase's fragments. Those of one slice share `a`, which the first of them reads."""
        lhs, rhs = self.pipeline.get_tiles(step)
        if a is None or part == 0:
            a = self.mma.read_a_fragment(self.layout, lhs, k)
        return a, self.mma.read_b_fragment(self.parts[part], rhs, k)

    def _multiply(self, k: int, part: int, fragments: Fragments) -> None:
        scales = [self.held_scales[k, each].value for each in (-1, part) if self.scales]
        acc = self.accs[part]
        acc.value = self.mma.multiply_slice(self.parts[part], *fragments, acc.value, scales)

    def _run_step(self, step: Expr, fragments: Fragments) -> Fragments:
        """Multiply one step, from its first fragments on, and return those of the next."""
        pipeline, is_only = self.pipeline, self.steps == 1
        phases = [(k, part) for k in self.slices for part in range(len(self.parts))]
        next_scales = {} if is_only else self._load_scales(step + 1)
        waiting = [*self.held] if pipeline.stages > 1 else []
        refills = pipeline.stages == 1 and not is_only
        for phase, following in pairwise(phases):
            next_fragments = self._read_fragments(step, *following, fragments[0])
            if waiting:
                self._pass_on(waiting.pop(0), step + 1)
            if refills and following == phases[-1]:
                self._refill_only_stage(step + 1)
            self._multiply(*phase, fragments)
            self.b.sched_barrier(interleave=True)
            fragments = next_fragments
        if is_only:
            self._multiply(*phases[-1], fragments)
            return fragments

        for i in waiting:
            self._pass_on(i, step + 1)
        if refills and len(phases) == 1:
            self._refill_only_stage(step + 1)
        self.b.sched_barrier()
        pipeline.wait(max(pipeline.stages - 2, 0))
        if not refills:
            self._load_directly(step + pipeline.stages)
        next_fragments = self._read_fragments(step + 1, 0, 0, None)
        self._multiply(*phases[-1], fragments)
        self.b.sched_barrier(interleave=True)
        for key, value in next_scales.items():
            self.held_scales[key].value = value
        return next_fragments

    def _refill_only_stage(self, step: Expr) -> None:
        """Wait until every wave has read its last fragments, and put this step's tiles in their place."""
        self.b.sched_barrier()
        self.pipeline.wait(0)
        assert len(self.held) == len(self.mn_starts), "a direct load needs a second stage"
        for i in self.held:
            self._pass_on(i, step)

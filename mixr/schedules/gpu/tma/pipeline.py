"""A producer passes tiles to its consumers through a ring of stages, which mbarriers guard.

The methods have the names of those of CUTLASS's `PipelineTmaAsync`:

    with pipeline.producer_acquire() as stage:    stage = pipeline.consumer_wait()
        ...  # Load into the stage.               ...  # Multiply its tiles.
                                                  pipeline.consumer_release(stage)
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from mixr.algebra.index import Expr
from mixr.dialects.simt import WARP_GROUP
from mixr.dtypes import i1, i32
from mixr.schedules.builder import Address, Value
from mixr.schedules.gpu.tma.warp_specialization import WARPS_PER_GROUP, WarpSpecializedBlock


class MbarrierPipeline:
    """Each stage has a full and an empty mbarrier.

    `state` counts through two laps of the ring, so it gives both the stage and the phase. A loop
    that acquires or waits must carry it. Paired blocks fill each other's stages by multicast, so a
    stage is empty only when both have released it.
    """

    def __init__(
        self, block: WarpSpecializedBlock, stages: int, tma_bytes: int, through_registers: bool
    ):
        self.block, self.stages = block, stages
        self.tma_bytes, self.through_registers = tma_bytes, through_registers
        full_arrivals = 1 if tma_bytes != 0 else 0
        if through_registers:
            full_arrivals += WARP_GROUP
            block.producer_uses_all_threads = True
        readers = 1 if block.ping_pong else block.consumers
        self._blocks = 2 if block.is_paired else 1
        empty_arrivals = WARPS_PER_GROUP * readers * self._blocks
        self.barriers = block.allocate_mbarriers(stages, full_arrivals, empty_arrivals)
        self.state = block.add_counter()

    def full_barrier(self, stage: Expr) -> Address:
        return Address(self.barriers, stage)

    def _empty_barrier(self, stage: Expr) -> Address:
        return Address(self.barriers, stage + self.stages)

    def _advance(self) -> tuple[Expr, Expr]:
        """Return the current stage and phase, and move on to the next."""
        b, state = self.block.b, self.state.value
        self.state.value = state.equals(2 * self.stages - 1).select(b.constant(i32, 0), state + 1)
        phase = (state >= self.stages).to(i32)
        return b.bind_variable(state - phase * self.stages, self.stages), b.bind_variable(phase, 2)

    def skip(self, count: int, times: Expr | None = None) -> None:
        """Move past `count` stages that another consumer reads, or past `times` as many."""
        period = 2 * self.stages
        distance = count % period if times is None else self.block.b.index(times * count % period)
        moved = self.state.value + distance
        self.state.value = (moved >= period).select(moved - period, moved)

    @property
    def _has_idle_threads(self) -> bool:
        """If this holds, all the producer's threads run, but only its leader fills this pipeline."""
        return self.block.producer_uses_all_threads and not self.through_registers

    @contextmanager
    def producer_acquire(self) -> Iterator[Expr]:
        """Wait for an empty stage, which the body fills. Its TMA loads must name its full barrier."""
        block, b = self.block, self.block.b
        stage, phase = self._advance()
        # Only a thread that the consumers wait for may wait for them. Any other could fall a whole
        # lap behind, take that lap's phase for its own, and then wait for one that never comes.
        with b.if_then(block.is_leader) if self._has_idle_threads else nullcontext():
            b.mbarrier_wait(self._empty_barrier(stage), 1 - phase)
            if self.tma_bytes != 0:
                b.mbarrier_arrive(
                    self.full_barrier(stage), predicate=block.is_leader, expect_bytes=self.tma_bytes
                )
            yield stage
        if self.through_registers:
            b.proxy_fence()  # wgmma reads through the async proxy.
            b.mbarrier_arrive(self.full_barrier(stage), predicate=b.constant(i1, 1))

    def consumer_wait(self) -> Expr:
        """Wait until the next stage is full, and return its number."""
        stage, phase = self._advance()
        self.block.b.mbarrier_wait(self.full_barrier(stage), phase)
        return stage

    def consumer_wait_all(self) -> None:
        """Wait for every stage of a pipeline that is filled only once."""
        with self.block.b.loop(self.stages) as stage:
            self.block.b.mbarrier_wait(self.full_barrier(stage), 0)

    def consumer_release(self, stage: Expr, conditions: Sequence[Value] = ()) -> None:
        """Say that this warp has finished reading a stage. One lane arrives at each block's barrier."""
        block = self.block
        arrives = block.b.index(block.lane) < self._blocks
        for condition in conditions:
            arrives &= condition
        rank = block.lane % 2 if block.is_paired else None
        block.b.mbarrier_arrive(self._empty_barrier(stage), predicate=arrives, rank=rank)

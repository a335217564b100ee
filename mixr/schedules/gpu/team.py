"""A block of warp groups with separate jobs, and the rings through which they pass tiles."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from xdsl.ir import Operation, SSAValue

from mixr.algebra.index import ZERO, Expr
from mixr.dialects import host, simt
from mixr.dialects.simt import WARP, WARP_GROUP
from mixr.dtypes import i1, i32, i64
from mixr.schedules.builder import Builder, Cell, Value
from mixr.schedules.evaluate import Evaluator, Scheduled
from mixr.targets import Gpu

WARPS = WARP_GROUP // WARP
BARRIER_BYTES = 512
"""Shared memory to set aside for the mbarriers of all the rings."""
ROWS = 64
"""Rows of the result that one consumer holds."""


class Team:
    """Consumer warp groups that compute, and one producer that fills their tiles.

    The blocks are persistent: there is at most one a multiprocessor, and each loops over work.
    A producer that `gathers` gets more registers than a consumer.
    With a `split`, a cluster of that many blocks shares each tile, and there is no loop.
    """

    def __init__(self, gpu: Gpu, consumers: int, work: int, split: int = 1, gathers: bool = False):
        self.gpu, self.consumers, self.work, self.gathers = gpu, consumers, work, gathers
        self.split, self.blocks = split, min(work, gpu.multiprocessors) * split
        self.threads = WARP_GROUP * (consumers + 1)
        self.b = b = Builder()
        self.evaluator = Evaluator(b)
        self.host_ops: list[Operation] = []
        self.rings: list[Ring] = []
        self.thread = b.thread(self.threads)
        self.lane = self.thread % WARP
        self._warp = b.result(simt.UniformOp, i32, (), self.thread // WARP)
        self._block = b.block_id(self.blocks)
        self.rank = self._block % split
        self._dealt: tuple[SSAValue, SSAValue] | None = None
        self.warp = ZERO
        """In the consumers' code, the warp's number among theirs."""

    @property
    def consumer(self) -> Expr:
        return self.warp // WARPS

    def elected(self) -> Value:
        return self.b.result(simt.ElectOp, i1, ())

    def cluster_barrier(self) -> None:
        self.b.effect(simt.ClusterBarrierOp, blocks=self.split)

    def table(self, data: Sequence[int]) -> SSAValue:
        """The kernel's parameter for some constant integers."""
        self.host_ops.append(op := host.ConstantOp.of(np.array(data, np.int32), i32))
        return self.b.argument(op.result)

    def look_up(self, table: SSAValue, at: Expr) -> Value:
        """An entry that the whole warp reads."""
        entry = self.evaluator.memory.load(table, at)
        # A consumer's loop keeps its uniform registers only if its bounds are known to be uniform.
        return entry if self.warp == ZERO else self.b.result(simt.UniformOp, i32, (), entry)

    def deal(self, tiles: Sequence[tuple[int, float]]) -> None:
        """Share out (tile, cost) pairs in this order, each to the block that is free first."""
        free, hands = [(0.0, n) for n in range(self.blocks)], [[] for _ in range(self.blocks)]
        for tile, cost in tiles:
            time, block = free[0]
            heapq.heapreplace(free, (time + cost, block))
            hands[block].append(tile)
        starts = np.cumsum([0, *map(len, hands)]).tolist()
        self._dealt = self.table(starts), self.table([tile for hand in hands for tile in hand])

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        b, state = self.b, [ring.turn for ring in self.rings]
        for turn in state:
            turn.value = b.constant(i32, 0)
        block = self._block
        if self.blocks == self.work * self.split:
            yield block // self.split
            return
        if self._dealt:
            starts, tiles = self._dealt
            first, end = (self.look_up(starts, block + i) for i in (0, 1))
            with b.between(first, end, 1, state) as i:
                yield b.variable(self.look_up(tiles, b.variable(i, self.work)), self.work)
            return
        with b.between(b.index(block), b.constant(i32, self.work), self.blocks, state) as tile:
            yield b.variable(tile, self.work)

    @contextmanager
    def producing(self) -> Iterator[None]:
        """The producer's code. One thread runs it, unless some tile goes through registers."""
        b = self.b
        with b.when(b.index(self.thread).equals(0)):
            for ring in self.rings:
                ring.initialize()
            b.effect(simt.ProxyFenceOp)
        with b.when(b.index(self.thread).equals(WARP)):
            for argument in b.arguments.values():
                if isinstance(argument.type, simt.TensorMap):
                    b.effect(simt.TmaPrefetchOp, argument)
        b.effect(simt.AwaitEarlierOp)
        b.effect(simt.BarrierOp, 0, threads=self.threads)
        with b.when(self._warp >= WARPS * self.consumers):
            self._set_registers(self.producer_registers)
            if self._whole_producer:
                yield
            else:
                with b.when(self._warp.equals(WARPS * self.consumers)), b.when(self.elected()):
                    yield
            if self.split > 1:
                b.effect(simt.SyncWarpOp)
                for _ in range(2):  # Those at which the consumers join their sums.
                    self.cluster_barrier()

    @contextmanager
    def consuming(self) -> Iterator[None]:
        """The consumers' code. It follows `producing` at once."""
        with self.b.otherwise():
            spare = self._registers_at_entry * (self.consumers + 1) - self.producer_registers
            self._set_registers(spare // self.consumers // 8 * 8)
            self.warp = self.b.variable(self._warp, WARPS * self.consumers)
            yield

    @property
    def _whole_producer(self) -> bool:
        return any(ring.through_registers for ring in self.rings)

    @property
    def _registers_at_entry(self) -> int:
        return self.gpu.registers_per_block // self.threads // 8 * 8

    def _set_registers(self, count: int) -> None:
        if self.consumers > 1:
            self.b.effect(simt.SetRegistersOp, count=count, grow=count > self._registers_at_entry)

    @property
    def producer_registers(self) -> int:
        if self.gathers:
            return 216
        return 104 if self._whole_producer else 24 if self.consumers == 2 else 32

    @property
    def leader(self) -> Value:
        """In the producer's code, whether this is the thread that starts copies."""
        b = self.b
        return (
            b.index(self.thread % WARP_GROUP).equals(0)
            if self._whole_producer
            else b.constant(i1, 1)
        )

    @property
    def scheduled(self) -> Scheduled:
        assert self.b.scratch_bytes <= self.gpu.shared_bytes_per_block
        return Scheduled(self.b, self.blocks, self.threads, self.host_ops)


class Ring:
    """Stages that the producer fills and the consumers drain, in turn.

    Each has a `full` and an `empty` mbarrier. A loop that fills or takes must carry `turn`.
    """

    def __init__(self, team: Team, stages: int, copied_bytes: int, through_registers: bool):
        self.team, self.stages = team, stages
        self.copied_bytes, self.through_registers = copied_bytes, through_registers
        self.barriers = team.b.scratch(i64, 2 * stages, 8)
        self.turn = Cell(team.b.constant(i32, 0))
        team.rings.append(self)

    def initialize(self) -> None:
        b = self.team.b
        fillers = bool(self.copied_bytes) + WARP_GROUP * self.through_registers
        for first, arrivals in (0, fillers), (self.stages, WARPS * self.team.consumers):
            with b.loop(self.stages) as stage:
                b.effect(simt.MbarrierInitOp, self.barriers, stage + first, arrivals=arrivals)

    def _advance(self) -> tuple[Expr, Expr]:
        """This turn's stage and the parity of its lap. The count wraps after two laps."""
        b, turn = self.team.b, self.turn.value
        self.turn.value = turn.equals(2 * self.stages - 1).choose(b.constant(i32, 0), turn + 1)
        lap = (turn >= self.stages).to(i32)
        return b.variable(turn - lap * self.stages, self.stages), b.variable(lap, 2)

    @contextmanager
    def filling(self) -> Iterator[Expr]:
        """Waits for a free stage. Copies into it count on the mbarrier of the same number."""
        b = self.team.b
        stage, parity = self._advance()
        b.effect(simt.MbarrierWaitOp, self.barriers, stage + self.stages, 1 - parity)
        if self.copied_bytes:
            operands = self.barriers, stage, self.team.leader
            b.effect(simt.MbarrierArriveOp, *operands, expect_bytes=self.copied_bytes)
        yield stage
        if self.through_registers:
            b.effect(simt.ProxyFenceOp)
            b.effect(simt.MbarrierArriveOp, self.barriers, stage, b.constant(i1, 1))

    def take(self) -> Expr:
        stage, parity = self._advance()
        self.team.b.effect(simt.MbarrierWaitOp, self.barriers, stage, parity)
        return stage

    def take_all(self) -> None:
        """Waits for every stage of a ring that is filled only once."""
        with self.team.b.loop(self.stages) as stage:
            self.team.b.effect(simt.MbarrierWaitOp, self.barriers, stage, 0)

    def release(self, stage: Expr, conditions: Sequence[Value] = ()) -> None:
        """One arrival for each consumer warp, once the warp has finished reading the stage."""
        b = self.team.b
        arrives = b.index(self.team.lane).equals(0)
        for condition in conditions:
            arrives &= condition
        b.effect(simt.MbarrierArriveOp, self.barriers, stage + self.stages, arrives)

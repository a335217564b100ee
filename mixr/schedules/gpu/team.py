"""A block of warp groups with separate jobs, and the rings through which they pass tiles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import Operation

from mixr.algebra.index import ZERO, Expr
from mixr.dialects import simt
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
    """

    def __init__(self, gpu: Gpu, consumers: int, work: int):
        self.gpu, self.consumers, self.work = gpu, consumers, work
        self.threads, self.blocks = WARP_GROUP * (consumers + 1), min(work, gpu.multiprocessors)
        self.b = b = Builder()
        self.evaluator = Evaluator(b)
        self.host_ops: list[Operation] = []
        self.rings: list[Ring] = []
        self.thread = b.thread(self.threads)
        self.lane = self.thread % WARP
        self._warp = b.result(simt.UniformOp, i32, (), self.thread // WARP)
        self.warp = ZERO
        """In the consumers' code, the warp's number among theirs."""

    @property
    def consumer(self) -> Expr:
        return self.warp // WARPS

    def elected(self) -> Value:
        return self.b.result(simt.ElectOp, i1, ())

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        b, state = self.b, [ring.turn for ring in self.rings]
        for turn in state:
            turn.value = b.constant(i32, 0)
        block = b.block_id(self.blocks)
        if self.blocks == self.work:
            yield block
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
            if self.consumers > 1:
                b.effect(simt.SetRegistersOp, count=self._producer_registers)
            if self._whole_producer:
                yield
                return
            with b.when(self._warp.equals(WARPS * self.consumers)), b.when(self.elected()):
                yield

    @contextmanager
    def consuming(self) -> Iterator[None]:
        """The consumers' code. It follows `producing` at once."""
        with self.b.otherwise():
            if self.consumers > 1:
                at_entry = self.gpu.registers_per_block // self.threads // 8 * 8
                spare = at_entry * (self.consumers + 1) - self._producer_registers
                self.b.effect(
                    simt.SetRegistersOp, count=spare // self.consumers // 8 * 8, grow=True
                )
            self.warp = self.b.variable(self._warp, WARPS * self.consumers)
            yield

    @property
    def _whole_producer(self) -> bool:
        return any(ring.through_registers for ring in self.rings)

    @property
    def _producer_registers(self) -> int:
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

    def release(self, stage: Expr, conditions: Sequence[Value] = ()) -> None:
        """One arrival for each consumer warp, once the warp has finished reading the stage."""
        b = self.team.b
        arrives = b.index(self.team.lane).equals(0)
        for condition in conditions:
            arrives &= condition
        b.effect(simt.MbarrierArriveOp, self.barriers, stage + self.stages, arrives)

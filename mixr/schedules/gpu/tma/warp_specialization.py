"""A block of warp groups with separate jobs."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, RangeCheck, simplify_predicate
from mixr.dialects import simt
from mixr.dialects.simt import WARP, WARP_GROUP
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import i1, i32, i64
from mixr.schedules.builder import Address, IterArg, RegisterAxis, Value, ceil_div
from mixr.schedules.gpu.common.block import Block
from mixr.targets import Gpu

WARPS = WARP_GROUP // WARP
BARRIER_BYTES = 1024
"""Shared memory to set aside for all the mbarriers."""
ROWS = 64
"""Rows of one product of a consumer."""


class Team(Block):
    """Consumer warp groups that compute, and one producer that fills their tiles.

    The blocks are persistent: there is at most one a multiprocessor, and each loops over tiles.
    A producer that `gathers` gets more registers than a consumer.
    With a `split`, a cluster of that many blocks shares each tile, and there is no loop.
    `paired` blocks take two neighbouring tiles together, which count as one and share loads.
    Consumers that `alternate` each take every other tile whole.
    """

    def __init__(
        self,
        gpu: Gpu,
        consumers: int,
        tiles: int,
        split: int = 1,
        gathers: bool = False,
        paired: bool = False,
        alternate: bool = False,
    ):
        self.consumers, self.tiles, self.gathers = consumers, tiles, gathers
        self.split, self.paired, self.alternate = split, paired, alternate
        self.cluster = 2 if paired else split
        self.clusters = min(tiles, gpu.multiprocessors // (1 + paired))
        super().__init__(gpu, WARP_GROUP * (consumers + 1), self.clusters * self.cluster)
        self.carried: list[IterArg] = []
        """Counters that start at 0, and go on from one tile to the next."""
        self.whole_producer = False
        """Whether all the producer's threads run its code, and not just one."""
        self.cluster_number, self.rank = self.number // self.cluster, self.number % self.cluster
        self._mbarriers: list[tuple[SSAValue, int, int, int]] = []
        self.warp = ZERO
        """In the consumers' code, the warp's number among theirs."""

    @property
    def consumer(self) -> Expr:
        return self.warp // WARPS

    def elected(self) -> Value:
        return self.b.elect()

    def fence_warp(self) -> None:
        """Put the warp's accesses to shared memory before the copies that it starts or allows next."""
        self.b.proxy_fence()
        self.b.sync_warp()

    def clear(self, memory: SSAValue, start: Expr, count: int) -> None:
        """The consumers zero so many elements of shared memory, which fill whole runs of 16 bytes."""
        dtype, threads = dtype_of(memory.type), WARP_GROUP * self.consumers
        run = RegisterAxis("z", 16 // dtype.bytes)
        trip = RegisterAxis("y", ceil_div(count, threads * run.extent))
        at = (trip.expr * threads + self.warp * WARP + self.lane) * run.extent + run.expr
        zero = self.b.constant(dtype, 0)
        self.evaluator.memory.store(
            zero, memory, start + at, simplify_predicate([RangeCheck(at, count)])
        )

    def consumers_barrier(self) -> None:
        """Its number comes after those of the turns."""
        self.b.barrier(WARP_GROUP * self.consumers, number=self.consumers + 1)

    def cluster_barrier(self, publishes: bool = True) -> None:
        release = None if publishes else self.b.constant(i1, 0)
        self.b.cluster_barrier(self.cluster, release=release)

    def mbarriers(self, count: int, *arrivals: int) -> SSAValue:
        """`count` of them for each number of arrivals. They are ready before any job starts."""
        memory = self.b.allocate_scratch(i64, count * len(arrivals), 8)
        self._mbarriers += [(memory, i * count, count, n) for i, n in enumerate(arrivals)]
        return memory

    def counter(self) -> IterArg:
        self.carried.append(IterArg(self.b.constant(i32, 0)))
        return self.carried[-1]

    def look_up(self, table: SSAValue, at: Expr) -> Value:
        entry = super().look_up(table, at)
        # A consumer's loop keeps its uniform registers only if its bounds are known to be uniform.
        return entry if self.warp == ZERO else self.b.read_first_lane(entry)

    # ---- Jobs

    @contextmanager
    def producing(self) -> Iterator[None]:
        """The producer's code. One thread runs it, unless some tile goes through registers."""
        b = self.b
        for memory, first, count, arrivals in self._mbarriers:
            with b.if_then(b.index(self.thread) < count):
                b.mbarrier_init(Address(memory, self.thread + first), arrivals)
        b.proxy_fence()
        with b.if_then(b.index(self.thread).equals(WARP_GROUP)):
            for argument in b.arguments.values():
                if isinstance(argument.type, simt.TensorMapType):
                    b.tma_prefetch(argument)
        if self.paired:
            self.cluster_barrier()
        b.grid_dependency_wait()
        b.barrier(self.threads)
        with b.if_then(self.warp_value >= WARPS * self.consumers):
            self._set_registers(self.producer_registers)
            if self.whole_producer:
                yield
            else:
                with (
                    b.if_then(self.warp_value.equals(WARPS * self.consumers)),
                    b.if_then(self.elected()),
                ):
                    yield
            if self.cluster > 1:
                b.sync_warp()
                for _ in range(1 if self.paired else 2):  # Those that the consumers come to.
                    self.cluster_barrier(publishes=self.paired)

    @contextmanager
    def consuming(self) -> Iterator[None]:
        """The consumers' code. It follows `producing` at once."""
        with self.b.or_else():
            self._set_registers(self.consumer_registers)
            self.warp = self.b.bind_variable(self.warp_value, WARPS * self.consumers)
            for counter in self.carried:
                counter.value = self.b.constant(i32, 0)
            yield
            if self.paired:  # A block must outlast the other's arrivals at its mbarriers.
                self.cluster_barrier()

    @property
    def _registers_at_entry(self) -> int:
        return self.gpu.registers_per_block // self.threads // 8 * 8

    def _set_registers(self, count: int) -> None:
        if self.consumers > 1:
            self.b.set_max_registers(count, increase=count > self._registers_at_entry)

    @property
    def producer_registers(self) -> int:
        if self.gathers:
            return 216
        return 104 if self.whole_producer else 24 if self.consumers == 2 else 32

    @property
    def consumer_registers(self) -> int:
        if self.consumers == 1:
            return self.gpu.registers_per_thread
        spare = self._registers_at_entry * (self.consumers + 1) - self.producer_registers
        return spare // self.consumers // 8 * 8

    @property
    def leader(self) -> Value:
        """In the producer's code, whether this is the thread that starts copies."""
        b = self.b
        return (
            b.index(self.thread % WARP_GROUP).equals(0)
            if self.whole_producer
            else b.constant(i1, 1)
        )

    # ---- Consumers in turn

    def give_first_turn(self) -> None:
        b = self.b
        with b.if_then(b.index(self.consumer).equals(self.consumers - 1)):
            b.barrier_arrive(2 * WARP_GROUP, number=1)

    def take_turn(self) -> None:
        self.b.barrier(2 * WARP_GROUP, number=self.consumer + 1)

    def pass_turn(self) -> None:
        following = (self.consumer + 1) % self.consumers
        self.b.barrier_arrive(2 * WARP_GROUP, number=following + 1)

"""Under warp specialization, a block's warpgroups have roles: one producer, and some consumers.

The producer loads tiles, and the consumers multiply them and write the result. A kernel is built as
the two branches of one `if`:

    with block.producer_role():
        ...
    with block.consumer_role():
        ...
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, RangeCheck, simplify_predicate
from mixr.dialects import simt
from mixr.dialects.simt import WARP, WARP_GROUP
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import i1, i32, i64
from mixr.schedules.builder import Address, IterArg, RegisterAxis, Value, ceil_div
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.lengths import is_within
from mixr.targets import Gpu

WARPS_PER_GROUP = WARP_GROUP // WARP
WGMMA_M = 64
"""One wgmma of a consumer has this many rows."""
MBARRIER_BYTES = 1024
"""A tiling sets aside this much shared memory for all its mbarriers."""


class _MbarrierArray(NamedTuple):
    memory: SSAValue
    first: int
    length: int
    arrivals: int


class WarpSpecializedBlock(ThreadBlock):
    """This block has `consumers` warpgroups, and then the producer's.

    Blocks are persistent: there is at most one a multiprocessor, and each loops over its `tiles`.

    - With a `split` of more than 1, a cluster of so many blocks shares each tile, as in split-K,
      and there is no loop, however many tiles there are.
    - If it `is_paired`, a cluster of two blocks takes two neighbouring tiles, which count as one and
      share an operand by multicast.
    - With `ping_pong`, each consumer takes every other tile whole. Otherwise they are cooperative:
      each takes some rows of every tile.
    - If the `producer_gathers`, it gets more registers than a consumer.
    """

    def __init__(
        self,
        gpu: Gpu,
        consumers: int,
        tiles: int,
        *,
        split: int = 1,
        is_paired: bool = False,
        ping_pong: bool = False,
        producer_gathers: bool = False,
    ):
        self.consumers, self.tiles, self.producer_gathers = consumers, tiles, producer_gathers
        self.split, self.is_paired, self.ping_pong = split, is_paired, ping_pong
        self.cluster_size = 2 if is_paired else split
        self.max_clusters = gpu.multiprocessors // 2 if is_paired else gpu.multiprocessors
        self.is_persistent = split == 1 and (ping_pong or not is_within(tiles, self.max_clusters))
        """If this is false, each cluster has just one tile. Otherwise each has at least one."""
        self.clusters = sizes.minimum(tiles, self.max_clusters) if self.is_persistent else tiles
        super().__init__(gpu, WARP_GROUP * (consumers + 1), self.clusters * self.cluster_size)
        self.cluster_id = self.block_id // self.cluster_size
        self.cluster_rank = self.block_id % self.cluster_size
        self.counters: list[IterArg] = []
        """These start at 0 in each role, and the loop over tiles carries them."""
        self.producer_uses_all_threads = False
        """One thread is enough to issue TMA loads. A tile that goes through registers needs all."""
        self.in_consumer = False
        """This says which role's code is being built."""
        self.warp = ZERO
        """In the consumers' code, this numbers their warps."""
        self._mbarriers: list[_MbarrierArray] = []

    @property
    def consumer(self) -> Expr:
        return self.warp // WARPS_PER_GROUP

    @property
    def is_leader(self) -> Value:
        """In the producer's code, this holds for the one thread that issues TMA loads."""
        if self.producer_uses_all_threads:
            return self.b.index(self.thread % WARP_GROUP).equals(0)
        return self.b.constant(i1, 1)

    def allocate_mbarriers(self, count: int, *arrivals: int) -> SSAValue:
        """Allocate `count` mbarriers for each number of arrivals. They are ready before any role."""
        memory = self.b.allocate_scratch(i64, count * len(arrivals), 8)
        for i, expected in enumerate(arrivals):
            self._mbarriers.append(_MbarrierArray(memory, i * count, count, expected))
        return memory

    def add_counter(self) -> IterArg:
        self.counters.append(IterArg(self.b.constant(i32, 0)))
        return self.counters[-1]

    def make_uniform(self, value: Value) -> Value:
        # A consumer's loop keeps its uniform registers only if its bounds are known to be uniform.
        return self.b.read_first_lane(value) if self.in_consumer else value

    def clear_shared(self, memory: SSAValue, start: Expr, count: int, most: int = 0) -> None:
        """The consumers zero `count` elements of shared memory, which fill whole 16-byte vectors.

        A symbolic count never exceeds `most`.
        """
        dtype, threads = dtype_of(memory.type), WARP_GROUP * self.consumers
        element = RegisterAxis("z", 16 // dtype.bytes)
        own_vector = RegisterAxis("y", ceil_div(most or count, threads * element.extent))
        vector = own_vector.expr * threads + self.warp * WARP + self.lane
        offset = vector * element.extent + element.expr
        in_range = simplify_predicate([RangeCheck(offset, count)])
        self.evaluator.memory.store(self.b.constant(dtype, 0), memory, start + offset, in_range)

    # ---- Roles

    def _emit_prologue(self) -> None:
        """Do all that can overlap the launch before this one, and then wait for that to end."""
        b = self.b
        for array in self._mbarriers:
            with b.if_then(b.index(self.thread) < array.length):
                b.mbarrier_init(Address(array.memory, self.thread + array.first), array.arrivals)
        b.proxy_fence()
        with b.if_then(b.index(self.thread).equals(WARP_GROUP)):
            for argument in b.arguments.values():
                if isinstance(argument.type, simt.TensorMapType):
                    b.tma_prefetch(argument)
        if self.is_paired:
            self.sync_cluster()
        b.grid_dependency_wait()
        b.barrier(self.threads)

    @contextmanager
    def producer_role(self) -> Iterator[None]:
        """The body is the producer's code. All mbarriers and tensor maps must exist by now."""
        b, first_warp = self.b, WARPS_PER_GROUP * self.consumers
        self._emit_prologue()
        with b.if_then(self.warp_id >= first_warp):
            self._set_registers(self.producer_registers)
            if self.producer_uses_all_threads:
                yield
            else:
                with b.if_then(self.warp_id.equals(first_warp)), b.if_then(b.elect()):
                    yield
            # A cluster barrier counts every thread, so the producer joins those of the consumers.
            if self.is_paired:
                b.sync_warp()
                self.sync_cluster()
            elif self.split > 1:
                b.sync_warp()
                self.sync_cluster(release=False)
                self.sync_cluster(release=False)

    @contextmanager
    def consumer_role(self) -> Iterator[None]:
        """The body is the consumers' code. It must follow `producer_role` at once."""
        with self.b.or_else():
            self._set_registers(self.consumer_registers)
            self.in_consumer = True
            self.warp = self.b.bind_variable(self.warp_id, WARPS_PER_GROUP * self.consumers)
            for counter in self.counters:
                counter.value = self.b.constant(i32, 0)
            yield
            if self.is_paired:  # A block must outlast the other's arrivals at its mbarriers.
                self.sync_cluster()

    # ---- Registers, which setmaxnreg moves between the roles in multiples of 8

    @property
    def _registers_at_entry(self) -> int:
        return self.gpu.registers_per_block // self.threads // 8 * 8

    @property
    def producer_registers(self) -> int:
        if self.producer_gathers:
            return 216
        if self.producer_uses_all_threads:
            return 104
        return 24 if self.consumers == 2 else 32

    @property
    def consumer_registers(self) -> int:
        if self.consumers == 1:
            return self.gpu.registers_per_thread
        remaining = self._registers_at_entry * (self.consumers + 1) - self.producer_registers
        return remaining // self.consumers // 8 * 8

    def _set_registers(self, count: int) -> None:
        if self.consumers > 1:  # With just one, both roles already have all that a thread can.
            self.b.set_max_registers(count, increase=count > self._registers_at_entry)

    # ---- Barriers. Named barrier 0 is the block's, and barrier 1 + i is the turn of consumer i.

    def fence_warp(self) -> None:
        """Order the warp's accesses to shared memory before the TMA that it issues or allows next."""
        self.b.proxy_fence()
        self.b.sync_warp()

    def sync_consumers(self) -> None:
        self.b.barrier(WARP_GROUP * self.consumers, number=self.consumers + 1)

    def sync_cluster(self, release: bool = True) -> None:
        """Wait for the whole cluster. With `release`, this thread's writes become visible to it."""
        condition = None if release else self.b.constant(i1, 0)
        self.b.cluster_barrier(self.cluster_size, release=condition)

    def start_turns(self) -> None:
        """Give consumer 0 the first turn at the tensor cores, as CUTLASS's order barrier does."""
        b = self.b
        with b.if_then(b.index(self.consumer).equals(self.consumers - 1)):
            b.barrier_arrive(2 * WARP_GROUP, number=1)

    def wait_for_turn(self) -> None:
        self.b.barrier(2 * WARP_GROUP, number=self.consumer + 1)

    def pass_turn(self) -> None:
        next_consumer = (self.consumer + 1) % self.consumers
        self.b.barrier_arrive(2 * WARP_GROUP, number=next_consumer + 1)

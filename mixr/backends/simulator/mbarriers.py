"""Handlers for mbarriers and the proxy fence, as the PTX ISA describes them."""

from collections.abc import Iterator

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.dialects import simt
from mixr.dialects.simt.nvidia import MAX_MBARRIER_COUNT


@handles(simt.MbarrierInitOp)
def _mbarrier_init(op: simt.MbarrierInitOp) -> Handler:
    def run(group: LaneGroup, barriers: BufferView, index: Array) -> None:
        for which, lanes in group.group_by_value(index, group.active):
            warp = int(group.warps(lanes)[0])
            group.shared.initialize(barriers.address_of(which), warp, op.arrivals)

    return run


def _arrive(
    group: LaneGroup, shared: SharedMemory, address: int, lanes: Array, expected: int
) -> None:
    barrier, count = shared.mbarrier(address, warps := group.warps(lanes)), int(lanes.sum())
    shared.note_remote_access(warps)
    group.clocks.release(warps, barrier.pending_clock)
    barrier.missing_arrivals -= count
    barrier.expected_bytes += count * expected
    if barrier.missing_arrivals < 0:
        raise Fault("races ahead: its mbarrier gets more arrivals than a phase has")
    barrier.advance_if_complete()


@handles(simt.MbarrierArriveOp)
def _mbarrier_arrive(op: simt.MbarrierArriveOp) -> Handler:
    expected = op.expect_bytes or 0

    def run(
        group: LaneGroup, barriers: BufferView, index: Array, predicate: Array, *rank: Array
    ) -> None:
        for which, lanes in group.group_by_value(index, group.where(predicate)):
            blocks = group.group_by_value(rank[0], lanes) if rank else [(group.shared.rank, lanes)]
            for block, its in blocks:
                _arrive(group, group.peer(block), barriers.address_of(which), its, expected)

    return run


@handles(simt.MbarrierArriveExpectOp)
def _mbarrier_arrive_expect(op: simt.MbarrierArriveExpectOp) -> Handler:
    def run(
        group: LaneGroup, barriers: BufferView, index: Array, predicate: Array, counts: Array
    ) -> None:
        for which, lanes in group.group_by_value(index, group.where(predicate)):
            for expected, its in group.group_by_value(counts, lanes):
                if not 0 <= expected <= MAX_MBARRIER_COUNT:
                    raise Fault(f"expects {expected} bytes, which an mbarrier cannot count")
                _arrive(group, group.shared, barriers.address_of(which), its, expected)

    return run


@handles(simt.MbarrierWaitOp)
def _mbarrier_wait(op: simt.MbarrierWaitOp) -> Handler:
    def run(group: LaneGroup, barriers: BufferView, index: Array, parity: Array) -> Iterator[None]:
        for which, lanes in group.group_by_value(index, group.active):
            barrier = group.shared.mbarrier(barriers.address_of(which), warps := group.warps(lanes))
            while barrier.phases % 2 == group.uniform(parity):
                if not barrier.copies:
                    yield
                    continue
                barrier.expected_bytes -= barrier.copies.pop(0)()
                barrier.advance_if_complete()
                group.clocks.events += 1
            group.clocks.acquire(warps, barrier.completed_clock)
            barrier.waited_at.update(zip(warps.tolist(), group.clocks.now(warps).tolist()))

    return run


@handles(simt.ProxyFenceOp)
def _proxy_fence(op: simt.ProxyFenceOp) -> Handler:
    return lambda group: group.clocks.proxy_fence(group.warps())

"""Blocks that run together, and read each other's shared memory."""

from collections.abc import Iterator

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault
from mixr.backends.simulator.threads import Meaning, means
from mixr.dialects import simt
from mixr.dialects.simt import WARP


@means("simt.cluster_barrier")
def _cluster_barrier(op: simt.ClusterBarrierOp) -> Meaning:
    def run(group: Group, *publishes: Array) -> Iterator[None]:
        group.require_whole(WARP)
        clocks, warps = group.clocks, group.warps()
        publishing = group.warps(group.where(publishes[0])) if publishes else warps
        meeting = clocks.arrive(None, len(warps), clocks.warps, publishing)
        if meeting.done:
            for shared in group.cluster:
                shared.visited_at[:] = 0
        while not meeting.done:
            yield
        clocks.learn(warps, meeting.clock)

    return run


@means("simt.cluster_load")
def _cluster_load(op: simt.ClusterLoadOp) -> Meaning:
    def run(group: Group, buffer: Buffer, index: Array, rank: Array) -> Array:
        elements, peer = buffer.elements, group.peer(group.uniform(rank))
        run, starts = 16 // elements.itemsize, group.lanes(index)[group.active, 0]
        if buffer.address is None or ((starts < 0) | (starts > len(elements) - run)).any():
            raise Fault("is out of bounds of its buffer of shared memory")
        if ((addresses := buffer.address + starts * elements.itemsize) % 16).any():
            raise Fault("moves 16 bytes at an address that is not a multiple of that")
        peer.read(group.warp_of[group.active][:, None], peer.granules(addresses, 16))
        peer.visit(group.warps())
        result = np.zeros((group.size, run), elements.dtype)
        result[group.active] = peer.bytes.reshape(-1, 16)[addresses // 16].view(elements.dtype)
        return result

    return run

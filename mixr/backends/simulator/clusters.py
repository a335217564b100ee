"""Handlers for thread block clusters, whose blocks read each other's shared memory."""

from collections.abc import Iterator

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.shared_memory import Fault
from mixr.dialects import simt
from mixr.dialects.simt import WARP


@handles(simt.ClusterBarrierOp)
def _cluster_barrier(op: simt.ClusterBarrierOp) -> Handler:
    def run(group: LaneGroup, *release: Array) -> Iterator[None]:
        group.require_converged(WARP)
        clocks, warps = group.clocks, group.warps()
        releasing = group.warps(group.where(release[0])) if release else warps
        phase = clocks.arrive(None, len(warps), clocks.warps, releasing)
        if phase.done:
            for shared in group.cluster:
                shared.remote_access_at[:] = 0
        while not phase.done:
            yield
        clocks.acquire(warps, phase.clock)

    return run


@handles(simt.ClusterLoadOp)
def _cluster_load(op: simt.ClusterLoadOp) -> Handler:
    def run(group: LaneGroup, buffer: BufferView, index: Array, rank: Array) -> Array:
        elements, peer = buffer.elements, group.peer(group.uniform(rank))
        run, starts = 16 // elements.itemsize, group.per_lane(index)[group.active, 0]
        if buffer.address is None or ((starts < 0) | (starts > len(elements) - run)).any():
            raise Fault("is out of bounds of its buffer of shared memory")
        if ((addresses := buffer.address + starts * elements.itemsize) % 16).any():
            raise Fault("moves 16 bytes at an address that is not a multiple of that")
        peer.read(group.warp_of[group.active][:, None], peer.granules(addresses, 16))
        peer.note_remote_access(group.warps())
        result = np.zeros((group.size, run), elements.dtype)
        result[group.active] = peer.bytes.reshape(-1, 16)[addresses // 16].view(elements.dtype)
        return result

    return run

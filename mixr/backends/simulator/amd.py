"""Handlers for AMD's ops: direct and transposed loads, and scaled matrix instructions."""

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.mma import multiply_fragments
from mixr.backends.simulator.shared_memory import Fault
from mixr.backends.simulator.threads import prepare_copy
from mixr.dialects import simt


@handles(simt.SchedBarrierOp)
def _sched_barrier(op: simt.SchedBarrierOp) -> Handler:
    return lambda group: None


@handles(simt.DirectLoadOp)
def _direct_load(op: simt.DirectLoadOp) -> Handler:
    """Each run is a commit group of its own, since a wait counts runs."""
    copies = [
        prepare_copy([offset], [tile_offset], op.run_length)
        for offset, tile_offset in zip(op.offsets, op.tile_offsets)
    ]

    def run(
        group: LaneGroup,
        tile: BufferView,
        tile_index: Array,
        buffer: BufferView,
        index: Array,
        *mask: Array,
    ) -> None:
        group.require_converged(group.warp_size)
        by_wave = group.per_lane(tile_index)[group.active]
        by_wave = by_wave.reshape(-1, group.warp_size, tile_index.shape[1])
        if (by_wave != by_wave[:, :1]).any():
            raise Fault("has a tile index that differs within a wave")
        places = tile_index + group.threads[:, None] % group.warp_size * op.run_length
        for r, copy in enumerate(copies):
            place, start, *bit = (x[:, [r % x.shape[1]]] for x in (places, index, *mask))
            copy(group, tile, place, buffer, start, *bit)
            group.copies.commit()

    return run


@handles(simt.DirectLoadWaitOp)
def _direct_load_wait(op: simt.DirectLoadWaitOp) -> Handler:
    return lambda group: group.copies.wait(op.pending)


@handles(simt.LoadTransposedOp)
def _load_transposed(op: simt.LoadTransposedOp) -> Handler:
    offsets, size = np.array(op.offsets, np.int64), simt.TRANSPOSED_RUN

    def run(group: LaneGroup, tile: BufferView, index: Array) -> Array:
        group.require_converged(group.warp_size)
        starts = group.per_lane(index + offsets)[group.active]
        lanes = np.flatnonzero(group.active).repeat(len(offsets))
        group.check_access(tile, starts.ravel(), size, lanes, writes=False)
        # Axes: matrix, row, quarter of the row, load, column in that quarter.
        read = tile.elements[starts[..., None] + np.arange(size)].reshape(
            -1, size, 4, len(offsets), size
        )
        result = np.zeros((group.size, len(offsets) * size), tile.elements.dtype)
        result[group.active] = read.transpose(0, 2, 4, 3, 1).reshape(len(starts), -1)
        return result

    return run


@handles(simt.ScaledMmaOp)
def _scaled_mma(op: simt.ScaledMmaOp) -> Handler:
    def scale(x: Array, scales: Array) -> Array:
        return x.astype(np.float64) * scales.astype(np.float64).repeat(
            x.shape[1] // scales.shape[1], 1
        )

    return lambda group, a, b, c, a_scales, b_scales: multiply_fragments(
        group, op.instruction, scale(a, a_scales), scale(b, b_scales), c
    )

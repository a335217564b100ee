"""Handlers for the ops of a thread: ids, registers, loads, stores, cp.async, shuffles and barriers."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from xdsl.dialects import vector

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.shared_memory import Fault
from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import dtype_of, length_of


@handles(simt.ThreadIdOp)
def _thread_id(op: simt.ThreadIdOp) -> Handler:
    return lambda group: group.threads[:, None]


@handles(simt.BlockIdOp)
def _block_id(op: simt.BlockIdOp) -> Handler:
    return lambda group: group.blocks[:, None]


@handles(simt.ElectOp)
def _elect(op: simt.ElectOp) -> Handler:
    return lambda group: group.threads[:, None] % group.warp_size == 0


@handles(simt.SyncWarpOp)
def _sync_warp(op: simt.SyncWarpOp) -> Handler:
    return lambda group: group.require_converged(group.warp_size)


@handles(simt.SetMaxRegistersOp)
def _set_max_registers(op: simt.SetMaxRegistersOp) -> Handler:
    return lambda group: group.require_converged(simt.WARP_GROUP)


@handles(simt.ReadFirstLaneOp)
def _read_first_lane(op: simt.ReadFirstLaneOp) -> Handler:
    return lambda group, x: group.per_lane(x)[:: group.warp_size].repeat(group.warp_size, 0)


@handles(simt.GridDependencyWaitOp)
def _grid_dependency_wait(op: simt.GridDependencyWaitOp) -> Handler:
    def run(group: LaneGroup) -> None:
        group.precedes_grid_wait = False

    return run


@handles(simt.LaunchDependentsOp)
def _launch_dependents(op: simt.LaunchDependentsOp) -> Handler:
    return lambda group: None


@handles(vector.BroadcastOp)
def _broadcast(op: vector.BroadcastOp) -> Handler:
    length = length_of(op.results[0].type)
    return lambda group, x: x.repeat(length, 1)


@handles(vector.ExtractOp, vector.ShuffleOp)
def _vector_shuffle(op: vector.ShuffleOp | vector.ExtractOp) -> Handler:
    mask = np.array(arithmetic.shuffle_mask(op))
    if mask.max() < length_of(op.operands[0].type):
        return lambda group, first, *_: first.take(mask, 1)
    return lambda group, *both: np.hstack([group.per_lane(x) for x in both]).take(mask, 1)


@handles(simt.ReinterpretOp)
def _reinterpret(op: simt.ReinterpretOp) -> Handler:
    dtype = dtype_of(op.result.type).numpy
    return lambda group, x: np.ascontiguousarray(x).view(dtype)


@handles(simt.PermuteBytesOp)
def _permute_bytes(op: simt.PermuteBytesOp) -> Handler:
    def run(group: LaneGroup, low: Array, high: Array, selector: Array) -> Array:
        if (selector & 0x8888).any():
            raise Fault("selects a byte whose number is not from 0 to 7")
        both = high.astype(np.int64) << 32 | low.view(np.uint32)
        chosen = ((both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))
        return np.asarray(sum(chosen)).astype(np.int32)

    return run


@handles(simt.ScratchOp)
def _scratch(op: simt.ScratchOp) -> Handler:
    dtype, start = dtype_of(op.result.type), op.offset
    stop = start + length_of(op.result.type) * dtype.bytes

    def run(group: LaneGroup) -> BufferView:
        if not 0 <= start <= stop <= len(group.shared.bytes):
            raise Fault(
                f"is out of bounds: the block has {len(group.shared.bytes)} bytes of shared memory"
            )
        return BufferView(group.shared.bytes[start:stop].view(dtype.numpy), start)

    return run


def _prepare_access(
    run_offsets: Sequence[int], run: int, writes: bool = False
) -> Callable[..., tuple[Array, Array]]:
    offsets = np.array(run_offsets, np.int64)

    def locate(
        group: LaneGroup, buffer: BufferView, index: Array, mask: Array | None
    ) -> tuple[Array, Array]:
        """Return which runs of which lanes are moved, and the elements of each."""
        starts = group.per_lane(index + offsets)
        active = group.active[:, None]
        moved = np.broadcast_to(active if mask is None else active & mask, starts.shape)
        starts = starts[moved]
        group.check_access(buffer, starts, run, moved.nonzero()[0], writes)
        return moved, starts[:, None] + np.arange(run)

    return locate


@handles(simt.LoadOp)
def _load(op: simt.LoadOp) -> Handler:
    locate = _prepare_access(op.offsets, op.run_length)

    def run(group: LaneGroup, buffer: BufferView, index: Array, mask: Array | None = None) -> Array:
        moved, elements = locate(group, buffer, index, mask)
        result = np.zeros((*moved.shape, elements.shape[1]), buffer.elements.dtype)
        result[moved] = buffer.elements[elements]
        return result.reshape(group.size, -1)

    return run


@handles(simt.StoreOp)
def _store(op: simt.StoreOp) -> Handler:
    locate = _prepare_access(op.offsets, op.run_length, writes=True)

    def run(
        group: LaneGroup, value: Array, buffer: BufferView, index: Array, mask: Array | None = None
    ) -> None:
        moved, elements = locate(group, buffer, index, mask)
        buffer.elements[elements] = group.per_lane(value).reshape(*moved.shape, -1)[moved]

    return run


@handles(simt.AsyncCopyOp)
def _async_copy(op: simt.AsyncCopyOp) -> Handler:
    return prepare_copy(op.offsets, op.tile_offsets, op.run_length)


def prepare_copy(offsets: Sequence[int], places: Sequence[int], size: int) -> Handler:
    """Return what starts a copy to shared memory, in runs of `size` elements."""
    tile_offsets, locate = np.array(places), _prepare_access(offsets, size)

    def run(
        group: LaneGroup,
        tile: BufferView,
        tile_index: Array,
        buffer: BufferView,
        index: Array,
        *mask: Array,
    ) -> None:
        moved, elements = locate(group, buffer, index, mask[0] if mask else None)
        data = np.zeros((*moved.shape, size), buffer.elements.dtype)
        data[moved] = buffer.elements[elements]
        starts, data = (
            group.per_lane(tile_index + tile_offsets)[group.active].ravel(),
            data[group.active],
        )
        lanes = np.flatnonzero(group.active).repeat(len(tile_offsets))
        group.check_access(tile, starts, size, lanes, writes=True)
        shared, warps = group.shared, group.warp_of[lanes][:, None]
        granules = shared.granules((tile.address or 0) + starts * tile.elements.itemsize, 16)
        shared.written_at[granules] = np.iinfo(np.int32).max  # No barrier orders it yet.

        def finish() -> None:
            tile.elements[starts[:, None] + np.arange(size)] = data.reshape(-1, size)
            shared.written_at[granules] = group.clocks.now(warps)

        group.copies.open.append(finish)

    return run


@handles(simt.BulkPrefetchOp)
def _bulk_prefetch(op: simt.BulkPrefetchOp) -> Handler:
    count, vector = op.count, 16 // dtype_of(op.buffer.type).bytes

    def run(group: LaneGroup, buffer: BufferView, index: Array, predicate: Array) -> None:
        starts = group.per_lane(index)[group.active[:, None] & predicate]
        if ((starts < 0) | (starts + count > len(buffer.elements)) | (starts % vector != 0)).any():
            raise Fault("is out of bounds, or starts at an address that is not a multiple of 16")

    return run


@handles(simt.AsyncCopyCommitOp)
def _async_copy_commit(op: simt.AsyncCopyCommitOp) -> Handler:
    return lambda group: group.copies.commit()


@handles(simt.AsyncCopyWaitOp)
def _async_copy_wait(op: simt.AsyncCopyWaitOp) -> Handler:
    return lambda group: group.copies.wait(op.pending)


@handles(simt.ShuffleXorOp)
def _shuffle_xor(op: simt.ShuffleXorOp) -> Handler:
    def run(group: LaneGroup, value: Array) -> Array:
        group.require_converged(group.warp_size)
        return group.per_lane(value)[np.arange(group.size) ^ op.lane_mask]

    return run


@handles(simt.VoteAnyOp)
def _vote_any(op: simt.VoteAnyOp) -> Handler:
    def run(group: LaneGroup, value: Array) -> Array:
        group.require_converged(group.warp_size)
        return (
            group.per_lane(value)
            .reshape(-1, group.warp_size)
            .any(1)
            .repeat(group.warp_size)[:, None]
        )

    return run


@handles(simt.BarrierOp)
def _barrier(op: simt.BarrierOp) -> Handler:
    threads, only_arrives = op.threads, op.arrive

    def run(group: LaneGroup, which: Array) -> Iterator[None]:
        group.require_converged(group.warp_size)
        warps, number = group.warps(), group.uniform(which)
        phase = group.clocks.arrive(
            (group.shared.rank, number), len(warps), threads // group.warp_size, warps
        )
        if phase.arrived * group.warp_size > threads:
            raise Fault(
                f"brings {phase.arrived * group.warp_size} threads to a barrier for {threads}"
            )
        if not only_arrives:
            while not phase.done:
                yield
            group.clocks.acquire(warps, phase.clock)

    return run

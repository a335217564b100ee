"""The simt ops that any GPU has: ids, registers, loads and stores, shuffles and barriers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from xdsl.dialects import vector

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault
from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import dtype_of, length_of

Meaning = Callable[..., Any]
"""Takes the group and the op's operands. An op that may wait is a generator."""

MEANINGS: dict[str, Callable[[Any], Meaning]] = {}


def means(name: str) -> Callable[[Callable[[Any], Meaning]], Callable[[Any], Meaning]]:
    """Register a function that prepares an op once, before any thread runs it."""

    def register(prepare: Callable[[Any], Meaning]) -> Callable[[Any], Meaning]:
        MEANINGS[name] = prepare
        return prepare

    return register


MEANINGS |= {
    "simt.thread_id": lambda op: lambda group: group.threads[:, None],
    "simt.block_id": lambda op: lambda group: group.blocks[:, None],
    "simt.elect": lambda op: lambda group: group.threads[:, None] % group.wave == 0,
    "simt.sync_warp": lambda op: lambda group: group.require_whole(group.wave),
    "simt.set_max_registers": lambda op: lambda group: group.require_whole(simt.WARP_GROUP),
    "simt.read_first_lane": lambda op: (
        lambda group, x: group.lanes(x)[:: group.wave].repeat(group.wave, 0)
    ),
}


@means("simt.grid_dependency_wait")
def _grid_dependency_wait(op: simt.GridDependencyWaitOp) -> Meaning:
    def run(group: Group) -> None:
        group.early = False

    return run


@means("vector.broadcast")
def _broadcast(op: Any) -> Meaning:
    length = length_of(op.results[0].type)
    return lambda group, x: x.repeat(length, 1)


@means("vector.extract")
@means("vector.shuffle")
def _vector_shuffle(op: vector.ShuffleOp | vector.ExtractOp) -> Meaning:
    mask = np.array(arithmetic.shuffle_mask(op))
    if mask.max() < length_of(op.operands[0].type):
        return lambda group, first, *_: first.take(mask, 1)
    return lambda group, *both: np.hstack([group.lanes(x) for x in both]).take(mask, 1)


@means("simt.scratch")
def _scratch(op: simt.ScratchOp) -> Meaning:
    dtype, start = dtype_of(op.result.type), op.offset
    stop = start + length_of(op.result.type) * dtype.bytes

    def run(group: Group) -> Buffer:
        if not 0 <= start <= stop <= len(group.shared.bytes):
            raise Fault(
                f"is out of bounds: the block has {len(group.shared.bytes)} bytes of shared memory"
            )
        return Buffer(group.shared.bytes[start:stop].view(dtype.numpy), start)

    return run


def _access(
    op: simt.LoadOp | simt.StoreOp | simt.AsyncCopyOp, length: int
) -> Callable[..., tuple[Array, Array]]:
    offsets = np.array(op.offsets, np.int64)
    run, writes = length // len(offsets), isinstance(op, simt.StoreOp)

    def locate(
        group: Group, buffer: Buffer, index: Array, mask: Array | None
    ) -> tuple[Array, Array]:
        """Which runs of which lanes are moved, and the elements of each."""
        starts = group.lanes(index + offsets)
        moved = np.broadcast_to(
            group.active[:, None] & (True if mask is None else mask), starts.shape
        )
        starts = starts[moved]
        group.touch(buffer, starts, run, moved.nonzero()[0], writes)
        return moved, starts[:, None] + np.arange(run)

    return locate


@means("simt.load")
def _load(op: simt.LoadOp) -> Meaning:
    locate = _access(op, length_of(op.result.type))

    def run(group: Group, buffer: Buffer, index: Array, mask: Array | None = None) -> Array:
        moved, elements = locate(group, buffer, index, mask)
        result = np.zeros((*moved.shape, elements.shape[1]), buffer.elements.dtype)
        result[moved] = buffer.elements[elements]
        return result.reshape(group.size, -1)

    return run


@means("simt.store")
def _store(op: simt.StoreOp) -> Meaning:
    locate = _access(op, length_of(op.value.type))

    def run(
        group: Group, value: Array, buffer: Buffer, index: Array, mask: Array | None = None
    ) -> None:
        moved, elements = locate(group, buffer, index, mask)
        buffer.elements[elements] = group.lanes(value).reshape(*moved.shape, -1)[moved]

    return run


@means("simt.async_copy")
def _copy(op: simt.AsyncCopyOp) -> Meaning:
    places, size = np.array(op.tile_offsets), 16 // dtype_of(op.buffer.type).bytes
    locate = _access(op, size * len(places))

    def run(
        group: Group, tile: Buffer, place: Array, buffer: Buffer, index: Array, *mask: Array
    ) -> None:
        moved, elements = locate(group, buffer, index, mask[0] if mask else None)
        data = np.zeros((*moved.shape, size), buffer.elements.dtype)
        data[moved] = buffer.elements[elements]
        starts, data = group.lanes(place + places)[group.active].ravel(), data[group.active]
        lanes = np.flatnonzero(group.active).repeat(len(places))
        group.touch(tile, starts, size, lanes, writes=True)
        shared, warps = group.shared, group.warp_of[lanes][:, None]
        granules = shared.granules((tile.address or 0) + starts * tile.elements.itemsize, 16)
        shared.written_at[granules] = np.iinfo(np.int32).max  # No barrier orders it yet.

        def finish() -> None:
            tile.elements[starts[:, None] + np.arange(size)] = data.reshape(-1, size)
            shared.written_at[granules] = group.clocks.now(warps)

        group.copies.open.append(finish)

    return run


MEANINGS["simt.async_copy_commit"] = lambda op: lambda group: group.copies.commit()
MEANINGS["simt.async_copy_wait"] = lambda op: lambda group: group.copies.wait(op.pending)


@means("simt.shuffle_xor")
def _shuffle(op: simt.ShuffleXorOp) -> Meaning:
    def run(group: Group, value: Array) -> Array:
        group.require_whole(group.wave)
        return group.lanes(value)[np.arange(group.size) ^ op.lane_mask % group.wave]

    return run


@means("simt.vote_any")
def _vote_any(op: simt.VoteAnyOp) -> Meaning:
    def run(group: Group, value: Array) -> Array:
        group.require_whole(group.wave)
        return group.lanes(value).reshape(-1, group.wave).any(1).repeat(group.wave)[:, None]

    return run


@means("simt.barrier")
def _barrier(op: simt.BarrierOp) -> Meaning:
    threads, only_arrives = op.threads, op.arrive

    def run(group: Group, which: Array) -> Iterator[None]:
        group.require_whole(group.wave)
        warps, number = group.warps(), group.uniform(which)
        meeting = group.clocks.arrive(
            (group.shared.rank, number), len(warps), threads // group.wave, warps
        )
        if meeting.arrived * group.wave > threads:
            raise Fault(f"brings {meeting.arrived * group.wave} threads to a barrier for {threads}")
        if not only_arrives:
            while not meeting.done:
                yield
            group.clocks.learn(warps, meeting.clock)

    return run

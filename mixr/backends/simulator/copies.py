"""Hopper's asynchronous copies, as the PTX ISA describes them: mbarriers and TMA."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.backends.simulator.threads import MEANINGS, Meaning, means
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES


def swizzled(addresses: Array) -> Array:
    return addresses ^ (addresses >> 7 & 7) << 4


def address_in(buffer: Buffer, index: int) -> int:
    if buffer.address is None or not 0 <= index < len(buffer.elements):
        raise Fault(f"is out of bounds: index {index} is not in its buffer of shared memory")
    return buffer.address + index * buffer.elements.itemsize


# ---- mbarriers


@means("simt.mbarrier_init")
def _mbarrier_init(op: simt.MbarrierInitOp) -> Meaning:
    def run(group: Group, barriers: Buffer, index: Array) -> None:
        for which, lanes in group.by_value(index, group.active):
            warp = int(group.warps(lanes)[0])
            group.shared.initialize(address_in(barriers, which), warp, op.arrivals)

    return run


@means("simt.mbarrier_arrive")
def _mbarrier_arrive(op: simt.MbarrierArriveOp) -> Meaning:
    expected = op.expect_bytes or 0

    def arrive(group: Group, shared: SharedMemory, address: int, lanes: Array) -> None:
        barrier, count = shared.mbarrier(address, warps := group.warps(lanes)), int(lanes.sum())
        shared.visit(warps)
        group.clocks.publish(warps, barrier.gathering)
        barrier.missing -= count
        barrier.expected_bytes += count * expected
        if barrier.missing < 0:
            raise Fault("races ahead: its mbarrier gets more arrivals than a phase has")
        barrier.settle()

    def run(group: Group, barriers: Buffer, index: Array, predicate: Array, *rank: Array) -> None:
        for which, lanes in group.by_value(index, group.where(predicate)):
            for block, its in (
                group.by_value(rank[0], lanes) if rank else [(group.shared.rank, lanes)]
            ):
                arrive(group, group.peer(block), address_in(barriers, which), its)

    return run


@means("simt.mbarrier_wait")
def _mbarrier_wait(op: simt.MbarrierWaitOp) -> Meaning:
    def run(group: Group, barriers: Buffer, index: Array, parity: Array) -> Iterator[None]:
        for which, lanes in group.by_value(index, group.active):
            barrier = group.shared.mbarrier(
                address_in(barriers, which), warps := group.warps(lanes)
            )
            while barrier.phases % 2 == group.uniform(parity):
                if not barrier.copies:
                    yield
                    continue
                barrier.expected_bytes -= barrier.copies.pop(0)()
                barrier.settle()
                group.clocks.events += 1
            group.clocks.learn(warps, barrier.published)

    return run


MEANINGS["simt.proxy_fence"] = lambda op: lambda group: group.clocks.proxy_fence(group.warps())


# ---- The copy engine


@dataclass(frozen=True, kw_only=True)
class Tensor(simt.TensorLayout):
    """A tensor map, with the memory that it describes."""

    elements: Array

    def __post_init__(self) -> None:
        size, strides = self.elements.itemsize, (1, *self.strides)
        last = sum((n - 1) * stride for n, stride in zip(self.shape, strides))
        if last >= len(self.elements):
            raise Fault(f"has a tensor map that reaches element {last} of {len(self.elements)}")
        aligned = all(stride * size % 16 == 0 for stride in self.strides)
        if not aligned or self.box[0] * size != SWIZZLE_BYTES or max(self.box) > 256:
            raise Fault("has a tensor map with strides or a box that the copy engine refuses")

    def read(self, corner: list[int]) -> Array:
        box = np.zeros(self.box[::-1], self.elements.dtype)
        if not self.steps:
            source, place = self.under(corner)
            box[place] = source
            return box
        rank = len(self.shape)
        channels, carry = corner[0] + np.arange(self.box[0]), np.arange(self.box[1])[:, None]
        positions = []
        sliding = zip(corner[1:], corner[rank:], self.shape[1:], self.steps, self.lower, self.upper)
        for start, tap, size, step, lower, upper in sliding:
            if not lower <= start < size + upper:
                raise Fault(f"starts its window at {start}, which is outside the tensor map's box")
            count = len(range(lower, size + upper, step))
            carry, pixel = np.divmod((start - lower) // step + carry, count)
            positions.append(lower + pixel * step + tap)
        inside, at = np.ones(box.shape, np.bool_), 0
        positions = [channels, *positions, corner[rank - 1] + carry]
        for position, size, stride in zip(positions, self.shape, (1, *self.strides)):
            inside, at = inside & (position >= 0) & (position < size), at + position * stride
        box[inside] = self.elements[np.broadcast_to(at, box.shape)[inside]]
        return box

    def under(self, corner: list[int]) -> tuple[Array, tuple[slice, ...]]:
        """The part of the tensor under a box, and where that is in the box."""
        strides = [stride * self.elements.itemsize for stride in (1, *self.strides)]
        whole = np.ndarray(self.shape[::-1], self.elements.dtype, self.elements, 0, strides[::-1])
        spans = [
            range(max(c, 0), min(c + n, end)) for c, n, end in zip(corner, self.box, self.shape)
        ]
        inside = tuple(slice(s.start, s.start + len(s)) for s in spans[::-1])
        return whole[inside], tuple(
            slice(s.start - c, s.start - c + len(s)) for s, c in zip(spans[::-1], corner[::-1])
        )


def _copies(
    group: Group,
    predicate: Array,
    tensor: Tensor,
    tile: Buffer,
    index: Array,
    coordinates: tuple[Array, ...],
) -> Iterator[tuple[Array, Array, list[int]]]:
    """For each thread that copies: its warp, the addresses of the box's 16-byte chunks, and its corner."""
    group.require_awaited()
    count = int(np.prod(tensor.box))
    for lane in np.flatnonzero(group.where(predicate)):
        first, *corner = (int(value[lane % len(value), 0]) for value in (index, *coordinates))
        address_in(tile, first + count - 1)
        if (start := address_in(tile, first)) % SWIZZLE_BYTES:
            raise Fault(f"has a tile that is not aligned to {SWIZZLE_BYTES} bytes")
        chunks = swizzled(start + np.arange(0, count * tensor.elements.itemsize, 16))
        yield group.warp_of[lane : lane + 1], chunks, corner


@means("simt.tma_load")
def _tma_load(op: simt.TmaLoadOp) -> Meaning:
    def run(
        group: Group, predicate: Array, tensor: Tensor, tile: Buffer, index: Array, *rest: Any
    ) -> None:
        barriers, which, *coordinates = rest
        if (op.im2col_offsets or 0) != len(tensor.steps):
            raise Fault(f"needs {len(tensor.steps)} taps for the window of its tensor map")
        copies = _copies(group, predicate, tensor, tile, index, tuple(coordinates))
        numbers = group.lanes(which)[group.where(predicate), 0].tolist()
        for (warp, chunks, corner), number in zip(copies, numbers):
            for shared in map(group.peer, (0, 1)) if op.multicast else [group.shared]:
                barrier = shared.mbarrier(address_in(barriers, number), warp)
                shared.write(warp[:, None], shared.granules(chunks, 16), barrier)
                barrier.copies.append(partial(_copy_in, tensor, corner, shared, chunks))
                group.clocks.events += 1

    return run


def _copy_in(tensor: Tensor, corner: list[int], shared: SharedMemory, chunks: Array) -> int:
    box = tensor.read(corner)
    shared.bytes.reshape(-1, 16)[chunks // 16] = box.view(np.uint8).reshape(-1, 16)
    return box.nbytes


@means("simt.tma_store")
def _tma_store(op: simt.TmaStoreOp) -> Meaning:
    def run(
        group: Group,
        predicate: Array,
        tensor: Tensor,
        tile: Buffer,
        index: Array,
        *coordinates: Array,
    ) -> None:
        shared = group.shared
        for warp, chunks, corner in _copies(group, predicate, tensor, tile, index, coordinates):
            shared.start_read(warp, shared.granules(chunks, 16).ravel())

            def copy(
                warp: Array = warp, chunks: Array = chunks, corner: list[int] = corner
            ) -> None:
                box = shared.bytes.reshape(-1, 16)[chunks // 16].view(tensor.elements.dtype)
                destination, place = tensor.under(corner)
                destination[...] = box.reshape(tensor.box[::-1])[place]
                shared.finish_read(warp, shared.granules(chunks, 16).ravel())

            group.stores[int(warp[0])].open.append(copy)

    return run


MEANINGS["simt.tma_prefetch"] = lambda op: lambda group, tensor: None
MEANINGS["simt.tma_commit"] = lambda op: (
    lambda group: [group.stores[w].commit() for w in group.warps()]
)
MEANINGS["simt.tma_wait"] = lambda op: (
    lambda group: [group.stores[w].wait(op.pending) for w in group.warps()]
)

"""Handlers for the tensor memory accelerator (TMA), as the PTX ISA describes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mixr.algebra.tensor_layout import TensorLayout
from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup, require_writable
from mixr.backends.simulator.shared_memory import Fault, SharedMemory
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES


def swizzle(addresses: Array) -> Array:
    """Apply the 128-byte swizzle: bits 7 to 9 of an address flip its bits 4 to 6."""
    return addresses ^ (addresses >> 7 & 7) << 4


@dataclass(frozen=True, kw_only=True)
class BoundTensorMap(TensorLayout):
    """A tensor map, with the memory that it describes."""

    elements: Array

    def __post_init__(self) -> None:
        size, strides = self.elements.itemsize, (1, *self.strides)
        last = sum((n - 1) * stride for n, stride in zip(self.shape, strides))
        if last >= len(self.elements):
            raise Fault(f"has a tensor map that reaches element {last} of {len(self.elements)}")
        if min(self.shape + self.box) < 1:
            raise Fault("has a tensor map with an empty axis or box, which TMA refuses")
        if any(
            n + upper <= lower for n, lower, upper in zip(self.shape[1:], self.lower, self.upper)
        ):
            raise Fault("has a tensor map in im2col mode with no pixel, which TMA refuses")
        aligned = all(stride * size % 16 == 0 for stride in self.strides)
        if not aligned or self.box[0] * size != SWIZZLE_BYTES or max(self.box) > 256:
            raise Fault("has a tensor map with strides or a box that TMA refuses")

    def read(self, corner: list[int]) -> Array:
        """Return the box at these coordinates, with zeros where it lies outside the tensor."""
        box = np.zeros(self.box[::-1], self.elements.dtype)
        if self.steps:
            self._read_im2col(corner, box)
        else:
            source, inside = self.slice_box(corner)
            box[inside] = source
        return box

    def _read_im2col(self, corner: list[int], box: Array) -> None:
        rank = len(self.shape)
        channels, carry = corner[0] + np.arange(self.box[0]), np.arange(self.box[1])[:, None]
        positions = []
        sliding = zip(corner[1:], corner[rank:], self.shape[1:], self.steps, self.lower, self.upper)
        for start, offset, size, step, lower, upper in sliding:
            if not lower <= start < size + upper:
                raise Fault(f"starts its window at {start}, which is outside the tensor map's box")
            count = len(range(lower, size + upper, step))
            carry, pixel = np.divmod((start - lower) // step + carry, count)
            positions.append(lower + pixel * step + offset)
        inside, at = np.ones(box.shape, np.bool_), 0
        positions = [channels, *positions, corner[rank - 1] + carry]
        for position, size, stride in zip(positions, self.shape, (1, *self.strides)):
            inside, at = inside & (position >= 0) & (position < size), at + position * stride
        box[inside] = self.elements[np.broadcast_to(at, box.shape)[inside]]

    def slice_box(self, corner: list[int]) -> tuple[Array, tuple[slice, ...]]:
        """Return the part of the tensor under a box, and where that is in the box."""
        strides = [stride * self.elements.itemsize for stride in (1, *self.strides)]
        whole = np.ndarray(self.shape[::-1], self.elements.dtype, self.elements, 0, strides[::-1])
        spans = [
            range(max(c, 0), min(c + n, end)) for c, n, end in zip(corner, self.box, self.shape)
        ]
        inside = tuple(slice(s.start, s.start + len(s)) for s in spans[::-1])
        return whole[inside], tuple(
            slice(s.start - c, s.start - c + len(s)) for s, c in zip(spans[::-1], corner[::-1])
        )


def _list_copies(
    group: LaneGroup,
    predicate: Array,
    tensor: BoundTensorMap,
    tile: BufferView,
    index: Array,
    coordinates: tuple[Array, ...],
) -> Iterator[tuple[Array, Array, list[int]]]:
    """Yield each copying thread's warp, the addresses of its box's 16-byte chunks, and its corner."""
    group.require_grid_wait()
    count = tensor.box_elements
    for lane in np.flatnonzero(group.where(predicate)):
        first, *corner = (int(value[lane % len(value), 0]) for value in (index, *coordinates))
        tile.address_of(first + count - 1)
        if (start := tile.address_of(first)) % SWIZZLE_BYTES:
            raise Fault(f"has a tile that is not aligned to {SWIZZLE_BYTES} bytes")
        chunks = swizzle(start + np.arange(0, count * tensor.elements.itemsize, 16))
        yield group.warp_of[lane : lane + 1], chunks, corner


@handles(simt.TmaLoadOp)
def _tma_load(op: simt.TmaLoadOp) -> Handler:
    def run(
        group: LaneGroup,
        predicate: Array,
        tensor: BoundTensorMap,
        tile: BufferView,
        index: Array,
        *rest: Any,
    ) -> None:
        barriers, which, *coordinates = rest
        if (op.im2col_offsets or 0) != len(tensor.steps):
            raise Fault(
                f"needs {len(tensor.steps)} im2col offsets for the window of its tensor map"
            )
        copies = _list_copies(group, predicate, tensor, tile, index, tuple(coordinates))
        numbers = group.per_lane(which)[group.where(predicate), 0].tolist()
        for (warp, chunks, corner), number in zip(copies, numbers):
            for shared in map(group.peer, (0, 1)) if op.multicast else [group.shared]:
                barrier = shared.mbarrier(barriers.address_of(number), warp)
                shared.write(warp[:, None], shared.granules(chunks, 16), barrier)
                barrier.copies.append(partial(_copy_in, tensor, corner, shared, chunks))
                group.clocks.events += 1

    return run


def _copy_in(tensor: BoundTensorMap, corner: list[int], shared: SharedMemory, chunks: Array) -> int:
    box = tensor.read(corner)
    shared.bytes.reshape(-1, 16)[chunks // 16] = box.view(np.uint8).reshape(-1, 16)
    return box.nbytes


@handles(simt.TmaStoreOp)
def _tma_store(op: simt.TmaStoreOp) -> Handler:
    def run(
        group: LaneGroup,
        predicate: Array,
        tensor: BoundTensorMap,
        tile: BufferView,
        index: Array,
        *coordinates: Array,
    ) -> None:
        shared = group.shared
        require_writable(tensor.elements)
        for warp, chunks, corner in _list_copies(
            group, predicate, tensor, tile, index, coordinates
        ):
            is_stored = np.zeros(tensor.box[::-1], np.bool_)
            is_stored[tensor.slice_box(corner)[1]] = True
            used = shared.granules(chunks[is_stored.reshape(len(chunks), -1).any(1)], 16).ravel()
            shared.start_read(warp, used)

            def copy(
                warp: Array = warp,
                chunks: Array = chunks,
                corner: list[int] = corner,
                used: Array = used,
            ) -> None:
                box = shared.bytes.reshape(-1, 16)[chunks // 16].view(tensor.elements.dtype)
                destination, inside = tensor.slice_box(corner)
                destination[...] = box.reshape(tensor.box[::-1])[inside]
                shared.finish_read(warp, used)

            group.stores[int(warp[0])].open.append(copy)

    return run


@handles(simt.TmaPrefetchOp)
def _tma_prefetch(op: simt.TmaPrefetchOp) -> Handler:
    return lambda group, tensor_map: None


@handles(simt.TmaCommitOp)
def _tma_commit(op: simt.TmaCommitOp) -> Handler:
    def run(group: LaneGroup) -> None:
        for warp in group.warps():
            group.stores[warp].commit()

    return run


@handles(simt.TmaWaitOp)
def _tma_wait(op: simt.TmaWaitOp) -> Handler:
    def run(group: LaneGroup) -> None:
        for warp in group.warps():
            group.stores[warp].wait(op.pending)

    return run

"""Hopper's asynchronous parts, as the PTX ISA describes them: mbarriers, TMA and wgmma."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault, Mbarrier
from mixr.backends.simulator.threads import MEANINGS, Meaning, means
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES, WARP, WARP_GROUP
from mixr.dialects.syntax import dtype_of, length_of


def _swizzled(addresses: Array) -> Array:
    return addresses ^ (addresses >> 7 & 7) << 4


def _address(buffer: Buffer, index: int) -> int:
    if buffer.address is None or not 0 <= index < len(buffer.elements):
        raise Fault(f"is out of bounds: index {index} is not in its buffer of shared memory")
    return buffer.address + index * buffer.elements.itemsize


# ---- mbarriers


@means("simt.mbarrier_init")
def _mbarrier_init(op: simt.MbarrierInitOp) -> Meaning:
    def run(group: Group, barriers: Buffer, index: Array) -> None:
        address = _address(barriers, group.uniform(index))
        group.shared.initialize(address, int(group.warps()[0]), op["arrivals"])

    return run


def _mbarrier(group: Group, barriers: Buffer, index: Array, warps: Array) -> Mbarrier:
    return group.shared.mbarrier(_address(barriers, group.uniform(index)), warps)


@means("simt.mbarrier_arrive")
def _mbarrier_arrive(op: simt.MbarrierArriveOp) -> Meaning:
    expected = op["expect_bytes"] or 0

    def run(group: Group, barriers: Buffer, index: Array, predicate: Array) -> None:
        if count := int((lanes := group.where(predicate)).sum()):
            barrier = _mbarrier(group, barriers, index, warps := group.warps(lanes))
            group.shared.publish(warps, barrier.gathering)
            barrier.missing -= count
            barrier.expected_bytes += count * expected
            if barrier.missing < 0:
                raise Fault("races ahead: its mbarrier gets more arrivals than a phase has")
            barrier.settle()

    return run


@means("simt.mbarrier_wait")
def _mbarrier_wait(op: simt.MbarrierWaitOp) -> Meaning:
    def run(group: Group, barriers: Buffer, index: Array, parity: Array) -> Iterator[None]:
        barrier = _mbarrier(group, barriers, index, warps := group.warps())
        while barrier.phases % 2 == group.uniform(parity):
            if not barrier.copies:
                yield
                continue
            barrier.expected_bytes -= barrier.copies.pop(0)()
            barrier.settle()
            group.shared.events += 1
        group.shared.learn(warps, barrier.published)

    return run


MEANINGS["simt.proxy_fence"] = lambda op: lambda group: group.shared.proxy_fence(group.warps())


# ---- The copy engine


@dataclass(frozen=True)
class Tensor:
    """A tensor map. Lists go innermost first, and `strides` leaves out the innermost."""

    elements: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()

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
        _address(tile, first + count - 1)
        if (start := _address(tile, first)) % SWIZZLE_BYTES:
            raise Fault(f"has a tile that is not aligned to {SWIZZLE_BYTES} bytes")
        chunks = _swizzled(start + np.arange(0, count * tensor.elements.itemsize, 16))
        yield group.threads[lane : lane + 1] // WARP, chunks, corner


@means("simt.tma_load")
def _tma_load(op: simt.TmaLoadOp) -> Meaning:
    def run(
        group: Group, predicate: Array, tensor: Tensor, tile: Buffer, index: Array, *rest: Any
    ) -> None:
        shared, (barriers, which, *coordinates) = group.shared, rest
        if (op["taps"] or 0) != len(tensor.steps):
            raise Fault(f"needs {len(tensor.steps)} taps for the window of its tensor map")
        for warp, chunks, corner in _copies(
            group, predicate, tensor, tile, index, tuple(coordinates)
        ):
            barrier = _mbarrier(group, barriers, which, warp)
            shared.write(warp[:, None], shared.granules(chunks, 16), barrier)

            def copy(chunks: Array = chunks, corner: list[int] = corner) -> int:
                box = tensor.read(corner)
                shared.bytes.reshape(-1, 16)[chunks // 16] = box.view(np.uint8).reshape(-1, 16)
                return box.nbytes

            barrier.copies.append(copy)
            shared.events += 1

    return run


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
    lambda group: [group.stores[w].wait(op["pending"]) for w in group.warps()]
)


# ---- Matrices between registers and shared memory


def _matrix_elements(group: Group, tile: Buffer, index: Array, writes: bool) -> Array:
    """For each active lane, where its eight elements are."""
    group.require_whole(WARP)
    lanes = np.flatnonzero(group.active)
    rows = group.lanes(index)[lanes, 0].astype(np.int64)
    group.touch(tile, rows, 8, lanes, writes)
    # Axes: warp, lane / 4, lane % 4, matrix, element of the pair.
    rows = rows.reshape(-1, 4, 8).transpose(0, 2, 1)[:, :, None, :, None]
    return (rows + np.arange(8).reshape(4, 1, 2)).reshape(-1, 8)


@means("simt.store_matrix")
def _store_matrix(op: simt.StoreMatrixOp) -> Meaning:
    def run(group: Group, value: Array, tile: Buffer, index: Array) -> None:
        tile.elements[_matrix_elements(group, tile, index, True)] = group.lanes(value)[group.active]

    return run


@means("simt.load_matrix")
def _load_matrix(op: simt.LoadMatrixOp) -> Meaning:
    def run(group: Group, tile: Buffer, index: Array) -> Array:
        result = np.zeros((group.size, 8), tile.elements.dtype)
        result[group.active] = tile.elements[_matrix_elements(group, tile, index, False)]
        return result

    return run


# ---- Tensor cores


class InFlight:
    """The result of a wgmma. It has a `matrix` once a wait has completed it."""

    matrix: Array | None = None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Fault("uses the result of a wgmma that no wgmma_wait has completed")

    __array__ = __getitem__ = __getattr__ = _refuse


def _as_matrix(registers: Array) -> Array:
    """Register i of lane l of warp w is row 16w + l/4 + 8(i/2 % 2), column 8(i/4) + 2(l%4) + i%2."""
    return registers.reshape(4, 8, 4, -1, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(64, -1)


def _as_registers(matrix: Array) -> Array:
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(WARP_GROUP, -1)


@means("simt.descriptor")
def _descriptor(op: simt.DescriptorOp) -> Meaning:
    fields = 1 << 62 | 8 * SWIZZLE_BYTES // 16 << 32 | op["panel_bytes"] // 16 << 16
    offset = op["offset"]
    return lambda group, tile, index: np.array(
        [[fields | (_address(tile, group.uniform(index)) + offset) // 16]]
    )


@lru_cache(maxsize=4096)
def _operand_chunks(descriptor: int, width: int, transposed: bool) -> Array:
    """The addresses of an operand's 16-byte chunks: width by 2, or if transposed 16 by width / 8."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    lines, chunks = np.ogrid[:16, : width // 8] if transposed else np.ogrid[:width, :2]
    down = lines // 8 * stride + lines % 8 * SWIZZLE_BYTES
    return _swizzled(start + down + chunks // 8 * leading + chunks % 8 * 16)


@means("simt.wgmma")
def _wgmma(op: simt.WgmmaOp) -> Meaning:
    inputs, total = dtype_of(op.inputs).numpy, dtype_of(op.result.type).numpy
    sides = (64, bool(op["transpose_a"])), (2 * length_of(op.result.type), bool(op["transpose_b"]))

    def run(
        group: Group, a: Array, b: Array, accumulator: Array | InFlight | None = None
    ) -> InFlight:
        group.require_whole(WARP_GROUP)
        if not group.fenced:
            raise Fault("has no wgmma_fence before it")
        shared, warps, result = group.shared, group.warps(), InFlight()

        def operand(value: Array, width: int, transposed: bool) -> Any:
            if value.shape[1] > 1:
                return lambda: _as_matrix(group.lanes(value)).astype(np.float32)
            chunks = _operand_chunks(group.uniform(value), width, transposed)
            granules = shared.granules(chunks, 16).ravel()
            shared.start_read(warps, granules)

            def read() -> Array:
                shared.finish_read(warps, granules)
                lines = shared.bytes.reshape(-1, 16)[chunks // 16].reshape(len(chunks), -1)
                if inputs == np.float32:  # tf32 ignores the low 13 bits.
                    lines = lines.view(np.int32) & -(1 << 13)
                matrix = lines.view(inputs).astype(np.float32)
                return matrix.T if transposed else matrix

            return read

        read_a, read_b = operand(a, *sides[0]), operand(b, *sides[1])

        def finish() -> None:
            result.matrix = (read_a() @ read_b().T).astype(total)
            if isinstance(accumulator, InFlight):
                assert accumulator.matrix is not None
                result.matrix += accumulator.matrix
            elif accumulator is not None:
                result.matrix += _as_matrix(group.lanes(accumulator))

        group.wgmmas.open.append(finish)
        return result

    return run


@means("simt.wgmma_fence")
def _wgmma_fence(op: simt.WgmmaFenceOp) -> Meaning:
    def run(group: Group, *values: Any) -> Any:
        group.fenced = True
        return values[0] if len(values) == 1 else values

    return run


MEANINGS["simt.wgmma_commit"] = lambda op: lambda group: group.wgmmas.commit()


@means("simt.wgmma_wait")
def _wgmma_wait(op: simt.WgmmaWaitOp) -> Meaning:
    pending = op["pending"]

    def run(group: Group, *values: Any) -> Any:
        group.wgmmas.wait(pending)
        group.fenced = False
        passed = [
            _as_registers(v.matrix) if isinstance(v, InFlight) and v.matrix is not None else v
            for v in values
        ]
        return passed[0] if len(passed) == 1 else passed

    return run

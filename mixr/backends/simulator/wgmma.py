"""Handlers for Hopper's wgmma, as the PTX ISA describes it."""

from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import LaneGroup
from mixr.backends.simulator.shared_memory import Fault
from mixr.backends.simulator.tma import swizzle
from mixr.dialects import simt
from mixr.dialects.simt import SWIZZLE_BYTES, WARP_GROUP
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType

F8_FRACTION_BITS = 13
"""wgmma keeps so many bits after the leading one of a sum of f8."""


class InFlight:
    """The result of a wgmma. It has a `matrix` once a wait has completed it."""

    matrix: Array | None = None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Fault("uses the result of a wgmma that no wgmma_wait has completed")

    __array__ = __getitem__ = __getattr__ = _refuse


def _as_matrix(registers: Array) -> Array:
    """Element i of lane l of warp w is row 16w + l/4 + 8(i/r % 2), column 4r(i/2r) + r(l%4) + i%r.

    A run r is 4 elements for an operand of bytes, and else 2.
    """
    run = 4 if registers.itemsize == 1 else 2
    return registers.reshape(4, 8, 4, -1, 2, run).transpose(0, 4, 1, 3, 2, 5).reshape(64, -1)


def _as_registers(matrix: Array) -> Array:
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(WARP_GROUP, -1)


@handles(simt.WgmmaDescriptorOp)
def _wgmma_descriptor(op: simt.WgmmaDescriptorOp) -> Handler:
    fields = 1 << 62 | 8 * SWIZZLE_BYTES // 16 << 32 | op.leading_byte_offset // 16 << 16
    offset = op.offset
    return lambda group, tile, index: np.array(
        [[fields | (tile.address_of(group.uniform(index)) + offset) // 16]]
    )


@lru_cache(maxsize=4096)
def _locate_operand_chunks(descriptor: int, width: int, transposed: bool) -> Array:
    """Return the addresses of an operand's 16-byte chunks: width by 2, or transposed 16 by width / 8."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    lines, chunks = np.ogrid[:16, : width // 8] if transposed else np.ogrid[:width, :2]
    down = lines // 8 * stride + lines % 8 * SWIZZLE_BYTES
    return swizzle(start + down + chunks // 8 * leading + chunks % 8 * 16)


def multiply_f8(a: Array, b: Array, c: Array | None, dtype: DType) -> Array:
    """Compute c + a bᵀ as one instruction does on f8.

    It lines all the terms and c up with the largest exponent, and cuts each towards zero. It adds
    them exactly, and cuts the sum. A term's exponent is the sum of those of its factors.
    """
    c = np.zeros((len(a), len(b)), np.float32) if c is None else c

    def find_power(x: Array, least: float) -> Array:
        power = (x.view(np.int32) & 0x7F800000).view(np.float32)
        return np.where(x == 0, x, np.maximum(power, np.float32(least)))

    plain, least = a @ b.T + c, float(dtype.finfo.tiny)
    left, right = (find_power(x, least).T for x in (a, b))
    largest = np.maximum((left[:, :, None] * right[:, None]).max(0), find_power(c, 0))
    unit = np.where(largest > 0, largest, np.float32(1)) * np.float32(2.0**-F8_FRACTION_BITS)
    terms = np.trunc(a.T[:, :, None] * b.T[:, None] / unit).sum(0) + np.trunc(c / unit)
    cut = (terms * unit).view(np.int32) & -(1 << 23 - F8_FRACTION_BITS)
    return np.where(np.isfinite(plain), cut.view(np.float32), plain)


@handles(simt.WgmmaOp)
def _wgmma(op: simt.WgmmaOp) -> Handler:
    inputs, total = op.input_dtype.numpy, dtype_of(op.result.type).numpy
    sides = (64, op.transpose_a), (op.n, op.transpose_b)

    def run(
        group: LaneGroup, a: Array, b: Array, accumulator: Array | InFlight | None = None
    ) -> InFlight:
        group.require_converged(WARP_GROUP)
        if not group.fenced:
            raise Fault("has no wgmma_fence before it")
        shared, warps, result = group.shared, group.warps(), InFlight()

        def start_reading(value: Array, width: int, transposed: bool) -> Any:
            if value.shape[1] > 1:
                return lambda: _as_matrix(group.per_lane(value)).astype(np.float32)
            chunks = _locate_operand_chunks(group.uniform(value), width, transposed)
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

        read_a, read_b = start_reading(a, *sides[0]), start_reading(b, *sides[1])

        def finish() -> None:
            so_far = None
            if isinstance(accumulator, InFlight):
                assert accumulator.matrix is not None
                so_far = accumulator.matrix
            elif accumulator is not None:
                so_far = _as_matrix(group.per_lane(accumulator))
            if op.input_dtype.is_float and op.input_dtype.bits == 8:
                result.matrix = multiply_f8(read_a(), read_b(), so_far, op.input_dtype)
                return
            result.matrix = (read_a() @ read_b().T).astype(total)
            if so_far is not None:
                result.matrix += so_far

        group.wgmmas.open.append(finish)
        return result

    return run


@handles(simt.WgmmaFenceOp)
def _wgmma_fence(op: simt.WgmmaFenceOp) -> Handler:
    def run(group: LaneGroup, *values: Any) -> Any:
        group.fenced = True
        return values[0] if len(values) == 1 else values

    return run


@handles(simt.WgmmaCommitOp)
def _wgmma_commit(op: simt.WgmmaCommitOp) -> Handler:
    return lambda group: group.wgmmas.commit()


@handles(simt.WgmmaWaitOp)
def _wgmma_wait(op: simt.WgmmaWaitOp) -> Handler:
    pending = op.pending

    def run(group: LaneGroup, *values: Any) -> Any:
        group.wgmmas.wait(pending)
        group.fenced = False
        passed = [
            _as_registers(v.matrix) if isinstance(v, InFlight) and v.matrix is not None else v
            for v in values
        ]
        return passed[0] if len(passed) == 1 else passed

    return run

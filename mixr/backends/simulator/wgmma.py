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
            result.matrix = (read_a() @ read_b().T).astype(total)
            if isinstance(accumulator, InFlight):
                assert accumulator.matrix is not None
                result.matrix += accumulator.matrix
            elif accumulator is not None:
                result.matrix += _as_matrix(group.per_lane(accumulator))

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

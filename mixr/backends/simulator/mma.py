"""Handlers for a warp's matrix instructions: ldmatrix, stmatrix, and the MMAs in the target's table."""

from functools import cache

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.handlers import Handler, handles
from mixr.backends.simulator.lanes import BufferView, LaneGroup
from mixr.backends.simulator.shared_memory import Fault
from mixr.dialects import simt
from mixr.dtypes import DType, f32
from mixr.targets.instructions import Fragment, MmaInstruction


def _locate_matrix_elements(
    group: LaneGroup, tile: BufferView, index: Array, writes: bool, transposed: bool = False
) -> Array:
    """Return where the 16 bytes of elements of each active lane are."""
    group.require_converged(group.warp_size)
    lanes, word = np.flatnonzero(group.active), 4 // tile.elements.itemsize
    rows = group.per_lane(index)[lanes, 0].astype(np.int64)
    group.check_access(tile, rows, 4 * word, lanes, writes)
    matrices = rows.reshape(-1, 4, 8, 1) + np.arange(4 * word)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    # Axes: warp, lane / 4, lane % 4, matrix, element of the word.
    return matrices.reshape(-1, 4, 8, 4, word).transpose(0, 2, 3, 1, 4).reshape(-1, 4 * word)


@handles(simt.StoreMatrixOp)
def _store_matrix(op: simt.StoreMatrixOp) -> Handler:
    def run(group: LaneGroup, value: Array, tile: BufferView, index: Array) -> None:
        tile.elements[_locate_matrix_elements(group, tile, index, True)] = group.per_lane(value)[
            group.active
        ]

    return run


@handles(simt.LoadMatrixOp)
def _load_matrix(op: simt.LoadMatrixOp) -> Handler:
    def run(group: LaneGroup, tile: BufferView, index: Array) -> Array:
        result = np.zeros((group.size, 16 // tile.elements.itemsize), tile.elements.dtype)
        result[group.active] = tile.elements[
            _locate_matrix_elements(group, tile, index, False, op.transposed)
        ]
        return result

    return run


@cache
def _map_entries(fragment: Fragment, axes: str) -> tuple[Array, Array]:
    """Return the matrix entry of each element of each lane, and for each entry one that holds it."""
    lane, element = np.ogrid[: 1 << len(fragment.lane), : fragment.elements]
    row, column = (fragment.locate(axis, lane, element) for axis in axes)
    entries = np.broadcast_to(
        row * fragment.extent(axes[1]) + column, (lane.size, element.size)
    ).ravel()
    return entries, np.unique(entries, return_index=True)[1]


def _as_matrices(group: LaneGroup, value: Array, fragment: Fragment, axes: str) -> Array:
    """Return the matrices that a value holds, by warp and fragment."""
    held = group.per_lane(value).reshape(
        -1, group.warp_size, value.shape[1] // fragment.elements, fragment.elements
    )
    held = held.swapaxes(1, 2).reshape(*held.shape[:3:2], -1)
    entries, holders = _map_entries(fragment, axes)
    matrices = held[..., holders]
    if len(holders) < len(entries) and matrices[..., entries].tobytes() != held.tobytes():
        raise Fault("needs some lanes to repeat the operands of others, but they differ")
    return matrices.reshape(*held.shape[:2], -1, fragment.extent(axes[1]))


def _flush(x: Array, dtype: DType) -> Array:
    smallest_normal = 2.0**-14 if dtype.limits[1] < 2**16 else 2.0**-126
    return np.where(np.abs(x) < smallest_normal, x * 0, x)


def _round_down(x: Array, exponent: Array) -> Array:
    return np.ldexp(np.floor(np.ldexp(x, -exponent)), exponent)


def _multiply(instruction: MmaInstruction, a: Array, b: Array, c: Array) -> Array:
    """Compute a * b + c in float64, but treat subnormals and low bits as the instruction does."""
    if instruction.tf32:
        a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    if not instruction.inputs.is_float:
        return (a @ b + c).astype(np.int64).astype(np.int32)
    if instruction.rounding == "chained":
        for k in range(a.shape[-1]):
            c = (a[..., k, None] * b[..., k, None, :] + c).astype(np.float32)
        return c
    if instruction.flushes:
        a, b, c = (
            _flush(a, instruction.inputs),
            _flush(b, instruction.inputs),
            _flush(c, f32),
        )
    dot = a @ b
    if instruction.rounding == "floored":  # Both are lined up with the larger, and rounded down.
        exponent = np.frexp(np.maximum(np.abs(dot), np.abs(c)))[1] - 1
        dot, c = _round_down(dot, exponent - 31), _round_down(c, exponent - 24)
    return (_flush(dot + c, f32) if instruction.flushes else dot + c).astype(np.float32)


def multiply_fragments(group: LaneGroup, name: str, a: Array, b: Array, c: Array) -> Array:
    """Run the instruction of this name for each pair of a fragment of `a` and one of `b`."""
    group.require_converged(group.warp_size)
    if (i := group.gpu.find_instruction(name)) is None:
        raise Fault(f"is {name}, which {group.gpu.name} does not have")
    left, right = _as_matrices(group, a, i.a, "mk"), _as_matrices(group, b, i.b, "kn")
    warps, pairs = len(left), (left.shape[1], right.shape[1])
    sums = _as_matrices(group, c, i.d, "mn").reshape(warps, *pairs, *i.shape[:2])
    d = _multiply(i, left[:, :, None], right[:, None], sums).reshape(
        warps, -1, i.shape[0] * i.shape[1]
    )
    held = d[..., _map_entries(i.d, "mn")[0]].reshape(warps, -1, group.warp_size, i.d.elements)
    return held.swapaxes(1, 2).reshape(group.size, -1)


@handles(simt.MmaOp)
def _mma(op: simt.MmaOp) -> Handler:
    name = op.instruction
    return lambda group, a, b, c: multiply_fragments(group, name, a, b, c)

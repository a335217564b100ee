"""A warp's matrix instructions: ldmatrix, stmatrix, and the products in the target's table."""

from functools import cache

import numpy as np

from mixr.backends.simulator.arithmetic import Array
from mixr.backends.simulator.group import Buffer, Group
from mixr.backends.simulator.shared_memory import Fault
from mixr.backends.simulator.threads import Meaning, means
from mixr.dialects import simt
from mixr.dtypes import DType, f32
from mixr.targets.instructions import Fragment, Instruction


def _matrix_elements(
    group: Group, tile: Buffer, index: Array, writes: bool, transposed: bool = False
) -> Array:
    """For each active lane, where its 16 bytes of elements are."""
    group.require_whole(group.wave)
    lanes, word = np.flatnonzero(group.active), 4 // tile.elements.itemsize
    rows = group.lanes(index)[lanes, 0].astype(np.int64)
    group.touch(tile, rows, 4 * word, lanes, writes)
    matrices = rows.reshape(-1, 4, 8, 1) + np.arange(4 * word)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    # Axes: warp, lane / 4, lane % 4, matrix, element of the word.
    return matrices.reshape(-1, 4, 8, 4, word).transpose(0, 2, 3, 1, 4).reshape(-1, 4 * word)


@means("simt.store_matrix")
def _store_matrix(op: simt.StoreMatrixOp) -> Meaning:
    def run(group: Group, value: Array, tile: Buffer, index: Array) -> None:
        tile.elements[_matrix_elements(group, tile, index, True)] = group.lanes(value)[group.active]

    return run


@means("simt.load_matrix")
def _load_matrix(op: simt.LoadMatrixOp) -> Meaning:
    def run(group: Group, tile: Buffer, index: Array) -> Array:
        result = np.zeros((group.size, 16 // tile.elements.itemsize), tile.elements.dtype)
        result[group.active] = tile.elements[
            _matrix_elements(group, tile, index, False, bool(op.transposed))
        ]
        return result

    return run


@cache
def _entries(fragment: Fragment, axes: str) -> tuple[Array, Array]:
    """The matrix's entry for each element of each lane, and for each entry one that has it."""
    lane, element = np.ogrid[: 1 << len(fragment.lane), : fragment.elements]
    row, column = (fragment.locate(axis, lane, element) for axis in axes)
    entries = (row * fragment.extent(axes[1]) + column + 0 * lane + 0 * element).ravel()
    return entries, np.unique(entries, return_index=True)[1]


def _as_matrices(group: Group, value: Array, fragment: Fragment, axes: str) -> Array:
    """By warp and fragment."""
    held = group.lanes(value).reshape(
        -1, group.wave, value.shape[1] // fragment.elements, fragment.elements
    )
    held = held.swapaxes(1, 2).reshape(*held.shape[:3:2], -1)
    entries, holders = _entries(fragment, axes)
    matrices = held[..., holders]
    if len(holders) < len(entries) and matrices[..., entries].tobytes() != held.tobytes():
        raise Fault("needs some lanes to repeat the operands of others, but they differ")
    return matrices.reshape(*held.shape[:2], -1, fragment.extent(axes[1]))


def _flushed(x: Array, dtype: DType) -> Array:
    smallest_normal = 2.0**-14 if dtype.limits[1] < 2**16 else 2.0**-126
    return np.where(np.abs(x) < smallest_normal, x * 0, x)


def _floored(x: Array, exponent: Array) -> Array:
    return np.ldexp(np.floor(np.ldexp(x, -exponent)), exponent)


def _product(instruction: Instruction, a: Array, b: Array, c: Array) -> Array:
    """In float64, with what the instruction does to subnormals and to the low bits of a sum."""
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
        a, b, c = _flushed(a, instruction.inputs), _flushed(b, instruction.inputs), _flushed(c, f32)
    dot = a @ b
    if instruction.rounding == "floored":  # Both are lined up with the larger, and rounded down.
        exponent = np.frexp(np.maximum(np.abs(dot), np.abs(c)))[1] - 1
        dot, c = _floored(dot, exponent - 31), _floored(c, exponent - 24)
    return (_flushed(dot + c, f32) if instruction.flushes else dot + c).astype(np.float32)


@means("simt.mma")
def _mma(op: simt.MmaOp) -> Meaning:
    name = op.instruction

    def run(group: Group, a: Array, b: Array, c: Array) -> Array:
        group.require_whole(group.wave)
        if (i := group.gpu.find_instruction(name)) is None:
            raise Fault(f"is {name}, which {group.gpu.name} does not have")
        left, right = _as_matrices(group, a, i.a, "mk"), _as_matrices(group, b, i.b, "kn")
        warps, pairs = len(left), (left.shape[1], right.shape[1])
        sums = _as_matrices(group, c, i.d, "mn").reshape(warps, *pairs, *i.shape[:2])
        d = _product(i, left[:, :, None], right[:, None], sums).reshape(
            warps, -1, i.shape[0] * i.shape[1]
        )
        held = d[..., _entries(i.d, "mn")[0]].reshape(warps, -1, group.wave, i.d.elements)
        return held.swapaxes(1, 2).reshape(group.size, -1)

    return run

"""Turn a kernel's flat offsets back into one subscript for each axis of a memref.

For a memref<4x8xf32>, the offset 8*i + j has the subscripts (8*i + j) // 8 and (8*i + j) % 8, which
the ranges of i and j simplify to [i, j].
"""

from collections.abc import Iterable

from xdsl.dialects.builtin import MemRefType

from mixr.algebra.index import ZERO, Expr, Predicate, Var, packed_strides


def find_subscripts(type: MemRefType, offset: Expr, predicate: Predicate = ()) -> list[Expr]:
    """Return the subscripts of the element at an offset. They are right wherever the predicate holds.

    Under a convolution's padding, `oh + kh - 1` is in range only because the predicate says so. A
    variable with that range stands in for it while the divisions are simplified.
    """
    guarded, originals = offset, dict[Var, Expr]()
    for check in sorted(predicate, key=lambda check: check.limit):
        if factor := _find_factor(guarded, check.index):
            stand_in = Var(f"guarded{len(originals)}", check.limit)
            guarded += (stand_in.expr - check.index) * factor
            originals[stand_in] = check.index
    with_ranges = [subscript.substitute(originals) for subscript in _divide(type, guarded)]
    return min(with_ranges, _divide(type, offset), key=_count_divisions)


def infer_shape(size: int, offsets: Iterable[Expr]) -> tuple[int, ...]:
    """Return the shape of a flat buffer: that of the first access which runs through all of it."""
    for offset in offsets:
        axes = [atom for atom, _ in offset.terms if isinstance(atom, Var)]
        shape = tuple(axis.extent for axis in axes)
        is_row_major = tuple(step for _, step in offset.terms) == packed_strides(shape)
        if axes and is_row_major and offset.bounds == (0, size - 1):
            return shape
    return (size,)


def _divide(type: MemRefType, offset: Expr) -> list[Expr]:
    shape, strides = type.get_shape(), [stride or 1 for stride in type.get_strides() or ()]
    subscripts = [ZERO] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
        if shape[axis] > 1:
            subscripts[axis], offset = offset // strides[axis], offset % strides[axis]
    return subscripts


def _find_factor(whole: Expr, part: Expr) -> int | None:
    """Return the k for which all the terms of k * part are terms of `whole`."""
    if not part.terms:
        return None
    steps, (first, step) = dict(whole.terms), part.terms[0]
    factor = steps.get(first, 0) // step
    return factor if all(steps.get(atom) == k * factor for atom, k in part.terms) else None


def _count_divisions(subscripts: Iterable[Expr]) -> int:
    return sum(1 for subscript in subscripts for _ in subscript.find_divisions())

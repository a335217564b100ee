"""Views as maps between coordinates."""

from mixr.algebra.index import ZERO, Expr, Predicate, RangeCheck, delinearize, reshape
from mixr.dialects import migraphx as mx

Coordinates = tuple[Expr, ...]


def to_operand(op: mx.ViewOp, at: Coordinates) -> Coordinates:
    """Where the view's element `at` is in its operand."""
    match op:
        case mx.TransposeOp():
            return tuple(at[op.order.index(axis)] for axis in range(len(at)))
        case mx.SliceOp():
            return tuple(c + span.start for c, span in zip(at, op.spans))
        case mx.RepeatOp():
            return reshape(unrepeated(at, op.compact), op.compact, op.source.shape)
    return reshape(at, op.type.shape, op.source.shape)


def to_result(op: mx.ViewOp, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
    """Where the operand's element `at` lands, and when. `copy` counts a broadcast's repeats."""
    match op:
        case mx.TransposeOp():
            return tuple(at[axis] for axis in op.order), ()
        case mx.SliceOp():
            moved = tuple(c - span.start for c, span in zip(at, op.spans))
            return moved, tuple(RangeCheck(c, n) for c, n in zip(moved, op.type.shape))
        case mx.RepeatOp():
            repeats = [n // kept for n, kept in zip(op.type.shape, op.compact)]
            parts = zip(reshape(at, op.source.shape, op.compact), delinearize(copy, repeats))
            return tuple(kept + repeat for kept, repeat in parts), ()
    return reshape(at, op.source.shape, op.type.shape), ()


def unrepeated(at: Coordinates, shape: tuple[int, ...]) -> Coordinates:
    """The element of `shape` that repeats to `at`. Missing leading axes repeat too."""
    return tuple(ZERO if n == 1 else c for c, n in zip(at[len(at) - len(shape) :], shape))

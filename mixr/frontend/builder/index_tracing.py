"""Read computed integers as an index of their coordinates, so that a gather by them is a view.

With static shapes such indices are folded into a constant. With symbolic ones they are ops on `iota`
and `dim`, which are traced back here.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, Var, linearize
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx.iota import PositionOp
from mixr.dialects.migraphx.views import unbroadcast
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.positions import LARGEST, read_whole_numbers
from mixr.frontend.builder.size_folding import MARGINS

MAX_DEPTH = 100
LOGIC = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
TRUTH_VALUES = ZERO, ZERO + 1


@dataclass(frozen=True)
class EvenPositions:
    """The element at some coordinates is `first`, and a step for each position along each axis."""

    first: int
    steps: tuple[int, ...]
    least: int
    greatest: int


def trace_positions(value: SSAValue, assumptions: Assumptions) -> EvenPositions | None:
    """Return the positions that a tensor of whole numbers holds, if they are evenly spaced."""

    @cache
    def trace(value: SSAValue, at: Coordinates, depth: int) -> Expr | None:
        op = value.owner
        if not isinstance(op, mx.TensorOp) or depth > MAX_DEPTH:
            return None
        if isinstance(op, PositionOp):
            return op.to_index(at)
        if isinstance(op, mx.LiteralOp):
            return _read_literal(op, at)
        if isinstance(op, mx.ViewOp):
            return trace(op.input, op.to_operand(at), depth + 1)
        if isinstance(op, mx.ConcatOp):
            if found := _find_part(op, at, assumptions):
                return trace(*found, depth + 1)
            return _join_parts(op, at, f"p{depth}", lambda x, at: trace(x, at, depth + 1))
        if isinstance(op, mx.GatherOp):
            axis, end = op.along, op.along + op.inputs[1].rank
            index = trace(op.indices, at[axis:end], depth + 1)
            if index is None or not _is_within(index, op.inputs[0].shape[axis], assumptions):
                return None
            return trace(op.input, (*at[:axis], index, *at[end:]), depth + 1)
        if not isinstance(op, mx.ElementwiseOp):
            return None
        args = [
            trace(x, unbroadcast(at, type.shape), depth + 1)
            for x, type in zip(op.operands, op.inputs)
        ]
        if isinstance(op, mx.WhereOp):
            return None if args[0] is None or args[0].terms else args[2 if args[0] == ZERO else 1]
        known = [index for index in args if index is not None]
        return _combine(op, known, assumptions) if len(known) == len(args) else None

    axes = [Var(f"i{axis}", n) for axis, n in enumerate(mx.shaped(value).shape)]
    index = trace(value, tuple(axis.expr for axis in axes), 0)
    if index is None or any(index.find_divisions()):
        return None
    steps = dict(index.terms)
    return EvenPositions(index.constant, tuple(steps.get(axis, 0) for axis in axes), *index.bounds)


def _read_literal(op: mx.LiteralOp, at: Coordinates) -> Expr | None:
    if not op.type.count:
        return None
    kept = (
        slice(None) if c.terms or c.is_symbolic else slice(c.constant, c.constant + 1) for c in at
    )
    part = op.array[(*kept, ...)]
    part = read_whole_numbers(part) if op.type.dtype.is_float else part.astype(np.int64)
    if part is None:
        return None
    first = int(part.flat[0])
    steps = [int(part.take(min(1, n - 1), i).flat[0]) - first for i, n in enumerate(part.shape)]
    grids = np.indices(part.shape, np.int64, sparse=True)
    is_even = (part == first + sum(step * grid for step, grid in zip(steps, grids))).all()
    return linearize(at, steps) + first if is_even else None


def _is_within(index: Expr, length: int, assumptions: Assumptions) -> bool:
    low, high = index.bounds
    return assumptions.proves(low) and assumptions.proves(length - 1 - high)


def _find_part(
    op: mx.ConcatOp, at: Coordinates, assumptions: Assumptions
) -> tuple[SSAValue, Coordinates] | None:
    position = at[op.along]
    for part, type in zip(op.parts, op.inputs):
        if _is_within(position, type.shape[op.along], assumptions):
            return part, (*at[: op.along], position, *at[op.along + 1 :])
        position -= type.shape[op.along]
    return None


def _join_parts(
    op: mx.ConcatOp,
    at: Coordinates,
    name: str,
    trace: Callable[[SSAValue, Coordinates], Expr | None],
) -> Expr | None:
    """Return the index of a concat whose parts continue each other, as a difference's prepended one does."""
    starts, steps, offset = list[tuple[Expr, int]](), set[int | None](), 0
    for part, type in zip(op.parts, op.inputs):
        own = Var(name, type.shape[op.along])
        if (index := trace(part, (*at[: op.along], own.expr, *at[op.along + 1 :]))) is None:
            return None
        steps |= set() if own.extent == 1 else {index.stride(own)}
        starts.append((index.substitute({own: ZERO}), offset))
        offset += own.extent
    if len(steps) != 1 or (step := steps.pop()) is None:
        return None
    first, *others = {start - step * offset for start, offset in starts}
    return None if others else first + at[op.along] * step


def _combine(op: mx.ElementwiseOp, args: Sequence[Expr], assumptions: Assumptions) -> Expr | None:
    """Apply an op whose result is an index too. Only truth values may be in a narrow type."""
    a, b, dtype = args[0], args[-1], op.type.dtype
    if a in TRUTH_VALUES and b in TRUTH_VALUES:
        if isinstance(op, mx.ConvertOp):
            return a
        if op.kind in LOGIC:
            return ZERO + LOGIC[op.kind](a.constant, b.constant)
    if any(each.bits < 32 or each.is_unsigned for each in (dtype, op.inputs[0].dtype)):
        return None
    index = _compute(op, a, b, assumptions)
    if index is not None and dtype.is_float:  # A float holds only so many whole numbers.
        margins = LARGEST + index.bounds[0], LARGEST - index.bounds[1]
        if any(assumptions.estimate(margin) < 0 for margin in margins):
            return None
        assumptions.assume(*margins)
    return index


def _compute(op: mx.ElementwiseOp, a: Expr, b: Expr, assumptions: Assumptions) -> Expr | None:
    if op.kind in MARGINS:
        low, high = (a - b).bounds
        ends = list(zip(MARGINS[op.kind](low), MARGINS[op.kind](high)))
        if all(assumptions.proves(margin) for pair in ends for margin in pair):
            return ZERO + 1
        fails = any(all(assumptions.proves(-margin - 1) for margin in pair) for pair in ends)
        return ZERO if fails else None
    if isinstance(op, mx.MinOp | mx.MaxOp):
        low, high = (a - b if isinstance(op, mx.MaxOp) else b - a).bounds
        return a if assumptions.proves(low) else b if assumptions.proves(-high) else None
    if isinstance(op, mx.MulOp):
        return a * b.constant if not b.terms else b * a.constant if not a.terms else None
    results = {"add": a + b, "sub": a - b, "neg": a * -1, "convert": a}
    return results.get(op.kind)

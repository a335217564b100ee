"""Fold the ops on small tensors whose elements are symbolic, as those that compute shapes are.

An integer element is a size. A comparison that no proof decides is a `Condition`, and a float is a
`Ratio`. Each rule gives what a kernel would compute, or else None, and the op is then only data.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.sizes import Size
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, f32, f64
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.constant_folding import fold_constants
from mixr.frontend.builder.ratios import Ratio, fold_ratios

MAX_ELEMENTS = 64
"""A larger tensor is not a list of sizes."""
MAX_POWER = 8
MAX_COEFFICIENTS = 1 << 28
"""A size whose coefficients add up to this much is not a length."""
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_min": "min", "reduce_max": "max"}
MARGINS: dict[str, Callable[[int], list[int]]] = {
    "equal": lambda difference: [difference, -difference],
    "greater": lambda difference: [difference - 1],
    "greater_or_equal": lambda difference: [difference],
    "less": lambda difference: [-difference - 1],
    "less_or_equal": lambda difference: [-difference],
}
"""Each comparison holds where all of these sizes are at least 0."""


@dataclass(frozen=True)
class Condition:
    """This element is 1 where `margin` is at least 0, and 0 elsewhere."""

    margin: int

    def to_size(self) -> int:
        return sizes.minimum(sizes.maximum(self.margin + 1, 0), 1)


def is_open(element: object) -> bool:
    return isinstance(element, Size | Condition | Ratio)


def to_size(element: Any) -> Any:
    return element.to_size() if isinstance(element, Condition) else element


def fold_sizes(
    op: mx.TensorOp, operands: Sequence[Array], assumptions: Assumptions
) -> Array | None:
    """Evaluate an op of a static shape on constants and on arrays of symbolic elements."""
    if max(op.type.count, *(x.size for x in operands)) > MAX_ELEMENTS:
        return None
    if isinstance(op, mx.GatherOp):
        if operands[1].dtype == object:
            return None
        return np.asarray(op.evaluate(*operands), object)
    arrays = [x.astype(object) for x in operands]
    if isinstance(op, mx.MoveOp):
        return np.asarray(op.evaluate(*arrays), object)
    if isinstance(op, mx.ElementwiseOp):
        return _fold_elementwise(op, arrays, assumptions)
    if isinstance(op, mx.ReduceOp) and op.kind in REDUCTIONS and _holds_sizes(op.type.dtype):
        terms = np.moveaxis(arrays[0], op.along, range(-len(op.along), 0))

        def combine(a: int, b: int) -> Any:
            return _compute(REDUCTIONS[op.kind], a, b, assumptions)

        rows = terms.reshape(op.type.count, op.num_reduced).tolist()
        totals = [reduce(combine, map(to_size, row)) for row in rows]
        return np.array(totals, object).reshape(op.type.shape)
    return None


def _holds_sizes(dtype: DType) -> bool:
    return not dtype.is_float and not dtype.is_unsigned and dtype.bits >= 32


def _fold_elementwise(
    op: mx.ElementwiseOp, arrays: Sequence[Array], assumptions: Assumptions
) -> Array | None:
    """The elements without a symbol are folded as any constants are."""
    numbers = [
        np.array([1 if is_open(x) else x for x in array.flat], type.dtype.numpy).reshape(type.shape)
        for array, type in zip(arrays, op.inputs)
    ]
    folded = fold_constants(op, numbers)
    assert folded is not None
    result, spread = folded.astype(object), np.broadcast_arrays(*arrays)
    for at in np.ndindex(result.shape):
        args = [array[at] for array in spread]
        if any(map(is_open, args)):
            if (element := _fold_element(op, args, assumptions)) is None:
                return None
            result[at] = element
    return result


def _fold_element(op: mx.ElementwiseOp, args: list[Any], assumptions: Assumptions) -> Any:
    source, to = op.inputs[0].dtype, op.type.dtype
    if isinstance(op, mx.WhereOp):
        return _select(args[0], args[1], args[2]) if _holds_sizes(to) else _pick(*args)
    if isinstance(op, mx.ConvertOp) and isinstance(args[0], Condition):
        return args[0]
    if op.kind.startswith("bitwise_"):
        return _fold_logic(op.kind, args, assumptions)
    args = [*map(to_size, args)]
    if source.is_float or to.is_float:
        if not all(dtype in (f32, f64) or _holds_sizes(dtype) for dtype in (source, to)):
            return None
        result = fold_ratios(op.kind, args, to, assumptions)
        if op.kind not in MARGINS or result is None:
            return result
        args = [result, 0]
    elif not _holds_sizes(source) or not _holds_sizes(to):
        return None
    if op.kind in MARGINS:
        return _test(reduce(assumptions.minimum, MARGINS[op.kind](args[0] - args[1])), assumptions)
    result = _compute(op.kind, args[0], args[-1], assumptions)
    return result if result is not None and _assume_no_wrap(result, to, assumptions) else None


def _assume_no_wrap(size: int, dtype: DType, assumptions: Assumptions) -> bool:
    """Tell whether a size fits its type. One that may not, as in a hash of a length, stays data."""
    most, reach = int(dtype.limits[1]), sizes.bound_magnitude(size)
    if not sizes.is_symbolic(size):
        return reach <= most
    if sizes.estimate(reach, lambda _: 1) >= MAX_COEFFICIENTS:
        return False
    if dtype.bits == 64:
        return sizes.measure_magnitude(reach) <= most
    assumptions.assume(most - reach)
    return True


def _test(margin: int, assumptions: Assumptions) -> int | Condition:
    if assumptions.proves(margin):
        return 1
    return 0 if assumptions.proves(-margin - 1) else Condition(margin)


def _pick(condition: Any, if_true: Any, if_false: Any) -> Any:
    return None if is_open(condition) else if_true if condition else if_false


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice by the order of the two sizes is their minimum or their maximum."""
    if not isinstance(condition, Condition):
        return _pick(condition, if_true, if_false)
    a, b = to_size(if_true), to_size(if_false)
    if a - b - condition.margin in (0, 1):
        return sizes.maximum(a, b)
    if b - a - condition.margin in (0, 1):
        return sizes.minimum(a, b)
    return b + (a - b) * condition.to_size()


def _fold_logic(kind: str, args: list[Any], assumptions: Assumptions) -> int | Condition | None:
    if not all(isinstance(x, Condition) or x in (0, 1) for x in args):
        return None
    a, b = sorted(args, key=is_open, reverse=True)
    if not isinstance(b, Condition):
        outcomes = {"bitwise_and": (0, a), "bitwise_or": (a, 1)}
        return outcomes.get(kind, (a, Condition(-a.margin - 1)))[b]
    both, either = sizes.minimum(a.margin, b.margin), sizes.maximum(a.margin, b.margin)
    margins = {"bitwise_and": both, "bitwise_or": either}
    return _test(margins.get(kind, sizes.minimum(either, -both - 1)), assumptions)


def _compute(kind: str, a: int, b: int, assumptions: Assumptions) -> int | None:
    """Apply an integer op. One with a single operand has it twice."""
    if kind in ("div", "fmod"):
        if b == 0:
            return None
        if not is_open(b) and assumptions.is_from_data(a):  # Nothing may be assumed of its sign.
            parts = [assumptions.maximum(n, 0) // abs(b) for n in (a, -a)]
            quotient = (parts[0] - parts[1]) * (1 if b > 0 else -1)
            return quotient if kind == "div" else a - quotient * b
        # The quotient truncates toward zero, so it depends on the signs.
        signs = [1 if assumptions.decide(n) else -1 for n in (a, b)]
        assumptions.assume(signs[1] * b - 1)
        if not sizes.is_nonnegative(divisor := signs[1] * b):
            divisor = sizes.as_length(divisor)
        quotient = math.prod(signs) * (signs[0] * a // divisor)
        return quotient if kind == "div" else a - quotient * b
    if kind == "pow":
        return math.prod([a] * b) if not is_open(b) and 0 <= b <= MAX_POWER else None
    rules: dict[str, Callable[[int, int], int]] = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "min": assumptions.minimum,
        "max": assumptions.maximum,
        "convert": lambda x, _: x,
        "neg": lambda x, _: -x,
        "abs": lambda x, _: assumptions.maximum(x, -x),
        "relu": lambda x, _: assumptions.maximum(x, 0),
    }
    return rules[kind](a, b) if kind in rules else None

"""This module evaluates scalar expressions by interval arithmetic, on many intervals at once.

With i in [0, 63] and j in [64, 127], `j > i` is [1, 1], so `select(j > i, -inf, x)` is [-inf, -inf]
whatever x is. Truth values are 0 and 1. An op that has no rule here gives `ANYTHING`.
"""

import math
from typing import Any

import numpy as np

from mixr.algebra.scalar import Apply, Constant, Index, InRange, Scalar
from mixr.dtypes import DType, i1

Intervals = tuple[Any, Any]
"""These are the least and the greatest values, as NumPy arrays that broadcast together."""
ANYTHING = -math.inf, math.inf
"""This interval holds NaN too. No narrower interval does."""


def bound_node(node: Scalar, indices: list[Intervals], args: list[Intervals]) -> Intervals:
    """Bound one node's value, given the bounds of its index expressions and of its operands."""
    match node:
        case Constant() if not math.isnan(node.value):
            low = high = float(abs(node.value) if node.type is i1 else node.value)
        case Index():
            low, high = indices[0]
        case InRange():
            low = high = True
            for (least, greatest), check in zip(indices, node.predicate):
                low = low & (least >= 0) & (greatest < check.limit)
                high = high & (greatest >= 0) & (least < check.limit)
        case Apply():
            low, high = _bound_op(node, args)
        case _:
            low, high = ANYTHING
    return _fit_to_type(np.asarray(low, np.float64), np.asarray(high, np.float64), node.type)


def _fit_to_type(low: Any, high: Any, dtype: DType) -> Intervals:
    """Round exact bounds to a type. They become `ANYTHING` where a value may wrap or be NaN."""
    if dtype is i1:
        return np.where(low == 1, 1.0, 0.0), np.where(high == 0, 0.0, 1.0)
    if not dtype.is_float:
        limit = 2.0 ** min(dtype.bits - 1, 53)
        is_sound = (low >= -limit) & (high < limit)
    elif dtype.bits >= 16:
        # Rounding keeps order, so the ends may be rounded as the values are.
        low, high = (end.astype(dtype.numpy).astype(np.float64) for end in (low, high))
        is_sound = (low <= high) & ((low == high) | (np.isfinite(low) & np.isfinite(high)))
    else:
        is_sound = np.False_
        low, high = ANYTHING
    return _keep_where(is_sound, low, high)


def _bound_op(node: Apply, args: list[Intervals]) -> Intervals:
    name = node.op.removeprefix("arith.")
    if name == "select":
        return _bound_select(*args)
    if node.args[0].type is i1 and name not in ("addi", "subi", "muli"):
        return _bound_boolean_op(name, args)

    (x_low, x_high), (y_low, y_high) = args[0], args[-1]
    match name:
        case "addi":
            return x_low + y_low, x_high + y_high
        case "addf":
            # An additive mask of -inf hides whatever it is added to.
            is_hidden = (x_high == -math.inf) | (y_high == -math.inf)
            low, high = x_low + y_low, x_high + y_high
            return np.where(is_hidden, -math.inf, low), np.where(is_hidden, -math.inf, high)
        case "subi" | "subf":
            return x_low - y_high, x_high - y_low
        case "negf":
            return -x_high, -x_low
        case "andi" | "ori" | "xori":
            return _bound_bitwise_op(name, *args)
        case "divsi":  # It truncates, which keeps order.
            low, high = _bound_by_corners(np.divide, *args)
            is_sound = (y_low > 0) & (np.maximum(-x_low, x_high) < 2**31)
            return _keep_where(is_sound, np.trunc(low), np.trunc(high))
        case "extui" | "uitofp":
            return _keep_where(x_low >= 0, x_low, x_high)
        case "fptosi" | "fptoui":
            return _keep_where(x_low >= 0, np.trunc(x_low), np.trunc(x_high))
        case "math.tanh":
            return _keep_where(x_high < math.inf, -1.0, 1.0)
        case "math.absf":
            low = np.maximum(np.maximum(x_low, -x_high), 0)
            return _keep_where(x_high < math.inf, low, np.maximum(-x_low, x_high))
        case "muli" | "mulf":
            return _bound_by_corners(np.multiply, *args)
        case "divf" if isinstance(node.args[1], Constant):
            return _bound_by_corners(np.divide, *args)
        case "minsi":
            return np.minimum(x_low, y_low), np.minimum(x_high, y_high)
        case "maxsi":
            return np.maximum(x_low, y_low), np.maximum(x_high, y_high)
        case "cmpi" | "cmpf":
            must_hold, may_hold = _bound_comparison(node.flag[-2:], *args)
            # NaN, or a negative number read as unsigned, breaks the order.
            is_ordered = np.maximum(x_high, y_high) < math.inf
            if name == "cmpi" and node.flag[0] == "u":
                is_ordered = is_ordered & (np.minimum(x_low, y_low) >= 0)
            return must_hold & is_ordered, may_hold | ~is_ordered
        case "extf" | "truncf" | "extsi" | "sitofp" | "trunci" if node.type is not i1:
            return args[0]
    return ANYTHING


def _keep_where(is_sound: Any, low: Any, high: Any) -> Intervals:
    return np.where(is_sound, low, -math.inf), np.where(is_sound, high, math.inf)


def _bound_bitwise_op(name: str, x: Intervals, y: Intervals) -> Intervals:
    """A mask is a byte of 0 or 1. One side of an `andi` may be anything, as a loaded mask is."""
    x_is_truth, y_is_truth = ((low >= 0) & (high <= 1) for low, high in (x, y))
    low, high = _keep_where(x_is_truth & y_is_truth, *_bound_boolean_op(name, [x, y]))
    if name != "andi":
        return low, high
    limit = np.minimum(np.where(x_is_truth, x[1], math.inf), np.where(y_is_truth, y[1], math.inf))
    return _keep_where(limit < math.inf, np.maximum(low, 0), limit)


def _bound_boolean_op(name: str, args: list[Intervals]) -> Intervals:
    (x_low, x_high), (y_low, y_high) = args[0], args[-1]
    match name:
        case "andi":
            return np.minimum(x_low, y_low), np.minimum(x_high, y_high)
        case "ori":
            return np.maximum(x_low, y_low), np.maximum(x_high, y_high)
        case "xori":
            return _bound_comparison("ne", *args)
        case "extui" | "uitofp":
            return args[0]
    return ANYTHING


def _bound_select(condition: Intervals, chosen: Intervals, otherwise: Intervals) -> Intervals:
    is_true, is_false = condition[0] == 1, condition[1] == 0
    either = np.minimum(chosen[0], otherwise[0]), np.maximum(chosen[1], otherwise[1])
    low, high = (
        np.where(is_true, chosen[end], np.where(is_false, otherwise[end], either[end]))
        for end in (0, 1)
    )
    return low, high


def _bound_by_corners(combine: np.ufunc, x: Intervals, y: Intervals) -> Intervals:
    with np.errstate(divide="ignore"):
        corners = np.broadcast_arrays(*(combine(a, b) for a in x for b in y))
    return np.min(corners, 0), np.max(corners, 0)


def _bound_comparison(relation: str, x: Intervals, y: Intervals) -> Intervals:
    """Return whether a comparison must hold, and whether it may."""
    (x_low, x_high), (y_low, y_high) = x, y
    match relation:
        case "lt":
            return x_high < y_low, x_low < y_high
        case "le":
            return x_high <= y_low, x_low <= y_high
        case "gt":
            return _bound_comparison("lt", y, x)
        case "ge":
            return _bound_comparison("le", y, x)
        case "eq":
            return (x_low == y_high) & (x_high == y_low), (x_low <= y_high) & (x_high >= y_low)
        case "ne":
            must_be_equal, may_be_equal = _bound_comparison("eq", x, y)
            return ~may_be_equal, ~must_be_equal
    return np.False_, np.True_

"""The `arith` and `math` ops on arrays with a row for each lane, or one row that all lanes share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import arith
from xdsl.ir import Operation

from mixr.dialects import arithmetic
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType, i1, i8

Array = NDArray[Any]


def _unsigned(x: Array) -> Array:
    return x.view(f"uint{8 * x.itemsize}")


def _on_unsigned(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(_unsigned(a), _unsigned(b)).view(a.dtype)


def _make_extremum(pick: Any, of_zeros: Any) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(
        a == b, of_zeros(_unsigned(a), _unsigned(b)).view(a.dtype), pick(a, b)
    )


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize < 8:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    # Dekker's product and Knuth's sum each give what their rounding lost.
    a_high, b_high = (x * (2**27 + 1) - (x * (2**27 + 1) - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    lost = lost + ((product - (total - (total - product))) + (c - (total - product)))
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _exp2(x: Array) -> Array:
    """The instruction flushes subnormal results to zero."""
    return np.where(x < -126, x.dtype.type(0), np.exp2(x))


def _saturate(x: Array, dtype: DType, unsigned: bool) -> Array:
    limits = np.iinfo(f"uint{dtype.bits}" if unsigned else f"int{dtype.bits}")
    x = x.astype(np.float64)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(limits.dtype)
    low, high = (limits.dtype.type(end) for end in (limits.min, limits.max))
    return np.where(x >= limits.max, high, np.where(x <= limits.min, low, inside)).view(dtype.numpy)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "negf": np.negative,
    "addi": np.add, "subi": np.subtract, "muli": np.multiply,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "divui": _on_unsigned(np.floor_divide), "remui": _on_unsigned(np.remainder),
    "maximumf": _make_extremum(np.maximum, np.bitwise_and),
    "minimumf": _make_extremum(np.minimum, np.bitwise_or),
    "maxnumf": np.fmax, "maxsi": np.maximum, "minsi": np.minimum,
    "maxui": _on_unsigned(np.maximum), "minui": _on_unsigned(np.minimum),
    "andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor,
    "shli": np.left_shift, "shrsi": np.right_shift, "shrui": _on_unsigned(np.right_shift),
    "select": np.where, "absf": np.abs, "ceil": np.ceil, "floor": np.floor, "roundeven": np.rint,
    "sqrt": np.sqrt, "fma": _fma, "exp2": _exp2,
}  # fmt: skip


RELATIONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
KEEP_BOOLEANS = "andi", "ori", "xori", "select", "extui", "uitofp", "bitcast"
"""NumPy's booleans behave as i1 does in these ops."""


def _compare_integers(predicate: str) -> Callable[[Array, Array], Array]:
    test = RELATIONS[predicate[-2:]]
    return (lambda a, b: test(_unsigned(a), _unsigned(b))) if predicate[0] == "u" else test


def _compare_floats(predicate: str) -> Callable[[Array, Array], Array]:
    """An ordered predicate is false if an operand is NaN, and an unordered one is true."""
    if predicate in ("oeq", "olt", "ole", "ogt", "oge"):
        return RELATIONS[predicate[1:]]
    otherwise = {"false": False, "true": True, "ord": True, "uno": False}.get(predicate)
    with_nan = predicate[0] in "ut"

    def compare(a: Array, b: Array) -> Array:
        ordered = RELATIONS[predicate[1:]](a, b) if otherwise is None else otherwise
        return np.where(np.isnan(a) | np.isnan(b), with_nan, ordered)

    return compare


def _as_byte(x: Array) -> Array:
    """Extend an i1 by its sign, so that true is -1. Other values stay as they are."""
    return -x.astype(np.int8) if x.dtype == np.bool_ else x


def _find_function(op: Operation, kind: str, result: DType) -> Callable[..., Array] | None:
    match kind:
        case "cmpi":
            return _compare_integers(arithmetic.flag_of(op))
        case "cmpf":
            return _compare_floats(arithmetic.flag_of(op))
        case "extf" | "truncf" | "extsi" | "trunci" | "sitofp":
            return lambda x: x.astype(result.numpy)
        case "extui" | "uitofp":
            return lambda x: _unsigned(x).astype(result.numpy)
        case "fptosi" | "fptoui":
            return lambda x: _saturate(x, result, kind == "fptoui")
        case "bitcast":
            return lambda x: x.view(result.numpy)
    return FUNCTIONS.get(kind)


def find_function(op: Operation) -> Callable[..., Array] | None:
    """Return the function of its operands that an op computes, or None if it is not such an op."""
    if op.name not in arithmetic.OPS:
        return None
    kind, result = op.name.partition(".")[2], dtype_of(op.results[0].type)
    if isinstance(op, arith.ConstantOp):
        value = np.array([arithmetic.constant_values(op)]).astype(result.numpy)
        return lambda: value
    if kind in KEEP_BOOLEANS or i1 not in (dtype_of(op.operands[0].type), result):
        return _find_function(op, kind, result)
    if kind in ("cmpf", "cmpi") and dtype_of(op.operands[0].type) is not i1:
        return _find_function(op, kind, result)
    # Anything else on i1 is computed in a byte, of which an i1 result keeps the lowest bit.
    function = _find_function(op, kind, i8 if result is i1 else result)
    if function is None or kind in ("fptosi", "fptoui"):
        return None
    if result is not i1:
        return lambda x: function(_as_byte(x))
    return lambda *operands: function(*map(_as_byte, operands)) & 1 != 0

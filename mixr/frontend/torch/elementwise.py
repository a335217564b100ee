"""These importers handle arithmetic, comparisons and casts, with PyTorch's promotion of types."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from mixr.dtypes import DType, f32, f64, i1, i32, integer
from mixr.frontend.builder.formulas import COMPOSED, find_sign, take_remainder
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports, key_of
from mixr.support.errors import Error

SAME_NAMES = "abs neg exp log sqrt rsqrt tanh erf sigmoid sin cos atan log1p expm1"
DIRECT = {name: name for name in SAME_NAMES.split()} | {"reciprocal": "recip"}
IN_F64 = {name.lower(): formula for name, formula in COMPOSED.items()}
COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": Tensor.equals, "ne": lambda a, b: ~a.equals(b), "lt": operator.lt, "le": operator.le,
    "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip
BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
MAX_SCORE_STEPS, LEAST_QUERY_SCALE = 8, 2.0**-10
EXTREMES = {"maximum": "max", "max": "max", "minimum": "min", "min": "min"}


def _with_overloads(names: str, overloads: str = "Tensor Scalar") -> str:
    return " ".join(f"{name}.{each}" for name in names.split() for each in overloads.split())


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert as PyTorch does, where a float reaches a short integer by way of a long one."""
    is_short = not dtype.is_float and 1 < dtype.bits < 32
    return (x.to(i32) if x.dtype.is_float and is_short else x).to(dtype)


def truncate(x: Tensor) -> Tensor:
    return (x < 0).select(x.op("ceil"), x.op("floor"))


def _is_negative_bitwise(x: Tensor) -> Tensor:
    """Return the sign bit of a float, which a zero and a NaN have too."""
    return x.op("bit_cast", dtype=integer(x.dtype.bits)) < 0


def _copy_sign_bit(magnitude: Tensor, x: Tensor) -> Tensor:
    return _is_negative_bitwise(x).select(magnitude.op("abs").op("neg"), magnitude.op("abs"))


imports(" ".join(DIRECT))(lambda node: node.make(node[0]).op(DIRECT[node.name]))
imports(" ".join(IN_F64))(lambda node: IN_F64[node.name](node[0].to(f64)))
imports("exp2")(lambda node: node.make(2).op("pow", node.make(node[0])))
imports("_to_copy prims::convert_element_type")(lambda node: cast(node[0], node.dtype))
imports("copy copy_")(lambda node: cast(node["src"], node.dtype).broadcast(node[0].shape))
imports("view.dtype")(lambda node: _reinterpret(node[0], node.dtype))
imports("isnan")(lambda node: node[0].is_nan().broadcast(node[0].shape))
imports("logical_not")(lambda node: ~node[0].to(i1))
imports("bitwise_not")(lambda node: ~node[0])
imports("signbit")(lambda node: _is_negative_bitwise(node[0].to(f64)))
imports(_with_overloads("copysign"))(lambda node: _copy_sign_bit(*node.promote(node[0], node[1])))
imports(_with_overloads("fmod"))(lambda node: node.make(node[0]).op("fmod", node.make(node[1])))
imports(_with_overloads("remainder") + " remainder.Scalar_Tensor")(
    lambda node: take_remainder(node.make(node[0]), node.make(node[1]))
)


def _reinterpret(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.bytes != dtype.bytes or i1 in (x.dtype, dtype):
        raise Error(f"{x.dtype} cannot be viewed as {dtype}")
    return x.op("bit_cast", dtype=dtype)


@imports("log2 log10")
def _take_logarithm(node: Node) -> Tensor:
    """A power of the base must give a whole number, so the steps are wider than the result."""
    wide = f32 if node.dtype.is_narrow_float else f64
    y = node.make(node[0]).to(wide).op("log") / math.log(int(node.name[3:]))
    if node.dtype is not f64:
        return y
    whole = y.op("nearbyint")
    return ((y - whole).op("abs") <= whole.op("abs") * (2 * f64.epsilon)).select(whole, y)


@imports("floor ceil round trunc")
def _round(node: Node) -> Tensor:
    if not (x := node[0]).dtype.is_float:
        return x
    return truncate(x) if node.name == "trunc" else x.op(node.name.replace("round", "nearbyint"))


@imports("round.decimals")
def _round_to_decimals(node: Node) -> Tensor:
    x, scale = widen_to_f32(node[0]), 10.0 ** abs(node["decimals"])
    if node["decimals"] < 0:
        return (x / scale).op("nearbyint") * scale
    return (x * scale).op("nearbyint") / scale


@imports("sign sgn")
def _sign(node: Node) -> Tensor:
    x = node[0]
    return x.is_nan().select(0, find_sign(x)) if x.dtype.is_float else find_sign(x)


@imports("isinf")
def _is_inf(node: Node) -> Tensor:
    if not (x := node[0]).dtype.is_float:
        return node.make(False).broadcast(x.shape)
    return widen_to_f32(x).op("abs").equals(math.inf)


@imports(_with_overloads("add sub rsub"))
def _add(node: Node) -> Tensor:
    first, second = (node[1], node[0]) if node.name == "rsub" else (node[0], node[1])
    a, b, alpha = node.promote(first, second, node["alpha"])
    if node.dtype is i1:
        return a | (b & alpha)
    if alpha.data != 1:
        b = node.widen_unless_fused(b)
        a, b = a.to(b.dtype), b * alpha.to(b.dtype)
    return a + b if node.name == "add" else a - b


def _scales_queries(node: Node) -> bool:
    """Tell whether a product with a number is only an operand of an attention's scores.

    Fusion then moves the number to the scores, if it has the operand's type. To round it to that loses
    as much as PyTorch does by rounding the operand.
    """
    users = [*node.source.users]
    if len(users) != 1 or key_of(users[0].target) not in ("aten::matmul", "aten::bmm"):
        return False
    for _ in range(MAX_SCORE_STEPS):
        if len(users := [*users[0].users]) != 1 or "softmax" in key_of(users[0].target):
            return len(users) == 1 and LEAST_QUERY_SCALE <= abs(node[1]) <= 1
    return False


@imports(_with_overloads("mul"))
def _multiply(node: Node) -> Tensor:
    if isinstance(node[1], float) and _scales_queries(node):
        return node.make(node[0]) * node[1]
    a, b = node.promote(node[0], node[1])
    return a & b if node.dtype is i1 else a * b


@imports(_with_overloads("div", "Tensor Scalar Tensor_mode Scalar_mode"))
@imports("floor_divide floor_divide.Scalar true_divide.Tensor true_divide.Scalar prims::div")
def _divide(node: Node) -> Tensor:
    a, b = node.promote(node[0], node[1])
    mode = "floor" if node.name == "floor_divide" else node.get("rounding_mode")
    if not mode or (not a.dtype.is_float and (mode == "trunc" or a.dtype.is_unsigned)):
        return a / b
    a, b = widen_to_f32(a), widen_to_f32(b)
    if mode == "trunc":
        return truncate(a / b)
    remainder = a.op("fmod", b)
    is_over = (~remainder.equals(0) & ((remainder < 0) ^ (b < 0))).to(a.dtype)
    if not a.dtype.is_float:
        return a / b - is_over
    quotient = ((a - remainder) / b - is_over).op("nearbyint")
    return b.equals(0).select(
        a / b, quotient.equals(0).select(_copy_sign_bit(quotient, a / b), quotient)
    )


@imports("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(node: Node) -> Tensor:
    base, exponent = node.promote(node[0], node[1])
    if isinstance(node[1], float) and abs(node[1]) == 0.5:
        return base.op("sqrt" if node[1] > 0 else "rsqrt")
    return base.op("pow", exponent)


@imports("atan2")
def _find_angle(node: Node) -> Tensor:
    y, x = (widen_to_f32(each) for each in node.promote(node[0], node[1]))
    high, wide = y.op("abs"), x.op("abs")
    slope = high.equals(wide).select((high > 0).to(y.dtype), high / wide)
    angle = slope.op("atan")
    return _copy_sign_bit(_is_negative_bitwise(x).select(math.pi - angle, angle), y)


@imports(_with_overloads(" ".join(COMPARISONS)))
def _compare(node: Node) -> Tensor:
    dtype = node.find_common_type("self", "other")
    return COMPARISONS[node.name](node.make(node[0], dtype), node.make(node[1], dtype))


@imports(_with_overloads("bitwise_and bitwise_or bitwise_xor", "Tensor Scalar Scalar_Tensor"))
@imports(_with_overloads("__and__ __or__ __xor__") + " logical_and logical_or logical_xor")
def _combine_bits(node: Node) -> Tensor:
    return BITWISE[node.name.strip("_").split("_")[-1]](node.make(node[0]), node.make(node[1]))


@imports(_with_overloads("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar"))
@imports(_with_overloads("__lshift__ __rshift__"))
def _shift(node: Node) -> Tensor:
    is_left = node.name in ("bitwise_left_shift", "__lshift__")
    return node.make(node[0]).op("shift_left" if is_left else "shift_right", node.make(node[1]))


@imports("maximum minimum max.other min.other")
def _take_extreme(node: Node) -> Tensor:
    return node.make(node[0]).op(EXTREMES[node.name], node.make(node[1]))


@imports("fmax fmin")
def _take_extreme_number(node: Node) -> Tensor:
    a, b = node.make(node[0]), node.make(node[1])
    return a.is_nan().select(b, b.is_nan().select(a, a.op(node.name[1:], b)))


@imports("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor hardtanh")
def _clamp(node: Node) -> Tensor:
    limits = [
        ("max", node.get("min", node.get("min_val"))),
        ("min", node.get("max", node.get("max_val"))),
    ]
    given = [(kind, node.make(limit)) for kind, limit in limits if limit is not None]
    return reduce(lambda x, limit: x.op(*limit), given, node.make(node[0]))


@imports("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _select(node: Node) -> Tensor:
    return node[0].to(i1).select(node.make(node[1]), node.make(node[2]))


@imports(_with_overloads("masked_fill"))
def _fill_masked(node: Node) -> Tensor:
    return node["mask"].to(i1).select(node.make(node["value"]), node[0])

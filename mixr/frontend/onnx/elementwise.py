"""These importers handle the elementwise operators and casts."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from mixr.dtypes import DType, f32, f64, i64
from mixr.frontend.builder.formulas import COMPOSED, find_sign, take_remainder
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import IMPORTERS, Node, imports, require_sizes
from mixr.support.errors import Error

SAME_NAMES = "Abs Neg Ceil Floor Exp Log Sqrt Tanh Erf Sigmoid Relu Sin Cos Atan Log1p Expm1"
DIRECT = {name: name.lower() for name in SAME_NAMES.split()}
DIRECT |= {"Reciprocal": "recip", "Round": "nearbyint"}
PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul,
    "Div": operator.truediv, "Max": lambda a, b: a.op("max", b), "Min": lambda a, b: a.op("min", b),
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
    "Equal": Tensor.equals, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
}  # fmt: skip


imports(*DIRECT)(lambda node: node[0].op(DIRECT[node.op_type]))
imports(*PAIRWISE)(lambda node: reduce(PAIRWISE[node.op_type], node.tensors))
imports(*COMPOSED)(lambda node: COMPOSED[node.op_type](node[0].to(f64)).to(node[0].dtype))
IMPORTERS.update(
    Identity=lambda node: node[0],
    Not=lambda node: ~node[0],
    BitwiseNot=lambda node: ~node[0],
    IsNaN=lambda node: node[0].is_nan(),
    Where=lambda node: node[0].select(node[1], node[2]),
    BitCast=lambda node: node[0].op("bit_cast", dtype=dtype_for(node.require("to"))),
    Cast=lambda node: cast(node, node[0], dtype_for(node.require("to"))),
    CastLike=lambda node: cast(node, node[0], node[1].dtype),
)


def cast(node: Node, x: Tensor, to: DType) -> Tensor:
    """Convert `x` by the rules of ONNX's Cast, with the node's `saturate` and `round_mode`."""
    if to.name == "f8E8M0FNU" and x.dtype is not to:
        return _round_to_power_of_two(
            x, node.get("round_mode", "up"), bool(node.get("saturate", 1)), to
        )
    if to.is_float and to.bits == 8 and node.get("saturate", 1) and x.dtype is not to:
        x = x.to(f64 if x.dtype.bits > 32 else f32).op("max", to.limits[0]).op("min", to.limits[1])
    if x.dtype.is_float and not to.is_float and 1 < to.bits < 8:
        # ONNX leaves what is out of range undefined, and its own tests expect 0.
        x = ((x > to.limits[0] - 1) & (x < to.limits[1] + 1)).select(x, 0)
    return x.to(to)


def _round_to_power_of_two(x: Tensor, rounding: str, saturate: bool, to: DType) -> Tensor:
    """Round a magnitude to the E8M0 scale type, by a carry into its exponent bits."""
    magnitude = x.to(f64).op("abs")
    carry = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}[rounding]
    power = ((magnitude.op("bit_cast", dtype=i64) + carry) & -(2**52)).op("bit_cast", dtype=f64)
    power = power.op("max", to.limits[0]).op("min", to.limits[1] if saturate else math.inf)
    return (magnitude < math.inf).select(power, math.nan).to(to)


@imports("Sum", "Mean")
def _sum(node: Node) -> Tensor:
    """Add in f32, since a partial sum of 16-bit floats may overflow where the result does not."""
    if node.op_type == "Sum" and len(node.inputs) <= 2:
        return reduce(operator.add, node.tensors)
    total = reduce(operator.add, map(widen_to_f32, node.tensors))
    return (total / len(node.inputs) if node.op_type == "Mean" else total).to(node[0].dtype)


@imports("BitShift")
def _bit_shift(node: Node) -> Tensor:
    if (direction := node.require("direction")) not in ("LEFT", "RIGHT"):
        raise Error(f"its direction must be LEFT or RIGHT, but is '{direction}'")
    return node[0].op(f"shift_{direction.lower()}", node[1])


imports("Sign")(lambda node: find_sign(node[0]))


@imports("IsInf")
def _is_inf(node: Node) -> Tensor:
    x = node[0].to(f32) if node[0].dtype.bits < 16 else node[0]
    positive = x.equals(math.inf) & node.get("detect_positive", 1)
    return positive | (x.equals(-math.inf) & node.get("detect_negative", 1))


@imports("Pow")
def _pow(node: Node) -> Tensor:
    x, y = node[0], node[1]
    if x.dtype is y.dtype or _converts_exactly(y, x.dtype):
        return x.op("pow", y.to(x.dtype))
    wide = f64 if x.dtype.is_float or y.dtype.is_float else i64
    power = x.to(wide).op("pow", y.to(wide))
    if wide is f64 and not x.dtype.is_float:  # A whole power must not truncate to the one below.
        whole = power.op("nearbyint")
        power = ((power - whole).op("abs") < whole.op("abs") * 1e-13).select(whole, power)
    return power.to(x.dtype)


def _converts_exactly(x: Tensor, dtype: DType) -> bool:
    """Return whether `x` is a constant whose every element `dtype` holds."""
    if x.data is None:
        return False
    survives = x.to(dtype).to(x.dtype).equals(x)
    return bool(survives.data.all())


@imports("Mod")
def _mod(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if a.elements is not None and b.data is not None and not a.dtype.is_float:
        divisor, *others = require_sizes(b)
        if divisor > 0 and not others and not node.get("fmod", 0) and a.dtype.bits >= 32:
            remainders = node.builder.list_sizes([n % divisor for n in require_sizes(a)], a.dtype)
            return remainders.reshape(*[1] * (b.rank - a.rank), *a.shape)
    return a.op("fmod", b) if node.get("fmod", 0) else take_remainder(a, b)


@imports("Clip")
def _clip(node: Node) -> Tensor:
    x = node[0]
    # While the bounds were attributes, they defaulted to the ends of f32 for every type.
    low, high = f32.limits if node.opset < 11 and x.dtype.is_float else (None, None)
    for position, name, kind, default in (1, "min", "max", low), (2, "max", "min", high):
        if (limit := node.optional(position) or node.get(name, default)) is not None:
            x = x.op(kind, limit)
    return x

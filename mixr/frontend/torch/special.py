"""These importers handle special functions, and those that work on the bits of a float."""

import math

from mixr.dtypes import f32, f64, i32, integer
from mixr.frontend.builder import special
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.support.errors import Error

MAX_POLYGAMMA_ORDER = 20
"""The asymptotic series has too few terms for a higher one."""
FUNCTIONS = {
    "erfc": special.erfc,
    "erfinv": special.invert_erf,
    "lgamma": special.log_gamma,
    "digamma": lambda x: special.polygamma(0, x),
    "i0": special.bessel_i0,
}

imports(" ".join(FUNCTIONS))(lambda node: FUNCTIONS[node.name](node[0].to(f64)))


@imports("polygamma")
def _polygamma(node: Node) -> Tensor:
    if node["n"] > MAX_POLYGAMMA_ORDER:
        raise Error(f"its order is over {MAX_POLYGAMMA_ORDER}")
    return special.polygamma(node["n"], node["self"].to(f64))


@imports("hypot")
def _find_hypotenuse(node: Node) -> Tensor:
    a, b = (widen_to_f32(node.make(node[i])).op("abs") for i in range(2))
    long, short = a.op("max", b), a.op("min", b)
    ratio = long.equals(0).select(0, short / long)
    is_infinite = a.equals(math.inf) | b.equals(math.inf)
    return is_infinite.select(math.inf, long * (ratio * ratio + 1).op("sqrt"))


@imports("angle")
def _find_phase(node: Node) -> Tensor:
    x = node.make(node[0])
    return (x < 0).select(math.pi, x.is_nan().select(x, 0))


@imports("nextafter")
def _step_toward(node: Node) -> Tensor:
    x, goal = node.make(node[0]), node.make(node[1])
    whole = integer(x.dtype.bits)
    bits, goal_bits = (each.op("bit_cast", dtype=whole) for each in (x, goal))
    stepped = ((goal > x) ^ (bits < 0)).select(bits + 1, bits - 1)
    stepped = x.equals(0).select((goal_bits & whole.limits[0]) | 1, stepped)
    moved = x.equals(goal).select(goal, stepped.op("bit_cast", dtype=x.dtype))
    return (x.is_nan() | goal.is_nan()).select(math.nan, moved)


@imports("frexp.Tensor")
def _split_float(node: Node) -> list[Tensor]:
    x = widen_to_f32(node[0])
    fraction_bits, bias = (23, 126) if x.dtype is f32 else (52, 1022)
    is_subnormal = x.op("abs") < 2.0**-bias
    normal = is_subnormal.select(x * 2.0**fraction_bits, x)
    bits = normal.op("bit_cast", dtype=integer(x.dtype.bits))
    exponent = (bits.op("shift_right", fraction_bits) & 2 * bias + 3) - bias
    mantissa = (bits - exponent.op("shift_left", fraction_bits)).op("bit_cast", dtype=x.dtype)
    exponent = is_subnormal.select(exponent - fraction_bits, exponent).to(i32)
    is_ordinary = (x.op("abs") < math.inf) & ~x.equals(0)
    return [is_ordinary.select(mantissa, x), is_ordinary.select(exponent, 0)]

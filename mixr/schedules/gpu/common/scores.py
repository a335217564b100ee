"""These rewrites make an attention's score cheaper, where its weights are rounded to 16 bits."""

import math
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.algebra.index import Expr
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import APPROXIMATE, Apply, Constant, Index, Scalar, apply, constant, walk
from mixr.dtypes import bf16, f16, f32
from mixr.schedules.gpu.common.lengths import find_longest

MAX_SOFT_CAP = 128
"""A quick tanh is off by up to 2.5e-7. Times this cap, that is a tenth of the rounding of an f16 weight."""


class Scale(NamedTuple):
    """A score lacks this positive factor, which the softmax applies along with log2(e)."""

    factor: float
    is_bounded: bool
    """If this holds, the scores stay far below 2^24, as products of f16 do."""


def simplify_score(spec: Attention) -> tuple[Scalar, Scale | None]:
    """Write the score as scale * rest, and return (rest, scale), or else (score, None).

    One multiply-add can then both scale and shift it. That rounds the shift, and so multiplies a
    row's weights by a factor that grows with its scores. Weights in bf16 have room for that. In f16,
    the rest must be bounded: a product of f16 or a soft cap, apart from masks of -inf.
    """
    if not spec.softmax or spec.value.type.bits != 16 or spec.accumulator is not f32:
        return spec.score, None
    score, capped = spec.score, set[Scalar]()
    if not shows_statistics(spec):
        score = _quicken_soft_caps(score, capped)
    found = _factor_out_scale(score, {spec.qk, *capped})
    if found and not 2**-20 < found[1] <= (2 * MAX_SOFT_CAP if capped else 16):
        found = None
    if found and (capped or (spec.query.type is f16 and spec.value.type is f16)):
        return found[0], Scale(found[1], is_bounded=True)
    if spec.value.type is not bf16 or shows_statistics(spec):
        return score, None
    rest, factor = found if found and found[1] <= 1 else (score, 1.0)
    return rest, Scale(factor, is_bounded=False)


def shows_statistics(spec: Attention) -> bool:
    """Tell whether a store shows a row's maximum, or the sum that goes with it.

    A test of the maximum for -inf does not count, since only a wholly masked row has that.
    """

    def tests_masked_row(node: Scalar) -> bool:
        is_comparison = isinstance(node, Apply) and node.op == "arith.cmpf"
        return is_comparison and node.args[0] is spec.row_max and _is_minus_infinity(node.args[1])

    for store in spec.stores:
        used = walk([store.value], stop=tests_masked_row)
        if spec.row_max in used or (spec.row_sum in used and spec.acc not in used):
            return True
    return False


def _quicken_soft_caps(node: Scalar, capped: set[Scalar], depth: int = 4) -> Scalar:
    """Rewrite cap * tanh(x) as 2 cap * (1/2 - 1 / (exp(2x) + 1)), and add that bracket to `capped`.

    This cancels near 0. But where only masks and biases follow, it is the absolute error that counts.
    """
    if not isinstance(node, Apply) or depth == 0:
        return node
    if node.op in ("arith.select", "arith.addf"):
        kept = node.args[: len(node.args) - 2]
        sides = (_quicken_soft_caps(x, capped, depth - 1) for x in node.args[-2:])
        return node.rebuild((*kept, *sides), {})
    inner, cap = _strip_factors(node)
    if not isinstance(inner, Apply) or inner.op != "math.tanh" or not 0 < cap <= MAX_SOFT_CAP:
        return node
    x, factor = _strip_factors(inner.args[0])
    if node.type is not f32 or not 2**-60 < abs(factor) < 2**60:
        return node
    exponent = apply("arith.mulf", x, constant(f32, 2 * factor * math.log2(math.e)))
    power = apply("math.exp2", exponent, flag=APPROXIMATE)
    one = constant(f32, 1)
    inverse = apply("arith.divf", one, apply("arith.addf", power, one), flag=APPROXIMATE)
    capped.add(half_tanh := apply("arith.subf", constant(f32, 0.5), inverse))
    return apply("arith.mulf", half_tanh, constant(f32, 2 * cap))


def find_float_positions(score: Scalar) -> dict[Scalar, Expr]:
    """Return the conversions to f32 of sums of positions, such as ALiBi's distance, with those sums."""
    sums: dict[Scalar, Expr] = {}
    found: dict[Scalar, Expr] = {}
    for node in walk([score]):
        if isinstance(node, Index) and node.type.bits >= 32:
            sums[node] = node.index
        if not isinstance(node, Apply) or not all(arg in sums for arg in node.args):
            continue
        x, y = sums[node.args[0]], sums[node.args[-1]]
        if node.op == "arith.sitofp" and node.type is f32:
            found[node] = x
        elif node.op in ("arith.addi", "arith.subi"):
            sums[node] = x + y if node.op == "arith.addi" else x - y
        elif (
            node.op in ("arith.trunci", "arith.extsi")
            and node.type.bits >= 32
            and _is_exact_in_f32(x)
        ):
            sums[node] = x
    return {node: index for node, index in found.items() if _is_exact_in_f32(index)}


def _is_exact_in_f32(index: Expr) -> bool:
    """Tell whether f32 holds each value of an index, also where a tile overhangs, at any launch."""
    ends = (find_longest(sizes.bound_magnitude(end)) for end in index.bounds)
    return all(end is not None and end < 2**22 for end in ends)


def _strip_factors(node: Scalar) -> tuple[Scalar, float]:
    """Return x and c, where a node is x times constants whose product is c."""
    match node:
        case Apply(op="arith.mulf", operands=(Constant(value=c), x) | (x, Constant(value=c))):
            inner, factor = _strip_factors(x)
            return inner, factor * c
        case Apply(op="arith.divf", operands=(x, Constant(value=c))) if c:
            inner, factor = _strip_factors(x)
            return inner, factor / c
        case _:
            return node, 1.0


def _factor_out_scale(node: Scalar, leaves: set[Scalar]) -> tuple[Scalar, float] | None:
    node, factor = _strip_factors(node)
    if node in leaves:
        return node, factor
    if not isinstance(node, Apply) or node.op != "arith.select":
        return None
    condition, *sides = node.args
    visible = [x for x in sides if not _is_minus_infinity(x)]
    inner = _factor_out_scale(visible[0], leaves) if len(visible) == 1 else None
    if inner is None or not inner[1] > 0:  # A positive scale leaves -inf as it is.
        return None
    sides = [x if _is_minus_infinity(x) else inner[0] for x in sides]
    return node.rebuild((condition, *sides), {}), inner[1] * factor


def _is_minus_infinity(node: Scalar) -> bool:
    return isinstance(node, Constant) and node.value == -math.inf

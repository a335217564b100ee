"""Recognize a product of operands with block scales (MXFP4), which a scaled instruction can take."""

from typing import NamedTuple

from mixr.algebra import scalar
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes, Contract
from mixr.algebra.scalar import Apply, Scalar
from mixr.dtypes import bf16, f32
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.multistage.warp_mma import WarpMma
from mixr.targets import Gpu
from mixr.targets.instructions import BLOCK_SCALE, MmaInstruction


class ScaledProduct(NamedTuple):
    mma: WarpMma
    values: tuple[Scalar, Scalar]
    scales: tuple[Scalar, Scalar]


def match_scaled_product(spec: Contract, gpu: Gpu) -> ScaledProduct | None:
    """Return the parts of a product whose scales are powers of two, each for a lane's share of k."""
    for instruction in gpu.instructions:
        if instruction.is_scaled and instruction.accumulator is spec.accumulator:
            lhs, rhs = (_split_factor(x, spec.k, instruction) for x in (spec.lhs, spec.rhs))
            if lhs and rhs:
                return ScaledProduct(WarpMma(gpu, instruction), (lhs[0], rhs[0]), (lhs[1], rhs[1]))
    return None


def _split_factor(
    factor: Scalar, k: Axes, instruction: MmaInstruction
) -> tuple[Scalar, Scalar] | None:
    """Return the value and the scale whose product is an operand. That is exact in bf16."""
    if factor.type is bf16 and isinstance(factor, Apply) and factor.op == "arith.truncf":
        (factor,) = factor.args
    if not isinstance(factor, Apply) or factor.op != "arith.mulf" or factor.type is not f32:
        return None
    widened = (x.args[0] for x in factor.args if isinstance(x, Apply) and x.op == "arith.extf")
    by_type = {x.type: x for x in widened}
    if by_type.keys() != {instruction.inputs, BLOCK_SCALE}:
        return None
    size, scale = instruction.a.elements, by_type[BLOCK_SCALE]
    block, within = Var("block", ceil_div(num_points(k), size)), Var("within", size)
    in_block = scalar.substitute(scale, delinearize_onto(block.expr * size + within.expr, k))
    return None if within in in_block.vars else (by_type[instruction.inputs], scale)

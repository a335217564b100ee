"""Estimate what a sum of f8 products loses on a chip that cuts it, as Hopper's wgmma does.

An instruction cuts each of its terms towards zero, at the 14th bit of the largest term or of the sum
so far. After each stretch of 128 terms, a kernel adds that sum to the total in f32 and starts again.
"""

import math

import numpy as np

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.error_bounds import combine
from mixr.dialects.migraphx.narrow_products import match_narrow_product
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import f8e4m3, f8e5m2

LAST_BIT, INSTRUCTION_TERMS, STRETCH_TERMS = 2.0**-13, 32, 128
NOISE, BIAS = 0.2, 0.4
"""A term loses these shares of the last bit: at random, and towards zero."""
MAX_FOLLOWED, MAX_PARTS = 1 << 24, 8
"""A dot's sums are followed through each instruction if that makes so few, and else in so many parts."""


def multiplies_f8(op: mx.ContractionOp) -> bool:
    """Tell whether both operands, or the levels that they are dequantized from, have one f8 type of OCP's."""
    return {x.dtype for x in match_narrow_product(op) or op.inputs} in ({f8e4m3}, {f8e5m2})


def find_cutting_error(op: mx.ContractionOp, a: Array, b: Array) -> Array:
    """Return each element's error. Terms of one sign lose in step, so their losses add up."""
    length = _choose_part_length(op)
    noise = bias = so_far = spread = np.zeros(())
    for start in range(0, op.num_terms, length):
        part = slice(start, start + length)
        x, y = (a[..., part], b[..., part, :]) if length < op.num_terms else (a, b)
        if start % STRETCH_TERMS == 0:
            so_far = spread = np.zeros(())
        stretches = math.ceil(min(length, op.num_terms - start) / STRETCH_TERMS)
        total = op.evaluate(x, y) / stretches
        spread = combine(spread, op.sum_in_quadrature(x, y) / math.sqrt(stretches))
        last_bit = LAST_BIT * combine(so_far if length == INSTRUCTION_TERMS else total, spread)
        x, y, so_far = np.sign(x), np.sign(y), so_far + total
        noise = combine(noise, last_bit * op.sum_in_quadrature(x, y))
        bias = bias + last_bit * op.evaluate(x, y)
    return combine(NOISE * noise, BIAS * bias)


def _choose_part_length(op: mx.ContractionOp) -> int:
    """A convolution is one part, since its schedule chooses the order of its terms."""
    if not isinstance(op, mx.AnyDotOp):
        return op.num_terms
    instructions = math.ceil(op.num_terms / INSTRUCTION_TERMS)
    if instructions <= MAX_PARTS or op.type.count * instructions <= MAX_FOLLOWED:
        return INSTRUCTION_TERMS
    return STRETCH_TERMS * math.ceil(op.num_terms / STRETCH_TERMS / MAX_PARTS)

"""This module has the three transforms of Winograd's F(m x m, 3 x 3).

In the usual notation, a tile of the result is A^T [(G g G^T) * (B^T d B)] A, for a filter g and a tile
d of the image. Each function here applies one of those matrices along one axis. The interpolation
points are 0, then each of `points` and its negative, then infinity. A point and its negative share
their even and odd terms, which halves the work.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mixr.algebra.index import ZERO, Expr
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.cpu.access import CpuEvaluator


def _expand_even_polynomial(points: Sequence[float]) -> list[float]:
    """Return the coefficients of the product of (x^2 - p^2), in powers of x^2, the lowest first."""
    return np.polynomial.polynomial.polyfromroots([p * p for p in points]).tolist()


def _sum_weighted(weights: Sequence[float], values: Sequence[Value]) -> Value:
    acc = values[-1] if weights[-1] == 1 else values[-1] * weights[-1]
    for weight, value in zip(weights[:-1], values):
        acc = acc + value if weight == 1 else value.fma(weight, acc)
    return acc


def transform_input(points: Sequence[float], d: Sequence[Value]) -> list[Value]:
    """Apply B^T to m + 2 pixels."""
    all_roots = _expand_even_polynomial(points)
    results = [_sum_weighted(all_roots, d[0::2])]
    for p in points:
        other_roots = _expand_even_polynomial([q for q in points if q != p])
        even = _sum_weighted(other_roots, d[2::2])
        odd = _sum_weighted(other_roots, d[1:-1:2])
        results += [odd.fma(p, even), odd.fma(-p, even)]
    return [*results, _sum_weighted(all_roots, d[1::2])]


def transform_filter(points: Sequence[float], g: Sequence[Value]) -> list[Value]:
    """Apply G to 3 taps, which gives m + 2 values."""
    results = [g[0] * (1 / math.prod(-p * p for p in points))]
    for p in points:
        scale = 1 / (2 * p * p * math.prod(p * p - q * q for q in points if q != p))
        results += [_sum_weighted([scale, scale * x, scale * x * x], g) for x in (p, -p)]
    return [*results, g[2]]


def transform_output(points: Sequence[float], products: Sequence[Value]) -> list[Value]:
    """Apply A^T to m + 2 products, which gives m results."""
    at_zero, *at_points, at_infinity = products
    pairs = list(zip(at_points[0::2], at_points[1::2]))
    sums = [plus + minus for plus, minus in pairs]
    differences = [plus - minus for plus, minus in pairs]
    results = [
        _sum_weighted([p**i for p in points], differences if i % 2 else sums)
        for i in range(len(at_points))
    ]
    return [results[0] + at_zero, *results[1:-1], results[-1] + at_infinity]


def transform_tile(
    evaluator: CpuEvaluator,
    transform: Callable[[Sequence[Value]], list[Value]],
    input_side: int,
    output_side: int,
    read: Callable[[Expr, Expr], Value],
    write: Callable[[Expr, Expr, Value], None],
) -> Value:
    """Transform a square of vectors down its columns, and then along its rows.

    `read` and `write` take a row and a column. The result is zero, or NaN in each lane in which some
    output is not finite.
    """
    b, memory = evaluator.b, evaluator.memory
    with b.loop(input_side) as x:
        column = transform([read(ZERO + y, x) for y in range(input_side)])
        (lane,), dtype = column[0].axes, column[0].dtype
        scratch = b.allocate_scratch(dtype, input_side * output_side * lane.extent)
        for y, value in enumerate(column):
            memory.store(value, scratch, (x + y * input_side) * lane.extent + lane.expr)
    nan_check = IterArg(b.constant(dtype, 0, [lane]))
    with b.loop(output_side, [nan_check]) as y:
        offsets = [(y * input_side + x) * lane.extent + lane.expr for x in range(input_side)]
        row = transform([memory.load(scratch, offset) for offset in offsets])
        for x, value in enumerate(row):
            write(y, ZERO + x, value)
        # Zero times anything that is not finite is NaN.
        nan_check.value = sum(row[1:], row[0]).fma(0, nan_check.value)
    return nan_check.value

"""Winograd's three transforms, for the points 0, infinity, and each of some others with its negative."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.cpu.access import Core


def _even(squares: Sequence[float]) -> list[float]:
    """The polynomial in x^2 with these roots, lowest power first."""
    return np.polynomial.polynomial.polyfromroots(squares).tolist()


def _mix(weights: Sequence[float], values: Sequence[Value]) -> Value:
    total = values[-1] if weights[-1] == 1 else values[-1] * weights[-1]
    for weight, value in zip(weights[:-1], values):
        total = total + value if weight == 1 else value.fma(weight, total)
    return total


def from_pixels(points: Sequence[float], d: Sequence[Value]) -> list[Value]:
    whole = _even([p * p for p in points])
    made = [_mix(whole, d[0::2])]
    for p in points:
        others = _even([q * q for q in points if q != p])
        even, odd = _mix(others, d[2::2]), _mix(others, d[1:-1:2])
        made += [odd.fma(p, even), odd.fma(-p, even)]
    return [*made, _mix(whole, d[1::2])]


def from_taps(points: Sequence[float], g: Sequence[Value]) -> list[Value]:
    made = [g[0] * (1 / math.prod(-p * p for p in points))]
    for p in points:
        scale = 1 / (2 * p * p * math.prod(p * p - q * q for q in points if q != p))
        made += [_mix([scale, scale * x, scale * x * x], g) for x in (p, -p)]
    return [*made, g[2]]


def to_results(points: Sequence[float], m: Sequence[Value]) -> list[Value]:
    pairs = list(zip(m[1:-1:2], m[2::2]))
    sides = [a + b for a, b in pairs], [a - b for a, b in pairs]
    made = [_mix([p**i for p in points], sides[i % 2]) for i in range(len(m) - 2)]
    return [made[0] + m[0], *made[1:-1], made[-1] + m[-1]]


def transform(
    core: Core,
    along_one_axis: Callable[[Sequence[Value]], list[Value]],
    before: int,
    after: int,
    read: Callable[[Expr, Expr], Value],
    write: Callable[[Expr, Expr, Value], None],
) -> Value:
    """A square of vectors, down its columns and then along its rows.

    Returns zeros, or NaN where a result is not finite.
    """
    b = core.b
    with b.loop(before) as x:
        made = along_one_axis([read(ZERO + y, x) for y in range(before)])
        (lane,), dtype = made[0].axes, made[0].dtype
        between: SSAValue = b.allocate_scratch(dtype, before * after * lane.extent)
        for y, value in enumerate(made):
            core.memory.store(value, between, (x + y * before) * lane.extent + lane.expr)
    probe = IterArg(b.constant(dtype, 0, [lane]))
    with b.loop(after, [probe]) as y:
        offsets = ((y * before + x) * lane.extent + lane.expr for x in range(before))
        made = along_one_axis([core.memory.load(between, offset) for offset in offsets])
        for x, value in enumerate(made):
            write(y, ZERO + x, value)
        probe.value = sum(made[1:], made[0]).fma(0, probe.value)
    return probe.value

"""Repair the sums that a convolution's absent terms have made NaN.

A main loop multiplies padding, and the holes of a transposed convolution, as zeros. That is right
unless a weight is infinite or NaN. Such a weight leaves no finite sum at any pixel, so it is enough
to test the sums of one pixel. Only if that fails is each NaN summed again, over the terms that exist.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mixr.algebra.index import (
    ZERO,
    Var,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import find_weights
from mixr.algebra.scalar import Contraction, cast
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Evaluator, Point

Vote = Callable[[Value], Value]
"""Tells whether a condition holds in any of the threads that must branch together."""

RUN = 16
"""A sum that has become NaN is given up after at most so many further terms."""


def vote_in_warp(condition: Value) -> Value:
    """A divergent branch would cost the loop around it its uniform registers, so a warp votes."""
    return condition.b.vote_any(condition)


def is_nan(value: Value) -> Value:
    return value.equals(value) ^ 1


def is_any_not_finite(values: Value) -> Value:
    """It may also say so of finite values whose sum overflows."""
    return is_nan(values.reduce("arith.addf", values.axes) * 0)


def weights_vary(product: Contraction, axes: Iterable[Var]) -> bool:
    """Tell whether the factor that is not zeroed may depend on some of these axes."""
    return not {axis for factor in find_weights(product) for axis in factor.vars}.isdisjoint(axes)


def repair_sum(
    evaluator: Evaluator, product: Contraction, total: Value, point: Point, vote: Vote = lambda x: x
) -> Value:
    """Return one sum as it is, or if it is NaN, the sum of the terms that exist."""
    b, zero = evaluator.b, evaluator.b.constant(product.type, 0)
    guarded = {axis for guard in product.predicate for axis in guard.index.vars}
    taps = [axis for axis in product.axes if axis in guarded]
    channels = [axis for axis in product.axes if axis not in guarded]
    run = max(n for n in range(1, RUN + 1) if num_points(channels) % n == 0)
    spoiled = is_nan(total) & b.test_predicate(point.inside)
    result = IterArg(total)

    @contextmanager
    def until_nan(wanted: Value) -> Iterator[None]:
        with b.if_then(vote(wanted & result.value.equals(result.value)), [result]):
            yield

    with b.if_then(vote(spoiled), [result]):
        result.value = spoiled.select(zero, total)
        with b.loop(num_points(taps), [result]) as tap:
            point = point.along(taps, tap)
            exists = spoiled & b.test_predicate(simplify_predicate(product.predicate, point.at))
            with (
                until_nan(exists),
                b.loop(num_points(channels) // run, [result]) as part,
                until_nan(exists),
            ):
                added = IterArg(zero)
                with b.loop(run, [added]) as channel:
                    here = point.along(channels, part * run + channel)
                    lhs, rhs = (evaluator.value(cast(x, product.type), here) for x in product.args)
                    added.value = lhs.fma(rhs, added.value)
                result.value = exists.select(result.value + added.value, result.value)
    return result.value


def repair_registers(
    evaluator: Evaluator, product: Contraction, totals: Value, point: Point
) -> Value:
    """Return a GPU thread's sums, which `point` places, repaired. The whole warp must come here."""
    if not product.predicate:
        return totals
    b, axes, count = evaluator.b, totals.axes, num_points(totals.axes)
    weighted = [at for axis, at in point.at.items() if weights_vary(product, [axis])]
    one_pixel = {axis: ZERO for axis in axes if all(axis not in at.vars for at in weighted)}
    held = IterArg(totals)
    with (
        b.if_then(vote_in_warp(is_any_not_finite(totals.take(one_pixel))), [held]),
        b.loop(count, [held]) as element,
    ):
        # Registers cannot be indexed, so comparisons pick one out and put it back.
        numbers, chosen = (
            b.index(
                linearize([axis.expr for axis in axes], packed_strides([a.extent for a in axes]))
            ),
            b.index(element),
        )
        total = numbers.equals(chosen).select(held.value, 0).reduce("arith.addf", axes)
        here = point.substitute(delinearize_onto(element, axes))
        repaired = repair_sum(evaluator, product, total, here, vote_in_warp)
        chosen = is_nan(total).select(chosen, -1)
        held.value = numbers.equals(chosen).select(repaired, held.value)
    return held.value

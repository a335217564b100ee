"""This module repairs the sums that a convolution's zero padding has made NaN.

An implicit GEMM multiplies padding, and the holes of a transposed convolution, as zeros. That is right
unless a weight is infinite or NaN, since 0 * inf is NaN. Such a weight leaves no finite sum at any
pixel, so it is enough to test the sums of one pixel. Only if that test fails is each NaN summed again,
over the terms that exist.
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
"""A vote tells whether a condition holds in any of the threads that must branch together."""

MAX_UNCHECKED_TERMS = 16
"""A sum that has become NaN is given up after at most so many further terms."""


def vote_in_warp(condition: Value) -> Value:
    """Vote across a warp. A divergent branch would cost the loop around it its uniform registers."""
    return condition.b.vote_any(condition)


def is_nan(value: Value) -> Value:
    return value.equals(value) ^ 1


def is_any_not_finite(values: Value) -> Value:
    """Test an array for an infinity or a NaN. Finite values whose sum overflows also count."""
    return is_nan(values.reduce("arith.addf", values.axes) * 0)


def has_varying_weights(product: Contraction, axes: Iterable[Var]) -> bool:
    """Tell whether the factor that is not zeroed may depend on some of these axes."""
    return not {axis for factor in find_weights(product) for axis in factor.vars}.isdisjoint(axes)


def repair_sum(
    evaluator: Evaluator, product: Contraction, acc: Value, point: Point, vote: Vote = lambda x: x
) -> Value:
    """Return one sum as it is, or if it is NaN, the sum of the terms that exist."""
    b = evaluator.b
    zero = b.constant(product.type, 0)
    checked_axes = {axis for check in product.predicate for axis in check.index.vars}
    taps = [axis for axis in product.axes if axis in checked_axes]
    channels = [axis for axis in product.axes if axis not in checked_axes]
    chunk_size = max(n for n in range(1, MAX_UNCHECKED_TERMS + 1) if num_points(channels) % n == 0)
    needs_repair = is_nan(acc) & b.test_predicate(point.in_bounds)
    result = IterArg(acc)

    @contextmanager
    def unless_nan(is_wanted: Value) -> Iterator[None]:
        with b.if_then(vote(is_wanted & result.value.equals(result.value)), [result]):
            yield

    with b.if_then(vote(needs_repair), [result]):
        result.value = needs_repair.select(zero, acc)
        with b.loop(num_points(taps), [result]) as tap:
            point = point.along(taps, tap)
            tap_exists = b.test_predicate(simplify_predicate(product.predicate, point.at))
            adds_tap = needs_repair & tap_exists
            with (
                unless_nan(adds_tap),
                b.loop(num_points(channels) // chunk_size, [result]) as chunk,
                unless_nan(adds_tap),
            ):
                chunk_sum = IterArg(zero)
                with b.loop(chunk_size, [chunk_sum]) as channel:
                    here = point.along(channels, chunk * chunk_size + channel)
                    lhs, rhs = (
                        evaluator.evaluate(cast(factor, product.type), here)
                        for factor in product.args
                    )
                    chunk_sum.value = lhs.fma(rhs, chunk_sum.value)
                result.value = adds_tap.select(result.value + chunk_sum.value, result.value)
    return result.value


def repair_registers(evaluator: Evaluator, product: Contraction, acc: Value, point: Point) -> Value:
    """Repair a GPU thread's accumulators, which `point` places. The whole warp must come here."""
    if not product.predicate:
        return acc
    b, axes = evaluator.b, acc.axes
    weight_positions = [at for axis, at in point.at.items() if has_varying_weights(product, [axis])]
    one_pixel = {axis: ZERO for axis in axes if all(axis not in at.vars for at in weight_positions)}
    strides = packed_strides([axis.extent for axis in axes])
    result = IterArg(acc)
    with (
        b.if_then(vote_in_warp(is_any_not_finite(acc.take(one_pixel))), [result]),
        b.loop(num_points(axes), [result]) as element,
    ):
        # Registers cannot be indexed, so comparisons pick one out and put it back.
        numbers = b.index(linearize([axis.expr for axis in axes], strides))
        current = b.index(element)
        old = numbers.equals(current).select(result.value, 0).reduce("arith.addf", axes)
        here = point.substitute(delinearize_onto(element, axes))
        new = repair_sum(evaluator, product, old, here, vote_in_warp)
        replaced = is_nan(old).select(current, -1)
        result.value = numbers.equals(replaced).select(new, result.value)
    return result.value

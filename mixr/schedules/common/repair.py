"""This module repairs the sums that a convolution's zero padding has made NaN.

An implicit GEMM multiplies padding, and the holes of a transposed convolution, as zeros. That is right
unless a weight is infinite or NaN, since 0 * inf is NaN. Such a weight leaves no finite sum at any
pixel, so it is enough to test the sums of one pixel. Only if that test fails is each NaN summed again,
over the terms that exist.

A rewrite may also put zeros in the weights, as between the packed groups of a convolution. Then any
one pixel can spoil sums that it has no part in, so all sums are tested.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Self

from mixr.algebra.index import (
    ZERO,
    Expr,
    Var,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Contract, find_weights
from mixr.algebra.scalar import Contraction, cast, substitute
from mixr.schedules.builder import IterArg, Value
from mixr.schedules.common.evaluate import Evaluator, Point

Vote = Callable[[Value], Value]
"""A vote tells whether a condition holds in any of the threads that must branch together."""

MAX_UNCHECKED_TERMS = 16
"""A sum that has become NaN is given up after at most so many further terms."""


@dataclass(frozen=True)
class PaddedContract(Contract):
    """This GEMM has weights of zero for terms that do not exist. It stands for the sum `exact`."""

    exact: Contraction = field(kw_only=True)

    @property
    def terms(self) -> Contraction:
        return self.exact

    def substitute(self, values: Mapping[Var, Expr]) -> Self:
        exact = substitute(self.exact, values)
        assert isinstance(exact, Contraction)
        return replace(super().substitute(values), exact=exact)


def pad_with_zero_weights(padded: Contract, exact: Contraction) -> Contract:
    """Mark a GEMM as one that adds products by zero to the terms of `exact`."""
    if not padded.accumulator.is_float:
        return padded  # Zero times any integer is zero.
    given = {each.name: getattr(padded, each.name) for each in fields(Contract)}
    return PaddedContract(**given, exact=exact)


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


def repair_registers(
    evaluator: Evaluator, product: Contraction, acc: Value, point: Point, vote: Vote = vote_in_warp
) -> Value:
    """Repair a GPU thread's accumulators, which `point` places. All who `vote` must come here."""
    if not product.predicate:
        return acc
    return _repair_if_spoiled(
        evaluator, product, acc, point, _take_one_pixel(product, acc, point), vote
    )


def may_need_repair(spec: Contract) -> bool:
    return isinstance(spec, PaddedContract) or bool(spec.terms.predicate)


def repair_accumulators(
    evaluator: Evaluator, spec: Contract, acc: Value, point: Point, vote: Vote = vote_in_warp
) -> Value:
    """Repair the accumulators of a GEMM, whose weights may have been padded with zeros."""
    if isinstance(spec, PaddedContract):
        return _repair_if_spoiled(evaluator, spec.exact, acc, point, acc, vote)
    return repair_registers(evaluator, spec.terms, acc, point, vote)


def _take_one_pixel(product: Contraction, acc: Value, point: Point) -> Value:
    """Return sums among which each of a thread's weights takes part."""
    weight_positions = [at for axis, at in point.at.items() if has_varying_weights(product, [axis])]
    pixel_axes = [x for x in acc.axes if all(x not in at.vars for at in weight_positions)]
    return acc.take(dict.fromkeys(pixel_axes, ZERO))


def _repair_if_spoiled(
    evaluator: Evaluator, product: Contraction, acc: Value, point: Point, tested: Value, vote: Vote
) -> Value:
    """Sum each NaN of `acc` again, if any of the `tested` sums is not finite."""
    b, axes = evaluator.b, acc.axes
    strides = packed_strides([axis.extent for axis in axes])
    result = IterArg(acc)
    with (
        b.if_then(vote(is_any_not_finite(tested)), [result]),
        b.loop(num_points(axes), [result]) as element,
    ):
        # Registers cannot be indexed, so comparisons pick one out and put it back.
        numbers = b.index(linearize([axis.expr for axis in axes], strides))
        current = b.index(element)
        old = numbers.equals(current).select(result.value, 0).reduce("arith.addf", axes)
        here = point.substitute(delinearize_onto(element, axes))
        new = repair_sum(evaluator, product, old, here, vote)
        replaced = is_nan(old).select(current, -1)
        result.value = numbers.equals(replaced).select(new, result.value)
    return result.value

"""A variance and a softmax's sum can be reduced in parts before their mean or maximum is known.

Each part uses its own mean or maximum, and the kernel that joins the parts corrects for the
difference. So the statistics of a norm or a softmax take one pass over memory, and not two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from mixr.algebra.scalar import Apply, Constant, Index, Reduce, Scalar, apply, constant


@dataclass(frozen=True)
class OnlineSum(ABC):
    """This sum depends on `leader`, an earlier reduction over the same axes."""

    leader: Reduce

    @abstractmethod
    def compute_term(self, x: Scalar, part_leader: Scalar, count: int) -> Scalar:
        """Return the sum's term for the leader's term `x`, in a part of `count` terms."""

    @abstractmethod
    def correct(self, part_sum: Scalar, part_leader: Scalar, count: int) -> Scalar:
        """Return what a part adds to the whole sum."""


@dataclass(frozen=True)
class SquaredDeviations(OnlineSum):
    """For n terms whose own mean is m, sum((x - mean)^2) is sum((x - m)^2) + n*(m - mean)^2.

    This is the parallel algorithm of Chan, Golub and LeVeque. No term is negative, so nothing cancels.
    """

    mean: Scalar

    def compute_term(self, x: Scalar, part_leader: Scalar, count: int) -> Scalar:
        return _square_deviation(x, _divide(part_leader, count))

    def correct(self, part_sum: Scalar, part_leader: Scalar, count: int) -> Scalar:
        square = _square_deviation(_divide(part_leader, count), self.mean)
        return apply(
            "arith.addf", part_sum, apply("arith.mulf", square, constant(square.type, count))
        )


@dataclass(frozen=True)
class ShiftedExponentials(OnlineSum):
    """For terms whose own maximum is m, sum(exp(x - max)) is sum(exp(x - m)) * exp(m - max)."""

    flag: str

    def compute_term(self, x: Scalar, part_leader: Scalar, count: int) -> Scalar:
        return apply("math.exp", apply("arith.subf", x, part_leader), flag=self.flag)

    def correct(self, part_sum: Scalar, part_leader: Scalar, count: int) -> Scalar:
        return rescale_part(part_sum, part_leader, self.leader)


def rescale_part(part_sum: Scalar, part_max: Scalar, row_max: Scalar) -> Scalar:
    """Move a sum of softmax weights from its part's maximum to the row's.

    A part that is wholly masked has a sum of NaN, and adds nothing. A row that is stays NaN.
    """
    is_masked = apply("arith.cmpf", part_max, constant(part_max.type, -math.inf), flag="oeq")
    visible = apply("arith.select", is_masked, constant(part_sum.type, 0), part_sum)
    return apply("arith.mulf", visible, apply("math.exp", apply("arith.subf", part_max, row_max)))


def match_online_sum(node: Reduce, leaders: Collection[Reduce]) -> OnlineSum | None:
    """Return the online form of a reduction that depends on one of `leaders`, if it has one."""
    if node.combiner != "arith.addf":
        return None
    match node.body:
        case Apply(op="math.exp", operands=[Apply(op="arith.subf", operands=[x, shift])]):
            leader = Reduce(node.type, "arith.maximumf", node.axes, x)
            if leader in leaders and shift is leader:
                return ShiftedExponentials(leader, node.body.flag)
        case Apply(op="arith.mulf", operands=[Apply(op="arith.subf") as deviation, other]):
            x, mean = deviation.operands
            leader = Reduce(node.type, "arith.addf", node.axes, x)
            if leader in leaders and other is deviation and _strip_scaling(mean) is leader:
                return SquaredDeviations(leader, mean)
        case _:
            pass
    return None


def _strip_scaling(node: Scalar) -> Scalar:
    """Return what a value is made from by constant factors and by rounding."""
    match node:
        case Apply(op="arith.mulf" | "arith.divf", operands=[source, Constant()]):
            return _strip_scaling(source)
        case Apply(op="arith.divf", operands=[source, Apply(operands=[Index()]) as count]) if (
            not count.vars
        ):
            return _strip_scaling(source)
        case Apply(op="arith.mulf", operands=[Constant(), source]):
            return _strip_scaling(source)
        case Apply(op="arith.extf" | "arith.truncf", operands=[source]):
            return _strip_scaling(source)
        case _:
            return node


def _divide(total: Scalar, count: int) -> Scalar:
    return apply("arith.divf", total, constant(total.type, count))


def _square_deviation(x: Scalar, mean: Scalar) -> Scalar:
    deviation = apply("arith.subf", x, mean)
    return apply("arith.mulf", deviation, deviation)

"""Traits: the facts about an op that fusion, `verify` and `lower-precision` depend on.

An op with none of them counts as an approximated function that hides what its operands stand for,
which is always safe for a continuous function.
"""

from dataclasses import dataclass

from xdsl.traits import OpTrait


class FloatsOnly(OpTrait):
    """An elementwise op refuses integers."""


# How an op rounds.


class Exact(OpTrait):
    """The reference finds the result to the last bit, if the operands are exact."""


class Selection(Exact):
    """Each element of the result is an element of an operand, but for the sign."""


@dataclass(frozen=True)
class CorrectlyRounded(OpTrait):
    """IEEE 754 rounds the op correctly."""

    may_use_reciprocal: bool = False
    """Whether a narrow result, or another compiler's, may come by way of a reciprocal."""


class OftenExact(OpTrait):
    """Simple operands give an exact result, as in 1 - 41 / 41, so a shortcut before it can show."""


@dataclass(frozen=True)
class Approximated(OpTrait):
    """The op is a function that kernels approximate."""

    narrow_error: float = 2.0**-19
    """The relative error of the quicker form that serves results of 16 bits or fewer."""
    f64_epsilons: float | None = None
    """Its error in f64, if that is more than other functions have."""
    is_bounded: bool = False
    """Whether other runtimes approximate it to an absolute error, and not a relative one."""
    may_be_spelled_out: bool = False
    """Whether other runtimes may compute it from a sum that holds a 1, and so round as 1 does."""


class Discontinuous(OpTrait):
    """The last bit of a float operand can change the result by a whole step."""


@dataclass(frozen=True)
class DomainEdge(OpTrait):
    """The result is NaN or infinite when this operand is 0 or negative, or near there."""

    operand: int = 0


# What passes through an op.


class KeepsSign(OpTrait):
    """Positive operands give a positive result, so `verify` draws them so before a `DomainEdge`."""


class CarriesRole(OpTrait):
    """An input is still an index, a length or a mask after this op, for the draws of `verify`."""


class KeepsIntegers(OpTrait):
    """Positions and indices are still that after this op, so `lower-precision` leaves them alone."""


class Linear(KeepsIntegers):
    """The op may also be a step in making the angle of a sine or a cosine."""

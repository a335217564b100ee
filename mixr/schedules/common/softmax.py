"""Softmax over blocks of keys, in one pass."""

import math
from collections.abc import Callable

from mixr.algebra.scalar import APPROXIMATE
from mixr.schedules.builder import Value


def shift_for(maximum: Value) -> Value:
    # A row that is fully masked so far has max -inf, and -inf - (-inf) is NaN.
    # Shifting by 0 instead keeps its weights at 0.
    return maximum.equals(-math.inf).select(0, maximum)


def final_sum(total: Value, maximum: Value) -> Value:
    """A row that stayed fully masked is NaN, as it is in a plain softmax."""
    return maximum.equals(-math.inf).select(math.nan, total)


def exponential(narrow: bool) -> Callable[[Value], Value]:
    """exp, as accurate as weights that are `narrow` (rounded to 16 bits), or not, can show."""
    return lambda x: x.b.apply("math.exp", x, flag=APPROXIMATE if narrow else "")

"""This module holds the steps of online softmax that the CPU and the GPUs share.

Online softmax visits a row's keys one block at a time. It keeps the row's maximum so far, and the sum
of exp(score - maximum). When a block raises the maximum from m to m', what was summed before is
rescaled by exp(m - m').
"""

import math
from collections.abc import Callable

from mixr.algebra.scalar import APPROXIMATE
from mixr.schedules.builder import Value


def choose_shift(row_max: Value) -> Value:
    """Return what to subtract from a row's scores before taking exp."""
    # A row that is fully masked so far has max -inf, and -inf - (-inf) is NaN.
    # Shifting by 0 instead keeps its weights at 0.
    return row_max.equals(-math.inf).select(0, row_max)


def finish_sum(row_sum: Value, row_max: Value) -> Value:
    """Return a row's divisor. It is NaN if the row stayed fully masked, as in a plain softmax."""
    return row_max.equals(-math.inf).select(math.nan, row_sum)


def choose_exp(narrow: bool) -> Callable[[Value], Value]:
    """Return an exp function. It is approximate for `narrow` weights, which are rounded to 16 bits."""
    flag = APPROXIMATE if narrow else ""
    return lambda x: x.b.apply("math.exp", x, flag=flag)

"""A few schedules share out a range of sizes, by their estimates all along it.

A GEMM's best tiling at one size often fills the chip exactly once. At a size a little larger it takes
two waves, and nearly twice as long. So variants are not the best at their rungs: each is the one that
loses least over a whole stretch of sizes, and the stretches end where another does better.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LAUNCH_CYCLES = 2500
"""Every launch takes about this long, so a kernel far shorter gains little by a variant."""
SHARPNESS = 4
"""A size counts by this power of its slowdown, which weighs the worst sizes most."""
VARIANT_PRICE = 0.08
"""A further variant must lower the mean of those powers by this much, for the time to compile it."""


class Stretch(NamedTuple):
    """The schedule of this number serves the sizes after those of the stretch before, up to `last`."""

    schedule: int
    last: int


def choose_stretches(cycles: Sequence[Sequence[float]], most: int) -> list[Stretch]:
    """Cut a range of sizes into at most so many stretches, from the least sizes to the largest.

    `cycles` has a row for each size in order, with the estimate of each schedule. That is infinite
    where a schedule does not compete. The result is empty if no such stretches cover the range.
    """
    times = np.array(cycles) + LAUNCH_CYCLES
    with np.errstate(invalid="ignore"):
        losses = (times / times.min(axis=1, keepdims=True)) ** SHARPNESS / len(times)
    best: dict[int, tuple[float, list[Stretch]]] = {0: (0.0, [])}
    """For each count of sizes, this has the least loss that covers those, and how."""
    for _ in range(most):
        for start, (loss, stretches) in [*best.items()]:
            for last, sums in enumerate(losses[start:].cumsum(axis=0), start):
                total = loss + float(sums.min()) + VARIANT_PRICE
                if total < best.get(last + 1, (np.inf,))[0]:
                    best[last + 1] = total, [*stretches, Stretch(int(sums.argmin()), last)]
    return best[len(times)][1] if len(times) in best else []

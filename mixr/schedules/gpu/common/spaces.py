"""Several schedules may serve one kernel, and their candidates then make one search space."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mixr.schedules.common.space import Candidate
from mixr.targets import Gpu

LAST_TIER = 9


def merge_by_estimate(spaces: Sequence[Iterator[Candidate]]) -> Iterator[Candidate]:
    """Yield the candidates of ranked spaces in the order of their estimates, and then the rest."""

    def rank(candidate: Candidate) -> tuple[float, float]:
        estimate = candidate.estimate
        return (estimate.tier, estimate.cycles) if estimate else (math.inf, math.inf)

    return spaces[0] if len(spaces) == 1 else heapq.merge(*spaces, key=rank)


def join_families(
    hopper: Iterator[Candidate], multistage: Iterator[Candidate], gpu: Gpu, may_compete: bool
) -> Iterator[Candidate]:
    """Yield a product's candidates in the main loops that its chip has.

    On Hopper, unless the two `may_compete`, the multistage ones are only for a tuner or a pin.
    """
    if not gpu.wgmma_inputs:
        yield from multistage
    elif may_compete:
        yield from merge_by_estimate([hopper, multistage])
    else:
        yield from hopper
        for each in multistage:
            yield replace(each, estimate=each.estimate and replace(each.estimate, tier=LAST_TIER))

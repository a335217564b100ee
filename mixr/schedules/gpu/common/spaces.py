"""Several schedules may serve one kernel, and their candidates then make one search space."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mixr.schedules.common.space import Candidate


def join_spaces(spaces: Sequence[Iterator[Candidate]]) -> Iterator[Candidate]:
    """Yield the candidates of each schedule in turn. A knob of another schedule has the value 0."""
    firsts = [next(space) for space in spaces]
    unused = {name: 0 for first in firsts for name in first.knobs}
    for first, rest in zip(firsts, spaces):
        for each in itertools.chain([first], rest):
            yield replace(each, knobs={**unused, **each.knobs})

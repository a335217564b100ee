"""Find whether a user's results are right for the same arguments in another order."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mixr.reference.compare import Difference, Verdict
from mixr.reference.structure import estimate_work, list_ops
from mixr.runtime.arrays import Array
from mixr.verification.reference_run import ReferenceRun

MOST_WORK, FEWEST_TRIES, MOST_TRIES = 10**11, 8, 1000
NEAR = 0.05
"""An order whose RMS error is above this share of the peak is not judged."""

Order = tuple[int, ...]
"""For each parameter, the argument that it gets."""


def _classes(trial: ReferenceRun, count: int) -> list[list[int]]:
    """Buffers of one type and size can take each other's place, whatever their shapes."""
    kinds = [(x.dtype, x.size) for x in trial.flat_arguments[:count]]
    return [[i for i in range(count) if kinds[i] == kind] for kind in dict.fromkeys(kinds)]


def _placed(classes: Sequence[Sequence[int]], arranged: Sequence[Sequence[int]]) -> Order:
    pairs = zip(itertools.chain(*classes), itertools.chain(*arranged))
    return tuple(argument for _, argument in sorted(pairs))


def alphabetical(trial: ReferenceRun, names: Sequence[str]) -> list[Order]:
    """What comes of it if the caller sorts the names as text, or if the callee does."""
    classes = _classes(trial, len(names))
    order = _placed(classes, [sorted(members, key=names.__getitem__) for members in classes])
    return [order, tuple(map(order.index, range(len(names))))]


def matching_order(
    trial: ReferenceRun,
    names: Sequence[str],
    results: Sequence[Array],
    compared: Sequence[int],
    judge: Callable[[ReferenceRun], list[Verdict]],
) -> Order | None:
    """Of the results, only those that are `compared` count."""
    classes, same = _classes(trial, len(names)), tuple(range(len(names)))
    tries = max(
        FEWEST_TRIES, min(MOST_TRIES, MOST_WORK // max(1, estimate_work(list_ops(trial.function))))
    )
    errors: dict[Order, float] = {}

    placed = partial(_placed, classes)

    def swaps(order: Order) -> Iterator[Order]:
        for i, j in (pair for members in classes for pair in itertools.combinations(members, 2)):
            yield tuple(order[j if n == i else i if n == j else n] for n in same)

    def candidates() -> Iterator[Order]:
        yield from alphabetical(trial, names)
        yield placed([members[::-1] for members in classes])
        yield from swaps(same)
        if math.prod(math.factorial(len(members)) for members in classes) <= tries:
            yield from map(placed, itertools.product(*map(itertools.permutations, classes)))
        visited = {same}
        while errors and (best := min(errors, key=errors.__getitem__)) not in visited:
            visited.add(best)
            yield from swaps(best)

    for order in candidates():
        if order != same and order not in errors and len(errors) < tries:
            flat = [*(trial.flat_arguments[i] for i in order), *trial.flat_arguments[len(names) :]]
            other = ReferenceRun(trial.function, flat, trial.tolerances)
            pairs = list(zip(other.drop_broadcast_axes(results), other.references))
            errors[order] = max(Difference(*pairs[i]).rms for i in compared)
            if errors[order] < NEAR and all(verdict.passed for verdict in judge(other)):
                return order
    return None

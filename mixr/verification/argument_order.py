"""A user's results may be right for the same arguments in another order. This finds that order."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mixr.reference.compare import Difference, Verdict
from mixr.reference.structure import estimate_work, list_ops
from mixr.runtime.arrays import Array
from mixr.verification.reference_run import ReferenceRun

MAX_WORK, MIN_TRIES, MAX_TRIES = 10**11, 8, 1000
NEAR_RMS = 0.05
"""An order whose RMS error is above this share of the peak is not judged."""

Order = tuple[int, ...]
"""An order gives, for each parameter, the index of the argument that it gets."""


def _group_interchangeable(run: ReferenceRun, count: int) -> list[list[int]]:
    """Group the arguments by type and size, since such buffers can be swapped whatever their shapes."""
    kinds = [(x.dtype, x.size) for x in run.flat_arguments[:count]]
    return [[i for i in range(count) if kinds[i] == kind] for kind in dict.fromkeys(kinds)]


def _make_order(classes: Sequence[Sequence[int]], permuted: Sequence[Sequence[int]]) -> Order:
    """Return the order that replaces the members of each class by their permutation."""
    pairs = zip(itertools.chain(*classes), itertools.chain(*permuted))
    return tuple(argument for _, argument in sorted(pairs))


def list_alphabetical_orders(run: ReferenceRun, names: Sequence[str]) -> list[Order]:
    """Return the order that results if the caller sorts the names as text, and if the callee does."""
    classes = _group_interchangeable(run, len(names))
    order = _make_order(classes, [sorted(members, key=names.__getitem__) for members in classes])
    return [order, tuple(map(order.index, range(len(names))))]


def find_matching_order(
    run: ReferenceRun,
    names: Sequence[str],
    results: Sequence[Array],
    compared: Sequence[int],
    judge: Callable[[ReferenceRun], list[Verdict]],
) -> Order | None:
    """Search for an order of the arguments under which the `compared` results pass.

    The likeliest mistakes are tried first, then every order if there are few, and last a hill
    climb by swaps.
    """
    classes, identity = _group_interchangeable(run, len(names)), tuple(range(len(names)))
    work = max(1, estimate_work(list_ops(run.function)))
    tries = max(MIN_TRIES, min(MAX_TRIES, MAX_WORK // work))
    errors: dict[Order, float] = {}

    make_order = partial(_make_order, classes)

    def list_swaps(order: Order) -> Iterator[Order]:
        for members in classes:
            for i, j in itertools.combinations(members, 2):
                swapped = list(order)
                swapped[i], swapped[j] = order[j], order[i]
                yield tuple(swapped)

    def list_candidates() -> Iterator[Order]:
        yield from list_alphabetical_orders(run, names)
        yield make_order([members[::-1] for members in classes])
        yield from list_swaps(identity)
        if math.prod(math.factorial(len(members)) for members in classes) <= tries:
            yield from map(make_order, itertools.product(*map(itertools.permutations, classes)))
        visited = {identity}
        while errors and (best := min(errors, key=errors.__getitem__)) not in visited:
            visited.add(best)
            yield from list_swaps(best)

    for order in list_candidates():
        if order != identity and order not in errors and len(errors) < tries:
            flat = [*(run.flat_arguments[i] for i in order), *run.flat_arguments[len(names) :]]
            other = ReferenceRun(run.function, flat, run.tolerances)
            pairs = list(zip(other.drop_broadcast_axes(results), other.references))
            errors[order] = max(Difference(*pairs[i]).rms for i in compared)
            if errors[order] < NEAR_RMS and all(verdict.passed for verdict in judge(other)):
                return order
    return None

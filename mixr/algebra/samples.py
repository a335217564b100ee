"""Choose a few values of a function's symbols, at which a verifier checks what it cannot prove."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange

MAX_SAMPLES = 5
MAX_DRAWS = 200


def choose_samples(
    ranges: Mapping[str, SizeRange], requirements: Sequence[int]
) -> tuple[sizes.Values, ...]:
    """Return values that are in range and meet the requirements: the least, typical ones and others."""
    return _choose_samples(tuple(ranges.items()), tuple(requirements))


def format_values(values: sizes.Values) -> str:
    return ", ".join(f"{name} = {n}" for name, n in values.items())


@lru_cache(maxsize=64)
def _choose_samples(
    ranges: tuple[tuple[str, SizeRange], ...], requirements: tuple[int, ...]
) -> tuple[sizes.Values, ...]:
    def is_fit(values: sizes.Values) -> bool:
        try:
            return all(sizes.substitute(size, values) >= 0 for size in requirements)
        except sizes.Unfit:
            return False

    draws = dict.fromkeys(islice(_draw_values([each for _, each in ranges]), MAX_DRAWS))
    named = (dict(zip((name for name, _ in ranges), draw)) for draw in draws)
    return tuple(islice(filter(is_fit, named), MAX_SAMPLES))


def _draw_values(ranges: Sequence[SizeRange]) -> Iterator[tuple[int, ...]]:
    def clamp(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(max(min(n, x.high or n), x.low) for n, x in zip(values, ranges))

    yield tuple(each.low for each in ranges)
    yield tuple(each.typical for each in ranges)
    rising = [3 + 4 * i for i in range(len(ranges))]
    yield from (clamp(rising), clamp(rising[::-1]))
    yield tuple(each.high or 40 * each.typical + 1 for each in ranges)
    rng = random.Random(0)
    while True:
        yield clamp([rng.randint(1, 9) * rng.choice([1, 1, 8, 64]) for _ in ranges])

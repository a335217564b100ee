"""A kernel with symbolic sizes gets a few variants, of which the host launches one.

No schedule serves a GEMM of 1 row and of 16,384. So one size of the kernel is its measure, and the
kernel is scheduled for a ladder of that measure's values: a typical one, smaller ones and a larger one.
Each variant then runs up to a limit between its rung and the next. Every variant is right at any size
up to its limit, so the ladder decides only the speed. A GPU's GEMMs have estimates at any size, so
their rungs only propose schedules, and `stretches.py` chooses among those and sets the limits.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice, takewhile, zip_longest
from typing import Generic, TypeVar

from mixr import targets
from mixr.algebra import hints, scalar, sizes
from mixr.algebra.hints import Scenario, SizeRange
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce
from mixr.algebra.sizes import NeedsStatic
from mixr.schedules.common.space import Candidate, PerfConfig
from mixr.support.errors import Error
from mixr.transforms.lower import choices, splitting
from mixr.transforms.lower.choices import Choice
from mixr.transforms.lower.identity import KernelIdentity
from mixr.transforms.lower.stretches import choose_stretches

STEP = 8
"""Each rung's measure is this many times the one below."""
REACH, ROW_REACH = 3, 4
"""A variant runs up to so many times its rung. A row's limit sets its registers, so it is a power of 2."""
MAX_REGRET = 1.05
"""A rung needs no variant of its own if the one above is estimated to take at most this much longer."""
MAX_COMPARED = 64
"""The variant above is looked for among so many of a rung's best schedules."""
MAX_PROPOSED = 28
"""A rung proposes this many schedules of a GEMM, less those that differ only in their raster order."""
MAX_DISTANCE = 16
"""Those compete at sizes up to this many times its own, or down to that fraction of it."""
MAX_STRETCHES = 4
LIMITS_TRIED = 8
"""The end of a stretch is chosen among so many sizes, before the first point of the next."""

Built = TypeVar("Built")


@dataclass(frozen=True)
class Variant(Generic[Built]):
    built: Built
    when: tuple[int, ...] = ()
    """It runs where each of these sizes is at least 0."""


@dataclass(frozen=True)
class _Rung:
    measure: int
    values: sizes.Values
    """These are the typical values of the symbols at which the kernel has that measure."""
    winner: str = ""
    limit: int = 0
    """Its variant runs up to this measure, unless it is the highest."""
    choice: Choice | None = None
    """If this is set, it was made at these values with no limit, and so must be built with none."""


def make_tuning_key(identity: KernelIdentity, values: sizes.Values) -> str:
    """Return the key of a symbolic kernel's winner at some sizes. Those become a rung of its ladder."""
    return f"{identity.key}@{','.join(f'{name}={n}' for name, n in sorted(values.items()))}"


def build_variants(
    spec: KernelSpec,
    target: targets.Target,
    identity: KernelIdentity,
    pin: PerfConfig | None,
    winners: Mapping[str, str],
    build: Callable[[Choice], Built],
    is_sparing: bool = False,
) -> list[Variant[Built]]:
    """Choose and build a kernel's variants, from the largest sizes to the least. A pin serves all.

    If it `is_sparing`, a kernel that is not tuned gets one compact variant, for its first rung.
    """
    measure, scenario = find_measure(spec), hints.get_scenario()
    winner = choices.find_winner(identity, winners)
    if not sizes.is_symbolic(measure):
        return [Variant(build(choices.choose(spec, target, pin, winner)))]
    if pin:
        rungs = _list_rungs(spec, measure, scenario.ranges)
        return [Variant(_build_pinned(spec, target, pin, rungs, build))]

    rungs = [replace(rung, limit=limit) for rung, limit in _build_ladder(spec, identity, winners)]
    if is_sparing and not any(rung.winner for rung in rungs):
        first = _list_rungs(spec, measure, scenario.ranges)[0]
        with (
            suppress(NeedsStatic),
            hints.expecting(replace(_make_scenario(first, {}), is_compact=True)),
        ):
            return [Variant(build(choices.choose(spec, target, None, "")))]
    if isinstance(spec, Contract) and isinstance(target, targets.Gpu):
        rungs = [*_fit_to_estimates(spec, target, measure, rungs)]
    elif isinstance(spec, Contract):
        rungs = _end_at_one_row(measure, rungs)
    variants: list[Variant[Built]] = []
    above: Choice | None = None
    for rung in rungs:
        limit, is_bounded = rung.limit, bool(above) and not rung.choice
        try:
            with hints.expecting(_make_scenario(rung, {measure: limit} if is_bounded else {})):
                choice = rung.choice or choices.choose(spec, target, None, rung.winner)
                if above and is_bounded and _serves(above, choice, target, not rung.winner):
                    continue
                built = build(choice)
        except NeedsStatic:  # Another rung's schedule may take these sizes at run time.
            if not above and rung is rungs[-1]:
                raise
            continue
        if above:
            variants[-1] = replace(variants[-1], when=(*variants[-1].when, measure - limit - 1))
        variants.append(Variant(built, (limit - measure,) if above else ()))
        above = choice
    return variants


def find_tuning_scenario(
    spec: KernelSpec, identity: KernelIdentity, winners: Mapping[str, str], values: sizes.Values
) -> Scenario:
    """Return the scenario in which a kernel's winner at these sizes will be built, beside the others."""
    measure = find_measure(spec)
    own = _Rung(sizes.estimate(measure, values.__getitem__), values)
    if not sizes.is_symbolic(measure):
        return hints.get_scenario()
    ladder = _build_ladder(
        spec, identity, {**winners, make_tuning_key(identity, values): "untried"}
    )
    limit = next(limit for rung, limit in ladder if rung.measure == own.measure)
    return _make_scenario(own, {measure: limit} if limit else {})


def _build_ladder(
    spec: KernelSpec, identity: KernelIdentity, winners: Mapping[str, str]
) -> list[tuple[_Rung, int]]:
    """Return the rungs from the highest down, each with the limit of its variant. The first has 0."""
    measure = find_measure(spec)
    rungs = _list_rungs(spec, measure, hints.get_scenario().ranges)
    for tuned in _read_tuned_rungs(identity, winners, measure):
        others = (x for x in rungs if x.winner or not _is_near(x.measure, tuned.measure))
        rungs = [tuned, *(x for x in others if x.measure != tuned.measure)]
    rungs.sort(key=lambda rung: -rung.measure)
    reach = ROW_REACH if _has_symbolic_rows(spec) else REACH
    return [
        (rung, min(reach * rung.measure, (rung.measure + higher.measure) // 2) if higher else 0)
        for rung, higher in zip(rungs, [None, *rungs])
    ]


def find_measure(spec: KernelSpec) -> int:
    """Return the size that matters most to a kernel's schedule. It is 1 if the kernel has no symbol."""
    if isinstance(spec, Contract):
        groups = [spec.batch + spec.m + spec.n, spec.k]
    elif isinstance(spec, Attention):
        groups = [spec.seq_q, spec.batch + spec.seq_kv, spec.axes]
    elif isinstance(spec, MapReduce):
        groups = [spec.columns, *(x.axes for x in scalar.find_reductions(spec.roots)), spec.rows]
    else:
        groups = [spec.axes]
    counts = (num_points(axes) for axes in groups)
    return next((n // sizes.find_multiple(n) for n in counts if sizes.is_symbolic(n)), 1)


def _has_symbolic_rows(spec: KernelSpec) -> bool:
    reductions = scalar.find_reductions(spec.roots)
    return any(sizes.is_symbolic(num_points(node.axes)) for node in reductions)


def _list_rungs(spec: KernelSpec, measure: int, ranges: Mapping[str, SizeRange]) -> list[_Rung]:
    """Return the rungs that the symbols' ranges can reach, with the typical one first."""
    own = {name: ranges.get(name, SizeRange()) for name in sizes.find_symbols(measure)}
    if isinstance(spec, Contract | Attention):
        powers = [0, 1, -1]
        if len(own) <= 2:  # With three symbols it is a batch of images, and those are never tiny.
            powers.append(-2)
        if hints.find_upper_bound(measure) is not None:
            powers.append(2)
    else:
        powers = [0, 1, -1] if _has_symbolic_rows(spec) else [1, -1]
    rungs: list[_Rung] = []
    for power in powers:
        values = _find_values(measure, own, hints.hint(measure) * STEP**power)
        rung = _Rung(sizes.estimate(measure, values.__getitem__), values)
        is_reached = power < 2 or _is_near(rung.measure, hints.hint(measure) * STEP**power)
        if is_reached and not any(_is_near(rung.measure, other.measure) for other in rungs):
            rungs.append(rung)
    return rungs


def _is_near(a: float, b: float) -> bool:
    return max(a, b) <= 2 * min(a, b)


def _find_values(measure: int, ranges: Mapping[str, SizeRange], wanted: float) -> dict[str, int]:
    """Return values at which a measure is near a number. A batch moves first, and then the others."""
    values = {name: each.typical for name, each in ranges.items()}
    first, *others = sorted(ranges, key=lambda name: (ranges[name].typical, name))
    for moved in [first], others:
        values = _scale_towards(measure, values, {name: ranges[name] for name in moved}, wanted)
    return values


def _scale_towards(
    measure: int, values: dict[str, int], moved: Mapping[str, SizeRange], wanted: float
) -> dict[str, int]:
    """Multiply some symbols by one factor, within their ranges, until a measure reaches a number."""

    def scale(step: int) -> dict[str, int]:
        return values | {name: _clamp(x.typical * 2 ** (step / 16), x) for name, x in moved.items()}

    def measure_at(step: int) -> int:
        return sizes.estimate(measure, scale(step).__getitem__)

    steps = range(-256, 257)
    found = min(bisect_left(steps, wanted, key=measure_at), len(steps) - 1)
    return values if measure_at(0) == wanted else scale(steps[found])


def _clamp(value: float, limits: SizeRange) -> int:
    return round(min(max(value, limits.low, 1), limits.high or math.inf))


def _end_at_one_row(measure: int, rungs: list[_Rung]) -> list[_Rung]:
    """A CPU's GEMM serves any count of rows but one or two, as a decoder's step has. Those get a rung."""
    ranges, (*higher, lowest) = hints.get_scenario().ranges, rungs
    own = {name: ranges.get(name, SizeRange()) for name in sizes.find_symbols(measure)}
    values = _find_values(measure, own, 1)
    if (
        len(own) > 2
        or not higher
        or lowest.winner
        or sizes.estimate(measure, values.__getitem__) > 1
    ):
        return rungs
    return [*higher, _Rung(1, values, limit=min(2, lowest.limit))]


def _fit_to_estimates(
    spec: Contract, gpu: targets.Gpu, measure: int, rungs: list[_Rung]
) -> Iterator[_Rung]:
    """Replace each run of rungs that propose tilings by the variants that serve its sizes best."""
    proposals = [_propose_tilings(spec, gpu, rung) for rung in rungs]
    for can_fit, numbers in groupby(range(len(rungs)), lambda i: bool(proposals[i])):
        run = [*numbers]
        top, bottom, below = rungs[run[0]], rungs[run[-1]], rungs[run[-1] + 1 :]
        low = below[0].limit if below else bottom.measure // REACH
        points = _list_points(measure, low, top.limit or 4 * top.measure) if can_fit else []
        pool = [(rungs[i], candidate) for i in run for candidate in proposals[i]]
        cycles = [_estimate_at(point, pool, (bottom.measure, top.measure)) for point in points]
        stretches = choose_stretches(cycles, MAX_STRETCHES) if points else []
        if not stretches:
            yield from (rungs[i] for i in run)
        for stretch, above in reversed([*zip_longest(stretches, stretches[1:])]):
            (rung, tiling), limit = pool[stretch.schedule], top.limit
            if above:
                gap = points[stretch.last].measure, points[stretch.last + 1].measure
                limit = _find_limit(measure, gap, tiling, pool[above.schedule][1])
            yield replace(rung, limit=limit, choice=Choice(tiling.knobs, [(spec, tiling)]))


def _find_limit(measure: int, gap: tuple[int, int], lower: Candidate, upper: Candidate) -> int:
    """Return the size at which one tiling gives way to the next, which is often where its wave is full."""
    assert lower.estimate and upper.estimate
    (limit, end), ranges = gap, hints.get_scenario().ranges
    own = {name: ranges.get(name, SizeRange()) for name in sizes.find_symbols(measure)}
    for step in range(1, LIMITS_TRIED):
        values = _find_values(measure, own, gap[0] + (end - gap[0]) * step / LIMITS_TRIED)
        point = _Rung(sizes.estimate(measure, values.__getitem__), values)
        with hints.expecting(_make_scenario(point, {})):
            if point.measure >= end or lower.estimate.cycles > upper.estimate.cycles:
                break
        limit = max(limit, point.measure)
    return limit


def _propose_tilings(spec: Contract, gpu: targets.Gpu, rung: _Rung) -> list[Candidate]:
    """Return a rung's best tilings, or none if it is tuned, split, or best computed in another way."""
    if rung.winner:
        return []
    with hints.expecting(_make_scenario(rung, {})), suppress(NeedsStatic):
        ranked = islice(choices.list_candidates(spec, gpu), MAX_PROPOSED)
        tilings = [*takewhile(lambda x: x.estimate and "block_m" in x.knobs, ranked)]
        if tilings and not splitting.choose_way(hints.at_hints(spec), gpu, tilings[0]):
            distinct = {_name_tile(each): each for each in reversed(tilings)}
            return [each for each in tilings if distinct[_name_tile(each)] is each]
    return []


def _name_tile(tiling: Candidate) -> frozenset[tuple[str, int]]:
    return frozenset(knob for knob in tiling.knobs.items() if not knob[0].startswith("raster"))


@hints.cache_in_scenario
def _list_points(measure: int, low: int, high: int) -> list[_Rung]:
    """Return values at which a measure goes from above `low` up to `high`, two for each doubling."""
    ranges, typical = hints.get_scenario().ranges, hints.hint(measure)
    own = {name: ranges.get(name, SizeRange()) for name in sizes.find_symbols(measure)}
    wanted = (typical * step * 2.0**power for power in range(-20, 20) for step in (1, 1.5))
    found = (_find_values(measure, own, x) for x in wanted if low < x <= high)
    points = {sizes.estimate(measure, values.__getitem__): values for values in found}
    return [_Rung(n, points[n]) for n in sorted(points) if low < n <= high]


def _estimate_at(
    point: _Rung, pool: list[tuple[_Rung, Candidate]], ends: tuple[int, int]
) -> list[float]:
    """Return the cycles of each rung's candidate at some values, if those are near enough to it."""
    place = min(max(point.measure, ends[0]), ends[1])
    with hints.expecting(_make_scenario(point, {})):
        return [
            x.estimate.cycles
            if x.estimate and max(place, rung.measure) <= MAX_DISTANCE * min(place, rung.measure)
            else math.inf
            for rung, x in pool
        ]


def _read_tuned_rungs(
    identity: KernelIdentity, winners: Mapping[str, str], measure: int
) -> Iterator[_Rung]:
    for key, winner in winners.items():
        kernel, _, listed = key.partition("@")
        pairs = (entry.partition("=") for entry in listed.split(","))
        if kernel in identity.keys:
            values = {name: int(n) for name, _, n in pairs if n.isdecimal()}
            if values.keys() >= sizes.find_symbols(measure).keys():
                yield _Rung(sizes.estimate(measure, values.__getitem__), values, winner)


def _make_scenario(rung: _Rung, bounds: Mapping[int, int]) -> Scenario:
    return _move_scenario(tuple(rung.values.items()), tuple(bounds.items()))


@hints.cache_in_scenario
def _move_scenario(
    values: tuple[tuple[str, int], ...], bounds: tuple[tuple[int, int], ...]
) -> Scenario:
    """Kernels of one measure get the same scenarios, and so share what those have cached."""
    typical, ranges = dict(values), hints.get_scenario().ranges.items()
    moved = {name: replace(x, typical=typical.get(name, x.typical)) for name, x in ranges}
    return Scenario(moved, dict(bounds))


def _serves(above: Choice, own: Choice, target: targets.Target, by_estimate: bool) -> bool:
    """Tell whether the variant of a higher rung is about as fast as a rung's own choice."""
    if above.knobs == own.knobs:
        return True
    (spec, best), *later = own.launches
    if later or len(above.launches) > 1 or best.estimate is None or not by_estimate:
        return False
    ranked = islice(choices.list_candidates(spec, target), MAX_COMPARED)
    same = next((each.estimate for each in ranked if each.knobs == above.knobs), None)
    return same is not None and same.cycles <= MAX_REGRET * best.estimate.cycles


def _build_pinned(
    spec: KernelSpec,
    target: targets.Target,
    pin: PerfConfig,
    rungs: list[_Rung],
    build: Callable[[Choice], Built],
) -> Built:
    """Build a pinned schedule for typical sizes, or else for the first rung that has such a one."""
    errors: list[Error] = []
    for scenario in hints.get_scenario(), *(_make_scenario(rung, {}) for rung in rungs):
        try:
            with hints.expecting(scenario):
                return build(choices.choose(spec, target, pin, ""))
        except Error as error:
            errors.append(error)
    raise errors[0]

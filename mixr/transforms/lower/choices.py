"""Choose a kernel op's schedule: the pinned one, the tuned one, or the best by estimate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mixr import targets
from mixr.algebra import hints
from mixr.algebra.kernel_spec import Contract, KernelSpec, MapReduce
from mixr.algebra.read_backs import find_read_backs
from mixr.algebra.reductions import split_reduced_axes
from mixr.dialects import host, kernel
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import get_attr, location_of
from mixr.schedules import cpu, gpu
from mixr.schedules.common.space import (
    PARTS,
    UNFUSED,
    Candidate,
    Knobs,
    PerfConfig,
    parse_perf_configs,
)
from mixr.support.errors import Error, note
from mixr.transforms.lower import followers, splitting
from mixr.transforms.lower.identity import KernelIdentity

SCHEDULES_PER_SPLIT = 12
"""The tuner's space has this many schedules for each count of parts but the default and 1."""


@dataclass(frozen=True)
class Choice:
    """A choice is how a kernel op runs: as one launch, or as several if its reduction is split."""

    knobs: Knobs
    """These are the first launch's knobs, after the one that splits the kernel, if it is split."""
    launches: list[tuple[KernelSpec, Candidate]]


def list_candidates(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    """Yield every schedule of one launch that a target has for a kernel, the best by estimate first."""
    if isinstance(spec, Contract) and find_read_backs(spec):
        return followers.list_candidates(spec, target, list_candidates)
    if isinstance(spec, MapReduce):
        spec = split_reduced_axes(spec)
    if isinstance(target, targets.Gpu):
        return gpu.candidates(spec, target)
    assert isinstance(target, targets.Cpu)
    return cpu.candidates(spec, target)


def _list_nameable(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    """Yield the schedules that a pin or a winner may name.

    Some exist only for one count of multiprocessors. Those for the chip's usual count run on any card.
    """
    yield from list_candidates(spec, target)
    first, later = followers.separate(spec)
    if isinstance(target, targets.Gpu):
        unranked = gpu.list_unranked_candidates(first, target)
    else:
        assert isinstance(target, targets.Cpu)
        unranked = cpu.list_unranked_candidates(first, target)
    yield from followers.add_followers(unranked, later, target, list_candidates)
    if (usual := targets.GPUS.get(target.name, target)) != target:
        yield from _list_nameable(spec, usual)


def _read_configs(op: Operation, target: targets.Target) -> list[PerfConfig]:
    """Return those entries of an op's `perf_config` that are for this target."""
    try:
        found = parse_perf_configs(str(get_attr(op, PERF_CONFIG, "")))
        return [each for each in found if targets.get_target(each.target).name == target.name]
    except Error as error:
        raise error.at(location_of(op)) from None


def find_pins(function: FuncOp, target: targets.Target) -> dict[kernel.KernelOp, PerfConfig]:
    """Return the schedule that a `perf_config` pins for each kernel that has one.

    A function's own `perf_config` holds for each kernel of the kind that it names, and wins over
    the kernels'.
    """
    ops = [op for op in function.body.ops if isinstance(op, kernel.KernelOp)]
    found: dict[kernel.KernelOp, PerfConfig] = {}
    if not ops and any(isinstance(op, host.LaunchOp) for op in function.body.ops):
        return found  # It is scheduled already, so its pins have been applied.
    for holder, among in *((op, [op]) for op in ops), (function, ops):
        for config in _read_configs(holder, target):
            if not (matching := [op for op in among if op.kind == config.kind]):
                kinds = " and ".join(sorted({op.kind for op in among})) or "no kernel"
                message = f"perf_config is for {config.kind}, but this compiles to {kinds}"
                # Earlier versions made these of map_reduce kernels, and what a GEMM reads back too.
                is_outdated = any(
                    isinstance(op, kernel.OrderedOp) or find_read_backs(kernel_spec.read(op))
                    for op in among
                )
                if config.kind != "map_reduce" or not is_outdated:
                    raise Error(message, location_of(holder))
                note(f"{message}, so it is ignored")
            found |= dict.fromkeys(matching, config)
    return found


def find_winner(identity: KernelIdentity, winners: Mapping[str, str]) -> str:
    """Return the `perf_config` that tuning found for a kernel, or an empty string."""
    return next((winners[key] for key in identity.keys if key in winners), "")


def choose(spec: KernelSpec, target: targets.Target, pin: PerfConfig | None, winner: str) -> Choice:
    """Return the schedule for a kernel. A pin that names no schedule is an error."""
    if pin:
        return _choose_named(spec, target, pin)
    try:
        for tuned in parse_perf_configs(winner, strict=True):
            return _choose_named(spec, target, tuned)
    except Error:
        note(f"a tuned schedule no longer exists ({winner}); run mixr tune again")
    default = next(list_candidates(spec, target))
    way = splitting.choose_way(hints.at_hints(spec), target, default)
    specs = splitting.try_split(spec, target, way)
    if not way or specs[0] is spec:
        return Choice(default.knobs, [(spec, default)])
    return _complete(spec, specs, target, way, next(list_candidates(specs[0], target)))


def _choose_named(spec: KernelSpec, target: targets.Target, config: PerfConfig) -> Choice:
    """Return the schedule that a config names. Without `parts` or `unfused`, it is not split."""
    knobs = dict(config.knobs)
    way = splitting.name_way(knobs.pop(PARTS, 1), knobs.pop(UNFUSED, 0))
    specs = splitting.split(spec, target, way)
    if way and len(specs) == 1:
        ((name, value),) = way.items()
        lack = "sum that can be split" if name == PARTS else "scores that its target can store"
        raise Error(f"perf_config asks for {name}={value}, but this kernel has no {lack}")
    first = replace(config, knobs=knobs).pick(_list_nameable(specs[0], target))
    return _complete(spec, specs, target, way, first)


def _complete(
    whole: KernelSpec, specs: list[KernelSpec], target: targets.Target, way: Knobs, first: Candidate
) -> Choice:
    """Add the launches after the first. Each has its default schedule, and may be split in turn."""
    launches = [(specs[0], first)]
    for spec in specs[1:]:
        if splitting.may_split_again(spec, whole):
            launches += choose(spec, target, None, "").launches
        else:
            launches.append((spec, next(list_candidates(spec, target))))
    return Choice({**way, **first.knobs}, launches)


def list_search_space(spec: KernelSpec, target: targets.Target) -> list[Knobs]:
    """Return the knobs of each schedule that the tuner may try: first the best for each split."""
    typical = hints.at_hints(spec)
    default = splitting.choose_way(typical, target, next(list_candidates(spec, target)))
    usual: list[Knobs] = [default, {}] if default else [{}]
    others = [way for way in splitting.list_ways_to_tune(typical, target) if way not in usual]
    spaces: list[list[Knobs]] = []
    for way in usual + others:
        specs = splitting.try_split(spec, target, way)
        if not way or len(specs) > 1:
            limit = None if way in usual else SCHEDULES_PER_SPLIT
            candidates = islice(list_candidates(specs[0], target), limit)
            spaces.append([{**way, **candidate.knobs} for candidate in candidates])
    return [*(space[0] for space in spaces), *chain.from_iterable(space[1:] for space in spaces)]

"""Choose a kernel op's schedule: the pinned one, the tuned one, or the best by estimate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mixr import targets
from mixr.algebra.kernel_spec import KernelSpec, MapReduce
from mixr.algebra.reductions import split_reduced_axes
from mixr.dialects import host, kernel
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.syntax import get_attr, location_of
from mixr.schedules import cpu, gpu
from mixr.schedules.common.space import PARTS, Candidate, Knobs, PerfConfig, parse_perf_configs
from mixr.support.errors import Error, note
from mixr.transforms.lower import splitting
from mixr.transforms.lower.identity import KernelIdentity

SCHEDULES_PER_SPLIT = 12
"""The tuner's space has this many schedules for each count of parts but the default and 1."""


@dataclass(frozen=True)
class Choice:
    """A choice is how a kernel op runs: as one launch, or as several if its reduction is split."""

    knobs: Knobs
    """These are the first launch's knobs, after `parts` if there are several launches."""
    launches: list[tuple[KernelSpec, Candidate]]


def list_candidates(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    """Yield every schedule of one launch that a target has for a kernel, the best by estimate first."""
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
    if isinstance(target, targets.Gpu):
        yield from gpu.list_unranked_candidates(spec, target)
    else:
        assert isinstance(target, targets.Cpu)
        yield from cpu.list_unranked_candidates(spec, target)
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
                # Earlier versions made each top-k, scan and scatter of map_reduce kernels.
                is_outdated = any(isinstance(op, kernel.OrderedOp) for op in among)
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
    parts = splitting.choose_parts(spec, target, default)
    if parts == 1:
        return Choice(default.knobs, [(spec, default)])
    specs = splitting.split(spec, target, parts)
    return _complete(spec, specs, target, parts, next(list_candidates(specs[0], target)))


def _choose_named(spec: KernelSpec, target: targets.Target, config: PerfConfig) -> Choice:
    """Return the schedule that a config names. One that has no `parts` names a single launch."""
    knobs = dict(config.knobs)
    parts = knobs.pop(PARTS, 1)
    specs = splitting.split(spec, target, parts) if parts > 1 else [spec]
    if parts != 1 and len(specs) == 1:
        reason = "this kernel has no sum that can be split" if parts else "the least is 1"
        raise Error(f"perf_config asks for {PARTS}={parts}, but {reason}")
    first = replace(config, knobs=knobs).pick(_list_nameable(specs[0], target))
    return _complete(spec, specs, target, parts, first)


def _complete(
    whole: KernelSpec, specs: list[KernelSpec], target: targets.Target, parts: int, first: Candidate
) -> Choice:
    """Add the launches after the first. Each has its default schedule, and may be split in turn."""
    launches = [(specs[0], first)]
    for spec in specs[1:]:
        if splitting.may_split_again(spec, whole):
            launches += choose(spec, target, None, "").launches
        else:
            launches.append((spec, next(list_candidates(spec, target))))
    return Choice(_add_parts(first.knobs, parts), launches)


def _add_parts(knobs: Knobs, parts: int) -> Knobs:
    return {PARTS: parts, **knobs} if parts > 1 else knobs


def list_search_space(spec: KernelSpec, target: targets.Target) -> list[Knobs]:
    """Return the knobs of each schedule that the tuner may try: first the best for each split."""
    default = splitting.choose_parts(spec, target, next(list_candidates(spec, target)))
    spaces: list[list[Knobs]] = []
    for parts in dict.fromkeys([default, 1, *splitting.list_parts_to_tune(spec, target)]):
        specs = splitting.split(spec, target, parts) if parts > 1 else [spec]
        if parts == 1 or len(specs) > 1:
            limit = None if parts in (default, 1) else SCHEDULES_PER_SPLIT
            candidates = islice(list_candidates(specs[0], target), limit)
            spaces.append([_add_parts(candidate.knobs, parts) for candidate in candidates])
    return [*(space[0] for space in spaces), *chain.from_iterable(space[1:] for space in spaces)]

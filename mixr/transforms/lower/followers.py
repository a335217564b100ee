"""Schedule a GEMM whose later stores read back its first: in its epilogue, or in launches after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import at_hints
from mixr.algebra.kernel_spec import Contract, KernelSpec, MapReduce
from mixr.algebra.read_backs import split_stages
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.gpu import list_joined_candidates
from mixr.schedules.gpu.common.spaces import merge_by_estimate
from mixr.schedules.gpu.reduction_cost import ReductionCosts, estimate_cycles
from mixr.targets import Gpu, Target
from mixr.targets.costs import load_costs
from mixr.transforms.kernel.siblings import join_sibling

READ_BACK = "read_back"
"""This knob is 1 if the epilogue makes the later stores. Otherwise launches after the GEMM do."""

Lister = Callable[[KernelSpec, Target], Iterator[Candidate]]


def separate(spec: KernelSpec) -> tuple[KernelSpec, list[MapReduce]]:
    """Return a kernel's first stage, and as few kernels as make its stores that read back."""
    first, followers = split_stages(spec)
    merged: list[MapReduce] = []
    for follower in followers:
        if joined := join_sibling(follower, reversed(merged)):
            merged[-1 - joined[0]] = joined[1]
        else:
            merged.append(follower)
    return first, merged


def list_candidates(spec: Contract, target: Target, list_plain: Lister) -> Iterator[Candidate]:
    """Yield the schedules of both kinds, by estimate. `list_plain` has those of other kernels."""
    first, followers = separate(spec)
    apart = add_followers(list_plain(first, target), followers, target, list_plain)
    if not isinstance(target, Gpu) or not target.wgmma_inputs:
        return apart
    spaces = enumerate([apart, list_joined_candidates(spec, target)])
    return merge_by_estimate([_add_knob(space, value) for value, space in spaces])


def _add_knob(candidates: Iterator[Candidate], value: int) -> Iterator[Candidate]:
    return (replace(each, knobs={**each.knobs, READ_BACK: value}) for each in candidates)


def add_followers(
    candidates: Iterator[Candidate],
    followers: Sequence[MapReduce],
    target: Target,
    list_plain: Lister,
) -> Iterator[Candidate]:
    """Yield each candidate with the default schedules of some kernels after it, and their time."""
    further: tuple[CycleEstimate, ...] = ()
    if isinstance(target, Gpu):
        costs = load_costs(ReductionCosts, target.name)
        estimates = (partial(_estimate_follower, x, target) for x in followers)
        further = tuple(CycleEstimate(costs, each) for each in estimates)

    def build(candidate: Candidate) -> ScheduledKernel:
        kernel, later = candidate.build(), [next(list_plain(x, target)).build() for x in followers]
        return replace(kernel, later_kernels=[*kernel.later_kernels, *later])

    for each in candidates:
        estimate = each.estimate and replace(each.estimate, further=each.estimate.further + further)
        yield Candidate(each.knobs, partial(build, each), estimate)


def _estimate_follower(spec: MapReduce, gpu: Gpu, costs: ReductionCosts) -> float:
    """Every schedule of the GEMM asks this, so the answer is kept for each set of sizes."""
    return _estimate_cached(at_hints(spec), gpu, costs)


_estimate_cached = cache_while_scheduling(estimate_cycles)

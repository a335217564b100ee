"""This worker of `time_schedules.py` compiles, times and checks the schedules of one problem.

It is a process of its own, so that several compile at once, and so that a kernel which hangs or faults
the card costs only its own problem. The workers take turns at the card.
"""

import fcntl
import math
import random
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from schedule_problems import find_main_kernel, list_ranked_candidates, make_graph
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.reference.compare import judge
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import device_of, plan_of
from mixr.schedules.common.space import Candidate, Knobs, PerfConfig
from mixr.schedules.gpu.common.spaces import LAST_TIER
from mixr.support.errors import Error
from mixr.support.workers import Message, serve
from mixr.tuning.search import derive_tolerance
from mixr.tuning.tunable_kernels import KernelSequence, TunableKernel, compile_candidate
from mixr.verification.reference_run import allocate_poisoned_results

INPUT_SCALE = 0.5
"""Inputs are normal values of this deviation. No sum overflows f16, and no softmax is one-hot."""
DISTINCT_INPUTS = 1_000_003
COMPARED_ELEMENTS = 1 << 18
REPEATS = 3


def sample_ranks(total: int, count: int, seed: str) -> list[int]:
    """Return the first ranks, up to half of `count`, and a sample of the rest.

    The sample favours early ranks, among which the true best mostly is, but it can reach any.
    """
    best, rng = min(total, -(-count // 2)), random.Random(seed)
    rest = sorted(range(best, total), key=lambda rank: rng.expovariate(1 / (rank + 1)))
    return [*range(best), *sorted(rest[: count - best])]


def sample_candidates(ranked: Sequence[Candidate], count: int, seed: str) -> list[Candidate]:
    """Return about `count` candidates, with the default first. Each family and form has its share."""
    groups: dict[object, list[Candidate]] = defaultdict(list)
    for each in ranked:
        family = each.estimate and type(each.estimate.costs)
        if not each.estimate or each.estimate.tier < LAST_TIER:
            groups[family, each.knobs.get("packing")].append(each)
    share = math.ceil(count / max(1, len(groups)))
    return [group[i] for group in groups.values() for i in sample_ranks(len(group), share, seed)]


def _draw_input(tensor: TensorSpec, rng: np.random.Generator) -> Array:
    values = rng.standard_normal(min(tensor.size, DISTINCT_INPUTS), np.float32) * INPUT_SCALE
    return np.resize(values.astype(tensor.dtype.numpy), tensor.size)


@contextmanager
def _take_turn(lock: str, seconds: float) -> Iterator[None]:
    """Keep the card to this process. If that takes too long, the process ends, which frees it."""
    with open(lock) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def time_configs(
    graph: FuncOp, kernel: TunableKernel, configs: Iterable[Knobs], lock: str, timeout: float
) -> Iterator[float | str]:
    """Yield each schedule's microseconds, or why it failed. Each must agree with the first."""
    inputs: list[Array] = []
    expected: list[Array] = []
    for knobs in configs:
        config = str(PerfConfig(kernel.target.name, kernel.op.kind, knobs))
        print(f"in {config}", file=sys.stderr, flush=True)  # This is the last word of a crash.
        program, rng = (
            compile_candidate(kernel.text, kernel.target, config),
            np.random.default_rng(0),
        )
        device, outputs = device_of(program), allocate_poisoned_results(program)
        inputs = inputs or [_draw_input(tensor, rng) for tensor in plan_of(program).arguments]
        with _take_turn(lock, timeout):
            seconds = device.time(inputs, outputs, REPEATS).total
        samples = [x[:: x.size // COMPARED_ELEMENTS | 1] for x in outputs]
        expected = expected or samples
        verdicts = (
            judge(actual, wanted, derive_tolerance(graph, buffer, wanted))
            for actual, wanted, buffer in zip(samples, expected, kernel.written)
            if actual.tobytes() != wanted.tobytes()
        )
        faults = (f"its result is wrong: {verdict}" for verdict in verdicts if not verdict.passed)
        yield next(faults, seconds * 1e6)


def time_problem(problem: str, target: str, candidates: int, lock: str, timeout: float) -> Message:
    """Reply with the knobs of some of a problem's schedules, and what `time_configs` gives for each."""
    graph = make_graph(problem)
    kernel = find_main_kernel(KernelSequence(graph, targets.get_target(target)))
    chosen = sample_candidates(list_ranked_candidates(kernel), candidates, problem)
    configs = [dict(candidate.knobs) for candidate in chosen]
    return {"rows": list(zip(configs, time_configs(graph, kernel, configs, lock, timeout)))}


if __name__ == "__main__":
    serve(time_problem, Error)

"""CPU schedules: a parallel loop over tasks, each a nest of loops over SIMD vectors."""

from collections.abc import Iterator
from dataclasses import replace

from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce, Resample
from mixr.algebra.phases import split_phases
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import has_little_reuse
from mixr.schedules.cpu import gemm_space, winograd
from mixr.schedules.cpu.attention import attention
from mixr.schedules.cpu.map_reduce import map_reduce
from mixr.schedules.cpu.problem import Problem
from mixr.schedules.cpu.resample import resample
from mixr.targets import Cpu


def candidates(spec: KernelSpec, cpu: Cpu) -> Iterator[Candidate]:
    match spec:
        case Contract():
            return _contract(split_phases(spec), cpu)
        case Attention():
            return attention(spec, cpu)
        case Resample():
            return resample(spec, cpu)
    assert isinstance(spec, MapReduce)
    return map_reduce(spec, cpu)


def _contract(spec: Contract, cpu: Cpu) -> Iterator[Candidate]:
    """Vectors may run along either side of the result: `across` is 1 for its rows."""
    spec = replace(spec, k=spec.k or (Var("depth", 1),))
    problems = dict(enumerate([Problem(spec, cpu), Problem(spec.transpose(), cpu)]))
    if depthwise := Problem.depthwise(spec, cpu):
        problems = {0: depthwise}
    elif has_little_reuse(spec, tile=16):
        problems = {across: each for across, each in problems.items() if _is_a_stream(each)}
    if not problems:
        return map_reduce(spec.to_map_reduce(), cpu)
    found = [
        estimate
        for across, problem in problems.items()
        for space in (gemm_space, winograd)
        for estimate in space.estimates(problem, across)
    ]
    distinct: dict[tuple[int, ...], Candidate] = {}
    for _, candidate in sorted(found, key=lambda estimate: estimate[0]):
        distinct.setdefault(tuple(candidate.knobs.values()), candidate)
    return iter(distinct.values())


def _is_a_stream(problem: Problem) -> bool:
    """Whether a few rows multiply a wide matrix that can be read along its columns."""
    wide = min(num_points(problem.spec.n), 4 * num_points(problem.spec.k)) >= 32
    return wide and problem.has_few_rows and (problem.is_prepared or problem.reads_right_in_place)

"""A CPU schedule is a parallel loop over tasks, each of which is a nest of loops over SIMD vectors.

`gemm.py` is the place to start. It has a BLIS-style GEMM, whose micro-kernel (`microkernel.py`) and
packing (`packing.py`) also serve Winograd convolution and flash attention. `quantized_panels.py` and
`short_pairs.py` are its parts for narrow weights and for products of bytes.

`planar/` has pools, and convolutions with vectors along their pixels. A module whose name ends in
`_space` lists a schedule's candidates, by estimates whose coefficients are in `costs.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from mixr.algebra.hints import hint
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import (
    Attention,
    Contract,
    KernelSpec,
    MapReduce,
    Resample,
    Scan,
    Scatter,
    TopK,
)
from mixr.algebra.phases import split_phases
from mixr.algebra.sizes import is_symbolic
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.common.traits import has_little_reuse
from mixr.schedules.cpu import (
    attention_space,
    gemm_space,
    map_reduce,
    resample,
    scan,
    scatter,
    topk,
    winograd_space,
)
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.planar import convolution_space
from mixr.schedules.cpu.planar.convolution_problem import PlanarConvolution
from mixr.targets import Cpu


def candidates(spec: KernelSpec, cpu: Cpu) -> Iterator[Candidate]:
    """Yield every schedule that a CPU has for a kernel, the best by estimate first."""
    match spec:
        case Contract():
            return _list_gemm_candidates(split_phases(spec), PlanarConvolution.match(spec), cpu)
        case Attention():
            return attention_space.list_candidates(spec, cpu)
        case Resample():
            return resample.list_candidates(spec, cpu)
        case TopK():
            return topk.list_candidates(spec, cpu)
        case Scan():
            return scan.list_candidates(spec, cpu)
        case Scatter():
            return scatter.list_candidates(spec, cpu)
    assert isinstance(spec, MapReduce)
    return map_reduce.list_candidates(spec, cpu)


def list_unranked_candidates(spec: KernelSpec, cpu: Cpu) -> Iterator[Candidate]:
    """Yield further schedules that stored pins and winners may name. The tuner does not try them."""
    if isinstance(spec, Contract):
        yield from _list_gemm_candidates(split_phases(spec, only_coprime=True), None, cpu)
        planar = PlanarConvolution.match(spec)
        yield from _list_gemm_candidates(
            split_phases(spec), planar, cpu, keeps_weights_narrow=False
        )


def _list_gemm_candidates(
    spec: Contract, planar: PlanarConvolution | None, cpu: Cpu, keeps_weights_narrow: bool = True
) -> Iterator[Candidate]:
    """Rank the direct GEMMs, the Winograd convolutions and the planar ones together."""
    if not spec.k:
        spec = replace(spec, k=(Var("depth", 1),))
    problems = _list_gemm_problems(spec, cpu, keeps_weights_narrow)
    estimates: list[gemm_space.RankedCandidate] = []
    for problem in problems:
        estimates += gemm_space.estimate_candidates(problem)
        estimates += winograd_space.estimate_candidates(problem)
    # A dot instruction multiplies several input channels at once, which planes keep apart. Planes
    # would also have their weights prepacked as floats.
    if planar and not any(x.instruction.k_pack > 1 or x.dequantizes_weights for x in problems):
        estimates += convolution_space.estimate_candidates(planar, cpu)
    distinct: dict[tuple[int, ...], Candidate] = {}
    has_variants = is_symbolic(num_points(spec.axes))
    for cycles, candidate in sorted(estimates, key=lambda estimate: estimate.cycles):
        if has_variants:  # The estimates tell whether one schedule serves several sizes.
            candidate = replace(candidate, estimate=CycleEstimate(COSTS, lambda _, n=cycles: n))
        distinct.setdefault(tuple(candidate.knobs.values()), candidate)
    if problems:
        return iter(distinct.values())
    # With little reuse, the GEMM is otherwise a reduction.
    return chain(distinct.values(), map_reduce.list_direct_candidates(spec.to_map_reduce(), cpu))


def _list_gemm_problems(
    spec: Contract, cpu: Cpu, keeps_weights_narrow: bool
) -> list[CpuGemmProblem]:
    """List the ways to give a GEMM to the micro-kernel. Vectors may run along n or along m."""
    if depthwise := CpuGemmProblem.match_depthwise(spec, cpu):
        return [depthwise]
    problems = [
        CpuGemmProblem.create(spec, cpu),
        CpuGemmProblem.create(spec.transpose(), cpu, is_swapped=True),
    ]
    if not keeps_weights_narrow:
        widen = partial(replace, keeps_weights_narrow=False, allows_short_pairs=False)
        problems = [widen(x, has_every_tile=not spec.accumulator.is_float) for x in problems]
    if has_little_reuse(spec, tile=16):
        return [problem for problem in problems if _is_gemv(problem)]
    # The other side would need the weights as they are, beside their packed copy.
    packed = (x for x in problems if x.shared_width or x.quantized)
    return [problem for problem in packed if not problem.epilogue.transposes] or problems


def _is_gemv(problem: CpuGemmProblem) -> bool:
    """Tell whether a few rows multiply a wide matrix that can be streamed in vectors along n."""
    is_wide = hint(num_points(problem.spec.n)) >= 32 and hint(num_points(problem.spec.k)) >= 8
    if not is_wide or not problem.has_few_rows:
        return False
    return problem.prepacks_rhs or problem.reads_rhs_in_place

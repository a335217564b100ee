"""Build one GEMM, or two in a row."""

from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.tools.rocmlir.problems.problem import GeneratedProblem


def build_gemm(problem: GeneratedProblem) -> list[SSAValue]:
    """Build A times B. Older revisions of rocMLIR call the result C, and newer ones O."""
    return [
        problem.apply_trans("CO", problem.convert_to_result(_build_first_gemm(problem, last=True)))
    ]


def build_gemm_gemm(problem: GeneratedProblem) -> list[SSAValue]:
    return append_gemm(problem, _build_first_gemm(problem, last=False))


def append_gemm(problem: GeneratedProblem, first: SSAValue) -> list[SSAValue]:
    """Multiply `first` by a further argument, C."""
    batch, _, k = shaped(first).shape
    c = problem.add_matrix("C", problem.first, batch, k, problem.require_size("gemmO"))
    return [problem.apply_trans("O", problem.convert_to_result(problem.contract("dot", first, c)))]


def _build_first_gemm(problem: GeneratedProblem, last: bool) -> SSAValue:
    batch, (m, n, k) = problem.given.groups, map(problem.require_size, "mnk")
    a = problem.add_matrix("A", problem.first, batch, m, k)
    return problem.contract("dot", a, problem.add_matrix("B", problem.second, batch, k, n), last)

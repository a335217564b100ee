"""One matrix product, or two in a row."""

from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.tools.rocmlir.problems.problem import Problem


def gemm(problem: Problem) -> list[SSAValue]:
    """Older revisions of rocMLIR call the result C, and newer ones O."""
    return [problem.swapped("CO", problem.finished(_product(problem, last=True)))]


def gemm_gemm(problem: Problem) -> list[SSAValue]:
    return then_gemm(problem, _product(problem, last=False))


def then_gemm(problem: Problem, first: SSAValue) -> list[SSAValue]:
    """`first` times a further argument, C."""
    batch, _, depth = shaped(first).shape
    c = problem.matrix("C", problem.first, batch, depth, problem.size("gemmO"))
    return [problem.swapped("O", problem.finished(problem.contract("dot", first, c)))]


def _product(problem: Problem, last: bool) -> SSAValue:
    batch, (m, n, k) = problem.given.groups, map(problem.size, "mnk")
    a = problem.matrix("A", problem.first, batch, m, k)
    return problem.contract("dot", a, problem.matrix("B", problem.second, batch, k, n), last)

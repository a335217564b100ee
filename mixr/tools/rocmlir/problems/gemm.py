"""Build one GEMM, which may have block scales, or two in a row."""

from xdsl.ir import SSAValue

from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f32
from mixr.support.errors import Error
from mixr.tools.command import Flags, parse_positive
from mixr.tools.rocmlir.problems.problem import GeneratedProblem
from mixr.tools.rocmlir.tuning_key import STATED_PROBLEM, format_gemm_key

SCALE_TYPES = "f8E8M0FNU", "f32"


def add_flags(flags: Flags) -> None:
    flags.switch("scaledGemm", "A and B have a scale for each block along k")
    flags.value(
        "quantBlockSize",
        "a block's length (default 32)",
        type=parse_positive,
        default=32,
        metavar="N",
    )
    for name in "AB":
        flags.switch(f"transScale{name}", f"{name}'s scales have their last two axes swapped")
        flags.value(
            f"scale_{name.lower()}_dtype",
            f"the type of {name}'s scales",
            choices=SCALE_TYPES,
            default=SCALE_TYPES[0],
        )


def build_gemm(problem: GeneratedProblem) -> list[SSAValue]:
    """Build A times B. Older revisions of rocMLIR call the result C, and newer ones O."""
    if problem.given.scaledGemm:
        return [problem.store_matrix(["C", "O"], _build_scaled_gemm(problem))]
    return [problem.store_matrix(["C", "O"], _build_first_gemm(problem, last=True))]


def build_gemm_gemm(problem: GeneratedProblem) -> list[SSAValue]:
    return append_gemm(problem, _build_first_gemm(problem, last=False))


def append_gemm(problem: GeneratedProblem, first: SSAValue) -> list[SSAValue]:
    """Multiply `first` by a further argument, C."""
    batch, _, k = shaped(first).shape
    c = problem.add_matrix("C", problem.first, batch, k, problem.require_size("gemmO"))
    return [problem.store_matrix(["O"], problem.contract("dot", first, c))]


def _build_first_gemm(problem: GeneratedProblem, last: bool) -> SSAValue:
    batch, (m, n, k) = problem.given.groups, map(problem.require_size, "mnk")
    a = problem.add_matrix("A", problem.first, batch, m, k)
    return problem.contract("dot", a, problem.add_matrix("B", problem.second, batch, k, n), last)


def _build_scaled_gemm(problem: GeneratedProblem) -> SSAValue:
    """Build (A * A's scales) times (B * B's scales), in f32."""
    g, given = problem.graph, problem.given
    batch, block, (m, n, k) = given.groups, given.quantBlockSize, map(problem.require_size, "mnk")
    if k % block:
        raise Error(f"-k {k} is not a multiple of -quantBlockSize {block}")
    if not problem.first.is_float or not problem.second.is_float:
        raise Error("-scaledGemm takes floats, such as -t f4E2M1FN")
    a = problem.add_matrix("A", problem.first, batch, m, k)
    b = problem.add_matrix("B", problem.second, batch, k, n)
    blocks = k // block
    a_scale = problem.add_matrix("ScaleA", DTYPES[given.scale_a_dtype], batch, m, blocks)
    b_scale = problem.add_matrix("ScaleB", DTYPES[given.scale_b_dtype], batch, blocks, n)
    a_scale = g.broadcast(g.reshape(a_scale, batch, m, blocks, 1), (batch, m, blocks, block))
    b_scale = g.broadcast(g.reshape(b_scale, batch, blocks, 1, n), (batch, blocks, block, n))
    scales = g.reshape(a_scale, batch, m, k), g.reshape(b_scale, batch, k, n)

    names = "A", "B", "ScaleA", "ScaleB"
    stated = [
        (shaped(x).dtype, getattr(given, f"trans{y}")) for x, y in zip((a, b, *scales), names)
    ]
    key = format_gemm_key(stated, problem.result or f32, (batch, m, n, k))
    problem.attributes[STATED_PROBLEM] = key
    if problem.first.bits == problem.second.bits == 4:
        return g.op("quant_dot", a, b, *scales, dtype=f32)
    scaled = (
        g.op("mul", problem.convert(x, f32), problem.convert(scale, f32))
        for x, scale in zip((a, b), scales)
    )
    return g.op("dot", *scaled)

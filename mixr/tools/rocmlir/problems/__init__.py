"""The generator builds a GEMM, a convolution or an attention from rocMLIR's size flags."""

from argparse import Namespace
from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mixr.support.errors import Error
from mixr.tools.command import Flags
from mixr.tools.rocmlir.problems import attention, convolution, gemm, pages, problem
from mixr.tools.rocmlir.problems.problem import GeneratedProblem

OPERATIONS: dict[str, Callable[[GeneratedProblem], list[SSAValue]]] = {
    "gemm": gemm.build_gemm,
    "conv": convolution.build_forward,
    "conv_bwd_data": convolution.build_backward_data,
    "conv_bwd_weight": convolution.build_backward_weight,
    "attention": attention.build_attention,
    "gemm_gemm": gemm.build_gemm_gemm,
    "conv_gemm": convolution.build_conv_gemm,
}
BUFFER_ORDER = {  # The written buffer is last.
    "conv_bwd_data": ("filter", "output", "input"),
    "conv_bwd_weight": ("input", "output", "filter"),
}


def add_flags(flags: Flags) -> None:
    flags.value(
        "operation op",
        "the problem to generate (default conv)",
        type=lambda name: name.replace("conv2d", "conv"),
        choices=list(OPERATIONS),
        dest="operation",
    )
    for part in problem, gemm, convolution, attention, pages:
        part.add_flags(flags)
    flags.ignored(
        switches="reverse_grid broadcastScales disable-split-k-for-tuning",
        values="v4r1 mfma wmma dot atomic_add atomic_add_f16 atomic_add_bf16 atomic_fmax_f32"
        " direct_to_lds_32b direct_to_lds_128b softmax_dtype schedule_version",
    )


def generate(given: Namespace) -> ModuleOp:
    if given.operation is None and not given.populate and given.batchsize is None:
        raise Error("give an input file, or a problem to generate such as --operation gemm -p")
    stated, operation = GeneratedProblem(given), given.operation or "conv"
    results = OPERATIONS[operation](stated)
    stated.note_unused_type()
    return stated.graph.module(f"rock_{operation}", results, kernel=True, **stated.attributes)

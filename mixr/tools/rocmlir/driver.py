"""mixr-driver: run rocMLIR's pipelines."""

import sys

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr.dialects import functions
from mixr.dialects.syntax import location_of
from mixr.frontend import mlir
from mixr.support.errors import Error, note
from mixr.tools.command import Flags, command, write_output
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import KeepReference
from mixr.transforms.harness import set_arch

CANONICAL, FUSED, SCHEDULED = 1, 2, 3
GRAPH_STAGES = {"migraphx": CANONICAL, "migraphx-linalg": CANONICAL, "highlevel": FUSED}
KERNEL_STAGES = GRAPH_STAGES | dict.fromkeys(
    ["gpu", "rocdl", "binary", "applicability", "full"], SCHEDULED
)
HOST_STAGES = (
    GRAPH_STAGES
    | {"partition": CANONICAL}
    | dict.fromkeys(["mhal", "xmodel", "runner", "full"], FUSED)
)


def _flags() -> Flags:
    flags = Flags("mixr-driver", "Lower a module as far as the latest pipeline that is named.")
    flags.files()
    flags.value("kernel-pipeline", f"any of {', '.join(KERNEL_STAGES)}", default="", metavar="LIST")
    flags.value("host-pipeline", f"any of {', '.join(HOST_STAGES)}", default="", metavar="LIST")
    flags.switch("c", "the kernel pipeline full and the host pipeline runner", dest="everything")
    flags.value("arch target", "the target; it wins over a function's own arch", dest="arch")
    flags.value(
        "targets",
        "targets to pick from: a function's own if listed, else the first",
        metavar="LIST",
    )
    flags.switch("verify-passes", "check the module after each pass")
    flags.value(
        "mlir-print-ir-after",
        "print the module to stderr after these passes",
        default="",
        metavar="LIST",
    )
    flags.switch("mlir-print-ir-after-all", "print the module to stderr after each pass")
    flags.switch("mlir-print-op-generic", "print ops in generic form", dest="generic")
    flags.ignored(switches="mlir-print-local-scope mlir-disable-threading", values="debug-only")
    return flags


def _level(given: str, stages: dict[str, int], kind: str) -> int:
    names = [name.strip() for name in given.split(",") if name.strip()]
    for name in names:
        if name not in stages:
            raise Error(f"unknown {kind} pipeline '{name}'; use {', '.join(stages)}")
    return max((stages[name] for name in names), default=0)


def _settle_targets(module: ModuleOp, offered: list[str], resolve: bool) -> None:
    for function in functions.lowerable(module):
        arch = own = functions.arch_of(function)
        if functions.is_wrapper(function) or functions.is_harness(function):
            continue
        if offered and own not in offered:
            arch = offered[0]
        if resolve and arch in (None, "auto", "cuda", "hip"):
            from mixr.compiler.api import resolve_target

            arch = resolve_target(arch or "auto", location_of(function)).name
        if arch and arch != own:
            set_arch(function, arch)


@command("mixr-driver")
def main(arguments: list[str]) -> int:
    given = _flags().parse(arguments)
    levels = (
        _level(given.kernel_pipeline, KERNEL_STAGES, "kernel"),
        _level(given.host_pipeline, HOST_STAGES, "host"),
    )
    level = SCHEDULED if given.everything else max(levels)
    module = mlir.read(given.input)
    shown = set(filter(None, given.mlir_print_ir_after.split(",")))
    for name in sorted(shown - pipelines.PASSES.keys()):
        note(f"-mlir-print-ir-after={name} has no effect, since mixr has no such pass")

    def after_each(done: ModulePass) -> None:
        if given.verify_passes:
            mlir.check(module)
        if given.mlir_print_ir_after_all or done.name in shown:
            print(f"// After {done.name}\n{mlir.text_of(module)}", file=sys.stderr)

    if level:
        pipelines.run([KeepReference()], module, after_each)
    offered = [given.arch] if given.arch else given.targets.split(",") if given.targets else []
    _settle_targets(module, offered, resolve=level == SCHEDULED)
    passes = [list, pipelines.canonical, pipelines.fused, pipelines.scheduled][level]()
    pipelines.run(passes, module, after_each)
    write_output(given.output, mlir.text_of(module, given.generic))
    return 0

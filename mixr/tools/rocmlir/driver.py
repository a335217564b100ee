"""mixr-driver: run rocMLIR's pipelines."""

from xdsl.dialects.builtin import ModuleOp

from mixr.dialects import functions
from mixr.dialects.multiprocessors import record_multiprocessors
from mixr.support.errors import Error
from mixr.tools import printing
from mixr.tools.command import Flags, command, write_output
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import KeepReference
from mixr.transforms.harness import set_arch

CANONICAL, FUSED, SCHEDULED = 1, 2, 3
PIPELINES = {
    CANONICAL: pipelines.build_graph_passes,
    FUSED: pipelines.build_fusion_passes,
    SCHEDULED: pipelines.build_lowering_passes,
}
GRAPH_STAGES = {"migraphx": CANONICAL, "migraphx-linalg": CANONICAL, "highlevel": FUSED}
KERNEL_STAGES = GRAPH_STAGES | dict.fromkeys(
    ["gpu", "rocdl", "binary", "applicability", "full"], SCHEDULED
)
HOST_STAGES = (
    GRAPH_STAGES
    | {"partition": CANONICAL}
    | dict.fromkeys(["mhal", "xmodel", "runner", "full"], FUSED)
)


def _build_flags() -> Flags:
    flags = Flags("mixr-driver", "Lower a module as far as the latest pipeline that is named.")
    flags.files()
    flags.plugins()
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
    printing.add_format_flags(flags)
    printing.add_dump_flags(flags)
    flags.ignored(switches="mlir-print-local-scope mlir-disable-threading", values="debug-only")
    return flags


def _find_level(given: str, stages: dict[str, int], kind: str) -> int:
    names = [name.strip() for name in given.split(",") if name.strip()]
    for name in names:
        if name not in stages:
            raise Error(f"unknown {kind} pipeline '{name}'; use {', '.join(stages)}")
    return max((stages[name] for name in names), default=0)


def _settle_targets(module: ModuleOp, offered: list[str], resolve: bool) -> None:
    """Give each function one of the offered targets. With `resolve`, `auto` becomes a chip."""
    for function in functions.list_lowerable(module):
        arch = own = functions.arch_of(function)
        if functions.is_wrapper(function) or functions.is_harness(function):
            continue
        if offered and own not in offered:
            arch = offered[0]
        if resolve and arch in (None, "auto", "cuda", "hip"):
            from mixr.compiler.api import choose_target

            target = choose_target(function, arch or "auto")
            record_multiprocessors(function, target)
            arch = target.name
        if arch and arch != own:
            set_arch(function, arch)


@command("mixr-driver")
def main(arguments: list[str]) -> int:
    given = _build_flags().parse(arguments)
    levels = (
        _find_level(given.kernel_pipeline, KERNEL_STAGES, "kernel"),
        _find_level(given.host_pipeline, HOST_STAGES, "host"),
    )
    level = SCHEDULED if given.everything else max(levels)
    module = printing.read_module(given.input, given)
    runner = printing.DumpingPassRunner(given, given.verify_passes)
    if level:
        runner.run([KeepReference()], module)
    offered = given.targets.split(",") if given.targets else []
    if given.arch:
        offered = [given.arch]
    _settle_targets(module, offered, resolve=level == SCHEDULED)
    if level:
        runner.run(PIPELINES[level](), module)
    write_output(given.output, printing.print_module(module, given))
    return 0

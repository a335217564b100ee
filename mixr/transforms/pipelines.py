"""This module finds passes by name, and holds the pipelines that the driver runs.

Each pipeline is idempotent and first does what earlier ones left undone, since real command
lines come in many orders.
"""

import os
import pkgutil
from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr import plugins
from mixr.frontend.mlir.context import DIALECTS, make_context
from mixr.support.errors import Error
from mixr.transforms import foreign_passes

PASSES = {
    "canonicalize": "cleanup:Canonicalize",
    "cse": "cleanup:EliminateCommonSubexpressions",
    "keep-reference": "graph.calls:KeepReference",
    "inline-calls": "graph.calls:InlineCalls",
    "outline-stages": "graph.stages:OutlineStages",
    "decompose": "graph.decompose:Decompose",
    "fold-quantization": "graph.narrow_products:FoldQuantization",
    "simplify-views": "graph.simplify_views:SimplifyViews",
    "infer-shapes": "graph.simplify_views:InferShapes",
    "specialize": "graph.specialize:Specialize",
    "keep-state": "state:KeepState",
    "lower-precision": "graph.precision:LowerPrecision",
    "fuse": "fuse:Fuse",
    "split-divided-axes": "kernel.axes:SplitDividedAxesPass",
    "classify-axes": "kernel.axes:ClassifyAxesPass",
    "fuse-siblings": "kernel.siblings:FuseSiblingsPass",
    "small-gemm-to-reduce": "kernel.gemm:SmallGemmToReducePass",
    "transpose-gemm": "kernel.gemm:TransposeGemmPass",
    "split-phases": "kernel.gemm:SplitPhasesPass",
    "split-reductions": "kernel.split:SplitReductionsPass",
    "lower-to-loops": "loops:LowerToLoops",
    "lower-harness": "loops.harness:LowerHarness",
    "schedule": "lower.schedule:Schedule",
    "expand-math": "lower.expand_math:ExpandMath",
    "plan-memory": "lower.plan_memory:PlanMemory",
}
"""Each pass is imported on first use, which makes a command that runs none start a fifth sooner."""


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Register every pass and dialect that a Python file defines. See docs/passes.md."""
    plugins.load_file(path, PASSES, [dialect.name for dialect in DIALECTS])


def find_pass(name: str) -> type[ModulePass]:
    """Return the pass of this name, which is mixr's own or a plug-in's."""
    if name in PASSES:
        return pkgutil.resolve_name(f"mixr.transforms.{PASSES[name]}")
    if found := plugins.find_pass(name):
        return found
    raise Error(f"unknown pass '{name}'; the passes are {', '.join(list_pass_names())}")


def list_pass_names() -> list[str]:
    return list(dict.fromkeys([*PASSES, *plugins.list_pass_names()]))


def build_graph_passes() -> list[ModulePass]:
    """Return the passes that put a graph into the form that lowerings expect."""
    names = "inline-calls", "outline-stages", "decompose", "fold-quantization"
    return [find_pass(name)() for name in (*names, "simplify-views", "infer-shapes")]


def build_fusion_passes() -> list[ModulePass]:
    """Return every pass down to `kernel` ops."""
    return [*build_graph_passes(), find_pass("fuse")()]


def build_lowering_passes(target: str | None = None) -> list[ModulePass]:
    """Return every pass down to `simt`. Without a target, each function's own `arch` counts."""
    from mixr.transforms.lower.schedule import Schedule

    return [
        *build_fusion_passes(),
        Schedule(target),
        find_pass("expand-math")(),
        find_pass("plan-memory")(),
    ]


def run(
    passes: Sequence[ModulePass],
    module: ModuleOp,
    after_each: Callable[[ModulePass], object] = lambda _: None,
) -> None:
    """Apply passes in order. The module is verified after each one that is not mixr's own."""
    shared = make_context()
    with plugins.report_errors():
        for each in passes:
            if type(each).__module__.startswith("mixr."):
                each.apply(shared, module)
            else:
                foreign_passes.apply_checked(each, shared, module)
            after_each(each)

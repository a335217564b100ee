"""The `fuse` pass: from a graph of migraphx ops to `kernel` ops on buffers."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr.dialects import dims, functions
from mixr.transforms.fuse.emit import emit_kernels
from mixr.transforms.fuse.planning import plan_fusion
from mixr.transforms.graph.decompose import decompose_function


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Group migraphx ops into kernel ops, with views folded into their index maps."""

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            decompose_function(function)
            dims.derive_requirements(function)
            emit_kernels(function, plan_fusion(function))

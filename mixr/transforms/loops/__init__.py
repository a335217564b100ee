"""The `lower-to-loops` pass: from a graph, or from `kernel` ops, to plain loop nests.

A graph is fused first, so views have become index maps and each kernel op gives one nest. The result
has only ops of upstream's `builtin`, `func`, `scf`, `memref`, `arith` and `math`. See docs/loops.md.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import memref
from xdsl.dialects.builtin import ModuleOp, UnrealizedConversionCastOp, UnregisteredAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, ParametrizedAttribute
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import Rewriter
from xdsl.traits import Pure, SymbolTable

from mixr.dialects import dims, functions, host, kernel
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.resize import SamplingLine
from mixr.dialects.nests import is_nest
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.fuse.emit import emit_kernels
from mixr.transforms.fuse.planning import plan_fusion
from mixr.transforms.loops import buffers, kernels, ordered
from mixr.transforms.loops.resize import LowerResample
from mixr.transforms.loops.symbols import ModuleSymbols, sort_constants

KERNEL_LEVEL = (
    kernel.KernelOp,
    host.BufferOp,
    host.AllocOp,
    host.ConstantOp,
    host.ResultOp,
    ReturnOp,
)


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    """Write each function as plain loop nests, in upstream's func, scf, memref, arith and math."""

    name = "lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for graph_pass in pipelines.build_graph_passes():
            graph_pass.apply(ctx, op)
        symbols, lowerable = ModuleSymbols(op), functions.list_lowerable(op)
        for function in lowerable:
            _require_static(function)
        wrappers = [function for function in lowerable if functions.is_wrapper(function)]
        for function in lowerable:
            if (
                function not in wrappers
                and not is_nest(function)
                and not functions.is_harness(function)
            ):
                lines = _fuse(function) if functions.is_graph(function) else {}
                _lower_function(function, symbols, lines)
        for function in wrappers:
            if not is_nest(function):
                _lower_wrapper(function)
        _drop_foreign_parts(op)


def _require_static(function: FuncOp) -> None:
    if ranges := dims.read_ranges(function):
        example = " ".join(f"{name}={each.typical}" for name, each in ranges.items())
        raise Error(
            f"@{functions.name_of(function)} has symbolic sizes, and plain loops need numbers;"
            f" first run 'specialize{{{example}}}' on its graph",
            location_of(function),
        )


def _fuse(function: FuncOp) -> dict[Operation, list[SamplingLine]]:
    """Fuse a graph. Return the coordinate transforms of the kernels that come from a resize."""
    function.res_attrs = None  # Plain loops give each result memory of its own.
    plan = plan_fusion(function)
    anchors = [planned.sources[0] if planned.sources else None for planned in plan.kernels]
    lines = [
        list(op.lower_axes().values()) if isinstance(op, mx.ResizeOp) else [] for op in anchors
    ]
    emit_kernels(function, plan)
    return dict(zip((op for op in function.body.ops if isinstance(op, kernel.KernelOp)), lines))


def _lower_function(
    function: FuncOp, symbols: ModuleSymbols, lines: Mapping[Operation, Sequence[SamplingLine]]
) -> None:
    for op in function.body.ops:
        if not isinstance(op, KERNEL_LEVEL):
            advice = (
                "; lower it before it is scheduled"
                if functions.TARGET in function.attributes
                else ""
            )
            raise Error(f"{op.name} has no lowering to loops{advice}", location_of(op))
        if isinstance(op, host.AllocOp) and op.overwrites is not None:
            message = "plain loops overwrite no argument; lower the graph before it is fused"
            raise Error(message, location_of(op))
    function.attributes.pop(functions.TARGET, None)
    state = kernels.LoweringState(symbols)
    _rewrite(function, buffers.LowerResults(buffers.convert_signature(function)))
    _rewrite(
        function, buffers.LowerArgument(), buffers.LowerAlloc(), buffers.LowerConstant(symbols)
    )
    _rewrite(
        function,
        kernels.LowerMapReduce(state),
        kernels.LowerContract(state),
        kernels.LowerAttention(state),
        LowerResample(state, lines),
        ordered.LowerTopK(state),
        ordered.LowerScan(state),
        ordered.LowerScatter(state),
    )
    _erase_unused(function)
    sort_constants(function)


def _rewrite(function: FuncOp, *patterns: RewritePattern) -> None:
    applier = GreedyRewritePatternApplier(list(patterns), dce_enabled=False)
    PatternRewriteWalker(applier, apply_recursively=False).rewrite_region(function.body)


def _erase_unused(function: FuncOp) -> None:
    """Erase what the nests turned out not to need: the old buffers, and tables that they compute."""
    unwanted = host.ResultOp, UnrealizedConversionCastOp, memref.GetGlobalOp
    for op in list(function.body.walk(reverse=True)):
        is_unused = op.results and not any(result.first_use for result in op.results)
        if is_unused and (isinstance(op, unwanted) or op.has_trait(Pure)):
            if isinstance(op, memref.GetGlobalOp) and (
                table := SymbolTable.lookup_symbol(op, op.name_)
            ):
                Rewriter.erase_op(table)
            Rewriter.erase_op(op)


def _lower_wrapper(wrapper: FuncOp) -> None:
    """A function that only launches another calls it with its own memrefs."""
    block = wrapper.body.block
    launch = next(op for op in block.ops if functions.is_call(op))
    callee = functions.callee(launch)
    if callee.parent is not wrapper.parent:
        message = (
            f"a func.call cannot reach @{functions.name_of(callee)}, which is in another module"
        )
        raise Error(message, location_of(launch))
    for op in reversed(list(block.ops)):
        block.erase_op(op)
    buffers.convert_signature(wrapper)
    block.add_ops([CallOp(functions.name_of(callee), block.args, []), ReturnOp()])


def _drop_foreign_parts(module: ModuleOp) -> None:
    """Drop what upstream could not parse: other dialects' attributes, and declarations on tensors."""
    for op in list(module.walk()):
        if isinstance(op, ModuleOp | FuncOp):
            op.attributes = {
                name: value for name, value in op.attributes.items() if not _is_foreign(value)
            }
        if isinstance(op, FuncOp) and op.is_declaration and _is_foreign(op.function_type):
            Rewriter.erase_op(op)


def _is_foreign(value: object) -> bool:
    if isinstance(value, UnregisteredAttr | mx.Shaped):
        return True
    if isinstance(value, ParametrizedAttribute):
        return any(map(_is_foreign, value.parameters))
    if isinstance(value, Attribute):
        return _is_foreign(getattr(value, "data", None))
    if isinstance(value, Mapping):
        return any(map(_is_foreign, value.values()))
    return isinstance(value, tuple) and any(map(_is_foreign, value))

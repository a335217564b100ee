"""Compile a graph from Dynamo: trace it to functional ATen, and give mixr all of it that mixr can take."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from mixr.backends import machine_code
from mixr.frontend.torch import Unsupported, import_if_open
from mixr.frontend.torch.decompositions import keep_composites_whole, list_decompositions
from mixr.pytorch.options import Options
from mixr.pytorch.overlaps import divert_overlaps
from mixr.pytorch.partition import Partition, find_obstacle, needs_no_kernel
from mixr.pytorch.recurrent import trace_recurrences_for
from mixr.pytorch.segments import FrozenSegment, Runner, SegmentCompiler
from mixr.pytorch.wrappers import (
    count_updates,
    has_merged_inputs,
    list_updated_inputs,
    needs_wrapper,
    return_updated_inputs,
)
from mixr.support import garbage
from mixr.support.errors import Error, OutOfMemory

NEEDS_GRADIENTS = (
    "this graph needs gradients, and mixr only compiles for inference; "
    "call the model under torch.no_grad() or torch.inference_mode()"
)
OVERLAPS = (
    "this graph updates an argument, and its arguments overlap otherwise than when it was traced"
)


class _NeedsGradients(Exception):
    """Tracing has found that the graph has a backward pass."""


def compile_graph_module(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Be the back end "mixr". Every `mode` is the same, since launches always replay as graphs."""
    settings = Options.read(options)
    outputs = module.graph.output_node().all_input_nodes
    examples = tree_leaves([node.meta.get("example_value") for node in outputs])
    if not any(getattr(x, "grad_fn", None) for x in examples):
        machine_code.warm_up()
        with suppress(_NeedsGradients), garbage.collect_rarely(), keep_composites_whole():
            return _trace_and_compile(module, example_inputs, settings)
    settings.report_fallback(NEEDS_GRADIENTS)
    return module.forward


trace_recurrences_for(compile_graph_module)


def _trace_and_compile(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    weight_ids = _find_weights(module, inputs) if options.freeze else set[int]()
    unwrapped, updated = list[Callable[..., Any]](), set[int]()
    has_merged = False
    _inline_regions(module)

    def compile_functional(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        nonlocal has_merged
        forward, partition = _compile_aten(aten, options, weight_ids)
        has_merged = has_merged_inputs(len(inputs))
        updated.update(list_updated_inputs(len(inputs)))
        has_own_state = any(True for _ in chain(module.parameters(), module.buffers()))
        if (
            partition.is_all_compiled
            and not has_own_state
            and not needs_wrapper(aten.graph, len(inputs))
        ):
            unwrapped.append(count_updates(forward))
        return make_boxed_func(forward)

    wrapped = aot_autograd(
        fw_compiler=_refuse_training,
        inference_compiler=compile_functional,
        decompositions=list_decompositions(),
        keep_inference_input_mutations=True,
    )(module, inputs)

    def run_eagerly(*given: Any) -> Any:
        options.report_fallback(OVERLAPS)
        return module.forward(*given)

    compiled = unwrapped[0] if unwrapped else wrapped
    return divert_overlaps(compiled, run_eagerly, inputs, updated, has_merged)


def _inline_regions(module: fx.GraphModule) -> None:
    """Make each `nested_compile_region` a plain call, which tracing then goes through."""
    invoke = torch.ops.higher_order.invoke_subgraph
    for owner in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in (calls := owner.graph.find_nodes(op="call_function", target=invoke)):
            with owner.graph.inserting_before(node):
                call = owner.graph.call_module(node.args[0].target, node.args[2:])
            node.replace_all_uses_with(call, propagate_meta=True)
            owner.graph.erase_node(node)
        if calls:
            owner.recompile()


def _refuse_training(*_: Any) -> NoReturn:
    raise _NeedsGradients


def _find_weights(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Return the ids of the parameters and buffers. A cache that is only marked static is not one."""
    weights = [*module.parameters(), *module.buffers()]
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs):
        source = getattr(getattr(node, "_dynamo_source", None), "name", "")
        if isinstance(x, torch.nn.Parameter) or "._buffers[" in source:
            weights.append(x)
    return set(map(id, weights))


def _compile_aten(
    module: fx.GraphModule, options: Options, weight_ids: Collection[int]
) -> tuple[Callable[..., Any], Partition]:
    """Return the function that runs a functional graph, and how that divides it."""
    return_updated_inputs(module.graph)
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    reasons = {node: why for node in calls if (why := find_obstacle(node))}
    with unset_fake_temporarily():
        while True:
            partition = Partition(module, reasons)
            try:
                runners = _compile_segments(partition, reasons, options, weight_ids)
                break
            except Unsupported as error:
                if not error.reasons:
                    raise
                reasons |= error.reasons
    return partition.build_caller(runners), partition


def _compile_segments(
    partition: Partition,
    reasons: Mapping[fx.Node, str],
    options: Options,
    weight_ids: Collection[int],
) -> list[Runner]:
    """Compile every segment, or raise Unsupported for further nodes that have to run in PyTorch."""
    imports, runners = [import_if_open(each.graph) for each in partition.segments], list[Runner]()
    fallbacks = {node: reasons[node] for node in partition.eager if not needs_no_kernel(node)}
    if fallbacks and options.strict:
        raise Error(Unsupported.of(fallbacks).message)
    for segment, imported in zip(partition.segments, imports):
        compiler = SegmentCompiler(segment.device, options)
        try:
            if options.freeze:
                runners.append(FrozenSegment(segment, compiler, weight_ids).run)
            else:
                runners.append(compiler.compile(segment.graph, imported).run)
        except Error as error:
            if options.strict or isinstance(error, OutOfMemory):
                raise
            raise Unsupported.of(dict.fromkeys(segment.graph.nodes, error.message)) from None
    if fallbacks:
        options.report_fallback(Unsupported.of(fallbacks).message)
    return runners

"""Compile a graph from Dynamo: trace it to functional ATen, and give mixr all of it that mixr can take."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from mixr.backends import machine_code
from mixr.frontend.torch import Unsupported, import_if_open
from mixr.frontend.torch.decompositions import keep_composites_whole, list_decompositions
from mixr.frontend.torch.values import list_outputs
from mixr.pytorch.options import Options
from mixr.pytorch.partition import Partition, find_base, find_obstacle, needs_no_kernel
from mixr.pytorch.segments import FrozenSegment, Runner, SegmentCompiler
from mixr.support import garbage
from mixr.support.errors import Error, OutOfMemory

NEEDS_GRADIENTS = (
    "this graph needs gradients, and mixr only compiles for inference; "
    "call the model under torch.no_grad() or torch.inference_mode()"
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
        weight_ids = _find_weights(module, example_inputs) if settings.freeze else set[int]()
        trace = aot_autograd(
            fw_compiler=_refuse_training,
            inference_compiler=partial(_compile_aten, settings, weight_ids),
            decompositions=list_decompositions(),
            keep_inference_input_mutations=True,
        )
        try:
            with garbage.collect_rarely(), keep_composites_whole():
                return trace(module, example_inputs)
        except _NeedsGradients:
            pass
    _report_fallback(NEEDS_GRADIENTS, settings)
    return module.forward


def _refuse_training(*_: Any) -> NoReturn:
    raise _NeedsGradients


def _report_fallback(message: str, options: Options) -> None:
    if options.strict:
        raise Error(message)
    warnings.warn(f"mixr: {message}. That runs in PyTorch.", stacklevel=1)


def _find_weights(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Return the ids of the parameters and buffers. A cache that is only marked static is not one."""
    weights = [*module.parameters(), *module.buffers()]
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs):
        if isinstance(x, torch.nn.Parameter) or "_buffers_" in node.name:
            weights.append(x)
    return set(map(id, weights))


def _compile_aten(
    options: Options, weight_ids: Collection[int], module: fx.GraphModule, _: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    """Return the function that AOTAutograd calls with a list of the inputs."""
    _return_updated_inputs(module.graph)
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
    forward = partition.build_caller(runners)

    def call(inputs: list[Any]) -> Any:
        return forward(*inputs)

    call._boxed_call = True  # pyright: ignore[reportFunctionMemberAccess]
    return call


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
        _report_fallback(Unsupported.of(fallbacks).message, options)
    return runners


def _return_updated_inputs(graph: fx.Graph) -> None:
    """Make each output that is an updated input, or a view of one, refer to that input.

    AOTAutograd rebuilds such an output from the input anyhow, so a copy of it would be wasted.
    """
    updates = {
        x.args[1]: x
        for x in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    if (
        not updates
        or not (context := TracingContext.try_get())
        or not (facts := context.fw_metadata)
    ):
        return
    output = graph.output_node()
    results = list_outputs(graph)

    for i, info in enumerate(
        facts.output_info, facts.num_mutated_inp_runtime_indices + len(facts.tokens)
    ):
        is_alias = info.output_type in (OutputType.is_input, OutputType.alias_of_input)
        if is_alias and isinstance(node := results[i], fx.Node):
            chain = [node]
            while chain[-1] not in updates and find_base(chain[-1]) is not chain[-1]:
                chain.append(chain[-1].all_input_nodes[0])
            if chain[-1] in updates:
                with graph.inserting_before(output):
                    results[i] = updates[chain[-1]]
                    for view, old in zip(chain[-2::-1], chain[::-1]):
                        results[i] = graph.node_copy(
                            view, lambda x, old=old, new=results[i]: new if x is old else x
                        )
    output.args = (tuple(results),)

"""AOTAutograd wraps a compiled graph, to rebuild aliases and apply updates. This fits a graph to that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import MutationType, OutputType
from torch._guards import TracingContext

from mixr.frontend.torch.values import list_outputs
from mixr.pytorch.partition import find_base, make_picker


def needs_wrapper(graph: fx.Graph, input_count: int) -> bool:
    """Tell whether the wrapper has any work. If it has none, leaving it out halves a call's overhead."""
    if not (context := TracingContext.try_get()) or not (facts := context.fw_metadata):
        return True
    has_same_inputs = (
        len(graph.find_nodes(op="placeholder")) == len(facts.input_info) == input_count
    )
    subclasses = *facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta
    return (
        not has_same_inputs
        or any(
            x.mutation_type is MutationType.MUTATED_OUT_GRAPH or x.mutates_metadata
            for x in facts.input_info
        )
        or any(x.output_type is not OutputType.non_alias for x in facts.output_info)
        or any(hasattr(x, "attrs") for x in subclasses)
        or bool(facts.tokens or facts.dynamic_outputs or facts.grad_enabled_mutation is not None)
    )


def count_updates(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Do the wrapper's only work for updates in place, which is to raise those tensors' versions."""
    context = TracingContext.get()
    assert context.fw_metadata
    if not (seen := context.fw_metadata.mutated_graph_handled_indices_seen_by_autograd):
        return forward
    pick, count = make_picker(seen), torch._C._increment_version

    def call(*inputs: Any) -> Any:
        count(pick(inputs))
        return forward(*inputs)

    return call


def list_updated_inputs(input_count: int) -> list[int]:
    """Return the positions of the inputs that the graph updates, or of all if tracing has merged some."""
    if not (context := TracingContext.try_get()) or not (facts := context.fw_metadata):
        return []
    updated = [i for i, x in enumerate(facts.input_info) if x.mutates_data]
    return [*range(input_count)] if updated and has_merged_inputs(input_count) else updated


def has_merged_inputs(input_count: int) -> bool:
    """Tell whether tracing has made one input of several that overlap."""
    facts = context.fw_metadata if (context := TracingContext.try_get()) else None
    return facts is not None and len(facts.input_info) != input_count


def return_updated_inputs(graph: fx.Graph) -> None:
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

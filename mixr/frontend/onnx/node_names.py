"""A user picks a model's nodes by name, as with `--keep`. This module resolves those names."""

from collections.abc import Collection

from onnx import NodeProto

from mixr.dialects.products import require_known
from mixr.frontend.onnx.model import Model, walk_nodes


def name_of(node: NodeProto) -> str:
    """Return a node's name, or else the name of its first output."""
    name = node.name or next(iter(node.output), "")
    return name if isinstance(name, str) else repr(name)  # One that is not UTF-8 comes as bytes.


def find_kept_nodes(model: Model, names: Collection[str]) -> set[str]:
    """Return the given names, and those of the nodes that fold into one convolution with them."""
    if not names:
        return set()
    bodies = model.graph.node, *(function.node for function in model.functions.values())
    nodes = [node for body in bodies for node in walk_nodes(body)]
    require_known(names, set(map(name_of, nodes)), "node", model.name)
    convolutions = {x: node for node in nodes if node.op_type == "Conv" for x in node.output}
    kept = set(names)
    for norm in (node for node in nodes if node.op_type == "BatchNormalization"):
        if convolution := convolutions.get(next(iter(norm.input), "")):
            pair = {name_of(convolution), name_of(norm)}
            if not pair.isdisjoint(names):
                # A folded pair has the convolution's name, or else that of the norm's output.
                kept |= {name_of(convolution), *norm.output[:1]}
    return kept

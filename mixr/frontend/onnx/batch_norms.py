"""Import batch normalization, and fold it into the convolution before it.

    (conv(x, w) - mean) * factor + bias  ->  conv(x, w * factor) + (bias - mean * factor)

A fold rounds each weight again, so it is made only where that loses nothing that the model would
have kept. A batch norm that is not folded is still fused into its convolution's kernel.
"""

from collections import Counter
from collections.abc import Mapping, Set

import numpy as np
from onnx import GraphProto, NodeProto

from mixr.dialects.migraphx.values import Array, round_to_type
from mixr.dtypes import DType
from mixr.frontend.builder.norms import stays_in_f16_range
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.convolutions import convolution
from mixr.frontend.onnx.model import walk_nodes
from mixr.frontend.onnx.nodes import Node, imports, require_constant

CONV_BATCH_NORM = "ConvThenBatchNormalization"
"""This private operator takes a convolution's three inputs, then a batch norm's four constants."""


def _is_standard(node: NodeProto, op_type: str) -> bool:
    return node.domain in ("", "ai.onnx") and node.op_type == op_type


def _uses_stored_statistics(norm: NodeProto) -> bool:
    """Return whether a batch norm is in inference mode, with one statistic for each channel."""
    attributes = {a.name: a.i for a in norm.attribute}
    trains = attributes.get("training_mode") or any(norm.output[1:])
    return len(norm.input) == 5 and not trains and attributes.get("spatial") != 0


def pair_batch_norms(
    graph: GraphProto, constants: Mapping[str, object], discontinuity_inputs: Set[str]
) -> GraphProto:
    """Return the graph with each foldable Conv and BatchNormalization replaced by one node.

    A pair is foldable if its parameters are constant and nothing else uses the convolution.
    """
    uses = Counter(name for node in walk_nodes(graph.node) for name in node.input)
    uses.update(value.name for value in graph.output)
    constant_names = set(constants) | {""}
    result = GraphProto(name=graph.name, output=graph.output)
    constant_nodes, other_nodes = [], []
    for node in graph.node:  # Constants go first, so that a pair finds all four made.
        if constant_names.issuperset(node.input) and not any(
            a.HasField("g") for a in node.attribute
        ):
            constant_names.update(node.output)
            constant_nodes.append(node)
        else:
            other_nodes.append(node)
    convolutions: dict[str, NodeProto] = {}
    for node in constant_nodes + other_nodes:
        is_norm = _is_standard(node, "BatchNormalization")
        is_constant = (
            is_norm and _uses_stored_statistics(node) and constant_names.issuperset(node.input[1:])
        )
        may_fold = is_constant and discontinuity_inputs.isdisjoint(node.output)
        if may_fold and (paired := convolutions.pop(node.input[0], None)):
            paired.op_type, paired.output[0] = CONV_BATCH_NORM, node.output[0]
            paired.input.extend([""] * (3 - len(paired.input)) + list(node.input[1:]))
            paired.attribute.extend(a for a in node.attribute if a.name == "epsilon")
            continue
        result.node.append(node)
        if (
            _is_standard(node, "Conv")
            and uses[node.output[0]] == 1
            and node.output[0] not in constant_names
            and constant_names.issuperset(node.input[1:])
        ):
            convolutions[node.output[0]] = result.node[-1]
    return result


@imports("BatchNormalization")
def _batch_norm(node: Node) -> list[Tensor]:
    return _normalize(node, node[0], node.tensors[1:5])


def _normalize(node: Node, source: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Return the normalized tensor and, in training mode, the updated running statistics."""
    x, running = widen_to_f32(source), []
    spatial = node.opset >= 9 or node.get("spatial", 1)
    shape = (*x.shape[1:2], *[1] * (x.rank - 2)) if spatial else x.shape[1:]
    scale, bias, mean, variance = (t.to(x.dtype).reshape(*shape) for t in parameters)
    if node.get("training_mode") or (node.opset < 14 and node.has_output(1)):
        axes = [0, *range(2, x.rank)] if spatial else [0]
        momentum, stored = node.get("momentum", 0.9), (mean, variance)
        mean = x.reduce("mean", axes)
        variance = ((x - mean) * (x - mean)).reduce("mean", axes)
        running = [
            (old * momentum + new * (1 - momentum)).reshape(*t.shape).to(t.dtype)
            for old, new, t in zip(stored, (mean, variance), parameters[2:])
        ]
    deviation = (variance + node.get("epsilon", 1e-5)).op("sqrt")
    centred = x - mean
    y = centred * scale / deviation if node.feeds_discontinuity else centred * (scale / deviation)
    return [(y + bias).to(source.dtype), *running]


@imports(CONV_BATCH_NORM)
def _fold_batch_norm(node: Node) -> Tensor:
    x, w, conv_bias = node[0], node[1], node.optional(2)
    parameters = [node[i] for i in range(3, 7)]
    if all(t.data is not None and t.count for t in (w, *parameters, conv_bias or w)):
        scale, bias, mean, variance = (require_constant(t).astype(np.float64) for t in parameters)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
            shift = (
                (require_constant(conv_bias).astype(np.float64) if conv_bias else 0) - mean
            ) * factor + bias
            weights = require_constant(w).astype(np.float64).reshape(w.shape[0], -1)
            scaled = weights * factor.reshape(-1, 1)
        if (
            _is_representable(w.dtype, scaled)
            and _is_representable(x.dtype, shift)
            and stays_in_f16_range(weights, scaled)
        ):
            return convolution(node, x, w.like(scaled.reshape(w.shape)), x.like(shift))
    return _normalize(node, convolution(node, x, w, conv_bias), parameters)[0]


def _is_representable(dtype: DType, values: Array) -> bool:
    """Return whether a type holds the values as exactly as its arithmetic, in f32 or wider, does."""
    if not dtype.is_float or not np.isfinite(values).all():
        return False
    return bool(
        (
            np.abs(round_to_type(values, dtype) - values) <= dtype.computed.epsilon * np.abs(values)
        ).all()
    )

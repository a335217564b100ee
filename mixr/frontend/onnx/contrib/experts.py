"""This importer handles a mixture of experts."""

from mixr.algebra import sizes
from mixr.dtypes import i64
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.contrib.fused import apply_fast_gelu
from mixr.frontend.onnx.nodes import Node, imports_contrib
from mixr.support.errors import Error


def _activate(node: Node, first: Tensor, third: Tensor | None) -> Tensor:
    """Return an expert's inner vector, from the results of its first layer and of its third."""
    kind = node.choose("activation_type", "relu", "gelu", "silu", "swiglu", "identity")
    if kind != "swiglu":
        y = {"relu": first.op("relu"), "gelu": apply_fast_gelu(first), "identity": first}.get(kind)
        y = y or first * first.op("sigmoid")
        return y * third if third else y
    width, last = first.shape[-1], first.rank - 1
    if third:
        gate, value = first, third
    elif node.get("swiglu_fusion") == 2:
        gate, value = (first.take_run(last, i * width // 2, width // 2) for i in range(2))
    else:
        gate, value = (first.take_run(last, i, width // 2, step=2) for i in range(2))
    if (limit := node.get("swiglu_limit")) is not None:
        gate, value = gate.op("min", limit), value.op("max", -limit).op("min", limit)
    slope, shift = node.get("activation_alpha", 1.0), node.get("activation_beta", 0.0)
    return gate * (gate * slope).op("sigmoid") * (value + shift)


@imports_contrib(
    "MoE",
    inputs=8,
    attributes="activation_alpha activation_beta activation_type k normalize_routing_weights "
    "swiglu_fusion swiglu_limit",
)
def _mixture_of_experts(node: Node) -> Tensor:
    """A few tokens each gather their experts' weights. Any more go through all the experts."""
    x, count = node[0].reshape(-1, node[0].shape[-1]), node.count("k", 1)
    (tokens, width), experts = (
        x.shape,
        node.get_shaped(2, "weights", None, None, x.shape[1]).shape[0],
    )
    if count > experts:
        raise Error(f"it cannot take {count} of its {experts} experts")
    logits = widen_to_f32(node.get_shaped(1, "logits", tokens, experts))
    chosen = logits.op("topk_indices", dtype=i64, axis=1, k=count)
    shares = logits.op("topk", axis=1, k=count)
    if node.get("normalize_routing_weights"):
        shares = shares.op("softmax", axis=1)
    else:
        best = shares.take_run(1, 0, 1)
        shares = (shares - best).op("exp") / (logits - best).op("exp").reduce("sum", [1])
    gathers = sizes.is_at_most(tokens * count, experts)

    def apply_layer(rows: Tensor, position: int) -> Tensor:
        weights, bias = node[position], node.optional(position + 1)
        if not all(match_lengths(each.shape[0], experts) for each in (weights, bias) if each):
            raise Error(f"the weights and the bias of each layer must be for {experts} experts")
        if gathers:
            weights = weights.op("gather", chosen, axis=0)
            bias = bias and bias.op("gather", chosen, axis=0)
        y = matmul(rows.to(x.dtype), weights.move_axis(-1, -2), x.dtype.computed)
        return y + bias.to(y.dtype).reshape(*bias.shape[:-1], 1, -1) if bias else y

    rows = x.reshape(tokens, 1, 1, width) if gathers else x
    inner = _activate(node, apply_layer(rows, 2), node.optional(6) and apply_layer(rows, 6))
    y = apply_layer(inner, 4)
    if not gathers:
        own = chosen * tokens + node.builder.iota((tokens, 1), 0, i64)
        y = y.reshape(experts * tokens, width).op("gather", own, axis=0)
    mixed = y.reshape(tokens, count, width) * shares.reshape(tokens, count, 1)
    return mixed.reduce("sum", [1]).to(x.dtype).reshape(*node[0].shape)

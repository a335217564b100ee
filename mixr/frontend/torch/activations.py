"""These importers handle the activations, in the forms that ONNX's take, so that both fuse alike."""

import math
from collections.abc import Callable

from mixr.frontend.builder.formulas import elu, hard_sigmoid, softplus
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports

GELU_CUBIC = 0.044715


def _softplus(x: Tensor, node: Node) -> Tensor:
    beta = node.make(node["beta"], x.dtype)
    scaled = x if beta.data == 1 else x * beta
    smooth = softplus(scaled) if beta.data == 1 else softplus(scaled) / beta
    return (scaled > node["threshold"]).select(x, smooth)


def _elu(x: Tensor, node: Node) -> Tensor:
    if node["input_scale"] == 1:
        y = elu(x, node["alpha"])
    else:
        y = (x > 0).select(x, (x * node["input_scale"]).op("expm1") * node["alpha"])
    return y if node["scale"] == 1 else y * node["scale"]


FORMULAS: dict[str, Callable[[Tensor, Node], Tensor]] = {
    "elu": _elu,
    "hardsigmoid": lambda x, _: hard_sigmoid(x, 1 / 6, 0.5),
    "hardswish": lambda x, _: x * hard_sigmoid(x, 1 / 6, 0.5),
    "leaky_relu": lambda x, node: (x < 0).select(x * node.make(node[1], x.dtype), x),
    "mish": lambda x, _: x * softplus(x).op("tanh"),
    "softplus": _softplus,
}

imports(" ".join(FORMULAS))(lambda node: FORMULAS[node.name](widen_to_f32(node[0]), node))
imports("relu")(lambda node: node[0].op("relu"))


@imports("silu")
def _silu(node: Node) -> Tensor:
    x = node.widen_unless_fused(node[0])
    return x * x.op("sigmoid")


@imports("gelu")
def _gelu(node: Node) -> Tensor:
    x = node.widen_unless_fused(node[0])
    if node["approximate"] == "tanh":
        step = ((x + x.op("pow", 3) * GELU_CUBIC) * math.sqrt(2 / math.pi)).op("tanh")
    else:
        step = (x / math.sqrt(2)).op("erf")
    return x * 0.5 * (1 + step)

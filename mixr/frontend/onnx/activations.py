"""These importers decompose ONNX's activation functions.

An activation with float attributes takes 16-bit floats to f32, and rounds once at the end. ONNX's
function bodies instead cast the attributes to the input's type, so that `HardSigmoid` misses its
zero in f16, and a bias of 1.5 is 1 for integers.
"""

import math
from collections.abc import Callable, Mapping

from mixr.dtypes import f64, i64
from mixr.frontend.builder.formulas import elu, hard_sigmoid, softplus
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports, rounds_each_step
from mixr.support.errors import Error

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _celu(x: Tensor, alpha: float) -> Tensor:
    return (x < 0).select((x / alpha).op("expm1") * alpha, x)


FORMULAS: dict[str, Callable[[Tensor, Node], Tensor]] = {
    "Celu": lambda x, node: _celu(x, node.get("alpha", 1.0)),
    "Elu": lambda x, node: elu(x, node.get("alpha", 1.0)),
    "HardSigmoid": lambda x, node: hard_sigmoid(x, node.get("alpha", 0.2), node.get("beta", 0.5)),
    "HardSwish": lambda x, _: x * hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, node: (x < 0).select(x * node.get("alpha", 0.01), x),
    "Mish": lambda x, _: x * softplus(x).op("tanh"),
    "Selu": lambda x, node: elu(x, node.get("alpha", SELU_ALPHA)) * node.get("gamma", SELU_GAMMA),
    "Softsign": lambda x, _: x / (1 + x.op("abs")),
    "ThresholdedRelu": lambda x, node: (x > node.get("alpha", 1.0)).select(x, 0),
}


@imports(*FORMULAS)
def _activation(node: Node) -> Tensor:
    return FORMULAS[node.op_type](widen_to_f32(node[0]), node).to(node[0].dtype)


imports("PRelu")(lambda node: (node[0] < 0).select(node[0] * node[1], node[0]))


def widen_unless_fused(node: Node) -> Tensor:
    """Return the input, widened to f32 only if the steps after it would each be rounded.

    A 16-bit type selects a chip's fast instructions, so it is worth keeping.
    """
    if rounds_each_step(node.inputs, node.feeds_discontinuity):
        return widen_to_f32(node[0])
    return node[0]


imports("Softplus")(lambda node: softplus(widen_unless_fused(node)).to(node[0].dtype))


@imports("Swish")
def _swish(node: Node) -> Tensor:
    alpha = node.get("alpha", 1.0)
    x = widen_unless_fused(node) if alpha == 1 else widen_to_f32(node[0])
    scaled = x if alpha == 1 else x * alpha
    return (x * scaled.op("sigmoid")).to(node[0].dtype)


@imports("Shrink")
def _shrink(node: Node) -> Tensor:
    x, threshold, bias = node[0], node.get("lambd", 0.5), node.get("bias", 0.0)
    wide = widen_to_f32(x) if x.dtype.is_float else x.to(f64)

    def add(amount: float) -> Tensor:
        if x.dtype.is_float:
            return wide + amount
        # The sum truncates toward zero. It is made in integers, since f64 cannot hold every i64.
        below = x.to(i64) + math.floor(amount)
        return (below + (wide < -amount).to(i64)) if amount % 1 else below

    shrunk = (wide < -threshold).select(add(bias), (wide > threshold).select(add(-bias), 0))
    return shrunk.to(x.dtype)


def make_activation(
    node: Node, name: str, settings: Mapping[str, float]
) -> Callable[[Tensor], Tensor]:
    """Return the activation that another operator names in an attribute, in any case of letters."""
    alpha, beta = settings.get("alpha", 1.0), settings.get("beta", 0.0)
    if name.lower() == "affine":
        return lambda x: x * alpha + beta
    if name.lower() == "scaledtanh":
        return lambda x: (x * beta).op("tanh") * alpha
    for op_type in *FORMULAS, "Clip", "Relu", "Sigmoid", "Softplus", "Tanh":
        if op_type.lower() == name.lower():
            return lambda x: node.import_as(op_type, [x], **settings)
    raise Error(f"the activation '{name}' is not supported")

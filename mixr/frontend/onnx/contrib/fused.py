"""These operators are a norm, a product or an activation, fused with its neighbours."""

import math

from mixr.dtypes import f32, i32
from mixr.frontend.builder.norms import divide_by_rms, standardize
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.activations import make_activation, widen_unless_fused
from mixr.frontend.onnx.convolutions import convolution
from mixr.frontend.onnx.nodes import Node, find_accumulator_type, imports_contrib

WINDOW_ATTRIBUTES = "auto_pad dilations group kernel_shape pads strides"


def _add_given(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other.to(x.dtype) for other in others if other), x)


@imports_contrib("SkipLayerNormalization", inputs=5, attributes="epsilon")
def _skip_layer_norm(node: Node) -> list[Tensor]:
    dtype, total = node[0].dtype, _add_given(widen_to_f32(node[0]), node[1], node.optional(4))
    y, mean, inverse = standardize(total, [-1], node.get("epsilon", 1e-12))
    y = _add_given(y * node[2].to(y.dtype), node.optional(3))
    return [y.to(dtype), mean.to(f32), inverse.to(f32), total.to(dtype)]


@imports_contrib("SkipSimplifiedLayerNormalization", inputs=4, attributes="epsilon")
def _skip_rms_norm(node: Node) -> list[Tensor]:
    dtype, total = node[0].dtype, _add_given(widen_to_f32(node[0]), node[1], node.optional(3))
    y, inverse = divide_by_rms(total, [-1], node.get("epsilon", 1e-12))
    mean = node.builder.constant(0, f32).broadcast(inverse.shape)
    return [(y * node[2].to(y.dtype)).to(dtype), mean, inverse.to(f32), total.to(dtype)]


@imports_contrib("EmbedLayerNormalization", inputs=9, attributes="epsilon mask_index_type")
def embed_and_normalize(node: Node) -> list[Tensor]:
    ids, words = node.get_shaped(0, "ids", None, None), node[2]
    batch, tokens = ids.shape
    mask = node.optional(7) and node.get_shaped(7, "mask", batch, tokens)
    given = node.optional(8)
    positions = node[3].op("gather", given, axis=0) if given else node[3].take_run(0, 0, tokens)
    segments = node.optional(1) and node[4].op("gather", node[1], axis=0)
    total = _add_given(widen_to_f32(words.op("gather", ids, axis=0)), positions, segments)
    y, _, _ = standardize(total, [2], node.get("epsilon", 1e-12))
    y = _add_given(y * node[5].to(y.dtype), node[6])
    seen = mask.equals(1) if mask else node.builder.constant(0, i32).broadcast((batch, 1))
    return [y.to(words.dtype), seen.to(i32).reduce("sum", [1], keep=False), total.to(words.dtype)]


def _apply_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * ((x * math.sqrt(0.5)).op("erf") + 1)


def apply_fast_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("tanh") + 1)


@imports_contrib("Gelu", "BiasGelu", "FastGelu", inputs=2)
def _gelu(node: Node) -> Tensor:
    bias = node[1] if node.op_type == "BiasGelu" else node.optional(1)
    x = _add_given(widen_unless_fused(node), bias)
    return (apply_fast_gelu if node.op_type == "FastGelu" else _apply_gelu)(x).to(node[0].dtype)


@imports_contrib("QuickGelu", inputs=1, attributes="alpha")
def _quick_gelu(node: Node) -> Tensor:
    return node.import_as("Swish", [node[0]], alpha=node.get("alpha", 1.702))


@imports_contrib("BiasSplitGelu", inputs=2)
def _bias_split_gelu(node: Node) -> Tensor:
    x = _add_given(widen_unless_fused(node), node[1])
    half = x.shape[-1] // 2
    value, gate = (x.take_run(x.rank - 1, start, half) for start in (0, half))
    return (value * _apply_gelu(gate)).to(node[0].dtype)


@imports_contrib("GemmFastGelu", inputs=3)
def _gemm_fast_gelu(node: Node) -> Tensor:
    product = matmul(node[0], node[1], node[0].dtype.computed)
    return apply_fast_gelu(_add_given(product, node.optional(2))).to(node[0].dtype)


@imports_contrib(
    "FusedMatMul",
    "TransposeMatMul",
    inputs=2,
    attributes="alpha transA transB transBatchA transBatchB",
)
def _fused_matmul(node: Node) -> Tensor:
    def arrange(x: Tensor, letter: str) -> Tensor:
        x = x.move_axis(0, -2) if node.get(f"transBatch{letter}") else x
        return x.move_axis(-1, -2) if node.get(f"trans{letter}") and x.rank > 1 else x

    a, b, alpha = arrange(node[0], "A"), arrange(node[1], "B"), node.get("alpha", 1.0)
    return matmul(a, b) if alpha == 1 else (matmul(a, b, a.dtype.computed) * alpha).to(a.dtype)


@imports_contrib(
    "FusedGemm",
    inputs=3,
    attributes="activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
)
def _fused_gemm(node: Node) -> Tensor:
    own = {key.removeprefix("activation_"): x for key, x in node.attributes.items() if "_" in key}
    product = node.import_as("Gemm", node.inputs, **node.attributes)
    return make_activation(node, node.require("activation"), own)(product)


@imports_contrib(
    "FusedConv", inputs=4, attributes=f"activation activation_params {WINDOW_ATTRIBUTES}"
)
def _fused_convolution(node: Node) -> Tensor:
    y = convolution(node, node[0], node[1], node.optional(2), find_accumulator_type(node))
    y = _add_given(y, node.optional(3))
    if name := node.get("activation"):
        keys = ("min", "max") if name == "Clip" else ("alpha", "beta")
        y = make_activation(node, name, dict(zip(keys, node.get("activation_params", []))))(y)
    return y.to(node[0].dtype)

"""These importers handle the random operators. A node without a seed has the seed 0."""

from mixr.algebra import sizes
from mixr.dtypes import DType, f32, i1
from mixr.frontend.builder.noise import draw_classes, draw_normal, draw_uniform
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import Node, imports, require_constant
from mixr.support.errors import Error


def _read_type(node: Node, default: DType) -> DType:
    return dtype_for(node.get("dtype")) if "dtype" in node.attributes else default


@imports("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: Node) -> Tensor:
    if node.op_type.endswith("Like"):
        shape, dtype = node[0].shape, _read_type(node, node[0].dtype)
    else:
        shape, dtype = tuple(node.require("shape")), _read_type(node, f32)
    if not dtype.is_float or any(sizes.is_below(n, 0) for n in shape):
        raise Error(f"it cannot draw {dtype.numpy} in the shape {shape}")
    if 0 in shape:
        return node.builder.make_empty(shape, dtype)
    if "Normal" in node.op_type:
        drawn = draw_normal(node.builder, shape, dtype, node.get("seed", 0.0))
        return (drawn * node.get("scale", 1.0) + node.get("mean", 0.0)).to(dtype)
    drawn, low = (
        draw_uniform(node.builder, shape, dtype, node.get("seed", 0.0)),
        node.get("low", 0.0),
    )
    return (drawn * (node.get("high", 1.0) - low) + low).to(dtype)


@imports("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    chance = widen_to_f32(node[0])
    drawn = draw_uniform(node.builder, chance.shape, chance.dtype, node.get("seed", 0.0))
    return (drawn < chance).to(_read_type(node, node[0].dtype))


@imports("Multinomial")
def _multinomial(node: Node) -> Tensor:
    logits = node.get_shaped(0, "input", None, None)
    classes = draw_classes(logits, node.count("sample_size", 1), node.get("seed", 0.0))
    return classes.to(dtype_for(node.get("dtype", 6)))


@imports("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    x, training = node[0], node.optional(2)
    if not training or not require_constant(training).any():
        mask = node.builder.constant(1, i1 if node.opset >= 10 else x.dtype)
        return [x, mask.broadcast(x.shape)]
    wide = widen_to_f32(x)
    ratio = (node.optional(1) or wide.like(0.5)).to(wide.dtype)
    is_kept = draw_uniform(node.builder, x.shape, wide.dtype, node.get("seed", 0)) >= ratio
    return [is_kept.select(wide / (1 - ratio), 0).to(x.dtype), is_kept]

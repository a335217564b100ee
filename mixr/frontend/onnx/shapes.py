"""These importers handle the operators that make constants, change shapes, pad or resize."""

import itertools
import math
from fractions import Fraction

import numpy as np
from xdsl.dialects.builtin import FloatAttr
from xdsl.dialects.builtin import f32 as single

from mixr.dtypes import f32, i64
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import IMPORTERS, Node, imports, require_constant
from mixr.frontend.onnx.tensors import Tensor, arange, broadcast_shapes, check_table_size
from mixr.support.errors import Error

IMPORTERS.update(
    Size=lambda node: node.builder.constant(node[0].count, i64),
    Shape=lambda node: node.builder.constant(
        node[0].shape[node.get("start", 0) : node.get("end")], i64
    ),
    Transpose=lambda node: node[0].transpose(*node.get("perm", reversed(range(node[0].rank)))),
    Expand=lambda node: node[0].broadcast(
        broadcast_shapes(node[0].shape, node.get_list("shape", 1) or [])
    ),
)


@imports("Concat")
def _concat(node: Node) -> Tensor:
    # Some exporters pass an empty tensor of another rank.
    parts = [x for x in node.tensors if x.count] or node.tensors
    return (
        parts[0] if len(parts) == 1 else node.builder.op("concat", *parts, axis=node.get("axis", 1))
    )


@imports("Constant")
def _constant(node: Node) -> Tensor:
    for name, value in node.attributes.items():
        if name == "value":
            return node.builder.constant(value)
        if name in ("value_float", "value_floats"):
            return node.builder.constant(value, f32)
        if name in ("value_int", "value_ints"):
            return node.builder.constant(value, i64)
    raise Error("only dense numbers are supported")


@imports("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = node.builder.constant(node.get("value", np.float32(0)).reshape(()))
    return value.broadcast(node.get_list("shape", 0) or [])


@imports("Range")
def _range(node: Node) -> Tensor:
    dtype = node[0].dtype
    wide = np.float64 if dtype.is_float else np.int64
    start, limit, delta = (require_constant(x).astype(wide).item() for x in node.tensors)
    if dtype.is_float:
        count = math.ceil((limit - start) / delta)
    else:
        count = math.ceil(Fraction(int(limit - start), int(delta)))
    return node.builder.constant(start + arange(max(count, 0)) * delta, dtype)


@imports("EyeLike")
def _eye_like(node: Node) -> Tensor:
    x = node[0]
    dtype = dtype_for(node.get("dtype")) if node.get("dtype") else x.dtype
    return (x.iota(1) - x.iota(0)).equals(node.get("k", 0)).to(dtype)


@imports("Reshape")
def _reshape(node: Node) -> Tensor:
    x, dims = node[0], node.get_list("shape", 1) or []
    return x.reshape(
        *(x.shape[i] if n == 0 and not node.get("allowzero") else n for i, n in enumerate(dims))
    )


@imports("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@imports("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, given = node[0], node.get_list("axes", 1)
    if given is None:
        axes = [i for i, n in enumerate(x.shape) if n == 1]
    else:
        axes = list(map(x.normalize_axis, given))
    return x.reshape(*(n for i, n in enumerate(x.shape) if i not in axes))


@imports("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, given = node[0], node.get_list("axes", 1) or []
    axes, lengths = {x.normalize_axis(axis, len(given)) for axis in given}, iter(x.shape)
    if len(axes) < len(given):
        raise Error(f"it names an axis twice in {given}")
    return x.reshape(*(1 if i in axes else next(lengths) for i in range(x.rank + len(axes))))


@imports("Slice")
def _slice(node: Node) -> Tensor:
    x = node[0]
    starts = node.get_list("starts", 1) or []
    ends = node.get_list("ends", 2) or []
    axes = node.get_list("axes", 3) or range(len(starts))
    steps = node.get_list("steps", 4) or itertools.repeat(1)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        axis = x.normalize_axis(axis)
        length = x.shape[axis]
        x = x.take(axis, range(length)[max(start, -length) : end : step])
    return x


@imports("Split")
def _split(node: Node) -> list[Tensor]:
    x, parts = node[0], len(node.outputs)
    axis = x.normalize_axis(node.get("axis", 0))
    length = x.shape[axis]
    sizes = node.get_list("split", 1) or [-(-length // parts)] * parts
    if node.get_list("split", 1) and sum(sizes) != length:
        raise Error(f"the parts {sizes} do not add up to the length {length}")
    ends = list(itertools.accumulate(sizes, initial=0))
    return [x.take(axis, range(length)[start:end]) for start, end in itertools.pairwise(ends)]


@imports("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node[0], node.get_list("repeats", 1) or []
    spaced = x.reshape(*(m for n in x.shape for m in (1, n)))
    repeated = spaced.broadcast([m for pair in zip(repeats, x.shape, strict=True) for m in pair])
    return repeated.reshape(*(r * n for r, n in zip(repeats, x.shape)))


@imports("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    (n, c, h, w), b = node[0].shape, node.require("blocksize")
    if node.get("mode", "DCR") == "DCR":
        blocks = node[0].reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = node[0].reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@imports("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (n, c, h, w), b = node[0].shape, node.require("blocksize")
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return (
        node[0]
        .reshape(n, c, h // b, b, w // b, b)
        .transpose(*order)
        .reshape(n, c * b * b, h // b, w // b)
    )


@imports("Pad")
def _pad(node: Node) -> Tensor:
    x, given, mode = node[0], node.get_list("pads", 1) or [], node.get("mode", "constant")
    axes = [x.normalize_axis(axis) for axis in node.get_list("axes", 3) or range(x.rank)]
    if len(given) != 2 * len(axes) or mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"cannot pad {len(axes)} axes by {given} in the mode '{mode}'")
    for axis, low, high in zip(axes, given, given[len(axes) :]):
        length, pads = x.shape[axis], [0] * (2 * x.rank)
        pads[axis], pads[x.rank + axis] = sides = max(low, 0), max(high, 0)
        if mode != "constant":
            check_table_size(length + sum(sides))
            kept = arange(length)[max(-low, 0) : max(length + min(high, 0), 0)]
            if low or high:
                x = x.take(axis, np.pad(kept, sides, mode))
            continue
        if any(sides):
            x = x.op("pad", node.optional(2) or node.get("value", 0), pads=pads)
        x = x.take(axis, range(max(-low, 0), x.shape[axis] + min(high, 0)))
    return x


@imports("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, attributes = node[0], dict(node.attributes)
    if node.op_type == "Upsample" or node.opset < 11:
        return _resize_before_opset_11(
            x, node.get("mode", "nearest"), node.get_list("scales", max(1, len(node.inputs) - 1))
        )
    if (given := node.optional(2)) and given.count and given.dtype is not f32:
        raise Error(f"its scales must be float32, but are {given.dtype.numpy}")
    attributes |= {
        "scales": _to_f32_attributes(node.get_list("scales", 2)),
        "sizes": node.get_list("sizes", 3) or None,
    }
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        attributes["roi"] = _to_f32_attributes(node.get_list("roi", 1))
    return x.op("resize", shape=(), **attributes)


def _resize_before_opset_11(x: Tensor, mode: str, scales: list[float] | None) -> Tensor:
    """Import the old form. As in onnxruntime, nearest rounds up along an axis that shrinks."""
    attributes = {
        "mode": mode.replace("bilinear", "linear"),
        "coordinate_transformation_mode": "asymmetric",
    }
    if mode == "nearest" and scales and min(scales) < 1:
        shrunk = _to_f32_attributes([min(scale, 1) for scale in scales])
        x = x.op("resize", shape=(), scales=shrunk, nearest_mode="ceil", **attributes)
        scales = [max(scale, 1) for scale in scales]
        if max(scales) == 1:
            return x
    return x.op(
        "resize", shape=(), scales=_to_f32_attributes(scales), nearest_mode="floor", **attributes
    )


def _to_f32_attributes(numbers: list[float] | None) -> list[FloatAttr] | None:
    return [FloatAttr(float(np.float32(n)), single) for n in numbers] if numbers else None

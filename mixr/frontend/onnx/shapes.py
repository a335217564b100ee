"""These importers handle the operators that make constants, change shapes or resize."""

import math

import numpy as np
from xdsl.dialects.builtin import FloatAttr
from xdsl.dialects.builtin import f32 as single

from mixr.algebra import sizes
from mixr.dtypes import f32, f64, i64
from mixr.frontend.builder.data_sizes import is_data, read_sizes
from mixr.frontend.builder.lengths import broadcast_shapes, match_shapes
from mixr.frontend.builder.slices import tile
from mixr.frontend.builder.tensors import Tensor, arange
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import IMPORTERS, Node, imports, require_constant, require_sizes
from mixr.support.errors import Error

ROUNDED_DIVISOR, DRIFT_MARGIN = 2**20, 1000
"""A quotient by so much is only rounding if it stays 0 up to so many times the typical sizes."""

IMPORTERS.update(
    Size=lambda node: node.builder.list_sizes(node[0].count),
    Shape=lambda node: node.builder.list_sizes(
        node[0].shape[node.get("start", 0) : node.get("end")]
    ),
    Transpose=lambda node: node[0].transpose(*node.get("perm", reversed(range(node[0].rank)))),
    Expand=lambda node: node[0].broadcast(
        broadcast_shapes(node[0].shape, node.assumptions.allow_zero(node.get_sizes("shape", 1)))
    ),
)


@imports("Concat")
def _concat(node: Node) -> Tensor:
    # Some exporters pass an empty tensor of another rank.
    parts = [x for x in node.tensors if not x.is_empty] or node.tensors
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
    return value.broadcast(node.assumptions.allow_zero(node.get_sizes("shape", 0, is_count=True)))


@imports("Range")
def _range(node: Node) -> Tensor:
    dtype = node[0].dtype
    if any(map(is_data, node.tensors)):
        return _count_by_data(node)
    if not dtype.is_float:
        (start,), (limit,), (delta,) = map(require_sizes, node.tensors)
        return _count_up(node, start, _clamp_count(node, -((start - limit) // delta)), delta).to(
            dtype
        )
    if all(x.elements is None for x in node.tensors):
        start, limit, delta = (require_constant(x).astype(np.float64).item() for x in node.tensors)
        count = math.ceil((limit - start) / delta)
        return node.builder.constant(start + arange(max(count, 0)) * delta, dtype)
    start, limit, delta = (x.to(f64).reshape() for x in node.tensors)
    (count,) = require_sizes(((limit - start) / delta).op("ceil").to(i64))
    steps = _count_up(node, 0, _clamp_count(node, count), 1)
    if all(x.data is not None and x.data == int(x.data) for x in (start, delta)):
        return (start.to(i64) + steps * delta.to(i64)).to(dtype)
    return (start + steps.to(f64) * delta).to(dtype)


def _count_by_data(node: Node) -> Tensor:
    wide = f64 if node[0].dtype.is_float else i64
    start, limit, delta = (x.to(wide).reshape() for x in node.tensors)
    span = limit if start.data == 0 else limit - start
    if delta.data != 1 or wide is f64:
        span = (span.to(f64) / delta.to(f64)).op("ceil").to(i64)
    (count,) = read_sizes(span.op("max", 0))
    steps = _count_up(node, 0, count, 1).to(wide)
    steps = steps if delta.data == 1 else steps * delta
    return (steps if start.data == 0 else steps + start).to(node[0].dtype)


def _clamp_count(node: Node, count: int) -> int:
    if node.assumptions.is_from_data(count):
        return sizes.maximum(count, 0)
    return 0 if node.assumptions.proves(-count) else count


def _count_up(node: Node, start: int, count: int, delta: int) -> Tensor:
    if not sizes.is_symbolic(start, count, delta):
        return node.builder.constant(start + arange(count) * delta, i64)
    if sizes.is_symbolic(count):
        steps = node.builder.iota([count], 0, i64)
    else:
        steps = node.builder.constant(arange(count), i64)
    steps = steps if delta == 1 else steps * delta
    return steps if start == 0 else steps + start


@imports("EyeLike")
def _eye_like(node: Node) -> Tensor:
    x = node[0]
    dtype = dtype_for(node.get("dtype")) if node.get("dtype") else x.dtype
    return (x.iota(1) - x.iota(0)).equals(node.get("k", 0)).to(dtype)


@imports("Reshape")
def _reshape(node: Node) -> Tensor:
    x, dims = node[0], node.get_sizes("shape", 1)
    if x.builder.has_symbols and not node.get("allowzero"):
        # A size that turned out to be 0 would copy the input's length. From data, it just leaves no elements.
        moved = (
            n for i, n in enumerate(dims) if sizes.is_symbolic(n) and n not in x.shape[i : i + 1]
        )
        node.assumptions.assume(*(n - 1 for n in moved if not node.assumptions.is_from_data(n)))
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
        for n in filter(sizes.is_symbolic, x.shape):
            node.assumptions.assume(abs(n - 1) - 1 if node.assumptions.is_from_data(n) else n - 2)
    else:
        axes = list(map(x.normalize_axis, given))
        match_shapes([x.shape[axis] for axis in axes], [1] * len(axes))
    return x.reshape(*(n for i, n in enumerate(x.shape) if i not in axes))


@imports("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, given = node[0], node.get_list("axes", 1) or []
    axes, lengths = {x.normalize_axis(axis, len(given)) for axis in given}, iter(x.shape)
    if len(axes) < len(given):
        raise Error(f"it names an axis twice in {given}")
    return x.reshape(*(1 if i in axes else next(lengths) for i in range(x.rank + len(axes))))


@imports("Tile")
def _tile(node: Node) -> Tensor:
    return tile(node[0], node.get_sizes("repeats", 1, is_count=True))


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


@imports("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, attributes = node[0], dict(node.attributes)
    if node.op_type == "Upsample" or node.opset < 11:
        return _resize_before_opset_11(
            x, node.get("mode", "nearest"), node.get_list("scales", max(1, len(node.inputs) - 1))
        )
    if (given := node.optional(2)) and not given.is_empty and given.dtype is not f32:
        raise Error(f"its scales must be float32, but are {given.dtype.numpy}")
    attributes |= {
        "scales": _to_f32_attributes(node.get_list("scales", 2)),
        "sizes": [*map(sizes.as_length, node.get_sizes("sizes", 3))] or None,
    }
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        attributes["roi"] = _to_f32_attributes(node.get_list("roi", 1))
    return _drop_drift(x.op("resize", shape=(), **attributes))


def _drop_drift(x: Tensor) -> Tensor:
    """Simplify the lengths of a resize whose scale is rounded up, as 1/300 is in f32.

    600*n then shrinks to 2*n + (13*n floordiv 2^28). Each call checks that such a quotient is 0.
    """
    assumptions = x.builder.assumptions
    for axis, length in enumerate(map(sizes.drop_assumptions, x.shape)):
        for atom in sizes.walk_atoms(length):
            if isinstance(atom, sizes.Floor) and sizes.is_at_most(ROUNDED_DIVISOR, atom.args[1]):
                dividend, divisor = atom.args
                if DRIFT_MARGIN * assumptions.estimate(dividend) < assumptions.estimate(divisor):
                    assumptions.assume(divisor - 1 - dividend)
                    x = x.take_run(axis, 0, length := length - dividend // divisor)
    return x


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

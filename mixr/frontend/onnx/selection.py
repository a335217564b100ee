"""These importers handle the operators whose results have as many elements as their data decide."""

import math

from mixr.algebra import sizes
from mixr.dtypes import i1, i64
from mixr.frontend.builder.selection import find_true, find_unique, unravel
from mixr.frontend.builder.suppression import suppress_boxes
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error


@imports("NonZero")
def _non_zero(node: Node) -> Tensor:
    """As in onnxruntime, a scalar counts as a vector."""
    return unravel(find_true(node[0].to(i1)), node[0].shape or (1,), 0)


def _read_axis(node: Node) -> tuple[Tensor, int]:
    """Return the first input and its axis. Without an axis, the input is flattened."""
    x, axis = node[0], node.get("axis")
    return (x.reshape(x.count), 0) if axis is None else (x, x.normalize_axis(axis))


@imports("Compress")
def _compress(node: Node) -> Tensor:
    (x, axis), condition = _read_axis(node), node.get_shaped(1, "condition", None).to(i1)
    length = node.assumptions.minimum(condition.count, x.shape[axis])
    return x.op("gather", find_true(condition.take_run(0, 0, length)), axis=axis)


@imports("Unique")
def _unique(node: Node) -> list[Tensor]:
    x, axis = _read_axis(node)
    moved = x.move_axis(axis, 0)
    rows = moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))
    firsts, kinds, counts = find_unique(rows, bool(node.get("sorted", 1)))
    return [x.op("gather", firsts, axis=axis), firsts, kinds, counts]


def _read_scalar(node: Node, position: int, name: str) -> Tensor | None:
    if (x := node.optional(position)) is None or x.is_empty:
        return None
    if x.count != 1:
        raise Error(f"its {name} must be one number, but has the shape {x.shape}")
    return x.reshape()


@imports("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes = widen_to_f32(node.get_shaped(0, "boxes", None, None, 4))
    scores = widen_to_f32(node.get_shaped(1, "scores", boxes.shape[0], None, boxes.shape[1]))
    names = "count of boxes", "threshold of overlap", "threshold of scores"
    most, overlap, least = (_read_scalar(node, 2 + i, name) for i, name in enumerate(names))
    if not boxes.dtype.is_float or not scores.dtype.is_float:
        raise Error("its boxes and its scores must be floats")
    if (form := node.get("center_point_box", 0)) not in (0, 1):
        raise Error(f"its center_point_box must be 0 or 1, but is {form}")
    if overlap and overlap.data is not None and not 0 <= overlap.data <= 1:
        raise Error(f"its threshold of overlap must be from 0 to 1, but is {overlap.data}")
    if most is None or any(sizes.is_at_most(n, 0) for n in scores.shape):
        return node.builder.make_empty((0, 3), i64)
    a, b, c, d = (boxes.take_run(2, i, 1).reshape(*boxes.shape[:2]) for i in range(4))
    if form:
        corners = [b - d / 2, a - c / 2, b + d / 2, a + c / 2]
    else:
        corners = [a.op("min", c), b.op("min", d), a.op("max", c), b.op("max", d)]
    is_candidate = scores > least.to(scores.dtype) if least else ~scores.is_nan()
    threshold = overlap.to(boxes.dtype) if overlap else boxes.like(0)
    return suppress_boxes(corners, scores, is_candidate, most.to(i64), threshold)

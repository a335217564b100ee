"""These importers handle the operators that cut or extend an axis: Slice, Split and Pad."""

import itertools
from typing import Any

from mixr.dtypes import i64
from mixr.frontend.builder.assumptions import ENDLESS
from mixr.frontend.builder.data_sizes import (
    Unread,
    check_sizes,
    has_data_sizes,
    read_sizes,
    trace_sizes,
)
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.slices import pad_axis, slice_axis
from mixr.frontend.builder.tensors import Tensor
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error


@imports("Slice")
def _slice(node: Node) -> Tensor:
    x, axes, steps = node[0], node.get_list("axes", 3), node.get_list("steps", 4)
    starts, ends = _read_bounds(node, "starts", 1), _read_bounds(node, "ends", 2)
    for axis, start, end, step in zip(
        axes or itertools.count(), starts, ends, steps or itertools.repeat(1)
    ):
        cut = _slice_by_data if Unread in (type(start), type(end)) else slice_axis
        x = cut(x, x.normalize_axis(axis), start, end, step)
    return x


def _read_bounds(node: Node, name: str, position: int) -> list[Any]:
    given = node.optional(position)
    if given and has_data_sizes(given):
        return trace_sizes(given)
    return node.get_sizes(name, position)


def _slice_by_data(x: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    """Clamp the bounds in a kernel, since their signs are unknown. The host reads only the count."""
    builder, is_back = x.builder, step < 0
    length = builder.list_sizes([x.shape[axis]])

    def clamp(bound: Any, least: int) -> Tensor:
        at = bound.take(builder) if isinstance(bound, Unread) else builder.list_sizes([bound])
        return (at < 0).select(at + length, at).op("max", least).op("min", length - int(is_back))

    if step == 0:
        raise Error("its step is 0")
    first, last = clamp(start, 0), clamp(end, -is_back)
    distance = (first - last if is_back else last - first).op("max", 0)
    found = (
        distance
        if abs(step) == 1
        else (distance - 1 + min(abs(step), ENDLESS)) / min(abs(step), ENDLESS)
    )
    if isinstance(end, Unread) and end.follows == start and step == 1:
        check_sizes(found, [count := 1])  # As a symbol, this length would not broadcast.
    else:
        (count,) = read_sizes(found)
    if start == 0 and step == 1 and builder.assumptions.may_refine(count):
        return x.take_run(axis, 0, count)
    return x.op("gather", builder.iota([count], 0, i64) * step + first, axis=axis)


@imports("Split")
def _split(node: Node) -> list[Tensor]:
    x, parts, given = node[0], len(node.outputs), node.get_sizes("split", 1)
    axis = x.normalize_axis(node.get("axis", 0))
    length = x.shape[axis]
    if given and not match_lengths(sum(given), length):
        raise Error(f"the parts {given} do not add up to the length {length}")
    ends = list(itertools.accumulate(given or [-(-length // parts)] * (parts - 1), initial=0))
    ends = ends if given else [*ends, length]
    return [slice_axis(x, axis, start, end) for start, end in itertools.pairwise(ends)]


@imports("Pad")
def _pad(node: Node) -> Tensor:
    x, given, mode = node[0], node.get_sizes("pads", 1), node.get("mode", "constant")
    axes = [x.normalize_axis(axis) for axis in node.get_list("axes", 3) or range(x.rank)]
    if len(given) != 2 * len(axes) or mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"cannot pad {len(axes)} axes by {given} in the mode '{mode}'")
    for axis, low, high in zip(axes, given, given[len(axes) :]):
        x = pad_axis(x, axis, low, high, mode, node.optional(2) or node.get("value", 0))
    return x

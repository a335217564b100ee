"""These importers handle sequences whose length is known, and optionals. Neither reaches the IR."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.dialects import migraphx as mx
from mixr.dtypes import i1
from mixr.frontend.builder.data_sizes import is_data
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.tensors import Tensor, TensorBuilder, stack
from mixr.frontend.onnx.nodes import Node, imports, require_constant, require_sizes
from mixr.support import limits
from mixr.support.errors import Error

TAKE_CONTAINERS = {
    "ConcatFromSequence", "Identity", "Loop", "Optional", "OptionalGetElement", "OptionalHasElement",
    "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap",
}  # fmt: skip


class Joined(NamedTuple):
    """A loop of so many trips made items of different lengths, and `rows` has them joined along an axis."""

    axis: int
    trips: int | None


@dataclass(eq=False)
class Container(Tensor):
    """A sequence, or an empty optional, passes between nodes in the place of a tensor.

    An optional that has an element is that element itself.
    """

    items: Sequence[Tensor] | None = None
    rows: Tensor | None = None
    """A sequence of any length is the slices of this tensor's first axis."""
    joined: Joined | None = None

    @staticmethod
    def of_rows(rows: Tensor, joined: Joined | None = None) -> "Container":
        return Container(rows.builder, i1, (), rows=rows, joined=joined)

    @staticmethod
    def of(builder: TensorBuilder, items: Iterable[Tensor] | None) -> "Container":
        return Container(builder, i1, (), items=None if items is None else list(items))


def _read_rows(sequence: Tensor) -> Tensor | None:
    """Return the stack of a sequence's items, if it is kept so."""
    if not isinstance(sequence, Container):
        return None
    if joined := sequence.joined:
        cause = (
            f"its items may differ in length, so they can only be joined along axis {joined.axis}"
        )
        if joined.trips is not None and sizes.is_symbolic(joined.trips):
            raise sizes.refuse(cause, joined.trips)  # With a number, the loop is unrolled.
        raise Error(cause)
    return sequence.rows


def read_items(sequence: Tensor) -> list[Tensor]:
    if rows := _read_rows(sequence):
        limits.LIST_ITEMS.check(count := int(rows.shape[0]), "its sequence")
        return [rows.take_run(0, i, 1).reshape(*rows.shape[1:]) for i in range(count)]
    if not isinstance(sequence, Container) or sequence.items is None:
        raise Error("its first input must be a sequence")
    return list(sequence.items)


def _read_position(node: Node, position: int, count: int, default: int, last: int) -> int:
    given = node.optional(position)
    index = int(require_constant(given).item()) if given else default
    if not -count <= index <= last:
        raise Error(f"the position {index} is out of range for a sequence of {count}")
    return index + count if index < 0 else index


imports("SequenceEmpty", "SequenceConstruct")(lambda node: Container.of(node.builder, node.tensors))


@imports("SequenceLength")
def _count_items(node: Node) -> Tensor:
    rows = _read_rows(node[0])
    return node.builder.list_sizes(rows.shape[0] if rows else len(read_items(node[0])))


def _stack_for_lookup(sequence: Tensor, position: Tensor) -> Tensor | None:
    """Return a sequence's items as rows, if only a call tells which one a position names."""
    if rows := _read_rows(sequence):
        return rows if sizes.is_symbolic(rows.shape[0]) or is_data(position) else None
    items = read_items(sequence)
    is_even = len({(x.shape, x.dtype) for x in items}) == 1
    return stack(items, 0) if is_even and is_data(position) else None


@imports("SequenceAt", "SequenceErase")
def _take_item(node: Node) -> Tensor:
    if node.op_type == "SequenceAt" and (rows := _stack_for_lookup(node[0], node[1])):
        if node[1].is_known:
            index = int(require_constant(node[1]).item())
            node.assumptions.assume(rows.shape[0] - 1 - max(index, -1 - index))
        return rows.op("gather", node[1].reshape(), axis=0)
    items = read_items(node[0])
    item = items.pop(_read_position(node, 1, len(items), -1, len(items) - 1))
    return item if node.op_type == "SequenceAt" else Container.of(node.builder, items)


@imports("SequenceInsert")
def _insert_item(node: Node) -> Tensor:
    items = read_items(node[0])
    items.insert(_read_position(node, 2, len(items), len(items), len(items)), node[1])
    return Container.of(node.builder, items)


def _is_all_ones(x: Tensor) -> bool:
    source = x.builder.value_of(x).owner
    while isinstance(source, mx.ViewOp):
        source = source.input.owner
    return isinstance(source, mx.LiteralOp) and bool((source.array == 1).all())


@imports("SplitToSequence")
def _split_to_sequence(node: Node) -> Tensor:
    x, split = node[0], node.optional(1)
    length = x.shape[axis := x.normalize_axis(node.get("axis", 0))]
    if sizes.is_symbolic(length) and (not split or _is_all_ones(split)):
        if split and split.rank and not match_lengths(split.count, length):
            raise Error(f"its {split.count} parts of 1 do not add up to the length {length}")
        rows = x.move_axis(axis, 0)
        if split or node.get("keepdims", 1):
            rows = rows.reshape(length, *x.shape[:axis], 1, *x.shape[axis + 1 :])
        return Container.of_rows(rows)
    if split and split.rank:
        parts = require_sizes(split)
    else:
        (size,) = require_sizes(split) if split else [1]
        if sizes.is_below(size, 1):
            raise Error(f"it cannot split into parts of {size}")
        limits.LIST_ITEMS.check(count := int((length + size - 1) // size), "its sequence")
        parts = [sizes.minimum(size, length - i * size) for i in range(count)]
    if any(sizes.is_below(n, 0) for n in parts) or not match_lengths(sum(parts), length):
        raise Error(f"the parts {parts} do not add up to the length {length}")
    items, start = list[Tensor](), 0
    for part in parts:
        items.append(x.take_run(axis, start, part))
        start += part
    if not split and not node.get("keepdims", 1):
        items = [item.reshape(*x.shape[:axis], *x.shape[axis + 1 :]) for item in items]
    return Container.of(node.builder, items)


@imports("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Tensor:
    if isinstance(first := node[0], Container) and first.rows and first.joined:
        axis = first.rows.normalize_axis(node.require("axis"), extra=node.get("new_axis", 0))
        if axis == first.joined.axis and not node.get("new_axis"):
            return first.rows
    if rows := _read_rows(first):
        if node.get("new_axis"):
            return rows.move_axis(0, node.require("axis"))
        axis = rows.normalize_axis(node.require("axis"), extra=-1)
        shape = (moved := rows.move_axis(0, axis)).shape
        return moved.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    if not (items := read_items(node[0])):
        raise Error("its sequence is empty")
    if node.get("new_axis"):
        return stack(items, node.require("axis"))
    return node.builder.op("concat", *items, axis=node.require("axis"))


@imports("SequenceMap")
def _sequence_map(node: Node) -> list[Tensor]:
    count = len(read_items(node[0]))
    columns = [read_items(x) if isinstance(x, Container) else [x] * count for x in node.tensors]
    if any(len(column) != count for column in columns):
        raise Error("its sequences have different lengths")
    body = node.require("body")
    rows = [node.import_subgraph(body, row, count - i) for i, row in enumerate(zip(*columns))]
    return [Container.of(node.builder, (row[i] for row in rows)) for i in range(len(body.output))]


def _has_element(x: Tensor | None) -> bool:
    return x is not None and not (isinstance(x, Container) and x.items is None and not x.rows)


imports("Optional")(lambda node: node.optional(0) or Container.of(node.builder, None))
imports("OptionalHasElement")(
    lambda node: node.builder.constant(_has_element(node.optional(0)), i1)
)


@imports("OptionalGetElement")
def _get_element(node: Node) -> Tensor:
    if not _has_element(node[0]):
        raise Error("its optional is empty")
    return node[0]

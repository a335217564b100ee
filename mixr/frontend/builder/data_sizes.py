"""Take sizes from data: the host reads some elements of a small tensor, and each becomes a symbol.

A shape is mostly put together from numbers, known sizes and one or two elements of data. So its ops are
traced first, and only those elements are read, each of them once.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.control import ReadSizesOp
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array
from mixr.dialects.verify_dims import find_sizes
from mixr.dtypes import i64
from mixr.frontend.builder.origins import find_origin
from mixr.frontend.builder.size_folding import MAX_ELEMENTS, fold_sizes, is_open, to_size
from mixr.frontend.builder.tensors import Tensor, TensorBuilder
from mixr.support import limits

TYPICAL_SIZE = 256
MAX_DEPTH = 48
"""A shape is traced back through at most so many ops."""


@dataclass(frozen=True)
class Unread:
    """This is one element of a value, which the host has not read."""

    value: SSAValue
    index: int
    follows: "Unread | None" = field(default=None, compare=False)
    """It is one more than this element."""

    def take(self, builder: TensorBuilder) -> Tensor:
        type = shaped(self.value)
        whole = Tensor(builder, type.dtype, type.shape, value=self.value)
        return whole.reshape(type.count).take_run(0, self.index, 1).to(i64)


def is_data(tensor: Tensor) -> bool:
    """Tell whether a tensor's elements follow from neither constants nor sizes."""
    if tensor.is_known or tensor.elements is not None or tensor.is_empty:
        return False
    origin = find_origin(tensor)
    is_from_data = tensor.builder.assumptions.is_from_data(*origin.lengths)
    return bool(origin.inputs) or origin.is_controlled or is_from_data


def has_data_sizes(tensor: Tensor) -> bool:
    return not tensor.dtype.is_float and not tensor.is_symbolic and is_data(tensor)


def trace_sizes(tensor: Tensor) -> list[Any]:
    """Return a tensor's elements as a flat list of numbers, sizes and `Unread` ones."""
    limits.LIST_ITEMS.check(int(tensor.count), "its list of sizes")
    builder, traced = tensor.builder, dict[SSAValue, Array]()

    def trace(value: SSAValue, depth: int) -> Array:
        if value not in traced:
            op, type = value.owner, shaped(value)
            own = np.array([Unread(value, i) for i in range(type.count)], object).reshape(
                type.shape
            )
            if isinstance(op, mx.DimOp):
                own.fill(op.extreme)
            elif isinstance(op, mx.LiteralOp):
                own = op.array.astype(object)
            elif isinstance(op, mx.TensorOp) and depth < MAX_DEPTH and _is_traceable(op):
                own = _apply(op, [trace(x, depth + 1) for x in op.operands], own, builder)
            known = [builder.memo.get(x, x) if isinstance(x, Unread) else x for x in own.flat]
            traced[value] = np.array(known, object).reshape(type.shape)
        return traced[value]

    return [to_size(x) for x in trace(builder.value_of(tensor), 0).flat]


def _is_traceable(op: mx.TensorOp) -> bool:
    if not op.operands or any(find_sizes(op)):
        return False
    types = *op.inputs, op.type
    return all(not (x.dtype.is_float or x.is_symbolic) and x.count <= MAX_ELEMENTS for x in types)


def _apply(op: mx.TensorOp, operands: list[Array], own: Array, builder: TensorBuilder) -> Array:
    """Return what is known of an op's elements. `own` has each of them as unread."""
    unread = [np.array([isinstance(x, Unread) for x in a.flat]).reshape(a.shape) for a in operands]
    if isinstance(op, mx.GatherOp):
        if unread[1].any() or any(map(is_open, operands[1].flat)):
            return own
        return np.asarray(op.evaluate(operands[0], operands[1].astype(np.int64)), object)
    if isinstance(op, mx.MoveOp):
        return np.asarray(op.evaluate(*operands), object)
    if not isinstance(op, mx.ElementwiseOp):
        return own
    filled = [np.where(mask, np.array(1, object), a) for mask, a in zip(unread, operands)]
    if (folded := fold_sizes(op, filled, builder.assumptions)) is None:
        return own
    spread = np.broadcast_arrays(*operands)
    for at in np.ndindex(own.shape):
        args = [each[at] for each in spread]
        if not (data := [x for x in args if isinstance(x, Unread)]):
            own[at] = folded[at]
        elif isinstance(op, mx.ConvertOp) and op.type.dtype is i64:
            own[at] = data[0]
        elif isinstance(op, mx.AddOp) and 1 in args:
            own[at] = replace(own.item(at), follows=data[0])
    return own


def read_sizes(tensor: Tensor, stem: str = "size", typical: int = TYPICAL_SIZE) -> list[int]:
    """Return an integer tensor's elements as sizes. Each new symbol's name starts with the `stem`."""
    builder, elements = tensor.builder, trace_sizes(tensor)
    if unread := [*dict.fromkeys(x for x in elements if isinstance(x, Unread))]:
        parts = [x.take(builder) for x in unread]
        source = parts[0] if len(parts) == 1 else builder.op("concat", *parts, axis=0)
        origin = find_origin(source)
        defined = [builder.assumptions.define(stem, typical, origin) for _ in unread]
        check_sizes(source, defined)
        builder.memo.update(zip(unread, defined))
    return [builder.assumptions.refine(builder.memo.get(x, x)) for x in elements]


def check_sizes(tensor: Tensor, expected: list[int]) -> None:
    """Have the host read a tensor of i64, and refuse a call in which its elements are not these sizes."""
    builder = tensor.builder
    builder.graph.block.add_op(ReadSizesOp(builder.value_of(tensor), expected))

"""Tensors during import: each is a constant, folded as it goes, or a value of the function.

Constants fold with the reference's meaning of each migraphx op, so they agree with the kernels.
Booleans are bytes of 0 or 1 in the IR.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DTYPES, DType, f32, i1, i64
from mixr.frontend.graph_builder import GraphBuilder, typed_op
from mixr.frontend.onnx.model import dtype_of_array
from mixr.reference.arrays import Array, narrow, widen
from mixr.reference.evaluate import apply
from mixr.support import limits, memory
from mixr.support.errors import Error

BYTE = DTYPES["ui8"]
LITERAL_FLOATS = 16
LITERAL_INTEGERS = 1 << 14
"""Larger constants stay out of the IR. Fusion reads integer ones, to find indices that count."""
MOST_GROWTH = 1 << 22
"""An op whose result has this many more elements than its operands is not folded."""
MOVES = (mx.ViewOp, mx.GatherOp, mx.ConcatOp, mx.PadOp)


def in_ir(dtype: DType) -> DType:
    return BYTE if dtype is i1 else dtype


def _binary(kind: str, swap: bool = False) -> Any:
    def method(self: Tensor, other: Tensor | float) -> Tensor:
        return self.op(kind, other) if not swap else self.like(other).op(kind, self)

    return method


def _comparison(kind: str) -> Any:
    return lambda self, other: self.op(kind, other).as_flag()


@dataclass(eq=False)
class Tensor:
    builder: Network
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None
    """A constant's elements. An axis that repeats has stride 0."""
    value: SSAValue | None = None

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = (_binary(f"bitwise_{kind}") for kind in ("and", "or", "xor"))
    __lt__, __le__ = _comparison("less"), _comparison("less_or_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_or_equal")
    equals = _comparison("equal")

    def __invert__(self) -> Tensor:
        return self ^ (
            1 if self.dtype is i1 else -1 if not self.dtype.is_unsigned else self.dtype.limits[1]
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def normalize_axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front, in a tensor with `extra` more axes."""
        if not -(rank := self.rank + extra) <= axis < rank:
            raise Error(f"axis {axis} is out of range for the shape {self.shape}")
        return axis % rank

    def like(self, other: Tensor | Any) -> Tensor:
        return other if isinstance(other, Tensor) else self.builder.constant(other, self.dtype)

    def op(self, kind: str, *others: Tensor | float, **settings: Any) -> Tensor:
        return self.builder.op(kind, self, *map(self.like, others), **settings)

    def as_flag(self) -> Tensor:
        """Values of 0 or 1, as booleans."""
        return self.op("convert", dtype=i1)

    def to(self, dtype: DType) -> Tensor:
        if dtype is self.dtype:
            return self
        return ~self.equals(0) if dtype is i1 else self.op("convert", dtype=dtype)

    def is_nan(self) -> Tensor:
        return (
            self.op("isnan").as_flag() if self.dtype.is_float else self.builder.constant(False, i1)
        )

    def select(self, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        given = chosen if isinstance(chosen, Tensor) else otherwise
        assert isinstance(given, Tensor)
        operands = self, given.like(chosen), given.like(otherwise)
        shape = common_shape(*(x.shape for x in operands))
        return self.builder.op("where", *(x.broadcast(shape) for x in operands), dtype=given.dtype)

    def reshape(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.op("reshape", dims=shape)

    def transpose(self, *order: int) -> Tensor:
        return self if order == tuple(range(self.rank)) else self.op("transpose", permutation=order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.normalize_axis(source)]
        order.insert(self.normalize_axis(destination), self.normalize_axis(source))
        return self.transpose(*order)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        ranked = self.reshape(*[1] * (len(shape) - self.rank), *self.shape)
        return ranked.op("multibroadcast", shape=shape, out_lens=shape)

    def take(self, axis: int, positions: range | Array) -> Tensor:
        if isinstance(positions, range) and positions.step == 1 and len(positions):
            whole = len(positions) == self.shape[axis]
            return (
                self
                if whole
                else self.op("slice", axes=[axis], starts=[positions.start], ends=[positions.stop])
            )
        if isinstance(positions, range):
            positions = positions.start + counting(len(positions)) * positions.step
        return self.op("gather", self.builder.constant(positions, i64), axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        axes = sorted({self.normalize_axis(axis) for axis in axes})
        result = self.op(f"reduce_{kind}", axes=axes) if axes else self
        return (
            result
            if keep
            else result.reshape(*(n for i, n in enumerate(self.shape) if i not in axes))
        )

    def iota(self, axis: int) -> Tensor:
        """Each element's coordinate along an axis, ready to broadcast."""
        shape = [-1 if i == axis else 1 for i in range(self.rank)]
        return self.builder.constant(
            counting(self.shape[axis]).reshape([self.shape[axis] if n < 0 else n for n in shape]),
            i64,
        )


def widened(x: Tensor) -> Tensor:
    """Floats of under 32 bits as f32, and any other tensor as it is."""
    return x.to(f32) if x.dtype.is_float and x.dtype.bits < 32 else x


def table_of(*lengths: int) -> None:
    """Before a table of positions with this shape is made."""
    limits.TABLE.check(count := math.prod(lengths), "its table of positions")
    memory.require(4 * 8 * count, "its table of positions")


def counting(count: int) -> Array:
    table_of(count)
    return np.arange(count, dtype=np.int64)


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    limits.RANK.check(max(map(len, shapes)), "a tensor")
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise Error(f"cannot broadcast the shapes {' and '.join(map(str, shapes))}") from None


def _distinct(data: Array) -> Array:
    return data[(..., *(slice(None) if stride else slice(1) for stride in data.strides))]


class Network:
    """The function being built. Large constants become its last arguments, held in `weights`."""

    def __init__(self) -> None:
        self.g = GraphBuilder()
        self.weights: dict[SSAValue, Array] = {}

    def argument(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return Tensor(self, dtype, tuple(shape), value=self.g.argument(shape, in_ir(dtype)))

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values)
        dtype = dtype or dtype_of_array(array)
        with np.errstate(all="ignore"):
            return Tensor(self, dtype, array.shape, array.astype(in_ir(dtype).numpy, copy=False))

    def value_of(self, tensor: Tensor) -> SSAValue:
        if tensor.value is None:
            assert tensor.data is not None
            tensor.value = self._placed(_distinct(tensor.data), in_ir(tensor.dtype))
            if shaped(tensor.value).shape != tensor.shape:
                tensor.value = self.g.op(
                    "multibroadcast", tensor.value, shape=tensor.shape, out_lens=tensor.shape
                )
        return tensor.value

    def _placed(self, data: Array, dtype: DType) -> SSAValue:
        if data.size <= (
            LITERAL_INTEGERS if not dtype.is_float and dtype.bits >= 32 else LITERAL_FLOATS
        ):
            literal = self.g.literal(data, dtype)
            return literal if data.ndim else self.g.reshape(literal)
        return self.weight(data, dtype)

    def weight(self, data: Array, dtype: DType) -> SSAValue:
        # A dense array stays as it lies in memory, so that a transposed weight is not copied.
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        stored = np.require(data.transpose(order), requirements=["C", "A"])
        strides = packed_strides(stored.shape)
        argument = self.g.argument(
            data.shape, dtype, [strides[order.index(i)] for i in range(data.ndim)]
        )
        self.weights[argument] = stored.reshape(-1)
        return argument

    def op(
        self,
        kind: str,
        *operands: Tensor,
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
        **settings: Any,
    ) -> Tensor:
        dtype = dtype or operands[0].dtype
        declared = Shaped.of(operands[0].shape if shape is None else shape, in_ir(dtype))
        constants = [x.data for x in operands if x.data is not None]
        if len(constants) == len(operands) or not all(x.count for x in operands):
            stand_ins = Block(arg_types=[Shaped.of(x.shape, in_ir(x.dtype)) for x in operands]).args
            op = typed_op(kind, stand_ins, declared, **settings)
            if not op.type.count:
                return self.constant(np.zeros(op.type.shape, np.uint8), dtype)
            if len(constants) == len(operands) and (folded := _folded(op, constants)) is not None:
                return Tensor(self, dtype, op.type.shape, folded)
        self.g.block.add_op(
            op := typed_op(kind, [self.value_of(x) for x in operands], declared, **settings)
        )
        return Tensor(self, dtype, op.type.shape, value=op.result)


def _folded(op: mx.TensorOp, operands: list[Array]) -> Array | None:
    is_elementwise = isinstance(op, mx.ElementwiseOp)
    operands = [_distinct(x) for x in operands] if is_elementwise else operands
    count = (
        math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
        if is_elementwise
        else op.type.count
    )
    if not isinstance(op, mx.RepeatOp | mx.SliceOp | mx.TransposeOp):  # Those copy nothing.
        count = max(count, *(x.size for x in operands))
        if count > MOST_GROWTH + sum(_distinct(x).size for x in operands):
            return None
        memory.require(count * (1 if isinstance(op, MOVES) else 8), "folding its constants")
    if isinstance(op, MOVES):
        return np.asarray(apply(op, operands))
    with np.errstate(all="ignore"):
        operands = [widen(x, type.dtype) for x, type in zip(operands, op.inputs)]
        if (
            isinstance(op, mx.ConvertOp)
            and op.type.dtype.is_float
            and not op.inputs[0].dtype.is_float
        ):
            # A kernel takes an integer to the type of its arithmetic first, and not by way of f64.
            operands = [operands[0].astype(op.type.dtype.computed.numpy)]
        wide = apply(op, operands)
    return np.broadcast_to(narrow(wide, op.type.dtype), op.type.shape)

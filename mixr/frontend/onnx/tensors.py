"""A NumPy-like builder of `migraphx` ops, with broadcasting and constant folding.

A `Tensor` is either a constant or an SSA value of the function being built. An op on constants is
folded at once, with the reference's meaning of that op, so folded values agree with the kernels.
Positions are the exception: an op that would spread them, as a mask does, is built from `iota`.
Booleans are bytes of 0 or 1 in the IR.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.elementary import FunctionOp
from mixr.dialects.migraphx.values import Array, narrow, widen
from mixr.dtypes import DTYPES, DType, f32, i1, i32, i64
from mixr.frontend.graph_builder import GraphBuilder, build_op
from mixr.frontend.onnx.model import dtype_of_array
from mixr.frontend.onnx.positions import LARGEST, drop_repeats, match_positions
from mixr.reference.evaluate import apply
from mixr.support import limits, memory
from mixr.support.errors import Error

BYTE = DTYPES["ui8"]
MAX_LITERAL_FLOATS = 16
MAX_LITERAL_INTEGERS = 1 << 14
"""Larger constants become weights, outside the IR.

The limit is higher for integers, since fusion reads them to recognise evenly spaced indices.
"""
MAX_FOLD_GROWTH = 1 << 22
"""An op whose result has this many more elements than its operands is not folded."""
MAX_SPREAD_POSITIONS = 1 << 10
"""Positions are folded into something larger than their sources only up to this many elements."""


def storage_type(dtype: DType) -> DType:
    """Return the type that holds `dtype` in the IR, where a boolean is a byte."""
    return BYTE if dtype is i1 else dtype


def _make_binary(kind: str, swap: bool = False) -> Any:
    """Make the operator method for a binary op. With `swap`, make the reflected one."""

    def method(self: Tensor, other: Tensor | float) -> Tensor:
        if swap:
            return self.like(other).op(kind, self)
        return self.op(kind, other)

    return method


def _make_comparison(kind: str) -> Any:
    return lambda self, other: self.op(kind, other).as_bool()


@dataclass(eq=False)
class Tensor:
    """A tensor is a constant (`data`) or an SSA value (`value`). Its methods build ops."""

    builder: TensorBuilder
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None
    """This holds a constant's elements. A broadcast axis has stride 0."""
    value: SSAValue | None = None
    sources: tuple[Tensor, ...] = ()
    """If the value is made of constants alone but was not folded, these are its op's operands."""

    __add__ = __radd__ = _make_binary("add")
    __mul__ = __rmul__ = _make_binary("mul")
    __sub__, __rsub__ = _make_binary("sub"), _make_binary("sub", swap=True)
    __truediv__, __rtruediv__ = _make_binary("div"), _make_binary("div", swap=True)
    __and__, __or__, __xor__ = (_make_binary(f"bitwise_{kind}") for kind in ("and", "or", "xor"))
    __lt__, __le__ = _make_comparison("less"), _make_comparison("less_or_equal")
    __gt__, __ge__ = _make_comparison("greater"), _make_comparison("greater_or_equal")
    equals = _make_comparison("equal")

    def __invert__(self) -> Tensor:
        if self.dtype is i1:
            return self ^ 1
        all_ones = self.dtype.limits[1] if self.dtype.is_unsigned else -1
        return self ^ all_ones

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_known(self) -> bool:
        """This says whether its elements follow from constants alone."""
        return self.data is not None or bool(self.sources)

    def evaluate(self) -> Tensor:
        """Return a constant with its elements, if they are known and not too many, and else itself."""
        if not self.sources:
            return self
        found, stack = dict[Tensor, Array](), list[Tensor]([self])
        while stack:
            x = stack[-1]
            if missing := [y for y in x.sources if y not in found]:
                stack += missing
                continue
            if stack.pop() in found:
                continue
            data = x.data
            if x.value is not None and x.sources and isinstance(op := x.value.owner, mx.TensorOp):
                data = _fold_constants(op, [found[y] for y in x.sources])
            if data is None:
                return self
            found[x] = data
        return Tensor(self.builder, self.dtype, self.shape, found[self])

    def normalize_axis(self, axis: int, extra: int = 0) -> int:
        """Return a possibly negative axis counted from the front, given `extra` more axes."""
        if not -(rank := self.rank + extra) <= axis < rank:
            raise Error(f"axis {axis} is out of range for the shape {self.shape}")
        return axis % rank

    def like(self, other: Tensor | Any) -> Tensor:
        """Return `other` as a tensor. A number or an array takes this tensor's type."""
        return other if isinstance(other, Tensor) else self.builder.constant(other, self.dtype)

    def op(self, kind: str, *others: Tensor | float, **attributes: Any) -> Tensor:
        """Build `migraphx.<kind>` with this tensor as its first operand."""
        return self.builder.op(kind, self, *map(self.like, others), **attributes)

    def as_bool(self) -> Tensor:
        """Reinterpret values that are all 0 or 1 as booleans."""
        return self.op("convert", dtype=i1)

    def to(self, dtype: DType) -> Tensor:
        """Convert the elements to `dtype`. Any number but 0 converts to true."""
        if dtype is self.dtype:
            return self
        return ~self.equals(0) if dtype is i1 else self.op("convert", dtype=dtype)

    def is_nan(self) -> Tensor:
        return (
            self.op("isnan").as_bool() if self.dtype.is_float else self.builder.constant(False, i1)
        )

    def select(self, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
        """Use this tensor as the condition of a `where`. At least one branch must be a tensor."""
        typed = if_true if isinstance(if_true, Tensor) else if_false
        assert isinstance(typed, Tensor)
        operands = self, typed.like(if_true), typed.like(if_false)
        shape = broadcast_shapes(*(x.shape for x in operands))
        return self.builder.op("where", *(x.broadcast(shape) for x in operands), dtype=typed.dtype)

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
        """Index one axis, as `np.take` does: by a slice if possible, and otherwise by a gather."""
        if isinstance(positions, range) and positions.step == 1 and len(positions):
            if len(positions) == self.shape[axis]:
                return self
            return self.op("slice", axes=[axis], starts=[positions.start], ends=[positions.stop])
        if isinstance(positions, range):
            return self.take_evenly(axis, positions.start, [positions.step], [len(positions)])
        return self.op("gather", self.builder.constant(positions, i64), axis=axis)

    def take_evenly(
        self, axis: int, start: int, steps: Sequence[int], counts: Sequence[int]
    ) -> Tensor:
        """Replace an axis by new ones of these `counts`, along which the position grows by `steps`.

        Fusion reads this as a view. Positions that are too many for a literal come from `iota`.
        """
        is_long = math.prod(counts) > MAX_LITERAL_INTEGERS and self.shape[axis] < 2**31
        if is_long and not self.is_known:
            terms = [self.builder.iota(counts, i) * step for i, step in enumerate(steps)]
            return self.op("gather", sum(terms[1:], terms[0]) + start, axis=axis)
        check_table_size(*counts)
        grids = np.indices(counts, np.int64, sparse=True)
        offsets = np.asarray(sum(step * grid for step, grid in zip(steps, grids)))
        return self.take(axis, start + offsets)

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        """Reduce over `axes`. With `keep` they stay, at length 1, as with NumPy's `keepdims`."""
        axes = sorted({self.normalize_axis(axis) for axis in axes})
        result = self.op(f"reduce_{kind}", axes=axes) if axes else self
        if keep:
            return result
        return result.reshape(*(n for i, n in enumerate(self.shape) if i not in axes))

    def iota(self, axis: int) -> Tensor:
        """Return each element's coordinate along `axis`, with length 1 on the other axes.

        It is a constant, which can be folded, unless it is too long to be recognised as positions.
        """
        length = self.shape[axis]
        if length >= LARGEST:
            return self.builder.iota(self.shape, axis, i64)
        shape = [length if i == axis else 1 for i in range(self.rank)]
        return self.builder.constant(arange(length).reshape(shape), i64)


def widen_to_f32(x: Tensor) -> Tensor:
    """Convert floats of under 32 bits to f32, and leave any other tensor as it is."""
    return x.to(f32) if x.dtype.is_float and x.dtype.bits < 32 else x


def check_table_size(*lengths: int) -> None:
    """Refuse a constant table of indices of this shape if it exceeds the limit or the memory."""
    limits.TABLE.check(count := math.prod(lengths), "its table of positions")
    memory.require(4 * 8 * count, "its table of positions")


def arange(count: int) -> Array:
    """Return 0, 1, .., count - 1 as an i64 array, once its size has been checked."""
    check_table_size(count)
    return np.arange(count, dtype=np.int64)


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that these shapes broadcast to, by NumPy's rules."""
    limits.RANK.check(max(map(len, shapes)), "a tensor")
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise Error(f"cannot broadcast the shapes {' and '.join(map(str, shapes))}") from None


def _drop_broadcast_axes(data: Array) -> Array:
    """Cut each axis of stride 0 to length 1."""
    return data[(..., *(slice(None) if stride else slice(1) for stride in data.strides))]


class TensorBuilder:
    """The builder holds the function being built. Large constants become its last arguments."""

    def __init__(self) -> None:
        self.graph = GraphBuilder()
        self.weights: dict[SSAValue, Array] = {}

    def argument(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return Tensor(
            self, dtype, tuple(shape), value=self.graph.argument(shape, storage_type(dtype))
        )

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values)
        dtype = dtype or dtype_of_array(array)
        with np.errstate(all="ignore"):
            return Tensor(
                self, dtype, array.shape, array.astype(storage_type(dtype).numpy, copy=False)
            )

    def iota(self, shape: Sequence[int], axis: int, dtype: DType = i32) -> Tensor:
        """Build the op that counts along one axis of a shape, with length 1 on the other axes."""
        lengths = tuple(n if i == axis else 1 for i, n in enumerate(shape))
        value = self.graph.op("iota", shape=lengths, dtype=dtype, axis=axis)
        return Tensor(self, dtype, lengths, value=value)

    def _rebuild_from_iota(self, x: Tensor) -> Tensor:
        """Return a constant as ops on `iota` if it only describes positions, and else as it is."""
        if x.data is None or not (pattern := match_positions(x.data, x.dtype)):
            return x
        return pattern.build(self, x.dtype).broadcast(x.shape)

    def value_of(self, tensor: Tensor) -> SSAValue:
        """Return a tensor's SSA value. A constant is put into the function on first use."""
        if tensor.value is None:
            assert tensor.data is not None
            tensor.value = self._materialize(
                _drop_broadcast_axes(tensor.data), storage_type(tensor.dtype)
            )
            if shaped(tensor.value).shape != tensor.shape:
                tensor.value = self.graph.op(
                    "multibroadcast", tensor.value, shape=tensor.shape, out_lens=tensor.shape
                )
        return tensor.value

    def _materialize(self, data: Array, dtype: DType) -> SSAValue:
        """Put a constant into the function: as a literal if it is small, and otherwise as a weight."""
        if not _fits_literal(data, dtype):
            return self.weight(data, dtype)
        literal = self.graph.literal(data, dtype)
        return literal if data.ndim else self.graph.reshape(literal)

    def weight(self, data: Array, dtype: DType) -> SSAValue:
        """Add an argument for a constant, and record its flat buffer in `weights`."""
        # A dense array stays as it lies in memory, so that a transposed weight is not copied.
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        stored = np.require(data.transpose(order), requirements=["C", "A"])
        strides = packed_strides(stored.shape)
        argument = self.graph.argument(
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
        **attributes: Any,
    ) -> Tensor:
        """Build `migraphx.<kind>`, or fold it if its operands are constant or its result is empty.

        `shape` and `dtype` declare what the op cannot infer. They default to the first operand's.
        """
        dtype = dtype or operands[0].dtype
        declared = Shaped.of(operands[0].shape if shape is None else shape, storage_type(dtype))
        keeps_positions = _keeps_positions(mx.OPS[kind])
        if not keeps_positions:
            operands = tuple(x.evaluate() for x in operands)
        constants = [x.data for x in operands if x.data is not None]
        if len(constants) == len(operands) or not all(x.count for x in operands):
            placeholders = Block(
                arg_types=[Shaped.of(x.shape, storage_type(x.dtype)) for x in operands]
            ).args
            op = build_op(kind, placeholders, declared, **attributes)
            if not op.type.count:
                return self.constant(np.zeros(op.type.shape, np.uint8), dtype)
            may_fold = len(constants) == len(operands) and not _spreads_positions(op, operands)
            if may_fold and (folded := _fold_constants(op, constants)) is not None:
                return Tensor(self, dtype, op.type.shape, folded)
        sources = operands if all(x.is_known for x in operands) else ()
        if keeps_positions:
            operands = tuple(
                self._rebuild_from_iota(x) if sources or _needs_memory(x) else x for x in operands
            )
        op = build_op(kind, [self.value_of(x) for x in operands], declared, **attributes)
        self.graph.block.add_op(op)
        return Tensor(self, dtype, op.type.shape, value=op.result, sources=sources)

    def plugin_op(
        self,
        op_class: type[mx.TensorOp],
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
    ) -> Tensor:
        """Build a plug-in's op from a node's inputs, and its attributes of the same names."""
        given = [x for x in inputs if x is not None]
        if not given or any(x is None for x in inputs[: len(given)]):
            raise Error(f"{op_class.name} needs an input, and only the last ones may be left out")
        plain = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        operands = [self.value_of(x) for x in given]
        op = op_class.build_checked(operands, shaped(operands[0]), **plain)
        self.graph.block.add_op(op)
        return Tensor(self, op.type.dtype, op.type.shape, value=op.result)


def _fits_literal(data: Array, dtype: DType) -> bool:
    may_be_indices = not dtype.is_float and dtype.bits >= 32
    return data.size <= (MAX_LITERAL_INTEGERS if may_be_indices else MAX_LITERAL_FLOATS)


def _needs_memory(x: Tensor) -> bool:
    """Tell whether a kernel would load a constant. It computes a vector of integers that counts."""
    if x.data is None:
        return False
    data = _drop_broadcast_axes(x.data)
    is_matrix = data.size > max(MAX_SPREAD_POSITIONS, *data.shape, 1)
    return is_matrix or not _fits_literal(data, x.dtype)


def _keeps_positions(kind: type[mx.TensorOp]) -> bool:
    """Tell whether an op can be a step of a mask. Any other is better off with a table."""
    is_step = issubclass(kind, mx.ElementwiseOp | mx.ViewOp | mx.ConcatOp | mx.PadOp)
    return is_step and not issubclass(kind, FunctionOp | mx.PowOp)


def _spreads_positions(op: mx.TensorOp, operands: Sequence[Tensor]) -> bool:
    """Tell whether an op on constants repeats positions, as a row compared with a column does."""
    if not isinstance(op, mx.ElementwiseOp) or not _keeps_positions(type(op)):
        return False
    arrays = [_drop_broadcast_axes(x.data) for x in operands if x.data is not None]
    count = math.prod(np.broadcast_shapes(*(data.shape for data in arrays)))
    if count <= max(MAX_SPREAD_POSITIONS, *(data.size for data in arrays)):
        return False
    return any(match_positions(data, x.dtype) for data, x in zip(arrays, operands))


def _fold_constants(op: mx.TensorOp, operands: list[Array]) -> Array | None:
    """Evaluate an op on constants. Return None if the result would be far larger than they are."""
    if isinstance(op, mx.ElementwiseOp):
        operands = [_drop_broadcast_axes(x) for x in operands]
        count = math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
        if count > max(MAX_SPREAD_POSITIONS, *(x.size for x in operands)):
            operands = [drop_repeats(x) for x in operands]
            count = math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
    else:
        count = op.type.count
    only_moves_data = isinstance(op, mx.MoveOp)
    if not isinstance(op, mx.AnyBroadcastOp | mx.SliceOp | mx.TransposeOp):  # Those copy nothing.
        count = max(count, *(x.size for x in operands))
        if count > MAX_FOLD_GROWTH + sum(_drop_broadcast_axes(x).size for x in operands):
            return None
        memory.require(count if only_moves_data else 8 * count, "folding its constants")
    if only_moves_data:
        return np.asarray(apply(op, operands))
    with np.errstate(all="ignore"):
        operands = [widen(x, type.dtype) for x, type in zip(operands, op.inputs)]
        converts_to_float = isinstance(op, mx.ConvertOp) and op.type.dtype.is_float
        if converts_to_float and not op.inputs[0].dtype.is_float:
            # A kernel takes an integer to the type of its arithmetic first, and not by way of f64.
            operands = [operands[0].astype(op.type.dtype.computed.numpy)]
        wide = apply(op, operands)
    return np.broadcast_to(narrow(wide, op.type.dtype), op.type.shape)

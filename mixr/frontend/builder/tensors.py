"""A NumPy-like builder of `migraphx` ops, with broadcasting and constant folding.

A `Tensor` is either a constant or an SSA value of the function being built. An op on constants is
folded at once, with the reference's meaning of that op, so folded values agree with the kernels.
Positions are the exception: an op that would spread them, as a mask does, is built from `iota`.
Booleans are bytes of 0 or 1 in the IR.

Lengths may be symbolic. So may the elements of a small tensor, and ops on those are folded too.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.elementary import FunctionOp
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DTYPES, DType, f32, i1, i32, i64
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.constant_folding import (
    MAX_SPREAD_POSITIONS,
    drop_broadcast_axes,
    fold_constants,
)
from mixr.frontend.builder.lengths import (
    NeedsEqual,
    broadcast_shapes,
    fit_shape,
    match_lengths,
    match_shapes,
)
from mixr.frontend.builder.positions import LARGEST, match_positions
from mixr.frontend.builder.size_folding import fold_sizes, is_open
from mixr.frontend.graph_builder import GraphBuilder, build_op
from mixr.support import limits, memory
from mixr.support.errors import Error

BYTE = DTYPES["ui8"]
BY_NUMPY = {dtype.numpy: dtype for name, dtype in DTYPES.items() if not name.startswith("si")}
MAX_LITERAL_FLOATS = 16
MAX_LITERAL_INTEGERS = 1 << 14
"""Larger constants become weights, outside the IR.

The limit is higher for integers, since fusion reads them to recognise evenly spaced indices.
"""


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
    elements: Array | None = None
    """If it is small and made of sizes, this array of objects has what `fold_sizes` knows of it."""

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
    def is_empty(self) -> bool:
        """This says whether it has no elements, whatever the values of its symbols."""
        return 0 in self.shape

    @property
    def is_symbolic(self) -> bool:
        return sizes.is_symbolic(*self.shape)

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
                data = fold_constants(op, [found[y] for y in x.sources])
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
        """Return `other` as a tensor. A number, a size or an array takes this tensor's type."""
        if sizes.is_symbolic(other):
            return self.builder.list_sizes(other).to(self.dtype)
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
        if self.is_symbolic or sizes.is_symbolic(*shape):
            try:
                shape = fit_shape(self.shape, shape)
            except NeedsEqual as need:
                if not self.builder.assumptions.is_from_data(need.a, need.b):
                    raise
                return self._reshape_checked(shape)
        return self if shape == self.shape else self.op("reshape", dims=shape)

    def _reshape_checked(self, shape: Sequence[int]) -> Tensor:
        """Reshape to lengths that hold as many elements only for the right data. Each call checks that."""
        known = math.prod(sizes.as_length(n) for n in shape if n != -1)
        lengths = [sizes.as_length(self.count // known if n == -1 else n) for n in shape]
        self.builder.assumptions.assume((count := math.prod(lengths)) - self.count)
        return self.reshape(self.count).take_run(0, 0, count).reshape(*lengths)

    def transpose(self, *order: int) -> Tensor:
        return self if order == tuple(range(self.rank)) else self.op("transpose", permutation=order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.normalize_axis(source)]
        order.insert(self.normalize_axis(destination), self.normalize_axis(source))
        return self.transpose(*order)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        if self.is_symbolic or sizes.is_symbolic(*shape):
            shape = tuple(map(sizes.as_length, shape))
            for n, wanted in zip(reversed(self.shape), reversed(shape)):
                match_lengths(wanted if n == 1 else n, wanted)
        if tuple(shape) == self.shape:
            return self
        ranked = self.reshape(*[1] * (len(shape) - self.rank), *self.shape)
        return ranked.op("multibroadcast", shape=shape, out_lens=shape)

    def take(self, axis: int, positions: range | Array) -> Tensor:
        """Index one axis, as `np.take` does: by a slice if possible, and otherwise by a gather."""
        if isinstance(positions, range):
            return self.take_run(axis, positions.start, len(positions), positions.step)
        return self.op("gather", self.builder.constant(positions, i64), axis=axis)

    def take_run(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """Keep `count` positions of an axis, from `start` on and `step` apart."""
        if step != 1 or count == 0:
            return self.take_evenly(axis, start, [step], [count])
        if start == 0 and sizes.as_length(count) == self.shape[axis]:
            return self
        return self.op("slice", axes=[axis], starts=[start], ends=[start + count])

    def take_evenly(
        self, axis: int, start: int, steps: Sequence[int], counts: Sequence[int]
    ) -> Tensor:
        """Replace an axis by new ones of these `counts`, along which the position grows by `steps`.

        Fusion reads this as a view. Positions that are too many for a literal come from `iota`.
        """
        if sizes.is_symbolic(start, *steps, *counts):
            return self.take_traced(axis, start, steps, [*map(sizes.as_length, counts)])
        is_long = math.prod(counts) > MAX_LITERAL_INTEGERS and self._has_short_axis(axis)
        if is_long and not self.is_known:
            terms = [self.builder.iota(counts, i) * step for i, step in enumerate(steps)]
            return self.op("gather", sum(terms[1:], terms[0]) + start, axis=axis)
        check_table_size(*counts)
        grids = np.indices(counts, np.int64, sparse=True)
        offsets = np.asarray(sum(step * grid for step, grid in zip(steps, grids)))
        return self.take(axis, start + offsets)

    def _has_short_axis(self, axis: int) -> bool:
        """Tell whether 32 bits count along an axis."""
        return self.builder.assumptions.proves(2**31 - 1 - self.shape[axis])

    def take_traced(
        self, axis: int, start: int, steps: Sequence[int], counts: Sequence[int]
    ) -> Tensor:
        """Do as `take_evenly` without a table: take the distinct positions, and then repeat them."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if 0 in counts:
            return self.builder.make_empty((*before, *counts, *after), self.dtype)
        distinct = [1 if step == 0 else n for step, n in zip(steps, counts)]
        moving = [i for i, n in enumerate(distinct) if n != 1]
        if all(steps[i] == packed_strides(distinct)[i] for i in moving):
            taken = self.take_run(axis, start, math.prod(distinct))
        else:
            terms = [self.builder.iota(distinct, i, i64) * steps[i] for i in moving]
            taken = self.op("gather", sum(terms[1:], terms[0]) + start, axis=axis)
        return taken.reshape(*before, *distinct, *after).broadcast((*before, *counts, *after))

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        """Reduce over `axes`. With `keep` they stay, at length 1, as with NumPy's `keepdims`."""
        axes = sorted({self.normalize_axis(axis) for axis in axes})
        result = self.op(f"reduce_{kind}", axes=axes) if axes else self
        if keep:
            return result
        return result.reshape(*(n for i, n in enumerate(self.shape) if i not in axes))

    def iota(self, axis: int) -> Tensor:
        """Return each element's coordinate along `axis`, with length 1 on the other axes.

        It is a constant, which folds, unless it is symbolic or too long to be recognised as positions.
        """
        length = self.shape[axis]
        if sizes.is_symbolic(length) or length >= LARGEST:
            return self.builder.iota(self.shape, axis, i64)
        shape = [length if i == axis else 1 for i in range(self.rank)]
        return self.builder.constant(arange(length).reshape(shape), i64)


def widen_to_f32(x: Tensor) -> Tensor:
    """Convert floats of under 32 bits to f32, and leave any other tensor as it is."""
    return x.to(f32) if x.dtype.is_float and x.dtype.bits < 32 else x


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors of one shape along a new axis, as `np.stack` does."""
    slices = [x.reshape(1, *x.shape) for x in tensors]
    return tensors[0].builder.op("concat", *slices, axis=0).move_axis(0, axis)


def check_table_size(*lengths: int) -> None:
    """Refuse a constant table of indices of this shape if it exceeds the limit or the memory."""
    limits.TABLE.check(count := math.prod(lengths), "its table of positions")
    memory.require(4 * 8 * count, "its table of positions")


def arange(count: int) -> Array:
    """Return 0, 1, .., count - 1 as an i64 array, once its size has been checked."""
    check_table_size(count)
    return np.arange(count, dtype=np.int64)


class TensorBuilder:
    """The builder holds the function being built. Large constants become its last arguments."""

    def __init__(self, assumptions: Assumptions | None = None) -> None:
        self.graph, self.assumptions = GraphBuilder(), assumptions or Assumptions()
        self.input_names: dict[SSAValue, str] = {}
        self.weights: dict[SSAValue, Array] = {}
        self.draws = 0
        """This counts the tensors of random numbers so far."""
        self.trips: tuple[Tensor, ...] = ()
        """Each loop that is being built has the number of its trip here."""
        self.required_at: dict[int, LocationAttr] = {}
        """Each requirement maps to the location of the first node that has it."""
        self.memo = ChainMap[Hashable, Any]()
        """This has what the host has read from data, in this region and those around it."""

    @property
    def has_symbols(self) -> bool:
        return bool(self.assumptions.ranges)

    def argument(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Tensor:
        value = self.graph.argument(shape, storage_type(dtype), strides)
        return Tensor(self, dtype, tuple(shape), value=value)

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values)
        dtype = dtype or BY_NUMPY[array.dtype]
        with np.errstate(all="ignore"):
            return Tensor(
                self, dtype, array.shape, array.astype(storage_type(dtype).numpy, copy=False)
            )

    def list_sizes(self, values: Any, dtype: DType = i64) -> Tensor:
        """Return a size, or a list or an array of them, as a tensor. Numbers make a constant."""
        elements = np.asarray(values, object)
        if not any(map(is_open, elements.flat)):
            return self.constant(elements.astype(storage_type(dtype).numpy), dtype)
        return Tensor(self, dtype, elements.shape, elements=elements)

    def make_empty(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """Return a tensor without elements. Its other axes may be symbolic."""
        lengths = [1 if sizes.is_symbolic(n) else n for n in shape]
        empty = self.constant(np.zeros(lengths, np.uint8), dtype)
        if not sizes.is_symbolic(*shape):
            return empty
        value = self.graph.op("multibroadcast", self.value_of(empty), shape=shape, out_lens=shape)
        return Tensor(self, dtype, shaped(value).shape, value=value)

    def substitute(self, x: Tensor, values: sizes.Values) -> Tensor:
        """Return a stand-in for a tensor once some symbols have new values. Only its sizes are right."""
        elements = [] if x.elements is None else list(x.elements.flat)
        if not all(isinstance(n, int | sizes.Size) for n in elements):
            return self.argument(x.shape, x.dtype)
        if values.keys().isdisjoint(sizes.find_symbols(*x.shape, *elements)):
            return x
        if elements:
            renewed = np.array([sizes.substitute(n, values) for n in elements], object)
            return self.list_sizes(renewed.reshape(x.shape), x.dtype)
        return self.argument(
            [sizes.as_length(sizes.substitute(n, values)) for n in x.shape], x.dtype
        )

    def iota(self, shape: Sequence[int], axis: int, dtype: DType = i32) -> Tensor:
        """Build the op that counts along one axis of a shape, with length 1 on the other axes."""
        lengths = tuple(sizes.as_length(n) if i == axis else 1 for i, n in enumerate(shape))
        self.assumptions.assume_nonempty(lengths[axis])
        value = self.graph.op("iota", shape=lengths, dtype=dtype, axis=axis)
        return Tensor(self, dtype, lengths, value=value)

    def _rebuild_from_iota(self, x: Tensor) -> Tensor:
        """Return a constant as ops on `iota` if it only describes positions, and else as it is."""
        if x.data is None or not (pattern := match_positions(x.data, x.dtype)):
            return x
        return pattern.build(self, x.dtype).broadcast(x.shape)

    def value_of(self, tensor: Tensor) -> SSAValue:
        """Return a tensor's SSA value. A constant is put into the function on first use."""
        if tensor.value is None and tensor.elements is not None:
            value = self._materialize_sizes(tensor.elements, tensor.dtype)
            if self.graph.block is not self.graph.entry:  # Its uses may outlive this region.
                return value
            tensor.value = value
        if tensor.value is None:
            assert tensor.data is not None
            with self.graph.build_in(self.graph.entry):
                data, shape = drop_broadcast_axes(tensor.data), tensor.shape
                value = self._materialize(data, storage_type(tensor.dtype))
                if shaped(value).shape != shape:
                    value = self.graph.op("multibroadcast", value, shape=shape, out_lens=shape)
            tensor.value = value
        return tensor.value

    def _materialize_sizes(self, elements: Array, dtype: DType) -> SSAValue:
        """Put sizes into the function. Those that differ only by numbers, as positions do, are a sum."""

        def build(size: int, shape: Sequence[int]) -> SSAValue:
            return self.graph.op("dim", shape=shape, dtype=dtype, size=size)

        first = elements.flat[0]
        offsets = [size - first for size in elements.flat]
        if sizes.is_symbolic(*offsets):
            parts = [build(size, [1]) for size in elements.flat]
            return self.graph.reshape(self.graph.op("concat", *parts, axis=0), *elements.shape)
        if not any(offsets):
            return build(first, elements.shape)
        literal = self.graph.literal(np.reshape(offsets, elements.shape), dtype)
        return self.graph.op("add", build(first, [1]), literal)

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
        is_symbolic = self.has_symbols and _has_sizes(declared, operands, attributes)
        if is_symbolic:
            _match_operands(mx.OPS[kind], operands, attributes)
        known = [x.elements if x.data is None else x.data for x in operands]
        arrays = [] if is_symbolic else [array for array in known if array is not None]
        is_constant, elements = all(x.data is not None for x in operands) and not is_symbolic, None
        if len(arrays) == len(operands) or any(x.is_empty for x in operands):
            placeholders = Block(
                arg_types=[Shaped.of(x.shape, storage_type(x.dtype)) for x in operands]
            ).args
            op = build_op(kind, placeholders, declared, **attributes)
            if op.type.count == 0:
                return self.make_empty(op.type.shape, dtype)
            if is_constant:
                may_fold = not _spreads_positions(op, operands)
                if may_fold and (folded := fold_constants(op, arrays)) is not None:
                    return Tensor(self, dtype, op.type.shape, folded)
            elif len(arrays) == len(operands):
                elements = fold_sizes(op, arrays, self.assumptions)
                if elements is not None and _are_sizes(elements):
                    return self.list_sizes(elements, dtype)
        sources = operands if all(x.is_known for x in operands) and not is_symbolic else ()
        if keeps_positions:
            is_spread = sources or (is_symbolic and issubclass(mx.OPS[kind], mx.ViewOp))
            operands = tuple(
                self._rebuild_from_iota(x) if is_spread or _needs_memory(x) else x for x in operands
            )
        op = build_op(kind, [self.value_of(x) for x in operands], declared, **attributes)
        self.graph.block.add_op(op)
        if is_symbolic:
            self.assumptions.assume_nonempty(*op.type.shape)
            self.assumptions.assume(*op.list_requirements())
        return Tensor(self, dtype, op.type.shape, None, op.result, sources, elements)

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


def _has_sizes(declared: Shaped, operands: Sequence[Tensor], attributes: Mapping[str, Any]) -> bool:
    """Tell whether an op has a symbolic size in its shapes or its attributes."""
    lists = (x if isinstance(x, list | tuple) else [x] for x in attributes.values())
    settings = (x for each in lists for x in each)
    return (
        declared.is_symbolic or sizes.is_symbolic(*settings) or any(x.is_symbolic for x in operands)
    )


def _match_operands(
    kind: type[mx.TensorOp], operands: Sequence[Tensor], attributes: Mapping[str, Any]
) -> None:
    """Raise NeedsEqual for lengths that an op needs to be equal. Its shape rule checks the rest."""
    x, y = operands[0], operands[-1]
    if issubclass(kind, mx.ElementwiseOp):
        broadcast_shapes(*(each.shape for each in operands))
    elif kind is mx.ConcatOp or issubclass(kind, mx.ScatterOp):
        axis = x.normalize_axis(attributes["axis"])
        for part in operands[1:] if kind is mx.ConcatOp else [y]:
            match_shapes(*(each.shape[:axis] + each.shape[axis + 1 :] for each in (x, part)))
    elif issubclass(kind, mx.ContractionOp) and min(x.rank, y.rank) >= 2:
        if issubclass(kind, mx.AnyDotOp):
            match_lengths(x.shape[-1], y.shape[-2])
        elif kind in (mx.ConvolutionOp, mx.QuantConvolutionOp):
            match_lengths(x.shape[1], y.shape[1] * attributes["group"])
        else:
            match_lengths(x.shape[1], y.shape[0])


def _are_sizes(elements: Array) -> bool:
    """Tell whether folded elements are all numbers or sizes, so that they need no op."""
    return all(isinstance(x, sizes.Size) or not is_open(x) for x in elements.flat)


def _fits_literal(data: Array, dtype: DType) -> bool:
    may_be_indices = not dtype.is_float and dtype.bits >= 32
    return data.size <= (MAX_LITERAL_INTEGERS if may_be_indices else MAX_LITERAL_FLOATS)


def _needs_memory(x: Tensor) -> bool:
    """Tell whether a kernel would load a constant. It computes a vector of integers that counts."""
    if x.data is None:
        return False
    data = drop_broadcast_axes(x.data)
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
    arrays = [drop_broadcast_axes(x.data) for x in operands if x.data is not None]
    count = math.prod(np.broadcast_shapes(*(data.shape for data in arrays)))
    if count <= max(MAX_SPREAD_POSITIONS, *(data.size for data in arrays)):
        return False
    return any(match_positions(data, x.dtype) for data, x in zip(arrays, operands))

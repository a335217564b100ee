"""Give the axes that grow from call to call a fixed capacity, and read their lengths from data.

Each tensor with such an axis keeps its elements at the start of it. What follows them is padding, which
may hold anything: an op that would take it in, as a softmax or a product does, masks it first. Where
the padding is known to hold one number, as a cache's holds zeros, that spares the mask.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from mixr.algebra import sizes
from mixr.algebra.index import Var, linearize, packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.scans import PrefixScanProdOp
from mixr.dialects.migraphx.scatters import ScatterNoneOp
from mixr.dialects.syntax import location_of
from mixr.dtypes import i64
from mixr.support.errors import Error
from mixr.transforms.state.positions import PositionBuilder


class Padder:
    """A padder copies ops into a builder. Each of the `ends` is at most `capacity` in every call."""

    def __init__(self, b: PositionBuilder, capacity: int, ends: Collection[int]):
        self.b, self.capacity = b, capacity
        self.values: dict[SSAValue, SSAValue] = {}
        """Each value of the old graph maps to its padded form."""
        self.fills: dict[SSAValue, float] = {}
        """These old values have one growing axis, and this number in all of its padding."""
        self._facts = [capacity - end for end in ends]
        self.resolve, self.pad = cache(self._resolve), cache(self._pad)

    # ---- Sizes

    def _resolve(self, size: int) -> int:
        """Return a size without the minima and maxima that the capacity decides."""

        def decide(atom: sizes.Atom) -> int:
            if isinstance(atom, sizes.Symbol):
                return sizes.symbol(atom.name, not atom.least)
            args = [self.resolve(arg) for arg in atom.args]
            if isinstance(atom, sizes.Minimum | sizes.Maximum):
                for taken, other in args, args[::-1]:
                    if sizes.follows_from(atom.SIGN * (taken - other), self._facts):
                        return taken
            return atom.rebuild(*args)

        return sizes.map_atoms(size, decide) if self.b.is_on_device(size) else size

    def grows(self, *lengths: int) -> bool:
        return any(self.b.is_on_device(self.resolve(n)) for n in lengths)

    def _pad(self, length: int) -> int:
        """Return the length that an axis has with its padding."""
        if not self.grows(length := self.resolve(length)):
            return length
        if sizes.follows_from(self.capacity - sizes.drop_assumptions(length), self._facts):
            return self.capacity
        parts = length, *(arg for atom in sizes.walk_atoms(length) for arg in atom.args)
        terms = (term for x in parts if isinstance(x, sizes.Size) for term in x.terms)
        divisors = (x.args[1] for x in sizes.walk_atoms(length) if isinstance(x, sizes.Floor))
        if any(atoms and k < 0 for atoms, k in terms) or self.grows(*divisors):
            raise Error(f"a capacity does not bound the length {length}")
        return sizes.substitute(length, dict.fromkeys(self.b.symbols, self.capacity))

    def pad_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.pad, shape))

    def _count_growing(self, value: SSAValue) -> int:
        return sum(map(self.grows, shaped(value).shape))

    # ---- Padding

    def fill(self, old: SSAValue, axis: int, number: float) -> SSAValue:
        """Return a value's padded form with a number in the padding of one axis. Later users share it."""
        b, new, length = self.b, self.values[old], shaped(old).shape[axis]
        if not self.grows(length) or self.fills.get(old) == number:
            return new
        type = shaped(new)
        is_real = b.op("less", b.count(type.shape, axis), b.size(self.resolve(length)))
        new = b.select(is_real, new, b.literal(number, type.dtype), type.shape)
        if self._count_growing(old) == 1 and old not in self.fills:
            self.values[old], self.fills[old] = new, number
        return new

    def _is_uniform(self, value: SSAValue) -> bool:
        """Tell whether a value only repeats along any growing axis."""
        while isinstance(op := value.owner, mx.ViewOp) and self._count_growing(value):
            value = op.input
        return not self._count_growing(value)

    def _find_fill(self, value: SSAValue) -> float | None:
        if value in self.fills:
            return self.fills[value]
        while isinstance(op := value.owner, mx.ViewOp):
            value = op.input
        is_splat = isinstance(op, mx.LiteralOp) and op.is_splat
        return float(op.distinct[0]) if isinstance(op, mx.LiteralOp) and is_splat else None

    def _infer_fill(self, op: mx.TensorOp) -> float | None:
        """Return what an op makes of its operands' padding, if that is 0 or -inf.

        Where a scale that is not finite spoils the padding, it spoils the real elements too.
        """
        fills = [self._find_fill(value) for value in op.operands]
        match op, fills:
            case mx.ViewOp() | mx.ConvertOp(), [0.0]:
                return 0
            case mx.ViewOp(), [number]:
                return number
            case mx.ConcatOp(), _ if all(number == 0 for number in fills):
                return 0
            case (mx.WhereOp(), [_, 0.0, 0.0]) | (ScatterNoneOp(), [0.0, _, _]):
                return 0
            case mx.MulOp() | mx.DivOp(), [0.0, _] if self._is_uniform(op.operands[1]):
                return 0
            case mx.MulOp(), [_, 0.0] if self._is_uniform(op.operands[0]):
                return 0
            case mx.SubOp(), [number, _] if number == -math.inf:
                return number if self._is_uniform(op.operands[1]) else None
            case mx.ExpOp(), [number] if number == -math.inf:
                return 0
            case _:
                return None

    # ---- Ops

    def add(self, op: mx.TensorOp) -> None:
        self.b.location = op.location
        lengths = [n for type in (op.type, *op.inputs) for n in type.shape + type.strides]
        try:
            if self.b.is_on_device(*lengths, *_list_sizes(op)) or _pads_nothing(op):
                new, fill = self._rewrite(op)
            else:
                new, fill = self.b.append(op.clone({x: self.values[x] for x in op.operands})), None
        except Error as error:
            raise error.at(location_of(op)) from None
        self.values[op.result] = new
        if fill is not None and self._count_growing(op.result) == 1:
            self.fills[op.result] = fill

    def _rebuild(self, op: mx.TensorOp, *operands: SSAValue) -> SSAValue:
        """Add an op with the same attributes, on padded operands."""
        new = op.clone()
        new.operands = operands or [self.values[value] for value in op.operands]
        hint = Shaped.of(self.pad_shape(op.type.shape), op.type.dtype)
        Rewriter.replace_value_with_new_type(new.result, hint)
        Rewriter.replace_value_with_new_type(new.result, new.infer())
        return self.b.append(new)

    def _rewrite(self, op: mx.TensorOp) -> tuple[SSAValue, float | None]:
        """Return an op's padded result, and the number that is known to be in the padding."""
        b, shape = self.b, self.pad_shape(op.type.shape)
        x = self.values[op.operands[0]] if op.operands else op.result
        match op:
            case mx.DimOp():
                return b.expand(b.size(self.resolve(op.extreme), op.type.dtype), shape), None
            case mx.ElementwiseOp() | mx.TransposeOp() | mx.IotaOp() | mx.LiteralOp():
                return self._rebuild(op), self._infer_fill(op)
            case mx.AnyBroadcastOp():
                compact = b.reshape(x, *self.pad_shape(op.compact))
                return b.expand(compact, shape), self._infer_fill(op)
            case mx.ReshapeOp() if self._list_growing(op.source) == self._list_growing(op.type):
                return b.reshape(x, *shape), self._infer_fill(op)
            case mx.ReshapeOp() | mx.ReindexOp():
                return self._gather_elements(op), None
            case mx.SliceOp():
                return self._slice(op)
            case mx.ConcatOp() if self.grows(*(type.shape[op.along] for type in op.inputs)):
                return self._concatenate(op)
            case mx.ConcatOp():
                return self._rebuild(op), self._infer_fill(op)
            case mx.PadOp():
                return self._pad_sides(op)
            case mx.GatherOp():
                indices = self._clamp(op.indices, op.inputs[0].shape[op.along])
                keeps_fill = not self.grows(op.inputs[0].shape[op.along], *op.inputs[1].shape)
                return self._rebuild(op, x, indices), self.fills.get(
                    op.input
                ) if keeps_fill else None
            case mx.ScatterOp() if not self.grows(op.inputs[2].shape[op.along]):
                indices = self._clamp(op.indices, op.type.shape[op.along])
                fill = self._infer_fill(op) if self.grows(op.type.shape[op.along]) else None
                return self._rebuild(op, x, indices, self.values[op.updates]), fill
            case mx.AnyDotOp() if len(op.operands) == 2:
                lhs = self.fill(op.lhs, op.inputs[0].rank - 1, 0)
                return self._rebuild(op, lhs, self.fill(op.rhs, op.inputs[1].rank - 2, 0)), None
            case mx.SoftmaxOp():
                if not self.grows(op.type.shape[axis := op.along[0]]):
                    return self._rebuild(op), None
                return self._rebuild(op, self.fill(op.input, axis, _find_extremes(op.type)[0])), 0
            case mx.ReduceOp():
                return self._reduce(op), None
            case mx.PrefixScanOp():
                identity = int(isinstance(op, PrefixScanProdOp))
                x = self.fill(op.input, op.along, identity) if op.is_reversed else x
                return self._rebuild(op, x), None
            case mx.AnyTopKOp() if not self.grows(op.inputs[0].shape[op.along]):
                return self._rebuild(op), None
            case _:
                raise _refuse(op)

    def _list_growing(self, type: Shaped) -> list[tuple[int, int]]:
        """Return each growing axis, with the count of the positions outside it."""
        shape = [sizes.drop_assumptions(self.resolve(n)) for n in type.shape]
        return [(math.prod(shape[:i]), n) for i, n in enumerate(shape) if self.grows(n)]

    def _gather_elements(self, op: mx.ReshapeOp | mx.ReindexOp) -> SSAValue:
        """Find each element by its index, for an op that mixes a growing axis with others."""
        b, x, shape = self.b, self.values[op.input], self.pad_shape(op.type.shape)
        axes = [Var(f"a{i}", n) for i, n in enumerate(op.type.shape)]
        at = op.to_operand(tuple(axis.expr for axis in axes))
        counts = {axis: b.count(shape, i, i64) for i, axis in enumerate(axes)}
        offsets = b.index(linearize(at, packed_strides(shaped(x).shape)), counts, i64)
        return b.op("gather", b.reshape(x, shaped(x).count), b.expand(offsets, shape), axis=0)

    def _take(self, x: SSAValue, axis: int, start: int, count: int) -> SSAValue:
        """Return `count` positions of an axis from `start` on. Those outside it hold anything."""
        b, length = self.b, shaped(x).shape[axis]
        if (start, count) == (0, length):
            return x
        if (
            not self.grows(start)
            and sizes.is_nonnegative(start)
            and sizes.is_at_most(start + count, length)
        ):
            return b.op("slice", x, axes=[axis], starts=[start], ends=[start + count])
        return b.op("gather", x, b.op("add", b.count([count], 0), b.size(start)), axis=axis)

    def _slice(self, op: mx.SliceOp) -> tuple[SSAValue, float | None]:
        x, fill = self.values[op.input], self.fills.get(op.input)
        for axis, (span, length) in enumerate(zip(op.spans, op.source.shape)):
            start, count = self.resolve(span.start), self.resolve(span.length)
            if (start, count) == (0, self.resolve(length)):
                continue
            if self.grows(start, count, length):
                x, fill = self._take(x, axis, start, self.pad(count)), None
            else:
                x = self.b.op(
                    "slice", x, axes=[axis], starts=[start], ends=[self.resolve(span.stop)]
                )
        return x, fill

    def _concatenate(self, op: mx.ConcatOp) -> tuple[SSAValue, float | None]:
        """New rows of a cache are scattered to their places. Any other part is selected there."""
        b, axis, shape = self.b, op.along, self.pad_shape(op.type.shape)
        first, *others = (part for part in op.parts if shaped(part).shape[axis] != 0)
        start, x = self.resolve(shaped(first).shape[axis]), self.values[first]
        is_cache = self.fills.get(first) == 0 and shaped(x).shape == shape and self.grows(start)
        x = self._take(x, axis, 0, shape[axis])
        for part in others:
            new, length = self.values[part], self.resolve(shaped(part).shape[axis])
            if is_cache := is_cache and not self.grows(length):
                positions = b.op("add", b.count(shaped(new).shape, axis), b.size(start))
                x = b.op("scatter_none", x, positions, new, axis=axis)
            else:
                is_earlier = b.op("less", b.count(shape, axis), b.size(start))
                x = b.select(is_earlier, x, self._take(new, axis, -start, shape[axis]), shape)
            start += length
        return x, 0 if is_cache else None

    def _pad_sides(self, op: mx.PadOp) -> tuple[SSAValue, float | None]:
        b, x, fill = self.b, self.values[op.input], self.fills.get(op.input)
        number = b.reshape(self.values[op.fill], 1)
        for axis, (sides, length) in enumerate(zip(op.sides, op.inputs[0].shape)):
            low, high, length = map(self.resolve, (*sides, length))
            padded = self.pad(op.type.shape[axis])
            is_there = fill is not None and fill == self._find_fill(op.fill) and self.grows(length)
            if low == 0 and (high == 0 or (is_there and padded == shaped(x).shape[axis])):
                continue
            x, fill = self._take(x, axis, -low, padded), None
            at = b.op("sub", b.count(shaped(x).shape, axis), b.size(low))
            is_inside = b.op("greater_or_equal", at, b.size(0)), b.op("less", at, b.size(length))
            x = b.select(b.op("bitwise_and", *is_inside), x, number, shaped(x).shape)
        return x, fill

    def _clamp(self, indices: SSAValue, length: int) -> SSAValue:
        """Return indices that count back from the real end of an axis, and stay before it."""
        b, at = self.b, self.values[indices]
        if not self.grows(length):
            return at
        at, zero, end = b.convert(at, i64), b.size(0, i64), b.size(self.resolve(length), i64)
        shape = shaped(at).shape
        at = b.select(b.op("less", at, zero), b.op("add", at, end), at, shape or [1])
        last = b.op("sub", end, b.size(1, i64))
        return b.reshape(b.op("max", b.op("min", at, last), zero), *shape)

    def _reduce(self, op: mx.ReduceOp) -> SSAValue:
        b, type = self.b, op.inputs[0]
        axes = [axis for axis in op.along if self.grows(type.shape[axis])]
        if not axes:
            return self._rebuild(op)
        if len(axes) > 1 or (op.kind == "reduce_mean" and not type.dtype.is_float):
            raise _refuse(op)
        if op.kind == "reduce_mean":
            terms = b.convert(self.fill(op.input, axes[0], 0), wide := type.dtype.computed)
            count = b.convert(b.size(self.resolve(op.num_reduced), i64), wide)
            return b.convert(
                b.op("div", b.op("reduce_sum", terms, axes=op.along), count), op.type.dtype
            )
        identity = int(op.kind == "reduce_prod")
        if op.kind in ("reduce_max", "reduce_min"):
            identity = _find_extremes(type)[op.kind == "reduce_min"]
        return self._rebuild(op, self.fill(op.input, axes[0], identity))


def _list_sizes(op: mx.TensorOp) -> list[int]:
    """Return the sizes among an op's attributes that its types may not show."""
    match op:
        case mx.DimOp():
            return [op.extreme]
        case mx.SliceOp():
            return [n for span in op.spans for n in span]
        case mx.PadOp():
            return [n for sides in op.sides for n in sides]
        case mx.ReindexOp():
            return list(op.symbol_values)
        case _:
            return []


def _pads_nothing(op: mx.TensorOp) -> bool:
    """Such an op is left where a cache was lengthened to its capacity, and would hide its update."""
    return isinstance(op, mx.PadOp) and op.type.shape == op.inputs[0].shape


def _find_extremes(type: Shaped) -> tuple[float, float]:
    if type.dtype.is_float and type.dtype.bits < 16:
        raise Error(f"{type.dtype} has no infinity with which to mask a cache's free rows")
    return (-math.inf, math.inf) if type.dtype.is_float else type.dtype.limits


def _refuse(op: mx.TensorOp) -> Error:
    operands = " and ".join(type.brief for type in op.inputs)
    return Error(f"{op.name} of {operands} cannot work along an axis that grows with a cache")

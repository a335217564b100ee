"""Ops that rearrange elements and compute nothing."""

import math

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from mixr.algebra.index import packed_strides
from mixr.dialects.migraphx.base import Ints, TensorOp, axis_of, require
from mixr.dialects.migraphx.shaped import Shaped, shaped


class ViewOp(TensorOp):
    input = operand_def(Shaped)

    @property
    def source(self) -> Shaped:
        return shaped(self.input)


@irdl_op_definition
class TransposeOp(ViewOp):
    """Result axis i is input axis permutation[i]."""

    name = "migraphx.transpose"
    permutation = prop_def(Ints)

    @property
    def order(self) -> tuple[int, ...]:
        return self["permutation"]

    def infer(self) -> Shaped:
        x, order = self.source, self.order
        require(
            sorted(order) == list(range(x.rank)),
            f"permutation {list(order)} must name each axis of {x.brief} once",
        )
        return Shaped.of([x.shape[i] for i in order], x.dtype, [x.strides[i] for i in order])


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The same elements in logical row-major order. The result is the standard shape."""

    name = "migraphx.reshape"
    dims = prop_def(Ints)

    def infer(self) -> Shaped:
        x, dims = self.source, list(self["dims"])
        require(min(dims, default=0) >= -1, f"dims {dims} has a negative length")
        require(dims.count(-1) <= 1, f"dims {dims} may leave only one length open with -1")
        shape = dims
        if -1 in dims:
            require(0 not in dims, f"dims {dims} cannot work out a -1 beside a 0")
            shape = [x.count // -math.prod(dims) if n == -1 else n for n in dims]
        require(
            math.prod(shape) == x.count,
            f"dims {dims} cannot hold the {x.count} elements of {x.brief}",
        )
        return Shaped.of(shape, x.dtype)


@irdl_op_definition
class SliceOp(ViewOp):
    name = "migraphx.slice"
    axes = prop_def(Ints)
    starts = prop_def(Ints)
    ends = prop_def(Ints)

    @property
    def spans(self) -> list[range]:
        """The positions kept, for each axis of the input."""
        x, axes, starts, ends = self.source, self["axes"], self["starts"], self["ends"]
        require(len(axes) == len(starts) == len(ends), "needs equally long axes, starts and ends")
        require(min(axes, default=0) >= 0, f"needs axes of 0 or more, but has {list(axes)}")
        axes = [axis_of(axis, x) for axis in axes]
        require(len(set(axes)) == len(axes), f"names an axis twice in {axes}")
        spans = [range(n) for n in x.shape]
        for axis, start, end in zip(axes, starts, ends):
            require(
                0 <= start < end <= x.shape[axis],
                f"cannot take [{start}, {end}) from axis {axis} of {x.brief}",
            )
            spans[axis] = range(start, end)
        return spans

    def infer(self) -> Shaped:
        return Shaped.of([len(span) for span in self.spans], self.source.dtype, self.source.strides)


class RepeatOp(ViewOp):
    """A broadcast. `out_lens` is wrong in some real files, so the result type gives the shape."""

    out_lens = opt_prop_def(Ints)

    @property
    def compact(self) -> tuple[int, ...]:
        """The result's shape with 1 at each axis that repeats. The input reshapes to this."""
        raise NotImplementedError

    def fits(self, compact: tuple[int, ...]) -> bool:
        return (
            len(compact) == self.type.rank
            and math.prod(compact) == self.source.count
            and all(n in (1, wanted) for n, wanted in zip(compact, self.type.shape))
        )

    def infer(self) -> Shaped:
        x, compact = self.source, self.compact
        require(self.fits(compact), f"cannot repeat {x.brief} to {self.type.brief}")
        kept = [stride for n, stride in zip(x.shape, x.strides) if n != 1]
        if [n for n in x.shape if n != 1] != [n for n in compact if n != 1] or 0 in kept:
            kept = [stride for n, stride in zip(compact, packed_strides(compact)) if n != 1]
        strides = iter(kept)
        return Shaped.of(
            self.type.shape, x.dtype, [0 if n == 1 else next(strides) for n in compact]
        )


@irdl_op_definition
class BroadcastOp(RepeatOp):
    """Input axis 0 lands on result axis `axis`."""

    name = "migraphx.broadcast"
    axis = prop_def(IntegerAttr)

    @property
    def compact(self) -> tuple[int, ...]:
        placed = (1,) * axis_of(self["axis"], self.type) + self.source.shape
        return placed + (1,) * (self.type.rank - len(placed))


@irdl_op_definition
class MultiBroadcastOp(RepeatOp):
    """Axes of length 1 repeat. Where the rank grows, strides of 0 mark the new axes."""

    name = "migraphx.multibroadcast"

    @property
    def compact(self) -> tuple[int, ...]:
        x, result = self.source, self.type
        marked = tuple(n if stride else 1 for n, stride in zip(result.shape, result.strides))
        aligned = (1,) * (result.rank - x.rank) + x.shape
        return marked if x.rank < result.rank and self.fits(marked) else aligned


@irdl_op_definition
class UnpackOp(TensorOp):
    """Each byte becomes two elements along `axis`: its low nibble, then its high one."""

    name = "migraphx.unpack"
    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> int:
        return axis_of(self["axis"], self.inputs[0])

    @property
    def is_unsigned(self) -> bool:
        return self.inputs[0].dtype.is_unsigned or bool(self["isUnsigned"])

    def infer(self) -> Shaped:
        (x,) = self.inputs
        for type in x, self.type:
            is_byte = not type.dtype.is_float and type.dtype.bits == 8
            require(is_byte, f"needs 8-bit integers, but has {type.brief}")
        shape = list(x.shape)
        shape[self.along] *= 2
        return Shaped.of(shape, self.type.dtype)

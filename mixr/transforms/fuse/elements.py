"""One element of a value, as a scalar expression of what is in memory."""

import math
from collections.abc import Collection
from itertools import accumulate

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Predicate, RangeCheck, Var, simplify_predicate
from mixr.algebra.scalar import (
    At,
    Contraction,
    InRange,
    Load,
    Reduce,
    Scalar,
    apply,
    cast,
    constant,
)
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import is_narrow
from mixr.dtypes import DType, bf16, i1, i32, i64
from mixr.transforms.fuse import arithmetic, views
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.numerics import is_shared
from mixr.transforms.fuse.views import Coordinates


def axes_of(shape: tuple[int, ...], prefix: str = "a") -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{i}", n) for i, n in enumerate(shape))


def coordinates(axes: tuple[Var, ...]) -> Coordinates:
    return tuple(axis.expr for axis in axes)


def is_anchor(op: mx.TensorOp) -> bool:
    anchors = isinstance(op, mx.ContractionOp | mx.ResizeOp)
    return anchors and all(type.count for type in (op.type, *op.inputs))


class Elements:
    """Expands values for one kernel.

    It computes the values placed in `anchor`, those in `inline`, and free ones; it loads the
    rest. Free values that take a reduction are computed only if it `reduces`. If it
    `always_contracts`, any product in an attention's score may be fused into an addition.
    """

    def __init__(
        self,
        graph: Graph,
        anchor: Anchor | None = None,
        inline: Collection[SSAValue] = (),
        reduces: bool = False,
        always_contracts: bool = False,
    ):
        self.graph, self.anchor, self.inline, self.reduces = graph, anchor, inline, reduces
        self.known: dict[tuple[SSAValue, Coordinates, Predicate], Scalar] = {}
        self.always_contracts = always_contracts
        self.computed: dict[SSAValue, Scalar] = {}
        self._wide: set[SSAValue] = set()

    def of(self, value: SSAValue, at: Coordinates, when: Predicate = ()) -> Scalar:
        """The element `at`. Where `when` fails, `at` may be out of range and nothing is read."""
        place = self.graph.places.get(value)
        if place and place.anchor is self.anchor:
            if value in place.anchor.gives:
                return self._round(value, place.anchor.gives[value][0])
            at, when = place.at, place.when
        key = value, at, when
        if key not in self.known:
            op = value.owner
            if isinstance(op, mx.TensorOp) and self._computes(op):
                element = self._round(value, self._compute(op, at, when))
                self.known[key] = self.computed[value] = element
                self.graph.wide_uses.update((v, op) for v in op.operands if v in self._wide)
            else:
                self.known[key] = self.graph.home(value).load(at, when)
        return self.known[key]

    def _round(self, value: SSAValue, element: Scalar) -> Scalar:
        """Round an element that was just computed, if its uses could tell."""
        dtype = mx.shaped(value).dtype
        if not is_narrow(dtype) or isinstance(value.owner, mx.LiteralOp):
            return element
        if value in self.graph.numerics.rounded:
            return arithmetic.round_to(element, dtype)
        if not arithmetic.is_widened(element, dtype):
            self._wide.add(value)
        return element

    def _computes(self, op: mx.TensorOp) -> bool:
        value, graph = op.result, self.graph
        if value in self.inline:
            return True
        if value in graph.stored:
            return False
        if isinstance(op, mx.ViewOp):
            return True
        if place := graph.places.get(value):
            # The narrower value is the one to store, unless it is a sum not yet rounded.
            widens = isinstance(op, mx.ConvertOp) and op.type.dtype.bits > op.inputs[0].dtype.bits
            return place.anchor is self.anchor or (
                widens and op.operands[0] not in place.anchor.gives
            )
        return self.reduces or value not in graph.reduced

    def _compute(self, op: mx.TensorOp, at: Coordinates, when: Predicate) -> Scalar:
        dtype = op.type.dtype
        if not op.type.count:
            return constant(dtype.computed, 0)
        match op:
            case mx.LiteralOp():
                return self.graph.literal(op).element(at, when)
            case mx.ViewOp():
                return self.of(op.input, views.to_operand(op, at), when)
            case mx.ElementwiseOp():
                operands = zip(op.operands, op.inputs)
                args = [self.of(v, views.unrepeated(at, type.shape), when) for v, type in operands]
                if self._must_be_exact(op, args):
                    return arithmetic.exact_elementwise(op, args)
                return arithmetic.elementwise(op, args)
            case mx.UnpackOp():
                halved = (*at[: op.along], at[op.along] // 2, *at[op.along + 1 :])
                byte = self.of(op.input, halved, when)
                shift = cast(scalar.Index(i32, 4 - at[op.along] % 2 * 4), byte.type)
                high = apply("arith.shli", byte, shift)
                return arithmetic.shifted_right(high, constant(byte.type, 4), op.is_unsigned)
            case mx.GatherOp():
                return self._gathered(op, at, when)
            case mx.ConcatOp() | mx.PadOp():
                return self._assembled(op, at, when)
            case mx.ReduceOp() | mx.SoftmaxOp():
                return self._reduction(op, at, when)
        assert isinstance(op, mx.ContractionOp)
        if not is_anchor(op):
            return constant(dtype.computed, 0)
        return finished(self.product(op, at), dtype)

    def _must_be_exact(self, op: mx.ElementwiseOp, args: list[Scalar]) -> bool:
        """Whether a use could tell that an op took a shortcut."""
        value, numerics = op.result, self.graph.numerics
        if op.kind != "add":
            divides = op.kind in ("div", "recip")
            return value in numerics.decisive or (divides and value in numerics.near_edges)
        products = [v for v, x in zip(op.operands, args) if arithmetic.may_be_product(x)]
        if not products or self.always_contracts:
            return False
        # A back end contracts where it sees fit, which may be in only one of two kernels.
        is_compared = value in numerics.decisive or value in self.graph.compared
        return is_compared or value in self.graph.recomputed or any(map(is_shared, products))

    def _gathered(self, op: mx.GatherOp, at: Coordinates, when: Predicate) -> Scalar:
        (x, indices), axis = op.inputs, op.along
        before, own, after = at[:axis], at[axis : axis + indices.rank], at[axis + indices.rank :]
        if (counted := self.graph.counted_position(op, own)) is not None:
            return self.of(op.input, (*before, counted, *after), when)
        (moving,) = self.graph.bound_axes(op, [x.shape[axis]])
        inner = Elements(self.graph)
        body = inner.of(op.input, (*before, moving.expr, *after), when)
        self._wide |= inner._wide & {op.input}
        index = cast(self.of(op.indices, own, when), i64, indices.dtype.is_unsigned)
        zero, length, last = (constant(i64, n) for n in (0, moving.extent, moving.extent - 1))
        if not indices.dtype.is_unsigned:
            negative = apply("arith.cmpi", index, zero, flag="slt")
            index = arithmetic.select(negative, apply("arith.addi", index, length), index)
            index = apply("arith.maxsi", index, zero)
        position = cast(apply("arith.minui", index, last), i32 if moving.extent < 2**31 else i64)
        return At(body.type, moving, position, body) if moving in body.vars else body

    def _assembled(self, op: mx.ConcatOp | mx.PadOp, at: Coordinates, when: Predicate) -> Scalar:
        """Each operand covers a box of the result, from its corner on."""
        result: Scalar | None = None
        if isinstance(op, mx.PadOp):
            result = self.of(op.fill, (ZERO,) * op.inputs[1].rank)
            boxes = [(op.input, [low for low, _ in op.sides])]
        else:
            starts = accumulate((x.shape[op.along] for x in op.inputs), initial=0)
            corners = ([start * (i == op.along) for i in range(len(at))] for start in starts)
            boxes = zip(op.parts, corners)
        for part, corner in boxes:
            moved, type = tuple(c - start for c, start in zip(at, corner)), mx.shaped(part)
            sides = zip(moved, type.shape, op.type.shape)
            inside = simplify_predicate(RangeCheck(c, n) for c, n, whole in sides if n != whole)
            if type.count and not any(bound.never for bound in inside):
                x = self.of(part, moved, simplify_predicate([*when, *inside]))
                result = (
                    arithmetic.select(InRange(i1, inside), x, result) if result and inside else x
                )
        return result or constant(op.type.dtype.computed, 0)

    def _reduction(
        self, op: mx.ReduceOp | mx.SoftmaxOp, at: Coordinates, when: Predicate
    ) -> Scalar:
        dtype, along = op.type.dtype, op.along
        extents = [op.inputs[0].shape[axis] for axis in along]
        count, combiner = math.prod(extents), arithmetic.combiner(op)
        if not count:
            undefined = isinstance(op, mx.ReduceMeanOp) and dtype.is_float
            return constant(
                dtype.computed, math.nan if undefined else scalar.identity(combiner, dtype)
            )
        partials = None if op.input in self.inline else self.graph.partials.get(op)
        axes = self.graph.bound_axes(
            op, [partials.type.shape[i] for i in along] if partials else extents
        )
        moving = dict(zip(along, coordinates(axes)))
        each_at = tuple(moving.get(i, c) for i, c in enumerate(at))
        x = partials.load(each_at, when) if partials else self.of(op.input, each_at, when)

        if isinstance(op, mx.SoftmaxOp):
            top, flag = Reduce(x.type, "arith.maximumf", axes, x), arithmetic.precision(dtype)
            each, own = (
                apply("math.exp", apply("arith.subf", element, top), flag=flag)
                for element in (x, self.of(op.input, at, when))
            )
            total = Reduce(x.type, "arith.addf", axes, each)
            return apply("arith.mulf", own, apply("arith.divf", constant(x.type, 1), total))
        total = Reduce(x.type, combiner, axes, x)
        if not isinstance(op, mx.ReduceMeanOp):
            return arithmetic.wrapped(total, dtype)
        if dtype.is_float:
            return apply("arith.divf", total, constant(x.type, count))
        total = Reduce(i64, "arith.addi", axes, cast(x, i64, dtype.is_unsigned))
        return cast(arithmetic.divide(total, constant(i64, count), dtype), x.type)

    def product(self, op: mx.ContractionOp, at: Coordinates) -> Contraction:
        """An element of a contraction, before it is converted to the result's type."""
        if isinstance(op, mx.AnyConvolutionOp):
            axes, lhs, rhs, exists = self._convolution(op, at)
        else:
            (a, b), exists = op.inputs[:2], ()
            axes = self.graph.bound_axes(op, [a.shape[-1]])
            batch = at[:-2] if b.shape[:-2] == a.shape[:-2] else (ZERO,) * (b.rank - 2)
            places = (*at[:-1], axes[0].expr), (*batch, axes[0].expr, at[-1])
            lhs, rhs = (self._factor(op, side, places[side], ()) for side in (0, 1))
        widest = max((op.type.dtype, op.inputs[0].dtype), key=lambda dtype: dtype.bits)
        accumulator = widest.computed if widest.is_float or widest.bits > 32 else i32
        # Zero times any integer is zero, so there an absent term needs no guard.
        return Contraction(accumulator, axes, lhs, rhs, exists if accumulator.is_float else ())

    def _factor(self, op: mx.ContractionOp, side: int, at: Coordinates, when: Predicate) -> Scalar:
        """An operand's element, in the narrowest type that holds it. Padding is zero."""
        dtype = op.inputs[side].dtype
        source = self
        if self.always_contracts and op.operands[side] not in self.inline:  # It is Q, K or V.
            source = Elements(self.graph, inline=self.inline)
        x = source.of(op.operands[side], at, when)
        self._wide |= source._wide
        if len(op.operands) > 2:
            x = apply("arith.mulf", x, self.of(op.operands[side + 2], at, when))
            # A power of two times an f4 is exact in bf16.
            exact = all(scale.dtype.bits == 8 for scale in op.inputs[2:])
            x = cast(x, bf16) if exact else x
        elif dtype.is_float:
            x = cast(x, dtype)
        elif dtype.is_unsigned:
            x = cast(x, i64 if op.type.dtype.bits > 32 else i32, unsigned=True)
        if when and not isinstance(x, Load):
            x = arithmetic.select(InRange(i1, when), x, constant(x.type, 0))
        return x

    def _convolution(
        self, op: mx.AnyConvolutionOp, at: Coordinates
    ) -> tuple[tuple[Var, ...], Scalar, Scalar, Predicate]:
        """Return the axes of the sum, its two factors, and where a tap meets a pixel."""
        (x, w), windows, (image, channel, *position) = op.inputs, op.windows, at
        inputs, outputs = x.shape[1] // op.groups, op.type.shape[1] // op.groups
        axes = self.graph.bound_axes(op, [inputs, *w.shape[2:]])
        depth, *taps = coordinates(axes)
        source = channel // outputs * inputs + depth
        spatial = list(zip(position, taps, windows))
        if isinstance(op, mx.BackwardsDataConvolutionOp):
            steps = [p + a.low - tap * a.dilation for p, tap, a in spatial]
            pixel = [step // a.stride for step, a in zip(steps, windows)]
            inside = [RangeCheck(step % a.stride, 1) for step, a in zip(steps, windows)]
            weight = (source, channel % outputs, *taps)
        else:
            pixel = [p * a.stride + tap * a.dilation - a.low for p, tap, a in spatial]
            inside, weight = [], (channel, depth, *taps)
        when = simplify_predicate(
            [*inside, *(RangeCheck(p, n) for p, n in zip(pixel, x.shape[2:]))]
        )
        return (
            axes,
            self._factor(op, 0, (image, source, *pixel), when),
            self._factor(op, 1, weight, ()),
            when,
        )


def finished(total: Scalar, dtype: DType) -> Scalar:
    """An accumulator as an element of a contraction's result."""
    return arithmetic.wrapped(cast(total, dtype.computed), dtype)

"""Views: ops that rearrange elements and compute nothing. Fusion folds them into index maps."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr
from xdsl.interfaces import HasCanonicalizationPatternsInterface
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, traits_def
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from mixr.algebra.index import (
    ZERO,
    Expr,
    Predicate,
    RangeCheck,
    delinearize,
    packed_strides,
    reshape,
)
from mixr.algebra.sizes import as_length, drop_assumptions, is_nonnegative, is_symbolic
from mixr.dialects.interfaces import Coordinates, IndexMapping
from mixr.dialects.migraphx.base import (
    Ints,
    Sizes,
    TensorOp,
    has_fixed_strides,
    is_negative,
    normalize_axis,
    read_ints,
    require,
)
from mixr.dialects.migraphx.error_bounds import Estimate
from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.migraphx.traits import CarriesRole, KeepsSign, Linear, Selection
from mixr.dialects.migraphx.values import Array
from mixr.support.lazy_numpy import np


class MoveOp(TensorOp):
    """An op that only moves elements, so its `evaluate` takes arrays of any type."""

    traits = traits_def(Selection(), Linear())

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        return self.evaluate(*(x.errors for x in operands))


class ViewOp(MoveOp, IndexMapping, HasCanonicalizationPatternsInterface):
    """A move whose index map has an inverse, so that it can also join the kernel before it."""

    input = operand_def(Shaped)
    traits = traits_def(KeepsSign(), CarriesRole())

    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return ComposeTransposes(), ComposeReshapes(), ComposeSlices(), DropIdentityViews()

    @property
    def source(self) -> Shaped:
        return shaped(self.input)

    @property
    def is_identity(self) -> bool:
        """This says whether it leaves each element where it is."""
        return self.source.shape == self.type.shape

    def to_result(self, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
        """Return where the operand's element `at` lands, and when. `copy` counts its repeats."""
        raise NotImplementedError


@irdl_op_definition
class TransposeOp(ViewOp):
    """Result axis i is input axis permutation[i]."""

    name = "migraphx.transpose"
    permutation = prop_def(Ints)

    @property
    def order(self) -> tuple[int, ...]:
        return read_ints(self.permutation)

    @property
    def is_identity(self) -> bool:
        return list(self.order) == sorted(self.order)

    def infer(self) -> Shaped:
        x, order = self.source, self.order
        require(
            sorted(order) == list(range(x.rank)),
            f"permutation {list(order)} must name each axis of {x.brief} once",
        )
        return Shaped.of([x.shape[i] for i in order], x.dtype, [x.strides[i] for i in order])

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def to_operand(self, at: Coordinates) -> Coordinates:
        return tuple(at[self.order.index(axis)] for axis in range(len(at)))

    def to_result(self, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
        return tuple(at[axis] for axis in self.order), ()


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The result has the same elements in logical row-major order, and the standard strides."""

    name = "migraphx.reshape"
    dims = prop_def(Sizes)

    def infer(self) -> Shaped:
        x, dims = self.source, list(read_ints(self.dims))
        require(not is_negative(*(n + 1 for n in dims)), f"dims {dims} has a negative length")
        require(dims.count(-1) <= 1, f"dims {dims} may leave only one length open with -1")
        shape = dims
        if -1 in dims:
            require(0 not in dims, f"dims {dims} cannot work out a -1 beside a 0")
            shape = [x.count // -math.prod(dims) if n == -1 else n for n in dims]
        require(
            _may_hold(shape, x.count),
            f"dims {dims} cannot hold the {x.count} elements of {x.brief}",
        )
        return Shaped.of(shape, x.dtype)

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        dims = read_ints(self.dims)
        return [] if -1 in dims else [(math.prod(dims), self.source.count)]

    def list_requirements(self) -> Iterable[int]:
        return [drop_assumptions(self.type.count - self.source.count)]

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.type.shape)

    def to_operand(self, at: Coordinates) -> Coordinates:
        return reshape(at, self.type.shape, self.source.shape)

    def to_result(self, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
        return reshape(at, self.source.shape, self.type.shape), ()


def _may_hold(shape: Sequence[int], count: int) -> bool:
    """Tell whether a shape has so many elements, or does if one of its quotients is exact."""
    if math.prod(shape) == count:
        return True
    shape, count = [*map(drop_assumptions, shape)], drop_assumptions(count)
    if math.prod(shape) == count:
        return True
    others = (math.prod(shape[:i] + shape[i + 1 :]) for i in range(len(shape)))
    return any(
        is_symbolic(n) and rest != 0 and is_nonnegative(rest) and count // rest == n
        for n, rest in zip(shape, others)
    )


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return as_length(self.stop - self.start)


@irdl_op_definition
class SliceOp(ViewOp):
    name = "migraphx.slice"
    axes = prop_def(Ints)
    starts = prop_def(Sizes)
    ends = prop_def(Sizes)

    @property
    def spans(self) -> list[Span]:
        """The positions kept, for each axis of the input."""
        x, (axes, starts, ends) = self.source, map(read_ints, (self.axes, self.starts, self.ends))
        require(len(axes) == len(starts) == len(ends), "needs equally long axes, starts and ends")
        require(min(axes, default=0) >= 0, f"needs axes of 0 or more, but has {list(axes)}")
        axes = [normalize_axis(axis, x) for axis in axes]
        require(len(set(axes)) == len(axes), f"names an axis twice in {axes}")
        spans = [Span(0, n) for n in x.shape]
        for axis, start, end in zip(axes, starts, ends):
            require(
                not is_negative(start, end - start - 1, x.shape[axis] - end),
                f"cannot take [{start}, {end}) from axis {axis} of {x.brief}",
            )
            spans[axis] = Span(start, end)
        return spans

    @property
    def is_identity(self) -> bool:
        return super().is_identity and all(span.start == 0 for span in self.spans)

    def list_requirements(self) -> Iterable[int]:
        for span, n in zip(self.spans, self.source.shape):
            yield from (span.start, n - span.stop)

    def infer(self) -> Shaped:
        return Shaped.of(
            [span.length for span in self.spans], self.source.dtype, self.source.strides
        )

    def evaluate(self, x: Array) -> Array:
        return x[(*(slice(span.start, span.stop) for span in self.spans), ...)]

    def to_operand(self, at: Coordinates) -> Coordinates:
        return tuple(c + span.start for c, span in zip(at, self.spans))

    def to_result(self, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
        moved = tuple(c - span.start for c, span in zip(at, self.spans))
        return moved, tuple(RangeCheck(c, n) for c, n in zip(moved, self.type.shape))


class AnyBroadcastOp(ViewOp):
    """A broadcast. `out_lens` is wrong in some real files, so the result type gives the shape."""

    out_lens = opt_prop_def(Sizes)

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

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x.reshape(self.compact), self.type.shape)

    def to_operand(self, at: Coordinates) -> Coordinates:
        return reshape(unbroadcast(at, self.compact), self.compact, self.source.shape)

    def to_result(self, at: Coordinates, copy: Expr) -> tuple[Coordinates, Predicate]:
        repeats = [n // kept for n, kept in zip(self.type.shape, self.compact)]
        parts = zip(reshape(at, self.source.shape, self.compact), delinearize(copy, repeats))
        return tuple(kept + repeat for kept, repeat in parts), ()


@irdl_op_definition
class BroadcastOp(AnyBroadcastOp):
    """Input axis 0 lands on result axis `axis`."""

    name = "migraphx.broadcast"
    axis = prop_def(IntegerAttr)

    @property
    def compact(self) -> tuple[int, ...]:
        placed = (1,) * normalize_axis(self.axis, self.type) + self.source.shape
        return placed + (1,) * (self.type.rank - len(placed))

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        return [(n, wanted) for n, wanted in zip(self.compact, self.type.shape) if n != 1]


@irdl_op_definition
class MultiBroadcastOp(AnyBroadcastOp):
    """Axes of length 1 repeat. Where the rank grows, strides of 0 mark the new axes."""

    name = "migraphx.multibroadcast"

    @property
    def compact(self) -> tuple[int, ...]:
        x, result = self.source, self.type
        marked = tuple(n if stride != 0 else 1 for n, stride in zip(result.shape, result.strides))
        aligned = (1,) * (result.rank - x.rank) + x.shape
        return marked if x.rank < result.rank and self.fits(marked) else aligned

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        x, result = self.source, self.type
        own = [n for n in x.shape if n != 1]
        marked = [n for n, stride in zip(result.shape, result.strides) if stride != 0 and n != 1]
        if x.rank < result.rank and len(own) == len(marked):
            return zip(own, marked)
        return [(n, wanted) for n, wanted in zip(x.shape[::-1], result.shape[::-1]) if n != 1]


def unbroadcast(at: Coordinates, shape: tuple[int, ...]) -> Coordinates:
    """Return the element of `shape` that repeats to `at`. Missing leading axes repeat too."""
    return tuple(ZERO if n == 1 else c for c, n in zip(at[len(at) - len(shape) :], shape))


def _replace(rewriter: PatternRewriter, old: ViewOp, new: ViewOp) -> None:
    new.location = old.location
    rewriter.replace(old, new)


class ComposeTransposes(RewritePattern):
    """transpose(transpose(x, p), q) -> transpose(x, [p[i] for i in q])"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: TransposeOp, rewriter: PatternRewriter, /) -> None:
        inner = outer.input.owner
        if not isinstance(inner, TransposeOp):
            return
        order = [inner.order[i] for i in outer.order]
        _replace(rewriter, outer, TransposeOp.make([inner.input], [outer.type], permutation=order))


class ComposeReshapes(RewritePattern):
    """reshape(reshape(x, a), b) -> reshape(x, b)"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: ReshapeOp, rewriter: PatternRewriter, /) -> None:
        inner = outer.input.owner
        if not isinstance(inner, ReshapeOp) or not _may_hold(outer.type.shape, inner.source.count):
            return
        _replace(
            rewriter, outer, ReshapeOp.make([inner.input], [outer.type], dims=outer.type.shape)
        )


class ComposeSlices(RewritePattern):
    """x[a:b][c:d] -> x[a + c : a + d]"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, outer: SliceOp, rewriter: PatternRewriter, /) -> None:
        inner = outer.input.owner
        if not isinstance(inner, SliceOp):
            return
        spans = [
            Span(first.start + then.start, first.start + then.stop)
            for first, then in zip(inner.spans, outer.spans)
        ]
        axes = [axis for axis, n in enumerate(inner.source.shape) if spans[axis] != (0, n)]
        starts, ends = [spans[axis].start for axis in axes], [spans[axis].stop for axis in axes]
        both = SliceOp.make([inner.input], [outer.type], axes=axes, starts=starts, ends=ends)
        _replace(rewriter, outer, both)


class DropIdentityViews(RewritePattern):
    """view(x) -> x, if it leaves each element where it is."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ViewOp, rewriter: PatternRewriter, /) -> None:
        if op.is_identity and (op.source == op.type or not has_fixed_strides(op.result)):
            rewriter.replace(op, [], [op.input])


def find_users_through_views(value: SSAValue) -> Iterator[Operation]:
    """Yield the ops that use a value, and look through those that are views."""
    values = [value]
    while values:
        for use in values.pop().uses:
            if isinstance(op := use.operation, ViewOp):
                values.append(op.result)
            else:
                yield op

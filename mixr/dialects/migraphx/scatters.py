"""Ops that write updates into a copy of a tensor, at positions that come from data."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def

from mixr.dialects.interfaces import Accumulating, OwnKernel
from mixr.dialects.migraphx.base import TensorOp, normalize_axis, require, require_same_dtype
from mixr.dialects.migraphx.error_bounds import (
    LIKELY_JUMP,
    ONE_ROUNDING,
    REACH,
    Estimate,
    add_in_quadrature,
    combine,
    find_rounding_error,
)
from mixr.dialects.migraphx.scalars import name_arithmetic, name_extreme
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import KeepsIntegers, KeepsSign, Linear, Selection
from mixr.dialects.migraphx.values import Array, clamp_indices, drop_non_finite
from mixr.support.lazy_numpy import np


class ScatterOp(TensorOp, OwnKernel):
    """Each update goes to the element of `input` that lies where it does, but for `axis`.

    Its position along `axis` is its index: a negative one counts from the end, and others clamp.
    The indices broadcast to the shape of the updates.
    """

    input = operand_def(Shaped)
    indices = operand_def(Shaped)
    updates = operand_def(Shaped)
    axis = prop_def(IntegerAttr)
    traits = traits_def(KeepsIntegers(), KeepsSign())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.inputs[0])

    @property
    def combiner(self) -> str | None:
        """The lowering applies an update with this `arith` op. Without one, it replaces."""
        return None

    def infer(self) -> Shaped:
        (x, indices, updates), axis = self.inputs, self.along
        require_same_dtype(x, updates)
        require(not indices.dtype.is_float, f"needs integer indices, but has {indices.brief}")
        others = [type.shape[:axis] + type.shape[axis + 1 :] for type in (x, updates)]
        require(
            updates.rank == x.rank and others[0] == others[1],
            f"needs updates that differ from {x.brief} only along axis {axis}, not {updates.brief}",
        )
        repeats = all(n in (1, wanted) for n, wanted in zip(indices.shape, updates.shape))
        require(
            indices.rank == x.rank and repeats,
            f"cannot repeat the indices {indices.brief} to the updates {updates.brief}",
        )
        require(updates.count != 0 or x.count == 0, f"needs an update, but has {updates.brief}")
        require(x.count != 0 or updates.count == 0, f"cannot write to an empty axis of {x.brief}")
        return Shaped.of(x.shape, x.dtype)

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        x, indices, updates = (type.shape for type in self.inputs)
        yield from (pair for axis, pair in enumerate(zip(x, updates)) if axis != self.along)
        yield from ((n, wanted) for n, wanted in zip(indices, updates) if n != 1)

    def list_requirements(self) -> Iterable[int]:
        return [x.shape[self.along] - 1 for x in self.inputs[::2] if x.count != 0]

    def locate(self, indices: Array) -> tuple[Array, ...]:
        """Return the coordinates of the element that each update goes to."""
        shape, length = self.inputs[2].shape, self.type.shape[self.along]
        coordinates = list(np.indices(shape, sparse=True))
        coordinates[self.along] = np.broadcast_to(clamp_indices(indices, length), shape)
        return tuple(coordinates)

    def scatter(
        self, function: "np.ufunc", x: Array, indices: Array, updates: Array | int
    ) -> Array:
        result = np.array(x)
        function.at(result, self.locate(indices), updates)
        return result

    def count_updates(self, indices: Array) -> Array:
        return self.scatter(np.add, np.zeros(self.type.shape), indices, 1)

    def add_up(self, x: Array, indices: Array, updates: Array) -> Array:
        """Return the root of the sum of the squares of each element's terms."""
        return add_in_quadrature(lambda a, b: self.scatter(np.add, a, indices, b), x, updates)

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        x, indices, updates = operands
        error = self.propagate_data_error(x, indices.value, updates, result)
        if indices.error is None or not result.size:
            return error
        jump = LIKELY_JUMP * self.measure_jump(x, updates, result)
        return np.where(self._find_reachable(indices), combine(error, np.asarray(jump)), error)

    def propagate_data_error(
        self, x: Estimate, indices: Array, updates: Estimate, result: Array
    ) -> Array:
        """Return the result's error if every index is certain."""
        raise NotImplementedError

    def measure_jump(self, x: Estimate, updates: Estimate, result: Array) -> float:
        """Return how far an element can move if it gains or loses an update."""
        sizes = x.size, updates.size
        if not all(np.isfinite(each.real).all() for each in (x, updates)):
            return np.inf
        return sum(float(size.max(initial=0)) for size in sizes)

    def _find_reachable(self, indices: Estimate) -> Array:
        """Find the elements that an uncertain index could name."""
        length, shape = self.type.shape[self.along], list(self.type.shape)
        at = list(self.locate(indices.value))
        reach = np.minimum(np.ceil(REACH * indices.errors), length).astype(np.int64)
        may_wrap = np.abs(indices.real) <= reach  # From 0, it may fall to the end of the axis.
        first = np.where(may_wrap, 0, np.maximum(at[self.along] - reach, 0))
        end = np.where(may_wrap, length, np.minimum(at[self.along] + reach + 1, length))
        shape[self.along] += 1
        steps = np.zeros(shape, np.int64)
        for edge, sign in (first, 1), (end, -1):
            at[self.along] = edge
            np.add.at(steps, tuple(at), np.where(reach > 0, sign, 0))
        return steps.cumsum(self.along).take(np.arange(length), self.along) > 0


@irdl_op_definition
class ScatterNoneOp(ScatterOp):
    """An update replaces its element. Of several for one element, the last along the axis wins."""

    name = "migraphx.scatter_none"
    traits = traits_def(Selection(), Linear())

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        numbers = np.indices(updates.shape, sparse=True)[self.along]
        last = self.scatter(np.maximum, np.full(x.shape, -1), indices, numbers)
        return np.where(last < 0, x, np.take_along_axis(updates, last, self.along))

    def propagate_data_error(
        self, x: Estimate, indices: Array, updates: Estimate, result: Array
    ) -> Array:
        return self.evaluate(x.errors, indices, updates.errors)


@irdl_op_definition
class ScatterAddOp(ScatterOp, Accumulating):
    name = "migraphx.scatter_add"
    traits = traits_def(Linear())

    @property
    def combiner(self) -> str:
        return name_arithmetic("add", self.type.dtype)

    @property
    def num_terms(self) -> int:
        return 1 + self.inputs[2].shape[self.along]

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return self.scatter(np.add, x, indices, updates)

    def propagate_data_error(
        self, x: Estimate, indices: Array, updates: Estimate, result: Array
    ) -> Array:
        return self.add_up(x.errors, indices, updates.errors)

    def find_own_error(self, operands: Sequence[Array], result: Array) -> Array:
        """Each addition rounds a partial sum, which wanders by the terms on its way to the total."""
        x, indices, updates = operands
        wander = self.add_up(drop_non_finite(x), indices, drop_non_finite(updates))
        partial = combine(np.abs(drop_non_finite(result)), wander)
        rounded = partial * np.sqrt(self.count_updates(indices))
        return find_rounding_error(rounded, self.type.dtype.computed)


@irdl_op_definition
class ScatterMulOp(ScatterOp, Accumulating):
    name = "migraphx.scatter_mul"

    @property
    def combiner(self) -> str:
        return name_arithmetic("mul", self.type.dtype)

    @property
    def num_terms(self) -> int:
        return 1 + self.inputs[2].shape[self.along]

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return self.scatter(np.multiply, x, indices, updates)

    def propagate_data_error(
        self, x: Estimate, indices: Array, updates: Estimate, result: Array
    ) -> Array:
        """A factor that is within reach of 0 has no relative error, so the sizes bound it."""
        own, others = (np.where(a.errors == 0, 0, a.errors / a.size) for a in (x, updates))
        relative = np.abs(result) * np.expm1(REACH * self.add_up(own, indices, others))
        own, others = (a.size + REACH * a.errors for a in (x, updates))
        return np.fmin(relative, self.evaluate(own, indices, others) - np.abs(result)) / REACH

    def measure_jump(self, x: Estimate, updates: Estimate, result: Array) -> float:
        return np.inf

    def find_own_error(self, operands: Sequence[Array], result: Array) -> Array:
        """The product of any of an element's factors may be formed, and may leave the type's range."""
        (x, indices, updates), dtype = operands, self.type.dtype.computed
        own, others = (np.maximum(np.abs(drop_non_finite(a)), 1) for a in (x, updates))
        largest, count = self.evaluate(own, indices, others), self.count_updates(indices)
        error = ONE_ROUNDING * dtype.epsilon * np.sqrt(count) * np.abs(drop_non_finite(result))
        error = np.where(largest < dtype.finfo.max, error + largest * dtype.finfo.tiny, np.inf)
        return np.where(count > 0, error, 0)


class ScatterExtremeOp(ScatterOp):
    """An element keeps the greatest or the least of itself and its updates. A NaN wins."""

    traits = traits_def(Selection())

    def propagate_data_error(
        self, x: Estimate, indices: Array, updates: Estimate, result: Array
    ) -> Array:
        """The result lies between what it is if all its candidates fall, and if all rise."""
        error = np.zeros(result.shape)
        for sign in -1, 1:
            own, others = (a.real + sign * REACH * drop_non_finite(a.errors) for a in (x, updates))
            moved = drop_non_finite(self.evaluate(own, indices, others) - result)
            error = np.maximum(error, np.abs(moved) / REACH)
        largest = self.scatter(np.maximum, x.errors, indices, updates.errors)
        return np.where(np.isinf(largest), np.inf, error)


@irdl_op_definition
class ScatterMaxOp(ScatterExtremeOp):
    name = "migraphx.scatter_max"

    @property
    def combiner(self) -> str:
        return name_extreme("max", self.type.dtype)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return self.scatter(np.maximum, x, indices, updates)


@irdl_op_definition
class ScatterMinOp(ScatterExtremeOp):
    name = "migraphx.scatter_min"

    @property
    def combiner(self) -> str:
        return name_extreme("min", self.type.dtype)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return self.scatter(np.minimum, x, indices, updates)

"""Find the values that carry positions, indices or other integers, and those that become angles.

Rounding keeps a value's leading digits. That suits an activation, but in bf16 the positions 1,022
to 1,028 are all 1,024. Integers start at an input, a comparison, a cast, a floor, or a constant that counts.
They pass through views, casts and arithmetic. They end where something else takes over:

- a function such as exp, tanh, cos or softmax, or a quantization to 8 bits;
- a lookup, whose result is the table's and not the index's;
- a multiplication with a whole tensor of data, as when a mask is applied;
- a product that mixes many terms, so that no integer input keeps a whole network in f32.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra.hints import hint
from mixr.algebra.sizes import measure_magnitude
from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.traits import KeepsIntegers, Linear
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import f32
from mixr.reference.arrays import view

LEAST_DEPTH = 8
"""Of the shallowest matrix instruction. A product with fewer terms is little more than a scaling."""
LEAST_COUNT = 16
"""Evenly spaced values that a constant needs to be taken for positions."""
EXACT_IN_BF16, EXACT_IN_F32 = 2**8, 2**24
SAMPLE = 1 << 14


class ContentKind(IntEnum):
    CONSTANT = 0
    DATA = 1
    """Floats that depend on an input."""
    ACTIVATION = 2
    """Data that has been through a product."""
    MIXED = 3
    """Integers added to data, or set beside it."""
    INTEGERS = 4
    """Made only of integers, constants and scales."""


@dataclass(frozen=True)
class Content:
    kind: ContentKind
    origin: str = ""
    """Where its integers are from, if it has any."""
    is_byte: bool = False
    """Whether they are from an input of 8 bits or fewer, which may be a quantized weight."""


def find_constant_behind(value: SSAValue, weights: Mapping[SSAValue, Array]) -> Array | None:
    """Return the elements of the literal or the weight of which a value is a view."""
    while isinstance(value.owner, mx.ViewOp):
        value = value.owner.input
    if isinstance(value.owner, mx.LiteralOp):
        return value.owner.distinct
    return view(weights[value], shaped(value)) if value in weights else None


class IntegerFlow:
    def __init__(self, function: FuncOp, weights: Mapping[SSAValue, Array]):
        self.weights, self.contents = weights, dict[SSAValue, Content]()
        inputs = signature.input_names(function)
        for number, argument in enumerate(function.args):
            dtype = shaped(argument).dtype
            if argument in weights or number >= len(inputs):
                self.contents[argument] = self._classify_constant(argument)
            elif dtype.is_float:
                self.contents[argument] = Content(ContentKind.DATA)
            else:
                origin = f"the integer input '{inputs[number]}'"
                self.contents[argument] = Content(ContentKind.INTEGERS, origin, dtype.bits <= 8)
        for op in function.body.ops:
            if isinstance(op, mx.TensorOp):
                self.contents[op.result] = self._classify_result(op)

    def origin(self, op: mx.ContractionOp) -> str | None:
        """Say where the integers that feed a product are from, if any do."""
        lhs, rhs = self._look_up(op.lhs), self._look_up(op.rhs)
        return lhs.origin or (None if rhs.is_byte else rhs.origin) or None

    def _look_up(self, value: SSAValue) -> Content:
        return self.contents.get(value, Content(ContentKind.DATA))  # The result of a call is data.

    def _classify_constant(self, value: SSAValue) -> Content:
        data = find_constant_behind(value, self.weights)
        if data is not None and shaped(value).dtype.bits > 8 and _holds_positions(data):
            return Content(ContentKind.INTEGERS, "a constant that holds positions or indices")
        return Content(ContentKind.CONSTANT)

    def _classify_result(self, op: mx.TensorOp) -> Content:
        if isinstance(op, mx.LiteralOp):
            return self._classify_constant(op.result)
        if isinstance(op, mx.IotaOp):
            return Content(ContentKind.INTEGERS, "a constant that holds positions or indices")
        everything = [self._look_up(x) for x in op.operands]
        if all(each.kind is ContentKind.CONSTANT for each in everything):
            return Content(ContentKind.CONSTANT)
        if isinstance(op, mx.ContractionOp):
            return self._classify_product(op)
        dtype = op.type.dtype
        is_activation = any(each.kind is ContentKind.ACTIVATION for each in everything)
        data = Content(ContentKind.ACTIVATION if is_activation else ContentKind.DATA)
        sources = {x: self._look_up(x) for x in _list_data_operands(op)}
        carried = max(sources.values(), key=lambda each: each.kind)

        if isinstance(op, mx.ComparisonOp | mx.IsNanOp | mx.TopKIndicesOp):
            return Content(ContentKind.INTEGERS, carried.origin or "a comparison")
        if not dtype.is_float and carried.kind is not ContentKind.INTEGERS:
            is_cast = isinstance(op, mx.ConvertOp) and op.inputs[0].dtype.is_float
            if (is_cast or carried.kind is ContentKind.CONSTANT) and dtype.bits > 8:
                return Content(ContentKind.INTEGERS, "integers that the graph computes")
            if is_cast:
                return data
        if not carried.origin:
            # A value that is rounded to nearest is taken for a quantized one, and not for a position.
            is_whole = isinstance(op, mx.FloorOp | mx.CeilOp)
            return (
                Content(ContentKind.INTEGERS, "integers that the graph computes")
                if is_whole
                else data
            )
        if dtype.is_float and not op.has_trait(KeepsIntegers):
            return data
        if isinstance(op, mx.MulOp | mx.DivOp):
            return carried if self._only_scales(op) else data
        kinds = {each.kind for each in sources.values()}
        if (
            carried.kind is ContentKind.MIXED
            and ContentKind.ACTIVATION in kinds
            and isinstance(op, mx.AddOp)
        ):
            return data  # A residual connection.
        if kinds <= {ContentKind.INTEGERS, ContentKind.CONSTANT}:
            return carried
        return Content(ContentKind.MIXED, carried.origin, carried.is_byte)

    def _only_scales(self, op: mx.TensorOp) -> bool:
        """Return whether a multiplication or a division leaves the integers among its operands in charge."""
        varying = [x for x in op.operands if self._look_up(x).kind is not ContentKind.CONSTANT]
        if len(varying) == 1:
            return True
        others = [x for x in varying if self._look_up(x).kind is not ContentKind.INTEGERS]
        return len(others) < 2 and all(
            _count_distinct(x) < measure_magnitude(op.type.count) for x in others
        )

    def _classify_product(self, op: mx.ContractionOp) -> Content:
        """An outer product of integers, or a sum of some of them, is still integers."""
        for first, second in (op.lhs, op.rhs), (op.rhs, op.lhs):
            if self._look_up(first).kind is ContentKind.INTEGERS:
                data = find_constant_behind(second, self.weights)
                selects = data is not None and np.isin(_take_corner(data), (0, 1)).all()
                if (
                    hint(op.num_terms) < LEAST_DEPTH
                    or selects
                    or self._look_up(second).kind is ContentKind.INTEGERS
                ):
                    return self._look_up(first)
        return Content(ContentKind.ACTIVATION)


def _list_data_operands(op: mx.TensorOp) -> list[SSAValue]:
    """List the operands whose values make the result, unlike an index or a condition."""
    if isinstance(op, mx.GatherOp):
        return [op.operands[0]]
    if isinstance(op, mx.ScatterOp):
        return [op.input, op.updates]
    return list(op.operands[1:] if isinstance(op, mx.WhereOp) else op.operands)


def _count_distinct(value: SSAValue) -> int:
    """Count the elements that can differ, for a value that may be a view of a smaller one."""
    count = measure_magnitude(shaped(value).count)
    while isinstance(value.owner, mx.ViewOp):
        count = min(count, measure_magnitude(shaped(value := value.owner.input).count))
    return count


def _take_corner(data: Array) -> Array:
    """Return a corner of a large constant, as float64."""
    while data.size > SAMPLE:
        longest = data.shape.index(max(data.shape))
        data = data[(*[slice(None)] * longest, slice((data.shape[longest] + 1) // 2))]
    with np.errstate(invalid="ignore"):
        return data.astype(np.float64)


def _holds_positions(data: Array) -> bool:
    """Return whether a constant holds large whole numbers, or positions that may have been scaled."""
    sample = _take_corner(data)
    if not sample.size or not np.isfinite(sample).all():
        return False
    if (sample == np.round(sample)).all() and (data == np.round(data)).all():
        levels = np.unique(data)
        # Two levels are a mask's, however large.
        if len(levels) > 2 and EXACT_IN_BF16 < np.abs(levels).max() <= EXACT_IN_F32:
            return True
    slack = 4 * f32.epsilon * np.abs(sample).max()
    for axis in (axis for axis, length in enumerate(sample.shape) if length >= LEAST_COUNT):
        steps = np.moveaxis(np.diff(sample, axis=axis), axis, 0)
        moves = np.abs(steps[1:]) > 4 * slack
        repeats = moves & (np.abs(steps[1:] - steps[:-1]) <= slack)
        if 2 * repeats.sum() > moves.sum() and len(np.unique(sample)) >= LEAST_COUNT:
            return True
    return False


def find_angles(function: FuncOp) -> set[SSAValue]:
    """Find the values that are used only to make the operand of a sine or a cosine, by linear steps."""
    found: set[SSAValue] = set()

    def makes_angle(user: Operation) -> bool:
        is_linear = user.has_trait(Linear) or isinstance(user, mx.ContractionOp)
        return isinstance(user, mx.PeriodicOp) or (is_linear and user.results[0] in found)

    for op in reversed(list(function.body.ops)):
        users = [use.operation for result in op.results for use in result.uses]
        if users and all(map(makes_angle, users)):
            found.update(op.results)
    return found

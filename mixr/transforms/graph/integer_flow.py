"""Find the values that carry positions, indices or other integers, and those that become angles.

Rounding keeps a value's leading digits. That suits an activation, but in bf16 the positions 1,022
to 1,028 are all 1,024. Integers start at an input, a comparison, a cast, a floor, or a constant that counts.
They pass through views, casts and arithmetic. They end where something else takes over:

- a function such as exp, tanh, cos or softmax, or a quantisation to 8 bits;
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


class Kind(IntEnum):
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
    kind: Kind
    origin: str = ""
    """Where its integers are from, if it has any."""
    is_byte: bool = False
    """Whether they are from an input of 8 bits or fewer, which may be a quantised weight."""


def constant_behind(value: SSAValue, weights: Mapping[SSAValue, Array]) -> Array | None:
    """The elements of the literal or the weight of which a value is a view."""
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
                self.contents[argument] = self._of_constant(argument)
            elif dtype.is_float:
                self.contents[argument] = Content(Kind.DATA)
            else:
                origin = f"the integer input '{inputs[number]}'"
                self.contents[argument] = Content(Kind.INTEGERS, origin, dtype.bits <= 8)
        for op in function.body.ops:
            if isinstance(op, mx.TensorOp):
                self.contents[op.result] = self._of_result(op)

    def origin(self, op: mx.ContractionOp) -> str | None:
        """Where the integers that feed a product are from, if any do."""
        lhs, rhs = self._of(op.lhs), self._of(op.rhs)
        return lhs.origin or (None if rhs.is_byte else rhs.origin) or None

    def _of(self, value: SSAValue) -> Content:
        return self.contents.get(value, Content(Kind.DATA))  # The result of a call is data.

    def _of_constant(self, value: SSAValue) -> Content:
        data = constant_behind(value, self.weights)
        if data is not None and shaped(value).dtype.bits > 8 and _counts(data):
            return Content(Kind.INTEGERS, "a constant that holds positions or indices")
        return Content(Kind.CONSTANT)

    def _of_result(self, op: mx.TensorOp) -> Content:
        if isinstance(op, mx.LiteralOp):
            return self._of_constant(op.result)
        everything = [self._of(x) for x in op.operands]
        if all(each.kind is Kind.CONSTANT for each in everything):
            return Content(Kind.CONSTANT)
        if isinstance(op, mx.ContractionOp):
            return self._of_product(op)
        dtype = op.type.dtype
        is_activation = any(each.kind is Kind.ACTIVATION for each in everything)
        data = Content(Kind.ACTIVATION if is_activation else Kind.DATA)
        sources = {x: self._of(x) for x in _passed_on(op)}
        carried = max(sources.values(), key=lambda each: each.kind)

        if isinstance(op, mx.ComparisonOp | mx.IsNanOp):
            return Content(Kind.INTEGERS, carried.origin or "a comparison")
        if not dtype.is_float and carried.kind is not Kind.INTEGERS:
            is_cast = isinstance(op, mx.ConvertOp) and op.inputs[0].dtype.is_float
            if (is_cast or carried.kind is Kind.CONSTANT) and dtype.bits > 8:
                return Content(Kind.INTEGERS, "integers that the graph computes")
            if is_cast:
                return data
        if not carried.origin:
            # A value that is rounded to nearest is taken for a quantised one, and not for a position.
            is_whole = isinstance(op, mx.FloorOp | mx.CeilOp)
            return Content(Kind.INTEGERS, "integers that the graph computes") if is_whole else data
        if dtype.is_float and not op.has_trait(KeepsIntegers):
            return data
        if isinstance(op, mx.MulOp | mx.DivOp):
            return carried if self._only_scales(op) else data
        kinds = {each.kind for each in sources.values()}
        if carried.kind is Kind.MIXED and Kind.ACTIVATION in kinds and isinstance(op, mx.AddOp):
            return data  # A residual connection.
        if kinds <= {Kind.INTEGERS, Kind.CONSTANT}:
            return carried
        return Content(Kind.MIXED, carried.origin, carried.is_byte)

    def _only_scales(self, op: mx.TensorOp) -> bool:
        """Whether a multiplication or a division leaves the integers among its operands in charge."""
        varying = [x for x in op.operands if self._of(x).kind is not Kind.CONSTANT]
        if len(varying) == 1:
            return True
        others = [x for x in varying if self._of(x).kind is not Kind.INTEGERS]
        return len(others) < 2 and all(_distinct_count(x) < op.type.count for x in others)

    def _of_product(self, op: mx.ContractionOp) -> Content:
        """An outer product of integers, or a sum of some of them, is still integers."""
        for first, second in (op.lhs, op.rhs), (op.rhs, op.lhs):
            if self._of(first).kind is Kind.INTEGERS:
                data = constant_behind(second, self.weights)
                selects = data is not None and np.isin(_sample(data), (0, 1)).all()
                if op.num_terms < LEAST_DEPTH or selects or self._of(second).kind is Kind.INTEGERS:
                    return self._of(first)
        return Content(Kind.ACTIVATION)


def _passed_on(op: mx.TensorOp) -> list[SSAValue]:
    """The operands whose values make the result, unlike an index or a condition."""
    if isinstance(op, mx.GatherOp):
        return [op.operands[0]]
    return list(op.operands[1:] if isinstance(op, mx.WhereOp) else op.operands)


def _distinct_count(value: SSAValue) -> int:
    """The most elements that can differ, for a value that may be a view of a smaller one."""
    count = shaped(value).count
    while isinstance(value.owner, mx.ViewOp):
        count = min(count, shaped(value := value.owner.input).count)
    return count


def _sample(data: Array) -> Array:
    """A corner of a large constant, as float64."""
    while data.size > SAMPLE:
        longest = data.shape.index(max(data.shape))
        data = data[(*[slice(None)] * longest, slice((data.shape[longest] + 1) // 2))]
    with np.errstate(invalid="ignore"):
        return data.astype(np.float64)


def _counts(data: Array) -> bool:
    """Whether a constant holds large whole numbers, or positions that may have been scaled."""
    sample = _sample(data)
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


def angles(function: FuncOp) -> set[SSAValue]:
    """The values that are used only to make the operand of a sine or a cosine, by linear steps."""
    found: set[SSAValue] = set()

    def makes_angle(user: Operation) -> bool:
        is_linear = user.has_trait(Linear) or isinstance(user, mx.ContractionOp)
        return isinstance(user, mx.PeriodicOp) or (is_linear and user.results[0] in found)

    for op in reversed(list(function.body.ops)):
        users = [use.operation for result in op.results for use in result.uses]
        if users and all(map(makes_angle, users)):
            found.update(op.results)
    return found

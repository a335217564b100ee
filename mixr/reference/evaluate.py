"""Evaluate a function of the migraphx dialect.

Floats are float64 throughout, and round only at explicit converts and where a use can tell. A large
intermediate, such as the scores of a long attention, is made one batch entry at a time.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import functions, mhal
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.rounding import find_rounded_values
from mixr.dialects.syntax import place_of
from mixr.errors import Error
from mixr.reference.arrays import Array, narrow, rounded, widen
from mixr.reference.contractions import convolution, dot
from mixr.reference.elementwise import divide, elementwise
from mixr.reference.resize import resize

LARGE = 1 << 24
"""Elements above which an intermediate is not kept whole."""
JUDGING_COPIES = 5
"""Of each result, in float64."""


Watcher = Callable[[mx.TensorOp, list[Array], Array], Array]
"""Sees an op's operands and its result, or a part of each, and gives the result to go on with."""


def evaluate(
    function: FuncOp, arguments: Sequence[Array], watch: Watcher = lambda _, __, result: result
) -> list[Array]:
    """The results in their own types, for logical arguments in theirs."""
    wide = [widen(x, shaped(argument).dtype) for x, argument in zip(arguments, function.args)]
    with np.errstate(all="ignore"):
        results = _Evaluation(function, wide, (), watch).results
    return [narrow(x, type.dtype) for x, type in zip(results, functions.result_types(function))]


class _Evaluation:
    def __init__(
        self,
        function: FuncOp,
        arguments: Sequence[Array],
        callers: tuple[FuncOp, ...],
        watch: Watcher,
    ):
        self.watch = watch
        function = functions.reference_form(function)
        if function in callers:
            raise Error(f"@{functions.name_of(function)} calls itself", place_of(function))
        self.values: dict[SSAValue, Array] = dict(zip(function.args, arguments))
        self.results: list[Array] = []
        ops = list(function.body.ops)
        graph = [op for op in ops if isinstance(op, mx.TensorOp)]
        leaving = [v for op in ops if not isinstance(op, mx.TensorOp) for v in op.operands]
        self.rounded = find_rounded_values(
            graph, [v for v in leaving if isinstance(v.type, mx.Shaped)]
        )
        for op, spent in lifetimes(function):
            if isinstance(op, ReturnOp):
                self.results = [self.whole(value) for value in op.operands]
            elif functions.is_call(op):
                given = [self.whole(value) for value in op.operands]
                inner = _Evaluation(functions.callee(op), given, (*callers, function), watch)
                self.values |= zip(functions.outputs_of(op), inner.results)
            elif isinstance(op, mx.TensorOp):
                if not _is_deferred(op):
                    self.whole(op.result)
            elif not isinstance(op, mhal.AwaitOp):
                raise Error(f"the reference cannot evaluate {op.name}", place_of(op))
            for value in spent:
                self.values.pop(value, None)

    def whole(self, value: SSAValue) -> Array:
        if value not in self.values:
            self.values[value] = self.part(value, (), {})
        return self.values[value]

    def part(self, value: SSAValue, at: tuple[int, ...], known: dict[SSAValue, Array]) -> Array:
        """The value with each leading axis cut to the one position that `at` gives."""
        op, shape = value.owner, shaped(value).shape
        if (
            value in self.values
            or not isinstance(op, mx.TensorOp)
            or len(at) > _independent_axes(op)
        ):
            cut = [slice(i, i + 1) if n > 1 else slice(None) for i, n in zip(at, shape)]
            return self.whole(value)[(*cut, ...)]
        if value not in known:
            size = max(math.prod(type.shape[len(at) :]) for type in (op.type, *op.inputs))
            if size > LARGE and len(at) < _independent_axes(op) and shape[len(at)]:
                parts = [self.part(value, (*at, i), {}) for i in range(shape[len(at)])]
                known[value] = np.concatenate(parts, len(at))
            else:
                operands = [self.part(operand, at, known) for operand in op.operands]
                known[value] = np.asarray(self.watch(op, operands, np.asarray(apply(op, operands))))
                if value in self.rounded and not isinstance(op, mx.ViewOp | mx.LiteralOp):
                    known[value] = rounded(known[value], op.type.dtype)
        return known[value]


def _is_deferred(op: Operation) -> bool:
    return isinstance(op, mx.TensorOp) and op.type.count > LARGE and bool(_independent_axes(op))


def lifetimes(function: FuncOp) -> list[tuple[Operation, list[SSAValue]]]:
    """Each op, with the values that nothing needs after it. A deferred op runs with its last user."""
    ops, last = list(function.body.ops), dict[SSAValue, int]()
    for position, op in reversed(list(enumerate(ops))):
        ends = [last.setdefault(result, position) for result in op.results]
        for value in op.operands:
            last[value] = max(last.get(value, 0), ends[0] if _is_deferred(op) else position)
    spent: list[list[SSAValue]] = [[] for _ in ops]
    for value, position in last.items():
        spent[position].append(value)
    return list(zip(ops, spent))


def footprint(function: FuncOp) -> int:
    """About the least memory, in bytes, that it takes to evaluate a function and judge its results."""

    def size(value: SSAValue, axes: int = 0) -> int:
        if not isinstance(type := value.type, mx.Shaped):
            return 0
        return math.prod(type.shape[axes:]) * (8 if type.dtype.is_float else type.dtype.bytes)

    live: dict[SSAValue, int] = {}
    held = peak = sum(map(size, function.args))
    for op, spent in lifetimes(function):
        axes = _independent_axes(op)
        whole = [v for v in op.operands if _is_deferred(v.owner) and not axes]  # pyright: ignore
        if not _is_deferred(op) and not isinstance(op, mx.ViewOp | mx.LiteralOp):
            whole += op.results
        for value in set(whole) - live.keys():
            live[value] = size(value)
            held += live[value]
        parts = [size(value, axes) for value in (*op.operands, *op.results)]
        copies = JUDGING_COPIES * 8 * sum(getattr(v.type, "count", 0) for v in op.operands)
        lazy = isinstance(op, mx.ViewOp | mx.LiteralOp) and not isinstance(op, mx.ReshapeOp)
        extra = copies if isinstance(op, ReturnOp) else 0 if lazy else max(parts, default=0)
        peak = max(peak, held + extra)
        held -= sum(live.pop(value, 0) for value in spent)
    return peak


def _independent_axes(op: Operation) -> int:
    """How many leading axes of the result depend only on the same axes of the operands."""
    if not isinstance(op, mx.TensorOp) or any(x.rank != op.type.rank for x in op.inputs):
        return 0
    if isinstance(op, mx.ReduceOp | mx.SoftmaxOp):
        return min(op.along, default=0)
    return max(op.type.rank - 2, 0) if isinstance(op, mx.ElementwiseOp | mx.AnyDotOp) else 0


def apply(op: mx.TensorOp, operands: list[Array]) -> Array:
    """One op on wide operands. An op that only moves elements takes them in any type."""
    dtype = op.type.dtype
    match op:
        case mx.LiteralOp():
            stored = op.array
            splat = stored.size and not any(stored.strides)
            wide = widen(np.asarray(stored.flat[0]) if splat else stored, dtype)
            return np.broadcast_to(wide, op.type.shape)
        case mx.ElementwiseOp():
            return elementwise(op, operands)
        case mx.TransposeOp():
            return operands[0].transpose(op.order)
        case mx.ReshapeOp():
            return operands[0].reshape(op.type.shape)
        case mx.SliceOp():
            return operands[0][(*(slice(span.start, span.stop) for span in op.spans), ...)]
        case mx.RepeatOp():
            return np.broadcast_to(operands[0].reshape(op.compact), op.type.shape)
        case mx.GatherOp():
            data, length = operands[0], op.inputs[0].shape[op.along]
            indices = (
                np.minimum(operands[1], length).astype(np.int64)
                if operands[1].dtype == np.uint64
                else operands[1].astype(np.int64)
            )
            return np.take(
                data, np.where(indices < 0, indices + length, indices), op.along, mode="clip"
            )
        case mx.ConcatOp():
            return np.concatenate(operands, op.along)
        case mx.PadOp():
            result = np.full(op.type.shape, operands[1].reshape(()))
            result[
                (..., *(slice(low, low + n) for (low, _), n in zip(op.sides, operands[0].shape)))
            ] = operands[0]
            return result
        case mx.UnpackOp():
            byte = operands[0].astype(np.int64)
            nibbles = np.stack([byte & 15, byte >> 4 & 15], op.along + 1).reshape(op.type.shape)
            result = nibbles if op.is_unsigned else (nibbles ^ 8) - 8
        case mx.AnyDotOp():
            result = dot(*operands)
        case mx.AnyConvolutionOp():
            result = convolution(op, *operands)
        case mx.ResizeOp():
            result = resize(op, operands[0])
        case mx.SoftmaxOp():
            weights = np.exp(
                operands[0] - operands[0].max(op.along, keepdims=True, initial=-np.inf)
            )
            result = weights / weights.sum(op.along, keepdims=True)
        case mx.ReduceMaxOp():
            lowest = -np.inf if dtype.is_float else dtype.limits[0]
            result = operands[0].max(op.along, keepdims=True, initial=lowest)
        case mx.ReduceMinOp():
            highest = np.inf if dtype.is_float else dtype.limits[1]
            result = operands[0].min(op.along, keepdims=True, initial=highest)
        case mx.ReduceProdOp():
            result = np.asarray(operands[0].prod(op.along, keepdims=True))
        case mx.ReduceOp():
            result = np.asarray(operands[0].sum(op.along, keepdims=True))
            if isinstance(op, mx.ReduceMeanOp):
                count = np.prod([op.inputs[0].shape[axis] for axis in op.along])
                result = divide(result, np.array(count, result.dtype))
        case _:
            raise Error(f"the reference cannot evaluate {op.name}", place_of(op))
    return result if dtype.is_float else rounded(result, dtype)

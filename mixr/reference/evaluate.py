"""Evaluate a function of the migraphx dialect.

Floats are float64 throughout, and round only at explicit converts and where a use can tell. A large
intermediate, such as the scores of a long attention, is made one batch entry at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import functions, mhal
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Decomposable
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.rounding import find_rounded_values
from mixr.dialects.migraphx.values import Array, narrow, round_to_type, widen
from mixr.dialects.syntax import location_of
from mixr.dtypes import f32
from mixr.reference.arrays import T
from mixr.reference.structure import MOVES, find_ops_before, find_sources
from mixr.support.errors import Error

LARGE = 1 << 24
"""Elements above which an intermediate is not kept whole."""
JUDGING_COPIES = 5
"""Of each result, in float64."""
F32_OVERFLOW = 2.0**128 - 2.0**103
"""The least magnitude that rounds to infinity in f32."""

Watcher = Callable[[mx.TensorOp, list[Array], Array], Array]
"""Sees an op's operands and its result, or a part of each, and gives the result to go on with."""


def keep_result(op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
    return result


def evaluate(
    function: FuncOp, arguments: Sequence[Array], watch: Watcher = keep_result
) -> list[Array]:
    """Return the results in their own types, for logical arguments in theirs."""
    results = Interpreter(function, watch).run(widen_arguments(function, arguments))
    return [narrow(x, type.dtype) for x, type in zip(results, functions.result_types(function))]


def widen_arguments(function: FuncOp, arguments: Sequence[Array]) -> list[Array]:
    return [widen(x, shaped(argument).dtype) for x, argument in zip(arguments, function.args)]


class Evaluation(Generic[T]):
    """An evaluation runs a function's ops in order, on values of whatever kind a subclass computes with."""

    def __init__(self, function: FuncOp):
        self.function = functions.find_reference(function)
        ops = list(self.function.body.ops)
        graph = [op for op in ops if isinstance(op, mx.TensorOp)]
        leaving = [v for op in ops if not isinstance(op, mx.TensorOp) for v in op.operands]
        self.rounded = find_rounded_values(
            graph, [v for v in leaving if isinstance(v.type, mx.Shaped)]
        )
        self.values: dict[SSAValue, T] = {}

    def compute(self, op: mx.TensorOp, operands: list[T]) -> T:
        raise NotImplementedError

    def join(self, parts: list[T], axis: int) -> T:
        raise NotImplementedError

    def call(self, op: Operation, operands: list[T]) -> list[T]:
        raise Error(f"the reference cannot evaluate {op.name}", location_of(op))

    def run(self, arguments: Sequence[T], also: Sequence[SSAValue] = ()) -> list[T]:
        """Return the function's results, followed by the values in `also`."""
        self.values = dict[SSAValue, T](zip(self.function.args, arguments))
        results, kept = [], {}
        with np.errstate(all="ignore"):
            for op, spent in list_lifetimes(self.function):
                if isinstance(op, ReturnOp):
                    results = [self.compute_whole(value) for value in op.operands]
                elif functions.is_call(op):
                    given = [self.compute_whole(value) for value in op.operands]
                    self.values |= zip(functions.outputs_of(op), self.call(op, given))
                elif isinstance(op, mx.TensorOp):
                    if not is_deferred(op):
                        self.compute_whole(op.result)
                elif not isinstance(op, mhal.AwaitOp):
                    raise Error(f"the reference cannot evaluate {op.name}", location_of(op))
                kept |= {value: self.compute_whole(value) for value in spent if value in also}
                for value in spent:
                    self.values.pop(value, None)
        return results + [kept[value] for value in also]

    def compute_whole(self, value: SSAValue) -> T:
        if value not in self.values:
            self.values[value] = self.compute_part(value, (), {})
        return self.values[value]

    def compute_part(self, value: SSAValue, at: tuple[int, ...], known: dict[SSAValue, T]) -> T:
        """Return the value with each leading axis cut to the one position that `at` gives."""
        op, shape = value.owner, shaped(value).shape
        if (
            value in self.values
            or not isinstance(op, mx.TensorOp)
            or len(at) > _count_independent_axes(op)
        ):
            cut = [slice(i, i + 1) if n > 1 else slice(None) for i, n in zip(at, shape)]
            return self.compute_whole(value)[(*cut, ...)]
        if value not in known:
            size = max(math.prod(type.shape[len(at) :]) for type in (op.type, *op.inputs))
            if size > LARGE and len(at) < _count_independent_axes(op) and shape[len(at)]:
                parts = [self.compute_part(value, (*at, i), {}) for i in range(shape[len(at)])]
                known[value] = self.join(parts, len(at))
            else:
                known[value] = self.compute(
                    op, [self.compute_part(v, at, known) for v in op.operands]
                )
        return known[value]

    def must_round(self, op: mx.TensorOp) -> bool:
        """Return whether a use can tell that the op's result is rounded, and it may not be yet."""
        return op.result in self.rounded and not isinstance(op, MOVES)


class Interpreter(Evaluation[Array]):
    """An interpreter computes plain values: floats in float64, and integers in their own types."""

    def __init__(
        self, function: FuncOp, watch: Watcher = keep_result, callers: tuple[FuncOp, ...] = ()
    ):
        super().__init__(function)
        if self.function in callers:
            name = functions.name_of(self.function)
            raise Error(f"@{name} calls itself", location_of(self.function))
        self.watch, self.callers = watch, callers

    def compute(self, op: mx.TensorOp, operands: list[Array]) -> Array:
        result = np.asarray(self.watch(op, operands, np.asarray(apply(op, operands))))
        return (
            round_to_type(result, op.type.dtype)
            if self.must_round(op)
            else apply_f32_overflow(op, result)
        )

    def join(self, parts: list[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def call(self, op: Operation, operands: list[Array]) -> list[Array]:
        callers = (*self.callers, self.function)
        return Interpreter(functions.callee(op), self.watch, callers).run(operands)

    def sample(self, arguments: Sequence[Array], value: SSAValue) -> Array:
        """Compute one value from just the ops that it needs, and of a large one just a part."""
        sources, op = find_sources(value), value.owner
        given = zip(self.function.args, arguments)
        self.values = {v: widen(x, shaped(v).dtype) for v, x in given if v in sources}
        with np.errstate(all="ignore"):
            for earlier in find_ops_before(value):
                if not is_deferred(earlier):
                    self.compute_whole(earlier.result)
            axes = (
                _count_independent_axes(op) if isinstance(op, Operation) and is_deferred(op) else 0
            )
            return self.compute_part(value, (0,) * axes, {})


def apply_f32_overflow(op: mx.TensorOp, result: Array) -> Array:
    """Make infinite what is too large for f32, if that is the type in which the op computes."""
    if op.type.dtype.computed is not f32 or isinstance(op, MOVES):
        return result
    if result.min(initial=0) > -F32_OVERFLOW and result.max(initial=0) < F32_OVERFLOW:
        return result
    return np.where(np.abs(result) >= F32_OVERFLOW, np.copysign(np.inf, result), result)


def is_deferred(op: Operation) -> bool:
    """Return whether the op's result is so large that it is made in parts, as its users ask for them."""
    return (
        isinstance(op, mx.TensorOp) and op.type.count > LARGE and bool(_count_independent_axes(op))
    )


def list_lifetimes(function: FuncOp) -> list[tuple[Operation, list[SSAValue]]]:
    """Pair each op with the values that die at it. A deferred op runs with its last user."""
    ops, last = list(function.body.ops), dict[SSAValue, int]()
    for position, op in reversed(list(enumerate(ops))):
        ends = [last.setdefault(result, position) for result in op.results]
        for value in op.operands:
            last[value] = max(last.get(value, 0), ends[0] if is_deferred(op) else position)
    spent: list[list[SSAValue]] = [[] for _ in ops]
    for value, position in last.items():
        spent[position].append(value)
    return list(zip(ops, spent))


def estimate_footprint(function: FuncOp) -> int:
    """Estimate the least memory, in bytes, that it takes to evaluate a function and judge its results."""

    def size(value: SSAValue, axes: int = 0) -> int:
        if not isinstance(type := value.type, mx.Shaped):
            return 0
        return math.prod(type.shape[axes:]) * (8 if type.dtype.is_float else type.dtype.bytes)

    live: dict[SSAValue, int] = {}
    held = peak = sum(map(size, function.args))
    for op, spent in list_lifetimes(function):
        axes = _count_independent_axes(op)
        whole = [v for v in op.operands if is_deferred(v.owner) and not axes]  # pyright: ignore
        if not is_deferred(op) and not isinstance(op, mx.ViewOp | mx.LiteralOp):
            whole += op.results
        for value in set(whole) - live.keys():
            live[value] = size(value)
            held += live[value]
        parts = [size(value, axes) for value in (*op.operands, *op.results)]
        copies = JUDGING_COPIES * 8 * sum(getattr(v.type, "count", 0) for v in op.operands)
        lazy = isinstance(op, mx.ViewOp | mx.LiteralOp) and not isinstance(op, mx.ReshapeOp)
        extra = 0 if lazy else max(parts, default=0)
        peak = max(peak, held + (copies if isinstance(op, ReturnOp) else extra))
        held -= sum(live.pop(value, 0) for value in spent)
    return peak


def _count_independent_axes(op: Operation) -> int:
    """Count the leading axes of the result that depend only on the same axes of the operands."""
    if not isinstance(op, mx.TensorOp) or any(x.rank != op.type.rank for x in op.inputs):
        return 0
    if isinstance(op, mx.ReduceOp | mx.SoftmaxOp):
        return min(op.along, default=0)
    return max(op.type.rank - 2, 0) if isinstance(op, mx.ElementwiseOp | mx.AnyDotOp) else 0


def apply(op: mx.TensorOp, operands: list[Array]) -> Array:
    """Apply one op to wide operands. An op that only moves elements takes them in any type."""
    dtype = op.type.dtype
    if isinstance(op, Decomposable):
        result = op.evaluate_checked(operands)
    else:
        result = np.asarray(op.evaluate(*operands))
    if isinstance(op, mx.MoveOp | mx.LiteralOp | mx.IotaOp):
        return result
    return result.astype(np.float64, copy=False) if dtype.is_float else round_to_type(result, dtype)

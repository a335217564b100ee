"""How far a right kernel may be from the reference: a model of where it rounds, and by how much.

Each op has a size of error that is about three times the usual one. Along a path through the
graph, the sizes add as squares. That ignores what the data does: cancellation, a sharp softmax or a
near tie magnify an error. `disturbed` shows it, by running the reference with noise of those sizes.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import migraphx as mx
from mixr.dtypes import f32
from mixr.reference.arrays import Array, rounded
from mixr.reference.compare import Tolerance, size_of
from mixr.reference.evaluate import apply, evaluate

EXACTLY = "it must be exact"
MOVES = (mx.ViewOp, mx.GatherOp, mx.ConcatOp, mx.PadOp, mx.UnpackOp, mx.LiteralOp)
EXACT = {"abs", "neg", "relu", "max", "min", "clip", "where", "floor", "ceil", "nearbyint"}
EXACT |= {"reduce_max", "reduce_min", "bit_cast", "fmod", "quantizelinear"}
ARITHMETIC = {"add", "sub", "mul", "div", "recip", "sqrt"}
TF32_EPSILON = 2.0**-10
WINOGRAD_EPSILONS = 24
FOREIGN_EPSILONS = 16
"""For each f32 op of another runtime, whose exp, erf or tanh may be a short approximation."""


@dataclass(frozen=True)
class Numerics:
    """Of whatever made a result. A `foreign` one may round after every op."""

    name: str
    drift: float = 0.0
    """Epsilons of f32 that each term of a narrow product adds, where sums are cut and not rounded."""
    winograd: bool = False
    foreign: bool = False


def kind_of(op: Operation) -> str:
    return op.name.removeprefix("migraphx.")


def terms_of(op: mx.TensorOp) -> int:
    """How many terms each element of the result adds up."""
    if isinstance(op, mx.BackwardsDataConvolutionOp):
        return op.inputs[1].count // max(1, op.type.shape[1])
    if isinstance(op, mx.AnyConvolutionOp):
        return math.prod(op.inputs[1].shape[1:])
    if isinstance(op, mx.ContractionOp):
        return op.inputs[0].shape[-1]
    if isinstance(op, mx.ReduceOp | mx.SoftmaxOp) and kind_of(op) not in EXACT:
        return math.prod(op.inputs[0].shape[axis] for axis in op.along)
    return 1


def sources_of(ops: Sequence[mx.TensorOp], value: SSAValue) -> set[SSAValue]:
    """It, and all that it is made from."""
    found = {value}
    for op in reversed(ops):
        if op.result in found:
            found.update(op.operands)
    return found


def work_of(function: FuncOp) -> int:
    """About what an evaluation costs, in multiply-adds of a matrix product."""
    ops = (op for op in function.body.ops if isinstance(op, mx.TensorOp))
    return sum(
        op.type.count * (terms_of(op) * (1 if isinstance(op, mx.ContractionOp) else 0) + 100)
        + 100 * sum(x.count for x in op.inputs[:1]) * isinstance(op, mx.ReduceOp)
        for op in ops
        if not isinstance(op, mx.ViewOp)
    )


class Rounding:
    """`stored` has the values that pass from one kernel to another, in their own types."""

    def __init__(self, function: FuncOp, numerics: Numerics, stored: Collection[SSAValue] = ()):
        self.function, self.numerics = function, numerics
        self.ops = [op for op in function.body.ops if isinstance(op, mx.TensorOp)]
        self.narrowed = set(stored)
        for op in reversed(self.ops):
            keeps = isinstance(op, MOVES) or kind_of(op) in EXACT
            if isinstance(op, mx.ContractionOp) or (keeps and op.result in self.narrowed):
                self.narrowed.update(op.operands)

    @cached_property
    def errors(self) -> dict[SSAValue, float]:
        """Of each value, as a share of its size."""
        errors: dict[SSAValue, float] = {}
        for op in self.ops:
            before = max((errors.get(x, 0.0) for x in op.operands), default=0.0)
            errors[op.result] = math.hypot(before, self._own(op, bool(before)), self._summing(op))
        return errors

    def _own(self, op: mx.TensorOp, is_inexact: bool) -> float:
        dtype, kind, foreign = op.type.dtype, kind_of(op), self.numerics.foreign
        if not dtype.is_float or isinstance(op, MOVES) or kind in EXACT:
            return 0.0
        if isinstance(op, mx.ConvertOp):
            # The reference rounds here too, but it may have another value to round.
            epsilon = TF32_EPSILON if op["precision"] else dtype.epsilon
            narrows = op["precision"] or dtype.bits <= op.inputs[0].dtype.bits
            return epsilon / 2 * bool(narrows and dtype.bits >= 16 and (is_inexact or foreign))
        epsilons = FOREIGN_EPSILONS if foreign else 1 if kind in ARITHMETIC else 3
        if isinstance(op, mx.ResizeOp):  # Others find positions in f32.
            epsilons = max(op.inputs[0].shape, default=1) + epsilons if foreign else 4
        error = epsilons * dtype.computed.epsilon
        if dtype.bits < 32 and (foreign or op.result in self.narrowed):
            return max(error, dtype.epsilon / 2 * (1 if dtype.bits == 16 or not foreign else 0))
        # For 16 bits, functions are approximated, and matrix instructions are not fully documented.
        is_plain = kind in ARITHMETIC or isinstance(op, mx.ReduceOp | mx.ResizeOp)
        return max(error, dtype.epsilon / 8 * (dtype.bits == 16 and not is_plain))

    def _summing(self, op: mx.TensorOp) -> float:
        """As a share of the result, or of its terms' root sum of squares."""
        terms, numerics = terms_of(op), self.numerics
        is_single = terms <= 1 and not op["precision"]
        if is_single or not op.type.dtype.is_float or not op.inputs[0].dtype.is_float:
            return 0.0
        epsilons = math.sqrt(terms) / 2
        if isinstance(op, mx.ContractionOp) and (op.inputs[0].dtype.bits < 32 or op["precision"]):
            epsilons += numerics.drift * terms
        if (
            isinstance(op, mx.ContractionOp) and op["precision"]
        ):  # A chip may cut f32 operands to tf32.
            epsilons += TF32_EPSILON / f32.epsilon
        if numerics.winograd and isinstance(op, mx.AnyConvolutionOp):
            epsilons += WINOGRAD_EPSILONS * (op.inputs[1].shape[2:] == (3, 3))
        return epsilons * min(op.type.dtype.computed.epsilon, f32.epsilon)

    def tolerance(self, value: SSAValue, expected: Array) -> Tolerance:
        """For a result, before `disturbed` has a say."""
        dtype, error = mx.shaped(value).dtype, self.errors.get(value, 0.0)
        if not dtype.is_float or not error:
            return Tolerance(rms=0.0, atol=0.0, rtol=0.0, basis=EXACTLY)
        rms, peak = size_of(expected)
        # Either side may round the result the other way. A few large elements can all do so.
        last = dtype.epsilon * min(1, 0.25 + peak / (rms * math.sqrt(expected.size)) if rms else 1)
        return Tolerance(
            rms=math.hypot(error, last),
            atol=error * max(6 * rms, peak) + float(dtype.finfo.smallest_subnormal),
            rtol=4 * error + dtype.epsilon,
            basis=self._basis(value),
        )

    def _basis(self, value: SSAValue) -> str:
        sources = sources_of(self.ops, value)
        ops = [op for op in self.ops if op.result in sources]
        floats = {op.type.dtype for op in ops if op.type.dtype.is_float}
        parts = [" and ".join(sorted(dtype.name for dtype in floats))]
        if sums := [op for op in ops if self._summing(op)]:
            parts.append(f"sums of up to {max(map(terms_of, sums))} terms")
        return ", ".join([*parts, f"the numerics of {self.numerics.name}"])

    def disturbed(self, arguments: Sequence[Array], seed: int) -> list[Array]:
        """The results, with noise of each op's size added to it."""
        random = np.random.default_rng(seed)

        def disturb(op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
            inexact = any(self.errors.get(x, 0.0) for x in op.operands)
            own, summing, dtype = self._own(op, inexact), self._summing(op), op.type.dtype
            if not own and not summing:
                return result
            size = own * np.maximum(
                np.abs(result), float(dtype.finfo.tiny) * (own > f32.epsilon * 64)
            )
            if isinstance(op, mx.ConvertOp):
                return np.where(result == operands[0], result, result + _noise(random, size))
            if summing:
                spread = np.abs(result)
                if isinstance(op, mx.ContractionOp | mx.ReduceSumOp | mx.ReduceMeanOp):
                    squares = apply(op, [np.square(x.astype(np.float64)) for x in operands])
                    spread += np.sqrt(
                        squares / (terms_of(op) if kind_of(op) == "reduce_mean" else 1)
                    )
                size = size + summing * spread
            else:  # What its type holds exactly, such as half of an input, has no error.
                size = np.where(rounded(result, dtype) == result, 0, size)
            return result + _noise(random, size)

        return evaluate(self.function, arguments, disturb)


def _noise(random: np.random.Generator, size: Array) -> Array:
    return np.where(np.isfinite(size), size, 0) * random.standard_normal(np.shape(size), np.float32)

"""Cut a failure down to a small module that still fails, with its inputs.

Results move earlier, arguments move later, and axes are halved, as long as the part fails when it is
compiled again. A fault that compiling again does not bring back is in the lowered IR itself, so
the module then keeps the one lowered kernel.
"""

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from mixr.compiler.lowering import compile_function
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.syntax import to_attr
from mixr.reference.arrays import place
from mixr.reference.evaluate import evaluate
from mixr.runtime.arrays import Array
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolated
from mixr.transforms.graph.cuts import cut
from mixr.transforms.graph.precision import lower_precision
from mixr.verification.kernel_isolation import KernelCheck
from mixr.verification.lowered import extract_lowered_part
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest

MOST_TRIES = 120
LENGTHS = "dims", "out_lens", "sizes", "ends"
"""The attributes that repeat an axis's length."""


@dataclass(frozen=True)
class Reproducer:
    """The first function of `module` is the one to run."""

    module: ModuleOp
    run: ReferenceRun


def reduce_failure(
    subject: ProgramUnderTest, whole: ReferenceRun, wrong: KernelCheck | None
) -> Reproducer | None:
    """For results that differ from the reference."""

    def differs(trial: ReferenceRun, function: FuncOp | None = None) -> bool:
        try:
            program = compile_function(
                function or trial.function,
                subject.target,
                subject.simulates,
                perf_config=subject.pin,
            )
        except Error:  # A pinned schedule may not fit the part.
            return False
        return not all(verdict.passed for verdict in trial.check(program))

    if wrong and differs(wrong.run):
        return _Reducer(differs).smallest(wrong.run)
    if wrong:  # Only a weight that is known to be one is packed, so this goes for a graph too.
        module, source = isolated(subject.source)
        pipelines.run(pipelines.fused(), module)
        if differs(wrong.run, function := extract_lowered_part(source, whole.fusion_report, wrong)):
            return Reproducer(functions.top_module(function), wrong.run)
    anonymous = _part(whole, (), whole.returned)
    return _Reducer(differs).smallest(anonymous) if differs(anonymous) else None


def reduce_overflow(subject: ProgramUnderTest, whole: ReferenceRun) -> Reproducer | None:
    """For a lower precision that overflows. The module is at its own precision."""
    assert subject.unrounded and subject.precision
    (function, weights), precision = subject.unrounded, subject.precision

    def overflows(trial: ReferenceRun) -> bool:
        lower_precision(rounded := isolated(trial.function)[1], [], precision)
        return bool(ReferenceRun(rounded, trial.flat_arguments).overflowing_converts)

    start = ReferenceRun(
        function,
        [*whole.flat_arguments[: len(subject.program.input_names)], *weights],
        whole.tolerances,
    )
    start = _part(start, (), start.returned)
    return _Reducer(overflows).smallest(start) if overflows(start) else None


class _Reducer:
    def __init__(self, fails: Callable[[ReferenceRun], bool]):
        self._fails, self._tries = fails, 0

    def fails(self, trial: ReferenceRun) -> bool:
        self._tries += 1
        return self._tries <= MOST_TRIES and self._fails(trial)

    def smallest(self, trial: ReferenceRun) -> Reproducer:
        trial = self._shorter(self._later_arguments(self._earlier_result(trial)))
        return Reproducer(functions.top_module(trial.function), trial)

    def _earlier_result(self, trial: ReferenceRun) -> ReferenceRun:
        values = [op.result for op in _ops(trial) if not isinstance(op, mx.ViewOp | mx.LiteralOp)]
        failing: dict[int, ReferenceRun] = {}

        def fails_at(i: int) -> bool:
            if self.fails(part := _part(trial, (), [values[i]])):
                failing[i] = part
            return i in failing

        for value in trial.returned if len(trial.returned) > 1 else ():
            if self.fails(part := _part(trial, (), [value])):
                return self._earlier_result(part)
        bisect.bisect_left(range(len(values)), True, key=fails_at)
        return failing[min(failing)] if failing else trial

    def _later_arguments(self, trial: ReferenceRun) -> ReferenceRun:
        """Ops become arguments: the first half of them, then smaller runs, then each alone."""
        run = max(1, len(_ops(trial)) // 2)
        while run:
            start = 0
            while start < len(ops := _ops(trial)) - 1:
                given = {op.result for op in ops[start : start + run]} - set(trial.returned)
                part = _part(trial, given, trial.returned)
                if len(_ops(part)) < len(ops) and self.fails(part):
                    trial = part
                else:
                    start += run
            run //= 2
        return trial

    def _shorter(self, trial: ReferenceRun) -> ReferenceRun:
        settled: set[int] = set()
        while lengths := {n for x in trial.arguments for n in x.shape if n > 1} - settled:
            halves = (part for part in _halved(trial, max(lengths)) if self.fails(part))
            if shorter := next(halves, None):
                trial = shorter
            else:
                settled.add(max(lengths))
        return trial


def _ops(trial: ReferenceRun) -> list[mx.TensorOp]:
    return [op for op in trial.function.body.ops if isinstance(op, mx.TensorOp)]


def _flat(array: Array, type: Shaped) -> Array:
    return place(array, np.zeros(type.size, type.dtype.numpy), type)


def _part(
    trial: ReferenceRun, given: Collection[SSAValue], wanted: Sequence[SSAValue]
) -> ReferenceRun:
    """With the reference's values for its arguments."""
    values: dict[SSAValue, Array] = dict(zip(trial.function.args, trial.arguments))
    part = cut(trial.function, given, wanted)
    if inner := [value for value in part.sources if value not in values]:
        before = cut(trial.function, (), inner)
        values |= zip(inner, evaluate(before.function, [values[v] for v in before.sources]))
    types = functions.argument_types(part.function)
    return ReferenceRun(
        part.function, [_flat(values[v], t) for v, t in zip(part.sources, types)], trial.tolerances
    )


def _halved(trial: ReferenceRun, length: int) -> Iterator[ReferenceRun]:
    """With the first half of each axis of this length, and then the last, if the ops allow it."""
    half, block = (length + 1) // 2, Block()

    def shortened(shape: Sequence[int]) -> list[int]:
        return [half if n == length else n for n in shape]

    moved: dict[SSAValue, SSAValue] = {}
    for old in trial.function.args:
        type = shaped(old)
        type = Shaped.of(shortened(type.shape), type.dtype) if length in type.shape else type
        moved[old] = block.insert_arg(type, len(block.args))
    try:
        for old in _ops(trial):
            block.add_op(op := old.clone(moved))
            for settings in op.properties, op.attributes:
                settings |= {n: to_attr(shortened(old[n])) for n in LENGTHS if n in settings}
            if not isinstance(op, mx.LiteralOp):
                Rewriter.replace_value_with_new_type(
                    op.result, Shaped.of(shortened(old.type.shape), old.type.dtype)
                )
                Rewriter.replace_value_with_new_type(op.result, op.infer())
            moved[old.result] = op.result
    except (VerifyException, Error):
        return
    returned = [moved[value] for value in trial.returned]
    block.add_op(ReturnOp(*returned))
    draft = FuncOp("reduced", (block.arg_types, [v.type for v in returned]), Region(block))
    part = cut(draft, (), returned)
    for kept in slice(half), slice(length - half, None):
        halves = [
            x[(*(kept if n == length else slice(None) for n in x.shape), ...)]
            for x in trial.arguments
        ]
        given: dict[SSAValue, Array] = dict(zip(block.args, halves))
        yield ReferenceRun(
            part.function, [_flat(given[v], shaped(v)) for v in part.sources], trial.tolerances
        )

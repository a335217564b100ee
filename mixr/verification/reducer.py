"""Test-case reduction cuts a failure down to a small module that still fails, with its inputs.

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
from mixr.dialects.syntax import get_attr, to_attr
from mixr.reference.arrays import write_tensor
from mixr.reference.evaluate import evaluate
from mixr.runtime.arrays import Array
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.graph.cuts import extract_subgraph
from mixr.transforms.graph.precision import lower_precision
from mixr.verification.kernel_isolation import KernelCheck
from mixr.verification.lowered import extract_lowered_part
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest

MAX_TRIES = 120
LENGTH_ATTRIBUTES = "dims", "out_lens", "sizes", "ends"
"""These attributes repeat the length of an axis, so they are halved with it."""


@dataclass(frozen=True)
class Reproducer:
    """A reproducer is a module, of which the first function fails on the inputs of `run`."""

    module: ModuleOp
    run: ReferenceRun


def reduce_failure(
    subject: ProgramUnderTest, whole: ReferenceRun, wrong: KernelCheck | None
) -> Reproducer | None:
    """Reduce a program whose results differ from the reference, starting from its `wrong` kernel."""

    def differs(run: ReferenceRun, function: FuncOp | None = None) -> bool:
        try:
            program = compile_function(
                function or run.function,
                subject.target,
                subject.simulates,
                perf_config=subject.pin,
            )
        except Error:  # A pinned schedule may not fit the part.
            return False
        return not all(verdict.passed for verdict in run.check(program))

    if wrong and differs(wrong.run):
        return _Reducer(differs).reduce(wrong.run)
    # Only a weight that is known to be one is packed, so this goes for a graph too.
    if (
        wrong
        and not subject.origin
        and all(buffer is buffer.whole for buffer in (*wrong.reads, *wrong.writes))
    ):
        module, source = isolate_function(subject.source)
        pipelines.run(pipelines.build_fusion_passes(), module)
        if differs(wrong.run, function := extract_lowered_part(source, whole.fusion_report, wrong)):
            return Reproducer(functions.top_module(function), wrong.run)
    anonymous = _cut_run(whole, (), whole.returned)
    return _Reducer(differs).reduce(anonymous) if differs(anonymous) else None


def reduce_overflow(subject: ProgramUnderTest, whole: ReferenceRun) -> Reproducer | None:
    """Reduce a graph whose lower precision overflows. The module keeps the original precision."""
    assert subject.unrounded and subject.precision
    (function, weights), precision = subject.unrounded, subject.precision

    def overflows(run: ReferenceRun) -> bool:
        lower_precision(rounded := isolate_function(run.function)[1], [], precision)
        return bool(ReferenceRun(rounded, run.flat_arguments).overflowing_converts)

    start = ReferenceRun(
        function,
        [*whole.flat_arguments[: len(subject.program.input_names)], *weights],
        whole.tolerances,
    )
    start = _cut_run(start, (), start.returned)
    return _Reducer(overflows).reduce(start) if overflows(start) else None


class _Reducer:
    """The reducer shrinks a run for as long as `fails` holds, within a budget of tries."""

    def __init__(self, fails: Callable[[ReferenceRun], bool]):
        self._fails, self._tries = fails, 0

    def fails(self, run: ReferenceRun) -> bool:
        self._tries += 1
        return self._tries <= MAX_TRIES and self._fails(run)

    def reduce(self, run: ReferenceRun) -> Reproducer:
        run = self._shorten_axes(self._replace_ops_by_arguments(self._return_earlier_value(run)))
        return Reproducer(functions.top_module(run.function), run)

    def _return_earlier_value(self, run: ReferenceRun) -> ReferenceRun:
        """Keep one failing result, and then bisect for the earliest value that fails as a result."""
        values = [
            op.result
            for op in _list_tensor_ops(run)
            if not isinstance(op, mx.ViewOp | mx.LiteralOp)
        ]
        failing: dict[int, ReferenceRun] = {}

        def fails_at(i: int) -> bool:
            if self.fails(part := _cut_run(run, (), [values[i]])):
                failing[i] = part
            return i in failing

        if len(run.returned) > 1:
            for value in run.returned:
                if self.fails(part := _cut_run(run, (), [value])):
                    return self._return_earlier_value(part)
        bisect.bisect_left(range(len(values)), True, key=fails_at)
        return failing[min(failing)] if failing else run

    def _replace_ops_by_arguments(self, run: ReferenceRun) -> ReferenceRun:
        """Turn ops into arguments by delta debugging: half of them at a time, and at last each alone."""
        chunk = max(1, len(_list_tensor_ops(run)) // 2)
        while chunk:
            start = 0
            while start < len(ops := _list_tensor_ops(run)) - 1:
                given = {op.result for op in ops[start : start + chunk]} - set(run.returned)
                part = _cut_run(run, given, run.returned)
                if len(_list_tensor_ops(part)) < len(ops) and self.fails(part):
                    run = part
                else:
                    start += chunk
            chunk //= 2
        return run

    def _shorten_axes(self, run: ReferenceRun) -> ReferenceRun:
        """Halve the longest axes, again and again, for as long as the failure stays."""
        settled: set[int] = set()
        while lengths := {n for x in run.arguments for n in x.shape if n > 1} - settled:
            halves = (part for part in _halve_axes(run, max(lengths)) if self.fails(part))
            if shorter := next(halves, None):
                run = shorter
            else:
                settled.add(max(lengths))
        return run


def _list_tensor_ops(run: ReferenceRun) -> list[mx.TensorOp]:
    return [op for op in run.function.body.ops if isinstance(op, mx.TensorOp)]


def _to_flat(array: Array, type: Shaped) -> Array:
    return write_tensor(array, np.zeros(type.size, type.dtype.numpy), type)


def _cut_run(
    run: ReferenceRun, given: Collection[SSAValue], wanted: Sequence[SSAValue]
) -> ReferenceRun:
    """Return a run of the subgraph from `given` to `wanted`, with the reference's values as arguments."""
    values: dict[SSAValue, Array] = dict(zip(run.function.args, run.arguments))
    part = extract_subgraph(run.function, given, wanted)
    if inner := [value for value in part.sources if value not in values]:
        before = extract_subgraph(run.function, (), inner)
        values |= zip(inner, evaluate(before.function, [values[v] for v in before.sources]))
    types = functions.argument_types(part.function)
    return ReferenceRun(
        part.function, [_to_flat(values[v], t) for v, t in zip(part.sources, types)], run.tolerances
    )


def _halve_axes(run: ReferenceRun, length: int) -> Iterator[ReferenceRun]:
    """Yield runs with the first half, and the last, of each axis of this length, if the ops allow it."""
    half, block = (length + 1) // 2, Block()

    def shorten(shape: Sequence[int]) -> list[int]:
        return [half if n == length else n for n in shape]

    value_map: dict[SSAValue, SSAValue] = {}
    for old in run.function.args:
        type = shaped(old)
        type = Shaped.of(shorten(type.shape), type.dtype) if length in type.shape else type
        value_map[old] = block.insert_arg(type, len(block.args))
    try:
        for old in _list_tensor_ops(run):
            block.add_op(op := old.clone(value_map))
            for attributes in op.properties, op.attributes:
                attributes |= {
                    n: to_attr(shorten(get_attr(old, n)))
                    for n in LENGTH_ATTRIBUTES
                    if n in attributes
                }
            if not isinstance(op, mx.LiteralOp):
                Rewriter.replace_value_with_new_type(
                    op.result, Shaped.of(shorten(old.type.shape), old.type.dtype)
                )
                Rewriter.replace_value_with_new_type(op.result, op.infer())
            value_map[old.result] = op.result
    except (VerifyException, Error):
        return
    returned = [value_map[value] for value in run.returned]
    block.add_op(ReturnOp(*returned))
    draft = FuncOp("reduced", (block.arg_types, [v.type for v in returned]), Region(block))
    part = extract_subgraph(draft, (), returned)
    for kept in slice(half), slice(length - half, None):
        halves = [
            x[(*(kept if n == length else slice(None) for n in x.shape), ...)]
            for x in run.arguments
        ]
        given: dict[SSAValue, Array] = dict(zip(block.args, halves))
        yield ReferenceRun(
            part.function, [_to_flat(given[v], shaped(v)) for v in part.sources], run.tolerances
        )

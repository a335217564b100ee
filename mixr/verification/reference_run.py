"""A `ReferenceRun` is the test oracle: it evaluates a graph on one set of inputs, and judges results."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr import targets
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import ConvertOp
from mixr.dialects.migraphx.values import narrow
from mixr.dialects.syntax import location_of
from mixr.dtypes import f8e4m3
from mixr.reference.arrays import drop_repeats, view
from mixr.reference.compare import Verdict, judge
from mixr.reference.coverage import Coverage
from mixr.reference.evaluate import estimate_footprint, evaluate
from mixr.reference.expectations import Expectations
from mixr.reference.monitor import NumericsMonitor
from mixr.reference.rounding import Rounding, TargetNumerics
from mixr.reference.structure import list_ops
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.device import POISON
from mixr.runtime.plan import Plan
from mixr.runtime.program import Program, device_of, executable_of, plan_of
from mixr.support import memory
from mixr.transforms.fuse.report import FusionReport
from mixr.transforms.graph.calls import isolate_function
from mixr.verification.user_tolerances import UserTolerances

FOOTPRINT_FACTOR = 2
"""The reference holds an error beside each value."""


def numerics_of(program: Program, extra_config: str = "") -> TargetNumerics:
    """Return how a program computes, allowing for one kernel to have `extra_config` instead."""
    configs = (extra_config, *(launch.config or "" for launch in plan_of(program).launches))
    winograd = any(re.search(r"winograd=[1-9]", config) for config in configs)
    return replace(_numerics_on(executable_of(program).target), winograd=winograd)


def foreign_numerics(name: str, target: targets.Target) -> TargetNumerics:
    """Return the numerics to allow another compiler, which may have run on this target."""
    numerics = _numerics_on(target)
    return replace(numerics, name=name, winograd=True, foreign=True, rounds_weights=True)


def _numerics_on(target: targets.Target) -> TargetNumerics:
    if not isinstance(target, targets.Gpu):
        return TargetNumerics(target.name, rounds_weights=False)
    flushes = any(instruction.flushes for instruction in target.instructions)
    drift, cuts_f8 = target.truncation_error_per_term, f8e4m3 in target.wgmma_inputs
    return TargetNumerics(target.name, drift, flushes=flushes, cuts_f8=cuts_f8)


def require_reference_memory(function: FuncOp, extra_bytes: int = 0) -> None:
    """Raise OutOfMemory unless the reference of a function fits, with `extra_bytes` beside it."""
    purpose = f"checking @{functions.name_of(function)} against the float64 reference"
    memory.require(
        FOOTPRINT_FACTOR * estimate_footprint(function) + extra_bytes,
        purpose,
        location_of(function),
    )


def allocate_poisoned_results(program: Program) -> list[Array]:
    """Return result buffers full of NaN or -1, so that an element that no kernel writes cannot pass."""
    return [
        np.full(t.bytes, POISON, np.uint8).view(t.dtype.numpy) for t in plan_of(program).results
    ]


class ReferenceRun:
    """A run evaluates the reference of a function on one set of inputs, when that is first needed.

    `flat` has the buffer of each argument, weights too. Results are judged by the user's
    `tolerances` if there are any, and otherwise by a derived error bound for each element.
    """

    def __init__(
        self, function: FuncOp, flat: Sequence[Array], tolerances: UserTolerances | None = None
    ):
        self.function = isolate_function(functions.find_reference(function))[1]
        self.tolerances = tolerances or UserTolerances()
        *_, terminator = self.function.body.ops
        self.returned = list(terminator.operands)
        self.coverage: Coverage | None = None
        """If this is set before the reference runs, it records what these inputs reach."""
        self.is_extra_draw = False
        """A run on an extra draw follows a first run, and so can only add a failure."""
        self.report_fusion: Callable[[FuncOp], FusionReport] = FusionReport
        """This tells which kernels the function has in the program that is checked."""
        self._set_arguments(flat)

    def _set_arguments(self, flat: Sequence[Array]) -> None:
        types = functions.argument_types(self.function)
        self.flat_arguments = [given.view(type.dtype.numpy) for given, type in zip(flat, types)]
        self.arguments = list(map(view, self.flat_arguments, types))
        self.monitor = NumericsMonitor()
        self._references: list[Array] | None = None
        self._expected: dict[TargetNumerics, tuple[Collection[SSAValue], Expectations]] = {}

    @staticmethod
    def for_program(
        program: Program,
        function: FuncOp,
        inputs: Sequence[Array],
        tolerances: UserTolerances | None = None,
    ) -> "ReferenceRun":
        """Make a run from a program's inputs, in their logical shapes, and its weights."""
        return ReferenceRun(function, _flatten(program, inputs), tolerances)

    def with_inputs(self, program: Program, inputs: Sequence[Array]) -> "ReferenceRun":
        """Make a run of the same graph on other inputs, which adds to the same coverage."""
        other = copy.copy(self)
        other.is_extra_draw = True
        other._set_arguments(_flatten(program, inputs))
        return other

    def _observe(self, op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if self.coverage:
            self.coverage(op, operands, result)
        return self.monitor(op, operands, result)

    @property
    def full_references(self) -> list[Array]:
        """The reference gives these results, in their logical shapes."""
        if self._references is None:
            require_reference_memory(self.function)
            self._references = evaluate(self.function, self.arguments, self._observe)
        return self._references

    @property
    def references(self) -> list[Array]:
        """These are the reference's results with each broadcast axis cut to one element."""
        return self.drop_broadcast_axes(self.full_references)

    @property
    def overflowing_converts(self) -> list[ConvertOp]:
        ops = self.monitor.overflows if self.full_references else ()
        return [op for op in ops if isinstance(op, ConvertOp)]

    @cached_property
    def fusion_report(self) -> FusionReport:
        return self.report_fusion(self.function)

    def drop_broadcast_axes(self, results: Sequence[Array]) -> list[Array]:
        """Keep only the first element along each axis of stride 0, since only that has memory."""
        return list(map(drop_repeats, results, functions.result_types(self.function)))

    def view_results(self, flat: Sequence[Array]) -> list[Array]:
        """Return flat result buffers as arrays of their logical shapes."""
        types = functions.result_types(self.function)
        return [view(each.view(type.dtype.numpy), type) for each, type in zip(flat, types)]

    def run_program(self, program: Program) -> list[Array]:
        """Run a program on these inputs, and return its results.

        A wrong kernel may write where it should read. So the reference is evaluated first, and the
        program gets copies of the inputs.
        """
        outputs = self.make_blank_results(program)
        inputs = [
            x.view(t.dtype.numpy).copy()
            for x, t in zip(self.flat_arguments, plan_of(program).arguments)
        ]
        device_of(program).run_poisoned(inputs, outputs)
        return self.view_results(outputs)

    def make_blank_results(self, program: Program) -> list[Array]:
        """Return memory in which no element is right yet: 0 where the reference has NaN or -1."""
        return self.blank_out(allocate_poisoned_results(program))

    def blank_out(self, outputs: list[Array]) -> list[Array]:
        """Change each element of poisoned results that happens to be right."""
        for blank, reference in zip(
            self.drop_broadcast_axes(self.view_results(outputs)), self.references
        ):
            with np.errstate(invalid="ignore"):
                blank[(blank == reference) | (reference != reference)] = 0
        return outputs

    def find_stored_values(self, program: Program) -> Collection[SSAValue]:
        """Return the values that pass through memory between a program's kernels, and so are rounded."""
        plan = plan_of(program)
        if plan.is_checked:
            return self.fusion_report.stored
        if len(plan.launch_groups) < 2 and all(x.space == "result" for x in plan.allocations):
            return ()
        return self.fusion_report.stored | self._find_values_of_other_buffers(plan)

    def _find_values_of_other_buffers(self, plan: Plan) -> set[SSAValue]:
        """Find the values that fit those of a program's buffers that fusion would not make today.

        An earlier version may have ended its kernels elsewhere, and rounded what passed between them.
        """
        others = Counter((buffer.dtype, buffer.count) for buffer in plan.allocations)
        others -= Counter((b.type.dtype.stored, b.type.size) for b in self.fusion_report.allocated)
        ops = list_ops(self.function)
        return {op.result for op in ops if (op.type.dtype.stored, op.type.count) in others}

    def compute_expectations(
        self, numerics: TargetNumerics, stored: Collection[SSAValue] = ()
    ) -> Expectations:
        """Evaluate the reference with an error bound for each element, under these numerics."""
        if numerics not in self._expected or self._expected[numerics][0] != stored:
            require_reference_memory(self.function)
            rounding = Rounding(self.function, numerics, stored)
            found = Expectations(self.function, self.arguments, rounding, self._observe)
            self._expected[numerics] = stored, found
            types = functions.result_types(self.function)
            self._references = [narrow(x, type.dtype) for x, type in zip(found.values, types)]
        return self._expected[numerics][1]

    def prepare(self, program: Program, stored: Collection[SSAValue] | None = None) -> None:
        """Evaluate the reference in the form that a check of this program will need."""
        if self.tolerances.tolerance_for(executable_of(program).target.name):
            self.full_references  # noqa: B018
        else:
            self.compute_expectations(
                numerics_of(program), self.find_stored_values(program) if stored is None else stored
            )

    def prepare_for(self, numerics: TargetNumerics, target: str) -> None:
        """Do as `prepare`, for results that another compiler makes with these numerics."""
        if self.tolerances.tolerance_for(target):
            self.full_references  # noqa: B018
        else:
            self.compute_expectations(numerics)

    def check(self, program: Program, results: Sequence[Array] | None = None) -> list[Verdict]:
        """Judge a program's results. The program is run, unless they are given."""
        self.prepare(program)
        results = self.run_program(program) if results is None else results
        target = executable_of(program).target.name
        return self.judge(results, numerics_of(program), target, self.find_stored_values(program))

    def judge(
        self,
        results: Sequence[Array],
        numerics: TargetNumerics,
        target: str,
        stored: Collection[SSAValue] = (),
    ) -> list[Verdict]:
        """Return a verdict on each result of anything that has these numerics."""
        results = self.drop_broadcast_axes(results)
        if given := self.tolerances.tolerance_for(target):
            return [judge(*pair, given) for pair in zip(results, self.references)]
        return list(self.compute_expectations(numerics, stored).judge(results, self.is_extra_draw))


def _flatten(program: Program, inputs: Sequence[Array]) -> list[Array]:
    return [
        *map(arrays.to_flat, inputs, plan_of(program).arguments),
        *executable_of(program).weights,
    ]

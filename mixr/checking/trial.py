"""One set of inputs to a graph: the reference's results, and the verdict on anyone else's."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr import memory, targets
from mixr.checking.bounds import Bounds
from mixr.dialects import functions
from mixr.dialects.migraphx import ConvertOp, shaped
from mixr.dialects.syntax import place_of
from mixr.reference.arrays import distinct, view
from mixr.reference.compare import Difference, Verdict, judge, size_of
from mixr.reference.evaluate import evaluate, footprint
from mixr.reference.hazards import Hazards
from mixr.reference.rounding import Numerics, Rounding, work_of
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program
from mixr.transforms.calls import isolated
from mixr.transforms.fuse.account import Account

MARGINS = 1.5, 2.0
"""Over what noise does to the RMS, and to the worst element."""
PROBES, PROBE_WORK = 8, 10**11
WIDENED = "how far these inputs magnify rounding"


def numerics_of(target: targets.Target) -> Numerics:
    drift = target.drift if isinstance(target, targets.Gpu) else 0.0
    return Numerics(target.name, drift, winograd=isinstance(target, targets.Cpu))


def foreign(name: str, target: targets.Target) -> Numerics:
    """Another compiler's, which may have run on this target."""
    return replace(numerics_of(target), name=name, winograd=True, foreign=True)


def require_reference(function: FuncOp, besides: int = 0) -> None:
    purpose = f"checking @{functions.name_of(function)} against the float64 reference"
    memory.require(footprint(function) + besides, purpose, place_of(function))


def unwritten(program: Program) -> list[Array]:
    """Memory for its results, as NaN or -1, so that an element that no kernel writes cannot pass."""
    return [np.full(t.bytes, 255, np.uint8).view(t.dtype.numpy) for t in program._plan.results]


class Trial:
    """`flat` has the buffer of each argument of the function, weights too."""

    def __init__(self, function: FuncOp, flat: Sequence[Array], bounds: Bounds | None = None):
        self.function = isolated(functions.reference_form(function))[1]
        types = functions.argument_types(self.function)
        self.flat = [given.view(type.dtype.numpy) for given, type in zip(flat, types)]
        self.arguments = list(map(view, self.flat, types))
        self.bounds, self.hazards = bounds or Bounds(), Hazards()
        self.returned = list(list(self.function.body.ops)[-1].operands)

    @staticmethod
    def of(
        program: Program, function: FuncOp, inputs: Sequence[Array], bounds: Bounds | None = None
    ) -> "Trial":
        flat = map(arrays.to_flat, inputs, program._plan.arguments)
        return Trial(function, [*flat, *program._executable.weights], bounds)

    @cached_property
    def whole_references(self) -> list[Array]:
        require_reference(self.function)
        return evaluate(self.function, self.arguments, self.hazards)

    @property
    def references(self) -> list[Array]:
        return self.kept(self.whole_references)

    @property
    def overflowing_converts(self) -> list[ConvertOp]:
        ops = self.hazards.overflows if self.whole_references else ()
        return [op for op in ops if isinstance(op, ConvertOp)]

    @cached_property
    def account(self) -> Account:
        return Account(self.function)

    def kept(self, results: Sequence[Array]) -> list[Array]:
        """Along a stride of 0, only the first element has memory."""
        return list(map(distinct, results, functions.result_types(self.function)))

    def logical(self, flat: Sequence[Array]) -> list[Array]:
        types = functions.result_types(self.function)
        return [view(each.view(type.dtype.numpy), type) for each, type in zip(flat, types)]

    def run(self, program: Program) -> list[Array]:
        """A wrong kernel may write where it should read. So the reference goes first, and it gets copies."""
        self.whole_references  # noqa: B018
        inputs = [x.view(t.dtype.numpy).copy() for x, t in zip(self.flat, program._plan.arguments)]
        program._device.run(inputs, outputs := unwritten(program))
        return self.logical(outputs)

    def stored_by(self, program: Program) -> Collection[SSAValue]:
        return self.account.stored if len(program.kernels) > 1 else ()

    def check(self, program: Program, results: Sequence[Array] | None = None) -> list[Verdict]:
        """Of a program's results. It is run, unless they are given."""
        results, target = (
            self.run(program) if results is None else results,
            program._executable.target,
        )
        return self.judge(results, numerics_of(target), target.name, self.stored_by(program))

    def judge(
        self,
        results: Sequence[Array],
        numerics: Numerics,
        target: str,
        stored: Collection[SSAValue] = (),
    ) -> list[Verdict]:
        results, references = self.kept(results), self.references
        if given := self.bounds.tolerance(target):
            return [judge(*pair, given) for pair in zip(results, references)]
        rounding = Rounding(self.function, numerics, stored)
        tolerances = map(rounding.tolerance, self.returned, references)
        verdicts = list(map(judge, results, references, tolerances))

        # Noise can only widen a bound, so it is tried only while one fails.
        for seed in range(min(PROBES, 1 + PROBE_WORK // max(1, work_of(self.function)))):
            doubtful = [
                i
                for i, verdict in enumerate(verdicts)
                if not verdict.passed
                and np.isfinite(verdict.difference.absolute)
                and rounding.errors.get(self.returned[i])
            ]
            if not doubtful:
                break
            noisy = self.kept(rounding.disturbed(self.arguments, seed))
            for i in doubtful:
                verdicts[i] = _widened(
                    verdicts[i], noisy[i], references[i], shaped(self.returned[i]).dtype.is_float
                )
        return verdicts


def _widened(verdict: Verdict, noisy: Array, reference: Array, is_float: bool) -> Verdict:
    old, moved = verdict.tolerance, Difference(noisy, reference)
    gaps = np.where(np.isfinite(moved.gaps), moved.gaps, 0)
    (rms, _), (size, _) = size_of(gaps), size_of(reference)
    # One that rounds the other way is allowed for already, and would hide faults in small elements.
    with np.errstate(invalid="ignore"):
        peak = float(gaps.max(initial=0, where=gaps > old.rtol * np.abs(moved.expected)))
    new = replace(
        old,
        rms=max(old.rms, MARGINS[0] * rms / size if size else 0),
        atol=max(old.atol, (MARGINS[1] if is_float else 1) * peak),
    )
    if new != old and WIDENED not in old.basis:
        new = replace(new, basis=f"{old.basis}, {WIDENED}" if old.rtol else WIDENED)
    return Verdict(verdict.difference, new)

"""A program with control flow is checked, timed and explained stage by stage. Each is an ordinary subject."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mixr import targets
from mixr.algebra import sizes
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.staged.program import (
    Stage,
    StagedProgram,
    StageRuns,
    bind_tensor,
    driver_of,
    list_stages,
    target_of,
)
from mixr.transforms.graph.precision import Precision
from mixr.verification.compiled_subjects import name_axes, open_program
from mixr.verification.size_requests import Axes, SizeRequest, aim_at, narrow_space
from mixr.verification.size_space import SizeSpace
from mixr.verification.under_test import AnyModel, ProgramUnderTest

MAX_DRAWN_COUNT = 8
"""An integer that only the driver reads, such as a count of trips, is drawn from 1 to this."""


@dataclass(frozen=True)
class StageSubject:
    """A stage ran so often in a call, once on these `inputs`. Without them, it takes random ones."""

    name: str
    subject: ProgramUnderTest
    runs: int | None
    inputs: dict[str, Array]


@dataclass(frozen=True)
class StagedSubject:
    program: StagedProgram
    axes: Axes
    space: SizeSpace
    """The symbols of its inputs are in this space."""
    sizes: Mapping[str, int]
    model: "AnyModel | None" = None
    precision: Precision | None = None
    notes: tuple[str, ...] = ()

    @staticmethod
    def of(
        program: StagedProgram,
        request: SizeRequest,
        axes: Axes | None = None,
        defaults: Mapping[str, int] = {},
    ) -> "StagedSubject":
        """Choose the sizes of a program's inputs. `defaults` are lengths of axes, for want of a request."""
        driver = driver_of(program)
        shapes = {tensor.name: tensor.shape for tensor in driver.arguments}
        if axes is None:
            axes = name_axes(shapes)
            request.read_ranges({name: name for name in axes})
        space = narrow_space(
            SizeSpace(driver.ranges).require(driver.requires), axes, shapes, request
        )
        return StagedSubject(
            program, axes, space, space.require_nearest(aim_at(axes, defaults, space.typical))
        )

    @property
    def name(self) -> str:
        return driver_of(self.program).name

    @property
    def target(self) -> targets.Target:
        return target_of(self.program)

    @cached_property
    def arguments(self) -> list[TensorSpec]:
        return [bind_tensor(tensor, self.sizes) for tensor in driver_of(self.program).arguments]

    def name_sizes(self) -> dict[str, int]:
        symbolic = ((name, size) for name, size in self.axes.items() if sizes.is_symbolic(size))
        return {name: sizes.estimate(size, self.sizes.__getitem__) for name, size in symbolic}

    def complete_inputs(self, given: Mapping[str, Array], seed: int) -> list[Array]:
        """Return every input. One that is not given is drawn as the first stage to read it would."""
        inputs = dict(given)
        for stage in list_stages(self.program):
            if missing := {x.name for x in self.arguments} & {x.name for x in stage.arguments} - {
                *inputs
            }:
                subject = self._open(stage, self.sizes)
                known = {x.name: inputs[x.name] for x in stage.arguments if x.name in inputs}
                known = {name: _as_stored(x) for name, x in known.items()}
                drawn = zip(stage.arguments, subject.complete_inputs(known, seed, tried=False)[0])
                inputs |= {x.name: array for x, array in drawn if x.name in missing}
        random, complete = np.random.default_rng(seed), list[Array]()
        for tensor in self.arguments:
            if (array := inputs.get(tensor.name)) is None:
                is_float = tensor.dtype.is_float
                array = random.uniform(
                    *((-1, 1) if is_float else (1, MAX_DRAWN_COUNT + 1)), tensor.shape
                )
            complete.append(
                array if tensor.name in given else np.asarray(array).astype(tensor.dtype.numpy)
            )
            arrays.to_flat(complete[-1], tensor)  # This refuses a wrong shape or type.
        return complete

    def list_stages(self, trace: Mapping[int, StageRuns] | None = None) -> list[StageSubject]:
        """Return each distinct stage: as it ran in a traced call, or else at typical sizes from data."""
        named: dict[str, list[int]] = {}
        for number, stage in enumerate(stages := list_stages(self.program)):
            named.setdefault(stage.name, []).append(number)
        fixed = {name: x.low for name, x in self.space.ranges.items() if x.low == x.high}
        found: list[StageSubject] = []
        for name, numbers in named.items():
            ran = [n for n in numbers if trace and n in trace]
            if trace and ran:
                stage, runs = stages[ran[-1]], sum(trace[n].count for n in ran)
                inputs = {x.name: array for x, array in zip(stage.arguments, trace[ran[-1]].inputs)}
                subject = open_program(stage.program, SizeRequest(), inputs)
                found.append(StageSubject(name, subject, runs, inputs))
            else:
                subject = self._open(stages[numbers[0]], fixed)
                found.append(StageSubject(name, subject, None if trace is None else 0, {}))
        return found

    def _open(self, stage: Stage, fixed: Mapping[str, int]) -> ProgramUnderTest:
        return open_program(stage.program, SizeRequest(), fixed=fixed, usual=self.sizes)


def _as_stored(array: Array) -> Array:
    """A stage takes booleans as bytes."""
    return array.view(np.uint8) if array.dtype == np.bool_ else array


Subject = ProgramUnderTest | StagedSubject

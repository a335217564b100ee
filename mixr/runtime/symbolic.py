"""A symbolic program has kernels that take their sizes at run time, so one compile serves all shapes."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.backends.machine_code import Kernel
from mixr.runtime.arrays import Array, as_host_array
from mixr.runtime.binding import Binder, Binding
from mixr.runtime.bound_plan import BoundPlan, build_bound_plan
from mixr.runtime.device import Device
from mixr.runtime.executable import Executable
from mixr.runtime.gpu.tensors import read_device_shape
from mixr.runtime.input_shapes import Shape
from mixr.runtime.plan import Plan
from mixr.runtime.program import Program, StaticProgram, device_of, expect_count
from mixr.runtime.resources import Resources
from mixr.runtime.tensor_info import TensorInfo
from mixr.support import forks
from mixr.support.errors import Error
from mixr.support.lru import LruCache

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp

MAX_BINDINGS = 128


class Template(StaticProgram):
    """A template is the code for all sizes, loaded once. It runs only as part of a `BoundProgram`."""

    def __init__(
        self, executable: Executable, simulated: Sequence[FuncOp] | None, resources: Resources
    ):
        super().__init__(executable, simulated, resources)
        self.binder, self._lock = Binder(executable.plan), forks.ForkSafeLock()

    def _make_binder(self) -> Binder:
        return self.binder

    def _get_device(self, ordinal: int | None) -> Device:
        """Threads that come at once must not each load the weights."""
        with self._lock:
            return super()._get_device(ordinal)


class BoundProgram(StaticProgram):
    """This program is a template at one set of sizes. Its plan and graph are made only if asked for."""

    def __init__(self, template: Template, binding: Binding):
        self._template, self._binding, self._resources = template, binding, template._resources
        self._arguments, self._results = binding.arguments, binding.results
        self._is_on_host, self._devices = template._is_on_host, {}

    @cached_property
    def _bound(self) -> BoundPlan:
        return build_bound_plan(self._template.binder, self._binding)

    @property
    def _plan(self) -> Plan:
        return self._bound.plan

    @cached_property
    def _specialized(self) -> Executable:
        template = self._template._executable
        text = template.stored_graph.specialize(self._binding.values)
        kernels = [template.kernels[number] for number in self._bound.numbers]
        return replace(template, plan=self._plan, kernels=kernels, graph_text=text)

    @property
    def _executable(self) -> Executable:
        return self._specialized

    @property
    def _nests(self) -> Sequence[FuncOp] | None:
        nests = self._template._nests
        return None if nests is None else [nests[number] for number in self._bound.numbers]

    def _get_device(self, ordinal: int | None) -> Device:
        """The template knows its cards. To ask the driver about one would take milliseconds."""
        if ordinal not in self._devices:
            self._devices[ordinal] = self._template._get_device(ordinal).bind(self._binding)
        return self._devices[ordinal]

    @property
    def _chip(self) -> targets.Target:
        return self._template._chip

    @property
    def kernels(self) -> list[Kernel]:
        kernels, binding = self._template._executable.kernels, self._binding
        return [kernels[number] for number in binding.launches[binding.repack_count :]]

    @property
    def target(self) -> str:
        return self._template.target

    @property
    def workspace_bytes(self) -> int:
        return self._binding.workspace_bytes


class OpenProgram(Program):
    """An open program takes many shapes, and hands each call to a program with static ones."""

    def __init__(self) -> None:
        self._calls = LruCache[StaticProgram](MAX_BINDINGS)
        """These programs are known by the shapes of the inputs."""
        self._latest: StaticProgram | None = None

    @property
    @abstractmethod
    def _template(self) -> StaticProgram:
        """This has the kernels for all sizes."""

    @abstractmethod
    def _find_ranges(self) -> dict[str, SizeRange]:
        """Return the range of each symbol."""

    @abstractmethod
    def _bind(self, values: sizes.Values) -> StaticProgram:
        """Return the program that runs the kernels for all sizes at these, or raise `Unfit`."""

    def _fit(self, shapes: tuple[Shape, ...]) -> StaticProgram:
        """Do as `_bind`, for inputs of these shapes."""
        return self._select(shapes, None)

    @property
    def _static(self) -> StaticProgram:
        if self._latest:
            return self._latest
        return self._bind({name: each.typical for name, each in self._find_ranges().items()})

    @property
    def _current(self) -> StaticProgram:
        return self._latest or self._template

    def _specialize(self, inputs: Sequence[Any]) -> StaticProgram:
        expect_count(inputs, names := self._names[0], "inputs")
        shapes = tuple(map(_read_shape, inputs, names))
        program = self._latest = self._calls.get(shapes) or self._select(shapes, inputs)
        return program

    def __call__(self, *inputs: Any) -> list[Array]:
        try:  # Shapes that it has met before need only a look-up.
            program = self._calls.get(tuple([x.shape for x in inputs]))
        except (AttributeError, TypeError):
            program = None
        program = self._latest = program or self._specialize(inputs)
        return program(*inputs)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        self._specialize(inputs).launch(inputs, outputs, stream)


class SymbolicProgram(OpenProgram):
    """This program has one executable with symbols. Sizes at which that does not hold raise `Unfit`."""

    def __init__(
        self,
        executable: Executable,
        simulated: Sequence[FuncOp] | None = None,
        resources: Resources | None = None,
    ):
        super().__init__()
        self._code = Template(executable, simulated, resources or Resources())

    @property
    def _template(self) -> Template:
        return self._code

    def _find_ranges(self) -> dict[str, SizeRange]:
        return dict(self._code._plan.ranges)

    def _bind(self, values: sizes.Values) -> StaticProgram:
        if missing := [name for name in self._code._plan.ranges if name not in values]:
            raise Error(f"nothing gives the value of {', '.join(missing)}")
        return BoundProgram(self._code, self._code.binder.bind(values))

    def _fit(self, shapes: tuple[Shape, ...]) -> StaticProgram:
        return self._bind(self._code.binder.inputs.solve(shapes))

    def _select(self, shapes: tuple[Shape, ...], inputs: Sequence[Any] | None) -> StaticProgram:
        self._calls.put(shapes, program := self._fit(shapes))
        return program

    def _describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        return self._code._describe()

    def _find_saved(self) -> Executable:
        return self._code._executable


Compiled = StaticProgram | OpenProgram
"""One compile gives an open program if its function has symbols or control flow."""


def make_program(
    executable: Executable,
    simulated: Sequence[FuncOp] | None = None,
    resources: Resources | None = None,
) -> Compiled:
    """Wrap an executable. On the host this packs its weights, so that the first call need not."""
    plan = executable.plan
    if resources:
        constants = tuple(map(resources.constants.intern, plan.constants))
        executable = replace(executable, plan=replace(plan, constants=constants))
    kind = SymbolicProgram if plan.ranges else StaticProgram
    program = kind(executable, simulated, resources)
    if executable.target.name == "cpu" and plan.init_launches:
        device_of(program._current)
    return program


def _read_shape(given: Any, name: str) -> Shape:
    """Return an input's shape without converting it, which a device tensor would refuse."""
    try:
        return tuple(map(operator.index, given.shape))
    except (AttributeError, TypeError):
        shape = read_device_shape(given)
        return as_host_array(given, f"input '{name}'").shape if shape is None else shape


def bind_sizes(program: Program, values: sizes.Values) -> StaticProgram:
    """Return the program with static shapes that runs a symbolic one's kernels at these sizes.

    It raises `Unfit` where a call would compile another program.
    """
    if not isinstance(program, OpenProgram):
        return program._static
    bound = program._latest = program._bind({name: int(n) for name, n in values.items()})
    return bound


def ranges_of(program: Program) -> dict[str, SizeRange]:
    """Return the range of each of a program's symbols. A static program has none.

    A symbol that needs a compile for each of its values has just one value here.
    """
    return program._find_ranges() if isinstance(program, OpenProgram) else {}


def template_of(program: Program) -> Executable:
    """Return the executable for all sizes, with its symbolic graph and every variant of a kernel."""
    return (program._template if isinstance(program, OpenProgram) else program)._executable


def find_binding(program: Program) -> tuple[Executable, sizes.Values] | None:
    """Return the executable for all sizes that a bound program runs, and its sizes. Others have none."""
    if not isinstance(program, BoundProgram):
        return None
    return program._template._executable, program._binding.values

"""A `Program` is a compiled function that users call, launch and save."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from mixr import targets
from mixr.backends.machine_code import Kernel
from mixr.runtime import arrays, saved
from mixr.runtime.arrays import Array
from mixr.runtime.binding import Binder
from mixr.runtime.device import Device
from mixr.runtime.executable import Executable
from mixr.runtime.gpu import require_card
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.tensors import find_ordinal, read_stream
from mixr.runtime.input_shapes import InputShapes, Shape, check_shape
from mixr.runtime.plan import Plan
from mixr.runtime.resources import Resources
from mixr.runtime.tensor_info import TensorInfo
from mixr.support import files
from mixr.support.errors import Error, convert_resource_error

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp

    from mixr.runtime.session import Session, Steps

MAX_OVERRIDES = 8


class Program(ABC):
    """`mixr.compile` and `mixr.load` make programs. docs/python.md describes their members."""

    _defaults: frozenset[str] = frozenset()
    """`run` may also be given these inputs, which are otherwise constants."""
    _compile_with: Callable[[frozenset[str]], Program]
    _compile_steps: Callable[[Program, int | None, Mapping[str, str]], Steps] | None = None

    _report_quantization: Callable[[Program, float | None], Any] | None = None
    _quantization_error: float | None = None

    @property
    @abstractmethod
    def _static(self) -> StaticProgram:
        """This is the program with static shapes that ran last."""

    @abstractmethod
    def _specialize(self, inputs: Sequence[Any]) -> StaticProgram:
        """Return the program with static shapes that takes these inputs."""

    @abstractmethod
    def _select(self, shapes: tuple[Shape, ...], inputs: Sequence[Any] | None) -> StaticProgram:
        """Do as `_specialize` for inputs of these shapes, whose values may not be at hand."""

    @abstractmethod
    def _describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        """Return the inputs and the outputs."""

    @abstractmethod
    def __call__(self, *inputs: Any) -> list[Array]:
        """Run the program on host arrays of the logical shapes, with any strides."""

    @abstractmethod
    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        """Start the kernels on device tensors, with no copy and no wait."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `mixr.load` runs without compiling."""
        executable = self._find_saved()
        with files.write_atomically(path) as stream:
            saved.write(executable, stream)

    def _find_saved(self) -> Executable:
        """Return the executable that `save` writes."""
        return self._executable

    @property
    def _current(self) -> StaticProgram:
        """This is the program that ran last, and until one has, the one with all the kernels."""
        return self._static

    @property
    def _executable(self) -> Executable:
        return self._current._executable

    @property
    def _plan(self) -> Plan:
        return self._current._plan

    @property
    def kernels(self) -> list[Kernel]:
        """The list has the kernel of each launch, in order."""
        return self._current.kernels

    @property
    def target(self) -> str:
        return self._current.target

    @property
    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self._current._arguments]

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self._current._results]

    @property
    def inputs(self) -> list[TensorInfo]:
        """The list has each input's name, type, shape and strides. An open length is text."""
        return self._describe()[0]

    @property
    def outputs(self) -> list[TensorInfo]:
        """The list has each output's name, type, shape and strides. An open length is text."""
        return self._describe()[1]

    @property
    def workspace_bytes(self) -> int:
        """A call needs this much device memory beyond the inputs, the outputs and the constants."""
        return self._static.workspace_bytes

    @property
    def quantization(self) -> Any:
        """The report has each layer's width, and why any stayed wider. It is None if none is quantized."""
        report = self._report_quantization
        return report(self, self._quantization_error) if report else None

    def infer_outputs(self, *shapes: Sequence[int]) -> list[TensorInfo]:
        """Return the outputs of a call whose inputs have these shapes, with numbers for all lengths."""
        expect_count(shapes, names := self._names[0], "inputs")
        return self._select(tuple(map(check_shape, shapes, names)), None).outputs

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """Run the program on a dict of inputs by name, and return a dict of outputs by name.

        The outputs that are named in `out` are written into those arrays.
        """
        names, known, results = self._names
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict of arrays by name: {', '.join(names)}")
        if inputs.keys() != known:
            if overridden := self._defaults.intersection(inputs):
                return self._compile_with(overridden).run(inputs, out=out)
            problems = [f"'{name}' is unknown" for name in inputs if name not in names]
            problems += [f"'{name}' is missing" for name in names if name not in inputs]
            raise Error(
                f"the inputs are {', '.join(names) or 'none'}, but {' and '.join(problems)}"
            )
        given = [*map(inputs.__getitem__, names)]
        if out is None:
            return dict(zip(results, self(*given)))
        if not isinstance(out, Mapping) or not set(results).issuperset(out):
            raise Error(f"out must be a dict of arrays for some of {', '.join(results)}")
        return dict(zip(results, self._specialize(given)._run_into(given, out)))

    def session(
        self, *, capacity: int | None = None, pairs: Mapping[str, str] | None = None
    ) -> Session:
        """Return a session, which keeps each past_key_values.* and present.* pair on the device.

        `pairs` has the output for each further input that is a state.
        """
        from mixr.runtime.session import Session, check_request

        capacity, pairs = check_request(capacity, pairs)
        if self._compile_steps is None:
            raise Error("only a program from mixr.compile or mixr.load has sessions")
        if (key := (capacity, *pairs.items())) not in self._steps:
            self._steps[key] = self._compile_steps(self, capacity, pairs)
        return Session(self._steps[key])

    @cached_property
    def _steps(self) -> dict[Hashable, Steps]:
        """Sessions with one capacity and the same pairs share their compiles."""
        return {}

    @cached_property
    def _names(self) -> tuple[list[str], set[str], list[str]]:
        return self.input_names, set(self.input_names), self.output_names


class StaticProgram(Program):
    """A static program has one executable, for one set of shapes."""

    def __init__(
        self,
        executable: Executable,
        simulated: Sequence[FuncOp] | None = None,
        resources: Resources | None = None,
    ):
        """Wrap an executable. Given the `simt` function of each launch, it runs in the simulator."""
        self._compiled, self._simulated_kernels = executable, simulated
        self._arguments, self._results = executable.plan.arguments, executable.plan.results
        self._is_on_host = isinstance(executable.target, targets.Cpu) or simulated is not None
        self._resources = resources or Resources()
        self._devices: dict[int | None, Device] = {}
        """These are known by the ordinals of their cards."""

    @property
    def _static(self) -> StaticProgram:
        return self

    @property
    def _executable(self) -> Executable:
        return self._compiled

    @property
    def _plan(self) -> Plan:
        return self._compiled.plan

    @property
    def _nests(self) -> Sequence[FuncOp] | None:
        return self._simulated_kernels

    @property
    def kernels(self) -> list[Kernel]:
        return self._compiled.kernels[: len(self._plan.launches)]

    @property
    def target(self) -> str:
        return self._chip.name

    @property
    def _chip(self) -> targets.Target:
        return self._compiled.target

    @property
    def workspace_bytes(self) -> int:
        return self._plan.workspace_bytes

    def _specialize(self, inputs: Sequence[Any]) -> StaticProgram:
        return self

    def _fit(self, shapes: tuple[Shape, ...]) -> StaticProgram:
        """Return the program that runs these kernels on inputs of these shapes, or raise `Unfit`."""
        InputShapes(self.input_names, [tensor.shape for tensor in self._arguments]).solve(shapes)
        return self

    def _select(self, shapes: tuple[Shape, ...], inputs: Sequence[Any] | None) -> StaticProgram:
        return self._fit(shapes)

    def _describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        return list(map(TensorInfo.of, self._arguments)), list(map(TensorInfo.of, self._results))

    def __call__(self, *inputs: Any) -> list[Array]:
        if len(inputs) != len(self._arguments):
            expect_count(inputs, self.input_names, "inputs")
        try:
            results = self._result_pools  # Memory is refused before any work on the inputs.
            flat = list(map(arrays.to_flat, inputs, self._arguments))
            outputs = [each.take() for each in results]
            self._device.run(flat, outputs)
        except MemoryError as error:
            raise convert_resource_error(error) from None
        return list(map(arrays.view, outputs, self._results))

    def _run_into(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> list[Array]:
        try:
            flat, outputs = list(map(arrays.to_flat, inputs, self._arguments)), list[Array]()
            for tensor, pool in zip(self._results, self._result_pools):
                if tensor.name in out:
                    outputs.append(arrays.borrow_result(out[tensor.name], tensor, flat + outputs))
                else:
                    outputs.append(pool.take())
            self._device.run(flat, outputs)
        except MemoryError as error:
            raise convert_resource_error(error) from None
        return list(map(arrays.view, outputs, self._results))

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        expect_count(inputs, self._names[0], "inputs")
        expect_count(outputs, self._names[2], "outputs")
        ordinal = None if self._is_on_host else find_ordinal([*outputs, *inputs], self._chip)
        self._get_device(ordinal).launch(inputs, outputs, read_stream(stream))

    def _require_memory(self) -> None:
        # The gaps in a result are never touched, so they take no memory.
        size = sum(min(t.count, t.size) * t.dtype.bytes for t in self._results)
        self._resources.require_call_memory(
            size + (self.workspace_bytes if self._is_on_host else 0)
        )

    @cached_property
    def _result_pools(self) -> list[arrays.ResultPool]:
        self._require_memory()
        return [self._resources.make_result_pool(*each) for each in enumerate(self._results)]

    def _make_binder(self) -> Binder:
        return Binder(self._plan)

    @cached_property
    def _device(self) -> Device:
        """Calls on host arrays use this device."""
        return self._get_device(None)

    def _get_device(self, ordinal: int | None) -> Device:
        """Return the device on a card, by default the current one. `device=` wins over both."""
        if ordinal not in self._devices:
            wanted = ordinal if self._resources.ordinal is None else self._resources.ordinal
            card = None if self._is_on_host else require_card(self._chip, wanted)
            if (own := card and card.ordinal) not in self._devices:
                self._devices[own] = self._make_device(card)
            self._devices[ordinal] = self._devices[own]
        return self._devices[ordinal]

    def _make_device(self, card: Card | None) -> Device:
        # Imported here, since a program needs just one of them.
        if card:
            from mixr.runtime.gpu.device import GpuDevice

            return GpuDevice(self._make_binder(), self._executable.kernels, card, self._resources)
        if isinstance(self._chip, targets.Cpu):
            return self._make_cpu_device(self._chip)
        from mixr.runtime.simulated import SimulatedDevice

        return SimulatedDevice(self._make_binder(), self._simulated_kernels or ())

    def _make_cpu_device(self, target: targets.Cpu) -> Device:
        from mixr.runtime.cpu.device import CpuDevice

        if self._simulated_kernels is not None:
            from mixr.backends.codegen import compile_kernels

            host_target = replace(target, machine=targets.host_machine())
            kernels = compile_kernels(self._simulated_kernels, host_target)
            return CpuDevice(self._make_binder(), kernels, self._resources)
        if missing := targets.find_missing_features(target):
            raise Error(
                f"this program is for {self.target}, and this processor lacks {missing[0]}; "
                "compile it with simulate=True to run its schedules with other instructions"
            )
        if self._plan.is_checked:
            from mixr.runtime.cpu.checked import CheckedDevice

            return CheckedDevice(self._plan, *self.kernels)
        return CpuDevice(self._make_binder(), self._executable.kernels, self._resources)


# The rest of the package reaches a program's internals through these functions. They are not
# methods, so that `Program` has no public members beyond those that the manual documents.


def allow_overrides(
    program: Program, names: frozenset[str], compile_with: Callable[[frozenset[str]], Program]
) -> None:
    """Let `run` take these further inputs. Each set of them that it is given compiles once."""
    program._defaults, program._compile_with = names, lru_cache(MAX_OVERRIDES)(compile_with)


def allow_sessions(
    program: Program, compile_steps: Callable[[Program, int | None, Mapping[str, str]], Steps]
) -> None:
    """Let `session` work, which needs the compiler."""
    program._compile_steps = compile_steps


def allow_quantization_report(
    program: Program, report: Callable[[Program, float | None], Any]
) -> None:
    """Let `quantization` work, which needs the compiler."""
    program._report_quantization = report


def record_quantization_error(program: Program, error: float | None) -> None:
    program._quantization_error = error


def resources_of(program: StaticProgram) -> Resources:
    return program._resources


def executable_of(program: Program) -> Executable:
    """Return the program's target, launch plan, kernels and graph."""
    return program._executable


def plan_of(program: Program) -> Plan:
    """Return the program's launch plan."""
    return program._plan


def device_of(program: Program) -> Device:
    """Return the device that runs the program. The first call loads the kernels onto it."""
    return program._static._device


def simulated_kernels_of(program: Program) -> Sequence[FuncOp] | None:
    """Return the `simt` function of each launch if the program is simulated, and None otherwise."""
    return program._current._nests


def latest_specialization(program: Program) -> StaticProgram:
    """Return the program itself, or for a model with open shapes, the one that ran last."""
    return program._static


def specialize(program: Program, inputs: Sequence[Any]) -> Program:
    """Return the program with static shapes that takes these inputs, compiling it if need be."""
    return program._specialize(inputs)


def require_call_memory(program: Program) -> None:
    """Raise OutOfMemory if the host has no room for the results and workspace of one call."""
    program._static._require_memory()


def expect_count(given: Sequence[Any], names: Sequence[str], role: str) -> None:
    """Refuse `given` unless it is a list or a tuple with one item for each name."""
    if not isinstance(given, list | tuple):
        raise Error(f"the {role} must be a list of tensors, but are a {type(given).__name__}")
    if len(given) != len(names):
        raise Error(
            f"the program has {len(names)} {role} ({', '.join(names)}), but got {len(given)}"
        )

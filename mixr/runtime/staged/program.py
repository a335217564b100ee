"""A staged program takes the calls of any other program. Some lengths of its results may come from data."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.backends.machine_code import Kernel
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.binding import refuse_requirement
from mixr.runtime.device import Device
from mixr.runtime.executable import Executable
from mixr.runtime.gpu import require_card, tensors
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.tensors import read_stream
from mixr.runtime.input_shapes import InputShapes, Shape
from mixr.runtime.plan import Plan, TensorSpec
from mixr.runtime.program import Program, StaticProgram, expect_count
from mixr.runtime.resources import Resources
from mixr.runtime.staged import saved
from mixr.runtime.staged.driver import Call, Driver
from mixr.runtime.staged.interpreter import Interpreter, Observer, Values
from mixr.runtime.staged.memory import HostMemory, Lease, Span, StageMemory, make_host_pool
from mixr.runtime.symbolic import MAX_BINDINGS, OpenProgram
from mixr.runtime.tensor_info import TensorInfo
from mixr.support import files
from mixr.support.errors import Error, convert_resource_error
from mixr.support.lru import LruCache

MAX_RECORDINGS = 64
"""So many launches, each with its sizes and addresses, are kept to be replayed."""


@dataclass(frozen=True)
class Stage:
    """A stage is a program, with its name and its arguments as they are declared."""

    name: str
    program: Program
    arguments: Sequence[TensorSpec]
    bound: LruCache[StaticProgram] = field(default_factory=lambda: LruCache(MAX_BINDINGS))

    @property
    def symbols(self) -> list[str]:
        return list(sizes.find_symbols(*(n for tensor in self.arguments for n in tensor.shape)))


class StagedProgram(OpenProgram):
    """This program has a driver and its stages, for all sizes of its inputs and of what it reads."""

    def __init__(
        self,
        driver: Driver,
        stages: Sequence[Stage],
        target: targets.Target,
        simulate: bool,
        resources: Resources,
    ):
        super().__init__()
        self._driver, self._stages, self._resources = driver, stages, resources
        self._chip, self._is_on_host = target, simulate or isinstance(target, targets.Cpu)
        self._symbols = [stage.symbols for stage in stages]
        names, shapes = [x.name for x in driver.arguments], [x.shape for x in driver.arguments]
        self._inputs, self._unbound = InputShapes(names, shapes), BoundStages(self, {})
        self._recordings = LruCache[Any](MAX_RECORDINGS)

    @property
    def _template(self) -> StaticProgram:
        return self._unbound

    def _find_ranges(self) -> dict[str, SizeRange]:
        return dict(self._driver.ranges)

    def _bind(self, values: sizes.Values) -> StaticProgram:
        for ranges in self._driver.ranges, self._inputs.least_ranges:
            self._inputs.check_ranges(values, ranges)
        for size in self._driver.requires:
            if sizes.estimate(size, values.__getitem__) < 0:
                raise refuse_requirement(size, values)
        return BoundStages(self, {name: values[name] for name in self._driver.ranges})

    def _fit(self, shapes: tuple[Shape, ...]) -> StaticProgram:
        return self._bind(self._inputs.solve(shapes))

    def _select(self, shapes: tuple[Shape, ...], inputs: Sequence[Any] | None) -> StaticProgram:
        self._calls.put(shapes, program := self._fit(shapes))
        return program

    def _describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        return self._unbound._describe()

    def save(self, path: str | os.PathLike[str]) -> None:
        executables = [stage.program._find_saved() for stage in self._stages]
        names = [stage.name for stage in self._stages]
        with files.write_atomically(path) as stream:
            saved.write(saved.SavedStages(self._chip, self._driver, names, executables), stream)

    def _bind_stage(self, number: int, values: Values) -> StaticProgram:
        stage, key = self._stages[number], tuple([values[name] for name in self._symbols[number]])
        if (bound := stage.bound.get(key)) is None:
            shapes = tuple(bind_tensor(tensor, values).shape for tensor in stage.arguments)
            stage.bound.put(key, bound := stage.program._select(shapes, None))
        return bound


def bind_tensor(tensor: TensorSpec, values: sizes.Values) -> TensorSpec:
    """Return a tensor with numbers for the symbols that have them."""
    if not sizes.is_symbolic(*tensor.shape):
        return tensor

    def bind(size: int) -> int:
        return sizes.substitute(sizes.drop_assumptions(size), values)

    shape, strides = tuple(map(bind, tensor.shape)), tuple(map(bind, tensor.strides))
    return tensor.with_numbers(shape, strides, 0 if 0 in shape else bind(tensor.size))


class BoundStages(StaticProgram):
    """This is a staged program at one set of shapes of its inputs."""

    def __init__(self, staged: StagedProgram, values: Values):
        self._staged, self._values, self._resources = staged, values, staged._resources
        self._arguments = tuple(bind_tensor(x, values) for x in staged._driver.arguments)
        self._results = tuple(bind_tensor(x, values) for x in staged._driver.results)
        self._is_on_host = staged._is_on_host

    def _refuse_one_plan(self) -> NoReturn:
        raise Error("this program has control flow, so each of its stages has a plan of its own")

    @property
    def _executable(self) -> Executable:
        self._refuse_one_plan()

    @property
    def _plan(self) -> Plan:
        self._refuse_one_plan()

    @property
    def _chip(self) -> targets.Target:
        return self._staged._chip

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self._staged._stages for kernel in stage.program.kernels]

    @property
    def workspace_bytes(self) -> int:
        return max((stage.program.workspace_bytes for stage in self._staged._stages), default=0)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._staged.save(path)

    @contextmanager
    def _open_memory(self, card: Card | None, stream: int | None) -> Iterator[StageMemory]:
        try:
            if card is None:
                yield HostMemory(self._resources.get_device_state(HostMemory, make_host_pool))
                return
            from mixr.runtime.staged.gpu_memory import GpuMemory

            with card.make_current(), (memory := GpuMemory(card, self._resources, stream)).lock:
                yield memory
        except MemoryError as error:
            raise convert_resource_error(error) from None

    def _find_card(self, ordinal: int | None) -> Card:
        """Return the card of an ordinal, by default the current one. `device=` wins over both."""
        wanted = ordinal if self._resources.ordinal is None else self._resources.ordinal
        return self._resources.get_device_state(
            (Card, wanted), lambda: require_card(self._chip, wanted)
        )

    def _interpret(
        self,
        memory: StageMemory,
        inputs: Sequence[Span],
        destinations: Mapping[int, Span],
        observer: Observer | None = None,
    ) -> tuple[list[Span], list[TensorSpec]]:
        staged, values = self._staged, dict(self._values)
        interpreter = Interpreter(staged._driver, staged._bind_stage, memory, observer)
        spans = interpreter.run(inputs, values, destinations)
        return spans, [bind_tensor(tensor, values) for tensor in self._results]

    def __call__(self, *inputs: Any) -> list[Array]:
        return self._run_on_arrays(inputs)

    def _run_on_arrays(self, inputs: Sequence[Any], trace: "Trace | None" = None) -> list[Array]:
        expect_count(inputs, self._names[0], "inputs")
        with self._open_memory(None if self._is_on_host else self._find_card(None), None) as memory:
            given = [memory.adopt(flat) for flat in map(arrays.to_flat, inputs, self._arguments)]
            spans, results = self._interpret(memory, given, {}, trace and trace.watch(memory))
            outputs, seen = list[Array](), set[int]()
            for span, tensor in zip(spans, results):
                flat = memory.read(span, tensor.size, tensor.dtype.numpy)
                is_shared = not isinstance(span.owner, Lease) or id(span.owner) in seen
                outputs.append(arrays.view(flat.copy() if is_shared else flat, tensor))
                seen.add(id(span.owner))
        return outputs

    def _run_into(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> list[Array]:
        """A result's shape may be known only at the end, so each is then copied to its array."""
        outputs, taken = self(*inputs), list(map(arrays.to_flat, inputs, self._arguments))
        copies: list[tuple[int, Array]] = []
        for i, (tensor, array) in enumerate(zip(self._results, outputs)):
            if tensor.name in out:
                strides = tuple(step // array.itemsize for step in array.strides)
                actual = replace(tensor, shape=array.shape, strides=strides, size=array.size)
                taken.append(arrays.borrow_result(out[tensor.name], actual, taken))
                copies.append((i, arrays.view(taken[-1], actual)))
        for i, array in copies:
            array[...], outputs[i] = outputs[i], array
        return outputs

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        expect_count(inputs, self._names[0], "inputs")
        expect_count(outputs, self._names[2], "outputs")
        if self._is_on_host:
            raise Error(
                "launch takes device tensors, but this program runs on the host: call it instead"
            )
        card, handle = (
            self._find_card(tensors.find_ordinal(outputs, self._chip)),
            read_stream(stream),
        )
        with self._open_memory(card, handle) as memory:

            def share(given: Any, tensor: TensorSpec, written: bool) -> Span:
                if not written and isinstance(given, np.ndarray):  # It may decide a size.
                    return memory.adopt(arrays.to_flat(given, tensor))
                return Span(tensors.address_of(given, tensor, card, handle, written), given)

            given = [share(x, tensor, False) for x, tensor in zip(inputs, self._arguments)]
            read = [(span.address, tensor) for span, tensor in zip(given, self._arguments)]
            known = [i for i, x in enumerate(self._results) if not sizes.is_symbolic(*x.shape)]
            places = {i: share(outputs[i], self._results[i], True) for i in known}
            tensors.refuse_overlap(read, [(places[i].address, self._results[i]) for i in known])
            self._run_in(memory, given, places, lambda i, x: share(outputs[i], x, True))

    def _run_in(
        self,
        memory: StageMemory,
        given: Sequence[Span],
        places: Mapping[int, Span],
        find_place: Callable[[int, TensorSpec], Span],
    ) -> None:
        """Write each result to its place. `find_place` has that of one whose shape comes from data."""
        numbers = self._staged._driver.body.results

        def call() -> None:
            destinations = {numbers[i]: place for i, place in places.items()}
            spans, results = self._interpret(memory, given, destinations)
            for i, (span, tensor) in enumerate(zip(spans, results)):
                if (place := places.get(i) or find_place(i, tensor)) is not span:
                    memory.copy(place, span, tensor.bytes)

        addresses = tuple([span.address for span in (*given, *places.values())])
        key = (tuple(self._values.values()), addresses) if len(places) == len(numbers) else None
        memory.run_or_replay(call, key, self._staged._recordings)


class StagedDevice:
    """This runs bound stages at plain addresses, as a device runs a plan. No result's shape is from data."""

    def __init__(self, stages: BoundStages, ordinal: int | None):
        self.arguments, self.results, self._stages = stages._arguments, stages._results, stages
        self._card = None if stages._is_on_host else stages._find_card(ordinal)

    def run_at(self, addresses: Sequence[int], stream: int) -> None:
        spans, count = [Span(address, None) for address in addresses], len(self.arguments)
        with self._stages._open_memory(self._card, stream) as memory:
            places = dict(enumerate(spans[count:]))
            self._stages._run_in(memory, spans[:count], places, lambda i, _: places[i])


def select_device(
    program: Program, shapes: tuple[Shape, ...], ordinal: int | None
) -> Device | StagedDevice:
    """Return the device that runs a program on inputs of these shapes, on the card of an ordinal."""
    bound = program._select(shapes, None)
    is_staged = isinstance(bound, BoundStages)
    return StagedDevice(bound, ordinal) if is_staged else bound._get_device(ordinal)


@dataclass
class StageRuns:
    """A stage ran `count` times in one call. These are the sizes and the inputs of a middling run."""

    count: int = 0
    values: Values = field(default_factory=dict)
    inputs: list[Array] = field(default_factory=list)


class Trace:
    """A trace records the runs of each stage in one call, by the stage's number."""

    def __init__(self) -> None:
        self.runs: dict[int, StageRuns] = {}

    def watch(self, memory: StageMemory) -> Observer:
        def record(call: Call, values: Values, stage: StaticProgram, inputs: list[Span]) -> None:
            runs = self.runs.setdefault(call.stage, StageRuns())
            runs.count += 1
            if runs.count.bit_count() == 1:  # The first trip of a loop often has a state of zeros.
                pairs = zip(inputs, stage._arguments)
                runs.values = dict(values)
                runs.inputs = [
                    arrays.view(memory.read(span, x.size, x.dtype.numpy).copy(), x)
                    for span, x in pairs
                ]

        return record


def find_stages(program: Program) -> StagedProgram | None:
    """Return the staged program behind a program, if it has control flow."""
    current = program._current
    return current._staged if isinstance(current, BoundStages) else None


def trace_stages(program: Program, inputs: Sequence[Any]) -> dict[int, StageRuns]:
    bound = program._specialize(inputs)
    assert isinstance(bound, BoundStages)
    bound._run_on_arrays(inputs, trace := Trace())
    return trace.runs


def list_stages(program: StagedProgram) -> Sequence[Stage]:
    return program._stages


def driver_of(program: StagedProgram) -> Driver:
    return program._driver


def target_of(program: StagedProgram) -> targets.Target:
    return program._chip


def name_device(program: StagedProgram) -> str:
    if isinstance(program._chip, targets.Cpu):
        return "the CPU"
    return "the simulator" if program._is_on_host else program._unbound._find_card(None).name

"""A session runs a model again and again, and keeps its caches and other states on the device."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.samples import format_values
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.gpu import require_card
from mixr.runtime.gpu.tensors import read_device_shape, read_stream
from mixr.runtime.input_shapes import InputShapes, format_size
from mixr.runtime.plan import TensorSpec
from mixr.runtime.resources import Resources
from mixr.runtime.staged.memory import HostMemory, Span, StageMemory, make_host_pool
from mixr.support import forks, memory
from mixr.support.errors import Error, convert_resource_error
from mixr.targets import Target

if TYPE_CHECKING:
    from mixr.runtime.program import StaticProgram

MAX_CAPACITY = 2**30


class Steps(ABC):
    """This describes a model with states, and gives the program for each call. Sessions share it."""

    arguments: Sequence[TensorSpec]
    results: Sequence[TensorSpec]
    """These have the model's own shapes. A step's are padded, and it may have one more of each."""
    pairs: Mapping[int, int]
    """The number of each state's input maps to that of its output."""
    capacity: int
    growth: Mapping[str, int]
    """Each symbol that counts a state's rows maps to its value in the next call."""
    growing: Sequence[str]
    """A step takes the values of these symbols as its last input."""
    constants: Mapping[str, int]
    """These symbols have the same value in every call."""
    ends: Sequence[int]
    """A call fits if each of these sizes is at most the capacity."""
    ranges: Mapping[str, SizeRange]
    requires: Sequence[int]
    target: Target
    is_on_host: bool
    resources: Resources

    @abstractmethod
    def find(self, values: sizes.Values) -> "StaticProgram":
        """Return the program for a call at which the symbols have these values."""


class _States(NamedTuple):
    spans: dict[int, Span]
    shapes: dict[int, tuple[int, ...]]


class Session:
    """`Program.session` makes sessions. docs/state.md describes their members."""

    def __init__(self, steps: Steps):
        self._steps, self._lock = steps, forks.ForkSafeLock()
        self._fed = {i: x for i, x in enumerate(steps.arguments) if i not in steps.pairs}
        # Of a state's axes, only those that grow are known before the first call.
        counters: dict[str, tuple[str, tuple[int, ...]]] = {}
        for state in (steps.arguments[i] for i in steps.pairs):
            for axis, n in enumerate(state.shape):
                for name in sizes.find_symbols(n).keys() & steps.growth.keys():
                    counters.setdefault(name, (state.name, (*[1] * axis, n)))
        self._ranks = {name: len(shape) for name, (_, shape) in counters.items()}
        named = [*counters.values(), *((x.name, x.shape) for x in self._fed.values())]
        self._inputs = InputShapes(*zip(*named)).substitute(steps.constants)
        for state in (steps.arguments[i] for i in steps.pairs):
            known = {*self._inputs.symbols, *steps.constants}
            if unknown := sizes.find_symbols(*state.shape).keys() - known:
                raise Error(f"no other input gives {min(unknown)}, an axis of '{state.name}'")
        self._card = None
        self.reset()

    @property
    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self._fed.values()]

    @property
    def output_names(self) -> list[str]:
        kept = set(self._steps.pairs.values())
        return [tensor.name for j, tensor in enumerate(self._steps.results) if j not in kept]

    def reset(self) -> None:
        """Empty the caches, and set any other state to zeros. The next call may have another batch."""
        with self._lock:
            self._states: _States | None = None
            self._lengths = dict.fromkeys(self._ranks, 0)
            self._is_spoiled = False

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run the model on its other inputs, update its states, and return its other outputs."""
        given = {i: self._read_host_array(i, x) for i, x in self._number_inputs(inputs).items()}
        with self._begin_call({i: x.shape for i, x in given.items()}) as (device, step, values):
            results = self._run_step(device, step, self._upload(device, step, given, values), {})
        tensors = self._steps.results
        return {tensors[j].name: _crop(array, tensors[j], values) for j, array in results.items()}

    def launch(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: Any = 0
    ) -> None:
        """Do as `run`, but write the outputs to device tensors. An input may be one too."""
        if self._steps.is_on_host:
            raise Error("launch takes device tensors, but this session runs on the host: use run")
        from mixr.runtime.staged.gpu_memory import GpuMemory

        numbered, handle = self._number_inputs(inputs), read_stream(stream)
        _check_names(outputs, self.output_names, "outputs")
        found = {i: read_device_shape(x) for i, x in numbered.items()}
        on_card = {i: shape for i, shape in found.items() if shape is not None}
        given = {i: self._read_host_array(i, x) for i, x in numbered.items() if i not in on_card}
        shapes = {i: on_card[i] if i in on_card else given[i].shape for i in numbered}
        with self._begin_call(shapes) as (device, step, values):
            assert isinstance(device, GpuMemory)
            read = {i: (numbered[i], step._arguments[i]) for i in on_card}
            for i, shape in on_card.items():
                if shape != step._arguments[i].shape:
                    raise Error(
                        f"input '{self._fed[i].name}' has an axis that grows with the cache,"
                        " so it must be a host array"
                    )
            results = enumerate(self._steps.results)
            written = {
                j: (outputs[x.name], step._results[j]) for j, x in results if x.name in outputs
            }
            with device.borrow(read, written, handle) as (arguments, targets):
                arguments |= self._upload(device, step, given, values)
                self._run_step(device, step, arguments, targets)

    def _number_inputs(self, inputs: Mapping[str, Any]) -> dict[int, Any]:
        states = [self._steps.arguments[i].name for i in self._steps.pairs]
        _check_names(inputs, self.input_names, "inputs", states)
        return {i: inputs[tensor.name] for i, tensor in self._fed.items()}

    def _read_host_array(self, number: int, given: Any) -> Array:
        return arrays.as_host_array(given, f"input '{self._fed[number].name}'")

    @contextmanager
    def _begin_call(
        self, shapes: Mapping[int, tuple[int, ...]]
    ) -> Iterator[tuple[StageMemory, "StaticProgram", sizes.Values]]:
        """Yield the device, the step and the sizes of a call. The caches have grown once it ends."""
        with self._lock:
            if self._is_spoiled:
                raise Error("an earlier call left the states half written; reset the session")
            counted = [(*[1] * (rank - 1), self._lengths[x]) for x, rank in self._ranks.items()]
            values = self._inputs.solve([*counted, *shapes.values()])
            self._check_sizes(values := {**values, **self._steps.constants})
            step = self._steps.find(values)
            with self._open_memory() as device:
                yield device, step, values
            self._lengths = {x: _evaluate(n, values) for x, n in self._steps.growth.items()}

    def _upload(
        self,
        device: StageMemory,
        step: "StaticProgram",
        given: Mapping[int, Array],
        values: sizes.Values,
    ) -> dict[int, Span]:
        """Return the memory of the inputs that the host has, with the lengths of the caches."""
        flat = {i: self._flatten(x, step._arguments[i]) for i, x in given.items()}
        if self._steps.growing:
            lengths = [values[name] for name in self._steps.growing]
            flat[len(self._steps.arguments)] = np.array(lengths, np.int32)
        return {i: device.adopt(x) for i, x in flat.items()}

    def _check_sizes(self, values: sizes.Values) -> None:
        steps = self._steps
        if (end := max((_evaluate(n, values) for n in steps.ends), default=0)) > steps.capacity:
            raise Error(
                f"the cache is full: this call needs {end} positions, and the capacity is"
                f" {steps.capacity}; reset the session, or make one with more"
            )
        self._inputs.check_ranges(values, steps.ranges)
        for size in steps.requires:
            if _evaluate(size, values) < 0:
                own = format_values({name: values[name] for name in sizes.find_symbols(size)})
                raise Error(f"the model needs {format_size(size)} to be at least 0, but {own}")

    def _flatten(self, array: Array, padded: TensorSpec) -> Array:
        if array.dtype != padded.dtype.numpy:
            raise Error(f"input '{padded.name}' must be {padded.dtype.numpy}, but is {array.dtype}")
        if array.shape != padded.shape:
            whole = np.zeros(padded.shape, array.dtype)
            whole[tuple(map(slice, array.shape))] = array
            array = whole
        return arrays.to_flat(array, padded)

    @contextmanager
    def _open_memory(self) -> Iterator[StageMemory]:
        steps = self._steps
        try:
            if steps.is_on_host:
                yield HostMemory(steps.resources.get_device_state(HostMemory, make_host_pool))
                return
            from mixr.runtime.staged.gpu_memory import GpuMemory

            self._card = self._card or require_card(steps.target, steps.resources.ordinal)
            with self._card.make_current():
                yield GpuMemory(self._card, steps.resources, None)
        except MemoryError as error:
            raise convert_resource_error(error) from None

    def _find_states(self, device: StageMemory, step: "StaticProgram") -> dict[int, Span]:
        """Return the memory of each state. The first call after a reset makes it, full of zeros."""
        tensors = {i: step._arguments[i] for i in self._steps.pairs}
        if self._states is None:
            if self._steps.is_on_host:
                memory.require(sum(x.bytes for x in tensors.values()), "the states of a session")
            spans = {i: device.adopt(arrays.allocate_zeros(x.bytes)) for i, x in tensors.items()}
            self._states = _States(spans, {i: x.shape for i, x in tensors.items()})
        for i, tensor in tensors.items():
            if tensor.shape != self._states.shapes[i]:
                raise Error(
                    f"these inputs need '{tensor.name}' to have shape {tensor.shape}, but earlier"
                    f" calls gave it {self._states.shapes[i]}; reset the session first"
                )
        return self._states.spans

    def _run_step(
        self,
        device: StageMemory,
        step: "StaticProgram",
        given: Mapping[int, Span],
        targets: Mapping[int, Span],
    ) -> dict[int, Array]:
        """Run a step, and return by their numbers the outputs that are neither states nor `targets`."""
        inputs = {**self._find_states(device, step), **given}
        outputs = [
            (targets.get(j) or device.allocate(x.bytes))
            if x.overwrites is None
            else inputs[x.overwrites]
            for j, x in enumerate(step._results)
        ]
        spans = [*map(inputs.__getitem__, range(len(inputs))), *outputs]
        self._is_spoiled = True
        device.run(step, [span.address for span in spans])
        found = {
            j: arrays.view(device.read(span, x.size, x.dtype.numpy), x)
            for j, (span, x) in enumerate(zip(outputs, step._results))
            if x.overwrites is None and j not in targets
        }
        excess = found.pop(len(self._steps.results), None)
        if excess is not None and excess[0] >= 0:
            raise Error(
                f"the cache is full: this call writes {excess[0] + 1} past its last position;"
                " reset the session, or make one with more"
            )
        self._is_spoiled = False
        return found


def _check_names(given: Any, names: Sequence[str], role: str, states: Collection[str] = ()) -> None:
    if not isinstance(given, Mapping):
        raise Error(f"a session takes its {role} as a dict of arrays by name: {', '.join(names)}")
    if given.keys() != set(names):
        problems = [
            f"'{name}' is {'kept by the session' if name in states else 'unknown'}"
            for name in given
            if name not in names
        ]
        problems += [f"'{name}' is missing" for name in names if name not in given]
        raise Error(f"the {role} are {', '.join(names) or 'none'}, but {problems[0]}")


def check_request(capacity: Any, pairs: Any) -> tuple[int | None, dict[str, str]]:
    """Return a user's arguments to `Program.session` as plain values, and refuse wrong ones."""
    is_valid = isinstance(capacity, Integral) and 0 < int(capacity) <= MAX_CAPACITY
    if capacity is not None and (not is_valid or isinstance(capacity, bool)):
        raise Error(f"capacity must be an integer from 1 to {MAX_CAPACITY}, not {capacity!r}")
    pairs = {} if pairs is None else pairs
    if not isinstance(pairs, Mapping) or not all(isinstance(x, str) for x in pairs.values()):
        raise Error(
            "pairs must be a dict with the name of an output for each input that is a state"
        )
    return None if capacity is None else int(capacity), dict(pairs)


def _evaluate(size: int, values: sizes.Values) -> int:
    return sizes.estimate(size, values.__getitem__)


def _crop(array: Array, tensor: TensorSpec, values: sizes.Values) -> Array:
    """Return an output without the padding of its growing axes."""
    return array[(*(slice(_evaluate(n, values)) for n in tensor.shape), ...)]

"""Run a segment's program on PyTorch's tensors, with outputs from its allocator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from mixr.algebra import sizes
from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.symbols import evaluate, find_dense_order
from mixr.frontend.torch.values import describe_place, example_of
from mixr.pytorch.partition import make_picker
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import Program
from mixr.runtime.staged.program import StagedDevice, select_device
from mixr.runtime.symbolic import MAX_BINDINGS
from mixr.support.errors import Error
from mixr.support.lru import LruCache

Specialize = Callable[[sizes.Values], Program]
"""This compiles a graph with numbers for some of its symbols."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    overwritten: int | None
    """If it is written in place, this is the position of that input."""


class Binding(NamedTuple):
    """A binding has what a call needs that follows from the values of the graph's symbols."""

    device: Any
    outputs: list[Output]
    unguarded: dict[int, Layout]
    """The kernels expect these layouts of the inputs that no guard has checked."""
    arguments: Sequence[TensorSpec]
    has_stages: bool
    """A program with a loop has stages, and writes no result in place."""
    fresh: list[Layout]
    """These are the outputs that are not written in place."""
    arrange: Callable[[list[Tensor]], Any] | None
    """If there are others, this takes the outputs from a list of the inputs and the fresh outputs."""


class Launcher:
    """A launcher takes a graph's inputs and the values of its symbols, and returns its outputs.

    Dynamo's guards have checked the type, shape and strides of the whole graph's inputs. What PyTorch
    computes between two segments may differ from what tracing inferred. This class is for host tensors.
    """

    def __init__(
        self, graph: AtenGraph, program: Program, device: torch.device, specialize: Specialize
    ):
        self._graph, self.program, self._device = graph, program, device
        self._bindings, self._specialize = LruCache[Binding](MAX_BINDINGS), specialize
        examples = map(example_of, graph.inputs.values())
        self._with_gaps = [i for i, x in enumerate(examples) if find_dense_order(x) is None]
        self._hidden = [0] * bool(graph.hidden_symbols)

    def run(self, inputs: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        binding = self._bindings.get(numbers) or self._bind(numbers)
        copies = self._fit(inputs, binding)
        if binding.has_stages:
            return self._run_stages(inputs, copies, binding, 0)
        fitted = [copies.get(i, x) for i, x in enumerate(inputs)] if copies else inputs
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            if old is None
            else fitted[old]
            for shape, strides, dtype, old in binding.outputs
        ]
        binding.device.run_at(self._list_addresses(fitted, outputs), 0)
        return self._write_back(inputs, outputs, binding) if copies else outputs

    def _run_stages(
        self, inputs: list[Tensor], copies: Mapping[int, Tensor], binding: Binding, stream: int
    ) -> list[Tensor]:
        fitted = [copies.get(i, x) for i, x in enumerate(inputs)] if copies else inputs
        outputs = [
            torch.empty(spec.size, dtype=dtype, device=self._device).as_strided(shape, strides)
            if old is not None  # It may have a gap after its last row.
            else torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for (shape, strides, dtype, old), spec in zip(binding.outputs, binding.device.results)
        ]
        binding.device.run_at(self._list_addresses(fitted, outputs), stream)
        return self._write_back(inputs, outputs, binding) if binding.arrange else outputs

    def _bind(self, numbers: tuple[int, ...]) -> Binding:
        graph, values = self._graph, dict(zip(self._graph.traced_symbols, numbers))
        named = graph.name_values(values)
        shapes = tuple(graph.list_shapes(named).values())
        outputs, names = list[Output](), list(graph.inputs)
        for name, node in graph.outputs.items():
            old = graph.overwrites.get(name)
            outputs.append(Output(*_read_layout(node, values), names.index(old) if old else None))
        unguarded = {
            i: _read_layout(node, values)
            for i, node in enumerate(graph.inputs.values())
            if node.op != "placeholder"
        }
        program = (
            self._specialize(huge) if (huge := graph.find_huge_values(named)) else self.program
        )
        device = select_device(program, shapes, self._device.index)
        has_stages = isinstance(device, StagedDevice)
        arguments = device.arguments if has_stages else device.binding.arguments
        fresh, after = [Layout(*x[:3]) for x in outputs if x.overwritten is None], count(len(names))
        places = [next(after) if x.overwritten is None else x.overwritten for x in outputs]
        arrange = make_picker(places) if len(fresh) < len(outputs) else None
        binding = Binding(device, outputs, unguarded, arguments, has_stages, fresh, arrange)
        self._bindings.put(numbers, binding)
        return binding

    def _list_addresses(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
        return [*map(Tensor.data_ptr, inputs), *self._hidden, *map(Tensor.data_ptr, outputs)]

    def _fit(self, inputs: Sequence[Tensor], binding: Binding) -> dict[int, Tensor]:
        """Return a copy of each input that the kernels cannot read where it is.

        Such a one has other strides, or its storage lacks the gap after its last row.
        """
        specs, copies = binding.arguments, dict[int, Tensor]()
        for i, layout in binding.unguarded.items():
            if ((x := inputs[i]).shape, x.stride(), x.dtype) != layout and self._is_misplaced(
                i, x, layout
            ):
                flat = x.new_empty(specs[i].size, device=self._device)
                copies[i] = flat.as_strided(layout.shape, layout.strides).copy_(x)
        cramped = (i for i in self._with_gaps if not _has_room(inputs[i], specs[i].size))
        return self._copy_inputs(inputs, cramped, binding) | copies

    def _is_misplaced(self, position: int, x: Tensor, layout: Layout) -> bool:
        """Tell whether a tensor's elements lie elsewhere than in a layout. Refuse another shape or type."""
        if (x.shape, x.dtype) != (layout.shape, layout.dtype):
            raise Error(
                f"the result is {x.dtype} of shape {[*x.shape]}, but the operator's fake "
                f"implementation gave {layout.dtype} of shape {[*layout.shape]}",
                describe_place([*self._graph.inputs.values()][position]),
            )
        return any(n > 1 and a != b for n, a, b in zip(x.shape, x.stride(), layout.strides))

    def _copy_inputs(
        self, inputs: Sequence[Tensor], positions: Iterable[int], binding: Binding
    ) -> dict[int, Tensor]:
        specs = binding.arguments
        return {i: _copy_with_room(inputs[i], specs[i].size, self._device) for i in positions}

    def _write_back(
        self, inputs: Sequence[Tensor], outputs: list[Tensor], binding: Binding
    ) -> list[Tensor]:
        """Update each input of which the kernels have overwritten a copy."""
        with torch.no_grad():
            return [
                x
                if spec.overwritten is None or x is inputs[spec.overwritten]
                else inputs[spec.overwritten].copy_(x)
                for x, spec in zip(outputs, binding.outputs)
            ]


def _read_layout(node: fx.Node, values: Mapping[sympy.Symbol, int]) -> Layout:
    example = example_of(node)
    shape, strides = (
        tuple(evaluate(n, values) for n in x) for x in (example.shape, example.stride())
    )
    return Layout(shape, strides, example.dtype)


def _has_room(tensor: Tensor, size: int) -> bool:
    return (
        tensor.storage_offset() + size
    ) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def _copy_with_room(tensor: Tensor, size: int, device: torch.device) -> Tensor:
    """Copy a tensor, with its strides, to an aligned buffer of so many elements."""
    flat = tensor.new_empty(size, device=device)
    span = 1 + sum(stride * (n - 1) for n, stride in zip(tensor.shape, tensor.stride()))
    if size:
        flat[:span] = tensor.detach().as_strided([span], [1])
    return flat.as_strided(tensor.shape, tensor.stride())

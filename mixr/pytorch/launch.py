"""Run a segment's program on PyTorch's tensors, with outputs from its allocator."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.symbols import evaluate, find_dense_order
from mixr.frontend.torch.values import example_of
from mixr.runtime.program import Program, select_device
from mixr.runtime.symbolic import MAX_BINDINGS
from mixr.support.lru import LruCache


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


class Launcher:
    """A launcher takes a graph's inputs and the values of its symbols, and returns its outputs.

    Dynamo's guards have checked each input's type, shape and strides. This class is for host tensors.
    """

    def __init__(self, graph: AtenGraph, program: Program, device: torch.device):
        self._graph, self.program, self._device = graph, program, device
        self._bindings = LruCache[Binding](MAX_BINDINGS)
        examples = map(example_of, graph.inputs.values())
        self._with_gaps = [i for i, x in enumerate(examples) if find_dense_order(x) is None]
        self._hidden = [0] * bool(graph.hidden_symbols)

    def run(self, inputs: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        binding = self._bindings.get(numbers) or self._bind(numbers)
        copies = self._copy_inputs(inputs, self._find_cramped(inputs, binding), binding)
        fitted = [copies.get(i, x) for i, x in enumerate(inputs)] if copies else inputs
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            if old is None
            else fitted[old]
            for shape, strides, dtype, old in binding.outputs
        ]
        binding.device.run_at(self._list_addresses(fitted, outputs), 0)
        return self._write_back(inputs, outputs, binding) if copies else outputs

    def _bind(self, numbers: tuple[int, ...]) -> Binding:
        graph, values = self._graph, dict(zip(self._graph.traced_symbols, numbers))
        shapes = tuple(graph.list_shapes(graph.name_values(values)).values())
        outputs, names = list[Output](), list(graph.inputs)
        for name, node in graph.outputs.items():
            example, old = example_of(node), graph.overwrites.get(name)
            shape = tuple(evaluate(n, values) for n in example.shape)
            strides = tuple(evaluate(n, values) for n in example.stride())
            outputs.append(Output(shape, strides, example.dtype, names.index(old) if old else None))
        binding = Binding(select_device(self.program, shapes, self._device.index), outputs)
        self._bindings.put(numbers, binding)
        return binding

    def _list_addresses(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
        return [*map(Tensor.data_ptr, inputs), *self._hidden, *map(Tensor.data_ptr, outputs)]

    def _find_cramped(self, inputs: Sequence[Tensor], binding: Binding) -> list[int]:
        """Return the inputs whose storage lacks the gap after their last row, which kernels may read."""
        specs = binding.device.binding.arguments
        return [i for i in self._with_gaps if not _has_room(inputs[i], specs[i].size)]

    def _copy_inputs(
        self, inputs: Sequence[Tensor], positions: Iterable[int], binding: Binding
    ) -> dict[int, Tensor]:
        specs = binding.device.binding.arguments
        return {i: _copy_with_room(inputs[i], specs[i].size) for i in positions}

    def _write_back(
        self, inputs: Sequence[Tensor], outputs: list[Tensor], binding: Binding
    ) -> list[Tensor]:
        """Update each input of which the kernels have overwritten a copy."""
        return [
            x
            if spec.overwritten is None or x is inputs[spec.overwritten]
            else inputs[spec.overwritten].copy_(x)
            for x, spec in zip(outputs, binding.outputs)
        ]


def _has_room(tensor: Tensor, size: int) -> bool:
    return (
        tensor.storage_offset() + size
    ) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def _copy_with_room(tensor: Tensor, size: int) -> Tensor:
    """Copy a tensor, with its strides, to an aligned buffer of so many elements."""
    flat = tensor.new_empty(size)
    span = 1 + sum(stride * (n - 1) for n, stride in zip(tensor.shape, tensor.stride()))
    if size:
        flat[:span] = tensor.detach().as_strided([span], [1])
    return flat.as_strided(tensor.shape, tensor.stride())

"""Run a segment's program on PyTorch's tensors, in its current stream and in memory from its allocator."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.symbols import evaluate, find_dense_order
from mixr.frontend.torch.values import example_of
from mixr.runtime.device import Device
from mixr.runtime.gpu.device import GpuDevice
from mixr.runtime.gpu.tensors import ALIGNMENT
from mixr.runtime.program import Program, select_device
from mixr.runtime.symbolic import MAX_BINDINGS
from mixr.support.lru import LruCache

_address_of = Tensor.data_ptr


class _Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    overwritten: int | None
    """If it is written in place, this is the position of that input."""


class _Binding(NamedTuple):
    """A binding has what a call needs that follows from the values of the graph's symbols."""

    device: Device
    outputs: list[_Output]


class Launcher:
    """A launcher takes a graph's inputs and the values of its symbols, and returns its outputs.

    Dynamo's guards have checked each input's type, shape and strides. Nothing is kept of any tensor.
    """

    def __init__(self, graph: AtenGraph, program: Program, device: torch.device):
        self._graph, self.program, self._device = graph, program, device
        self._bindings = LruCache[_Binding](MAX_BINDINGS)
        self._is_on_gpu = device.type == "cuda"
        examples = list(map(example_of, graph.inputs.values()))
        self._with_gaps = [i for i, x in enumerate(examples) if find_dense_order(x) is None]
        self._on_host = [i for i, x in enumerate(examples) if x.device != device]
        self._scalars: dict[int, tuple[object, Tensor]] = {}
        """Each scalar of the host has its last value and stream here, and its copy on the card."""
        self._hidden = [0] * bool(graph.hidden_symbols)
        self._aligned: list[int] = []
        """These were the inputs' addresses in the last call that needed no copy."""

    def run(self, inputs: Sequence[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        device, specs = self._bindings.get(numbers) or self._bind(numbers)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if self._is_on_gpu else 0
        given, addresses = inputs, [*map(_address_of, inputs)]
        if self._on_host or self._with_gaps or (self._is_on_gpu and addresses != self._aligned):
            inputs = self._fit_inputs(inputs, addresses, device, stream)
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            if overwritten is None
            else inputs[overwritten]
            for shape, strides, dtype, overwritten in specs
        ]
        addresses = [*addresses, *self._hidden, *map(_address_of, outputs)]
        if isinstance(device, GpuDevice):
            size = device.binding.memory_bytes
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device) if size else None
            device.run_in(addresses, stream, 0 if workspace is None else _address_of(workspace))
        else:
            device.run_at(addresses, stream)
        for i, (*_, overwritten) in enumerate(specs if inputs is not given else ()):
            if overwritten is not None and outputs[i] is not given[overwritten]:
                outputs[i] = given[overwritten].copy_(outputs[i])
        return outputs

    def _bind(self, numbers: tuple[int, ...]) -> _Binding:
        graph, values = self._graph, dict(zip(self._graph.traced_symbols, numbers))
        shapes = tuple(graph.list_shapes(graph.name_values(values)).values())
        outputs, names = list[_Output](), list(graph.inputs)
        for name, node in graph.outputs.items():
            example, old = example_of(node), graph.overwrites.get(name)
            shape = tuple(evaluate(n, values) for n in example.shape)
            strides = tuple(evaluate(n, values) for n in example.stride())
            outputs.append(
                _Output(shape, strides, example.dtype, names.index(old) if old else None)
            )
        binding = _Binding(select_device(self.program, shapes, self._device.index), outputs)
        self._bindings.put(numbers, binding)
        return binding

    def _fit_inputs(
        self, inputs: Sequence[Tensor], addresses: list[int], device: Device, stream: int
    ) -> Sequence[Tensor]:
        """Copy each input that kernels cannot take where it is, and put its new address in the list."""
        fitted = {i: self._upload_scalar(i, inputs[i], stream) for i in self._on_host}
        unfit = {
            i for i in self._with_gaps if not _has_room(inputs[i], device.binding.arguments[i].size)
        }
        if self._is_on_gpu and reduce(or_, addresses, 0) % ALIGNMENT:
            unfit |= {i for i, at in enumerate(addresses) if at % ALIGNMENT and i not in fitted}
        fitted |= {i: _copy_with_room(inputs[i], device.binding.arguments[i].size) for i in unfit}
        if not fitted:
            self._aligned = addresses
            return inputs
        for i, tensor in fitted.items():
            addresses[i] = _address_of(tensor)
        return [fitted.get(i, x) for i, x in enumerate(inputs)]

    def _upload_scalar(self, position: int, scalar: Tensor, stream: int) -> Tensor:
        """Put a number on the card by a kernel, since a copy would wait for the stream."""
        value, is_capturing = scalar.item(), torch.cuda.is_current_stream_capturing()
        key, known = (repr(value), stream), self._scalars.get(position)
        if known and known[0] == key and not is_capturing:
            return known[1]
        uploaded = torch.full(scalar.shape, value, dtype=scalar.dtype, device=self._device)
        if not is_capturing:
            self._scalars[position] = key, uploaded
        return uploaded


def _has_room(tensor: Tensor, size: int) -> bool:
    """Tell whether a tensor's storage has the gap after its last row too, which kernels may read."""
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

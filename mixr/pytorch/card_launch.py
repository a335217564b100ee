"""Launch on a card in PyTorch's current stream, and replay a graph wherever the addresses recur.

A small model's call is bound by the host. So this takes the same private short cuts as Inductor's code.
"""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.values import example_of
from mixr.pytorch.addresses import choose_reader, read_in_python
from mixr.pytorch.launch import Binding, Launcher, Specialize
from mixr.runtime.gpu.device import MAX_SYMBOLIC_GRAPHS, Replay
from mixr.runtime.gpu.tensors import ALIGNMENT
from mixr.runtime.program import Program
from mixr.support.lru import LruCache

CORE: Any = torch._C
"""Only a build of PyTorch for GPUs has the functions that are called here."""


class CardLauncher(Launcher):
    """A graph is known by its sizes and addresses."""

    def __init__(
        self, graph: AtenGraph, program: Program, device: torch.device, specialize: Specialize
    ):
        super().__init__(graph, program, device, specialize)
        examples = map(example_of, graph.inputs.values())
        self._on_host = [i for i, x in enumerate(examples) if x.device != device]
        self._scalars: dict[int, tuple[object, Tensor]] = {}
        """Each scalar of the host has its last value and stream here, and its copy on the card."""
        self._allocate, self._ordinal = CORE._dynamo.guards._empty_strided_cuda, device.index
        self._replays = LruCache[Replay | bool](MAX_SYMBOLIC_GRAPHS)
        """True marks the addresses that were seen just once."""
        self._read_addresses = read_in_python
        """This gives way to a quicker reader once a graph is recorded."""

    def run(self, inputs: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        if CORE._cuda_getDevice() != self._ordinal:
            with torch.cuda.device(self._ordinal):
                return self.run(inputs, numbers)
        binding = self._bindings.get(numbers) or self._bind(numbers)
        if binding.has_stages:
            copies = self._fit(inputs, binding)
            unaligned = (i for i, x in enumerate(inputs) if x.data_ptr() % ALIGNMENT)
            copies = self._copy_inputs(inputs, unaligned, binding) | copies
            stream = CORE._cuda_getCurrentRawStream(self._ordinal)
            return self._run_stages(inputs, copies, binding, stream)
        may_misfit = self._on_host or self._with_gaps or binding.unguarded
        if not may_misfit or not (copies := self._fit(inputs, binding)):
            return self._launch(inputs, numbers, binding)
        fitted = [copies.get(i, x) for i, x in enumerate(inputs)]
        return self._write_back(inputs, self._launch(fitted, numbers, binding), binding)

    def _launch(
        self, inputs: list[Tensor], numbers: tuple[int, ...], binding: Binding
    ) -> list[Tensor]:
        device, allocate = binding.device, self._allocate
        fresh = [*starmap(allocate, binding.fresh)]
        outputs = binding.arrange(inputs + fresh) if binding.arrange else fresh
        size = device.binding.memory_bytes
        workspace = allocate((size,), (1,), torch.uint8) if size else None
        base = 0 if workspace is None else workspace.data_ptr()
        key = numbers, base, self._read_addresses(inputs + fresh)
        stream = CORE._cuda_getCurrentRawStream(self._ordinal)
        # This also makes the card's context current, in a thread that has not used it yet.
        is_capturing = CORE._cuda_isCurrentStreamCapturing()
        replay = None if is_capturing else self._replays.get(key)
        if isinstance(replay, Replay):
            replay.launch(stream)
            return outputs
        addresses = self._list_addresses(inputs, outputs)
        if unaligned := [i for i in range(len(inputs)) if addresses[i] % ALIGNMENT]:
            copies = self._copy_inputs(inputs, unaligned, binding)
            fitted = [copies.get(i, x) for i, x in enumerate(inputs)]
            del outputs, fresh, workspace
            return self._write_back(inputs, self._launch(fitted, numbers, binding), binding)
        if replay and len(device.binding.launches):
            self._replays.put(key, replay := device.record_in(addresses, base))
            replay.launch(stream)
            self._read_addresses = choose_reader(len(inputs) + len(fresh))
        else:
            device.enqueue_in(addresses, base, stream, is_capturing)
            if not is_capturing:
                self._replays.put(key, True)
        return outputs

    def _fit(self, inputs: Sequence[Tensor], binding: Binding) -> dict[int, Tensor]:
        """Also upload what PyTorch lets a card's operators take from the host: scalars, and indices."""
        copies = super()._fit(inputs, binding)
        for i in self._on_host:
            if inputs[i].numel() == 1 and i not in self._with_gaps:
                copies[i] = self._upload_scalar(i, inputs[i])
            elif i not in copies:
                copies |= self._copy_inputs(inputs, [i], binding)
        return copies

    def _upload_scalar(self, position: int, scalar: Tensor) -> Tensor:
        """Put a number on the card by a kernel, since a copy would wait for the stream."""
        value, is_capturing = scalar.item(), CORE._cuda_isCurrentStreamCapturing()
        stream = CORE._cuda_getCurrentRawStream(self._ordinal)
        key, known = (repr(value), stream), self._scalars.get(position)
        if known and known[0] == key and not is_capturing:
            return known[1]
        uploaded = torch.full(scalar.shape, value, dtype=scalar.dtype, device=self._device)
        if not is_capturing:
            self._scalars[position] = key, uploaded
        return uploaded

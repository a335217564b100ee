"""Compile one segment of a graph, with its weights borrowed or else frozen."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mixr import targets
from mixr.algebra import sizes
from mixr.compiler.api import resolve_target
from mixr.compiler.aten import AtenSource
from mixr.dialects import migraphx as mx
from mixr.dialects import products
from mixr.dtypes import f32
from mixr.frontend.torch import AtenGraph, Imported, import_graph
from mixr.frontend.torch.values import copy_to_host, example_of
from mixr.pytorch.addresses import Reader, choose_reader, read_in_python
from mixr.pytorch.card_launch import CardLauncher
from mixr.pytorch.launch import Launcher
from mixr.pytorch.options import Options
from mixr.pytorch.partition import Segment, is_updated, make_picker
from mixr.runtime import gpu
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.support import forks
from mixr.support.errors import Error
from mixr.transforms.quantize.recipe import QuantizationRecipe

Runner = Callable[[list[Tensor], tuple[int, ...]], list[Tensor]]


class SegmentCompiler:
    """The compiler has the settings that PyTorch and the user's options had when a graph was traced."""

    def __init__(self, device: torch.device, options: Options):
        self.device, is_on_gpu = device, device.type == "cuda"
        own = ("hip" if torch.version.hip else "cuda") if is_on_gpu else "cpu"
        self.target = resolve_target(
            own if options.target == "auto" else options.target, ordinal=device.index
        )
        if is_on_gpu and not gpu.find_card(self.target, device.index):
            raise Error(
                f"the tensors are on {device}, which cannot run code for {self.target.name}"
            )
        self.simulates = not is_on_gpu and (
            isinstance(self.target, targets.Gpu) or gpu.needs_simulation(self.target)
        )
        self.threads = None if is_on_gpu else torch.get_num_threads()
        self.is_int4 = options.precision == "int4"
        flags = {
            mx.DotOp: torch.backends.cuda.matmul,
            mx.AnyConvolutionOp: cast(Any, torch.backends.cudnn).conv,
        }
        self.tf32_ops = [
            op for op, x in flags.items() if own == "cuda" and x.fp32_precision == "tf32"
        ]

    def compile(self, graph: AtenGraph, general: Imported | None = None) -> Launcher:
        """`general` is the graph's import for all sizes, if that is at hand."""
        unused = [general] if general else []

        def import_with(fixed: sizes.Values) -> Imported:
            function, weights = unused.pop() if unused and not fixed else import_graph(graph, fixed)
            for op in products.walk_products(function) if precision == "tf32" else ():
                if not self._may_use_tf32(op):
                    products.mark_kept(op, "PyTorch would not round its operands")
            return function, weights

        examples = (example_of(node) for node in graph.nodes)
        has_f32 = any(getattr(x, "dtype", None) is torch.float32 for x in examples)
        precision = "tf32" if self.tf32_ops and has_f32 else None
        if self.is_int4:
            precision = QuantizationRecipe("int4", self.target, rounds_others=False)
        resources = Resources(self.device.index, self.threads)

        def make_program(fixed: sizes.Values) -> Program:
            settings = self.target, self.simulates, resources, precision
            return AtenSource(graph, import_with, *settings, fixed=fixed).make_program()

        launcher = CardLauncher if self.device.type == "cuda" else Launcher
        return launcher(graph, make_program({}), self.device, make_program)

    def _may_use_tf32(self, op: mx.ContractionOp) -> bool:
        is_depthwise = isinstance(op, mx.AnyConvolutionOp) and op.inputs[1].shape[1] == 1
        return (
            op.type.dtype is f32
            and not is_depthwise
            and any(isinstance(op, kind) for kind in self.tf32_ops)
        )


class _Frozen(NamedTuple):
    """This is the program for one set of weights. Inputs go by their positions in the segment."""

    launcher: Launcher
    pick_borrowed: Callable[[list[Tensor]], Any]
    buffers: list[int]
    versions: list[int]
    """PyTorch had counted so many writes to each frozen buffer when it was copied."""
    stamps: dict[int, tuple[int, int]]
    """Each weight had this address and version. One whose memory was freed has no entry."""


class _LastCall(NamedTuple):
    """The weights of the last call had these addresses. `pick` takes those weights from the inputs."""

    pick: Callable[[list[Tensor]], Any]
    read: Reader
    addresses: bytes
    frozen: _Frozen


class FrozenSegment:
    """This segment has a program for each set of parameters that it is called with, while those live.

    Dynamo gives all the modules of one class the same graph, so the graph does not tell the weights.
    Nor does it tell which buffers are state, since code after a graph break may change any of them.
    So a buffer is frozen only until it changes while the parameters do not.
    """

    def __init__(self, segment: Segment, compiler: SegmentCompiler, weight_ids: Collection[int]):
        """`weight_ids` are those of the parameters and buffers that the first call is given."""
        self._graph, self._compiler, self._weight_ids = segment.graph, compiler, weight_ids
        self._programs, self._lock = dict[tuple[int, ...], _Frozen](), forks.ForkSafeLock()
        self._parameters, self._buffers, self._has_chosen = list[int](), list[int](), False
        self._last: _LastCall | None = None

    def run(self, inputs: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        last = self._last
        if last and last.read([*last.pick(inputs)]) == last.addresses:
            frozen = last.frozen
            if frozen.buffers and [inputs[i]._version for i in frozen.buffers] != frozen.versions:
                frozen = self._find_program(inputs)
        else:
            frozen = self._find_program(inputs)
        return frozen.launcher.run([*frozen.pick_borrowed(inputs)], numbers)

    def _find_program(self, inputs: list[Tensor]) -> _Frozen:
        with self._lock:
            if not self._has_chosen:
                self._choose_weights(inputs)
            key = tuple([inputs[i].data_ptr() for i in self._parameters])
            frozen = self._programs.get(key)
            if frozen and (changed := _find_changed(frozen, inputs, frozen.buffers)):
                if not _find_changed(frozen, inputs, self._parameters):
                    self._buffers = [i for i in self._buffers if i not in changed]
                frozen = None
            frozen = frozen or self._compile(key, inputs)
            pick = make_picker(weights := self._parameters + frozen.buffers)
            addresses = read_in_python([*pick(inputs)])
            self._last = _LastCall(pick, choose_reader(len(weights)), addresses, frozen)
            return frozen

    def _choose_weights(self, inputs: list[Tensor]) -> None:
        for i, node in enumerate(self._graph.inputs.values()):
            is_fixed = not is_updated(node) and not example_of(node)._has_symbolic_sizes_strides
            if is_fixed and id(inputs[i]) in self._weight_ids:
                is_parameter = isinstance(inputs[i], torch.nn.Parameter)
                (self._parameters if is_parameter else self._buffers).append(i)
        self._has_chosen = True

    def _compile(self, key: tuple[int, ...], inputs: list[Tensor]) -> _Frozen:
        # PyTorch counts no writes to a tensor that was made in inference mode.
        buffers = [i for i in self._buffers if not inputs[i].is_inference()]
        stamps = {i: _read_stamp(inputs[i]) for i in self._parameters + buffers}
        named = list(self._graph.inputs.items())
        borrowed = [i for i in range(len(inputs)) if i not in stamps]
        constants = {named[i][1]: copy_to_host(inputs[i]) for i in stamps}
        graph = replace(self._graph, inputs=dict(named[i] for i in borrowed), constants=constants)
        versions = [inputs[i]._version for i in buffers]
        frozen = _Frozen(
            self._compiler.compile(graph), make_picker(borrowed), buffers, versions, stamps
        )
        self._programs[key] = frozen
        for i in [*stamps]:  # Other weights may get the same address.
            storage = inputs[i].untyped_storage()
            weakref.finalize(storage, _forget, weakref.ref(self), key, i).atexit = False
        return frozen


def _read_stamp(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _find_changed(frozen: _Frozen, inputs: list[Tensor], positions: list[int]) -> set[int]:
    return {i for i in positions if frozen.stamps.get(i) != _read_stamp(inputs[i])}


def _forget(reference: "weakref.ref[FrozenSegment]", key: tuple[int, ...], position: int) -> None:
    if segment := reference():
        segment._last = None
        if position in segment._parameters:
            segment._programs.pop(key, None)
        elif frozen := segment._programs.get(key):
            frozen.stamps.pop(position, None)

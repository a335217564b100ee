"""Compile one segment of a graph, with its weights borrowed or else frozen."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, cast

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
from mixr.pytorch.card_launch import CORE, CardLauncher
from mixr.pytorch.launch import Launcher
from mixr.pytorch.options import Options
from mixr.pytorch.partition import Segment
from mixr.runtime import gpu
from mixr.runtime.resources import Resources
from mixr.support import forks
from mixr.support.errors import Error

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
            for op in products.walk_products(function) if precision else ():
                if not self._may_use_tf32(op):
                    products.mark_kept(op, "PyTorch would not round its operands")
            return function, weights

        examples = (example_of(node) for node in graph.nodes)
        has_f32 = any(getattr(x, "dtype", None) is torch.float32 for x in examples)
        precision = "tf32" if self.tf32_ops and has_f32 else None
        resources = Resources(self.device.index, self.threads)
        source = AtenSource(graph, import_with, self.target, self.simulates, resources, precision)
        launcher = CardLauncher if self.device.type == "cuda" else Launcher
        return launcher(graph, source.make_program(), self.device)

    def _may_use_tf32(self, op: mx.ContractionOp) -> bool:
        is_depthwise = isinstance(op, mx.AnyConvolutionOp) and op.inputs[1].shape[1] == 1
        return (
            op.type.dtype is f32
            and not is_depthwise
            and any(isinstance(op, kind) for kind in self.tf32_ops)
        )


class FrozenSegment:
    """This segment has a program for each set of weights that it is called with, while those live.

    Dynamo gives all the modules of one class the same graph, so the graph does not tell the weights.
    """

    def __init__(self, segment: Segment, compiler: SegmentCompiler, weight_ids: Collection[int]):
        """`weight_ids` are those of the parameters and buffers that the first call is given."""
        self._graph, self._compiler, self._weight_ids = segment.graph, compiler, weight_ids
        self._launchers, self._lock = dict[tuple[int, ...], Launcher](), forks.ForkSafeLock()
        self._frozen, self._borrowed = list[int](), list[int]()
        self._last: tuple[list[int], Launcher] | None = None
        """On a card, these are the last call's addresses and its launcher."""

    def run(self, inputs: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        last = self._last
        if last and CORE._tensors_data_ptrs_at_indices_equal(inputs, last[0], self._frozen):
            launcher = last[1]
        else:
            launcher = self._find_launcher(inputs)
        return launcher.run([inputs[i] for i in self._borrowed], numbers)

    def _find_launcher(self, inputs: list[Tensor]) -> Launcher:
        with self._lock:
            if not self._frozen and not self._borrowed:
                self._choose_weights(inputs)
            key = tuple([inputs[i].data_ptr() for i in self._frozen])
            launcher = self._launchers.get(key) or self._compile(key, inputs)
            if isinstance(launcher, CardLauncher):
                self._last = [*map(Tensor.data_ptr, inputs)], launcher
            return launcher

    def _choose_weights(self, inputs: list[Tensor]) -> None:
        updated = set(self._graph.overwrites.values())
        for i, (name, node) in enumerate(self._graph.inputs.items()):
            is_fixed = name not in updated and not example_of(node)._has_symbolic_sizes_strides
            is_weight = is_fixed and id(inputs[i]) in self._weight_ids
            (self._frozen if is_weight else self._borrowed).append(i)

    def _compile(self, key: tuple[int, ...], inputs: list[Tensor]) -> Launcher:
        named = list(self._graph.inputs.items())
        constants = {named[i][1]: copy_to_host(inputs[i]) for i in self._frozen}
        borrowed = dict(named[i] for i in self._borrowed)
        graph = replace(self._graph, inputs=borrowed, constants=constants)
        launcher = self._launchers[key] = self._compiler.compile(graph)
        for i in self._frozen:  # Other weights may get the same address.
            weakref.finalize(
                inputs[i].untyped_storage(), _forget, weakref.ref(self), key
            ).atexit = False
        return launcher


def _forget(reference: "weakref.ref[FrozenSegment]", key: tuple[int, ...]) -> None:
    if segment := reference():
        segment._launchers.pop(key, None)
        segment._last = None

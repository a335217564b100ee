"""A workload is a PyTorch module with random weights, which mixr compiles from its ONNX export."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx.numpy_helper import from_array, to_array
from torch import Tensor, nn

import mixr

ERROR_FACTOR, ERROR_FLOOR = 4, 2e-3
"""A result is right within this many times the error of PyTorch's own, or within the floor."""
MIN_NORM_SAMPLES = 8
"""A batch norm after a global pool sees only one value for each image."""


@dataclass(frozen=True)
class Workload:
    """The module returns one tensor. Both it and its inputs are made on the CPU, in f32."""

    make_module: Callable[[], nn.Module]
    draw_inputs: Callable[[], list[Tensor]]


class Lambda(nn.Module):
    """This module calls a function, with the given modules as its first arguments."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.parts, *inputs)


def normal(*shapes: Sequence[int]) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(*shape) for shape in shapes]


def token_ids(batch: int, length: int) -> Callable[[], list[Tensor]]:
    """The ids are in every vocabulary, and are none of its special tokens."""
    return lambda: [torch.randint(10, 250, (batch, length))]


def timm_model(name: str, batch: int, side: int = 224) -> Workload:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name)

    return Workload(make, normal((batch, 3, side, side)))


def transformers_model(
    kind: str, draw_inputs: Callable[[], list[Tensor]], auto: str = "AutoModel", **sizes: Any
) -> Workload:
    """Return a model of transformers by its type. Of an encoder and a decoder, it is the encoder."""

    def make() -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
        model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
        return Lambda(
            lambda m, x: m(x)[0], model.get_encoder() if config.is_encoder_decoder else model
        )

    return Workload(make, draw_inputs)


@dataclass(frozen=True)
class Example:
    """An example has inputs, a module's result for them in f32, and its error in its own type."""

    inputs: list[Tensor]
    expected: Tensor
    eager_error: float
    exported: Path | None
    """This is the module's ONNX file, if that is in fp16."""

    def check(self, result: Tensor) -> float:
        """Return a result's relative RMS error from the module in f32. Raise an error if it is wrong."""
        error, eager_error = _measure_error(result, self.expected), self.eager_error
        if not eager_error < 0.1:
            raise mixr.Error(f"PyTorch's own error is {eager_error:.2g}, so a check shows nothing")
        bound = max(ERROR_FACTOR * eager_error, ERROR_FLOOR)
        if error > bound and self.exported:
            # The exporter folds batch norms in fp16, and that alone can exceed the bound.
            error = _measure_error(result, _run_in_f32(self.exported, self.inputs))
        if not error <= bound:
            raise mixr.Error(f"the result's error is {error:.2g}, and PyTorch's {eager_error:.2g}")
        return error


def _measure_error(result: Tensor, expected: Tensor) -> float:
    return float((result.to(expected) - expected).norm() / expected.norm())


class Instance:
    """An instance is a workload on a device, in a type, with inputs and their result in f32."""

    def __init__(self, workload: Workload, device: str, dtype: torch.dtype):
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        self.workload, self.device, self.dtype = workload, device, dtype
        self.inputs = self.draw_inputs()
        self.exported: Path | None = None
        module = workload.make_module().to(device).eval().requires_grad_(False)
        _give_every_layer_a_say(module, workload, device)
        self.module = module.to(dtype).train().eval()  # That drops what it has cached in f32.
        self.expected, self.eager_result = self._run(self.inputs)

    def _run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the module's result in f32, and in its own type."""
        wide = [x.float() if x.is_floating_point() else x for x in inputs]
        return copy.deepcopy(self.module).float()(*wide), self.module(*inputs)

    def draw_inputs(self) -> list[Tensor]:
        drawn = (x.to(self.device) for x in self.workload.draw_inputs())
        return [x.to(self.dtype) if x.is_floating_point() else x for x in drawn]

    def export(self, path: Path) -> Path:
        torch.onnx.export(self.module.eval(), tuple(self.inputs), path, verbose=False)
        self.exported = path
        return path

    def make_example(self, inputs: list[Tensor] | None = None) -> Example:
        """Return an example of these inputs, which may have other shapes, or else of its own."""
        expected, eager = self._run(inputs) if inputs else (self.expected, self.eager_result)
        exported = self.exported if self.dtype is torch.float16 else None
        return Example(inputs or self.inputs, expected, _measure_error(eager, expected), exported)

    def check(self, result: Tensor) -> float:
        return self.make_example().check(result)


def _run_in_f32(path: Path, inputs: Sequence[Tensor]) -> Tensor:
    """Return onnxruntime's result for an fp16 model, with its weights and all its values widened."""
    model, half, single = onnx.load(path), onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in *graph.initializer, *(attribute.t for attribute in attributes):
        if tensor.data_type == half:
            tensor.CopyFrom(from_array(to_array(tensor).astype("float32"), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == half:
            attribute.i = single
    for value in *graph.input, *graph.output, *graph.value_info:
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = single
    wide = (x.float() if x.is_floating_point() else x for x in inputs)
    feeds = {value.name: x.cpu().numpy() for value, x in zip(graph.input, wide)}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return torch.from_numpy(session.run(None, feeds)[0])


def _give_every_layer_a_say(module: nn.Module, workload: Workload, device: str) -> None:
    """Replace the weights that start at zero or one, and fit each batch norm to its input.

    An exporter drops a bias of zeros and a scale of ones, and a branch that starts at zero would
    hide a wrong kernel from the check.
    """
    for weight in module.parameters():
        if weight.abs().max() < 1e-4:
            weight.normal_(std=0.1 if weight.dim() == 1 else 0.02)
        elif (weight == 1).all():
            weight.uniform_(0.8, 1.2)
    norms = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    if norms:
        draws = [workload.draw_inputs()]
        while len(draws) * len(draws[0][0]) < MIN_NORM_SAMPLES:
            draws.append(workload.draw_inputs())
        module(*(torch.cat(parts).to(device) for parts in zip(*draws)))
    module.eval()

"""A workload is a PyTorch module with random weights, which mixr compiles from its ONNX export."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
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
        wide = [x.float() if x.is_floating_point() else x for x in self.inputs]
        module = workload.make_module().to(device).eval().requires_grad_(False)
        _give_every_layer_a_say(module, workload, device)
        self.module = module.to(dtype)
        self.expected = copy.deepcopy(self.module).float()(*wide)
        self.eager_result = self.module(*self.inputs)

    def draw_inputs(self) -> list[Tensor]:
        drawn = (x.to(self.device) for x in self.workload.draw_inputs())
        return [x.to(self.dtype) if x.is_floating_point() else x for x in drawn]

    def export(self, path: Path) -> Path:
        torch.onnx.export(self.module.eval(), tuple(self.inputs), path, verbose=False)
        return path

    def check(self, result: Tensor) -> float:
        """Return a result's relative RMS error from the module in f32. Raise an error if it is wrong."""
        error, eager_error = map(self._measure_error, (result, self.eager_result))
        if not eager_error < 0.1:
            raise mixr.Error(f"PyTorch's own error is {eager_error:.2g}, so a check shows nothing")
        if not error <= max(ERROR_FACTOR * eager_error, ERROR_FLOOR):
            raise mixr.Error(f"the result's error is {error:.2g}, and PyTorch's {eager_error:.2g}")
        return error

    def _measure_error(self, result: Tensor) -> float:
        return float((result.to(self.expected) - self.expected).norm() / self.expected.norm())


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

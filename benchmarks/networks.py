"""The whole models of gpu.py: PyTorch modules in fp16, which mixr compiles from an ONNX export.

Weights are random. Biases and norms are too, since an exporter drops those that are zero or one.
"""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch


@dataclass
class Network:
    module: torch.nn.Module
    random_inputs: Callable[[], list[torch.Tensor]]

    def __post_init__(self) -> None:
        for name, tensor in self.module.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                scales = name.endswith(("weight", "running_var"))
                tensor.uniform_(0.75, 1.0) if scales else tensor.normal_(0, 0.02)
        self.module = self.module.eval().half().requires_grad_(False)


class _LastHiddenState(torch.nn.Module):
    def __init__(self, model: Any):
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).last_hidden_state


def resnet50(batch: int) -> Network:
    import torchvision

    torch.manual_seed(0)
    return Network(torchvision.models.resnet50(), lambda: [torch.randn(batch, 3, 224, 224).half()])


def bert(batch: int, tokens: int) -> Network:
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    module = _LastHiddenState(BertModel(BertConfig(), add_pooling_layer=False))
    return Network(module, lambda: [torch.randint(30000, (batch, tokens))])


NETWORKS: dict[str, Callable[[], Network]] = {
    "model-resnet50-b64": partial(resnet50, 64),
    "model-bert-b64": partial(bert, 64, 128),
    "model-bert-b1": partial(bert, 1, 128),
}


def export(name: str, folder: Path) -> Path:
    """The same weights come each time that a network is made."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    network, path = NETWORKS[name](), folder / f"{name}.onnx"
    torch.onnx.export(network.module, tuple(network.random_inputs()), path, verbose=False)
    return path

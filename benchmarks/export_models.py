"""Export the models of benchmarks/models.py: python benchmarks/export_models.py FOLDER [NAME...]

It needs torch, transformers and onnxscript. Weights come from huggingface.co, or with --random
from the model's own initialiser, which needs no network.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf


class Plain(torch.nn.Module):
    """A model that takes and returns plain tensors."""

    def __init__(self, model: Any, call: Callable[..., Any]):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def _decode_step(model: Any, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Any:
    cache = hf.DynamicCache()
    for layer, pair in enumerate(zip(past[::2], past[1::2])):
        cache.update(*pair, layer)
    out = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True)
    return out.logits, *(x for kept in out.past_key_values.layers for x in (kept.keys, kept.values))


def _hidden(model: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return model(*inputs).last_hidden_state


def _tokens(batch: int, length: int, seen: int = 0) -> dict[str, torch.Tensor]:
    mask = torch.ones(batch, seen + length, dtype=torch.int64)
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}


PAST = {f"past_{i}": torch.randn(1, 12, 31, 64) for i in range(12)}
WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}
DINO_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}

# The name on the hub, the class, its settings for --random, the call, and example inputs.
MODELS: dict[str, tuple[str, Any, dict[str, Any], Callable[..., Any], dict[str, torch.Tensor]]] = {
    "bert-base": ("google-bert/bert-base-uncased", hf.BertModel, {}, _hidden, _tokens(1, 128)),
    "resnet-50": (
        "microsoft/resnet-50", hf.ResNetForImageClassification, {"num_labels": 1000},
        lambda model, x: model(x).logits, {"pixels": torch.randn(1, 3, 224, 224)},
    ),
    "distilgpt2-step": (
        "distilbert/distilgpt2", hf.GPT2LMHeadModel, {"n_layer": 6},
        _decode_step, _tokens(1, 1, seen=31) | PAST,
    ),
    "dinov2-small": (
        "facebook/dinov2-small", hf.Dinov2Model, DINO_SMALL,
        _hidden, {"pixels": torch.randn(1, 3, 224, 224)},
    ),
    "whisper-tiny-encoder": (
        "openai/whisper-tiny", hf.WhisperModel, WHISPER_TINY,
        lambda model, x: _hidden(model.encoder, x), {"features": torch.randn(1, 80, 3000)},
    ),
}  # fmt: skip

# These have open axes, and are exported only when they are named.
OPEN_PAST = {name: torch.randn(2, 12, 5, 64) for name in PAST}
MODELS["distilgpt2-open"] = *MODELS["distilgpt2-step"][:4], _tokens(2, 7, seen=5) | OPEN_PAST
OPEN_AXES = {
    "distilgpt2-open": (
        {0: "batch", 1: "length"},
        {0: "batch", 1: "total"},
        *[{0: "batch", 2: "past"}] * len(PAST),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[x for x in MODELS if x not in OPEN_AXES])
    parser.add_argument("--random", action="store_true", help="use random weights")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.names:
        hub_name, kind, settings, call, inputs = MODELS[name]
        model = (
            kind(kind.config_class(**settings)) if given.random else kind.from_pretrained(hub_name)
        )
        path, example = given.folder / f"{name}.onnx", tuple(inputs.values())
        options = {"input_names": list(inputs), "opset_version": 18, "verbose": False}
        if name in OPEN_AXES:
            options["dynamic_shapes"] = (OPEN_AXES[name],)
        torch.onnx.export(Plain(model, call).eval(), example, path, dynamo=True, **options)


if __name__ == "__main__":
    main()

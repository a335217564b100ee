"""Write text with a model from huggingface.co: python examples/generate.py "Once upon a time"

It needs torch, transformers and onnxscript, to export the model to ONNX on its first run.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import mixr


class DecodeStep(torch.nn.Module):
    """This is a language model that takes its cache as plain tensors, and gives the next logits."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(name: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.no_grad():
        layers = model(torch.ones(2, 5, dtype=torch.int64)).past_key_values.layers
    past = [x for layer in layers for x in (layer.keys, layer.values)]
    names = [f"{i}.{kind}" for i in range(len(layers)) for kind in ("key", "value")]
    torch.onnx.export(
        DecodeStep(model).eval(),
        (torch.ones(2, 3, dtype=torch.int64), *past),
        path,
        input_names=["input_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({0: "batch", 1: "length"}, tuple({0: "batch", 2: "past"} for _ in past)),
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="write at most so many")
    given = parser.parse_args()
    if not (path := Path(f"{Path(given.model).name}.onnx")).exists():
        export(given.model, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)

    ids = np.array([tokenizer.encode(given.prompt)])
    session = mixr.compile(path).session(capacity=ids.size + given.tokens)
    streamer.put(ids)
    for _ in range(given.tokens):
        ids = session.run({"input_ids": ids})["logits"].argmax(axis=-1)
        streamer.put(ids)
        if ids.item() == tokenizer.eos_token_id:
            break
    streamer.end()


if __name__ == "__main__":
    main()

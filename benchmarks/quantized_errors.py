"""Measure what quantizing costs two models with published weights, on the CPU.

    python benchmarks/quantized_errors.py resnet50 --images FOLDER
    python benchmarks/quantized_errors.py bert-base --max-error 0.05

A model is calibrated on one half of the inputs, and its error from PyTorch in f32 is measured on the
other half. The images are crops of the photographs in a folder. The text is Python's own reference manual.
It needs timm, transformers and Pillow.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor, nn
from workloads import Lambda

import mixr

CROPS, BATCH, TOKENS, PASSAGES = 4, 4, 128, 32


def load_resnet(given: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    import timm
    from PIL import Image
    from torchvision import transforms

    if not given.images:
        raise SystemExit("resnet50 needs --images, a folder of photographs")
    model = timm.create_model(given.weights or "resnet50.a1_in1k", pretrained=True)
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.4, 1)),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    paths = sorted(Path(given.images).iterdir())
    # No photograph is in both halves.
    photographs = [Image.open(path).convert("RGB") for path in paths[::2] + paths[1::2]]
    return model, torch.stack([crop(image) for image in photographs for _ in range(CROPS)])


def load_bert(given: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    from transformers import AutoModel, AutoTokenizer

    name = given.weights or "google-bert/bert-base-uncased"
    passages = [text for _, text in sorted(topics.items()) if len(text.split()) > TOKENS][:PASSAGES]
    tokenize = AutoTokenizer.from_pretrained(name)
    ids = tokenize(passages, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    return Lambda(lambda model, ids: model(ids)[0], AutoModel.from_pretrained(name)), ids


MODELS = {"resnet50": (load_resnet, "int8"), "bert-base": (load_bert, "fp8")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "--precision", help="the default is int8 for resnet50, and fp8 for bert-base"
    )
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--images", help="a folder of photographs")
    parser.add_argument("--weights", help="another checkpoint of the same architecture")
    given = parser.parse_args()
    load, precision = MODELS[given.model]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    module, inputs = load(given)
    batches = [x for x in inputs.split(BATCH) if len(x) == BATCH]
    calibration, held_out = batches[: (half := len(batches) // 2)], batches[half:]

    exported, start = torch.export.export(module.eval(), (batches[0],)), time.perf_counter()
    program = mixr.compile(
        exported,
        "cpu",
        precision=given.precision or precision,
        calibration=[x.numpy() for x in calibration],
        max_error=given.max_error,
    )
    print(f"{program.quantization}\ncompiled in {time.perf_counter() - start:.0f} s")

    ours = np.concatenate([program(x.numpy())[0] for x in held_out]).astype(np.float64)
    exact = np.concatenate([module(x).numpy() for x in held_out])
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    print(f"relative RMS error on {len(exact)} other inputs: {error:.3g}")
    if given.model == "resnet50":
        print(f"the same top class: {(ours.argmax(1) == exact.argmax(1)).sum()} of {len(exact)}")


if __name__ == "__main__":
    main()

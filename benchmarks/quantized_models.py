"""Time ResNet-50 in int8 and BERT-base in fp8 against mixr's own fp16: python benchmarks/quantized_models.py

Both programs come from one ONNX export of a model of networks.py, and take turns at the card. The
quantized one is calibrated on one batch, and its error from the fp16 one is measured on another.
The weights are random, so that error only checks the kernels: see quantized_errors.py for accuracy.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from turns import Row, take_turns

import mixr

PRECISIONS = {"model-resnet50-b64": "int8", "model-bert-b64": "fp8"}
MOST_ERROR = 0.2
"""This is a share of the norm of the result in fp16."""
CALLS = 4
"""A graph has so many calls, so that its launch counts for little."""


def prepare(target: str, name: str, folder: Path) -> Callable[[], Row]:
    """Compile and check a model in both precisions, and return the function that times them."""
    import torch
    from networks import NETWORKS, export
    from timing import captured, race

    path, draw_inputs, precision = (
        export(name, folder),
        NETWORKS[name]().random_inputs,
        PRECISIONS[name],
    )
    calibration = [[x.numpy() for x in draw_inputs()]]
    programs = {
        "fp16": mixr.compile(path, target),
        precision: mixr.compile(path, target, precision=precision, calibration=calibration),
    }
    inputs, (result,) = [x.cuda() for x in draw_inputs()], programs["fp16"].outputs
    outputs = {x: torch.empty(result.shape, dtype=torch.half, device="cuda") for x in programs}

    def launch(label: str, _: int) -> None:
        programs[label].launch(inputs, [outputs[label]], torch.cuda.current_stream())

    graphs = {label: captured(partial(launch, label), CALLS)[0] for label in programs}
    wide, narrow = (x.float() for x in outputs.values())
    if not (error := float((narrow - wide).norm() / wide.norm())) < MOST_ERROR:
        raise mixr.Error(f"the result is {error:.2g} of the norm away from that in fp16")

    def measure() -> Row:
        # This keeps the programs and the tensors that the graphs use.
        launch(precision, 0)
        times = race(graphs, CALLS)
        return {"fp16_us": times["fp16"], "narrow_us": times[precision], "error": error}

    return measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each model")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    given, rows = parser.parse_args(), dict[str, Row]()
    print(
        "| Model | Precision | fp16, us | Quantized, us | Ratio | Error |\n|---|---|--:|--:|--:|--:|"
    )
    names = list(PRECISIONS)
    for name, row in take_turns(names, partial(prepare, given.target), len(names), given.timeout):
        if "failed" in row:
            print(f"| {name} | FAILED: {row['failed']} |", flush=True)
            continue
        rows[name], wide, narrow = row, row["fp16_us"], row["narrow_us"]
        figures = f"{wide:.0f} | {narrow:.0f} | {wide / narrow:.2f} | {row['error']:.3f}"
        print(f"| {name} | {PRECISIONS[name]} | {figures} |", flush=True)
    if given.json:
        given.json.write_text(json.dumps({"rows": rows}, indent=2))
    return int(len(rows) < len(names))


if __name__ == "__main__":
    sys.exit(main())

"""Check whole models against onnxruntime: python benchmarks/models.py FOLDER [--target cuda]

It takes each .onnx file in the folder (see export_models.py), MiniLM from huggingface.co with
--hub, and with --light the small CNNs of the onnx package, given random weights.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import mixr

BOUNDS = {None: 1e-4, "fp16": 1e-2, "bf16": 8e-2, "tf32": 1e-2}
"""On the RMS of the error over that of onnxruntime's result."""
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def with_random_weights(path: Path) -> onnx.ModelProto:
    """A light CNN's weights are ConstantOfShape nodes. The last softmax goes, as it hides errors."""
    model, random = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        values = random.standard_normal(shape, np.float32) * (2 / math.prod(shape[1:])) ** 0.5
        values = np.abs(values) + 4 if node.output[0] in variances else values
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        graph.node[-1].ClearField("attribute")
    model.ir_version = max(model.ir_version, 4)
    return model


def example_inputs(session: Any) -> dict[str, Any]:
    random, inputs = np.random.default_rng(0), {}
    for each in session.get_inputs():
        shape = [n if isinstance(n, int) else 48 if i else 2 for i, n in enumerate(each.shape)]
        if "float" in each.type:
            inputs[each.name] = random.standard_normal(shape, np.float32)
        elif "mask" in each.name:
            inputs[each.name] = (random.random(shape) < 0.9).astype(np.int64)
        else:
            inputs[each.name] = random.integers(0, 2 if "type" in each.name else 20000, shape)
    return inputs


def peer_results(source: Path | onnx.ModelProto) -> tuple[dict[str, Any], list[Any]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    given = source if isinstance(source, Path) else source.SerializeToString()
    session = onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])
    inputs = example_inputs(session)
    return inputs, list(session.run(None, inputs))


def relative_error(outputs: list[Any], expected: list[Any]) -> float:
    pairs = ((a.astype(np.float64), b.astype(np.float64)) for a, b in zip(outputs, expected))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def minilm(file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def sources(given: argparse.Namespace) -> Iterator[tuple[str, Path | onnx.ModelProto]]:
    for path in given.paths:
        yield from (
            (file.stem, file)
            for file in (
                sorted(path.glob("*.onnx"), key=lambda f: f.stem) if path.is_dir() else [path]
            )
        )
    if given.hub:
        yield from [("minilm", minilm("model")), ("minilm-int8", minilm("model_quantized"))]
    for path in sorted(LIGHT.glob("*.onnx")) if given.light else ():
        yield path.stem, with_random_weights(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--hub", action="store_true")
    parser.add_argument("--light", action="store_true")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precisions", default="f32,fp16", help="any of f32, fp16, bf16 and tf32")
    given, failures, unquantized = parser.parse_args(), 0, {}
    print(
        "| Model | Precision | Launches | Attention | Compile, s | Error |\n|---|---|--:|--:|--:|--:|"
    )
    for name, source in sources(given):
        inputs, expected = unquantized[name] = peer_results(source)
        noise = 0.0
        if name.endswith("-int8"):  # Its bound is how far quantizing moved onnxruntime's result.
            noise = relative_error(expected, unquantized[name.removesuffix("-int8")][1])
        for label in given.precisions.split(",")[: 1 if noise else None]:
            precision, start = None if label == "f32" else label, time.perf_counter()
            shapes = {key: array.shape for key, array in inputs.items()}
            program = mixr.compile(source, given.target, shapes=shapes, precision=precision)
            seconds = time.perf_counter() - start
            # The third run is the one that replays a CUDA graph.
            outputs = [program.run(inputs) for _ in range(1 if program.target == "cpu" else 3)][-1]
            error = relative_error(list(outputs.values()), expected)
            passed = error < (noise or BOUNDS[precision])
            failures += not passed
            fused = sum("attention" in kernel.name for kernel in program.kernels)
            verdict = f"{error:.1e}" + " FAILED" * (not passed)
            cells = f"{len(program.kernels)} | {fused} | {seconds:.1f} | {verdict}"
            print(f"| {name} | {label} | {cells} |", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())

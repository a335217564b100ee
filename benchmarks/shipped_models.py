"""Check and time models in the forms that people ship: python benchmarks/shipped_models.py [PATTERN...]

MiniLM, Piper and Kokoro come from huggingface.co. MiniLM goes through onnxruntime's own optimizer and
quantizers, which need torch and sympy. Each model runs on the CPU beside onnxruntime, with its axes open.
A quantized model, and Kokoro, are also checked segment by segment, in a second compile that is not timed.
"""

import argparse
import fnmatch
import logging
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from models import BOUNDS, example_inputs, minilm, relative_error
from onnx import TensorProto, helper, numpy_helper
from segments import compare_segments

import mixr
from mixr.targets import count_cores

TURNS, CALLS, PAUSE_SECONDS = 3, 5, 0.1
"""onnxruntime's threads spin after a call, so each turn begins with a pause."""


def open_session(path: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, count_cores()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def optimize(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(minilm("model")), "bert", 12, 384).save_model_to_file(str(path))


def quantize_to_4_bits(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(minilm("model")), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def quantize_dynamically(path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    optimize(path)
    quantize_dynamic(path, path, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def quantize_statically(form: str, path: Path) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        inputs: Iterator[Any] = iter([example_inputs(open_session(minilm("model")))])

        def get_next(self) -> Any:
            return next(self.inputs, None)

    types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    onnx.save(onnx.load(minilm("model")), path)
    settings = {
        "quant_format": quantization.QuantFormat[form],
        "op_types_to_quantize": ["MatMul"],
        **types,
    }
    quantization.quantize_static(path, path, Samples(), **settings)


def write_word_model(kind: str, path: Path) -> None:
    """Write a word-level language model: two layers of 650, for any length and batch."""
    random, width, words = np.random.default_rng(0), 650, 20_000
    rows = {"LSTM": 4, "GRU": 3}[kind] * width
    shapes = {"table": (words, width), "head": (width, words)}
    nodes = [helper.make_node("Gather", ["table", "ids"], ["x0"])]
    for i in range(2):
        shapes |= {f"w{i}": (1, rows, width), f"r{i}": (1, rows, width), f"b{i}": (1, 2 * rows)}
        operands = [f"{letter}{i}" for letter in "xwrb"]
        nodes.append(helper.make_node(kind, operands, [f"y{i}"], hidden_size=width))
        nodes.append(helper.make_node("Squeeze", [f"y{i}", "one"], [f"x{i + 1}"]))
    nodes.append(helper.make_node("MatMul", ["x2", "head"], ["logits"]))
    arrays = {name: random.standard_normal(x, np.float32) / 25 for name, x in shapes.items()}
    weights = [
        numpy_helper.from_array(x, name) for name, x in (arrays | {"one": np.int64([1])}).items()
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ("steps", "batch"))
    graph = helper.make_graph(
        nodes, kind, [ids], [helper.make_empty_tensor_value_info("logits")], weights
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path
    )


def download(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def download_voice(voice: str, path: Path) -> None:
    folder = f"{voice[:2]}/{voice.replace('-', '/')}"
    download("rhasspy/piper-voices", f"{folder}/{voice}.onnx", path)


def _find_chaotic_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type in ("Round", "STFT")]


def download_kokoro(file: str, path: Path) -> None:
    """Download Kokoro, with its durations and the spectrum of its harmonic source as further outputs."""
    download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx", path)
    model = onnx.load(path)
    for node in _find_chaotic_nodes(model):
        model.graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
    onnx.save(model, path)


def export(name: str, path: Path) -> None:
    import shipped_exports  # It needs torchvision and transformers.

    shipped_exports.export(name, path)


VOICES = "en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"
MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-optimized": optimize,
    "minilm-4-bits": quantize_to_4_bits,
    "minilm-int8-dynamic": quantize_dynamically,
    "minilm-int8-qdq": partial(quantize_statically, "QDQ"),
    "minilm-int8-operators": partial(quantize_statically, "QOperator"),
    "word-lstm": partial(write_word_model, "LSTM"),
    "word-gru": partial(write_word_model, "GRU"),
    **{f"piper-{voice.split('-')[1]}": partial(download_voice, voice) for voice in VOICES},
    "kokoro": partial(download_kokoro, "model"),
    "kokoro-int8": partial(download_kokoro, "model_quantized"),
    **{name: partial(export, name) for name in ("yolo-nms", "rt-detr", "mamba")},
}


def make_inputs(name: str, session: onnxruntime.InferenceSession) -> dict[str, Any]:
    random = np.random.default_rng(0)
    if name.startswith("piper"):  # The first and the last scale are those of its noise.
        ids, scales = random.integers(1, 120, (1, 60)), np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.array([60]), "scales": scales}
    if name.startswith("kokoro"):
        ids, style = random.integers(1, 170, (1, 30)), random.standard_normal((1, 256), np.float32)
        return {"input_ids": ids, "style": style / 10, "speed": np.ones(1, np.float32)}
    if name.startswith("word"):
        return {"ids": random.integers(0, 20_000, (35, 20))}
    if name == "mamba":
        return {session.get_inputs()[0].name: random.integers(0, 1024, (1, 64))}
    return example_inputs(session)


def feed_kokoro(path: Path, inputs: dict[str, Any], outputs: list[Any]) -> list[Any]:
    """Return onnxruntime's waveform, given mixr's durations and its spectrum of the harmonic source.

    Kokoro takes the phase of each bin, also of those that hold only rounding errors. That is its noise:
    onnxruntime's own waveform moves by over half its size when the style moves by two parts in 10^7.
    """
    model, feeds = onnx.load(path), dict(inputs)
    for node, array in zip(_find_chaotic_nodes(model), outputs[1:]):
        feeds[name := node.output[0]] = array
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        model.graph.node.remove(node)
        model.graph.output.pop()
    return list(open_session(model.SerializeToString()).run(None, feeds))


def compare(
    name: str, path: Path, inputs: dict[str, Any], outputs: list[Any]
) -> tuple[float, float]:
    """Return the error of mixr's outputs, and its bound.

    A step of a quantized activation can round either way, and later layers spread that. So such a
    model's bound is how far quantizing moved onnxruntime's own result. A duration may move by one.
    """
    expected, unquantized = list(open_session(path).run(None, inputs)), path.with_stem("float")
    if name.startswith("kokoro"):
        if np.abs(outputs[1] - expected[1]).max() > ("int8" in name):
            return math.inf, 0
        expected = feed_kokoro(path, inputs, outputs)
    if any(a.shape != b.shape for a, b in zip(outputs, expected)):
        return math.inf, 0
    if name == "rt-detr":  # Queries of nearly equal scores may change places.
        distances = np.linalg.norm(expected[0][0, :, None] - outputs[0][0], axis=-1)
        outputs = [outputs[0][:, distances.argmin(axis=1)]]
    if name == "kokoro-int8":
        download_kokoro("model", unquantized)
        bound = relative_error(expected, feed_kokoro(unquantized, inputs, outputs))
    elif "int8" in name:
        bound = relative_error(expected, list(open_session(minilm("model")).run(None, inputs)))
    else:
        bound = BOUNDS[None]
    return relative_error(outputs, expected), bound


def time_in_turns(*calls: Callable[[], object]) -> list[float]:
    """Return the median milliseconds of each call."""
    times = [list[float]() for _ in calls]
    for _ in range(TURNS):
        for call, own in zip(calls, times):
            time.sleep(PAUSE_SECONDS)
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                own.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def measure(name: str, path: Path) -> bool:
    """Print a model's row, and return whether it is right."""
    MODELS[name](path)
    inputs = make_inputs(name, session := open_session(path))
    start, program = time.perf_counter(), mixr.compile(path, "cpu")
    outputs = list(program.run(inputs).values())
    seconds = time.perf_counter() - start
    error, bound = compare(name, path, inputs, outputs)
    own, theirs = time_in_turns(partial(program.run, inputs), partial(session.run, None, inputs))
    checks = [(error, bound)]
    if "int8" in name or name.startswith("kokoro"):
        segments = compare_segments(onnx.load(path), inputs, open_session).values()
        checks.append(max(segments, key=lambda x: np.nan_to_num(x[0] / x[1], nan=math.inf)))
    cells = [f"{a:.1e} < {b:.1e}" + " FAILED" * (not a < b) for a, b in checks]
    cells += [*[""] * (2 - len(checks)), f"{seconds:.1f}", f"{own:.1f}", f"{theirs / own:.2f}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return all(a < b for a, b in checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'minilm-*'")
    patterns = parser.parse_args().patterns
    if not (names := [x for x in MODELS if any(fnmatch.fnmatch(x, p) for p in patterns)]):
        parser.error(f"the models are {', '.join(MODELS)}")
    logging.disable(logging.WARNING)
    os.environ["MIXR_CACHE"] = ""
    print("| Model | Error | In the worst segment | Compile, s | mixr, ms | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="mixr-benchmark-") as scratch:
        return int(not all([measure(name, Path(scratch, f"{name}.onnx")) for name in names]))


if __name__ == "__main__":
    sys.exit(main())

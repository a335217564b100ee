"""Check and time models in the forms that people ship: python benchmarks/shipped_models.py [PATTERN...]

MiniLM comes from huggingface.co, and goes through onnxruntime's own optimizer and quantizers, which
need torch and sympy. Each model runs on the CPU beside onnxruntime, with its axes left open.
"""

import argparse
import fnmatch
import logging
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

import mixr
from mixr.targets import count_cores

TURNS, CALLS, PAUSE_SECONDS = 3, 5, 0.1
"""onnxruntime's threads spin after a call, so each turn begins with a pause."""


def open_session(path: Path) -> onnxruntime.InferenceSession:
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
    """Write a word-level language model: two layers of 650, over 35 steps of a batch of 20."""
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
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, (35, 20))
    graph = helper.make_graph(
        nodes, kind, [ids], [helper.make_empty_tensor_value_info("logits")], weights
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path
    )


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-optimized": optimize,
    "minilm-4-bits": quantize_to_4_bits,
    "minilm-int8-dynamic": quantize_dynamically,
    "minilm-int8-qdq": partial(quantize_statically, "QDQ"),
    "minilm-int8-operators": partial(quantize_statically, "QOperator"),
    "word-lstm": partial(write_word_model, "LSTM"),
    "word-gru": partial(write_word_model, "GRU"),
}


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
    """Print a model's row, and return whether it is right.

    A step of a quantized activation can round either way, and later layers spread that. So such a
    model's bound is how far quantizing moved onnxruntime's own result.
    """
    MODELS[name](path)
    session = open_session(path)
    expected, bound = list(session.run(None, inputs := example_inputs(session))), BOUNDS[None]
    if "int8" in name:
        bound = relative_error(expected, list(open_session(minilm("model")).run(None, inputs)))
    start, program = time.perf_counter(), mixr.compile(path, "cpu")
    error = relative_error(list(program.run(inputs).values()), expected)
    seconds = time.perf_counter() - start
    own, theirs = time_in_turns(partial(program.run, inputs), partial(session.run, None, inputs))
    verdict = f"{error:.1e} | {bound:.1e}" + " FAILED" * (not error < bound)
    print(f"| {name} | {verdict} | {seconds:.1f} | {own:.1f} | {theirs / own:.2f} |", flush=True)
    return error < bound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'minilm-*'")
    patterns = parser.parse_args().patterns
    if not (names := [x for x in MODELS if any(fnmatch.fnmatch(x, p) for p in patterns)]):
        parser.error(f"the models are {', '.join(MODELS)}")
    logging.disable(logging.WARNING)
    print("| Model | Error | Bound | Compile, s | mixr, ms | Ratio |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="mixr-benchmark-") as scratch:
        return int(not all([measure(name, Path(scratch, f"{name}.onnx")) for name in names]))


if __name__ == "__main__":
    sys.exit(main())

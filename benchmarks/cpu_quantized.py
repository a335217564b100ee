"""Race mixr against onnxruntime on quantized models: python benchmarks/cpu_quantized.py [WORD...]

The QDQ models come from onnxruntime's own quantizer. Each side has one thread, they take turns, and
the figure is the median CPU time of a call, so other work on the machine disturbs it little.

Without VNNI, onnxruntime by default adds pairs of products in 16 bits, which saturate. So it is also
timed with `session.x64quantprecision`, which makes its sums exact, as mixr's are. An error is the
relative RMS difference from onnxruntime's result for the graph as it is written, with no rewrites.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from cpu import ours
from cpu_problems import (
    Made,
    Problem,
    convolution,
    graph,
    inverted_residual,
    matmul,
    normal,
    resnet50,
)
from models import relative_error
from onnx import helper, numpy_helper
from onnxruntime import quantization

TURN = 0.03
"""A turn takes so many seconds of CPU time, or one call."""
FLOAT_BOUND, QDQ_BOUND, DRIFT_FACTOR = 1e-5, 1e-3, 1.5
"""A sum near a tie may round to the next level, and a deep model amplifies that. So a QDQ model may also
have a multiple of the error of onnxruntime's exact sums."""
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
"""A stage has a factor of expansion, its channels, its count of blocks, and its first stride."""


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, inputs: dict[str, Any]):
        self.batches = iter([inputs])

    def get_next(self) -> Any:
        return next(self.batches, None)


def quantize(make: Callable[..., Made], *sizes: int) -> Made:
    """Make a QDQ model with unsigned activations, and signed weights with a scale for each channel."""
    model, inputs = make(*sizes)
    assert isinstance(model, onnx.ModelProto)
    model = onnx.version_converter.convert_version(model, 18)
    with tempfile.TemporaryDirectory() as folder:
        source, folded, result = (Path(folder, f"{name}.onnx") for name in "abc")
        onnx.save(model, source)
        quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            result,
            OneBatch(inputs),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(result), inputs


def pointwise(inputs: int, outputs: int, side: int) -> Made:
    w = normal(outputs, inputs, 1, 1, scale=inputs**-0.5)
    body = "c = Conv(x, w, bias)\ny = Relu(c)"
    return graph(body, {"x": normal(1, inputs, side, side)}, w=w, bias=normal(outputs))


def mobilenet_v2(side: int) -> Made:
    """This is the network up to its last feature map, with random weights."""
    lines, weights = list[str](), dict[str, Any]()

    def convolve(
        x: str, inputs: int, outputs: int, taps: int = 1, stride: int = 1, groups: int = 1
    ) -> str:
        i, depth = len(lines), inputs // groups
        weights[f"w{i}"] = normal(outputs, depth, taps, taps, scale=(1.5 / depth) ** 0.5 / taps)
        weights[f"b{i}"] = normal(outputs, scale=0.1)
        settings = f"strides = {[stride] * 2}, pads = {[taps // 2] * 4}, group = {groups}"
        lines.append(f"t{i} = Conv<{settings}>({x}, w{i}, b{i})")
        return f"t{i}"

    def apply(call: str) -> str:
        lines.append(f"t{len(lines)} = {call}")
        return f"t{len(lines) - 1}"

    x, width = apply(f"Clip({convolve('x', 3, 32, 3, 2)}, zero, six)"), 32
    for factor, outputs, count, first_stride in MOBILENET_STAGES:
        for stride in first_stride, *[1] * (count - 1):
            wide = factor * width
            y = apply(f"Clip({convolve(x, width, wide)}, zero, six)") if factor > 1 else x
            y = apply(f"Clip({convolve(y, wide, wide, 3, stride, wide)}, zero, six)")
            y = convolve(y, wide, outputs)
            x, width = apply(f"Add({x}, {y})") if width == outputs else y, outputs
    lines.append(f"y = Clip({convolve(x, width, 1280)}, zero, six)")
    return graph("\n".join(lines), {"x": normal(1, 3, side, side)}, **weights, zero=0, six=6)


def matmul_n_bits(bits: int, block: int, has_zeros: bool, m: int, k: int, n: int) -> Made:
    random, blocks = np.random.default_rng(0), -(-k // block)
    weights = {
        "levels": random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8),
        "scales": normal(n, blocks, scale=0.01),
    }
    if has_zeros:
        weights["zeros"] = random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    settings = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}"
    body = f"y = com.microsoft.MatMulNBits<{settings}>(a, {', '.join(weights)})"
    model, inputs = graph(body, {"a": normal(m, k)})
    assert isinstance(model, onnx.ModelProto)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in weights.items())
    return model, inputs


def list_rows(name: str, make: Callable[..., Made], *sizes: tuple[int, ...]) -> list[Problem]:
    return [Problem(f"{name} {'x'.join(map(str, s))}", partial(make, *s)) for s in sizes]


PROBLEMS = [
    *list_rows(
        "int4 by 32",
        partial(matmul_n_bits, 4, 32, False),
        *((m, 4096, 4096) for m in (1, 2, 4, 8, 32, 128)),
        (512, 2048, 2048),
        (1, 576, 1536),
    ),
    *list_rows(
        "int4 by 128, zero points",
        partial(matmul_n_bits, 4, 128, True),
        *((m, 2000, 3001) for m in (1, 3, 61, 509)),
    ),
    *list_rows("int8 by 32", partial(matmul_n_bits, 8, 32, True), (1, 4096, 4096), (64, 768, 3072)),
    *list_rows(
        "QDQ matmul",
        partial(quantize, matmul),
        (1, 4096, 4096),
        (16, 2048, 2048),
        (384, 768, 3072),
        (997, 1001, 1050),
    ),
    *list_rows(
        "QDQ 3x3 convolution",
        partial(quantize, convolution),
        (64, 56, 56),
        (256, 14, 14),
        (72, 53, 59),
    ),
    *list_rows("QDQ 1x1 convolution", partial(quantize, pointwise), (64, 256, 56), (1024, 256, 14)),
    *list_rows("QDQ inverted residual", partial(quantize, inverted_residual, 3), (32, 28, 28)),
    *list_rows("QDQ ResNet-50", partial(quantize, resnet50), (224,)),
    *list_rows("QDQ MobileNetV2", partial(quantize, mobilenet_v2), (224,)),
]


def race(calls: Sequence[Callable[[], Any]], turns: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, times in zip(calls, samples):
            call()
            end = time.thread_time() + TURN
            while (start := time.thread_time()) < end:
                call()
                times.append(time.thread_time() - start)
    return list(map(statistics.median, samples))


def start_peer(made: Made, rewrites: bool = True, exact: bool = False) -> Callable[[], Any]:
    (model, inputs), options = made, onnxruntime.SessionOptions()
    assert isinstance(model, onnx.ModelProto)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if not rewrites:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return partial(
        onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, inputs
    )


def print_row(problem: Problem, turns: int) -> None:
    made, is_qdq = problem.make(), problem.name.startswith("QDQ")
    call, peers = (
        ours(made, 1),
        [start_peer(made, exact=exact) for exact in [False, True][: 1 + is_qdq]],
    )
    expected = start_peer(made, rewrites=False)()
    error = relative_error(list(call().values()), expected)
    peer_errors = [relative_error(peer(), expected) for peer in peers]
    if not error < (QDQ_BOUND + DRIFT_FACTOR * peer_errors[-1] if is_qdq else FLOAT_BOUND):
        sys.exit(f"{problem.name}: the results differ by {error:.1e}")
    mine, peer, *exact = race([call, *peers], turns)
    ratios = f"{peer / mine:.2f} | {f'{exact[0] / mine:.2f}' if exact else ''}"
    times, errors = f"{1e3 * mine:.3f} | {1e3 * peer:.3f}", f"{error:.0e} | {peer_errors[0]:.0e}"
    print(f"| {problem.name} | {times} | {ratios} | {errors} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows with one of these in their name"
    )
    parser.add_argument("--turns", type=int, default=7, help="turns for each side of a row")
    given = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    print(f"onnxruntime {onnxruntime.__version__}, one thread\n")
    print("| Work | mixr, ms | onnxruntime, ms | Ratio | To its exact sums | Error | Its error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for problem in PROBLEMS:
        if any(word in problem.name for word in given.words or [""]):
            print_row(problem, given.turns)


if __name__ == "__main__":
    main()

"""Compare a chaotic model with onnxruntime one segment at a time.

A quantizer may round either way, and later layers spread that until two right results have little in
common. So the model is cut before each such step. mixr runs it whole, with the values at the cuts as further
outputs. onnxruntime is fed those, and computes each cut from the ones before it, where no error has spread.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from models import BOUNDS
from onnx import helper

import mixr

CUT_BEFORE = (
    "DynamicQuantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "QuantizeLinear",
    "Round",
    "STFT",
)
CUT_AFTER = {"DynamicQuantizeLSTM": 1 / 255, "QLinearMatMul": 1 / 255, "STFT": BOUNDS[None]}
"""Each maps to the bound at its result. Two round inside, and may be off by a step of 8 bits.
Kokoro takes the phase of each bin of its STFT, also of those that hold only rounding errors."""
LONG_PHASE = "l_sin_gen/Sin"
"""This node of Kokoro takes the sine of thousands of turns, where the last bit is worth 10^-3."""


def find_cuts(model: onnx.ModelProto) -> dict[str, float]:
    """Return the values at which to cut a model, and its outputs, each with a bound on its error."""
    nodes = model.graph.node
    made = {name: node for node in nodes for name in node.output}
    cuts = [node.input[0] for node in nodes if node.op_type in CUT_BEFORE]
    cuts += [node.input[0] for node in nodes if node.name.endswith(LONG_PHASE)]
    cuts += [node.output[0] for node in nodes if node.op_type in CUT_AFTER]
    cuts += [value.name for value in model.graph.output]
    return {x: CUT_AFTER.get(made[x].op_type, BOUNDS[None]) for x in cuts if x in made}


def compare_segments(
    model: onnx.ModelProto, inputs: dict[str, Any], open_session: Callable[[bytes], Any]
) -> dict[str, tuple[float, float]]:
    """Return the error at each cut, and its bound."""
    cuts, model = find_cuts(model), copy.deepcopy(model)
    graph = model.graph
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    own = mixr.compile(model, "cpu").run(inputs)

    for node in graph.node:
        node.input[:] = [f"{name}/fed" if name in cuts else name for name in node.input]
    feeds = {
        f"{name}/fed": np.ascontiguousarray(own[name]).reshape(own[name].shape) for name in cuts
    }
    for name, x in feeds.items():
        type = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(helper.make_tensor_value_info(name, type, x.shape))
    expected = open_session(model.SerializeToString()).run([*cuts], inputs | feeds)
    return {name: (_measure_error(own[name], x), cuts[name]) for name, x in zip(cuts, expected)}


def _measure_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return np.inf
    difference = np.linalg.norm(actual.astype(np.float64) - expected)
    return float(difference and difference / np.linalg.norm(expected.astype(np.float64)))

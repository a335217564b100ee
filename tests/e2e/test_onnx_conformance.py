"""ONNX's node cases: each is right, or is refused with mixr.Error."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import mixr
import mixr.onnx_backend
from mixr.frontend.onnx.model import walk_nodes

SHARDS = 40
EXCEPTED = (
    # Spelled out as Log(ReduceSum(Exp)), which loses the answer. ONNX's own reference fails them.
    r"logsoftmax_small_log_probability_.*_expanded(_ver18)?$",
    # It counts the taps that ceil_mode adds as padding. See docs/onnx.md.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True$",
    # Their answers are NumPy's random numbers.
    r"bernoulli|training_dropout(_default)?(_mask)?$",
    # Ten answers that are exactly 0 are stored as 1.9e-7, which is above the tolerance.
    r"dft_inverse(_opset19)?$",
)
# A case may be refused only for one of these operators, and only if it has that operator.
UNSUPPORTED = {
    "Adagrad", "Adam", "ArrayFeatureExtractor", "Binarizer", "DequantizePacked", "Det",
    "ImageDecoder", "Momentum", "TfIdfVectorizer", "TreeEnsemble",
}  # fmt: skip
LEAST_PASSES = 45
"""In each shard, of about 55 cases."""


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [
        case for case in found if not any(re.search(pattern, case.name) for pattern in EXCEPTED)
    ]


def as_array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def is_expected(refusal, case):
    """Whether the case really has what mixr says that it lacks."""
    message, graph = refusal.message, case.model.graph
    if found := re.fullmatch(r"(?:in|out)put '(.*)': (.*) (?:is not|are) supported", message):
        (type,) = (x.type for x in (*graph.input, *graph.output) if x.name == found[1])
        if found[2] == "only tensors":
            return not type.HasField("tensor_type")
        return type.tensor_type.elem_type == onnx.TensorProto.STRING
    if message.startswith("these operators are not supported: "):
        named = re.findall(r"(\w+) \(node '", message)
    else:
        named = re.findall(r"^(\w+) node '.*': it needs the operator \w+, which is not", message)
    return bool(named) and set(named) <= UNSUPPORTED & {n.op_type for n in walk_nodes(graph.node)}


def outcome_of(case, device):
    try:
        prepared = mixr.onnx_backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            outputs = prepared.run(list(map(as_array, inputs)))
            # Tensor cores take f16 weights before they are divided by their sum, and the cases
            # round them after. That is worth one more unit in the last place.
            halves = (
                device == "CUDA" and "attention" in case.name and outputs[0].dtype == np.float16
            )
            rtol = case.rtol + 2**-10 * halves
            Runner.assert_similar_outputs(list(map(as_array, expected)), outputs, rtol, case.atol)
    except mixr.Error as refusal:
        return "unsupported" if is_expected(refusal, case) else f"refused: {refusal}"
    except AssertionError as wrong:
        return f"wrong: {' '.join(str(wrong).split())[:300]}"
    return "passed"


def check_shard(number, device):
    outcomes = {case.name: outcome_of(case, device) for case in cases()[number::SHARDS]}
    assert {name: o for name, o in outcomes.items() if o not in ("passed", "unsupported")} == {}
    assert list(outcomes.values()).count("passed") >= LEAST_PASSES


@pytest.mark.quick(1)
@pytest.mark.seeds(12, SHARDS)
def test_node_cases_on_the_cpu(seed):
    check_shard(seed, "CPU")


@pytest.mark.seeds(16, SHARDS)
def test_node_cases_on_the_gpu(seed, gpu):
    if not mixr.onnx_backend.supports_device("CUDA"):
        pytest.skip("ONNX names no device for this card")
    check_shard(seed, "CUDA")


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "name, message",
    [
        ("test_scan9_sum", "these operators are not supported: Scan (node 'y')"),
        ("test_scan9_sum", "Scan node 'y': the batched form of opset 8 is not supported"),
        ("test_add", "these operators are not supported: Unique (node 'sum')"),
        ("test_add", "input 'x': only tensors are supported"),
        ("test_add", "input 'x': the element type STRING is not supported"),
        ("test_det_2d", "Det node 'y': its tensors are too large for training"),
    ],
)
def test_a_refusal_of_something_supported_is_a_failure(name, message):
    (case,) = (case for case in cases() if case.name == name)
    assert not is_expected(mixr.Error(message), case)

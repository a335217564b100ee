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

SHARDS = 40
EXCEPTED = (
    # Spelled out as Log(ReduceSum(Exp)), which loses the answer. ONNX's own reference fails them.
    r"logsoftmax_small_log_probability_.*_expanded(_ver18)?$",
    # It counts the taps that ceil_mode adds as padding. See docs/onnx.md.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True$",
)
# Operators that mixr refuses. Any other refusal is a failure.
REFUSED = [
    "DequantizePacked",
    "TensorScatter",
    "Adagrad",
    "Adam",
    "ArrayFeatureExtractor",
    "Bernoulli",
    "Binarizer",
    "Col2Im",
    "Compress",
    "DFT",
    "DeformConv",
    "Det",
    "GRU",
    "GridSample",
    "ImageDecoder",
    "LSTM",
    "LabelEncoder",
    "MaxUnpool",
    "MelWeightMatrix",
    "Momentum",
    "NonMaxSuppression",
    "NonZero",
    "Optional",
    "RNN",
    "RandomUniformLike",
    "RegexFullMatch",
    "RoiAlign",
    "STFT",
    "Sequence",
    "String",
    "TfIdf",
    "TreeEnsemble",
    "Unique",
    "STRING",
    "tensors",
    "training",
    "Scan",
]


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


def fault_in(case, device):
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
        return None if any(word in str(refusal) for word in REFUSED) else f"refused: {refusal}"
    except AssertionError as wrong:
        return f"wrong: {' '.join(str(wrong).split())[:300]}"
    return None


def faults_in_shard(number, device):
    return {
        case.name: fault for case in cases()[number::SHARDS] if (fault := fault_in(case, device))
    }


@pytest.mark.seeds(16, SHARDS)
def test_node_cases_on_the_cpu(seed):
    assert faults_in_shard(seed, "CPU") == {}


@pytest.mark.seeds(16, SHARDS)
def test_node_cases_on_the_gpu(seed, gpu):
    if not mixr.onnx_backend.supports_device("CUDA"):
        pytest.skip("ONNX names no device for this card")
    assert faults_in_shard(seed, "CUDA") == {}

"""A real transformer and a real CNN match onnxruntime."""

import os

import models
import pytest
from nets import assert_near

import mixr

PRECISIONS = pytest.mark.parametrize("precision, bound", [(None, 1e-4), ("fp16", 1e-2)])


def check(source, precision, bound):
    inputs, expected = models.peer_results(source)
    program = mixr.compile(source, precision=precision)
    for _ in range(3):  # On a GPU, the later runs replay a graph.
        assert_near(program.run(inputs).values(), expected, bound)
    return program


@PRECISIONS
def test_minilm(precision, bound):
    try:
        path = models.minilm("model")
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs huggingface.co")
    program = check(path, precision, bound)
    assert sum("attention" in kernel.name for kernel in program.kernels) == 6


@PRECISIONS
def test_squeezenet(precision, bound):
    check(models.with_random_weights(models.LIGHT / "light_squeezenet.onnx"), precision, bound)

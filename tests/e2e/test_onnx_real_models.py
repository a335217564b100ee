"""A real transformer and a real CNN match onnxruntime."""

import pytest
from models import assert_near

import mixr
from benchmarks import models

PRECISIONS = pytest.mark.parametrize("precision, bound", [(None, 1e-4), ("fp16", 1e-2)])


def check(source, precision, bound):
    inputs, expected = models.peer_results(source)
    program = mixr.compile(source, precision=precision)
    for _ in range(3):  # On a GPU, the later runs replay a graph.
        assert_near(program.run(inputs).values(), expected, bound)
    return program


@PRECISIONS
def test_minilm(precision, bound):
    program = check(models.minilm("model"), precision, bound)
    assert sum("attention" in kernel.name for kernel in program.kernels) == 6


@PRECISIONS
def test_squeezenet(precision, bound):
    check(models.with_random_weights(models.LIGHT / "light_squeezenet.onnx"), precision, bound)

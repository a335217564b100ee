"""What the commands choose when they are not told: a model's open lengths, and the target."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import pipe, refusal, run
from nets import Net

import mixr
from mixr.frontend.onnx import Model
from mixr.frontend.onnx.default_shapes import import_with_default_shapes

PRODUCT = """func.func @f(%x: !migraphx.shaped<8x8xf32, 8x1>) -> !migraphx.shaped<8x8xf32, 8x1> {
  %0 = migraphx.dot %x, %x : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  return %0 : !migraphx.shaped<8x8xf32, 8x1>
}"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decoder(new, past, total, plain):
    """Unless it is `plain`, only its ops show which input is the cache and which the mask."""
    net = Net()
    x, cache = net.input("x", ["batch", new, 8]), net.input("cache", ["batch", past, 8])
    mask = net.input("mask" if plain else "m", ["batch", 1, total])
    keys = net.Concat(cache if plain else net.Identity(cache), x, axis=1)
    scores = net.Add(net.MatMul(x, net.Transpose(keys, perm=[0, 2, 1])), mask)
    return net.model(net.MatMul(net.Softmax(scores), keys))


NAMES = [
    ("sequence_length", "past_sequence_length", "past_sequence_length + 1"),
    ("sequence_length", "past_sequence_length", "past_sequence_length + sequence_length"),
    ("sequence_length", "past_sequence_length", "total_sequence_length"),
    ("s0", "s1", "s0 + s1"),
    ("a", "b", "c"),
    (None, None, None),
    (1, "b", "c"),
    (4, "b", "c"),
]
GIVEN = [{}, {0: 5}, {1: 100}, {2: 16}, {2: 100}, {0: 5, 1: 7}, {1: 7, 2: 8}, {0: 3, 2: 50}]


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("names", NAMES, ids=str)
def test_a_decoders_lengths_fit_each_other(names, plain):
    model = Model(decoder(*names, plain))
    for given in GIVEN:
        if isinstance(names[0], int) and (0 in given or len(given) > 1):
            continue
        shapes = {
            model.inputs[i].name: (1, 1, n) if i == 2 else (1, n, 8) for i, n in given.items()
        }
        function, _ = import_with_default_shapes(model, shapes, None)
        x, cache, mask = (argument.type.shape for argument in function.args)
        lengths = x[1], cache[1], mask[2]
        assert lengths[0] + lengths[1] == lengths[2] and min(lengths) > 0, given
        assert all(lengths[i] == n for i, n in given.items())


def test_a_mask_that_shares_its_name_with_the_new_tokens():
    function, _ = import_with_default_shapes(Model(decoder("n", "past", "n", True)), {}, None)
    assert function.args[2].type.shape == (1, 1, 64)


def test_a_decoder_is_verified_without_its_lengths():
    onnx.save(decoder(*NAMES[2], True), "m.onnx")
    outcome = run("mixr verify m.onnx --target cpu")
    assert outcome.status == 0 and "taking --input-dim mask=1x1x64" in outcome.err
    assert mixr.verify("m.onnx", {"x": np.ones((1, 32, 8), "f4")}, target="cpu").passed


def test_lengths_that_are_given_and_do_not_fit_are_refused():
    onnx.save(decoder(*NAMES[2], True), "m.onnx")
    flags = "--input-dim x=1x2x8 --input-dim cache=1x3x8 --input-dim mask=1x1x9"
    assert "cannot broadcast" in refusal(f"mixr run m.onnx {flags}")


def test_scheduled_ir_names_its_own_target():
    text = pipe("mixr-driver -c -arch gfx942", PRODUCT)
    assert json.loads(pipe("mixr verify - --json", text))["functions"][0]["target"] == "gfx942"
    assert mixr.compile(text).target == "gfx942"
    assert mixr.verify(text, simulate=True).passed
    assert "already scheduled for gfx942" in refusal("mixr verify - --target cpu", text)
    assert "its precision is fixed" in refusal("mixr verify - --fp16", text)
    Path("a.mlir").write_text(text)
    Path("b.mlir").write_text(PRODUCT)
    files = json.loads(pipe("mixr verify a.mlir b.mlir --json --jobs 1"))["files"]
    assert [each["target"] for each in files] == ["gfx942", mixr.compile(PRODUCT).target]


def test_lowered_ir_without_a_reference_says_how_to_keep_one():
    message = refusal("mixr verify - --target cpu", pipe("mixr-opt -p fuse", PRODUCT))
    assert "has no reference" in message and "keep-reference" in message
    assert "PASS" in pipe("mixr-opt -p keep-reference,fuse | mixr verify - --target cpu", PRODUCT)

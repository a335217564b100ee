"""A program of `torch.export` compiles, saves and verifies like any other model."""

import json

import numpy as np
import pytest
import torch
from commands import pipe, refusal, run
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves
from torch_calls import compiles, fresh_dynamo  # noqa: F401

import mixr
from mixr.frontend.torch import recurrences
from mixr.frontend.torch.nodes import IMPORTERS
from mixr.runtime.staged.program import find_stages
from mixr.schedules.cpu import elementary


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 5))

    def forward(self, ids, doubles=False):
        return {"logits": self.mlp(self.norm(self.embed(ids))) * (1 + doubles), "nothing": None}


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.ones(4))

    def forward(self, x):
        self.total += x.sum(0)
        return x * self.total


def draw_ids(*shape):
    return torch.randint(50, shape)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("exported") / "net.pt2", Net()
    axes = {0: Dim("batch", max=64), 1: Dim("length", max=40)}
    torch.export.save(export(module, (draw_ids(3, 7), True), dynamic_shapes=(axes, None)), path)
    return path, module


@pytest.mark.quick(1)
def test_a_file_compiles_once_for_its_ranges(saved, compiles, tmp_path):
    path, module = saved
    program = mixr.compile(path, "cpu")
    assert [(x.name, x.shape) for x in program.inputs] == [("ids", ("ids_0", "ids_1"))]
    program.save(tmp_path / "net.mixr")
    for each, shape in (
        (program, (1, 1)),
        (program, (5, 40)),
        (mixr.load(tmp_path / "net.mixr"), (2, 9)),
    ):
        ids = draw_ids(*shape)
        np.testing.assert_allclose(each(ids)[0], module(ids, True)["logits"], atol=1e-5)
    assert len(compiles) == 1
    with pytest.raises(mixr.Error, match="ids_1 is 41 .* from 0 to 40"):
        program(draw_ids(2, 41))


@pytest.mark.slow
def test_shapes_and_ranges_must_be_within_those_of_the_export(saved):
    assert mixr.compile(saved[0], "cpu", shapes={"ids": (2, 4)}).outputs[0].shape == (2, 4, 5)
    for settings, message in [
        ({"shapes": {"ids": (2, 41)}}, "exported only for values of ids_1 from 0 to 40"),
        ({"dims": {"ids_0": (1, 65)}}, "exported only for values of ids_0 from 0 to 64"),
        ({"shapes": {"x": (2, 4)}}, "no input 'x'"),
        ({"keep": ["mlp.1"], "precision": "fp16"}, "nearest names are 'mlp"),
    ]:
        with pytest.raises(mixr.Error, match=message):
            mixr.compile(saved[0], "cpu", **settings)


def test_an_updated_buffer_is_an_input_and_an_output():
    x, total = torch.randn(3, 4), np.ones(4, np.float32)
    program = mixr.compile(export(Total(), (x,)), "cpu")
    results = program.run({"x": x, "total": total}, out={"new_total": total})
    np.testing.assert_allclose(total, 1 + x.sum(0), rtol=1e-5)
    np.testing.assert_allclose(results["output0"], x.numpy() * total, rtol=1e-5)


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_module_verifies_against_eager(dtype):
    report = mixr.verify(Net().to(dtype), (draw_ids(2, 5),), target="cpu")
    assert report and "agrees with eager PyTorch in float64" in repr(report)


@pytest.mark.slow
def test_verifying_takes_inputs_by_name_and_changes_no_state():
    module = Total()
    assert mixr.verify(module, {"x": torch.randn(3, 4)}, target="cpu")
    assert module.total.tolist() == [1] * 4


def test_a_wrong_importer_is_named_by_module_and_line(monkeypatch):
    monkeypatch.setitem(IMPORTERS, "aten::tanh", lambda node: node[0].op("erf"))
    report = mixr.verify(Net(), (draw_ids(2, 5),), target="cpu")
    assert report.verdict == "FAIL"
    node = report.as_dict()["importer"]["first_wrong_node"]
    assert node.startswith(f"{__file__}:") and node.endswith("mlp.1 (tanh)")


@pytest.mark.slow
def test_a_wrong_kernel_is_named_by_module_and_line(monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setitem(elementary.FUNCTIONS, "math.tanh", elementary.FUNCTIONS["math.atan"])
    report = mixr.verify(Net(), (draw_ids(2, 5),), target="cpu")
    place = report.as_dict()["first_wrong_kernel"]["place"]
    assert place.startswith(f"{__file__}:") and place.endswith("mlp.0 (linear)")


@pytest.mark.slow
def test_the_commands_take_a_file(saved):
    path = saved[0]
    assert "agrees with eager PyTorch" in pipe(
        f"mixr verify {path} --target cpu --dim ids_0=2 --dim ids_1=3"
    )
    assert "mlp.2 (linear)" in pipe(f"mixr explain {path} --target sm_90a --input-dim ids=2x3")
    report = json.loads(
        pipe(f"mixr perf {path} --target cpu --input-dim ids=2x3 --repeats 1 --json")
    )
    assert "mlp.0 (linear)" in str(report)
    assert "migraphx.tanh" in pipe(f"mixr-opt {path}")
    assert run(f"mixr run {path} --target cpu --input-dim ids=2x3").status == 0


def test_what_cannot_be_read_or_compiled_is_named(saved, tmp_path):
    (short := tmp_path / "short.pt2").write_bytes(saved[0].read_bytes()[:500])
    assert "cut short" in refusal(f"mixr verify {short}")
    assert "cannot read this file" in refusal(f"mixr verify {tmp_path}/absent.pt2")
    torch.save({"weight": torch.ones(2)}, weights := tmp_path / "weights.pt2")
    assert "cannot load this as an exported program" in refusal(f"mixr verify {weights}")
    with pytest.raises(mixr.Error, match="give torch.export.export"):
        mixr.compile(Net())
    with pytest.raises(mixr.Error, match="cannot trace this module"):
        mixr.verify(Net(), (torch.ones(2), 1, 2))

    class Invert(nn.Module):
        def forward(self, x):
            return torch.linalg.inv_ex(x)[0]

    with pytest.raises(
        mixr.Error, match=r"aten.linalg_inv_ex.default at .*test_torch_export.py:\d+"
    ):
        mixr.compile(export(Invert(), (torch.eye(2),)), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scaled_queries_are_not_stored(dtype):
    class Attention(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).view(4, 256, 3, 32).unbind(2)
            return ((q * 32**-0.5) @ k.mT).softmax(-1) @ v

    module, x = Attention(64, 96).to(dtype), 3 * torch.randn(4, 256, 64).to(dtype)
    assert mixr.verify(module, (x,), target="cpu")
    program = mixr.compile(export(module, (x,)), "sm_90a", simulate=True)
    assert program.workspace_bytes == 4 * 256 * 96 * 2


RECURRENT = {
    "lstm": lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(6, 5, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(6, 5, 2),
    "relu": lambda: nn.RNN(6, 5, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_module_is_a_loop(name):
    module, x = RECURRENT[name]().eval(), torch.randn(9, 7, 6)
    if isinstance(module, nn.LSTM) and torch.__version__ < "2.13":
        with pytest.raises(mixr.Error, match="before 2.13"):
            mixr.compile(export(module, (x,)), "cpu")
        layers, module = module, Calls(lambda x: module.layers(x)[0])
        module.layers = layers
    program = mixr.compile(export(module, (x,)), "cpu")
    assert find_stages(program)
    for actual, expected in zip(program(x), tree_leaves(module(x)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_a_loop_is_verified_against_eager(monkeypatch):
    module, x = nn.GRU(6, 5).eval(), torch.randn(9, 2, 6)
    assert mixr.verify(module, (x,), target="cpu")
    monkeypatch.setitem(recurrences.GATE_ORDERS, "gru", (0, 1, 2))
    assert "FAIL output0, beside eager PyTorch" in repr(mixr.verify(module, (x,), target="cpu"))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.slow
def test_sizes_at_which_python_would_branch_otherwise_are_refused(tmp_path, compiles):
    module = Calls(
        lambda x: x + 1 if x.shape[0] % 3 == 0 and x.shape[0] != 2 * x.shape[1] else x - 1
    )
    axes = {0: Dim.AUTO, 1: Dim.AUTO}
    torch.export.save(
        export(module, (torch.ones(9, 4),), dynamic_shapes=(axes,)), tmp_path / "m.pt2"
    )
    program = mixr.compile(tmp_path / "m.pt2", "cpu")
    for shape in (9, 4), (12, 5):
        assert (program(np.ones(shape, "f"))[0] == 2).all()
    assert len(compiles) == 1
    program.save(tmp_path / "m.mixr")
    for shape, guard in ((7, 4), "x_0 % 3 == 0"), ((12, 6), r"x_0 != 2 \* x_1"):
        with pytest.raises(mixr.Error, match=f"exported only for sizes where {guard}"):
            program(np.ones(shape, "f"))
        with pytest.raises(mixr.Error, match="requires"):
            mixr.load(tmp_path / "m.mixr")(np.ones(shape, "f"))


@pytest.mark.slow
def test_a_file_may_have_a_derived_axis(tmp_path):
    module, axes = Calls(lambda x: x[1:] * 2), {0: 2 * Dim("n", min=2, max=9) + 1}
    torch.export.save(export(module, (torch.ones(7),), dynamic_shapes=(axes,)), tmp_path / "m.pt2")
    x = torch.randn(11)
    np.testing.assert_array_equal(mixr.compile(tmp_path / "m.pt2", "cpu")(x)[0], module(x))


@pytest.mark.slow
def test_an_example_may_be_a_view():
    module, axes = Calls(lambda x: x.flatten() * 2), {0: Dim.AUTO, 1: Dim.AUTO}
    program = mixr.compile(
        export(module, (torch.ones(6, 10)[:, :4],), dynamic_shapes=(axes,)), "cpu"
    )
    x = torch.randn(3, 5)
    np.testing.assert_array_equal(program(x)[0], module(x))


@pytest.mark.slow
def test_a_buffer_may_have_the_name_of_an_argument():
    module = Calls(lambda x: module.x.add_(x) * 2)
    module.x = nn.Buffer(torch.ones(3))
    program = mixr.compile(export(module, (torch.ones(3),)), "cpu")
    assert [x.name for x in program.inputs] == ["x", "self.x"]
    session = program.session(pairs={"self.x": "new_self.x"})
    assert [session.run({"x": np.ones(3, "f")})["output0"][0] for _ in range(2)] == [2, 4]
    assert "agrees with eager" in str(mixr.verify(module, (torch.randn(3),), target="cpu"))


@pytest.mark.slow
def test_a_number_from_data_is_named():
    with pytest.raises(
        mixr.Error, match=r"test_torch_export.py:\d+: .* reads a number from a tensor"
    ):
        mixr.compile(export(Calls(lambda x: x * x.argmax().item()), (torch.ones(3),)), "cpu")

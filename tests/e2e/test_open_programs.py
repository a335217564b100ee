"""A program with open axes compiles once, falls back where it must, and keeps its memory flat."""

import gc
import json
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nets import Net, assert_near, peer
from open_sizes import PAST, B, S, compile_open, write_graph
from programs import ROOT, Graph
from xdsl.passes import ModulePass

import mixr
from mixr.algebra import sizes
from mixr.compiler import lowering, specialization
from mixr.dialects import dims, functions
from mixr.dtypes import f32
from mixr.frontend import mlir
from mixr.runtime import saved
from mixr.runtime.arrays import address_of
from mixr.runtime.program import device_of, plan_of
from mixr.runtime.symbolic import bind_sizes, ranges_of


@pytest.fixture
def compiles(monkeypatch):
    """Return a list that gets the symbols of each function that is lowered."""
    found, read_plan = [], lowering.read_plan

    def noting(function, weights):
        found.append(sorted(dims.find_symbols(function)))
        return read_plan(function, weights)

    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(lowering, "read_plan", noting)
    return found


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def layer(shape=("batch", "length", 32)):
    net = Net()
    y = net.Relu(net.MatMul(net.input("x", shape), net.weight(32, 48)))
    return net.model(net.Sub(net.MatMul(y, net.weight(48, 32)), net.ReduceMax(y, np.int64([-1]))))


def negation(shape=("batch", "length")):
    net = Net()
    return net.model(net.Neg(net.input("x", shape)))


def check_call(program, model, *inputs, bound=1e-5):
    assert_near(program(*inputs), peer(model, dict(zip(program.input_names, inputs))), bound)


class NeedBatch(ModulePass):
    """This pass works only on a static first axis, as a plug-in's might."""

    name = "need-batch"

    def apply(self, ctx, op):
        int(functions.argument_types(functions.select(op))[0].shape[0])


@pytest.fixture(scope="module")
def program():
    program = mixr.compile(layer(), "cpu")
    assert ranges_of(program)["length"].high is None, "it would compile for each length"
    return program


def test_one_compile_serves_every_shape_and_saves(device, compiles, tmp_path, capsys):
    program = device.compile(model := layer(), precision="fp16")
    assert not compiles
    for shape in (2, 5, 32), (1, 1, 32), (3, 47, 32):
        check_call(program, model, draw(*shape), bound=3e-3)
    assert program.kernels and program.workspace_bytes == plan_of(program).workspace_bytes > 0
    program.save(tmp_path / "m.mixr")
    loaded = mixr.load(tmp_path / "m.mixr")
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    if not device.simulate:
        np.testing.assert_array_equal(loaded(x := draw(4, 9, 32)), program(x))
    assert compiles == [["batch", "length"]] and not capsys.readouterr().err


def test_inputs_and_outputs_are_described(program):
    (x,), (y,) = program.inputs, program.outputs
    assert (x.name, x.dtype, x.shape) == ("x", np.float32, ("batch", "length", 32))
    assert (y.shape, y.strides) == (x.shape, ("32*length", 32, 1))
    (y,) = program.infer_outputs((2, 7, 32))
    assert (y.shape, y.strides) == ((2, 7, 32), (224, 32, 1))
    for wrong in [(2, 7)], [(2, -1, 32)], [7], []:
        with pytest.raises(mixr.Error, match="input"):
            program.infer_outputs(*wrong)

    static = mixr.compile(negation(), "cpu", shapes={"x": (2, 3)})
    assert static.outputs == static.infer_outputs((2, 3)) and static.inputs[0].shape == (2, 3)
    assert ranges_of(static) == {}
    with pytest.raises(mixr.Error, match=r"must have shape \(2, 3\)"):
        static.infer_outputs((2, 4))


def test_the_latest_call_is_what_verify_sees(program):
    program(draw(3, 7, 32))
    assert plan_of(program).arguments[0].shape == (3, 7, 32)
    assert mixr.verify(program, [draw(3, 7, 32)]).passed


def test_the_roofline_is_that_of_the_bound_sizes():
    def build(g):
        x = g.op("concat", g.argument((PAST, 32), f32), g.argument((S, 32), f32), axis=0)
        return g.op("reduce_sum", g.op("neg", x), axes=[1])

    program = compile_open(build)
    for past, length in (0, 1), (500, 3):
        bound = bind_sizes(program, {"past": past, "S": length})
        (launch,), rows = plan_of(bound).launches, past + length
        assert launch.bytes == 4 * 33 * rows and 2 * 32 * rows <= launch.operations <= 3 * 32 * rows


def test_threads_call_with_different_shapes(program):
    inputs = [draw(1 + i % 3, 1 + 37 * i, 32) for i in range(12)]
    expected = [peer(layer(), {"x": x}) for x in inputs]

    def call_all(seed):
        for i in np.random.default_rng(seed).integers(len(inputs), size=100):
            assert_near(program(inputs[i]), expected[i])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call_all, range(4)))


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_shapes(program):
    def call_each(lengths):
        for length in lengths:
            program(x[:, :length])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    x, lengths = draw(1, 1300, 32), np.random.default_rng(0).permutation(1300) + 1
    tracemalloc.start()
    try:
        assert -call_each([1300, *lengths[:300]]) + call_each(lengths[300:]) < 500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["onnx", "mlir", "saved"])
def test_a_size_outside_its_range_is_refused_by_name(kind, tmp_path):
    source = negation(("B", "S"))
    if kind == "mlir":
        source = write_graph(lambda g: g.op("neg", g.argument((B, S), f32)))
    program = mixr.compile(source, "cpu", dims={"B": (2, 4), "S": (0, 8, 9)})
    if kind == "saved":
        program.save(tmp_path / "m.mixr")
        program = mixr.load(tmp_path / "m.mixr")
    assert ranges_of(program)["B"].high == 4
    for shape in (2, 9), (4, 0):
        np.testing.assert_array_equal(program(x := draw(*shape))[0], -x)
    for shape, message in ((5, 1), "B is 5 .by axis 0 .* from 2 to 4"), ((2, 10), "S is 10"):
        with pytest.raises(mixr.Error, match=message):
            program(draw(*shape))


@pytest.mark.parametrize("kind", ["onnx", "mlir"])
def test_one_integer_fixes_an_axis(kind):
    source = negation(("B", "S"))
    if kind == "mlir":
        source = write_graph(lambda g: g.op("neg", g.argument((B, S), f32)))
    program = mixr.compile(source, "cpu", dims={"B": 3})
    assert program.inputs[0].shape == (3, "S")
    np.testing.assert_array_equal(program(x := draw(3, 5))[0], -x)
    with pytest.raises(mixr.Error, match=r"\(2, 5\)|B is 2"):
        program(draw(2, 5))
    assert mixr.compile(source, "cpu", dims={"B": 0})(draw(0, 5))[0].shape == (0, 5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dims": {"width": (1, 2)}}, "the open axes are batch, length"),
        ({"dims": [("batch", (1, 2))]}, "must be a dict"),
        ({"dims": {"batch": "4"}}, r"must be a length, \(low, high\)"),
        ({"dims": {"batch": 4}, "shapes": {"x": (3, 3)}}, "batch is 3"),
        ({"dims": {"batch": (4, 1)}}, "in order"),
        ({"dims": {"batch": (1, 2.5)}}, "range of 'batch'"),
        ({"dims": {"batch": (1, 2)}, "shapes": {"x": (3, 3)}}, "batch is 3"),
    ],
)
def test_wrong_ranges_are_refused(options, message):
    with pytest.raises(mixr.Error, match=message):
        mixr.compile(negation(), "cpu", **options)


@pytest.mark.slow
def test_shapes_may_fix_only_some_inputs(compiles):
    def build(g):
        return g.op("concat", g.argument((B, PAST), f32), g.argument((B, S), f32), axis=1)

    net = Net()
    model = net.model(
        net.Concat(net.input("arg0", ["B", "past"]), net.input("arg1", ["B", "S"]), axis=1)
    )
    for source in model, write_graph(build):
        program = mixr.compile(source, "cpu", shapes={"arg1": (2, 1)})
        for past in 0, 1, 6:
            check_call(program, model, draw(2, past), draw(2, 1))
        assert program.outputs[0].shape == (2, "past + 1")
        with pytest.raises(mixr.Error, match="'arg1' must have shape"):
            program(draw(2, 1), draw(2, 2))
    assert compiles == [["past"]] * 2


@pytest.mark.parametrize("kind", ["onnx", "mlir"])
def test_only_the_symbols_that_need_it_are_fixed(kind, compiles, capsys, tmp_path):
    source = negation(("B", "S"))
    if kind == "mlir":
        source = write_graph(lambda g: g.op("neg", g.argument((B, S), f32)))
    program = mixr.compile(source, "cpu", passes=NeedBatch())
    for shape in (2, 3), (2, 4), (3, 4), (2, 9):
        np.testing.assert_array_equal(program(x := draw(*shape))[0], -x)
    (line,) = capsys.readouterr().err.splitlines()
    assert compiles == [["S"]] * 2 and "each new value of B compiles again" in line
    assert program.inputs[0].shape == ("B", "S") and ranges_of(program)["B"].high == 2
    with pytest.raises(mixr.Error, match="cannot be saved: .* give shapes= that fix B"):
        program.save(tmp_path / "m.mixr")


def test_a_call_with_a_wrong_shape_costs_later_calls_nothing(compiles):
    net = Net()
    x = net.input("x", ["batch", "length"])
    model = net.model(
        net.Reshape(x, np.int64([0, 2, 3])), net.Split(x, axis=1, num_outputs=2, outputs=2)[0]
    )
    check_call(program := mixr.compile(model, "cpu"), model, draw(2, 6))
    with pytest.raises(mixr.Error, match="Reshape node"):
        program(draw(2, 7))
    check_call(program, model, draw(3, 6))
    assert len(compiles) == 1


@pytest.mark.slow
def test_static_programs_are_bounded_and_share_their_weights(compiles, monkeypatch):
    monkeypatch.setattr(specialization, "MAX_PROGRAMS", 2)
    program = mixr.compile(
        model := layer(("batch", 32)), "cpu", passes=NeedBatch(), precision="bf16"
    )
    constants, packed = set(), []
    for batch in 64, 65, 66, 65, 64:
        check_call(program, model, draw(batch, 32), bound=2e-2)
        constants |= set(map(address_of, plan_of(program).constants))
        packed += (each.memory for each in device_of(program)._packed)
    assert len(compiles) == 4 and len(constants) == 2
    assert len(set(map(address_of, packed))) == len({x.tobytes() for x in packed}) < len(packed)


@pytest.mark.quick(1)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_size_that_does_not_fit_gets_a_static_program(is_loaded, compiles, capsys, tmp_path):
    program = mixr.compile(negation(), "cpu")
    if is_loaded:
        program.save(tmp_path / "m.mixr")
        program = mixr.load(tmp_path / "m.mixr")
    for shape in (2, 3), (0, 3), (2, 0), (0, 3), (1, 1):
        np.testing.assert_array_equal(program(x := draw(*shape))[0], -x)
    (line,) = capsys.readouterr().err.splitlines()
    general, no_batch, no_length = compiles
    assert general == ["batch", "length"] and "batch is 0" in line
    assert "batch" not in no_batch and "length" not in no_length


def test_a_graph_never_runs_where_its_requirement_fails():
    module = mlir.parse(write_graph(lambda g: g.op("neg", g.argument((S,), f32))))
    dims.add_requirements(functions.select(module), [200 - S])
    program = mixr.compile(mlir.text_of(module), "cpu")
    assert program(draw(200))[0].shape == (200,)
    with pytest.raises(mixr.Error, match="S = 201") as caught:
        program(draw(201))
    assert not isinstance(caught.value, sizes.Unfit)


@pytest.mark.slow
def test_axes_of_one_name_may_differ(compiles):
    net = Net()
    a, b = net.input("a", ["n", 4]), net.input("b", ["n", 4])
    program = mixr.compile(model := net.model(net.Neg(a), net.Relu(b)), "cpu")
    for first, second in (2, 3), (5, 1), (7, 4):
        check_call(program, model, draw(first, 4), draw(second, 4))
    assert compiles == [["n", "n_2"]]

    program = mixr.compile(model := net.model(net.Add(a, b)), "cpu")
    check_call(program, model, draw(3, 4), draw(1, 4))
    with pytest.raises(mixr.Error, match="Add node"):
        program(draw(3, 4), draw(2, 4))


@pytest.mark.slow
def test_values_that_decide_a_shape_leave_the_other_axes_open(compiles):
    net = Net()
    model = net.model(net.Expand(net.input("x", ["batch", 1]), net.input("n", [2], np.int64)))
    program = mixr.compile(model, "cpu")
    for batch, repeats in (2, 3), (5, 3), (5, 2), (2, 3):
        check_call(program, model, draw(batch, 1), np.int64([1, repeats]))
    assert compiles == [["batch"]] * 2
    with pytest.raises(mixr.Error, match="the values of n decide its shapes"):
        program.infer_outputs((2, 1), (2,))


def test_the_disk_cache_serves_a_symbolic_compile(compiles, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXR_CACHE", str(tmp_path))
    for _ in range(2):
        check_call(mixr.compile(negation(), "cpu"), negation(), draw(2, 3))
    assert len(compiles) == 1


def test_a_static_program_keeps_the_format_that_earlier_releases_read(tmp_path):
    g = Graph()
    mixr.compile(g.text(g.neg(g.argument((3,), f32))), "cpu").save(tmp_path / "m.mixr")
    new, old = (
        json.loads(zipfile.Path(path, "program.json").read_text())
        for path in (tmp_path / "m.mixr", ROOT / "tests/stored/format-3.mixr")
    )
    assert (new["format"], new.keys()) == (3, old.keys())
    assert new["launches"][0].keys() == old["launches"][0].keys()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: m["sizes"].append(["symbol", "import os", False]),
        lambda m: m["sizes"].append(["sum", ["1", 1]]),
        lambda m: m["sizes"].append(["floordiv", 0, 10**6]),
        lambda m: m["sizes"].extend([["symbol", "z", False], ["sum", [1, len(m["sizes"])]]]),
        lambda m: m["ranges"].pop("batch"),
        lambda m: m["ranges"].update(batch=[9, 1, None]),
        lambda m: m["launches"][0].update(blocks={"size": -1}),
        lambda m: m["launches"][0].update(threads=m["results"][0]["size"]),
        lambda m: m["results"][0].update(size=m["results"][0]["shape"][0]),
        lambda m: [x.update(offset=64) for x in m["launches"][-1]["arguments"]],
    ],
)
def test_a_damaged_plan_with_symbols_is_refused(spoil, program, tmp_path):
    program.save(tmp_path / "whole.mixr")
    with zipfile.ZipFile(tmp_path / "whole.mixr") as archive:
        entries = {
            name: archive.read(name) for name in archive.namelist() if name != saved.CHECKSUM
        }
    spoil(manifest := json.loads(entries["program.json"]))
    with zipfile.ZipFile(tmp_path / "m.mixr", "w") as archive:
        for name, data in (entries | {"program.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
        archive.writestr(saved.CHECKSUM, saved.compute_checksum(archive))
    with pytest.raises(mixr.Error, match="damaged"):
        mixr.load(tmp_path / "m.mixr")


def test_an_axis_of_one_that_broadcasts_leaves_the_others_open(compiles):
    net = Net()
    model = net.model(net.Add(net.input("x", ("a", "b")), net.input("y", ("c", "d"))))
    program = mixr.compile(model, "cpu")
    for n in range(2, 7):
        check_call(program, model, draw(3, n), draw(1, n))
    assert len(compiles) == 2


def test_a_saved_model_refuses_an_empty_axis_that_its_import_folded(tmp_path):
    net = Net()
    x = net.input("x", ("n",))
    count = net.Cast(net.Max(net.Shape(x), np.int64([1])), to=1)
    model = net.model(net.Div(net.ReduceSum(x), count))
    (program := mixr.compile(model, "cpu")).save(tmp_path / "mean.mixr")
    check_call(program, model, draw(0))
    with pytest.raises(mixr.Error, match="imported for n of 1 or more"):
        mixr.load(tmp_path / "mean.mixr")(draw(0))


@pytest.mark.parametrize("factor, n", [(0.3, 50), (0.42, 150)])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil"])
def test_a_negative_length_times_a_float_rounds_as_the_float_does(factor, n, rounding):
    net = Net()
    negative = net.Cast(net.Neg(net.Shape(net.input("x", ("n",)))), to=1)
    model = net.model(net.Cast(getattr(net, rounding)(net.Mul(negative, factor)), to=7))
    (expected,) = peer(model, {"x": draw(n)})
    assert mixr.compile(model, "cpu")(draw(n))[0] == expected


def test_arithmetic_on_a_length_wraps():
    net = Net()
    length = net.Cast(net.Shape(net.input("x", ("n",))), to=6)
    model = net.model(net.Div(net.Mul(length, np.int32(1103515245)), np.int32(65536)))
    assert mixr.compile(model, "cpu")(draw(2))[0] == -31859

"""An ONNX model is imported once with its axes open, and is right at every size that it admits."""

import itertools

import numpy as np
import pytest
from nets import Net, assert_near, peer
from onnx import TensorProto, helper, numpy_helper
from open_models import OpenImport, compare_with_static
from plans import fuse, spell_kinds
from random_onnx.recipes import make_graph

from mixr.algebra.hints import SizeRange
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.sizes import NeedsStatic, substitute, symbol
from mixr.dialects import functions
from mixr.frontend.builder.refinement import OpenAxes
from mixr.frontend.onnx import Model, find_open_shapes, name_dims
from mixr.runtime.symbolic import ranges_of
from mixr.schedules.common.bands import find_visible_band

FLOAT, INT64, END = TensorProto.FLOAT, TensorProto.INT64, 2**63 - 1
N, S, PAST = symbol("n"), symbol("s"), symbol("past", may_be_zero=True)


def length_of(net, x, axis):
    return net.Gather(net.Shape(x), np.int64(axis))


def as_list(net, *items):
    parts = (net.Unsqueeze(x, [0]) if isinstance(x, str) else [x] for x in items)
    return net.Concat(*parts, axis=0)


def make_inputs(model, **lengths):
    random, inputs = np.random.default_rng(0), {}
    for each in Model(model).inputs:
        numbers = random.standard_normal([lengths.get(n, n) for n in each.shape])
        inputs[each.name] = (numbers if each.dtype.is_float else numbers > -1).astype(
            each.dtype.numpy
        )
    return inputs


def check(model, *calls, ranges=None):
    imported = OpenImport(model, ranges)
    for lengths in calls:
        inputs = make_inputs(model, **lengths)
        assert_near(imported.run(inputs), peer(model, inputs))
    return imported


def scale_length(net, x, op_type, factor, rounding):
    """Return ones, as many as a chain of floats makes of the length of `x`."""
    scaled = getattr(net, op_type)(net.Cast(length_of(net, x, 2), to=FLOAT), factor)
    length = net.Cast(getattr(net, rounding)(scaled), to=INT64)
    return net.Expand(1.0, as_list(net, net.Add(length, np.int64(1))))


def pad_to_multiple(net, x):
    missing = net.Mod(net.Neg(length_of(net, x, 2)), np.int64(4))
    padded = net.Pad(x, as_list(net, 0, 0, 0, 0, 0, missing))
    return net.Reshape(padded, [0, 2, -1, 4])


def choose_branch(net, x, condition):
    def build(op_type):
        node, result = (
            helper.make_node(op_type, [x], [op_type]),
            helper.make_empty_tensor_value_info(op_type),
        )
        return helper.make_graph([node], op_type, [], [result])

    return net.If(condition, then_branch=build("Neg"), else_branch=build("Abs"))


def count_from(net, x, start, step, to=INT64):
    ends = (net.Cast(n, to=to) for n in (start, length_of(net, x, 2), step))
    return net.Range(*ends)


def pool(op_type, **attributes):
    return lambda net, x: getattr(net, op_type)(x, **attributes)


def cut(start, end, step=1):
    return lambda net, x: net.Slice(x, [start], [end], [2], [step])


# Each takes an input of shape (n, 2, s), and serves every s from this one on.
CASES = {
    "last": (1, lambda net, x: net.Gather(x, np.int64(-1), axis=2)),
    "last by size": (1, lambda net, x: net.Gather(x, net.Sub(length_of(net, x, 2), np.int64(1)), axis=2)),
    "both ends": (2, lambda net, x: net.Gather(x, [1, -1, 0], axis=2)),
    "tail": (2, cut(1, END)),
    "head": (2, cut(0, -1)),
    "last three": (3, cut(-3, END)),
    "window": (1, cut(-10, END)),
    "truncation": (1, cut(0, 10)),
    "strided": (2, cut(1, END, 3)),
    "flip": (1, cut(-1, -END, -1)),
    "strided flip": (1, cut(END, -12, -2)),
    "halves": (2, lambda net, x: net.Split(x, axis=2, num_outputs=2, outputs=2)[1]),
    "reflect": (3, lambda net, x: net.Pad(x, [0, 0, 2, 0, 0, 1], mode="reflect")),
    "edge": (1, lambda net, x: net.Pad(x, [1, 0, 2, 0, 0, 3], mode="edge")),
    "wrap": (3, lambda net, x: net.Pad(x, [0, 0, 2, 0, 0, 3], mode="wrap")),
    "crop": (2, lambda net, x: net.Pad(x, [0, 0, -2, 0, 0, 1])),
    "pad to a multiple": (1, pad_to_multiple),
    "max pool": (1, pool("MaxPool", kernel_shape=[3], strides=[2], pads=[1, 1])),
    "max pool, ceil": (2, pool("MaxPool", kernel_shape=[3], strides=[2], ceil_mode=1)),
    "max pool, same": (1, pool("MaxPool", kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER")),
    "arg max pool": (2, lambda net, x: net.MaxPool(x, kernel_shape=[2], outputs=2)[1]),
    "mean pool": (2, pool("AveragePool", kernel_shape=[2], strides=[2])),
    "mean pool, same": (1, pool("AveragePool", kernel_shape=[4], strides=[3], auto_pad="SAME_UPPER")),
    "mean pool, dilated": (3, pool("AveragePool", kernel_shape=[3], dilations=[2], pads=[1, 1])),
    "mean pool, ceil": (
        1, pool("AveragePool", kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1, count_include_pad=1),
    ),
    "same": (1, lambda net, x: net.Conv(x, net.weight(3, 2, 3), strides=[2], auto_pad="SAME_UPPER")),
    "transposed": (1, lambda net, x: net.ConvTranspose(x, net.weight(2, 3, 3), strides=[2], pads=[1, 0])),
    "resize by scales": (1, lambda net, x: net.Resize(x, "", [1.0, 1.0, 1.5])),
    "resize by sizes": (
        1, lambda net, x: net.Resize(x, "", "", net.Mul(net.Shape(x), [1, 1, 3]), mode="linear"),
    ),
    "times 1.5": (1, lambda net, x: scale_length(net, x, "Mul", 1.5, "Floor")),
    "times 0.7": (1, lambda net, x: scale_length(net, x, "Mul", 0.7, "Floor")),
    "over 3": (1, lambda net, x: scale_length(net, x, "Div", 3.0, "Ceil")),
    "root": (1, lambda net, x: net.Div(x, net.Sqrt(net.Cast(net.Size(x), to=FLOAT)))),
    "shape": (1, lambda net, x: net.Max(net.Shape(x), net.ReduceProd(net.Shape(x, end=2)))),
    "choice": (1, lambda net, x: net.Where(net.Equal(net.Shape(x), [1, 2, 5]), [7, 8, 9], net.Shape(x))),
    "tile": (1, lambda net, x: net.Tile(x, net.Shape(x))),
    "range": (3, lambda net, x: count_from(net, x, np.int64(2), np.int64(3))),
    "float range": (1, lambda net, x: count_from(net, x, 0.0, 0.5, FLOAT)),
    "triangle": (1, lambda net, x: net.Trilu(net.Transpose(x, perm=[1, 0, 2]), length_of(net, x, 0))),
    "count": (1, lambda net, x: net.CumSum(net.Expand(1.0, net.Shape(x)), np.int64(2), exclusive=1)),
    "count down": (1, lambda net, x: net.CumSum(net.Expand([1], net.Shape(x)), np.int64(2), reverse=1)),
    "arg max": (1, lambda net, x: net.ArgMax(x, axis=2)),
    "top k": (1, lambda net, x: net.TopK(x, net.Min(net.Shape(x, start=2), [4]), outputs=2)[0]),
    "one hot": (1, lambda net, x: net.OneHot([0, -1], length_of(net, x, 2), [0.0, 1.0])),
    "proved branch": (1, lambda net, x: choose_branch(net, x, net.Greater(net.Size(x), np.int64(1)))),
    "typical branch": (4, lambda net, x: choose_branch(net, x, net.Less(net.Shape(x, start=2), [4]))),
}  # fmt: skip


@pytest.mark.quick(24)
@pytest.mark.parametrize("name", CASES)
def test_an_operator_serves_the_lengths_that_it_should(name):
    least, build = CASES[name]
    net = Net(opset=19)
    model = net.model(build(net, net.input("x", ["n", 2, "s"])))
    calls = ({"n": 1 + s % 2, "s": s} for s in {least, least + 1, least + 2, 10, 11, 20})
    imported = check(model, *calls)
    assert imported.shapes == {"x": (N, 2, S)} and len(imported.weights) <= 1
    assert imported.solve(make_inputs(model, n=1, s=least - 1)) is None


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("group", range(3))
def test_operators_take_their_sizes_at_run_time(group, device):
    net, cases = Net(opset=19), [*CASES.values()][group::4]
    x, least = net.input("x", ["n", 2, "s"]), max(least for least, _ in cases)
    model = net.model(*(build(net, x) for _, build in cases))
    program = device.compile(model)
    assert [each.high for each in ranges_of(program).values()] == [None, None]
    for inputs in make_inputs(model, n=1, s=least), make_inputs(model, n=3, s=21):
        assert_near(program.run(inputs).values(), peer(model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_type, rounding", [*itertools.product(["Mul", "Div"], ["Floor", "Ceil"])]
)
def test_a_chain_of_floats_folds_only_to_what_f32_gives(op_type, rounding):
    lengths, folded = np.arange(1, 400), 0
    for factor in np.float32([0.1, 0.3, 1 / 3, 0.6, 0.7, 0.9, 1.1, 1.3, 2 / 3, 3, 0.75, 2**0.5]):
        net = Net()
        try:
            x = net.input("x", [1, 1, "s"])
            imported = OpenImport(net.model(scale_length(net, x, op_type, factor, rounding)))
        except NeedsStatic:
            continue
        (size,), folded = imported.function.function_type.outputs.data[0].shape, folded + 1
        scaled = np.float32(lengths) * factor if op_type == "Mul" else np.float32(lengths) / factor
        for s, expected in zip(lengths.tolist(), getattr(np, rounding.lower())(scaled) + 1):
            if imported.solve({"x": np.empty((1, 1, s))}):
                assert substitute(size, {"s": s}) == expected, (factor, s)
    assert folded >= 6


def test_symbols_are_named_after_their_axes():
    net = Net()
    past, x = net.input("cache", ["min", "t", 4]), net.input("x", ["min", "a + 1", 4])
    model = Model(net.model(net.Concat(past, x, axis=1), net.input("y", [None, "?", "?"])))
    assert [*name_dims(model).values()] == ["dim_min", "t", "a_1", "y_0", "y_1", "y_2"]
    shapes = find_open_shapes(model, {"x": (2, 3, 4)})
    assert shapes["cache"] == (2, symbol("t", may_be_zero=True), 4) and shapes["x"] == (2, 3, 4)


def make_decoder(total="total", spelling="table", heads=2, depth=64):
    """One attention with a cache, a padding mask, a table of positions and a causal mask."""
    net, width = Net(opset=23), heads * depth
    x, mask = net.input("x", ["n", "s", width]), net.input("mask", ["n", total], np.int64)
    cache = [net.input(name, ["n", heads, "past", depth]) for name in ("keys", "values")]
    start, length = length_of(net, cache[0], 2), length_of(net, x, 1)
    end, zero, one = net.Add(start, length), np.int64(0), np.int64(1)
    x = net.Add(x, net.Gather(net.weight(512, width), net.Range(start, end, one)))
    projected = (
        net.Reshape(net.MatMul(x, net.weight(width, width)), [0, 0, heads, -1]) for _ in "qkv"
    )
    q, k, v = (net.Transpose(each, perm=[0, 2, 1, 3]) for each in projected)
    padding = net.Unsqueeze(net.Cast(mask, to=TensorProto.BOOL), [1, 2])
    if spelling == "operator":
        padding = net.Expand(padding, as_list(net, 1, 1, length, 1))
        return net.model(*net.Attention(q, k, v, padding, *cache, is_causal=1, outputs=3))
    k, v = (net.Concat(old, new, axis=2) for old, new in zip(cache, (k, v)))
    if spelling == "table":
        table = np.tril(np.ones((512, 512), bool))
        causal = net.Slice(table, as_list(net, start, 0), as_list(net, end, end))
    elif spelling == "triangle":
        true = numpy_helper.from_array(np.ones(1, bool))
        causal = net.Trilu(
            net.ConstantOfShape(as_list(net, length, end), value=true), start, upper=0
        )
    else:
        causal = net.LessOrEqual(
            net.Range(zero, end, one), net.Unsqueeze(net.Range(start, end, one), [1])
        )
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), 0.125)
    weights = net.Softmax(net.Where(net.And(causal, padding), scores, -1e30))
    return net.model(net.MatMul(weights, v), k, v)


def make_step(n, past, s, heads=2):
    inputs = make_inputs(make_decoder(heads=heads), n=n, past=past, s=s, total=past + s)
    inputs["mask"][:, 0] = 1
    return inputs


@pytest.mark.parametrize(
    "total, spelling",
    [("total", "table"), ("past + 1", "triangle"), ("s", "range"), ("total", "operator")],
)
def test_a_decoder_serves_its_first_step_and_the_later_ones(total, spelling):
    imported = OpenImport(model := make_decoder(total, spelling))
    assert imported.shapes["mask"] == (N, PAST + S)
    assert imported.requirements == (512 - PAST - S,)
    assert sorted(x.size for x in imported.weights)[-2:] == [3 * 128 * 128, 512 * 128]
    assert "gather" not in imported.kinds
    for inputs in make_step(1, 0, 5), make_step(2, 7, 1), make_step(2, 3, 4):
        assert_near(imported.run(inputs), peer(model, inputs))


@pytest.mark.parametrize("spelling", ["table", "triangle", "range", "operator"])
def test_a_causal_mask_with_a_past_still_hides_blocks(spelling):
    specs = fuse(functions.top_module(OpenImport(make_decoder(spelling=spelling)).function))
    (attention,) = (spec for spec in specs if isinstance(spec, Attention))
    assert spell_kinds(specs).count("C") == 1
    assert find_visible_band(attention, 128, 128).hidden_after


@pytest.mark.parametrize("before, is_folded", [(1, True), (2, False)])
def test_a_search_for_packed_sequences_folds_where_positions_only_count(before, is_folded):
    net = Net()
    x = net.input("x", ["n", 2, "s"])
    positions = count_from(net, x, np.int64(0), np.int64(1))
    joined = net.Concat(net.Sub(net.Slice(positions, [0], [1]), [before]), positions, axis=0)
    steps = net.Sub(net.Slice(joined, [1], [END]), net.Slice(joined, [0], [-1]))
    numbers = net.CumSum(net.Cast(net.Not(net.Equal(steps, [1])), to=INT64), np.int64(0))
    imported = check(net.model(numbers), dict(n=1, s=1), dict(n=1, s=4))
    assert ("prefix_scan_sum" not in imported.kinds) == is_folded


@pytest.mark.slow
def test_one_program_generates_with_its_cache_fed_back(device):
    program = device.compile(model := make_decoder(heads=1))
    assert ranges_of(program)["past"].low == 0
    cache = [np.zeros((2, 1, 0, 64), np.float32)] * 2
    for new in 5, 1, 1:
        inputs = make_step(2, cache[0].shape[2], new, heads=1) | dict(
            zip(("keys", "values"), cache)
        )
        _, *cache = outputs = list(program.run(inputs).values())
        assert_near(outputs, peer(model, inputs), 1e-4)


def test_an_assignment_to_a_slice_needs_no_scatter():
    net = Net()
    x, y = net.input("x", ["n", "s"]), net.input("y", ["n", "t"])
    rows, columns = (net.Range(np.int64(0), length_of(net, y, i), np.int64(1)) for i in (0, 1))
    grids = net.Unsqueeze(rows, [1]), net.Add(columns, np.int64(1))
    indices = net.Concat(*(net.Unsqueeze(net.Expand(g, net.Shape(y)), [2]) for g in grids), axis=2)
    imported = check(
        net.model(net.ScatterND(x, indices, y)), dict(n=2, s=5, t=3), dict(n=1, s=2, t=1)
    )
    assert "scatter_none" not in imported.kinds and imported.requirements == (S - symbol("t") - 1,)


def test_unnamed_axes_are_unified_in_two_imports(monkeypatch):
    net, imports = Net(), []
    total = net.input("x", [None, None])
    for i in range(20):
        total = net.Add(total, net.input(f"y{i}", [None, None]))
    begin = OpenAxes.begin_import
    monkeypatch.setattr(OpenAxes, "begin_import", lambda axes: imports.append(1) or begin(axes))
    assert set(OpenImport(net.model(total)).shapes.values()) == {(symbol("x_0"), symbol("x_1"))}
    assert len(imports) == 2


def make_unet(levels=2, padded=False):
    net = Net()

    def descend(x, level):
        x = net.Relu(net.Conv(x, net.weight(16, 16, 3, 3) / 3, pads=[1] * 4))
        if level == levels:
            return x
        low = descend(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), level + 1)
        up = net.Resize(low, "", [1.0, 1.0, 2.0, 2.0])
        if padded:
            missing = net.Sub(net.Shape(x), net.Shape(up))
            half = net.Div(missing, np.int64(2))
            up = net.Pad(up, net.Concat(half, net.Sub(missing, half), axis=0))
        return net.Conv(net.Concat(up, x, axis=1), net.weight(16, 32, 1, 1))

    return net.model(descend(net.input("x", ["n", 16, "h", "w"]), 0))


def test_the_sides_of_a_unet_become_multiples_and_their_ranges_follow():
    calls = dict(n=1, h=12, w=4), dict(n=2, h=20, w=8)
    imported = check(make_unet(), *calls, ranges={"h": SizeRange(10, 64, 130)})
    assert imported.shapes["x"] == (N, 16, 4 * symbol("h_by_4"), 4 * symbol("w_by_4"))
    assert imported.ranges["h_by_4"] == SizeRange(3, 16, 32)
    assert imported.ranges["w_by_4"] == SizeRange(1, 56, None)


def test_windows_of_a_flattened_batch_make_only_the_length_a_multiple():
    net = Net()
    imported = check(
        net.model(net.Reshape(net.input("x", ["n", "s", 3]), [-1, 8, 3])), dict(n=1, s=16)
    )
    assert imported.shapes["x"] == (N, 8 * symbol("s_by_8"), 3)


def test_a_unet_that_pads_takes_any_sides():
    check(make_unet(padded=True), dict(n=1, h=13, w=6), dict(n=1, h=7, w=8))


def test_the_range_of_a_total_bounds_its_parts():
    imported = OpenImport(make_decoder(), {"total": SizeRange(1, 40, 100), "n": SizeRange(1, 2, 4)})
    assert imported.ranges == {
        "n": SizeRange(1, 2, 4),
        "s": SizeRange(1, 20, 100),
        "past": SizeRange(0, 20, 99),
    }
    assert imported.requirements == (100 - PAST - S,)


@pytest.mark.parametrize(
    "build, shapes",
    [
        (
            lambda net, x, y: net.Add(net.Slice(x, [0], [20]), net.weight(20)),
            [symbol("a"), symbol("b")],
        ),
        (lambda net, x, y: net.Add(x, net.weight(20)), [20, symbol("b")]),
        (
            lambda net, x, y: net.Add(net.Tile(x, [2]), net.Tile(y, [3])),
            [k * symbol("b_by_2") for k in (3, 2)],
        ),
        (lambda net, x, y: net.Add(net.Slice(x, [2], [END]), y), [symbol("b") + 2, symbol("b")]),
    ],
)
def test_an_equation_of_lengths_is_solved(build, shapes):
    net = Net()
    imported = OpenImport(net.model(build(net, net.input("x", ["a"]), net.input("y", ["b"]))))
    assert [*imported.shapes.values()] == [(n,) for n in shapes]


def test_the_node_that_needs_a_static_size_is_named_with_the_callers_symbols():
    net = Net()
    x = net.Reshape(net.input("x", ["n", "s"]), [0, -1, 4])
    side = net.Cast(net.Sqrt(net.Cast(length_of(net, x, 1), to=FLOAT)), to=INT64)
    with pytest.raises(NeedsStatic, match="Reshape node .*static size") as raised:
        OpenImport(net.model(net.Reshape(x, as_list(net, 0, side, side, 4))))
    assert "s" in raised.value.symbols and raised.value.symbols <= {"n", "s"}


@pytest.mark.quick(1)
@pytest.mark.seeds(4, 80)
def test_random_graphs_with_open_axes_agree_with_their_static_imports(seed):
    compared = 0
    for number in range(10 * seed, 10 * seed + 10):
        graph, random = make_graph(number), np.random.default_rng(number)
        imported, calls = compare_with_static(graph.model(), graph.sources("input"), random)
        compared += calls if imported.ranges else 0
    assert compared >= 8

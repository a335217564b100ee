"""A session gives what onnxruntime gives when the states are fed back, and never copies a cache."""

import numpy as np
import pytest
from nets import Net, assert_near, peer
from onnx import TensorProto
from programs import CPU
from test_open_onnx import as_list, length_of, make_decoder

import mixr
from mixr.runtime.program import plan_of

END = 2**63 - 1


def draw(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def compare_steps(model, session, states, steps):
    """Run each step in the session, and in onnxruntime with the states, which are its last outputs."""
    for feeds in steps:
        expected = peer(model, feeds | states)
        assert_near(session.run(feeds).values(), expected[: -len(states)], 1e-4)
        states = dict(zip(states, expected[-len(states) :]))


def name_pairs(model, *inputs):
    return dict(zip(inputs, (each.name for each in model.graph.output[-len(inputs) :])))


def assert_in_place(session):
    """Check that a step for one token holds nothing as large as a cache, beside the caches."""
    steps = session._steps
    plan = plan_of(steps.find(dict.fromkeys(steps.ranges, 1)))
    smallest = min(result.bytes for result in plan.results if result.overwrites is not None)
    assert all(x.bytes < smallest // 2 for x in plan.allocations if x.space != "result")
    assert all(x.bytes < smallest // 2 for x in plan.launches if "scatter" in x.kernel)


def list_masked_steps(batch, counts, width):
    """The last sequence of the batch is padded on the left."""
    for total, count in zip(np.cumsum(counts), counts):
        mask = np.ones((batch, total), np.int64)
        mask[-1, 0] = batch == 1
        yield {"x": draw(batch, count, width) + np.float32(total / 9), "mask": mask}


@pytest.mark.quick(1)
@pytest.mark.parametrize("spelling", ["table", "triangle", "range", "operator"])
@pytest.mark.sampled
def test_a_cache_that_grows_by_concat(spelling, device):
    model = make_decoder(spelling=spelling, depth=16)
    session = device.compile(model).session(capacity=40, pairs=name_pairs(model, "keys", "values"))
    empty = dict.fromkeys(("keys", "values"), np.zeros((1, 2, 0, 16), np.float32))
    compare_steps(model, session, empty, list_masked_steps(1, [5, 1, 1, 32, 1], 32))
    assert_in_place(session)


@pytest.mark.slow
def test_a_reset_session_takes_another_batch_and_a_saved_program_has_sessions(tmp_path):
    model = make_decoder(spelling="range", depth=16)
    CPU.compile(model).save(tmp_path / "m.mixr")
    program = mixr.load(tmp_path / "m.mixr")
    session = program.session(capacity=16, pairs=name_pairs(model, "keys", "values"))
    for batch in 1, 3:
        empty = dict.fromkeys(("keys", "values"), np.zeros((batch, 2, 0, 16), np.float32))
        compare_steps(model, session, empty, list_masked_steps(batch, [4, 1, 1], 32))
        with pytest.raises(mixr.Error, match="reset the session first"):
            session.run({"x": draw(2, 1, 32), "mask": np.ones((2, 7), np.int64)})
        session.reset()


def make_grouped_decoder(has_mask):
    """With a mask, it derives its lengths from that, as onnxruntime-genai's models do."""
    net = Net()
    x = net.input("x", ["n", "s", 128])
    cache = [net.input(name, ["n", 2, "past", 16]) for name in ("keys", "values")]
    if has_mask:
        mask = net.input("mask", ["n", "total"], np.int64)
        last = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=TensorProto.INT32)
        total = net.Cast(length_of(net, mask, 1), to=TensorProto.INT32)
    else:
        last, total = net.input("last", ["n"], np.int32), net.input("total", [], np.int32)
    angles = np.arange(64, dtype=np.float32)[:, None] / np.arange(1, 9, dtype=np.float32)
    given = x, "", "", *cache, last, total, np.cos(angles), np.sin(angles)
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    return net.model(*net.GroupQueryAttention(*given, outputs=3, **settings))


@pytest.mark.quick(1)
@pytest.mark.parametrize("has_mask", [True, False])
def test_the_cache_of_a_group_query_attention(has_mask, device):
    model = make_grouped_decoder(has_mask)
    session = device.compile(model).session(capacity=24, pairs=name_pairs(model, "keys", "values"))

    def make_step(count, total):
        lengths = {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        given = {"mask": np.ones((1, total), np.int64)} if has_mask else lengths
        return {"x": draw(1, count, 128) + np.float32(total / 9), **given}

    empty = dict.fromkeys(("keys", "values"), np.zeros((1, 2, 0, 16), np.float32))
    compare_steps(model, session, empty, map(make_step, [22, 1, 1], [22, 23, 24]))
    assert_in_place(session)
    with pytest.raises(mixr.Error, match="the cache is full"):
        session.run(make_step(1, 25))


@pytest.mark.parametrize("length", ["capacity", 12])
def test_a_tensor_scatter_writes_each_sequence_at_its_own_position(length):
    net = Net(opset=24)
    cache, rows = net.input("cache", ["n", 2, length, 8]), net.input("rows", ["n", 2, 1, 8])
    new = net.TensorScatter(cache, rows, net.input("at", ["n"], np.int64))
    program = CPU.compile(model := net.model(net.ReduceSum(net.Mul(new, new), [3]), new))
    session = program.session(capacity=12, pairs={"cache": new})
    steps = [{"rows": draw(2, 2, 1, 8) + i, "at": np.array([i, 9 + i])} for i in range(4)]
    compare_steps(model, session, {"cache": np.zeros((2, 2, 12, 8), np.float32)}, steps[:3])
    with pytest.raises(mixr.Error, match="the cache is full: this call writes 1 past"):
        session.run(steps[3])
    with pytest.raises(mixr.Error, match="reset the session"):
        session.run(steps[0])
    session.reset()
    compare_steps(model, session, {"cache": np.zeros((2, 2, 12, 8), np.float32)}, steps[1:2])
    if length == 12:
        with pytest.raises(mixr.Error, match="capacity cannot be 13"):
            program.session(capacity=13, pairs={"cache": new})


def make_log(use):
    """Return a model that appends rows to a state, and makes some use of all the rows so far."""
    net = Net()
    rows = net.Concat(net.input("log", [2, "past", 4]), net.input("x", [2, "s", 4]), axis=1)
    used = use(net, rows)
    return net.model(*(used if isinstance(used, tuple) else (used, rows)))


def spell_softmax(net, rows):
    powers = net.Exp(net.Sub(rows, net.ReduceMax(rows, [1])))
    weights = net.Div(powers, net.ReduceSum(powers, [1]))
    return net.MatMul(net.Transpose(weights, perm=[0, 2, 1]), net.Log(net.Abs(rows)))


def keep_window(net, rows):
    return net.ReduceSum(rows, [1]), net.Slice(rows, [-10], [END], [1])


USES = {
    "all": lambda net, x: net.Exp(x),
    "sum": lambda net, x: net.ReduceSum(net.Log(net.Abs(x)), [1]),
    "mean": lambda net, x: net.ReduceMean(net.Exp(x), [1, 2]),
    "least": lambda net, x: net.ReduceMin(net.Abs(x), [1]),
    "softmax": spell_softmax,
    "last": lambda net, x: net.Gather(x, [-1, 0], axis=1),
    "tail": lambda net, x: net.Slice(x, [-3], [END], [1]),
    "reverse": lambda net, x: net.Slice(x, [-1], [-END], [1], [-1]),
    "every_other": lambda net, x: net.Slice(x, [0], [END], [1], [2]),
    "flatten": lambda net, x: net.Reshape(x, [-1]),
    "pad": lambda net, x: net.Pad(x, [0, 2, 1, 0, 1, 0], 7.0),
    "twice": lambda net, x: net.Concat(net.Exp(x), x, axis=1),
    "scan_back": lambda net, x: net.CumSum(net.Exp(x), np.int64(1), reverse=1),
    "pairs": lambda net, x: net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))),
    "length": lambda net, x: net.Cast(as_list(net, length_of(net, x, 1)), to=TensorProto.FLOAT),
    "window": keep_window,
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("use", USES)
def test_no_op_takes_in_the_free_rows_of_a_cache(use):
    model = make_log(USES[use])
    session = CPU.compile(model).session(capacity=22, pairs=name_pairs(model, "log"))
    steps = [{"x": draw(2, count, 4) + i} for i, count in enumerate([4, 2, 9, 7])]
    compare_steps(model, session, {"log": np.zeros((2, 0, 4), np.float32)}, steps)


def test_a_state_that_keeps_its_shape_needs_no_capacity_and_sessions_are_apart(device):
    net = Net()
    state = net.Add(net.Mul(net.input("past_key_values.0", [3, 5]), 0.5), net.input("x", [3, 5]))
    model = net.model(net.Neg(state), state)
    model.graph.output[1].name = "present.0"
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "present.0"
    program, feeds = device.compile(model), {"x": np.ones((3, 5), np.float32)}
    first, second = program.session(), program.session()
    assert (first.input_names, first.output_names) == (["x"], [model.graph.output[0].name])
    outputs = [each.run(feeds)[first.output_names[0]] for each in (first, first, second, first)]
    assert [each[0, 0] for each in outputs] == [-1, -1.5, -1, -1.75]


def test_a_wrong_call_is_refused_and_changes_nothing():
    model = make_log(USES["all"])
    session = CPU.compile(model).session(capacity=5, pairs=name_pairs(model, "log"))
    session.run({"x": (x := draw(2, 3, 4))})
    for feeds, message in [
        ({"x": x}, "the cache is full: this call needs 6 positions, and the capacity is 5"),
        ({"x": x[:, :2], "log": x}, "'log' is kept by the session"),
        ({}, "'x' is missing"),
        ({"x": x[:1, :2]}, r"input 'x' must have shape \(2, s, 4\)"),
        ({"x": x[:, :2].astype(np.float64)}, "input 'x' must be float32"),
    ]:
        with pytest.raises(mixr.Error, match=message):
            session.run(feeds)
    (rows,) = session.run({"x": x[:, :2]}).values()
    assert_near([rows], [np.exp(np.concatenate([x, x[:, :2]], axis=1))])


@pytest.mark.parametrize(
    "use, settings, message",
    [
        ("all", {"capacity": 0}, "capacity must be an integer from 1"),
        ("all", {"capacity": None}, "give a capacity for past"),
        ("all", {"pairs": None}, r"no input past_key_values.\* has an output present.\*"),
        ("all", {"pairs": {"log": "nope"}}, "pairs names the output 'nope'"),
        ("sum", {"pairs": "first"}, "cannot take the place of input 'log'"),
        ("top", {}, "TopK node.*cannot work along an axis that grows"),
    ],
)
def test_a_wrong_session_is_refused(use, settings, message):
    model = make_log(USES.get(use, lambda net, x: net.TopK(x, [1], axis=1, outputs=2)[0]))
    if settings.get("pairs") == "first":
        settings = {"pairs": {"log": model.graph.output[0].name}}
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(model).session(**{"capacity": 8, "pairs": name_pairs(model, "log")} | settings)

"""The inputs that `verify` draws reach every key, tail and branch, or it says what they miss."""

import numpy as np
import pytest
from mutants import graphs
from mutations import lowered
from nets import Net
from programs import Graph

import mixr


def verify_edited(case, old, new, **options):
    text = lowered(case.text, "highlevel", "cpu")
    assert old in text[: text.index("mixr.reference")]
    return mixr.verify(text.replace(old, new, 1), target="cpu", **options)


@pytest.mark.quick(2)
@pytest.mark.seeds(2, 5)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    "graph, keys, read",
    [
        (graphs.attention_of_given_lengths, 300, 16),
        (graphs.attention_of_given_lengths, 300, 299),
        (graphs.attention_with_padding, 50, 49),
        (graphs.one_query, 1025, 1024),
        (graphs.unscaled_attention, 257, 256),
    ],
)
def test_a_lost_key_is_found(graph, keys, read, dtype, seed):
    report = verify_edited(graph(dtype), f"(kv: {keys})", f"(kv: {read})", seed=seed)
    assert report.verdict == "FAIL"


def test_a_length_that_is_off_by_one_is_found():
    report = verify_edited(graphs.attention_of_given_lengths("f16"), "cmpi sgt", "cmpi sge")
    assert report.verdict == "FAIL"


def test_a_failure_on_a_later_draw_names_it():
    report = verify_edited(graphs.steps("f32"), "cmpf ogt", "cmpf oge", seed=1)
    text = repr(report)
    assert report.verdict == "FAIL" and f"fails on draw {report.as_dict()['draws']}" in text


def test_all_is_reached_in_an_attention_with_lengths():
    report = mixr.verify(graphs.attention_of_given_lengths("f16").text, target="cpu").as_dict()
    assert report["passed"] and report["draws"] > 1 and not report["unreached"]


def test_given_inputs_are_kept_and_what_they_miss_is_said():
    text = graphs.attention_of_given_lengths("f16").text
    report = mixr.verify(text, {"arg3": np.full((2, 1, 1), 15, "i4")}, target="cpu")
    assert report.passed and "284 of 300 keys (between 16 and 299)" in repr(report)


def test_a_branch_that_no_input_takes_is_said():
    g = Graph()
    report = mixr.verify(g.text(g.relu(g.exp(g.argument([64], "f32")))), target="cpu")
    (gap,) = report.as_dict()["unreached"]
    assert report.passed and (gap["op"], gap["what"]) == ("migraphx.relu", "never gives 0")


def test_scales_of_a_type_without_sign_are_drawn_positive():
    g = Graph()
    scales = g.convert(g.convert(g.argument([64], "f32"), "f8E8M0FNU"), "f32")
    assert mixr.verify(g.text(g.reduce_sum(scales, axes=[0])), target="cpu")


POSITIONS, ZERO = np.arange(100)[None], np.int64(0)
LENGTH_MASKS = {
    "clipped": lambda net, n: net.Clip(net.Sub(n, POSITIONS), ZERO, np.int64(1)),
    "a window": lambda net, n: net.Less(net.Abs(net.Sub(POSITIONS, n)), np.int64(8)),
    "subsampled": lambda net, n: net.Less(POSITIONS, net.Div(n, np.int64(4))),
    "floored": lambda net, n: net.Less(
        POSITIONS.astype("f4"), net.Floor(net.Div(net.Cast(n, to=1), 2.0))
    ),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("mask", LENGTH_MASKS)
def test_a_length_reaches_the_tail_however_it_is_spelled(mask):
    net = Net()
    kept = net.Cast(LENGTH_MASKS[mask](net, net.input("n", [1], np.int64)), to=1)
    total = net.ReduceSum(net.Mul(net.input("x", (2, 100)), kept), np.array([1]))
    case = graphs.Case(graphs.import_net(net, total))
    assert mixr.verify(case.text, target="cpu")
    assert verify_edited(case, "(r: 100)", "(r: 99)").verdict == "FAIL"


@pytest.mark.parametrize(
    "dtype, shape, old, new",
    [
        (np.int32, (4, 8), "arith.muli", "arith.andi"),
        (np.int16, (4, 8), "arith.sitofp", "arith.uitofp"),
        (np.uint8, (1,), "arith.uitofp", "arith.sitofp"),
    ],
)
def test_the_integers_of_a_model_are_not_only_flags(dtype, shape, old, new):
    net = Net()
    a, b = (net.input(name, shape, dtype) for name in "ab")
    case = graphs.Case(graphs.import_net(net, net.Mul(a, b), net.Cast(a, to=1)))
    assert verify_edited(case, old, new).verdict == "FAIL"


def test_an_index_takes_the_constant_that_it_is_compared_with():
    net = Net()
    ids = net.input("ids", (6, 1), np.int64)
    scores = net.Gather(net.input("table", [5000]), ids)
    case = graphs.Case(graphs.import_net(net, net.Where(net.Equal(ids, -100), 0.0, scores)))
    assert not mixr.verify(case.text, target="cpu").as_dict()["unreached"]
    assert verify_edited(case, "constant -100", "constant -101").verdict == "FAIL"

"""`mixr.verify` of programs with open axes: the sizes that it chooses, and the faults that those find."""

from dataclasses import replace

import numpy as np
import pytest
from nets import Net
from open_sizes import PAST, B, H, S, W, compile_open, write_graph
from programs import CPU, Graph
from test_overwrites import build, cut

import mixr
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.compiler import lowering
from mixr.dtypes import f16, f32
from mixr.runtime.plan import TensorMapArgument
from mixr.runtime.symbolic import bind_sizes
from mixr.verification import size_choice
from mixr.verification.kernel_variants import list_variants
from mixr.verification.size_space import SizeSpace


def append(g):
    return g.op(
        "relu", g.op("concat", g.argument((B, PAST, 4), f32), g.argument((B, S, 4), f32), axis=1)
    )


def layer(g):
    x = g.op("softmax", g.argument((S, 32), f16), axis=1)
    return g.op("relu", g.op("dot", x, g.argument((32, 64), f16)))


def list_checked(report):
    return [tuple(each["sizes"].values()) for each in report.as_dict()["sizes"]["checked"]]


def plant(monkeypatch, change):
    """Make later compiles pass their plans through `change`."""
    read_plan = lowering.read_plan

    def read_wrongly(*arguments):
        plan, nests = read_plan(*arguments)
        return change(plan) if plan.ranges else plan, nests

    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(lowering, "read_plan", read_wrongly)


def run_at(plan, launch, values):
    """Return a plan in which one launch takes other values for the symbols."""

    def move(each):
        return tuple(sizes.substitute(n, values) for n in each)

    arguments = tuple(
        replace(x, shape=move(x.shape)) if isinstance(x, TensorMapArgument) else x
        for x in launch.arguments
    )
    wrong = replace(
        launch, blocks=move([launch.blocks])[0], sizes=move(launch.sizes), arguments=arguments
    )
    return replace(plan, launches=tuple(wrong if x is launch else x for x in plan.launches))


def test_the_least_and_the_largest_sizes_are_checked(no_compiler):
    program = compile_open(append, ranges={"B": SizeRange(1, 2, 5), "past": SizeRange(0, 4, 70)})
    no_compiler()

    report = mixr.verify(program, dims={"S": (1, 33)})

    assert report.passed and "their sizes at run time" in str(report)
    assert {(1, 0, 1), (1, 1, 1), (5, 70, 33)} <= set(list_checked(report))
    assert report.as_dict()["sizes"]["unreached_variants"] == []


def test_given_inputs_and_lengths_are_the_only_sizes():
    program = compile_open(append)
    inputs = [np.ones((2, 0, 4), "f4"), np.ones((2, 9, 4), "f4")]
    assert list_checked(mixr.verify(program, inputs)) == [(2, 0, 9)]
    assert list_checked(mixr.verify(bind_sizes(program, {"B": 2, "past": 3, "S": 4}))) == [
        (2, 3, 4)
    ]
    assert {x[::2] for x in list_checked(mixr.verify(program, dims={"B": 3, "S": 5}))} == {(3, 5)}
    with pytest.raises(mixr.Error, match="no open axis 'T'; the open axes are B, past, S"):
        mixr.verify(program, dims={"T": 3})
    with pytest.raises(mixr.Error, match="cannot take S=0: S is from 1 up"):
        mixr.verify(program, dims={"S": 0})


@pytest.mark.quick(1)
def test_a_wrong_tail_in_one_variant_is_found(device, monkeypatch):
    planted = []

    def drop_a_lone_row(plan):
        gemms = [x for x in list_variants(plan) if "contract" in x[0].launches[0].kernel]
        variant = gemms[-1][0]
        block = variant.block_sizes[-1]
        planted.extend([variant.launches[0].kernel, block])
        wrong = sizes.maximum(S - 1 + sizes.minimum((S - 1) % block, 1), 1)
        return run_at(plan, variant.launches[0], {"S": wrong})

    plant(monkeypatch, drop_a_lone_row)
    options = {"target": device.target, "simulate": device.simulate, "dims": {"S": (1, 32, 900)}}
    report = mixr.verify(write_graph(layer), **options)

    found, (name, block) = report.as_dict(), planted
    assert report.verdict == "FAIL" and found["first_wrong_kernel"]["name"] == name, report
    assert (length := found["sizes"]["shown"]["S"]) % block == 1
    assert f"at S={length}, which --dim S={length} checks alone" in str(report)
    assert "PASS at " in str(report)


def test_a_wrong_kernel_is_found_behind_updates_in_place(monkeypatch):
    g = Graph()
    x, at, row = g.argument((S, 8), "f32"), g.argument((1, 1), "si32"), g.argument((1, 8), "f32")
    x = g.concat(cut(g, g.scatter_none(x, at, row, axis=0), 0, 0, S - 1), g.neg(row), axis=0)
    text = build(g, [x, g.softmax(x, axis=1)], {0: 0})
    *_, last = CPU.compile(text, dims={"S": (3, 9)}).kernels
    plant(monkeypatch, lambda plan: run_at(plan, plan.launches[-1], {"S": S - 1}))
    found = mixr.verify(text, target="cpu", dims={"S": (3, 9)}).as_dict()
    assert found["first_wrong_kernel"]["name"] == last.name


def test_a_fault_at_an_empty_past_is_found(monkeypatch):
    def skip_without_a_past(plan):
        launches = (replace(x, when=(*x.when, PAST - 1)) for x in plan.launches)
        return replace(plan, launches=tuple(launches))

    plant(monkeypatch, skip_without_a_past)
    report = mixr.verify(write_graph(append), target="cpu", dims={"B": 1, "S": 2, "past": (0, 9)})
    assert report.verdict == "FAIL" and report.as_dict()["sizes"]["shown"]["past"] == 0


def test_what_the_budget_leaves_out_is_reported(monkeypatch):
    monkeypatch.setattr(size_choice, "SIMULATED_BUDGET", size_choice.Budget(2e6, 2e7, 1e5, 4))

    def build(g):
        return g.op("softmax", g.argument((4, S), f32), axis=1)

    report = mixr.verify(
        write_graph(build), target="sm_90a", simulate=True, dims={"S": (1, 100_000)}
    )

    assert report.passed and max(list_checked(report)) < (1000,)
    assert "not checked at S=100000: the reference would take too long" in str(report)
    assert "not reached: open_map_reduce, for S >= " in str(report)


def test_a_static_program_in_place_of_the_open_one_is_announced(monkeypatch):
    plant(
        monkeypatch,
        lambda plan: replace(
            plan, launches=tuple(replace(x, requires=(9 - S,)) for x in plan.launches)
        ),
    )
    inputs = [np.ones((1, 2, 4), "f4"), np.ones((1, 10, 4), "f4")]
    for source, options in (
        (write_graph(append), {"target": "cpu"}),
        (mixr.compile(write_graph(append), "cpu"), {}),
    ):
        report = mixr.verify(source, inputs, **options)
        assert report.passed and report.as_dict()["sizes"] is None
        assert "note: these kernels are compiled for only" in str(report)
    assert (
        max(
            x[2]
            for x in list_checked(
                mixr.verify(write_graph(append), target="cpu", dims={"B": 1, "past": 1})
            )
        )
        == 9
    )


@pytest.mark.slow
def test_a_models_refined_sides_and_resize_are_diagnosed(monkeypatch):
    net = Net()
    x = net.input("x", [1, 2, "height", "width"])
    half = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    model = net.model(net.Add(net.Resize(half, "", [1.0, 1, 2, 2], mode="linear"), x))
    dims = {"height": (1, 41), "width": 6}

    report = mixr.verify(model, target="cpu", dims=dims)
    assert report.passed and {(2, 6), (40, 6)} <= set(list_checked(report))
    assert "only sizes where height = 2*height_by_2" in str(report)

    def drop_rows(plan):
        resizes = [x for x in plan.launches if "resample" in x.kernel]
        for launch in resizes:
            plan = run_at(
                plan, launch, {"height_by_2": sizes.minimum(sizes.symbol("height_by_2"), 19)}
            )
        return plan

    plant(monkeypatch, drop_rows)
    found = mixr.verify(model, target="cpu", dims=dims).as_dict()
    assert found["sizes"]["shown"] == {"height": 40, "width": 6}
    assert found["first_wrong_kernel"]["op"] == "migraphx.resize"


def test_a_space_is_searched_for_sizes_that_meet_its_conditions():
    ranges = {"past": SizeRange(0, 32), "S": SizeRange(1, 32), "H": SizeRange(), "W": SizeRange()}
    space = (
        SizeSpace(ranges).restrict(PAST + S, 16, 16).require([-(H % 48), -(W % 7), H * W - 90_000])
    )

    found = space.find_nearest(space.typical)

    assert found["past"] + found["S"] == 16 and found["H"] % 48 == found["W"] % 7 == 0
    assert found["H"] * found["W"] >= 90_000
    assert space.restrict(S, 17, 20).is_empty
    far = SizeSpace(ranges).restrict(PAST + S, 123_457, 123_457)
    assert not far.is_empty

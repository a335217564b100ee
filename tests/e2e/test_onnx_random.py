"""A share of the random ONNX graphs, and faults that their judge must find."""

import numpy as np
import pytest
from programs import ROOT, Device, shell
from random_onnx import LEAST_ELEMENTS, check_graph, check_seed, measure_coverage
from random_onnx.graphs import Graph
from random_onnx.judge import judge
from random_onnx.peers import F16, F32, Operator
from random_onnx.recipes import make_graph

import mixr
from mixr.frontend.onnx.nodes import IMPORTERS

CPU = Device("cpu")


@pytest.mark.quick(1)
@pytest.mark.seeds(4, 40)
def test_random_graphs_give_no_wrong_value(seed, device):
    count = 8 if device.simulate else 25
    verdicts = {s: check_seed(s, device.compile) for s in range(25 * seed, 25 * seed + count)}
    assert {s: v.faults or v.refusal for s, v in verdicts.items() if v.faults or v.refusal} == {}
    assert [v.outcome for v in verdicts.values()].count("undecided") <= 2


@pytest.mark.slow
def test_the_judges_decide_most_elements_of_most_graphs():
    graphs, elements = measure_coverage([check_seed(seed, CPU.compile) for seed in range(30)])
    assert graphs >= 0.95 and elements >= LEAST_ELEMENTS


PLANTED = {
    "Sub": lambda node: node[1] - node[0],
    "Div": lambda node: node[0] * (1 / node[1]),
    "Less": lambda node: node[0] <= node[1],
    "Floor": lambda node: (node[0] - 0.5).op("nearbyint"),
    "Add": lambda node: (node[0] + node[1]) * (1 + 2**-7),
    "Max": lambda node: node[0],
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("op_type", PLANTED)
def test_a_fault_that_is_planted_in_the_importer_is_found(op_type, monkeypatch):
    graphs = (g for g in map(make_graph, range(300)) if op_type in {n.op_type for n in g.nodes})
    with monkeypatch.context() as patch:
        patch.setitem(IMPORTERS, op_type, PLANTED[op_type])
        found = next((g for g in graphs if check_graph(g, CPU.compile).outcome == "wrong"), None)
    assert found and check_graph(found, CPU.compile).outcome == "right"


def graph_of(op_type, *arrays):
    g = Graph(0)
    g.opset = 21
    g.outputs = [g.node(op_type, *(g.source(x, x.dtype, constant=0) for x in arrays)).name]
    return g


@pytest.mark.parametrize(
    "wrong",
    [
        np.float16([1 + 2**-10, -0.0, np.nan]),
        np.float16([1, 0.0, np.nan]),
        np.float16([1, -0.0, np.inf]),
        np.float16([[1, -0.0, np.nan]]),
        np.float32([1, -0.0, np.nan]),
    ],
    ids=["last bit", "sign of zero", "nan", "shape", "type"],
)
def test_the_judge_sees_a_small_fault(wrong):
    g = graph_of("Mul", np.array([1, -1, np.inf], F16), np.array([1, 0, 0], F16))
    assert judge(g, {g.outputs[0]: np.float16([1, -0.0, np.nan])}).outcome == "right"
    assert judge(g, {g.outputs[0]: wrong}).outcome == "wrong"


def test_a_graph_on_which_the_judges_disagree_is_undecided(monkeypatch):
    g = graph_of("Neg", np.array([1, 2], F32))
    monkeypatch.setattr(Operator, "run", lambda self, operands: operands)
    assert check_graph(g, CPU.compile).outcome == "undecided"


def test_a_refusal_is_counted():
    def refuse(model):
        raise mixr.Error("no")

    assert check_seed(0, refuse).outcome == "refused"


@pytest.mark.slow
def test_the_runner_counts_its_graphs():
    done = shell("python -m random_onnx --start 2 --count 3 --jobs 1", cwd=ROOT / "tests")
    assert done.returncode == 0 and "3 right, 0 wrong, 0 refused, 0 undecided" in done.stdout


def test_the_runner_fails_on_a_graph_that_does_not_end():
    done = shell("python -m random_onnx --start 7 --count 1 --timeout 0.001", cwd=ROOT / "tests")
    assert done.returncode == 1
    assert "did not end" in done.stdout and "\nwrong: 7\n" in done.stdout

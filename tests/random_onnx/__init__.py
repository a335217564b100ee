"""Seeded random ONNX graphs, judged by onnxruntime and ONNX's reference together.

From `tests`, `python -m random_onnx --target cpu --count 1000` runs many, and `--show` prints the
graph and the inputs of each that fails.
"""

import mixr
from random_onnx.judge import Verdict, judge
from random_onnx.recipes import make_graph

LEAST_GRAPHS, LEAST_ELEMENTS = 0.9, 0.7
"""The shares that must be compared, for a run to show anything."""


def check_graph(graph, compile):
    try:
        outputs = compile(graph.model()).run(graph.sources("input"))
    except mixr.Error as refusal:
        return Verdict(refusal=str(refusal))
    return judge(graph, outputs)


def check_seed(seed, compile):
    return check_graph(make_graph(seed), compile)


def measure_coverage(verdicts):
    """Return the share of graphs with an element that was compared, and that of all elements."""
    graphs = sum(verdict.compared > 0 for verdict in verdicts) / len(verdicts)
    elements = sum(verdict.elements for verdict in verdicts)
    return graphs, sum(verdict.compared for verdict in verdicts) / max(elements, 1)

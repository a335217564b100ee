"""Judge a graph's outputs by ONNX's reference and onnxruntime together.

The reference gives each node's results an interval that rounding explains. An element is compared
only if onnxruntime's result for that node is in the interval too, and so for all that it is made
from. Once an output is checked, its users must have seen that very number. The exception
is a product with a softmax's weights: attention rounds those before it divides by their sum.
"""

from dataclasses import dataclass, field

import numpy as np

from random_onnx.bounds import Bounds
from random_onnx.peers import BF16, F32, F64, FLOATS, Operator
from random_onnx.rules import apply_rule

OUTCOMES = "right", "wrong", "refused", "undecided"


@dataclass
class Verdict:
    elements: int = 0
    compared: int = 0
    faults: list[str] = field(default_factory=list)
    operators: set[str] = field(default_factory=set)
    """Those with an element on which the judges agree."""
    refusal: str = ""
    """Every graph is valid and uses supported operators, so none should have one."""

    @property
    def outcome(self):
        if self.faults:
            return "wrong"
        if self.refusal:
            return "refused"
        return "right" if self.compared else "undecided"


def _substitute(dtype, widens_integers):
    if dtype in FLOATS:
        return F32
    return np.int64 if widens_integers and dtype.kind in "iu" else dtype


def _ask_onnxruntime(op, operands, types):
    """Its results, and whether they are coarse. A type that has no kernel is run in another."""
    stored = [x.stored for x in operands]
    if op.type == "Cast" and types[0] == BF16:  # Its Python interface has no bf16.
        op.node.attribute[0].i = 1
    if all(x.dtype != BF16 for x in stored) and (results := op.run(stored)):
        return results, False
    for widens_integers in False, True:
        others = [x.astype(_substitute(x.dtype, widens_integers)) for x in stored]
        if results := op.run(others):
            return results, any(x.dtype == F64 for x in stored)
    return None, False


def _confirm(bounds, result, is_coarse):
    """Keep what onnxruntime's result agrees with."""
    if result is None or result.shape != bounds.low.shape:
        return bounds.forget(True)
    slack = 0
    if is_coarse and bounds.is_float:
        slack = np.nan_to_num(np.abs(result), posinf=0) * 1e-4 + 1e-6
    result = result.astype(bounds.dtype)
    bounds = bounds.free_zeros(~bounds.holds(result, slack))
    return bounds.forget(~bounds.holds(result, slack))


def _describe(name, node, actual, bounds, wrong):
    at = tuple(map(int, np.argwhere(wrong)[0]))
    allowed = bounds.round()
    return (
        f"{name} ({node.op_type}, {actual.dtype}): {wrong.sum()} of {wrong.size} wrong, such as"
        f" {actual[at]} at {at}, where {allowed.low[at]} to {allowed.high[at]} is right"
    )


def judge(graph, outputs):
    """`outputs` has an array for each of the graph's, by name."""
    sources = graph.sources("input") | graph.sources("constant")
    known, verdict = {name: Bounds.exactly(x) for name, x in sources.items()}, Verdict()
    attention_weights = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            op, operands = Operator(node, graph.opset), [known[n] for n in node.input if n]
            if node.op_type == "MatMul":
                operands[0] = attention_weights.get(node.input[0], operands[0])
            types = [graph.values[name].dtype for name in node.output]
            try:
                intervals = apply_rule(op, operands, types)
            except (IndexError, RuntimeError, ValueError):
                # The reference fails on an index out of range, and on a pool's window of only NaN.
                intervals = [Bounds.exactly(graph.values[n].array, True) for n in node.output]
            results, is_coarse = _ask_onnxruntime(op, operands, types)
            for position, (name, bounds) in enumerate(zip(node.output, intervals)):
                known[name] = bounds = _confirm(bounds, results and results[position], is_coarse)
                if not bounds.unknown.all():
                    verdict.operators.add(node.op_type)
                if node.op_type == "Softmax":
                    attention_weights[name] = bounds
                if name not in graph.outputs:
                    continue
                actual, wanted = outputs[name], graph.values[name]
                if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
                    verdict.faults.append(
                        f"{name} ({node.op_type}) is {actual.dtype} {actual.shape},"
                        f" but must be {wanted.dtype} {wanted.shape}"
                    )
                    return verdict
                verdict.elements += actual.size
                verdict.compared += int((~bounds.unknown).sum())
                if (wrong := ~bounds.unknown & ~bounds.holds(actual)).any():
                    verdict.faults.append(_describe(name, node, actual, bounds, wrong))
                known[name] = Bounds.exactly(actual)
    return verdict

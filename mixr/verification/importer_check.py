"""The ONNX importer is tested differentially, against ONNX's reference evaluator.

mixr's own reference cannot see a fault of the importer, since it reads the imported graph. So the
evaluator runs the model on the same inputs. Both sides compute in float64, so they mostly agree to
the last digits, and for a large model that ends the check. Otherwise each node is imported alone
and compared on equal operands, so that no rounding or tie before it can hide a fault or feign one.
A 16-bit node is also compared in f32, where a small fault stands out. Last, the whole model must
agree with its nodes, which finds a wrong fold or merge of several.

The evaluator has faults of its own. So a node is excused if onnxruntime agrees with mixr on it, or
if ONNX does not define its result. It must then still be right on ordinary numbers, and mixr's
value stands in for that node only.
"""

import bisect
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.frontend.onnx import Model
from mixr.reference.compare import Difference
from mixr.support import memory
from mixr.verification import onnx_caveats
from mixr.verification.agreement import agree_closely, agree_roughly, find_difference
from mixr.verification.cross_check import ONNXRUNTIME
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.onnx_evaluator import (
    NodeEvaluator,
    OnnxValue,
    Operands,
    can_widen,
    convert_to_f32,
    list_names_read,
    title_of,
)
from mixr.verification.onnx_subgraph import (
    CannotCheck,
    ImportedSubgraph,
)
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.time_limit import OutOfTime, run_within

MULTIPLY_SECONDS, ELEMENT_SECONDS = 1e-10, 2e-8
"""The evaluator takes about this long for a multiply-add, and for one element of an op."""
MAX_SECONDS, MAX_BRIEF_SECONDS = 20.0, 4.0
"""A model whose estimated time is longer is not checked, or not at further sizes."""
NODE_SECONDS, QUICK_SECONDS = 3e-3, 0.2
"""Importing a node alone takes the first. A model quicker than the second is always checked by node."""
REPEAT_SECONDS = 0.5
"""A model whose estimated time is shorter is also checked on a second set of inputs."""
TIME_LIMIT = 120.0
"""The check is stopped after this many seconds, whatever the estimate was."""
SAME_RMS = 1e-3
"""Two runtimes agree if they differ by less than this share of the largest element."""


def check_importer(model: Model, run: ReferenceRun, is_brief: bool = False) -> ImporterFindings:
    """Compare a model with its imported graph. `run` has that graph, and no user's tolerances."""
    findings = ImporterFindings()
    try:
        seconds = _estimate_seconds(run, MAX_BRIEF_SECONDS if is_brief else MAX_SECONDS)
        with warnings.catch_warnings(action="ignore"):
            run_within(TIME_LIMIT, partial(_Comparison(model, run, findings).compare, seconds))
    except (CannotCheck, OutOfTime, MemoryError) as error:
        if not findings.difference:
            is_memory = isinstance(error, MemoryError)
            findings.skipped = "it ran out of memory" if is_memory else str(error)
    return findings


def is_quick(run: ReferenceRun) -> bool:
    """Return whether a model that has been checked is small enough to check on other inputs too."""
    return _estimate_seconds(run, MAX_SECONDS) < REPEAT_SECONDS


def _estimate_seconds(run: ReferenceRun, most: float) -> float:
    """Return how long one run of the evaluator takes. Give up if that is too long, or too large."""
    ops = [op for op in run.function.body.ops if isinstance(op, mx.TensorOp)]
    weights = sum(x.size for x in run.flat_arguments)
    elements = weights + sum(op.type.count for op in ops if not isinstance(op, mx.ViewOp))
    terms = sum(op.type.count * op.num_terms for op in ops if isinstance(op, mx.ContractionOp))
    if (seconds := terms * MULTIPLY_SECONDS + elements * ELEMENT_SECONDS) > most:
        raise CannotCheck(f"it would take about {seconds:.0f} s; try smaller shapes")
    if not memory.fits(8 * weights + 4 * 8 * max((op.type.count for op in ops), default=0)):
        raise CannotCheck("it would run out of memory; try smaller shapes")
    return seconds


def _draws_noise(node: NodeProto, model: Model) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):
        return bool(np.any(model.weights.get(node.input[2], True)))
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def _refuse_noise(evaluator: NodeEvaluator, model: Model) -> None:
    for outer in evaluator.nodes:
        if any(_draws_noise(node, model) for node in evaluator.list_inner(outer)):
            raise CannotCheck(f"{title_of(outer)} draws random numbers")


def evaluate_whole(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return a model's outputs from the evaluator alone, which may raise anything."""
    _refuse_noise(evaluator := NodeEvaluator(model), model)
    values = {name: OnnxValue.of(x) for name, x in (evaluator.weights | dict(inputs)).items()}
    for node in evaluator.nodes:
        operands = {name: values[name] for name in list_names_read(node) if name in values}
        if onnx_caveats.is_too_large(node, operands):
            raise MemoryError(f"it would run out of memory on {title_of(node)}")
        values |= zip(filter(None, node.output), evaluator.evaluate(node, operands))
    return {each.name: values[each.name].data for each in model.graph.output}


class _WrongNode(Exception):
    """This ends the check. The findings name the node."""


class _Comparison:
    """This compares one model with its imported graph, first as a whole and then node by node."""

    def __init__(self, model: Model, run: ReferenceRun, findings: ImporterFindings):
        self.run, self.findings = run, findings
        try:
            self.evaluator = NodeEvaluator(model)
        except Exception as error:  # The onnx package raises kinds of its own.
            raise CannotCheck(
                f"the onnx package cannot read the model: {_abbreviate(error)}"
            ) from None
        self.inputs = {name: OnnxValue.of(x, True) for name, x in self.evaluator.weights.items()}
        _refuse_noise(self.evaluator, model)
        dtypes = {each.name: each.dtype.numpy for each in model.inputs}
        for name, array in zip(signature.input_names(run.function), run.arguments):
            self.inputs[name] = OnnxValue.of(array.view(dtypes.get(name, array.dtype)))
        self.outputs = signature.output_names(run.function)
        self.judged: set[int] = set()
        """These nodes, by number, have been judged alone."""
        self.excused: set[int] = set()
        """For these nodes the evaluator's value is of no use, and mixr's stands in."""

    def compare(self, seconds: float) -> None:
        """Fill in the findings. One run of the evaluator is estimated to take `seconds`."""
        is_quick = seconds + NODE_SECONDS * len(self.evaluator.nodes) < QUICK_SECONDS
        try:
            with np.errstate(all="ignore"):
                self._compare_outputs(is_quick)
        except _WrongNode:
            return
        working = [title_of(node) for node in self.evaluator.nodes if node.op_type != "Constant"]
        if self.findings.passed and working and all(x in self.findings.unchecked for x in working):
            raise CannotCheck(f"of {working[0]}, {self.findings.unchecked[working[0]]}")

    def _compare_outputs(self, is_quick: bool) -> None:
        nodes, references = self.evaluator.nodes, self.run.full_references
        wide = self._evaluate(nodes, self.outputs, node_by_node=False)
        is_conclusive = not is_quick and all(map(_reveals_errors, references))
        if is_conclusive and all(map(agree_closely, references, wide)):
            return
        excused = len(self.excused)
        stepped = self._evaluate(nodes, self.outputs, node_by_node=True)
        if len(self.excused) > excused:
            wide = self._evaluate(nodes, self.outputs, node_by_node=False)
        # ONNX rounds each node's result, and mixr may keep it wide. Either is right.
        if not (difference := find_difference(self.run, self.outputs, wide, stepped)):
            return
        if self.run.monitor.overflows:
            reason = "a value overflows fp16, so the results depend on where it is rounded"
            self.findings.unchecked["the way that its nodes are joined"] = reason
            return
        self.findings.difference = difference
        count = bisect.bisect(range(1, len(nodes) + 1), False, key=self._prefix_differs)
        if count < len(nodes):
            self.findings.node, self.findings.is_wrong_alone = title_of(nodes[count]), False

    def _prefix_differs(self, count: int) -> bool:
        """Return whether the first `count` nodes, imported together, give a later one a wrong value."""
        first, rest = self.evaluator.nodes[:count], self.evaluator.nodes[count:]
        needed = {*self.outputs, *(name for node in rest for name in list_names_read(node))}
        names = [name for node in first for name in node.output if name in needed]
        if not names:
            return False
        candidates = [self._evaluate(first, names, each) for each in (False, True)]
        subgraph = ImportedSubgraph(self.evaluator, first, self.inputs, names)
        return subgraph.find_difference(*candidates) is not None

    def _evaluate(
        self, nodes: Sequence[NodeProto], names: Sequence[str], node_by_node: bool
    ) -> list[Any]:
        """Run the first nodes of the model: in float64, or else each judged alone and rounded."""
        values, reads = dict(self.inputs), list(map(list_names_read, nodes))
        last_use = {name: number for number, each in enumerate(reads) for name in each}
        for number, node in enumerate(nodes):
            operands = {name: values[name] for name in reads[number] if name in values}
            results = self._compute_results(number, operands, node_by_node)
            is_constant = node.op_type == "Shape" or all(x.is_constant for x in operands.values())
            for name, x in zip(filter(None, node.output), results):
                values[name] = OnnxValue(x.narrow if node_by_node else x.data, x.dtype, is_constant)
            for name in operands.keys() - names:
                if last_use[name] == number:
                    del values[name]
        if missing := [name for name in names if name not in values]:
            raise CannotCheck(f"it gives no value for '{missing[0]}'")
        return [values[name].data for name in names]

    def _compute_results(self, number: int, operands: Operands, is_alone: bool) -> list[OnnxValue]:
        """Return a node's results from the evaluator, or from mixr if the node is judged or excused."""
        node = self.evaluator.nodes[number]
        if number in self.excused or (is_alone and number in self.judged):
            return ImportedSubgraph(self.evaluator, [node], operands).results
        if onnx_caveats.is_too_large(node, operands):
            reason = "the evaluator would run out of memory on it"
            return self._check_with_onnxruntime(number, operands, reason, may_evaluate=False)
        if onnx_caveats.is_too_slow(node, operands):
            if self._judge_on(number, onnx_caveats.crop_pool(node, operands)):
                self.excused.add(number)
                return ImportedSubgraph(self.evaluator, [node], operands).results
            reason = "the evaluator would take too long on it"
            return self._check_with_onnxruntime(number, operands, reason, may_evaluate=True)
        try:
            results = self.evaluator.evaluate(node, operands)
        except Exception as error:
            reason = f"the evaluator fails on it ({_abbreviate(error)})"
            return self._check_with_onnxruntime(number, operands, reason, may_evaluate=False)
        if not is_alone or node.op_type == "Constant":
            return results
        try:
            subgraph = ImportedSubgraph(self.evaluator, [node], operands)
        except CannotCheck:  # It is still checked as a part of the whole.
            return results
        self._judge(number, operands, subgraph, [x.data for x in results])
        return subgraph.results

    def _judge(
        self, number: int, operands: Operands, subgraph: ImportedSubgraph, evaluated: Sequence[Any]
    ) -> None:
        """Accept a node or excuse it, or else end the check with its name."""
        node, references = self.evaluator.nodes[number], subgraph.run.full_references
        self.judged.add(number)
        if all(map(agree_closely, references, evaluated)):
            return
        if can_widen(node) and self._judge_on(number, convert_to_f32(operands)):
            is_rough = subgraph.has_constants and all(map(agree_roughly, references, evaluated))
            # The evaluator computes norms and some functions in f32, even for f64.
            is_f64 = references[0].dtype == np.float64 and _agree_in_rms(references, evaluated)
            if is_rough or is_f64 or number in self.excused:
                return
        if not (difference := subgraph.find_difference(evaluated)):
            return
        self.excused.add(number)
        if (
            by_onnxruntime := subgraph.onnxruntime_results
        ) is not None and not subgraph.find_difference(by_onnxruntime):
            self.findings.note_confirmed(title_of(node))
            return
        is_confirmed = by_onnxruntime is not None and _agree_in_rms(by_onnxruntime, evaluated)
        inner = self.evaluator.list_inner(node)
        if reason := onnx_caveats.find_excuse(inner, self.evaluator.opset, operands, is_confirmed):
            self._judge_on(number, onnx_caveats.make_ordinary(operands))
            self.findings.unchecked[title_of(node)] = reason
            return
        self.findings.node, self.findings.difference = title_of(node), difference
        raise _WrongNode

    def _judge_on(self, number: int, operands: Operands | None) -> bool:
        """Judge a node on other operands than its own, and return whether that could be done."""
        if operands is None:
            return False
        try:
            subgraph = ImportedSubgraph(self.evaluator, [self.evaluator.nodes[number]], operands)
        except CannotCheck:
            return False
        if evaluated := self._try_evaluator(self.evaluator.nodes[number], operands):
            self._judge(number, operands, subgraph, evaluated)
        return bool(evaluated)

    def _check_with_onnxruntime(
        self, number: int, operands: Operands, reason: str, may_evaluate: bool
    ) -> list[OnnxValue]:
        """Ask onnxruntime. If that differs, a node that is only slow is worth evaluating after all."""
        node = self.evaluator.nodes[number]
        try:
            subgraph = ImportedSubgraph(self.evaluator, [node], operands)
        except CannotCheck:
            raise CannotCheck(f"of {title_of(node)}, {reason}") from None
        self.excused.add(number)
        if subgraph.onnxruntime_results is None:
            self.findings.unchecked[title_of(node)] = reason
        elif not (difference := subgraph.find_difference(subgraph.onnxruntime_results)):
            self.findings.note_confirmed(title_of(node))
        elif may_evaluate and (results := self._try_evaluator(node, operands)):
            self._judge(number, operands, subgraph, results)
        else:
            self.findings.unchecked[title_of(node)] = (
                f"{reason}, and {ONNXRUNTIME} differs: {difference}"
            )
        return subgraph.results

    def _try_evaluator(self, node: NodeProto, operands: Operands) -> list[Any]:
        try:
            return [x.data for x in self.evaluator.evaluate(node, operands)]
        except Exception:
            return []


def _reveals_errors(result: Array) -> bool:
    """Return whether a wrong value before this result would show in it, unlike in an index or a flag."""
    if result.dtype.kind in "iub" or result.itemsize < 2:
        return False
    values = drop_non_finite(result.ravel().astype(float))
    return bool((values != values.round()).any())


def _agree_in_rms(first: Sequence[Array], second: Sequence[Array]) -> bool:
    pairs = zip(map(np.ravel, first), map(np.ravel, second))
    return all(a.size == b.size and Difference(a, b).rms < SAME_RMS for a, b in pairs)


def _abbreviate(error: Exception) -> str:
    return " ".join(str(error).split())[:120] or type(error).__name__

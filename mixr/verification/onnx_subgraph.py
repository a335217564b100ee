"""Import some nodes of a model by themselves, and compare a graph's results with another runtime's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper

from mixr import targets
from mixr.dialects import signature
from mixr.dialects.migraphx import LiteralOp
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dtypes import f32
from mixr.frontend.onnx import Model, import_with_value_callback
from mixr.frontend.onnx.model import dtype_of_array
from mixr.reference.compare import Difference, size_of
from mixr.reference.derived import MASKED
from mixr.reference.structure import find_sources
from mixr.support.errors import Error
from mixr.verification.cross_check import run_in_peer
from mixr.verification.importer_findings import EVALUATOR
from mixr.verification.onnx_evaluator import FLOATS, NodeEvaluator, OnnxValue, Operands, title_of
from mixr.verification.reference_run import ReferenceRun, foreign_numerics

CLOSE_RMS, CLOSE_LARGEST = 4, 64
"""In epsilons of f32. The importer folds constants in it, and the evaluator uses it for some functions."""
ROUGH_LARGEST = 8
"""In epsilons of the result's type."""


class Unchecked(Exception):
    """The check cannot go on, for this reason."""


class ImportedSubgraph:
    """Some nodes, imported as a model of their own. Its outputs are `names`, or else all of theirs."""

    def __init__(
        self,
        nodes: NodeEvaluator,
        chosen: Sequence[NodeProto],
        operands: Operands,
        names: Sequence[str] = (),
    ):
        if any(x.dtype is None for x in operands.values()):
            raise Unchecked(f"{title_of(chosen[-1])} takes a sequence")
        self.inputs = {name: x.narrow for name, x in operands.items() if not x.is_constant}
        self.proto = nodes.make_model(chosen, self.inputs, names)
        self.proto.graph.initializer.extend(
            numpy_helper.from_array(x.narrow, name) for name, x in operands.items() if x.is_constant
        )
        try:
            model = Model(self.proto)
            function, weights = import_with_value_callback(
                model, model.resolve({}), self.inputs.__getitem__
            )
        except Error as fault:
            reason = f"{title_of(chosen[-1])} does not import alone: {fault.message}"
            raise Unchecked(reason) from None
        self.trial = ReferenceRun(function, [*(x.ravel() for x in self.inputs.values()), *weights])
        self.names = signature.output_names(function)

    def find_difference(self, *candidates: Sequence[Any]) -> str | None:
        return find_difference(self.trial, self.names, *candidates)

    @property
    def has_constants(self) -> bool:
        """Whether its graph has a tensor of floats that the importer may have computed."""
        literals = [op.distinct for op in self.trial.function.body.ops if isinstance(op, LiteralOp)]
        constants = *literals, *self.trial.flat_arguments[len(self.inputs) :]
        return any(x.size > 1 and x.dtype in FLOATS for x in constants)

    @property
    def results(self) -> list[OnnxValue]:
        """What mixr's reference makes of it."""
        booleans = self.trial.function.attributes[signature.BOOLEANS]
        numbers = {each.value.data - len(self.inputs) for each in booleans}  # pyright: ignore
        arrays = enumerate(self.trial.full_references)
        return [OnnxValue.of(x.astype(np.bool_) if i in numbers else x) for i, x in arrays]

    @cached_property
    def peer_results(self) -> list[Any] | None:
        """What onnxruntime makes of it, or None if that is not installed or cannot run it."""
        try:
            return run_in_peer(self.proto.SerializeToString(), self.names, self.inputs)
        except Error:
            return None


def agree_closely(reference: Array, other: Any) -> bool:
    """Return whether two results differ by no more than a few roundings in f32 would make them."""
    gaps = _find_relative_gaps(reference, other) / f32.epsilon
    return bool(gaps.max(initial=0) <= CLOSE_LARGEST and size_of(gaps)[0] <= CLOSE_RMS)


def agree_roughly(reference: Array, other: Any) -> bool:
    """The same for a few roundings in their own type, which no derived bound has if they were folded."""
    epsilon = dtype_of_array(reference).epsilon if reference.dtype in FLOATS else 0.0
    gaps = _find_relative_gaps(reference, other)
    return bool(gaps.max(initial=0) <= ROUGH_LARGEST * max(epsilon, f32.epsilon))


def _find_relative_gaps(reference: Array, other: Any) -> Array:
    """An element that cancels to nearly 0 has the error of those around it, and is measured by them."""
    if getattr(other, "shape", None) != reference.shape:
        return np.array(np.inf)
    other = _convert(other, reference)
    if (other == reference).all():
        return np.zeros(())
    difference = Difference(other, reference)
    if reference.dtype not in FLOATS:
        return np.where(difference.equal, 0, np.inf)
    size = np.abs(drop_non_finite(difference.expected))
    ordinary = size[(size > 0) & (size < -MASKED)]
    usual = np.quantile(ordinary, 0.25) if ordinary.size else 0.0
    with np.errstate(all="ignore"):
        return np.where(difference.equal, 0, difference.gaps / np.maximum(size, usual))


def find_difference(
    trial: ReferenceRun, names: Sequence[str], *candidates: Sequence[Any]
) -> str | None:
    """Say how the first wrong result differs, taking the nearest candidate for each element."""
    nearest: list[Array] = []
    for name, reference, *arrays in zip(names, trial.full_references, *candidates):
        if not (fitting := [x for x in arrays if getattr(x, "shape", None) == reference.shape]):
            return f"{name} has the shape {reference.shape}, not {getattr(arrays[0], 'shape', ())}"
        best, *others = (_convert(x, reference) for x in fitting)
        for other in others:
            is_nearer = Difference(other, reference).gaps < Difference(best, reference).gaps
            best = np.where(is_nearer, other, best)
        nearest.append(best)
    inputs = set(trial.function.args[: len(signature.input_names(trial.function))])
    for i, (value, reference) in enumerate(
        zip(trial.returned[: len(nearest)], trial.full_references)
    ):
        is_folded = inputs.isdisjoint(find_sources(value))
        if agree_closely(reference, nearest[i]) or (
            is_folded and agree_roughly(reference, nearest[i])
        ):
            nearest[i] = reference
    if all(x is reference for x, reference in zip(nearest, trial.full_references)):
        return None
    # A runtime may give fewer results than a node has. Those are then not compared.
    nearest += trial.full_references[len(nearest) :]
    host = targets.host()
    for name, verdict in zip(
        names, trial.judge(nearest, foreign_numerics(EVALUATOR, host), host.name)
    ):
        if not verdict.passed:
            at, pair = verdict.worst, verdict.difference
            return f"{name} at {list(at)} is {pair.expected[at]:.7g}, not {pair.actual[at]:.7g}"
    return None


def _convert(array: Array, like: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(like.dtype)

"""A few nodes of a model are imported by themselves, and compared with another runtime's results."""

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
from mixr.frontend.builder.tensors import BY_NUMPY
from mixr.frontend.onnx import Model, import_with_value_callback
from mixr.reference.compare import Difference, measure_size
from mixr.reference.derived import MASKED
from mixr.reference.structure import find_sources
from mixr.support.errors import Error
from mixr.verification.cross_check import run_in_onnxruntime
from mixr.verification.importer_findings import EVALUATOR
from mixr.verification.onnx_evaluator import FLOATS, NodeEvaluator, OnnxValue, Operands, title_of
from mixr.verification.reference_run import ReferenceRun, foreign_numerics

CLOSE_RMS, CLOSE_LARGEST = 4, 64
"""These are in epsilons of f32. The importer folds constants in it, and the evaluator partly uses it."""
ROUGH_LARGEST = 8
"""This is in epsilons of the result's type."""


class CannotCheck(Exception):
    """The check cannot go on, and the message says why."""


class ImportedSubgraph:
    """Some nodes are imported as a model of their own. It returns `names`, or else all their outputs."""

    def __init__(
        self,
        evaluator: NodeEvaluator,
        nodes: Sequence[NodeProto],
        operands: Operands,
        names: Sequence[str] = (),
    ):
        if any(x.dtype is None for x in operands.values()):
            raise CannotCheck(f"{title_of(nodes[-1])} takes a sequence")
        self.inputs = {name: x.narrow for name, x in operands.items() if not x.is_constant}
        self.proto = evaluator.make_model(nodes, self.inputs, names)
        self.proto.graph.initializer.extend(
            numpy_helper.from_array(x.narrow, name) for name, x in operands.items() if x.is_constant
        )
        try:
            model = Model(self.proto)
            function, weights = import_with_value_callback(
                model, model.resolve({}), self.inputs.__getitem__
            )
        except Error as error:
            reason = f"{title_of(nodes[-1])} does not import alone: {error.message}"
            raise CannotCheck(reason) from None
        self.run = ReferenceRun(function, [*(x.ravel() for x in self.inputs.values()), *weights])
        self.names = signature.output_names(function)

    def find_difference(self, *candidates: Sequence[Any]) -> str | None:
        return find_difference(self.run, self.names, *candidates)

    @property
    def has_constants(self) -> bool:
        """This is true if the graph has a tensor of floats that the importer may have computed."""
        literals = [op.distinct for op in self.run.function.body.ops if isinstance(op, LiteralOp)]
        constants = *literals, *self.run.flat_arguments[len(self.inputs) :]
        return any(x.size > 1 and x.dtype in FLOATS for x in constants)

    @property
    def results(self) -> list[OnnxValue]:
        """mixr's reference gives these results."""
        booleans = self.run.function.attributes[signature.BOOLEANS]
        numbers = {each.value.data - len(self.inputs) for each in booleans}  # pyright: ignore
        arrays = enumerate(self.run.full_references)
        return [OnnxValue.of(x.astype(np.bool_) if i in numbers else x) for i, x in arrays]

    @cached_property
    def onnxruntime_results(self) -> list[Any] | None:
        """onnxruntime gives these results. They are None if it is absent or cannot run the nodes."""
        try:
            return run_in_onnxruntime(self.proto.SerializeToString(), self.names, self.inputs)
        except Error:
            return None


def agree_closely(reference: Array, other: Any) -> bool:
    """Return whether two results differ by no more than a few roundings in f32 would make them."""
    gaps = _find_relative_gaps(reference, other) / f32.epsilon
    return bool(gaps.max(initial=0) <= CLOSE_LARGEST and measure_size(gaps)[0] <= CLOSE_RMS)


def agree_roughly(reference: Array, other: Any) -> bool:
    """Return whether two results differ by no more than a few roundings in their own type.

    A constant that the importer folded has such roundings, and no derived bound allows for them.
    """
    epsilon = BY_NUMPY[reference.dtype].epsilon if reference.dtype in FLOATS else 0.0
    gaps = _find_relative_gaps(reference, other)
    return bool(gaps.max(initial=0) <= ROUGH_LARGEST * max(epsilon, f32.epsilon))


def _find_relative_gaps(reference: Array, other: Any) -> Array:
    """Return each element's relative difference.

    An element that cancels to nearly 0 has the error of those around it, so it is measured by them.
    """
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
    run: ReferenceRun, names: Sequence[str], *candidates: Sequence[Any]
) -> str | None:
    """Say how the first wrong result differs, taking the nearest candidate for each element."""
    nearest: list[Array] = []
    for name, reference, *arrays in zip(names, run.full_references, *candidates):
        if not (fitting := [x for x in arrays if getattr(x, "shape", None) == reference.shape]):
            return f"{name} has the shape {reference.shape}, not {getattr(arrays[0], 'shape', ())}"
        best, *others = (_convert(x, reference) for x in fitting)
        for other in others:
            is_nearer = Difference(other, reference).gaps < Difference(best, reference).gaps
            best = np.where(is_nearer, other, best)
        nearest.append(best)
    inputs = set(run.function.args[: len(signature.input_names(run.function))])
    for i, reference in enumerate(run.full_references[: len(nearest)]):
        is_folded = inputs.isdisjoint(find_sources(run.returned[i]))
        if agree_closely(reference, nearest[i]) or (
            is_folded and agree_roughly(reference, nearest[i])
        ):
            nearest[i] = reference
    if all(x is reference for x, reference in zip(nearest, run.full_references)):
        return None
    # A runtime may give fewer results than a node has. Those are then not compared.
    nearest += run.full_references[len(nearest) :]
    host = targets.host()
    for name, verdict in zip(
        names, run.judge(nearest, foreign_numerics(EVALUATOR, host), host.name)
    ):
        if not verdict.passed:
            at, pair = verdict.worst, verdict.difference
            return f"{name} at {list(at)} is {pair.expected[at]:.7g}, not {pair.actual[at]:.7g}"
    return None


def _convert(array: Array, like: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(like.dtype)

"""A few nodes of a model are imported by themselves, and compared with another runtime's results."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper

from mixr.dialects import signature
from mixr.dialects.migraphx import LiteralOp
from mixr.frontend.onnx import Model, import_with_value_callback
from mixr.support.errors import Error
from mixr.verification.agreement import find_difference
from mixr.verification.cross_check import run_in_onnxruntime
from mixr.verification.onnx_evaluator import FLOATS, NodeEvaluator, OnnxValue, Operands, title_of
from mixr.verification.reference_run import ReferenceRun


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

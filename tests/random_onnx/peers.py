"""Run one node in ONNX's reference evaluator, or in onnxruntime."""

import warnings

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
FLOATS = F16, BF16, F32, F64


def make_model(nodes, inputs, outputs, opset, initializers=()):
    """`inputs` has an array for each name, and `outputs` is a list of names."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "random", declared, results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Operator:
    """A node alone. Its operands are lists of arrays, one for each input that it is given."""

    def __init__(self, node, opset):
        self.node = type(node).FromString(node.SerializeToString())
        self.node.input[:] = [name and f"x{i}" for i, name in enumerate(node.input)]
        self.type, self.opset, self.evaluators = node.op_type, opset, {}
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def _feeds(self, operands):
        return dict(zip(filter(None, self.node.input), map(np.asarray, operands)))

    def _model(self, feeds):
        return make_model([self.node], feeds, self.node.output, self.opset)

    def evaluate(self, operands):
        """By ONNX's reference, in the operands' own types."""
        feeds = self._feeds(operands)
        if (types := tuple(x.dtype for x in feeds.values())) not in self.evaluators:
            self.evaluators[types] = ReferenceEvaluator(self._model(feeds))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            copies = {name: x.copy() for name, x in feeds.items()}
            return [np.asarray(x) for x in self.evaluators[types].run(None, copies)]

    def run(self, operands):
        """By onnxruntime without its rewrites, or None if it has no kernel for these types."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        feeds = self._feeds(operands)
        try:
            session = onnxruntime.InferenceSession(
                self._model(feeds).SerializeToString(), options, ["CPUExecutionProvider"]
            )
            return session.run(None, feeds)
        except Exception:  # Its own kinds have no other base in common.
            return None

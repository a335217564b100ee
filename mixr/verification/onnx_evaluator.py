"""Run a model's nodes one at a time in ONNX's reference evaluator.

A node computes in float64 where its meaning allows. That avoids the evaluator's 16-bit sums, which
are slow and inexact, and makes its results nearly those of mixr's own reference.
"""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.reference.ops  # Loaded now, since a time limit must not interrupt an import.
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpFunction

from mixr.dtypes import bf16, f16, f32, f64
from mixr.frontend.onnx.model import Model, walk_nodes
from mixr.frontend.onnx.node_names import name_of

FLOATS = [dtype.numpy for dtype in (f16, bf16, f32, f64)]
TYPE_DEPENDENT = {
    "BitCast",
    "CastLike",
    "EyeLike",
    "OneHot",
    "Range",
    "QLinearConv",
    "QLinearMatMul",
}
"""The results of these operators depend on the types of their operands, which cannot be widened."""
TYPE_DEPENDENT |= {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
"""The operators whose results depend on the types of their operands, which cannot be widened."""
REDEFINED = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "BatchNormalization": 14}
"""For these operators, the evaluator has only the meaning that they have from this opset on."""


@dataclass(frozen=True)
class OnnxValue:
    """A value has the type that ONNX gives it, and data that may be wider."""

    data: Any
    """The data is an array, or a list for one of ONNX's sequences."""
    dtype: np.dtype[Any] | None = None
    is_constant: bool = False

    @staticmethod
    def of(data: Any, is_constant: bool = False) -> "OnnxValue":
        if data is None or isinstance(data, list):
            return OnnxValue(data, None, is_constant)
        return OnnxValue(array := np.asarray(data), array.dtype, is_constant)

    @property
    def narrow(self) -> Any:
        """This is a copy of the data, rounded to the value's own type."""
        return self.data if self.dtype is None else self.data.astype(self.dtype, order="C")


Operands = Mapping[str, OnnxValue]


class NodeEvaluator:
    """This evaluates a model's nodes as the onnx package reads them, independently of the importer."""

    def __init__(self, model: Model):
        source = model.serialized
        if isinstance(source, bytes):
            proto = ModelProto.FromString(source)
        else:
            proto = onnx.load(source, "protobuf", load_external_data=False)
        self.weights = {
            t.name: model.weights[t.name]
            if t.data_location == TensorProto.EXTERNAL
            else numpy_helper.to_array(t)
            for t in proto.graph.initializer
        }
        proto.graph.ClearField("initializer")
        for node in walk_nodes(proto.graph.node):
            if node.domain == "ai.onnx":
                node.domain = ""
        self.proto, self.opsets, self.opset = proto, model.opsets, model.opsets.get("", 1)
        nodes = list(proto.graph.node)
        producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
        needs = [[producers[x] for x in list_names_read(node) if x in producers] for node in nodes]
        if any(producer >= i for i, each in enumerate(needs) for producer in each):
            order = graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()
            nodes = [nodes[i] for i in order]
        self.nodes = nodes

    def list_inner(self, node: NodeProto) -> list[NodeProto]:
        """List a node, then those of its subgraphs and of the functions that it calls."""
        functions = {(f.domain, f.name): f for f in self.proto.functions}
        found = list(walk_nodes([node]))
        for each in found:
            if function := functions.pop((each.domain, each.op_type), None):
                found.extend(walk_nodes(function.node))
        return found

    def make_model(
        self, nodes: Sequence[NodeProto], inputs: Mapping[str, Any], names: Sequence[str] = ()
    ) -> ModelProto:
        """Make a model of some nodes for these inputs. It returns `names`, or else all results."""
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, np.ndarray)
            else helper.make_empty_tensor_value_info(name)
            for name, x in inputs.items()
        ]
        names = names or [name for node in nodes for name in node.output if name]
        outputs = list(map(helper.make_empty_tensor_value_info, names))
        return helper.make_model(
            helper.make_graph(nodes, "part", declared, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in self.opsets.items()],
            functions=() if all(map(is_standard_leaf, nodes)) else self.proto.functions,
            ir_version=max(self.proto.ir_version, onnx.IR_VERSION_2019_1_22),
        )

    def evaluate(self, node: NodeProto, operands: Operands) -> list[OnnxValue]:
        """Return the node's results, still wide. The evaluator may raise anything."""
        floats = (x.dtype for x in operands.values() if x.dtype is not None and x.dtype in FLOATS)
        float_type = next(floats, None)
        if float_type is not None and can_widen(node):
            inputs = {
                name: x.data.astype(np.float64)
                if x.dtype is not None and x.dtype == float_type
                else x.narrow
                for name, x in operands.items()
            }
            try:
                results = self._run(node, inputs)
            except (TypeError, RuntimeError):  # Its definition has a constant of the narrow type.
                pass
            else:
                is_cast = node.op_type == "Cast"
                return [
                    OnnxValue(x.data, float_type) if x.dtype == np.float64 and not is_cast else x
                    for x in results
                ]
        return self._run(node, {name: x.narrow for name, x in operands.items()})

    def _run(self, node: NodeProto, inputs: dict[str, Any]) -> list[OnnxValue]:
        if node.op_type == "MaxPool" and has_plain_pads(node):
            node, inputs = _pad_beforehand(node, inputs)
        if node.op_type == "GroupNormalization" and self.opset >= 21:
            # Its definition takes the mean of squares less the square of the mean, which cancels.
            node = _set_attribute(node, "stash_type", TensorProto.DOUBLE)
        model = self.make_model([node], inputs)
        if is_standard_leaf(node) and self.opset < REDEFINED.get(node.op_type, 0):
            model = version_converter.convert_version(model, REDEFINED[node.op_type])
        try:
            evaluator = _WideningEvaluator(model)
        except (NotImplementedError, RuntimeError):  # It lacks some old versions of operators.
            newest = onnx.defs.onnx_opset_version()
            evaluator = _WideningEvaluator(version_converter.convert_version(model, newest))
        with np.errstate(all="ignore"):
            results = list(map(OnnxValue.of, evaluator.run(None, inputs)))
        if is_standard_leaf(node) and node.op_type.startswith(
            "Reduce"
        ):  # NumPy widens sums of integers.
            return [OnnxValue.of(results[0].data.astype(inputs[node.input[0]].dtype))]
        return results


class _WideningEvaluator(ReferenceEvaluator):
    """This computes each 16-bit node of a subgraph or a function in float64, and rounds its results."""

    def __init__(self, *arguments: Any, **options: Any):
        super().__init__(*arguments, **options)
        for op in self.rt_nodes_:
            is_composite = isinstance(op, OpFunction) or not is_standard_leaf(op.onnx_node)
            if not is_composite and op.onnx_node.op_type not in (*TYPE_DEPENDENT, "Cast"):
                op.run = partial(_run_wide, op.run)


def _run_wide(run: Callable[..., Sequence[Any]], *inputs: Any, **options: Any) -> Any:
    dtypes = [x.dtype.name if isinstance(x, np.ndarray | np.generic) else None for x in inputs]
    float_type = next((name for name in dtypes if name in (f16.numpy.name, bf16.numpy.name)), None)
    if float_type is None or f64.numpy.name in dtypes:
        return run(*inputs, **options)
    wide = [x.astype(np.float64) if name == float_type else x for x, name in zip(inputs, dtypes)]
    results = run(*wide, **options)
    return tuple(
        x.astype(float_type) if getattr(x, "dtype", None) == "float64" else x for x in results
    )


def has_plain_pads(pool: NodeProto) -> bool:
    """Return whether a pool's windows follow from its `pads` alone, and it gives no indices."""
    is_automatic = get_attribute(pool, "auto_pad", b"").startswith(b"SAME")
    return not (is_automatic or get_attribute(pool, "ceil_mode", 0) or any(pool.output[1:]))


def _pad_beforehand(pool: NodeProto, inputs: dict[str, Any]) -> tuple[NodeProto, dict[str, Any]]:
    """Take the padding out of a MaxPool, since the evaluator mixes up its sides."""
    ((name, x),) = inputs.items()
    sides = np.reshape(get_attribute(pool, "pads", [0] * 2 * (x.ndim - 2)), (2, -1)).T.tolist()
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    bare = _set_attribute(pool, "pads", None)
    return bare, {name: np.pad(x, [(0, 0), (0, 0), *sides], constant_values=lowest)}


def _set_attribute(node: NodeProto, name: str, value: Any) -> NodeProto:
    """Return a copy of a standard node with this value, or without the attribute if that is None."""
    changed = helper.make_node(node.op_type, node.input, node.output, **{name: value})
    changed.attribute.extend(a for a in node.attribute if a.name != name)
    return changed


def get_attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def can_widen(node: NodeProto) -> bool:
    """Return whether the node means the same for operands of a wider type."""
    return is_standard_leaf(node) and node.op_type not in TYPE_DEPENDENT


def convert_to_f32(operands: Operands) -> Operands | None:
    """Return the operands with f32 in place of the other floats, or None if there are no such."""
    changed = {
        name: OnnxValue.of(x.narrow.astype(np.float32), x.is_constant)
        for name, x in operands.items()
        if x.dtype is not None and x.dtype in (f16.numpy, bf16.numpy, f64.numpy)
    }
    return {**operands, **changed} if changed else None


def is_standard_leaf(node: NodeProto) -> bool:
    """Return whether a node is a standard operator without a subgraph."""
    return not node.domain and not any(a.HasField("g") for a in node.attribute)


def list_names_read(node: NodeProto) -> list[str]:
    """List a node's inputs, and the names that its subgraphs use, some of which are their own."""
    inner = list(walk_nodes([node]))
    names = [name for each in inner for name in each.input]
    names += [x.name for each in inner for a in each.attribute for x in a.g.output]
    return [name for name in dict.fromkeys(names) if name]


def title_of(node: NodeProto) -> str:
    """Return how a message names a node, as in "Conv node 'stem'"."""
    return f"{node.op_type} node '{name_of(node)}'"

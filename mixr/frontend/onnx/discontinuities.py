"""Find the values of a graph that feed a discontinuous op, such as a comparison or a floor.

The last bit of such a value can change a result by a whole step. So the operator that makes it is
imported with no algebraic shortcut, and rounds only its result.
"""

from onnx import GraphProto, NodeProto, TensorProto

from mixr.frontend.onnx.model import walk_nodes
from mixr.frontend.onnx.nodes import CONTRIB

DISCONTINUOUS = {
    "ArgMax", "ArgMin", "BitCast", "CastLike", "Ceil", "DynamicQuantizeLinear", "Equal", "Floor",
    "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual", "Mod", "OneHot",
    "QuantizeLinear", "Round", "Shrink", "Sign", "ThresholdedRelu", "TopK",
}  # fmt: skip
FLOATS = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
ENDS_PROPAGATION = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Shape", "Size"}
"""These operators preserve no last bit: they sum in an order of their own, or read no elements."""


def _is_discontinuous(node: NodeProto) -> bool:
    """Return whether a node may be discontinuous. One with a function or a subgraph may be."""
    if node.domain == CONTRIB:
        return "Quantize" in node.op_type.replace("Dequantize", "") or node.op_type == "MoE"
    if node.domain not in ("", "ai.onnx") or any(a.HasField("g") for a in node.attribute):
        return True
    if node.op_type == "Cast":
        return not any(a.name == "to" and a.i in FLOATS for a in node.attribute)
    return node.op_type in DISCONTINUOUS or (node.op_type == "MaxPool" and len(node.output) > 1)


def find_discontinuity_inputs(graph: GraphProto) -> set[str]:
    """Return the names of the values that reach a discontinuous node, directly or not."""
    names = set[str]()
    for node in reversed(graph.node):
        propagates = node.op_type not in ENDS_PROPAGATION and not names.isdisjoint(node.output)
        if propagates or _is_discontinuous(node):
            names.update(name for inner in walk_nodes([node]) for name in inner.input if name)
    return names

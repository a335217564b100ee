"""Find the values of a graph whose last bit can decide a comparison, a floor or the like.

The operator that makes such a value is imported with no shortcut, and rounds only its result.
"""

from onnx import GraphProto, NodeProto, TensorProto

from mixr.frontend.onnx.model import walk_nodes

DISCONTINUOUS = {
    "ArgMax", "ArgMin", "BitCast", "CastLike", "Ceil", "DynamicQuantizeLinear", "Equal", "Floor",
    "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual", "Mod", "OneHot",
    "QuantizeLinear", "Round", "Shrink", "Sign", "ThresholdedRelu", "TopK",
}  # fmt: skip
FLOATS = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Shape", "Size"}
"""These pass on no last bit: they sum in an order of their own, or read no elements."""


def _is_discontinuous(node: NodeProto) -> bool:
    """A function or a subgraph is taken to be."""
    if node.domain not in ("", "ai.onnx") or any(a.HasField("g") for a in node.attribute):
        return True
    if node.op_type == "Cast":
        return not any(a.name == "to" and a.i in FLOATS for a in node.attribute)
    return node.op_type in DISCONTINUOUS or (node.op_type == "MaxPool" and len(node.output) > 1)


def find_decisive_names(graph: GraphProto) -> set[str]:
    names = set[str]()
    for node in reversed(graph.node):
        passes_on = node.op_type not in PRODUCTS and not names.isdisjoint(node.output)
        if passes_on or _is_discontinuous(node):
            names.update(name for inner in walk_nodes([node]) for name in inner.input if name)
    return names

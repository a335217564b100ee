"""An operator without an importer is imported by inlining the function body that ONNX gives it.

An operator rounds once, but its function rounds each step and each constant to the input's type.
So a function of 16-bit floats is inlined in f32, and its results are rounded.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from mixr.algebra import sizes
from mixr.dtypes import DType, f32
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.model import element_type_of
from mixr.frontend.onnx.nodes import IMPORTERS, Importer, Node, require_constant, rounds_each_step
from mixr.support.errors import Error

ATTENTIONS = {"Attention", "FlexAttention"}
KEEP_TYPES = {"CausalConvWithState", "CenterCropPad", "GroupedMatMul", "LinearAttention"}
"""These keep their types for the tensor cores or for narrow copies, and widen what needs it."""
KEEP_TYPES_IF_FUSED = {"Gelu", "RotaryEmbedding", "SwiGLU"}
"""These keep their types, which select a chip's fast instructions, if their steps stay in f32."""


@dataclass(frozen=True)
class FunctionCall:
    """A call is one use of such an operator, ready to inline."""

    function: FunctionProto
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, AttributeProto]
    result_types: Sequence[DType | None]
    """Each result is rounded to its type here, unless that is None."""
    importers: Mapping[str, Importer] = field(default_factory=dict)
    """These take the place of the usual ones inside the function."""


def prepare_call(
    schema: Any,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Tensor | None],
    feeds_discontinuity: bool,
) -> FunctionCall:
    """Choose the function body for a node, and the types in which it computes."""
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        raise Error(f"it needs the operator {node.op_type}, which is not supported")
    narrow = {
        formal.type_str: x.dtype
        for formal, x in zip(schema.inputs, inputs)
        if x and x.dtype.is_float and x.dtype.bits == 16
    }
    importers = {}
    if node.op_type in ATTENTIONS:
        if (query := next(iter(inputs), None)) and schema.inputs[0].type_str in narrow:
            importers = _make_attention_importers(_scale_of(query, attributes))
            attributes = {**attributes, "scale": helper.make_attribute("scale", 1.0)}
        if node.op_type == "Attention" and _shows_each_row_a_key(inputs, attributes):
            importers["ReduceMax"] = lambda node: node[0].like(0)
    elif node.op_type not in KEEP_TYPES and (
        node.op_type not in KEEP_TYPES_IF_FUSED or rounds_each_step(inputs, feeds_discontinuity)
    ):
        inputs = [widen_to_f32(x) if x else None for x in inputs]
    defaults = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.type}
    return FunctionCall(
        _get_function_body(schema, node, attributes, inputs),
        inputs,
        defaults | dict(attributes),
        [narrow.get(formal.type_str) for formal in schema.outputs],
        importers,
    )


def _scale_of(query: Tensor, attributes: Mapping[str, AttributeProto]) -> float:
    """Return the factor of an attention's scores, which defaults to 1 / sqrt(head_dim)."""
    if "scale" in attributes:
        return attributes["scale"].f
    heads = attributes["q_num_heads"].i if query.rank == 3 and "q_num_heads" in attributes else 1
    return 1 / math.sqrt(max(query.shape[-1] // heads, 1))


def _shows_each_row_a_key(
    inputs: Sequence[Tensor | None], attributes: Mapping[str, AttributeProto]
) -> bool:
    """Tell whether an Attention hides no whole row, so that the maximum of each row's mask is 0.

    Its function would otherwise take those maxima, over a mask as large as the scores.
    """
    query, key, _, mask, _, _, lengths = (*inputs, *[None] * 7)[:7]
    if not query or not key or mask or lengths or min(query.rank, key.rank) < 2 or key.is_empty:
        return False
    has_window = "left_window_size" in attributes and attributes["left_window_size"].i >= 0
    return not has_window or sizes.is_at_most(query.shape[-2], key.shape[-2])


def _make_attention_importers(scale: float) -> dict[str, Importer]:
    """Keep a 16-bit attention in f32 from its first product to its second.

    ONNX's function multiplies Q and K by a rounded root of the scale. It is given a scale of 1, and
    the true one is applied to the scores.
    """
    scales = iter([scale])

    def multiply_matrices(node: Node) -> Tensor:
        if (factor := next(scales, None)) is not None:
            return matmul(node[0], node[1], f32) * factor
        return matmul(node[0].to(node[1].dtype), node[1])

    def cast(node: Node) -> Tensor:
        x, result = node[0], IMPORTERS["Cast"](node)
        assert isinstance(result, Tensor)
        if x.dtype is not f32 or not result.dtype.is_float or result.dtype.bits != 16:
            return result
        is_exact = (
            result.data is not None and (require_constant(result) == require_constant(x)).all()
        )
        return result if is_exact else x

    def make_promoting_importer(combine: Callable[[Tensor, Tensor], Tensor]) -> Importer:
        def run(node: Node) -> Tensor:
            a, b = node.tensors
            if combine is operator.mul and b.data is not None and not b.rank and b.data == 1:
                return a
            return (
                combine(a, b) if a.dtype is b.dtype else combine(widen_to_f32(a), widen_to_f32(b))
            )

        return run

    arithmetic = {"Add": operator.add, "Mul": operator.mul, "Div": operator.truediv}
    importers = {name: make_promoting_importer(combine) for name, combine in arithmetic.items()}
    return importers | {"MatMul": multiply_matrices, "Cast": cast}


def _describe_type(x: Tensor) -> onnx.TypeProto:
    shape = [str(n) if sizes.is_symbolic(n) else n for n in x.shape]
    return helper.make_tensor_type_proto(element_type_of(x.dtype), shape)


def _get_function_body(
    schema: Any,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Tensor | None],
) -> FunctionProto:
    """Return the newest of the operator's function bodies, which is the most exact."""
    fixed, varying = (
        schema.function_opset_versions,
        schema.context_dependent_function_opset_versions,
    )
    version = max([*fixed, *varying])
    if version in fixed:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    names = [name if x else "" for name, x in zip(node.input, inputs)]
    call = NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=node.output)
    for name, attribute in attributes.items():
        call.attribute.add().CopyFrom(attribute)
        call.attribute[-1].name = name
    types = [_describe_type(x) if x else onnx.TypeProto() for x in inputs]
    serialized = call.SerializeToString(), [type.SerializeToString() for type in types]
    try:
        body = FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(version, *serialized)
        )
    except Exception as error:  # The onnx package raises its own kinds from C++.
        raise Error(f"ONNX gives no definition for these inputs: {error}") from None
    if not body.node:
        raise Error("ONNX gives no definition for these inputs and attributes")
    return body

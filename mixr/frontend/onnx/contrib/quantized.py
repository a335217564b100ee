"""These operators work on quantized weights, or on quantized activations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mixr.dtypes import f32, i16, i64
from mixr.frontend.builder.narrow_products import Levels, multiply_levels
from mixr.frontend.builder.narrow_weights import (
    dequantize,
    has_nibbles,
    keep_unfolded,
    pack_nibbles,
    spread_blocks,
)
from mixr.frontend.builder.products import matmul, multiply_quantized
from mixr.frontend.builder.tensors import BYTE, Tensor, arange
from mixr.frontend.onnx.contrib.fused import WINDOW_ATTRIBUTES, embed_and_normalize
from mixr.frontend.onnx.nodes import Node, imports_contrib
from mixr.frontend.onnx.quantization import round_to_quantized
from mixr.support.errors import Error


def _read_bits(node: Node) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise Error(f"it has {bits} bits, and only 2, 4 and 8 are supported")
    return bits


def _unpack(x: Tensor, bits: int) -> Tensor:
    """Cut each byte into its fields along the last axis, with the lowest bits first."""
    if x.dtype is not BYTE or bits == 8:
        return x
    x = x.op("unpack", axis=x.rank - 1)
    if bits == 4:
        return x
    fields = x.reshape(*x.shape, 1).op("shift_right", x.like([0, 2])) & 3
    return fields.reshape(*x.shape[:-1], 2 * x.shape[-1])


@imports_contrib("MatMulNBits", inputs=6, attributes="K N accuracy_level bits block_size")
def _matmul_n_bits(node: Node) -> Tensor:
    """The activations stay as they are, at any `accuracy_level`."""
    x, bits = node[0], _read_bits(node)
    depth, width, size = node.count("K"), node.count("N"), node.count("block_size")
    blocks = -(-depth // size)
    packed = keep_unfolded(node[1].reshape(width, blocks * size * bits // 8))
    levels, groups = _unpack(packed, bits).take_run(1, 0, depth), node.optional(4)

    def spread(table: Tensor) -> Tensor:
        if groups:  # Each term then names its block.
            return keep_unfolded(table).op("gather", groups.take_run(0, 0, depth), axis=1)
        return spread_blocks(table, 1, size, depth)

    zeros = levels.like(1 << (bits - 1))
    if given := node.optional(3):
        zeros = spread(_unpack(given.reshape(width, -1), bits).take_run(1, 0, blocks))
    weights = dequantize(levels, spread(node[2].reshape(width, blocks)), zeros).to(x.dtype)
    y = matmul(x, weights.transpose(1, 0))
    return y + node[5] if node.optional(5) else y


@imports_contrib(
    "GatherBlockQuantized", inputs=4, attributes="bits block_size gather_axis quantize_axis"
)
def _gather_block_quantized(node: Node) -> Tensor:
    """Only the rows that are gathered are dequantized. An index out of range gives zeros."""
    data, indices, bits = node[0], node[1].to(i64), _read_bits(node)
    axis = data.normalize_axis(node.get("gather_axis", 0))
    blocked, length = data.normalize_axis(node.get("quantize_axis", 1)), data.shape[axis]
    size = node.get("block_size", 128) or data.shape[blocked]
    if size < 1 or (data.dtype is BYTE and bits < 8 and axis == data.rank - 1):
        raise Error("its blocks must be positive, and it cannot gather along its packed axis")
    shape = [*data.shape[:-1], data.shape[-1] * (8 // bits if data.dtype is BYTE else 1)]
    shape[blocked] = -(-shape[blocked] // (node.get("block_size", 128) or shape[blocked]))
    node.get_shaped(2, "scales", *shape)
    if node.optional(3):
        node.get_shaped(3, "zero points", *shape[:-1], None)
    is_inside = (indices >= -length) & (indices < length)
    indices = (indices < 0).select(indices + length, indices)
    if has_nibbles(data) and axis != data.rank - 1:
        rows = pack_nibbles(data, data.rank - 1).op("gather", indices, axis=axis)
        levels = rows.op("unpack", axis=rows.rank - 1).take_run(rows.rank - 1, 0, data.shape[-1])
    else:
        levels = _unpack(keep_unfolded(data).op("gather", indices, axis=axis), bits)
    levels = levels.to(f32)

    def spread(table: Tensor) -> Tensor:
        rows = keep_unfolded(table).op(
            "gather", indices / size if axis == blocked else indices, axis=axis
        )
        rows, moved = _unpack(rows, bits).to(f32), blocked + (indices.rank - 1) * (blocked > axis)
        rows = (
            rows
            if blocked == data.rank - 1 or rows.shape[-1] == 1
            else rows.take_run(rows.rank - 1, 0, levels.shape[-1])
        )
        return rows if axis == blocked else rows.take(moved, arange(levels.shape[moved]) // size)

    if zeros := node.optional(3):
        levels -= spread(zeros)
    elif data.dtype is BYTE:
        levels -= 1 << (bits - 1)
    is_inside = is_inside.reshape(*indices.shape, *[1] * (data.rank - 1 - axis))
    return is_inside.select(levels * spread(node[2]), 0).to(node[2].dtype)


def centre(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Return integers less their zero point, of which there may be one for each column."""
    return x.to(i16) - zero_point.to(i16) if zero_point else x.to(i16)


@imports_contrib("DynamicQuantizeMatMul", inputs=5)
def _dynamic_quantize_matmul(node: Node) -> Tensor:
    y = multiply_quantized(node[0], Levels.of(node[1], node.optional(3)), node[2])
    return y + node[4] if node.optional(4) else y


@imports_contrib("MatMulIntegerToFloat", inputs=7)
def _matmul_integer_to_float(node: Node) -> Tensor:
    a, b = Levels.of(node[0], node.optional(4)), Levels.of(node[1], node.optional(5))
    total = multiply_levels(a, b)
    y = total.to(f32) * (node[2].to(f32) * node[3].to(f32))
    return (y + node[6].to(f32) if node.optional(6) else y).to(node[2].dtype)


def _dequantize(node: Node, first: int) -> Tensor:
    """Return the real values of an input, which its scale and its zero point follow."""
    scale, zero_point = node[first + 1].to(f32).reshape(), node.optional(first + 2)
    return dequantize(node[first], scale, zero_point and zero_point.reshape())


def _quantize(node: Node, y: Tensor, first: int, like: int = 0) -> Tensor:
    """Quantize by the scale and the zero point from input `first` on, to the type of another."""
    zero_point = node.optional(first + 1)
    quotient = y / node[first].to(f32).reshape()
    return round_to_quantized(node, quotient, zero_point and zero_point.reshape(), node[like].dtype)


@imports_contrib("QEmbedLayerNormalization", inputs=18, attributes="epsilon")
def _quantized_embedding(node: Node) -> Tensor | Sequence[Tensor | None]:
    """Its five tables and vectors are followed by the mask, then their scales, then their zero points."""
    tables = [
        node.optional(2 + i) and centre(node[2 + i], node[13 + i]).to(f32) * node[8 + i]
        for i in range(5)
    ]
    return embed_and_normalize(replace(node, inputs=[*node.inputs[:2], *tables, node.optional(7)]))


@imports_contrib("QGemm", inputs=9, attributes="alpha transA transB")
def _quantized_gemm(node: Node) -> Tensor:
    a, b = (
        node[i].transpose(1, 0) if node.get(key) else node[i]
        for i, key in ((0, "transA"), (3, "transB"))
    )
    total = multiply_levels(Levels.of(a, node.optional(2)), Levels.of(b, node.optional(5)))
    total = total + node[6] if node.optional(6) else total
    y = total.to(f32) * (node[1] * node[4] * node.get("alpha", 1.0))
    return _quantize(node, y, 7) if node.optional(7) else y


@imports_contrib("QLinearAdd", "QLinearMul", inputs=8)
def _quantized_arithmetic(node: Node) -> Tensor:
    a, b = _dequantize(node, 0), _dequantize(node, 3)
    return _quantize(node, a + b if node.op_type == "QLinearAdd" else a * b, 6)


def _apply_by_layout(node: Node, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    return apply(x.move_axis(-1, 1)).move_axis(1, -1) if node.get("channels_last") else apply(x)


@imports_contrib(
    *(
        "QLinear" + name
        for name in [
            "AveragePool",
            "GlobalAveragePool",
            "LeakyRelu",
            "ReduceMean",
            "Sigmoid",
            "Softmax",
        ]
    ),
    inputs=5,
    attributes="alpha axes axis ceil_mode channels_last count_include_pad keepdims opset "
    + WINDOW_ATTRIBUTES,
)
def _quantized_unary(node: Node) -> Tensor:
    op_type, settings = (
        node.op_type.removeprefix("QLinear"),
        {"axis": -1, "opset": 13} | node.attributes,
    )
    y = _apply_by_layout(
        node, _dequantize(node, 0), lambda x: node.import_as(op_type, [x], **settings)
    )
    return _quantize(node, y, 3)


@imports_contrib("QLinearConv", inputs=9, attributes=f"channels_last {WINDOW_ATTRIBUTES}")
def _quantized_convolution(node: Node) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        return node.import_as("QLinearConv", [x, *node.inputs[1:]], **node.attributes)

    return _apply_by_layout(node, node[0], convolve)


@imports_contrib("QLinearConcat", attributes="axis")
def _quantized_concat(node: Node) -> Tensor:
    parts = (
        _quantize(node, _dequantize(node, i), 0, like=2) for i in range(2, len(node.inputs), 3)
    )
    return node.builder.op("concat", *parts, axis=node.require("axis"))


@imports_contrib("QLinearWhere", inputs=9)
def _quantized_where(node: Node) -> Tensor:
    return _quantize(node, node[0].select(_dequantize(node, 1), _dequantize(node, 4)), 7, like=1)


@imports_contrib("QuantizeLinear", "DequantizeLinear", inputs=3, attributes="axis")
def _convert_quantized(node: Node) -> Tensor:
    return node.import_as(node.op_type, node.inputs, **node.attributes)

"""These importers handle the quantization operators. Integer contractions are exact."""

from mixr.algebra import sizes
from mixr.dtypes import DTYPES, DType, f32, f64, i64
from mixr.frontend.builder.convolutions import add_bias, put_channels_last
from mixr.frontend.builder.narrow_products import (
    Levels,
    convolve_levels,
    multiply_levels,
    to_signed,
)
from mixr.frontend.builder.narrow_weights import (
    dequantize,
    has_nibbles,
    is_narrow_weight,
    load_levels,
    spread_blocks,
    store_innermost,
)
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import BYTE, Tensor, arange
from mixr.frontend.onnx.convolutions import read_window
from mixr.frontend.onnx.elementwise import cast
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error


def _align_with_axis(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Shape per-tensor, per-axis or per-block parameters so that they broadcast against `x`."""
    if block and sizes.is_symbolic(length := x.shape[axis]):
        blocks = x.builder.iota([length], 0, i64) / block
        return values.op("gather", blocks, axis=x.normalize_axis(axis))
    if block:
        return values.take(x.normalize_axis(axis), arange(x.shape[axis]) // block)
    if values.count == 1:
        return values.reshape()
    return values.reshape(values.count, *[1] * (x.rank - 1 - x.normalize_axis(axis)))


def _read_scale_and_zero_point(node: Node) -> tuple[Tensor, Tensor | None]:
    x, axis, block = node[0], node.get("axis", 1), node.get("block_size", 0)
    scale = _align_with_axis(node[1], x, axis, block)
    if (zero_point := node.optional(2)) is None:
        return scale, None
    return scale, _align_with_axis(zero_point, x, axis, block)


def round_to_quantized(
    node: Node, quotient: Tensor, zero_point: Tensor | None, to: DType
) -> Tensor:
    """Round x / scale, add the zero point, and saturate to the quantized type."""
    if not to.is_float:
        quotient = quotient.op("nearbyint").to(f64 if to.bits > 16 else f32)
    if zero_point:
        quotient += zero_point.to(quotient.dtype)
    return cast(node, quotient, to) if to.is_float else quotient.to(to)


@imports("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    scale, zero_point = _read_scale_and_zero_point(node)
    if zero_point:
        to = zero_point.dtype
    elif node.get("output_dtype"):
        to = dtype_for(node.get("output_dtype"))
    else:
        to = DTYPES["ui8"]
    precision = dtype_for(node.get("precision")) if node.get("precision") else scale.dtype
    if not precision.is_float or precision.bits < 16:
        precision = f32
    # The explicit convert makes the quotient round as its type would, which decides near ties.
    quotient = (node[0].to(precision) / scale.to(precision)).op("convert", dtype=precision)
    return round_to_quantized(node, quotient, zero_point, to)


@imports("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    to = node[1].dtype if node[1].dtype.bits >= 16 else f32
    to = dtype_for(node.get("output_dtype")) if node.get("output_dtype") else to
    if is_narrow_weight(node[0]):
        x, scale, zero_point = _read_narrow_weight(node)
    else:
        x, (scale, zero_point) = node[0], _read_scale_and_zero_point(node)
    return dequantize(x, scale if scale.dtype is to else scale.to(f32), zero_point).to(to)


def _read_narrow_weight(node: Node) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a weight's levels, scales and zero points, so that none of them grows in memory.

    A product sums along the blocks, or else along another axis than the channels'. Nibbles are
    packed that way.
    """
    x, scale, zero_point, block = node[0], node[1], node.optional(2), node.get("block_size", 0)
    if x.dtype is BYTE and not block and zero_point:
        # Matrix instructions take signed levels, and those around 128 then need no zero point.
        x, zero_point = to_signed(x), to_signed(zero_point)
    if zero_point and zero_point.data is not None and not zero_point.data.astype(bool).any():
        zero_point = None
    if zero_point and has_nibbles(zero_point):
        zero_point = zero_point.to(BYTE if x.dtype.is_unsigned else DTYPES["si8"])
    axis = x.normalize_axis(node.get("axis", 1)) if block or scale.count > 1 else None
    if axis is None or not block:
        summed = max((i for i in range(x.rank) if i != axis), key=x.shape.__getitem__)
        scale, zero_point = (t and _align_with_axis(t, x, axis or 0) for t in (scale, zero_point))
        assert scale is not None
        return load_levels(x, summed), scale, zero_point
    shape = [-(-n // block) if i == axis else n for i, n in enumerate(x.shape)]
    node.get_shaped(1, "scales", *shape)

    def spread(table: Tensor) -> Tensor:
        return spread_blocks(store_innermost(table, axis), axis, block, x.shape[axis])

    levels = load_levels(x if has_nibbles(x) else store_innermost(x, axis), axis)
    return levels, spread(scale), zero_point and spread(zero_point)


def _read_levels(x: Tensor, zero_point: Tensor | None, axis: int) -> Levels:
    return Levels.of(x, zero_point and _align_if_vector(zero_point, x, axis))


def _align_if_vector(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values if values.rank > 1 else _align_with_axis(values, x, axis)


def _quantized_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    lhs, rhs = _read_levels(a, a_zero, -2), _read_levels(b, b_zero, -1)
    if a.dtype.is_float and (lhs.zero_point or rhs.zero_point):
        return matmul(*(x.values.to(f32) - (x.zero_point or 0) for x in (lhs, rhs)))
    return multiply_levels(lhs, rhs)


def _quantized_convolution(
    node: Node, x: Tensor, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None
) -> Tensor:
    settings = read_window(node, x.shape[2:], w.shape[2:]).describe(node.get("group", 1))
    filters = _read_levels(put_channels_last(w), w_zero, 0)
    if x_zero and x_zero.count != 1:
        raise Error(f"its input needs one zero point, but has {x_zero.count}")
    return convolve_levels(_read_levels(x, x_zero, 1), filters, settings)


@imports("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    return _quantized_matmul(node[0], node.optional(2), node[1], node.optional(3))


@imports("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    return _quantized_convolution(node, node[0], node.optional(2), node[1], node.optional(3))


@imports("QLinearMatMul", "QLinearConv")
def _qlinear(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = node.tensors[:8]
    if node.op_type == "QLinearConv":
        total = add_bias(_quantized_convolution(node, a, a_zero, b, b_zero), node.optional(8))
    else:
        total = _quantized_matmul(a, a_zero, b, b_zero)
    by_column = _align_if_vector(b_scale, total, 1 if node.op_type == "QLinearConv" else -1).to(f32)
    factor = _align_if_vector(a_scale, total, -2).to(f32) * by_column / scale.to(f32)
    return round_to_quantized(node, total.to(f32) * factor, zero_point, zero_point.dtype)

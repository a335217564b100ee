"""Quantised operators. Integer products are exact."""

from mixr.dtypes import DTYPES, DType, f32, f64, i16, i32
from mixr.frontend.onnx.convolutions import convolution
from mixr.frontend.onnx.elementwise import cast
from mixr.frontend.onnx.matmuls import matmul
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import Node, imports
from mixr.frontend.onnx.tensors import Tensor, counting


def _along(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """One value, one for each position of an axis, or one for each block of it, ready to broadcast."""
    if block:
        return values.take(x.normalize_axis(axis), counting(x.shape[axis]) // block)
    return (
        values.reshape()
        if values.count == 1
        else values.reshape(values.count, *[1] * (x.rank - 1 - x.normalize_axis(axis)))
    )


def _parameters(node: Node) -> tuple[Tensor, Tensor | None]:
    where, zero = (node[0], node.get("axis", 1), node.get("block_size", 0)), node.optional(2)
    return _along(node[1], *where), zero and _along(zero, *where)


def _quantized(node: Node, steps: Tensor, zero: Tensor | None, to: DType) -> Tensor:
    if to.is_float:
        return cast(node, steps + zero.to(steps.dtype) if zero else steps, to)
    steps = steps.op("nearbyint").to(f64 if to.bits > 16 else f32)
    return (steps + zero.to(steps.dtype) if zero else steps).to(to)


@imports("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    (scale, zero), wanted = _parameters(node), node.get("output_dtype")
    to = zero.dtype if zero else dtype_for(wanted) if wanted else DTYPES["ui8"]
    precision = dtype_for(node.get("precision")) if node.get("precision") else scale.dtype
    precision = precision if precision.is_float and precision.bits >= 16 else f32
    # The explicit convert makes the quotient round as its type would, which decides near ties.
    steps = (node[0].to(precision) / scale.to(precision)).op("convert", dtype=precision)
    return _quantized(node, steps, zero, to)


@imports("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    (scale, zero), wanted = _parameters(node), node.get("output_dtype")
    x = node[0].to(f32) - zero.to(f32) if zero else node[0].to(f32)
    return (x * scale.to(f32)).to(
        dtype_for(wanted) if wanted else scale.dtype if scale.dtype.bits >= 16 else f32
    )


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    wide = f32 if x.dtype.is_float else i16
    return x.to(wide) - _fitted(zero, x, axis).to(wide) if zero else x.to(wide)


def _fitted(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values if values.rank > 1 else _along(values, x, axis)


def _product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return matmul(
        _centred(a, a_zero, -2), _centred(b, b_zero, -1), None if a.dtype.is_float else i32
    )


@imports("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    return _product(node[0], node.optional(2), node[1], node.optional(3))


@imports("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    x, w = _centred(node[0], node.optional(2), 1), _centred(node[1], node.optional(3), 0)
    return convolution(node, x, w, None, i32)


@imports("QLinearMatMul", "QLinearConv")
def _requantized(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.tensors[:8]
    if node.op_type == "QLinearConv":
        total = convolution(
            node, _centred(a, a_zero, 1), _centred(b, b_zero, 0), node.optional(8), i32
        )
    else:
        total = _product(a, a_zero, b, b_zero)
    by_column = _fitted(b_scale, total, 1 if node.op_type == "QLinearConv" else -1).to(f32)
    factor = _fitted(a_scale, total, -2).to(f32) * by_column / scale.to(f32)
    return _quantized(node, total.to(f32) * factor, zero, zero.dtype)

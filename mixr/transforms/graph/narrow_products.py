"""Make a product of two dequantized operands multiply their 8-bit levels.

    dot(dequantize(a, sa, za), dequantize(b, sb, zb)) -> dequantize(Σ (a - za)(b - zb), sa * sb)

Fusion then puts the scales, the bias, the activation and the next quantizer in the product's
epilogue, so that only levels pass between layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import dims, functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.base import read_ints
from mixr.dialects.migraphx.narrow_products import (
    QuantizedOperand,
    find_splat,
    match_narrow_product,
)
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import f32
from mixr.frontend.builder import narrow_products
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.narrow_products import Levels
from mixr.frontend.builder.tensors import Tensor, TensorBuilder
from mixr.schedules.common.space import parse_perf_configs
from mixr.support.errors import Error, note


@dataclass(frozen=True)
class FoldQuantization(ModulePass):
    """Turn products of dequantized operands into quant_dot and quant_convolution."""

    name = "fold-quantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            ops = (x for x in function.body.ops if isinstance(x, mx.ContractionOp))
            found = [(x, operands) for x in ops if (operands := match_narrow_product(x))]
            if found := [(x, pair) for x, pair in found if not _is_pinned_to_floats(x, function)]:
                folder = _Folder(function)
                for product, operands in found:
                    folder.fold(product, *operands)
                folder.share_signed_levels()
                _erase_unused(function)


def _is_pinned_to_floats(op: Operation, function: FuncOp) -> bool:
    """Tell whether a product's pin has former knob names, and so names a schedule of a float product."""
    for holder in op, function:
        try:
            configs = parse_perf_configs(str(get_attr(holder, functions.PERF_CONFIG, "")))
        except Error as error:
            raise error.at(location_of(holder)) from None
        if any(x.kind == "contract" and x.upgrade() != x for x in configs):
            note(
                f"@{function.sym_name.data} multiplies its quantized operands as floats, since its "
                "perf_config has former knob names; without that, it would multiply their levels"
            )
            return True
    return False


class _Folder:
    def __init__(self, function: FuncOp):
        self.function = function
        self.builder = TensorBuilder(Assumptions(ranges=dims.read_ranges(function)))
        self.signed: dict[SSAValue, SSAValue] = {}
        """Each tensor of unsigned levels has one signed form, which all its products share."""

    def fold(self, op: mx.ContractionOp, a: QuantizedOperand, b: QuantizedOperand) -> None:
        for operand in a, b:
            if operand.dtype.is_unsigned and (levels := operand.source.input) not in self.signed:
                with self._insert_before(_find_first_user(levels)):
                    signed = narrow_products.to_signed(self._wrap(levels))
                    self.signed[levels] = self.builder.value_of(signed)
        with self._insert_before(op):
            lhs_scale, rhs_scale = (self._read_parameter(x, x.source.scale).to(f32) for x in (a, b))
            lhs, rhs = self._read_levels(a), self._read_levels(b)
            if isinstance(op, mx.ConvolutionOp):
                names = "padding", "stride", "dilation"
                settings = {name: read_ints(getattr(op, name)) for name in names}
                total = narrow_products.convolve_levels(lhs, rhs, {**settings, "group": op.groups})
                rhs_scale = narrow_products.align_with_channels(rhs_scale, total.rank)
            else:
                total = narrow_products.multiply_levels(lhs, rhs)
            result = self.builder.op("dequantizelinear", total, lhs_scale * rhs_scale, dtype=f32)
            if op.type.dtype is not f32:
                # A convert would always round, where the product's result may stay wide.
                one = self.builder.constant(1, op.type.dtype)
                result = self.builder.op("dequantizelinear", result, one, dtype=one.dtype)
            value = self.builder.value_of(result.reshape(*op.type.shape))
            products = [x for x in self.builder.graph.block.ops if isinstance(x, mx.ContractionOp)]
            if pin := op.attributes.get(functions.PERF_CONFIG):
                products[-1].attributes[functions.PERF_CONFIG] = pin
        op.result.replace_all_uses_with(Rewriter.replace_value_with_new_type(value, op.type))

    def share_signed_levels(self) -> None:
        """Let a residual read the signed levels too, so that a layer stores its result once."""
        for levels, signed in self.signed.items():
            for op in [use.operation for use in levels.uses]:
                if not isinstance(op, mx.DequantizeLinearOp) or op.input is not levels:
                    continue
                if op.bias is not None and shaped(op.bias).dtype is not shaped(levels).dtype:
                    continue
                with self._insert_before(op):
                    zero = None if op.bias is None else self._read_compactly(op.bias)
                    zero = narrow_products.shift_zero_point(self._wrap(levels), zero)
                    shifted = [self.builder.value_of(zero.broadcast(op.type.shape))] if zero else []
                    new = mx.DequantizeLinearOp.make([signed, op.scale, *shifted], [op.type])
                    self.builder.graph.append(new)
                op.result.replace_all_uses_with(new.result)

    @contextmanager
    def _insert_before(self, op: Operation) -> Iterator[None]:
        block = self.builder.graph.entry = self.builder.graph.block = Block()
        yield
        for each in (built := [*block.ops]):
            each.detach()
            each.location = op.location
        Rewriter.insert_op(built, InsertPoint.before(op))

    def _wrap(self, value: SSAValue) -> Tensor:
        return Tensor(self.builder, shaped(value).dtype, shaped(value).shape, value=value)

    def _read_compactly(self, value: SSAValue) -> Tensor:
        number = find_splat(value)
        dtype = shaped(value).dtype
        return self._wrap(value) if number is None else self.builder.constant(number, dtype)

    def _view_as_operand(self, operand: QuantizedOperand, value: SSAValue) -> Tensor:
        """Give an input of the `dequantizelinear` the views that lead from that op to the product."""
        value = self.builder.value_of(self._wrap(value).broadcast(operand.source.type.shape))
        for view in operand.views:
            hint = mx.Shaped.of(view.type.shape, shaped(value).dtype)
            value = self.builder.graph.append(view.build_inferred([value], hint, **view.properties))
        return self._wrap(value)

    def _read_parameter(self, operand: QuantizedOperand, parameter: SSAValue) -> Tensor:
        """Return a scale or a zero point with length 1 on each axis along which it is the same."""
        if find_splat(parameter) is not None:
            return self._read_compactly(parameter)
        x, varying = self._view_as_operand(operand, parameter), operand.find_varying_axes(parameter)
        for axis in range(x.rank):
            x = x if axis in varying else x.take_run(axis, 0, 1)
        return x

    def _read_levels(self, operand: QuantizedOperand) -> Levels:
        levels, zero = operand.source.input, operand.zero_point
        zero_point = None if zero is None else self._read_parameter(operand, zero)
        values = self._view_as_operand(operand, self.signed.get(levels, levels))
        if levels in self.signed:
            return Levels(values, narrow_products.shift_zero_point(values, zero_point))
        return Levels.of(values, zero_point)


def _find_first_user(value: SSAValue) -> Operation:
    users = {use.operation for use in value.uses}
    op = value.owner.first_op if isinstance(value.owner, Block) else value.owner
    while op is not None and op not in users:
        op = op.next_op
    assert op is not None
    return op


def _erase_unused(function: FuncOp) -> None:
    for op in reversed([*function.body.ops]):
        if isinstance(op, mx.TensorOp) and not op.result.uses:
            Rewriter.erase_op(op)

"""Recognise the float dots and convolutions that can multiply their operands' 8-bit levels instead.

Both operands must be views of a `dequantizelinear` whose scale and zero point are the same for all
the terms of a sum. The pass `fold-quantization` rewrites such products, and the reference allows
for the numerics of their instructions.
"""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import Var
from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.conversions import DequantizeLinearOp
from mixr.dialects.migraphx.convolutions import ConvolutionOp
from mixr.dialects.migraphx.dots import DotOp
from mixr.dialects.migraphx.literal import LiteralOp
from mixr.dialects.migraphx.shaped import shaped
from mixr.dialects.migraphx.views import ViewOp, unbroadcast
from mixr.dtypes import DType

MAX_INTEGER_TERMS = (2**31 - 1) // 255**2
"""A longer sum of levels, less their zero points, could overflow 32 bits."""


@dataclass(frozen=True)
class QuantizedOperand:
    """An operand of a product is some views, in order, of what one op dequantizes."""

    source: DequantizeLinearOp
    views: tuple[ViewOp, ...]

    @staticmethod
    def match(value: SSAValue) -> "QuantizedOperand | None":
        views: list[ViewOp] = []
        while isinstance(op := value.owner, ViewOp):
            views.insert(0, op)
            value = op.input
        return QuantizedOperand(op, tuple(views)) if isinstance(op, DequantizeLinearOp) else None

    @property
    def dtype(self) -> DType:
        return self.source.inputs[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source, *self.views)[-1].type.shape

    @property
    def zero_point(self) -> SSAValue | None:
        bias = self.source.bias
        return None if bias is None or find_splat(bias) == 0 else bias

    def find_varying_axes(self, parameter: SSAValue) -> set[int]:
        """Return the axes of the operand along which its scale or its zero point may change."""
        if find_splat(parameter) is not None:
            return set()
        axes = [Var(f"i{axis}", n) for axis, n in enumerate(self.shape)]
        at = tuple(axis.expr for axis in axes)
        for view in reversed(self.views):
            at = view.to_operand(at)
        at = unbroadcast(at, shaped(parameter).shape)
        while isinstance(op := parameter.owner, ViewOp):
            at, parameter = op.to_operand(at), op.input
        type, is_argument = shaped(parameter), not isinstance(op, TensorOp)
        moving = (x for x, step in zip(at, type.strides) if step != 0 or not is_argument)
        used = {axis for index in moving for axis in index.vars}
        return {i for i, axis in enumerate(axes) if axis in used and axis.extent != 1}

    def has_levels_for(self, summed: set[int]) -> bool:
        """Tell whether its levels have 8 bits, and its parameters can move out of a sum over some axes."""
        if self.dtype.bits != 8 or self.dtype.name == "f8E8M0FNU":
            return False
        if (zero := self.zero_point) is not None:
            is_level = shaped(zero).dtype.bits <= 8 and shaped(zero).dtype.kind == self.dtype.kind
            if self.dtype.is_float or not is_level or self.find_varying_axes(zero) & summed:
                return False
        return not self.find_varying_axes(self.source.scale) & summed


def find_splat(value: SSAValue) -> float | None:
    """Return the number that fills a value, if that is a literal or a view of one."""
    while isinstance(op := value.owner, ViewOp):
        value = op.input
    is_splat = isinstance(op, LiteralOp) and op.distinct.size == 1
    return float(op.distinct.flat[0]) if isinstance(op, LiteralOp) and is_splat else None


def match_narrow_product(op: TensorOp) -> tuple[QuantizedOperand, QuantizedOperand] | None:
    """Return the operands of a product that gains by multiplying their levels, and else None."""
    if not isinstance(op, DotOp | ConvolutionOp) or op.type.dtype.bits > 32:
        return None
    a, b = QuantizedOperand.match(op.lhs), QuantizedOperand.match(op.rhs)
    if not a or not b or a.dtype.is_float != b.dtype.is_float or 0 in (*a.shape, *b.shape):
        return None
    if not a.dtype.is_float and not sizes.is_at_most(op.num_terms, MAX_INTEGER_TERMS):
        return None
    if isinstance(op, DotOp):
        summed = {len(a.shape) - 1}, {len(b.shape) - 2}
    else:
        summed = (set(range(1, len(a.shape))),) * 2
        is_shifted = any(x.zero_point is not None or x.dtype.is_unsigned for x in (a, b))
        if is_shifted and op.groups > 1 and b.shape[1] == 1:
            return None  # No matrix instruction would pay for the corrections of so short a sum.
    return (a, b) if a.has_levels_for(summed[0]) and b.has_levels_for(summed[1]) else None

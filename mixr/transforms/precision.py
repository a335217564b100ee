"""Run f32 dots and convolutions at a lower precision.

Only their operands are rounded. Sums, norms, softmax, masks and residuals stay in f32, and so do
the function's own types.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import functions, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DType, bf16, f16, f32
from mixr.errors import Error
from mixr.reference.arrays import Array, to_tf32

PRECISIONS = {"fp16": f16, "bf16": bf16, "tf32": f32}


@dataclass(frozen=True)
class LowerPrecision(ModulePass):
    """Round the operands of f32 dots and convolutions to fp16, bf16 or tf32."""

    name = "lower-precision"

    to: str = "fp16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            lower_precision(function, [], self.to)


def precision_named(name: str) -> DType:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise Error(f"unknown precision {name!r}; use {', '.join(PRECISIONS)}")
    return PRECISIONS[name]


def lower_precision(function: FuncOp, weights: Sequence[Array], precision: str) -> list[Array]:
    """Returns the weights that the function then takes."""
    held: dict[SSAValue, Array] = dict(
        zip(function.args[len(function.args) - len(weights) :], weights)
    )
    rounding = _Rounding(function, held, precision_named(precision))
    for op in list(function.body.ops):
        if (
            not isinstance(op, mx.ContractionOp)
            or {x.dtype for x in op.inputs} != {f32}
            or op["precision"]
        ):
            continue
        if all(map(rounding.fits, op.operands)):
            op.operands = [
                rounding.of(x, op, by_columns=x is op.rhs and isinstance(op, mx.DotOp))
                for x in op.operands
            ]
            op.attributes |= rounding.marks
    return signature.drop_unused_weights(function, held)


class _Rounding:
    def __init__(self, function: FuncOp, weights: dict[SSAValue, Array], dtype: DType):
        self.block, self.weights, self.dtype = function.body.block, weights, dtype
        self.marks = {"precision": StringAttr("tf32")} if dtype is f32 else {}
        self.made: dict[SSAValue, SSAValue] = {}

    def fits(self, value: SSAValue) -> bool:
        """False for a constant that would overflow. Its contraction stays in f32."""
        while isinstance(value.owner, mx.ViewOp):
            value = value.owner.input
        data = (
            value.owner.distinct
            if isinstance(value.owner, mx.LiteralOp)
            else self.weights.get(value)
        )
        return (
            data is None or max(data.max(initial=0), -data.min(initial=0)) <= self.dtype.limits[1]
        )

    def of(self, value: SSAValue, user: Operation, by_columns: bool = False) -> SSAValue:
        """Rounded before any views, so that all of a value's users share one rounded copy."""
        if value not in self.made:
            old, source = shaped(value), value.owner
            type = Shaped.of(old.shape, self.dtype, old.strides)
            if value in self.weights:
                data = to_tf32(self.weights[value]) if self.marks else self.weights[value]
                if self.marks and by_columns and old.strides == (old.shape[-1], 1):
                    # tf32 instructions read a matrix only along its depth.
                    type, data = (
                        Shaped.of(old.shape, f32, (1, old.shape[0])),
                        data.reshape(old.shape).T,
                    )
                self.made[value] = self.block.insert_arg(type, len(self.block.args))
                self.weights[self.made[value]] = data.astype(self.dtype.numpy).reshape(-1)
                return self.made[value]
            if isinstance(source, mx.ViewOp):
                op = source.make([self.of(source.input, user)], [type], **source.properties)
            else:
                op = mx.ConvertOp.make([value], [type], **self.marks)
            op.location = user.location
            Rewriter.insert_op(op, InsertPoint.before(user))
            self.made[value] = op.result
        return self.made[value]

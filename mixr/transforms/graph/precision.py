"""Run f32 dots and convolutions at a lower precision.

Only their operands are rounded. Sums, norms, softmax, masks and residuals stay in f32, and so do
the function's own types. So does a product that rounding would harm or would not speed up.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.algebra.hints import expecting, hint
from mixr.dialects import dims, functions, products, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.values import Array, to_tf32
from mixr.dialects.syntax import location_of
from mixr.dtypes import DType, bf16, f16, f32
from mixr.support.errors import Error
from mixr.transforms.graph.integer_flow import (
    LEAST_DEPTH,
    IntegerFlow,
    find_angles,
    find_constant_behind,
)

PRECISIONS = {"fp16": f16, "bf16": bf16, "tf32": f32}
QUANTIZED = "int8", "fp8", "int4"
LEAST_WORK = 512
"""Multiplications, which is half of what the smallest matrix instruction does at once."""


class Recipe(ABC):
    """A recipe is a precision that was fitted to one model. It prints as that precision's name."""

    @abstractmethod
    def mark_unfit(self, function: FuncOp, weights: Sequence[Array]) -> None:
        """Mark the products that stay as they are."""

    @abstractmethod
    def apply(self, function: FuncOp, weights: Sequence[Array]) -> list[Array]:
        """Rewrite a function, and return the weights that it then takes."""


Precision = str | Recipe


@dataclass(frozen=True)
class LowerPrecision(ModulePass):
    """Round the operands of f32 dots and convolutions to fp16, bf16 or tf32."""

    name = "lower-precision"

    to: str = "fp16"
    keep: tuple[str, ...] = ()
    """The nodes, or the results, whose products stay in f32."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        products.keep_in_module(op, self.keep)
        for function in functions.graphs(op):
            lower_precision(function, [], self.to)


def precision_named(name: str) -> DType:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise Error(f"unknown precision {name!r}; use {', '.join(PRECISIONS)}")
    return PRECISIONS[name]


def check_budget(precision: Precision | None, is_calibrated: bool, max_error: object) -> None:
    """Refuse calibration inputs and a `max_error` that do not suit a precision."""
    if precision not in QUANTIZED:
        if is_calibrated or max_error is not None:
            raise Error(f"calibration and max_error need a precision of {', '.join(QUANTIZED)}")
    elif not is_calibrated and (precision != "int4" or max_error is not None):
        needs = "max_error" if precision == "int4" else precision
        raise Error(f"{needs} needs calibration inputs; give calibration= or --calibration")
    is_number = isinstance(max_error, Real) and not isinstance(max_error, bool)
    if max_error is not None and not (is_number and 0 < float(max_error) < math.inf):  # pyright: ignore
        raise Error(f"max_error must be a positive number, such as 0.02, but is {max_error!r}")


def check_request(precision: Precision | None, keep: str | Iterable[str] | None) -> list[str]:
    """Check a caller's `precision` and `keep`, and return the names to keep."""
    known = [*PRECISIONS, *QUANTIZED]
    is_known = isinstance(precision, Recipe) or (isinstance(precision, str) and precision in known)
    if precision is not None and not is_known:
        raise Error(f"unknown precision {precision!r}; use {', '.join(known)}")
    if keep is None:
        return []
    names = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(name, str) for name in names):
        raise Error(f"keep must be a list of node names, but is {keep!r}")
    if names and precision is None:
        raise Error("keep names the nodes that a lower precision leaves alone, so give a precision")
    return names


def lower_precision(
    function: FuncOp, weights: Sequence[Array], precision: Precision
) -> list[Array]:
    """Round the operands of a function's products, and return the weights that it then takes."""
    if isinstance(precision, Recipe):
        return precision.apply(function, weights)
    mark_unfit(function, weights, precision)
    held = map_arguments_to_weights(function, weights)
    rounding = OperandRounder(function, held, precision_named(precision))
    for op in list_products_to_round(function):
        op.operands = [
            rounding.of(x, op, by_columns=x is op.rhs and isinstance(op, mx.DotOp))
            for x in op.operands
        ]
        op.attributes |= rounding.marks
    return signature.drop_unused_weights(function, held)


def list_products_to_round(function: FuncOp) -> list[mx.ContractionOp]:
    """List the f32 products that are not marked to be kept."""
    return [
        op
        for op in products.walk_products(function)
        if _is_plain_f32(op) and not products.find_keep_reason(op)
    ]


def list_kept_products(function: FuncOp) -> list[mx.ContractionOp]:
    return [
        op
        for op in products.walk_products(function)
        if (_is_plain_f32(op) or products.WIDTH in op.attributes) and products.find_keep_reason(op)
    ]


def mark_unfit(function: FuncOp, weights: Sequence[Array], precision: Precision) -> None:
    """Mark, each with its reason, the products that rounding would harm or would not speed up."""
    if isinstance(precision, Recipe):
        precision.mark_unfit(function, weights)
    else:
        mark_unfit_products(function, weights, precision, list_products_to_round(function))


def mark_unfit_products(
    function: FuncOp, weights: Sequence[Array], precision: str, ops: Sequence[mx.ContractionOp]
) -> None:
    if any(op.dialect_name() == "host" for op in function.body.ops):
        message = f"@{functions.name_of(function)} is lowered already, so its precision is fixed"
        raise Error(message, location_of(function))
    functions.argument_types(function)  # This refuses an argument that is no tensor.
    with expecting(dims.read_scenario(function)):
        _mark_unfit(function, weights, precision, ops)


def _mark_unfit(
    function: FuncOp, weights: Sequence[Array], precision: str, ops: Sequence[mx.ContractionOp]
) -> None:
    held, largest = (
        map_arguments_to_weights(function, weights),
        precision_named(precision).limits[1],
    )
    flow, periodic = IntegerFlow(function, held), find_angles(function)

    def overflows(value: SSAValue) -> bool:
        data = find_constant_behind(value, held)
        return data is not None and max(data.max(initial=0), -data.min(initial=0)) > largest

    for op in ops:
        if origin := flow.origin(op):
            products.mark_kept(op, f"it is fed by {origin}")
        elif op.result in periodic:
            products.mark_kept(op, "its result is the angle of a sine or a cosine")
        elif hint(op.num_terms) < LEAST_DEPTH:
            products.mark_kept(op, f"its sums have under {LEAST_DEPTH} terms, too few to gain")
        elif hint(op.type.count * op.num_terms) < LEAST_WORK:
            products.mark_kept(op, f"it has under {LEAST_WORK} multiplications, too few to gain")
        elif any(map(overflows, op.operands)):
            products.mark_kept(op, f"its weights would overflow {precision}")


def _is_plain_f32(op: mx.ContractionOp) -> bool:
    return {x.dtype for x in op.inputs} == {f32} and not op.is_tf32


def map_arguments_to_weights(function: FuncOp, weights: Sequence[Array]) -> dict[SSAValue, Array]:
    return dict(zip(function.args[len(function.args) - len(weights) :], weights))


class OperandRounder:
    def __init__(self, function: FuncOp, weights: dict[SSAValue, Array], dtype: DType):
        self.block, self.weights, self.dtype = function.body.block, weights, dtype
        self.marks = {"precision": StringAttr("tf32")} if dtype is f32 else {}
        self.made: dict[SSAValue, SSAValue] = {}

    def of(self, value: SSAValue, user: Operation, by_columns: bool = False) -> SSAValue:
        """Round a value before any views of it, so that all of its users share one copy."""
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

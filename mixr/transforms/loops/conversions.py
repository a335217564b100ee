"""Casts and constants in upstream's terms, with the values that mixr gives them.

Three kinds of cast become a call of a small function in the module:

- A float saturates to an integer, where `arith.fptosi` would give poison.
- MLIR 19 cannot compile floats under 16 bits, so they are held in an i8 and converted by its bits.
- An f64 narrows to 16 bits in one rounding, for which upstream's runner has no routine.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import Rewriter

from mixr.algebra.scalar import Apply
from mixr.dialects.nests import is_minifloat, scalar_type
from mixr.dialects.syntax import dtype_of, type_of
from mixr.dtypes import DTYPES, DType, bf16, f16, f32, f64
from mixr.schedules.builder import Builder, Value
from mixr.schedules.common import minifloats
from mixr.transforms.loops.builder import LoopBuilder
from mixr.transforms.loops.symbols import ModuleSymbols

FLOAT_CASTS = "arith.extf", "arith.truncf"
SATURATING_CASTS = "arith.fptosi", "arith.fptoui"
CASTS = {
    *FLOAT_CASTS,
    *SATURATING_CASTS,
    *(f"arith.{kind}" for kind in ("extsi", "extui", "trunci", "sitofp", "uitofp", "bitcast")),
}


def make_constant(b: LoopBuilder, dtype: DType, value: float | int) -> SSAValue:
    if dtype.is_float:
        with np.errstate(all="ignore"):
            rounded = np.array(value).astype(dtype.numpy)
        value = int(rounded.view(np.int8)) if is_minifloat(dtype) else float(rounded)
    return b.constant(scalar_type(dtype), value)


def convert(
    b: LoopBuilder, symbols: ModuleSymbols, user: Operation, cast: Apply, x: SSAValue
) -> SSAValue:
    """Return the result of a cast, named after its operand: %bias_elem becomes %bias_f32."""
    source, result = cast.args[0].type, cast.type
    stem = (x.name_hint or "value").removesuffix("_elem").removesuffix(f"_{source}")
    name, arguments = f"{stem}_{result}", {"x": x.type}
    if cast.op in SATURATING_CASTS:
        sign = "u" if cast.op == "arith.fptoui" else "s"
        build = partial(_saturate, op=cast.op, result=result)
        helper = symbols.define_helper(user, f"{source}_to_{sign}{result}", arguments, build)
        return b.call(helper, x, name=name)
    is_native = not is_minifloat(source) and not is_minifloat(result)
    if cast.op in FLOAT_CASTS and (not is_native or (source is f64 and result is not f32)):
        build = partial(_spell_out, op=cast.op, source=source, result=result)
        helper = symbols.define_helper(
            user, f"{source}_to_{result}", arguments, build, finish=_expand
        )
        return b.call(helper, x, name=name)
    if x.type == scalar_type(result):  # It casts between a minifloat and its bits.
        return x
    return b.apply(cast.op, x, to=scalar_type(result), name=name)


def _saturate(b: LoopBuilder, x: SSAValue, op: str, result: DType) -> SSAValue:
    """Truncate toward zero. What is out of range gives the nearest integer in it, and NaN gives 0."""
    low, end = (
        (0, 2**result.bits) if op == "arith.fptoui" else (result.limits[0], -result.limits[0])
    )
    whole = b.apply(op, x, to=scalar_type(result), name="truncated")
    whole = b.apply(
        "arith.select", b.compare("oge", x, end, "too_high"), end - 1, whole, name="capped"
    )
    whole = b.apply("arith.select", b.compare("ole", x, low, "too_low"), low, whole, name="clamped")
    return b.apply("arith.select", b.compare("uno", x, x, "is_nan"), 0, whole, name="saturated")


def _spell_out(b: LoopBuilder, x: SSAValue, op: str, source: DType, result: DType) -> SSAValue:
    """Build the cast on the floats' own types, for `_expand` to take apart."""
    if is_minifloat(source):
        x = b.apply("arith.bitcast", x, to=type_of(source))
    y = b.apply(op, x, to=type_of(result))
    return b.apply("arith.bitcast", y, to=scalar_type(result)) if is_minifloat(result) else y


def _expand(helper: FuncOp) -> None:
    """Leave only integer arithmetic in a helper. The casts to and from each minifloat then cancel."""
    PatternRewriteWalker(ExpandFloatCast((f16, bf16))).rewrite_region(helper.body)
    for op in list(helper.body.ops):
        inner = op.operands[0].owner if op.name == "arith.bitcast" else None
        if (
            isinstance(inner, Operation)
            and inner.name == op.name
            and is_minifloat(dtype_of(op.operand_types[0]))
        ):
            Rewriter.replace_op(op, [], inner.operands)
            Rewriter.erase_op(inner)


@dataclass
class ExpandFloatCast(RewritePattern):
    """Rewrite a cast to or from a narrow float that is not `native` as integer arithmetic."""

    native: Collection[DType]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        types = (*op.operand_types, *op.result_types)
        if op.name not in FLOAT_CASTS or not all(str(type) in DTYPES for type in types):
            return
        b, result, direct = Builder(), dtype_of(op.results[0].type), (f32, f64, *self.native)
        x = Value(b, op.operands[0], ())
        if x.dtype not in direct:
            y = minifloats.widen(x).to(result)
        elif x.dtype is f64 and result is not f32:
            y = minifloats.round_to_odd(x).to(result)
        elif result not in direct:
            y = minifloats.narrow(x.to(f32), result)
        else:
            return
        expansion = [b.entry.detach_op(inner) for inner in list(b.entry.ops)]
        for inner in expansion:
            inner.location = op.location
        rewriter.replace(op, expansion, [y.ssa])

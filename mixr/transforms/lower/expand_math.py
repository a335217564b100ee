"""Rewrite the math that a target lacks into the arithmetic that it has."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from mixr import targets
from mixr.dialects import arithmetic, fast_ir, functions, simt
from mixr.dialects.syntax import dtype_of, length_of, location_of
from mixr.dtypes import f32, f64
from mixr.schedules.builder import Builder, RegisterAxis, Value, sort_axes
from mixr.schedules.common import elementary, minifloats
from mixr.schedules.cpu import elementary as simd

EXPANDED = {
    f"math.{kind}" for kind in ["exp", "log", "tanh", "erf", "powf", "rsqrt", "sin", "cos", "atan"]
}
REWRITTEN = EXPANDED | {"arith.extf", "arith.truncf"}


@dataclass
class ExpandOp(RewritePattern):
    """Replace an elementary function, or a conversion that the target lacks, by its arithmetic."""

    target: targets.Target

    def applies(self, op: Operation) -> bool:
        if op.name not in REWRITTEN:
            return False
        source, result = dtype_of(op.operands[0].type), dtype_of(op.results[0].type)
        if op.name in EXPANDED:
            return result in (f32, f64)
        direct = (f32, f64, *self.target.native_floats)
        if op.name == "arith.extf":
            return source not in direct
        if source is f32 and result.bits == 8 and self._saturates_natively(op):
            return False
        return result not in direct or (source is f64 and result is not f32)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not self.applies(op):
            return
        b, axes = Builder(), sort_axes([RegisterAxis("e", length_of(op.results[0].type))])
        operands = [Value(b, operand, axes) for operand in op.operands]
        increment = _find_increment(op) if op.name == "math.tanh" and self._is_quick(op) else None
        result = elementary.one_plus_tanh(*operands) if increment else self._expand(op, *operands)
        expansion = list(b.entry.ops)
        for inner in expansion:
            inner.detach()
            inner.location = op.location
        rewriter.replace(op, expansion, [result.broadcast(axes).ssa])
        if increment:  # The expansion has added the 1 already.
            rewriter.replace(increment, [], [result.broadcast(axes).ssa])

    def _saturates_natively(self, op: Operation) -> bool:
        """Tell whether a conversion is of a clamped value, to a type of the chip's wgmma."""
        result = dtype_of(op.results[0].type)
        is_native = isinstance(self.target, targets.Gpu) and result in self.target.wgmma_inputs
        return is_native and arithmetic.find_clamped(op.operands[0], *result.limits) is not None

    def _is_quick(self, op: Operation) -> bool:
        """Tell whether a function may use a GPU's approximate instructions."""
        is_f32 = dtype_of(op.results[0].type) is f32
        return bool(arithmetic.flag_of(op)) and is_f32 and isinstance(self.target, targets.Gpu)

    def _expand(self, op: Operation, x: Value, *others: Value) -> Value:
        approximate, result = bool(arithmetic.flag_of(op)), dtype_of(op.results[0].type)
        hardware = self._is_quick(op)
        if isinstance(self.target, targets.Cpu) and result is f32 and op.name in simd.FUNCTIONS:
            return simd.FUNCTIONS[op.name](x)
        match op.name:
            case "arith.extf":
                return minifloats.widen(x).to(result)
            case "arith.truncf" if x.dtype is f64 and result is not f32:
                return minifloats.round_to_odd(x).to(result)
            case "arith.truncf":
                return minifloats.narrow(x, result)
            case "math.exp":
                return elementary.exp(x, hardware)
            case "math.log":
                return elementary.log(x)
            case "math.tanh":
                return elementary.tanh(x, hardware)
            case "math.erf":
                return elementary.erf(x, hardware)
            case "math.sin" | "math.cos":
                return elementary.sine(x, int(op.name == "math.cos"))
            case "math.atan":
                return elementary.atan(x)
            case "math.powf":
                return elementary.power(x, others[0], approximate)
        return 1 / x.b.apply("math.sqrt", x)


def _find_increment(op: Operation) -> Operation | None:
    """Return the op that adds 1 to an op's result, if that is its only use."""
    user = op.results[0].get_user_of_unique_use()
    adds_one = isinstance(user, arith.AddfOp) and 1 in map(arithmetic.find_splat, user.operands)
    return user if adds_one else None


@dataclass(frozen=True)
class ExpandMath(ModulePass):
    """Spell out exp, log, tanh, erf, pow, and conversions of floats that the target lacks."""

    name = "expand-math"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in op.ops:
            if isinstance(inner, ModuleOp):
                self.apply(ctx, inner)
            elif isinstance(inner, FuncOp) and simt.is_kernel(inner):
                expand_math(inner)


def expand_math(kernel: FuncOp) -> None:
    target = targets.get_target(functions.arch_of(kernel) or "", location_of(kernel))
    pattern = ExpandOp(target)
    while found := [x for x in fast_ir.list_nested_ops(kernel.body.block) if pattern.applies(x)]:
        for op in found:  # An expansion may hold further functions, which the next round finds.
            pattern.match_and_rewrite(op, PatternRewriter(op))

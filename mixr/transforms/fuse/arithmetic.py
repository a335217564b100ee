"""The scalar arithmetic of each elementwise op.

An element is held in its type's `computed` form: f32 for narrower floats, and a signless
integer of at least eight bits.
"""

import math
from collections.abc import Sequence

from mixr.algebra.index import num_points
from mixr.algebra.scalar import (
    APPROXIMATE,
    Apply,
    At,
    Constant,
    Contraction,
    Input,
    Reduce,
    Scalar,
    apply,
    cast,
    constant,
    walk,
)
from mixr.dialects import migraphx as mx
from mixr.dtypes import DType, f64, i1, i32
from mixr.transforms.fuse import special

COMPARISONS = {
    "equal": "eq",
    "greater": "gt",
    "greater_or_equal": "ge",
    "less": "lt",
    "less_or_equal": "le",
}

SELECTIONS = {"arith.select", "arith.maximumf", "arith.minimumf", "arith.negf", "math.absf"}
PRODUCTS = {
    "arith.mulf",
    *(f"math.{kind}" for kind in ("exp", "log", "tanh", "erf", "powf", "sin", "cos", "atan")),
}
"""The ops that may end in a multiplication, once they are expanded."""


def loaded(stored: Scalar, dtype: DType) -> Scalar:
    return cast(stored, dtype.computed) if dtype.is_float else wrapped(stored, dtype)


def to_store(value: Scalar, dtype: DType) -> Scalar:
    if dtype.is_float:
        return cast(value, dtype)
    mask = constant(value.type, (1 << dtype.bits) - 1)
    return apply("arith.andi", value, mask) if dtype.bits < 8 else value


def is_widened(x: Scalar, dtype: DType) -> bool:
    return isinstance(x, Apply) and x.op == "arith.extf" and x.args[0].type is dtype


def round_to(x: Scalar, dtype: DType) -> Scalar:
    """Round a wide element to a narrow float, unless it only selects among such floats."""

    def selects(node: Scalar) -> bool:
        if node.type is not x.type:  # A condition or a position.
            return False
        if isinstance(node, Reduce):
            return node.combiner in SELECTIONS
        return isinstance(node, At) or (isinstance(node, Apply) and node.op in SELECTIONS)

    def is_exact(node: Scalar) -> bool:
        if node.type is not x.type or selects(node) or isinstance(node, Constant):
            return True
        is_truth = isinstance(node, Apply) and node.op == "arith.uitofp" and node.args[0].type is i1
        return is_truth or is_widened(node, dtype)

    if all(map(is_exact, walk([x], stop=lambda node: not selects(node)))):
        return x
    return cast(cast(x, dtype), x.type)


def may_be_product(x: Scalar) -> bool:
    """Whether a back end might fuse the last step of `x` into an addition."""
    passing = "arith.negf", "arith.select", "arith.extf", "arith.truncf"

    def passes_on(node: Scalar) -> bool:
        if isinstance(node, Reduce):
            return num_points(node.axes) == 1
        return isinstance(node, At) or (isinstance(node, Apply) and node.op in passing)

    def multiplies(node: Scalar) -> bool:
        if isinstance(node, Reduce):
            return node.combiner in PRODUCTS
        # A contraction, and so a kernel's accumulator, may have only one term.
        return isinstance(node, Input | Contraction) or (
            isinstance(node, Apply) and node.op in PRODUCTS
        )

    return any(map(multiplies, walk([x], stop=lambda node: not passes_on(node))))


def wrapped(value: Scalar, dtype: DType) -> Scalar:
    """A byte with its low bits extended, for an integer narrower than that."""
    if dtype.is_float or dtype.bits >= 8:
        return value
    spare = constant(value.type, 8 - dtype.bits)
    return shifted_right(apply("arith.shli", value, spare), spare, dtype.is_unsigned)


def shifted_right(x: Scalar, amount: Scalar, unsigned: bool) -> Scalar:
    return apply("arith.shrui" if unsigned else "arith.shrsi", x, amount)


def compare(predicate: str, a: Scalar, b: Scalar, dtype: DType) -> Scalar:
    if dtype.is_float:
        return apply("arith.cmpf", a, b, flag=f"o{predicate}")
    sign = "" if predicate == "eq" else "u" if dtype.is_unsigned else "s"
    return apply("arith.cmpi", a, b, flag=sign + predicate)


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return apply("arith.select", condition, a, b)


def extreme(which: str, dtype: DType) -> str:
    """The op that takes the `max` or the `min` of two elements."""
    if dtype.is_float:
        return f"arith.{which}imumf"
    return f"arith.{which}{'u' if dtype.is_unsigned else 's'}i"


def combiner(op: mx.ReduceOp | mx.SoftmaxOp) -> str:
    """The op that combines two elements of a reduction."""
    dtype, kind = op.type.dtype, op.name.rpartition("_")[2]
    if kind in ("max", "min"):
        return extreme(kind, dtype)
    return f"arith.{'mul' if kind == 'prod' else 'add'}{'f' if dtype.is_float else 'i'}"


def precision(dtype: DType) -> str:
    return APPROXIMATE if dtype.bits < 32 else ""


def convert(x: Scalar, source: DType, to: DType) -> Scalar:
    if to.is_float:
        wide = x if source.is_float else cast(x, to.computed, source.is_unsigned)
        return cast(cast(wide, to), to.computed)
    if source.is_float:
        if to.bits < 8:
            x = _within(x, to, source)
        return cast(x, to.computed, to.is_unsigned)
    return wrapped(cast(x, to.computed, source.is_unsigned), to)


def divide(a: Scalar, b: Scalar, dtype: DType) -> Scalar:
    if dtype.is_float:
        if precision(dtype) and isinstance(b, Constant) and 1e-9 < abs(b.value) < 1e9:
            return apply("arith.mulf", a, constant(a.type, 1 / b.value))
        return apply("arith.divf", a, b, flag=precision(dtype))
    # A processor traps on a divisor of 0, and on the least integer over -1.
    zero, one = constant(a.type, 0), constant(a.type, 1)
    by_zero = compare("eq", b, zero, dtype)
    if dtype.is_unsigned:
        return select(by_zero, zero, apply("arith.divui", a, select(by_zero, one, b)))
    negates = compare("eq", b, constant(a.type, -1), dtype)
    quotient = apply("arith.divsi", a, select(apply("arith.ori", by_zero, negates), one, b))
    return select(by_zero, zero, select(negates, apply("arith.subi", zero, a), quotient))


def elementwise(op: mx.ElementwiseOp, args: Sequence[Scalar]) -> Scalar:
    types, dtype = [x.dtype for x in op.inputs], op.type.dtype
    match op:
        case mx.ConvertOp() if op["precision"] == "tf32":
            return special.to_tf32(args[0])
        case mx.ConvertOp():
            return convert(args[0], types[0], dtype)
        case mx.BitCastOp():
            return loaded(
                Apply(dtype.stored, "arith.bitcast", (to_store(args[0], types[0]),), ""), dtype
            )
        case mx.WhereOp():
            return select(_is_set(args[0]), args[1], args[2])
        case mx.ClipOp():
            return _clamp(args[0], args[1], args[2], dtype)
        case mx.QuantizeLinearOp():
            return _quantize(args, types[0], dtype)
        case mx.DequantizeLinearOp():
            x, scale, *bias = (cast(a, dtype.computed, t.is_unsigned) for a, t in zip(args, types))
            return apply("arith.mulf", apply("arith.subf", x, *bias) if bias else x, scale)
    if op.kind in COMPARISONS:
        return cast(compare(COMPARISONS[op.kind], args[0], args[1], dtype), dtype.computed)
    if op.kind in ("max", "min"):
        return apply(extreme(op.kind, dtype), *args)
    if op.kind == "relu":
        return apply(extreme("max", dtype), args[0], constant(dtype.computed, 0))
    if op.kind in ("div", "recip"):
        dividend = args[0] if op.kind == "div" else constant(dtype.computed, 1)
        return wrapped(divide(dividend, args[-1], dtype), dtype)
    if dtype.is_float:
        return _float(op.kind, args, precision(dtype))
    return wrapped(_integer(op.kind, args, dtype), dtype)


def exact_elementwise(op: mx.ElementwiseOp, args: Sequence[Scalar]) -> Scalar:
    """Compute an op without the shortcuts that change the last bit of its result."""
    dtype, last = op.type.dtype, args[-1]
    if not dtype.is_float:
        return elementwise(op, args)
    match op.kind:
        case "add":  # A back end may fuse a product into an addition, but not into a subtraction.
            return apply("arith.subf", args[0], apply("arith.negf", last))
        case "div" if not (isinstance(last, Constant) and abs(math.frexp(last.value)[0]) == 0.5):
            return apply("arith.divf", *args)
        case "recip":
            return apply("arith.divf", constant(last.type, 1), last)
        case "pow" if dtype is f64:
            return special.exact_power(args[0], last, _float("pow", args, ""))
        case "pow" | "exp" | "tanh" | "erf" | "sigmoid":
            return _float(op.kind, args, "")
    return elementwise(op, args)


def _clamp(x: Scalar, low: Scalar, high: Scalar, dtype: DType) -> Scalar:
    return apply(extreme("min", dtype), apply(extreme("max", dtype), x, low), high)


def _within(x: Scalar, limits_of: DType, dtype: DType) -> Scalar:
    low, high = (constant(x.type, limit) for limit in limits_of.limits)
    return _clamp(x, low, high, dtype)


def _is_set(mask: Scalar) -> Scalar:
    """mask != 0. A comparison that was widened and converted is the comparison again."""
    inner = mask
    while isinstance(inner, Apply) and len(inner.args) == 1 and inner.op.startswith("arith."):
        if inner.op in ("arith.negf", "arith.bitcast"):
            break
        inner = inner.args[0]
    if inner.type.bits == 1:
        return inner
    return apply("arith.cmpi", mask, constant(mask.type, 0), flag="ne")


def _quantize(args: Sequence[Scalar], source: DType, to: DType) -> Scalar:
    x, scale, *bias = args
    steps = apply("arith.divf", x, scale)
    if not to.is_float:
        steps = cast(apply("math.roundeven", steps), f64 if to.bits >= i32.bits else steps.type)
    if bias:
        steps = apply("arith.addf", steps, cast(bias[0], steps.type, to.is_unsigned))
    return convert(_within(steps, to, source), source, to)


def _float(kind: str, args: Sequence[Scalar], flag: str) -> Scalar:
    x, one = args[0], constant(args[0].type, 1)
    if kind in ("add", "sub", "mul", "neg"):
        return apply(f"arith.{kind}f", *args)
    if kind in ("abs", "ceil", "floor"):
        return apply("math.absf" if kind == "abs" else f"math.{kind}", x)
    if kind == "nearbyint":
        return apply("math.roundeven", x)
    if kind == "isnan":
        return cast(apply("arith.cmpf", x, x, flag="une"), x.type)
    if kind in special.FUNCTIONS:
        return special.FUNCTIONS[kind](*args)
    if kind == "sigmoid":
        # From the side that is near 0, where exp cannot overflow and no accuracy is lost.
        decay = apply("math.exp", apply("arith.negf", apply("math.absf", x)), flag=flag)
        tail = apply("arith.divf", decay, apply("arith.addf", one, decay), flag=flag)
        positive = apply("arith.cmpf", x, constant(x.type, 0), flag="ogt")
        return select(positive, apply("arith.subf", one, tail), tail)
    if kind == "pow":
        if isinstance(args[1], Constant) and args[1].value in (1, 2, 3):
            square = apply("arith.mulf", x, x)
            return [x, square, apply("arith.mulf", square, x)][int(args[1].value) - 1]
        return apply("math.powf", *args, flag=flag)
    return apply(f"math.{kind}", x, flag=flag)


def _integer(kind: str, args: Sequence[Scalar], dtype: DType) -> Scalar:
    x, zero = args[0], constant(args[0].type, 0)
    if kind in ("add", "sub", "mul"):
        return apply(f"arith.{kind}i", *args)
    if kind == "neg":
        return apply("arith.subi", zero, x)
    if kind == "abs" and not dtype.is_unsigned:
        return apply("arith.maxsi", x, apply("arith.subi", zero, x))
    if kind in ("abs", "ceil", "floor"):
        return x
    if kind == "fmod":
        rest = apply("arith.subi", x, apply("arith.muli", divide(x, args[1], dtype), args[1]))
        return select(compare("eq", args[1], zero, dtype), zero, rest)
    if kind.startswith("bitwise"):
        return apply(f"arith.{kind.removeprefix('bitwise_')}i", *args)
    if kind.startswith("shift"):
        last = constant(x.type, x.type.bits - 1)
        amount = apply("arith.minui", args[1], last)
        if kind == "shift_right" and not dtype.is_unsigned:
            return apply("arith.shrsi", x, amount)
        moved = apply("arith.shli" if kind == "shift_left" else "arith.shrui", x, amount)
        return select(apply("arith.cmpi", args[1], last, flag="ule"), moved, zero)
    if kind == "pow":
        return _integer_power(x, args[1], dtype)
    return convert(_float(kind, [cast(x, f64, dtype.is_unsigned)], ""), f64, dtype)


def _integer_power(base: Scalar, exponent: Scalar, dtype: DType) -> Scalar:
    """By squaring. A negative power truncates to 0 unless the base is 1 or -1."""
    zero, one = constant(base.type, 0), constant(base.type, 1)
    result, square = one, base
    for bit in range(base.type.bits):
        taken = _is_set(apply("arith.andi", exponent, constant(base.type, 1 << bit)))
        result = select(taken, apply("arith.muli", result, square), result)
        square = apply("arith.muli", square, square)
    is_unit = compare("eq", _integer("abs", [base], dtype), one, dtype)
    return select(apply("arith.ori", compare("ge", exponent, zero, dtype), is_unit), result, zero)

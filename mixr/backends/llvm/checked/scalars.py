"""Print the ops of `arith` and `math`, with the meanings that upstream gives them.

A division by zero is an error. What upstream calls poison is some value, as on a processor.
"""

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, MemRefType
from xdsl.ir import Operation

from mixr.backends.llvm.checked.emitter import Emitter
from mixr.dialects.syntax import attr_value, dtype_of
from mixr.support.errors import Error

BINARY = {
    "addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "remf": "frem",
    "addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor",
}  # fmt: skip
SHIFTS = {"shli": "shl", "shrsi": "ashr", "shrui": "lshr"}
DIVISIONS = {
    "divsi": "sdiv", "remsi": "srem", "floordivsi": "sdiv", "ceildivsi": "sdiv",
    "divui": "udiv", "remui": "urem", "ceildivui": "udiv",
}  # fmt: skip
CASTS = {
    "extf": "fpext", "truncf": "fptrunc", "extsi": "sext", "extui": "zext", "trunci": "trunc",
    "sitofp": "sitofp", "uitofp": "uitofp", "fptosi": "fptosi", "fptoui": "fptoui", "bitcast": "bitcast",
}  # fmt: skip
INTRINSICS = {
    "maximumf": "maximum", "minimumf": "minimum", "maxnumf": "maxnum", "minnumf": "minnum",
    "maxsi": "smax", "maxui": "umax", "minsi": "smin", "minui": "umin", "absf": "fabs",
    "ceil": "ceil", "floor": "floor", "round": "round", "roundeven": "roundeven", "trunc": "trunc",
    "sqrt": "sqrt", "fma": "fma", "copysign": "copysign", "ctpop": "ctpop",
}  # fmt: skip
FLAGGED_INTRINSICS = {"absi": "abs", "ctlz": "ctlz", "cttz": "cttz"}
"""These take a flag that would make their one odd case poison."""
LIBM = {
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "atan2",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
}  # fmt: skip

POWER = """
define internal i64 @power(i64 %base, i64 %exponent) {
entry:
  %is_negative = icmp slt i64 %exponent, 0
  %size = call i64 @llvm.abs(i64 %base, i1 false)
  %is_large = icmp ne i64 %size, 1
  %vanishes = and i1 %is_negative, %is_large
  %first = select i1 %vanishes, i64 0, i64 1
  br label %square
square:
  %result = phi i64 [%first, %entry], [%next, %square]
  %factor = phi i64 [%base, %entry], [%squared, %square]
  %bits = phi i64 [%exponent, %entry], [%rest, %square]
  %is_odd = trunc i64 %bits to i1
  %product = mul i64 %result, %factor
  %next = select i1 %is_odd, i64 %product, i64 %result
  %squared = mul i64 %factor, %factor
  %rest = lshr i64 %bits, 1
  %is_done = icmp eq i64 %rest, 0
  br i1 %is_done, label %end, label %square
end:
  ret i64 %next
}"""


def print_scalar_op(e: Emitter, op: Operation) -> list[str]:
    """Return the op's results."""
    kind, type = op.name.partition(".")[2], e.type_of(op.results[0])
    if isinstance(op, arith.ConstantOp):
        if not isinstance(op.value, IntegerAttr | FloatAttr):
            raise Error("a loop nest's constants are scalars; a memref.global holds more")
        return [e.literal(op.result.type, op.value.value.data)]
    if kind != "select" and any(isinstance(each, MemRefType) for each in op.operand_types):
        raise Error(f"{op.name} takes no memref")
    if kind.endswith("_extended"):
        return _print_extended(e, op, kind)
    operands, first, last = (
        ", ".join(map(e.typed, op.operands)),
        e.typed(op.operands[0]),
        e.values[op.operands[-1]],
    )
    if kind in BINARY:
        return [e.emit(f"{BINARY[kind]} {first}, {last}")]
    if kind in SHIFTS:
        return [e.emit(f"freeze {type} {e.emit(f'{SHIFTS[kind]} {first}, {last}')}")]
    if kind in DIVISIONS:
        return [_print_division(e, op, kind)]
    if kind in CASTS:
        if kind in ("extf", "truncf"):
            _check_direction(op, widens=kind == "extf")
        return [e.emit(f"freeze {type} {e.emit(f'{CASTS[kind]} {first} to {type}')}")]
    if kind in INTRINSICS:
        return [e.emit(f"call {type} @llvm.{INTRINSICS[kind]}({operands})")]
    if kind in FLAGGED_INTRINSICS:
        return [e.emit(f"call {type} @llvm.{FLAGGED_INTRINSICS[kind]}({operands}, i1 false)")]
    if kind in LIBM:
        return [_call_libm(e, kind, type, *(e.values[each] for each in op.operands))]
    return [_print_other(e, op, kind)]


def _print_other(e: Emitter, op: Operation, kind: str) -> str:
    type, first, last = e.type_of(op.results[0]), e.typed(op.operands[0]), e.values[op.operands[-1]]
    match kind:
        case "cmpi" | "cmpf":
            names = (
                arith.CMPI_COMPARISON_OPERATIONS
                if kind == "cmpi"
                else arith.CMPF_COMPARISON_OPERATIONS
            )
            if isinstance(op.operand_types[0], AnyFloat) != (kind == "cmpf"):
                raise Error(f"{op.name} cannot compare values of type {op.operand_types[0]}")
            return e.emit(
                f"{kind[-1]}cmp {names[attr_value(op.properties['predicate'])]} {first}, {last}"
            )
        case "select":
            return e.emit(f"select {', '.join(map(e.typed, op.operands))}")
        case "negf":
            return e.emit(f"fneg {first}")
        case "rsqrt":
            return e.emit(f"fdiv {type} 1.0, {e.emit(f'call {type} @llvm.sqrt({first})')}")
        case "index_cast" | "index_castui":
            return resize_integer(
                e, last, e.type_of(op.operands[0]), type, is_signed=kind == "index_cast"
            )
        case "powf":
            return _call_libm(e, "pow", type, e.values[op.operands[0]], last)
        case "fpowi":
            exponent = e.emit(f"sitofp {e.typed(op.operands[1])} to {type}")
            return _call_libm(e, "pow", type, e.values[op.operands[0]], exponent)
        case "ipowi":
            e.module.definitions[POWER] = None
            base, exponent = (
                resize_integer(e, e.values[each], type, "i64") for each in op.operands
            )
            return resize_integer(
                e, e.emit(f"call i64 @power(i64 {base}, i64 {exponent})"), "i64", type
            )
        case _:
            raise Error(f"mixr cannot run {op.name}")


def resize_integer(e: Emitter, value: str, source: str, result: str, is_signed: bool = True) -> str:
    if not source.startswith("i") or not result.startswith("i"):
        raise Error("this cast is between integers and indices only")
    if source == result:
        return value
    extension = "sext" if is_signed else "zext"
    return e.emit(
        f"{extension if int(result[1:]) > int(source[1:]) else 'trunc'} {source} {value} to {result}"
    )


def _check_direction(op: Operation, widens: bool) -> None:
    source, result = (dtype_of(each).bits for each in (*op.operand_types, *op.result_types))
    if source == result or (result > source) != widens:
        raise Error(f"{op.name} must give a {'wider' if widens else 'narrower'} float")


def _call_libm(e: Emitter, name: str, type: str, *operands: str) -> str:
    if type not in ("float", "double"):
        raise Error(f"{name} needs floats")
    name += "f" if type == "float" else ""
    declaration = (
        f"declare {type} @{name}({', '.join(type for _ in operands)}) nounwind memory(none)"
    )
    e.module.definitions[declaration] = None
    return e.emit(f"call {type} @{name}({', '.join(f'{type} {each}' for each in operands)})")


def _print_division(e: Emitter, op: Operation, kind: str) -> str:
    type, (a, b) = e.type_of(op.results[0]), (e.values[each] for each in op.operands)
    is_signed = DIVISIONS[kind].startswith("s")
    e.require(e.emit(f"icmp ne {type} {b}, 0"), op, "divides by zero")
    if is_signed:
        least = -(1 << int(type[1:]) - 1)
        is_safe = e.emit(
            f"or i1 {e.emit(f'icmp ne {type} {a}, {least}')}, {e.emit(f'icmp ne {type} {b}, -1')}"
        )
        e.require(is_safe, op, f"overflows: it divides {least} by -1")
    quotient = e.emit(f"{DIVISIONS[kind]} {type} {a}, {b}")
    if not kind.startswith(("floor", "ceil")):
        return quotient
    # The quotient was rounded toward zero, which may be the wrong way.
    is_off = e.emit(f"icmp ne {type} {e.emit(f'mul {type} {quotient}, {b}')}, {a}")
    if is_signed:
        side = "slt" if kind == "floordivsi" else "sge"
        is_on_side = e.emit(f"icmp {side} {type} {e.emit(f'xor {type} {a}, {b}')}, 0")
        is_off = e.emit(f"and i1 {is_off}, {is_on_side}")
    moved = e.emit(f"add {type} {quotient}, {-1 if kind == 'floordivsi' else 1}")
    return e.emit(f"select i1 {is_off}, {type} {moved}, {type} {quotient}")


def _print_extended(e: Emitter, op: Operation, kind: str) -> list[str]:
    """Return the low half of a sum or a product, and then its carry or its high half."""
    type = e.type_of(op.results[0])
    a, b = (resize_integer(e, e.values[each], type, "i128", "si" in kind) for each in op.operands)
    whole = e.emit(f"{kind[:3]} i128 {a}, {b}")
    halves = whole, e.emit(f"lshr i128 {whole}, {type[1:]}")
    return [
        resize_integer(e, half, "i128", e.type_of(each)) for half, each in zip(halves, op.results)
    ]

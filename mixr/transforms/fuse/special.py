"""Float functions that are made from others with care: log1p, expm1, fmod, pow and tf32 rounding."""

import math
from collections.abc import Callable
from functools import partial, reduce

from mixr.algebra.scalar import Apply, Scalar, apply, cast, constant
from mixr.dtypes import f64, i32

STEP_BITS = 52
"""What each step of a remainder takes off its quotient."""
SINGLE_BITS, STAGE_BITS = 277, 700
"""The widest quotient of two f32. That of two f64 would overflow, so it takes three stages."""
EXPONENT_BITS = 6
"""An exact power of anything but a power of two has an exponent below 34."""


def _test(predicate: str, a: Scalar, b: Scalar | float) -> Scalar:
    return apply(
        "arith.cmpf", a, b if isinstance(b, Scalar) else constant(a.type, b), flag=predicate
    )


def _log1p(x: Scalar) -> Scalar:
    """log(u) * x / (u - 1) with u = 1 + x: the quotient undoes the rounding of u."""
    one = constant(x.type, 1)
    u = apply("arith.addf", one, x)
    result = apply(
        "arith.mulf", apply("math.log", u), apply("arith.divf", x, apply("arith.subf", u, one))
    )
    return apply(
        "arith.select", apply("arith.ori", _test("oeq", u, 1), _test("oeq", x, math.inf)), x, result
    )


def _expm1(x: Scalar) -> Scalar:
    """Near 0 it is 2t / (1 - t), with t = tanh(x / 2)."""
    one, size = constant(x.type, 1), apply("math.absf", x)
    t = apply("math.tanh", apply("arith.mulf", x, constant(x.type, 0.5)))
    small = apply("arith.divf", apply("arith.addf", t, t), apply("arith.subf", one, t))
    small = apply("arith.select", _test("olt", size, 2.0**-60), x, small)
    return apply(
        "arith.select",
        _test("olt", size, 0.7),
        small,
        apply("arith.subf", apply("math.exp", x), one),
    )


def to_tf32(x: Scalar) -> Scalar:
    """Tensor cores would truncate, and that bias piles up from layer to layer."""
    raised = apply("arith.addi", Apply(i32, "arith.bitcast", (x,), ""), constant(i32, 1 << 12))
    kept = apply("arith.andi", raised, constant(i32, -(1 << 13)))
    return apply("arith.select", _test("oeq", x, x), Apply(x.type, "arith.bitcast", (kept,), ""), x)


def exact_power(base: Scalar, exponent: Scalar, otherwise: Scalar) -> Scalar:
    """Take small whole powers by squaring, and square roots as such, so that 2 ** 3 is 8 in f64."""
    if not isinstance(otherwise, Apply) or otherwise.op != "math.powf":
        return otherwise
    one, size = constant(base.type, 1), apply("math.absf", exponent)
    bits, power, square = cast(size, i32), one, base
    for bit in range(EXPONENT_BITS):
        taken = apply("arith.andi", bits, constant(i32, 1 << bit))
        is_taken = apply("arith.cmpi", taken, constant(i32, 0), flag="ne")
        power = apply("arith.select", is_taken, apply("arith.mulf", power, square), power)
        square = apply("arith.mulf", square, square)
    is_root = _test("oeq", size, 0.5)
    power = apply("arith.select", is_root, apply("math.sqrt", base), power)
    is_whole = _test("oeq", apply("math.floor", size), size)
    applies = reduce(
        partial(apply, "arith.andi"),
        [
            apply("arith.ori", is_whole, is_root),
            _test("olt", size, 2**EXPONENT_BITS),
            _test("ogt", apply("math.absf", power), float(f64.finfo.tiny)),
            _test("olt", apply("math.absf", power), math.inf),
        ],
    )
    power = apply("arith.select", _test("olt", exponent, 0), apply("arith.divf", one, power), power)
    return apply("arith.select", applies, power, otherwise)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    rest, size = (apply("math.absf", cast(x, f64)) for x in (a, b))
    divisors, bits = [size], STAGE_BITS if a.type is f64 else SINGLE_BITS
    while a.type is f64 and len(divisors) < 3:  # Multiples of the divisor leave the same remainder.
        larger = apply("arith.mulf", divisors[0], constant(f64, 2.0**STAGE_BITS))
        divisors.insert(
            0, apply("arith.select", _test("olt", larger, math.inf), larger, divisors[0])
        )
    for divisor in divisors:
        for _ in range(math.ceil(bits / STEP_BITS)):
            whole = apply("math.roundeven", apply("arith.divf", rest, divisor))
            rest = apply("math.fma", apply("arith.negf", whole), divisor, rest)
    rest = cast(
        apply("arith.select", _test("olt", rest, 0), apply("arith.addf", rest, size), rest), a.type
    )
    rest = apply("arith.select", _test("olt", a, 0), apply("arith.negf", rest), rest)
    return apply(
        "arith.select", _test("olt", apply("math.absf", a), apply("math.absf", b)), a, rest
    )


FUNCTIONS: dict[str, Callable[..., Scalar]] = {"log1p": _log1p, "expm1": _expm1, "fmod": _fmod}

"""These functions keep an operand right when a rewrite lets one of its axes run past its end."""

from collections.abc import Iterable, Mapping

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Predicate, RangeCheck, Var, simplify_predicate
from mixr.algebra.scalar import Apply, Constant, InRange, Load, Scalar
from mixr.dtypes import i1


def find_support(operand: Scalar) -> Predicate:
    """Return a predicate without which the operand is zero."""
    match operand:
        case Load() if operand.type.limits[0] <= 0:
            return operand.predicate
        case Apply(op="arith.select", operands=[InRange() as inside, _, Constant(value=0)]):
            return inside.predicate
        case _:
            return ()


def zero_unless(operand: Scalar, inside: Predicate) -> Scalar:
    """Return the operand where a predicate is true, and zero elsewhere."""
    support = find_support(operand)
    if set(inside) <= set(support):
        return operand
    when = InRange(i1, simplify_predicate([*inside, *support]))
    return scalar.apply("arith.select", when, operand, scalar.constant(operand.type, 0))


def substitute_guarded(root: Scalar, moved: Mapping[Var, Expr]) -> Scalar:
    """Put expressions in place of axes. No load is made where one is past the end of its axis."""
    loads: dict[Scalar, Scalar] = {}
    for load in scalar.find_loads([root]):
        in_range = [RangeCheck(moved[axis], axis.extent) for axis in moved if axis in load.vars]
        when = simplify_predicate([*simplify_predicate(load.predicate, moved), *in_range])
        loads[load] = Load(load.type, load.buffer, load.offset.substitute(moved), when)
    return scalar.substitute(root, moved, loads)


def guard_loads(root: Scalar, loads: Iterable[Load], where: Predicate) -> Scalar:
    """Return an expression in which some of its loads are made only where a predicate is true."""
    guarded: dict[Scalar, Scalar] = {
        x: Load(x.type, x.buffer, x.offset, simplify_predicate([*x.predicate, *where]))
        for x in loads
    }
    return scalar.substitute(root, {}, guarded)

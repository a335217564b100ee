"""Take the zeros out of a transposed convolution.

With stride s, a tap meets a pixel only where `(row - tap) % s` is 0. So each of the s phases of a
row is a plain convolution with every s-th tap, and the phase becomes a batch axis.
"""

import math
from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.index import Predicate, RangeCheck, Remainder, Var, simplify_predicate
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Apply, Constant, InRange, Load, Scalar
from mixr.dtypes import i1
from mixr.schedules.builder import ceil_div


def by_phases(spec: Contract) -> Contract:
    for guard in _zero_unless(spec.lhs):
        if guard.limit == 1 and isinstance(remainder := guard.index.atom, Remainder):
            terms, stride = dict(remainder.of.terms), remainder.by
            rows = [axis for axis in spec.m if axis in terms]
            taps = [axis for axis in spec.k if axis in terms]
            if len(terms) != 2 or len(rows) != 1 or len(taps) != 1:
                continue
            if math.gcd(terms[taps[0]], stride) == 1 and not any(s.combiner for s in spec.stores):
                return by_phases(_split(spec, remainder, *rows, *taps))
    return spec


def _zero_unless(operand: Scalar) -> Predicate:
    match operand:
        case Load() if operand.type.limits[0] <= 0:
            return operand.predicate
        case Apply(op="arith.select", operands=[InRange() as inside, _, Constant(value=0)]):
            return inside.predicate
    return ()


def _split(spec: Contract, remainder: Remainder, row: Var, tap: Var) -> Contract:
    stride, factor = remainder.by, dict(remainder.of.terms)[tap]
    phase = Var(f"{row}p", min(stride, row.extent))
    line, step = (Var(f"{axis}s", ceil_div(axis.extent, stride)) for axis in (row, tap))
    moved = {row: line.expr * stride + phase.expr}
    others = (remainder.of - tap.expr * factor).substitute(moved)
    moved[tap] = step.expr * stride + others * -pow(factor, -1, stride) % stride

    def real(node: Scalar, axis: Var) -> Predicate:
        """The new axes may reach past the end of the old one."""
        return simplify_predicate([RangeCheck(moved[axis], axis.extent)] * (axis in node.vars))

    def rewritten(root: Scalar) -> Scalar:
        loads: dict[Scalar, Scalar] = {}
        for load in scalar.find_loads([root]):
            when = simplify_predicate(
                [*simplify_predicate(load.predicate, moved), *real(load, row), *real(load, tap)]
            )
            loads[load] = Load(load.type, load.buffer, load.offset.substitute(moved), when)
        return scalar.substitute(root, moved, loads)

    def factor_of(operand: Scalar) -> Scalar:
        new, inside = rewritten(operand), simplify_predicate([RangeCheck(moved[tap], tap.extent)])
        if set(inside) <= set(_zero_unless(new)):
            return new
        when = simplify_predicate([*inside, *_zero_unless(new)])
        return scalar.apply("arith.select", InRange(i1, when), new, scalar.constant(new.type, 0))

    def swapped(axes: tuple[Var, ...], old: Var, new: Var) -> tuple[Var, ...]:
        return tuple(new if axis == old else axis for axis in axes if axis != old or new.extent > 1)

    past: list[RangeCheck] = [RangeCheck(moved[row], row.extent)]
    stores = [
        replace(store.substitute(moved), value=rewritten(store.value)) for store in spec.stores
    ]
    return replace(
        spec,
        stores=tuple(
            replace(store, predicate=simplify_predicate([*store.predicate, *past]))
            for store in stores
        ),
        batch=(*spec.batch, phase),
        m=swapped(spec.m, row, line),
        k=swapped(spec.k, tap, step),
        lhs=factor_of(spec.lhs),
        rhs=factor_of(spec.rhs),
        predicate=spec.predicate
        and simplify_predicate(
            [*simplify_predicate(spec.predicate, moved), RangeCheck(moved[tap], tap.extent)]
        ),
    )

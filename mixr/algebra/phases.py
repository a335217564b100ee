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


def split_phases(spec: Contract) -> Contract:
    """Return the GEMM with a batch axis for the phases of each strided axis, if it has any."""
    for check in _find_support(spec.lhs):
        if check.limit == 1 and isinstance(remainder := check.index.atom, Remainder):
            terms, stride = dict(remainder.of.terms), remainder.by
            rows = [axis for axis in spec.m if axis in terms]
            taps = [axis for axis in spec.k if axis in terms]
            if len(terms) != 2 or len(rows) != 1 or len(taps) != 1:
                continue
            if math.gcd(terms[taps[0]], stride) == 1 and not any(s.combiner for s in spec.stores):
                return split_phases(_split(spec, remainder, *rows, *taps))
    return spec


def _find_support(operand: Scalar) -> Predicate:
    """Return a predicate without which the operand is zero."""
    match operand:
        case Load() if operand.type.limits[0] <= 0:
            return operand.predicate
        case Apply(op="arith.select", operands=[InRange() as inside, _, Constant(value=0)]):
            return inside.predicate
        case _:
            return ()


def _split(spec: Contract, remainder: Remainder, row: Var, tap: Var) -> Contract:
    stride, factor = remainder.by, dict(remainder.of.terms)[tap]
    phase = Var(f"{row}p", min(stride, row.extent))
    line, step = (Var(f"{axis}s", -(-axis.extent // stride)) for axis in (row, tap))
    moved = {row: line.expr * stride + phase.expr}
    others = (remainder.of - tap.expr * factor).substitute(moved)
    moved[tap] = step.expr * stride + others * -pow(factor, -1, stride) % stride

    def check_axis(node: Scalar, axis: Var) -> Predicate:
        """The new axes may reach past the end of the old one."""
        if axis not in node.vars:
            return ()
        return simplify_predicate([RangeCheck(moved[axis], axis.extent)])

    def rewrite(root: Scalar) -> Scalar:
        loads: dict[Scalar, Scalar] = {}
        for load in scalar.find_loads([root]):
            when = simplify_predicate(
                [
                    *simplify_predicate(load.predicate, moved),
                    *check_axis(load, row),
                    *check_axis(load, tap),
                ]
            )
            loads[load] = Load(load.type, load.buffer, load.offset.substitute(moved), when)
        return scalar.substitute(root, moved, loads)

    def rewrite_factor(operand: Scalar) -> Scalar:
        new, inside = rewrite(operand), simplify_predicate([RangeCheck(moved[tap], tap.extent)])
        if set(inside) <= set(_find_support(new)):
            return new
        when = simplify_predicate([*inside, *_find_support(new)])
        return scalar.apply("arith.select", InRange(i1, when), new, scalar.constant(new.type, 0))

    def replace_axis(axes: tuple[Var, ...], old: Var, new: Var) -> tuple[Var, ...]:
        return tuple(new if axis == old else axis for axis in axes if axis != old or new.extent > 1)

    past: list[RangeCheck] = [RangeCheck(moved[row], row.extent)]
    stores = [replace(store.substitute(moved), value=rewrite(store.value)) for store in spec.stores]
    predicate: Predicate = ()
    if spec.predicate:
        exists = RangeCheck(moved[tap], tap.extent)
        predicate = simplify_predicate([*simplify_predicate(spec.predicate, moved), exists])
    return replace(
        spec,
        stores=tuple(
            replace(store, predicate=simplify_predicate([*store.predicate, *past]))
            for store in stores
        ),
        batch=(*spec.batch, phase),
        m=replace_axis(spec.m, row, line),
        k=replace_axis(spec.k, tap, step),
        lhs=rewrite_factor(spec.lhs),
        rhs=rewrite_factor(spec.rhs),
        predicate=predicate,
    )

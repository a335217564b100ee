"""Take the zeros out of a transposed convolution.

With stride s, a tap meets a pixel only where `(row - tap) % s` is 0. So each of the s phases of a
row is a plain convolution with every s-th tap, and the phase becomes a batch axis.
"""

import math
from dataclasses import replace

from mixr.algebra.guards import find_support, substitute_guarded, zero_unless
from mixr.algebra.index import Predicate, RangeCheck, Remainder, Var, simplify_predicate
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.sizes import is_symbolic

NO_TAP = Var("no_tap", 1)


def split_phases(spec: Contract, only_coprime: bool = False) -> Contract:
    """Return the GEMM with a batch axis for the phases of each strided axis, if it has any.

    With `only_coprime`, an axis stays whole if it has one tap, or its dilation and its stride share
    a factor.
    """
    if any(store.combiner for store in spec.stores):
        return spec
    for check in find_support(spec.lhs):
        if check.limit == 1 and isinstance(remainder := check.index.atom, Remainder):
            terms = dict(remainder.of.terms)
            rows = [axis for axis in spec.m if axis in terms]
            taps = [axis for axis in spec.k if axis in terms]
            if len(rows) != 1 or len(taps) > 1 or len(terms) != 1 + len(taps):
                continue
            if is_symbolic(remainder.by, *terms.values()):
                continue
            tap = taps[0] if taps else NO_TAP
            if not only_coprime or math.gcd(terms.get(tap, 0), remainder.by) == 1:
                return split_phases(_split(spec, remainder, rows[0], tap), only_coprime)
    return spec


def _split(spec: Contract, remainder: Remainder, row: Var, tap: Var) -> Contract:
    # If the dilation shares a factor with the stride, some phases have no taps, and the rest more.
    stride, factor = remainder.by, dict(remainder.of.terms).get(tap, 0)
    common = math.gcd(factor, stride)
    period = stride // common
    phase = Var(f"{row}p", stride if is_symbolic(row.extent) else min(stride, row.extent))
    line, step = Var(f"{row}s", -(-row.extent // stride)), Var(f"{tap}s", -(-tap.extent // period))
    moved = {row: line.expr * stride + phase.expr}
    others = (remainder.of - tap.expr * factor).substitute(moved)
    first_tap = others // common * pow(-factor // common, -1, period) % period
    moved[tap] = step.expr * period + first_tap

    def replace_axis(axes: tuple[Var, ...], old: Var, new: Var) -> tuple[Var, ...]:
        return tuple(new if axis == old else axis for axis in axes if axis != old or new.extent > 1)

    # The new axes may reach past the ends of the old ones.
    row_exists = simplify_predicate([RangeCheck(moved[row], row.extent)])
    tap_exists = simplify_predicate([RangeCheck(moved[tap], tap.extent)])
    stores = [
        replace(store.substitute(moved), value=substitute_guarded(store.value, moved))
        for store in spec.stores
    ]
    predicate: Predicate = ()
    if spec.predicate:
        predicate = simplify_predicate([*simplify_predicate(spec.predicate, moved), *tap_exists])
    return replace(
        spec,
        stores=tuple(
            replace(store, predicate=simplify_predicate([*store.predicate, *row_exists]))
            for store in stores
        ),
        batch=(*spec.batch, phase),
        m=replace_axis(spec.m, row, line),
        k=replace_axis(spec.k, tap, step),
        lhs=zero_unless(substitute_guarded(spec.lhs, moved), tap_exists),
        rhs=zero_unless(substitute_guarded(spec.rhs, moved), tap_exists),
        predicate=predicate,
    )

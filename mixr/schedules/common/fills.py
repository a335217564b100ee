"""This module reasons about masks that hide a key by a finite fill, as exporters write them.

The least finite number gives a key no weight, as -inf does, unless its whole row is hidden. Such a
row takes every key. So a fill counts as -inf only where each row is known to see some key: at compile
time if positions alone decide that, and else by a test that the kernel makes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Apply, Constant, Index, Input, InRange, Scalar, apply, constant
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import i1
from mixr.schedules.common.intervals import Intervals, bound_node
from mixr.schedules.common.positions import (
    UNKNOWN,
    PositionBounds,
    has_symbolic_positions,
    solve_for_key,
)

HIDDEN = -6e4
"""A fill of at most this is at the end of f16's range or beyond, and hides its key."""
MAX_BIAS = 2e4
"""The rest of a score may add this much by position, as ALiBi does."""
MAX_ROWS = 1 << 22
MAX_VALUES = 8
CASTS = "arith.extf", "arith.truncf"
ARITHMETIC = {"arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply}


@dataclass(frozen=True)
class Mask:
    """A score is `rest` where `is_visible` holds. Elsewhere a fill of at most `fill` hides its key."""

    is_visible: Scalar
    rest: Scalar
    fill: float


def normalize_mask(spec: Attention) -> Attention:
    """Give a mask of positions the form that attention is quickest with: select(visible, x, -inf)."""
    mask = split_mask(spec.score) if spec.softmax else None
    if mask is None or scalar.find_loads([spec.score]):
        return spec
    is_finite = mask.fill > -math.inf
    if is_finite and not (_is_modest(mask.rest, spec) and _shows_each_row_a_key(mask, spec)):
        return spec
    hidden = constant(mask.rest.type, -math.inf)
    return replace(spec, score=apply("arith.select", mask.is_visible, mask.rest, hidden))


def find_first_key_test(mask: Mask, spec: Attention) -> Scalar | None:
    """Return when all the rows of a batch see the first key, if that does not depend on the row.

    Under a causal mask with padding from an input, it is when the first token is no padding.
    """
    floor = constant(mask.rest.type, -MAX_BIAS)
    is_modest = apply("arith.cmpf", mask.rest, floor, flag="oge")
    test = scalar.substitute(
        apply("arith.andi", mask.is_visible, is_modest),
        dict.fromkeys(spec.seq_kv, ZERO),
        {spec.qk: constant(spec.qk_type, 0)},
    )
    known = {
        node: constant(node.type, float(low))
        for node, (low, high) in _bound_nodes(test, None).items()
        if node.vars and low == high
    }
    test = scalar.substitute(test, {}, known)
    return test if test.vars <= set(spec.batch) else None


def split_mask(score: Scalar) -> Mask | None:
    """Find a mask that depends on positions, which is added to the score or selects it."""
    if not isinstance(score, Apply):
        return None
    if score.op in CASTS and (inner := split_mask(score.args[0])):
        return replace(inner, rest=score.rebuild((inner.rest,), {}))
    if score.op == "arith.select" and _is_positional(condition := score.args[0]):
        chosen, otherwise = score.args[1:]
        negated = apply("arith.xori", condition, constant(i1, 1))
        for is_visible, rest, fill in (condition, chosen, otherwise), (negated, otherwise, chosen):
            values = _list_values(fill)
            if values and -math.inf < max(values) <= HIDDEN:
                return Mask(is_visible, rest, max(values))
    if score.op != "arith.addf":
        return None
    for rest, added in score.args, score.args[::-1]:
        values = _list_values(added) if _is_positional(added) else set[float]()
        if 0 in values and (fill := max(values - {0}, default=0)) <= HIDDEN:
            return Mask(apply("arith.cmpf", added, constant(added.type, 0), flag="oge"), rest, fill)
        if not _uses_product(added) and _uses_product(rest) and (inner := split_mask(rest)):
            return replace(inner, rest=apply("arith.addf", inner.rest, added))
    return None


def _uses_product(node: Scalar) -> bool:
    return any(isinstance(each, Input) for each in scalar.walk([node]))


def _is_positional(node: Scalar) -> bool:
    has_positions = any(isinstance(each, Index | InRange) for each in scalar.walk([node]))
    return has_positions and not _uses_product(node)


def _list_values(root: Scalar) -> set[float]:
    """Return every value that a float can have, if those are few and none is NaN, and else none."""
    found: dict[Scalar, set[float]] = {}
    for node in scalar.walk([root]):
        args, values = [found[arg] for arg in node.args], set[float]()
        if node.type is i1:
            values = {0.0, 1.0}
        elif isinstance(node, Constant):
            values = {float(node.value)}
        elif not isinstance(node, Apply):
            pass
        elif node.op == "arith.select" and args[1] and args[2]:
            values = args[1] | args[2]
        elif node.op in ARITHMETIC:
            with np.errstate(all="ignore"):
                values = {float(ARITHMETIC[node.op](x, y)) for x, y in product(*args)}
        elif node.op in CASTS:
            values = args[0]
        elif _keeps_truth(node, args):
            values = {0.0, 1.0}
        if node.type.is_float and node.type.bits >= 16:
            with np.errstate(over="ignore"):
                values = {float(np.float64(x).astype(node.type.numpy)) for x in values}
        elif node.type.is_float:
            values = set[float]()
        is_usable = len(values) <= MAX_VALUES and not any(map(math.isnan, values))
        found[node] = values if is_usable else set[float]()
    return found[root]


def _keeps_truth(node: Apply, args: list[set[float]]) -> bool:
    """Tell whether a cast or a bitwise op gives 0 or 1, because its operands are."""
    name = node.op.removeprefix("arith.")
    extends_sign = name in ("extsi", "sitofp") and node.args[0].type is not i1
    is_cast = name in ("extui", "trunci", "uitofp", "fptoui", "fptosi") or extends_sign
    is_logical = is_cast or name in ("andi", "ori", "xori")
    return is_logical and all(values and values <= {0.0, 1.0} for values in args)


def _is_modest(rest: Scalar, spec: Attention) -> bool:
    """Tell whether a score stays far from any fill, but for the product itself."""
    bias = scalar.substitute(rest, {}, {spec.qk: constant(spec.qk_type, 0)})
    low, high = _bound_nodes(bias, None)[bias]
    return bool(high - low <= MAX_BIAS and abs(low) <= MAX_BIAS)


def _shows_each_row_a_key(mask: Mask, spec: Attention) -> bool:
    """Look for each row's visible key where masks have it: first, last, or on a diagonal."""
    key = Var("key", num_points(spec.seq_kv))
    is_visible = scalar.substitute(mask.is_visible, delinearize_onto(key.expr, spec.seq_kv))
    rows = sorted(is_visible.vars - {key}, key=str)
    if is_symbolic(key.extent, num_points(rows)) or has_symbolic_positions([is_visible]):
        return _proves_each_row_a_key(is_visible, key)
    if num_points(rows) > MAX_ROWS:
        return False
    at = dict(zip(rows, np.indices([axis.extent for axis in rows], sparse=True)))
    probes: list[Any] = [0, key.extent - 1]
    for axis, row in at.items():  # A row may count through heads too, or follow past keys.
        probes += [row % key.extent, (row - axis.extent) % key.extent]
    is_shown = np.False_
    for probe in probes:
        low, _ = _bound_nodes(is_visible, {**at, key: probe})[is_visible]
        is_shown = is_shown | (low == 1)
    return bool(is_shown.all())


def _proves_each_row_a_key(is_visible: Scalar, key: Var) -> bool:
    """Look for a key that is visible at all sizes: first, last, on a diagonal, or at a mask's edge."""
    probes = [ZERO, ZERO + (key.extent - 1)]
    for axis in sorted(is_visible.vars - {key}, key=str):
        probes += [axis.expr, axis.expr + (key.extent - axis.extent)]

    def add_edge(index: Expr) -> Intervals:
        if solved := solve_for_key(index, key):
            probes.extend([solved[0], solved[0] + 1])
        return UNKNOWN

    PositionBounds([is_visible], add_edge)
    keys = (probe for probe in dict.fromkeys(probes) if RangeCheck(probe, key.extent).always)
    tests = (scalar.substitute(is_visible, {key: probe}) for probe in keys)
    return any(PositionBounds([test]).bounds[test][0] == 1 for test in tests)


def _bound_nodes(root: Scalar, at: Mapping[Var, Any] | None) -> dict[Scalar, Intervals]:
    """Bound each node of an expression at these positions, or with None over all of them."""
    if has_symbolic_positions([root]):
        return PositionBounds([root]).bounds
    bounds: dict[Scalar, Intervals] = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for node in scalar.walk([root]):
            positions = node.indices if isinstance(node, Index | InRange) else ()
            indices = [i.bounds if at is None else (i.evaluate(at),) * 2 for i in positions]
            bounds[node] = bound_node(node, indices, [bounds[arg] for arg in node.args])
    return bounds

"""Give a mask of positions the one form that attention is quickest with: select(visible, x, -inf).

Exporters add a mask to the scores, and hide a key by the least finite number. That is not -inf in a
row whose keys are all hidden, so it is replaced only if every row provably sees a key.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Apply, Constant, Input, Load, Scalar, apply, constant
from mixr.dtypes import i1
from mixr.schedules.common.intervals import Intervals, bound_node

HIDDEN = -6e4
"""A fill of at most this is at the end of f16's range or beyond, and hides its key."""
MAX_BIAS = 2e4
"""The rest of a score may add this much by position, as ALiBi does."""
MAX_ROWS = 1 << 22
MAX_VALUES = 8
CASTS = "arith.extf", "arith.truncf"
ARITHMETIC = {"arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply}


def normalize_mask(spec: Attention) -> Attention:
    """Return the attention with its mask in that form, if it has one that can be."""
    if not spec.softmax or scalar.find_loads([spec.score]):
        return spec
    found = _split_mask(spec.score)
    if found is None:
        return spec
    is_visible, rest, fill = found
    if fill > -math.inf and not (
        _is_modest(rest, spec) and _shows_each_row_a_key(is_visible, spec)
    ):
        return spec
    return replace(
        spec, score=apply("arith.select", is_visible, rest, constant(rest.type, -math.inf))
    )


def _split_mask(score: Scalar) -> tuple[Scalar, Scalar, float] | None:
    """Return when a key is visible, its score then, and the greatest fill of a hidden one."""
    if not isinstance(score, Apply):
        return None
    if score.op in CASTS and (inner := _split_mask(score.args[0])):
        return inner[0], score.rebuild((inner[1],), {}), inner[2]
    if score.op == "arith.select" and _is_positional(condition := score.args[0]):
        hides = apply("arith.xori", condition, constant(i1, 1))
        for is_visible, rest, fills in (condition, *score.args[1:]), (hides, *score.args[:0:-1]):
            values = _list_values(fills)
            if values and -math.inf < max(values) <= HIDDEN:
                return is_visible, rest, max(values)
    if score.op == "arith.addf":
        for rest, mask in score.args, score.args[::-1]:
            values = _list_values(mask) if _is_positional(mask) else set[float]()
            fill = max(values - {0}, default=0)
            if 0 in values and fill <= HIDDEN:
                return apply("arith.cmpf", mask, constant(mask.type, 0), flag="oge"), rest, fill
    return None


def _is_positional(node: Scalar) -> bool:
    nodes = scalar.walk([node])
    return bool(node.vars) and not any(isinstance(each, Load | Input) for each in nodes)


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
    low, high = _bound(scalar.substitute(rest, {}, {spec.qk: constant(spec.qk_type, 0)}), None)
    return bool(high - low <= MAX_BIAS and abs(low) <= MAX_BIAS)


def _shows_each_row_a_key(is_visible: Scalar, spec: Attention) -> bool:
    """Look for each row's visible key where masks have it: first, last, or on a diagonal."""
    key = Var("key", num_points(spec.seq_kv))
    is_visible = scalar.substitute(is_visible, delinearize_onto(key.expr, spec.seq_kv))
    rows = sorted(is_visible.vars - {key}, key=str)
    if num_points(rows) > MAX_ROWS:
        return False
    at = dict(zip(rows, np.indices([axis.extent for axis in rows], sparse=True)))
    probes: list[Any] = [0, key.extent - 1]
    for axis, row in at.items():  # A row may count through heads too, or follow past keys.
        probes += [row % key.extent, (row - axis.extent) % key.extent]
    is_shown = np.False_
    for probe in probes:
        low, _ = _bound(is_visible, {**at, key: probe})
        is_shown = is_shown | (low == 1)
    return bool(is_shown.all())


def _bound(root: Scalar, at: Mapping[Var, Any] | None) -> Intervals:
    """Bound an expression at these positions, or with None over all of them."""
    bounds: dict[Scalar, Intervals] = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for node in scalar.walk([root]):
            indices = [i.bounds if at is None else (i.evaluate(at),) * 2 for i in node.indices]
            bounds[node] = bound_node(node, indices, [bounds[arg] for arg in node.args])
    return bounds[root]

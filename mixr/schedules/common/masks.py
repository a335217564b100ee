"""Find the blocks of keys that a mask hides from a tile of rows, and those that it leaves alone.

The score is evaluated on intervals, one for each pair of a tile and a block. With
`where(key > row, -inf, x)`, it is exactly -inf above the diagonal, and the condition is false
throughout each block below it. So any mask that is computed from positions is understood.

A hidden block is never read. Its weights would be 0, which differs only where its keys or values
are not finite.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Attention, Axes
from mixr.algebra.scalar import Apply, Constant, Index, InRange, Scalar
from mixr.dtypes import f32, i1
from mixr.schedules.builder import ceil_div

MAX_PAIRS = 1 << 22
"""Of a tile and a block. More would take seconds to compile."""

Interval = tuple[Any, Any]
"""The least and the greatest value, as arrays that broadcast to tiles by blocks."""
ANYTHING = -math.inf, math.inf
"""NaN too. No narrower interval holds NaN."""


@dataclass(frozen=True)
class Visible:
    """The blocks that each tile of rows visits, which it does from last to first."""

    spans: Any
    """For each tile: its last block, the trips at which its plain ones start and end, and its trips.

    The first trip never counts as plain."""
    settled: dict[Scalar, bool]
    """What the score's conditions are throughout a plain block."""


def is_positional(spec: Attention) -> bool:
    return any(isinstance(node, Index | InRange) for node in scalar.walk([spec.score]))


def visible_blocks(spec: Attention, rows: int, keys: int) -> Visible | None:
    """For tiles of so many rows and blocks of so many keys. None if positions decide nothing."""
    shape = ceil_div(num_points(spec.seq_q), rows), ceil_div(num_points(spec.seq_kv), keys)
    nodes = scalar.walk([spec.score])
    if not spec.softmax or not is_positional(spec) or shape[1] == 1 or math.prod(shape) > MAX_PAIRS:
        return None
    known: dict[Scalar, Interval] = {}
    with np.errstate(invalid="ignore", over="ignore"):
        for node in nodes:
            indices = [_index(spec, index, rows, keys) for index in node.indices]
            known[node] = _interval(node, indices, [known[arg] for arg in node.args])

    shown = np.broadcast_to(known[spec.score][1] > -math.inf, shape)
    plain, settled = shown.copy(), {}
    for node in nodes:
        if isinstance(node, Apply) and node.op == "arith.select":
            low, high = known[node.args[0]]
            false, true = (shown & (high == 0)), (shown & (low == 1))
            if (usual := max(false, true, key=np.sum)).any():
                settled[node.args[0]] = usual is true
                plain &= usual
    if shown.all() and not settled:
        return None
    return Visible(np.array([_span(*pair) for pair in zip(shown, plain)]), settled)


def _span(shown: Any, plain: Any) -> tuple[int, int, int, int]:
    if not shown.any():  # One hidden block makes the rows NaN, as they should be.
        return 0, 1, 1, 1
    first, last = np.flatnonzero(shown)[[0, -1]]
    later = plain[first:last][::-1]
    edges = np.flatnonzero(np.diff(later, prepend=False, append=False)).reshape(-1, 2) + 1
    start, end = max(edges, key=lambda run: run[1] - run[0], default=(1, 1))
    return last, start, end, last - first + 1


def _index(spec: Attention, index: Expr, rows: int, keys: int) -> Interval:
    def by_tile(axes: Axes, width: int) -> tuple[Expr, Any]:
        """The terms over just these axes, and their values in each tile."""
        part = Expr(tuple(term for term in index.terms if term[0].vars <= set(axes)))
        flat = Var("flat", num_points(axes))
        at = np.arange(ceil_div(flat.extent, width) * width).clip(max=flat.extent - 1)
        values = 0.0 * at + part.substitute(delinearize_onto(flat.expr, axes)).evaluate({flat: at})
        return part, values.reshape(-1, width)

    (of_rows, down), (of_keys, across) = by_tile(spec.seq_q, rows), by_tile(spec.seq_kv, keys)
    low, high = (index - of_rows - of_keys).bounds
    return low + down.min(1)[:, None] + across.min(1), high + down.max(1)[:, None] + across.max(1)


def _interval(node: Scalar, indices: list[Interval], args: list[Interval]) -> Interval:
    match node:
        case Constant() if not math.isnan(node.value):
            low = high = float(abs(node.value) if node.type is i1 else node.value)
        case Index():
            low, high = indices[0]
        case InRange():
            low = high = True
            for (least, most), guard in zip(indices, node.predicate):
                low = low & (least >= 0) & (most < guard.limit)
                high = high & (most >= 0) & (least < guard.limit)
        case Apply():
            low, high = _applied(node, args)
        case _:
            low, high = ANYTHING
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    if node.type is i1:
        return np.where(low == 1, 1.0, 0.0), np.where(high == 0, 0.0, 1.0)
    if node.type.is_float:
        # Rounding keeps order, so the ends may be rounded as the values are.
        ends = (end.astype(node.type.numpy).astype(np.float64) for end in (low, high))
        low, high = ends if node.type.bits >= 16 else ANYTHING
        exact = (low <= high) & ((low == high) | (np.isfinite(low) & np.isfinite(high)))
    else:  # Integers wrap.
        limit = 2.0 ** min(node.type.bits - 1, 53)
        exact = (low >= -limit) & (high < limit)
    return np.where(exact, low, -math.inf), np.where(exact, high, math.inf)


def _applied(node: Apply, args: list[Interval]) -> Interval:
    kind, (a, b) = node.op.removeprefix("arith."), args[0]
    c, d = args[-1]
    of_truths = node.args[0].type is i1
    match kind:
        case "select":
            (yes_low, yes_high), (no_low, no_high) = args[1:]
            low = np.where(a == 1, yes_low, np.where(b == 0, no_low, np.minimum(yes_low, no_low)))
            most = np.maximum(yes_high, no_high)
            return low, np.where(a == 1, yes_high, np.where(b == 0, no_high, most))
        case "addi":
            return a + c, b + d
        case "addf":
            hidden = (b == -math.inf) | (d == -math.inf)
            return np.where(hidden, -math.inf, a + c), np.where(hidden, -math.inf, b + d)
        case "subi":
            return a - d, b - c
        case "muli" | "mulf" | "divf" if kind != "divf" or isinstance(node.args[1], Constant):
            combine = np.divide if kind == "divf" else np.multiply
            with np.errstate(divide="ignore"):
                corners = np.broadcast_arrays(*(combine(x, y) for x in (a, b) for y in (c, d)))
            return np.min(corners, 0), np.max(corners, 0)
        case "minsi" | "andi" if of_truths == (kind == "andi"):
            return np.minimum(a, c), np.minimum(b, d)
        case "maxsi" | "ori" if of_truths == (kind == "ori"):
            return np.maximum(a, c), np.maximum(b, d)
        case "xori" if of_truths:
            return _compared("ne", *args)
        case "cmpi" | "cmpf" if not of_truths:
            low, high = _compared(node.flag[-2:], *args)
            # NaN, or a negative number read as unsigned, breaks the order.
            least = 0 if kind == "cmpi" and node.flag[0] == "u" else -np.finfo(f32.numpy).max
            sound = (np.minimum(a, c) >= least) & (np.maximum(b, d) < math.inf)
            return low & sound, high | ~sound
        case "extui" | "uitofp" if of_truths:
            return a, b
        case "extf" | "truncf" | "extsi" | "sitofp" | "trunci" if not of_truths:
            return (a, b) if node.type is not i1 else ANYTHING
    return ANYTHING


def _compared(relation: str, x: Interval, y: Interval) -> Interval:
    """Whether it surely holds, and whether it may."""
    (a, b), (c, d) = (y, x) if relation in ("gt", "ge") else (x, y)
    equal = (a == d) & (b == c), (a <= d) & (b >= c)
    return {
        "lt": (b < c, a < d),
        "gt": (b < c, a < d),
        "le": (b <= c, a <= d),
        "ge": (b <= c, a <= d),
        "eq": equal,
        "ne": (~equal[1], ~equal[0]),
    }.get(relation, (np.False_, np.True_))

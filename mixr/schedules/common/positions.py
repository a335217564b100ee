"""This module bounds scalar expressions whose positions have symbolic ranges.

Intervals of numbers cannot show that key 0 is never past `query + past`. So arithmetic on positions is
traced as index expressions, and each comparison of those becomes tests of the form `index >= 0`. The
index algebra proves some, and a caller may say what the others give. Intervals then do the rest.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mixr.algebra import scalar, sizes
from mixr.algebra.index import ZERO, Expr, Quotient, Var
from mixr.algebra.scalar import Apply, Constant, Index, InRange, Scalar
from mixr.dtypes import DType, i1
from mixr.schedules.common.intervals import ANYTHING, Intervals, bound_node

UNKNOWN = np.False_, np.True_
"""These are the bounds of a test that may go either way."""
SIGNED_CASTS = "extsi", "trunci", "sitofp", "fptosi", "extf", "truncf"
UNSIGNED_CASTS = "extui", "uitofp", "fptoui"


class _Traced(NamedTuple):
    """A node's value is the greatest of some index expressions, or else the least."""

    pieces: tuple[Expr, ...]
    is_greatest: bool = True
    limits: tuple[int, ...] = ()
    """Nothing wraps or is rounded on the way, if each of these sizes is at least 0."""


def has_symbolic_positions(roots: Iterable[Scalar]) -> bool:
    """Tell whether some expressions compute with a position whose range or offset is symbolic."""
    for node in scalar.walk(roots):
        limits = [check.limit for check in node.predicate] if isinstance(node, InRange) else []
        if isinstance(node, Index | InRange) and any(x.is_symbolic for x in node.indices):
            return True
        if sizes.is_symbolic(*limits):
            return True
    return False


def solve_for_key(index: Expr, key: Var) -> tuple[Expr, bool] | None:
    """Return the last key before `index >= 0` changes, and whether it holds up to there.

    The result is None unless the index only grows with the key, or only falls.
    """
    terms = [(atom, k) for atom, k in index.terms if key in atom.vars]
    if len(terms) != 1 or sizes.is_symbolic(terms[0][1]):
        return None
    ((atom, k),) = terms
    rest = index - Expr(((atom, k),))
    last = rest // -k if k < 0 else (-1 - rest) // k
    if isinstance(atom, Var):
        return last, k < 0
    if not isinstance(atom, Quotient):
        return None
    inner = solve_for_key((last + 1) * atom.by - 1 - atom.of, key)
    return inner and (inner[0], inner[1] == (k < 0))


class PositionBounds:
    """This bounds each node of some expressions, over all values of their axes and symbols.

    `decide` bounds the truth of `index >= 0` where that has no proof either way.
    """

    def __init__(
        self, roots: Iterable[Scalar], decide: Callable[[Expr], Intervals] = lambda _: UNKNOWN
    ):
        self._decide = decide
        self._traced: dict[Scalar, _Traced] = {}
        self.bounds: dict[Scalar, Intervals] = {}
        self.limits: list[int] = []
        """The bounds hold where each of these sizes is at least 0."""
        with np.errstate(invalid="ignore", over="ignore"):
            for node in scalar.walk(roots):
                self.bounds[node] = self._bound(node)
                if node.type is not i1 and (traced := self._trace(node)):
                    self._keep_if_exact(node, traced)

    # ---- Tests

    def _bound(self, node: Scalar) -> Intervals:
        if isinstance(node, InRange):
            margins = (x for c in node.predicate for x in (c.index, c.limit - 1 - c.index))
            return _as_numbers(_join(np.logical_and, map(self._test_sign, margins)))
        is_comparison = isinstance(node, Apply) and node.op in ("arith.cmpi", "arith.cmpf")
        if is_comparison and (truth := self._compare(node)):
            return _as_numbers(truth)
        ranges = [ANYTHING if sizes.is_symbolic(*x.bounds) else x.bounds for x in node.indices]
        return bound_node(node, ranges, [self.bounds[arg] for arg in node.args])

    def _compare(self, node: Scalar) -> Intervals | None:
        assert isinstance(node, Apply)
        x, y = (self._traced.get(arg) for arg in node.args)
        if x is None or y is None:
            return None
        is_unsigned = node.op == "arith.cmpi" and node.flag[0] == "u"
        if is_unsigned and not all(map(_is_nonnegative, x.pieces + y.pieces)):
            return None
        self.limits += x.limits + y.limits
        match node.flag[-2:]:
            case "ge" | "gt" as relation:
                return self._exceeds(x, y, int(relation == "gt"))
            case "le" | "lt" as relation:
                return self._exceeds(y, x, int(relation == "lt"))
            case "eq":
                return _join(np.logical_and, [self._exceeds(x, y, 0), self._exceeds(y, x, 0)])
            case "ne":
                return _join(np.logical_or, [self._exceeds(x, y, 1), self._exceeds(y, x, 1)])
        return None

    def _exceeds(self, x: _Traced, y: _Traced, margin: int) -> Intervals:
        """Bound the truth of x >= y + margin."""

        def test_piece(piece: Expr) -> Intervals:
            tests = (self._test_sign(piece - other - margin) for other in y.pieces)
            return _join(np.logical_and if y.is_greatest else np.logical_or, tests)

        return _join(np.logical_or if x.is_greatest else np.logical_and, map(test_piece, x.pieces))

    def _test_sign(self, index: Expr) -> Intervals:
        if _is_nonnegative(index):
            return np.True_, np.True_
        return (np.False_, np.False_) if _is_nonnegative(-1 - index) else self._decide(index)

    # ---- Arithmetic

    def _trace(self, node: Scalar) -> _Traced | None:
        if isinstance(node, Constant):
            is_whole = math.isfinite(node.value) and node.value == int(node.value)
            return _Traced((ZERO + int(node.value),)) if is_whole else None
        if isinstance(node, Index):
            return _Traced((node.index,))
        if not isinstance(node, Apply):
            return None
        name = node.op.partition(".")[2]
        if name == "select":
            low, high = self.bounds[node.args[0]]
            is_known = low.all() or not high.any()
            return self._traced.get(node.args[1 if low.all() else 2]) if is_known else None
        if any(arg not in self._traced for arg in node.args):
            return None
        args = [self._traced[arg] for arg in node.args]
        if name in SIGNED_CASTS:
            return args[0]
        if any(len(arg.pieces) > 1 for arg in args):
            return None
        pieces = _apply_to_indices(name, args[0].pieces[0], args[-1].pieces[0])
        limits = tuple(limit for arg in args for limit in arg.limits)
        return _Traced(pieces, not name.startswith("min"), limits) if pieces else None

    def _keep_if_exact(self, node: Scalar, traced: _Traced) -> None:
        """Keep a node's expression if its type holds each value, or will at any likely size."""
        most, limits = _count_exact_integers(node.type), list[int]()
        for end in (end for piece in traced.pieces for end in piece.bounds):
            room = most - sizes.bound_magnitude(end)
            if sizes.measure_magnitude(room) < 0 or (sizes.is_symbolic(room) and most < 1 << 24):
                return
            if sizes.is_symbolic(room):
                limits.append(room)
        self._traced[node] = traced._replace(limits=tuple(dict.fromkeys([*traced.limits, *limits])))


def fold_proven_tests(root: Scalar) -> tuple[Scalar, list[int]]:
    """Put constants in place of the tests that go one way at all sizes, such as `query >= 0`.

    The result is the same where each of the sizes that come with it is at least 0.
    """
    if not has_symbolic_positions([root]):
        return root, []
    positions = PositionBounds([root])
    proven = {
        node: scalar.constant(i1, int(low))
        for node, (low, high) in positions.bounds.items()
        if node.type is i1 and node.vars and low == high
    }
    return scalar.substitute(root, {}, proven), positions.limits


def _apply_to_indices(name: str, x: Expr, y: Expr) -> tuple[Expr, ...]:
    """Return the pieces of an op's result, or none if it is no such expression."""
    divides = not y.terms and _is_nonnegative(y - 1) and _is_nonnegative(x)
    match name:
        case "addi" | "addf":
            return (x + y,)
        case "subi" | "subf":
            return (x - y,)
        case "negf":
            return (x * -1,)
        case "muli" | "mulf" if not x.terms or not y.terms:
            return (y * x.constant if y.terms else x * y.constant,)
        case "divsi" | "divui" if divides:
            return (x // y.constant,)
        case "remsi" | "remui" if divides:
            return (x % y.constant,)
        case "absf":
            return x, x * -1
        case "maxsi" | "maximumf" | "minsi" | "minimumf":
            if _is_nonnegative(x - y) or _is_nonnegative(y - x):
                return (x if _is_nonnegative(x - y) == name.startswith("max") else y,)
            return x, y
        case _:
            return (x,) if name in UNSIGNED_CASTS and _is_nonnegative(x) else ()


def _count_exact_integers(dtype: DType) -> int:
    """Return a magnitude up to which a type holds every integer."""
    if not dtype.is_float:
        return 2 ** min(dtype.bits - 1, 53) - 1
    return 2 ** (int(dtype.finfo.nmant) + 1) if dtype.bits >= 16 else -1


def _is_nonnegative(index: Expr) -> bool:
    return sizes.is_nonnegative(index.bounds[0])


def _join(combine: np.ufunc, tests: Iterable[Intervals]) -> Intervals:
    """Combine the bounds of some tests by `logical_and` or `logical_or`."""
    start: Any = np.bool_(combine.identity)
    return reduce(lambda a, b: (combine(a[0], b[0]), combine(a[1], b[1])), tests, (start, start))


def _as_numbers(truth: Intervals) -> Intervals:
    return np.asarray(truth[0], np.float64), np.asarray(truth[1], np.float64)

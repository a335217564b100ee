"""Symbolic sizes and the indices over them must agree with integers at every value of the symbols."""

import itertools
import operator
import random

import pytest
from open_sizes import PAST, B, H, S
from xdsl.parser import Parser

from mixr.algebra import hints, sizes
from mixr.algebra.hints import Scenario, SizeRange
from mixr.algebra.index import ZERO, RangeCheck, Var, linearize, packed_strides, reshape
from mixr.algebra.sizes import NeedsStatic, Unfit, as_length, maximum, minimum, substitute
from mixr.dialects.migraphx import Shaped
from mixr.dialects.sizes import parse_size
from mixr.frontend.mlir.context import make_context

POINTS = [
    dict(zip(["B", "S", "past"], values))
    for values in itertools.product([1, 2, 7], [1, 3, 8, 130], [0, 1, 5])
]
DIVISORS = 2, 3, 4, 128, S, 2 * S, B * S, PAST + S, S + 1


def draw_size(rng, depth=3):
    """Return a size, and a function that computes it from integers alone."""
    if depth == 0:
        leaf = rng.choice([B, S, PAST, S, rng.randint(-4, 9)])
        return leaf, lambda values: substitute(leaf, values)
    a, f = draw_size(rng, depth - 1)
    if rng.random() < 0.35:
        by, op = rng.choice(DIVISORS), rng.choice([operator.floordiv, operator.mod])
        return op(a, by), lambda values: op(f(values), substitute(by, values))
    b, g = draw_size(rng, rng.randrange(depth))
    simple = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
    op, plain = rng.choice([*simple, (minimum, min), (maximum, max)])
    return op(a, b), lambda values: plain(f(values), g(values))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_proofs_and_text_agree_with_integers(seed):
    rng, context = random.Random(seed), make_context()
    ranges = {"B": SizeRange(1, 2, 7), "S": SizeRange(1, 3, 130), "past": SizeRange(0, 1, 5)}
    for _ in range(60):
        size, compute = draw_size(rng)
        values = [compute(point) for point in POINTS]
        assert [substitute(size, point) for point in POINTS] == values, size
        assert not sizes.is_nonnegative(size - min(values) - 1), size
        assert not sizes.is_nonnegative(max(values) - 1 - size), size
        assert all(n % (sizes.find_multiple(size) or 1) == 0 for n in values)
        assert parse_size(Parser(context, sizes.format_bare(size))) == size
        with hints.expecting(Scenario(ranges)):
            assert hints.find_upper_bound(size) >= max(values), size


@pytest.mark.parametrize("seed", range(4))
def test_indices_agree_with_integers(seed):
    rng = random.Random(seed)
    extents = [B, S, PAST + S, B * S, 4, 3, (S + 1) // 2]
    for _ in range(60):
        axes = [Var(name, rng.choice(extents)) for name in "ijk"]
        factors = [rng.choice([1, 1, 2, -1, 4, S, 4 * S, PAST + S, -S]) for _ in axes]
        start = rng.choice([0, 0, 1, -1, S, PAST, S - 1])
        steps = [
            (rng.choice([operator.floordiv, operator.mod]), rng.choice(DIVISORS)) for _ in "ab"
        ]
        expr = linearize([axis.expr for axis in axes], factors) + start
        for op, by in steps:
            expr = op(expr, by)
        check = RangeCheck(expr, rng.choice(extents))
        for point in rng.sample(POINTS, 6):
            lengths = [substitute(axis.extent, point) for axis in axes]
            at = [rng.choice([0, n - 1, rng.randrange(n)]) for n in lengths]
            wanted = sum(i * substitute(k, point) for i, k in zip([1, *at], [start, *factors]))
            for op, by in steps:
                wanted = op(wanted, substitute(by, point))
            assert substitute(expr.evaluate(dict(zip(axes, at))), point) == wanted, expr
            low, high = (substitute(end, point) for end in expr.bounds)
            assert low <= wanted <= high
            holds = 0 <= wanted < substitute(check.limit, point)
            assert not (check.never if holds else check.always), check


@pytest.mark.parametrize("length", [S, PAST + S, as_length(H - 2), (H + 1) // 2])
def test_views_of_symbolic_axes_leave_no_division(length):
    old, new = (B, length, 12, 64), (B * length, 768)
    at = [Var(name, n).expr for name, n in zip("bshd", old)]
    assert reshape(reshape(at, old, new), new, old) == tuple(at)
    rows = [Var(name, n).expr for name, n in zip("mn", new)]
    assert linearize(reshape(rows, new, old), packed_strides(old)) == rows[0] * 768 + rows[1]


def test_what_is_proved():
    assert RangeCheck(Var("o", as_length(H // 2)).expr * 2 + Var("t", 2).expr, H).always
    assert RangeCheck(Var("i", S).expr + PAST, PAST + S).always
    assert not RangeCheck(ZERO, PAST).always
    assert -(-S // 128) * 128 >= S >= minimum(S, 512)
    assert -(-S // 128) == (S + 127) // 128
    assert as_length(as_length(H - 2) + 2) == H
    assert ((H + 1) // 2 + 1) // 2 == (H + 3) // 4


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        range,
        lambda n: n < 8,
        lambda n: n / 2,
        lambda n: bool(n % 8),
        lambda n: max(1, n // 8),
    ],
)
def test_no_size_is_taken_for_a_number(use):
    with pytest.raises(NeedsStatic) as raised:
        use(B * S)
    assert raised.value.symbols == {"B", "S"}


def test_an_axis_that_would_be_empty_does_not_fit():
    with pytest.raises(Unfit):
        substitute(as_length(H - 2), {"H": 2})


def test_types_print_and_parse():
    type = Shaped.of([B, 3, PAST + S, as_length(H // 2), 64], "f16")
    assert type.brief == "[B]x3x[S + past?]x[nonempty(H floordiv 2)]x64xf16"
    assert Parser(make_context(), str(type)).parse_type() == type

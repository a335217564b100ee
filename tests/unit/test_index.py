"""The index algebra, against NumPy's integers at every point of small ranges."""

import copy
import math
import pickle

import numpy as np
import pytest
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from mixr.algebra import accesses, index, sizes
from mixr.algebra.formula import Formula
from mixr.algebra.index import ZERO, RangeCheck, Var
from mixr.frontend.mlir.context import make_context


def grid(axes):
    return dict(zip(axes, np.indices([axis.extent for axis in axes])))


def variables(random, prefix):
    return [Var(f"{prefix}{i}", int(random.choice([1, 2, 3, 4, 6, 8]))) for i in range(3)]


def formula(random, leaves, depth):
    """A random function of some values, which may be expressions or arrays."""
    if depth == 0:
        leaf = random.integers(leaves)
        return lambda values: values[leaf]
    a, b = formula(random, leaves, depth - 1), formula(random, leaves, random.integers(depth))
    factor, divisor = int(random.integers(-4, 13)), int(random.choice([1, 2, 3, 4, 6, 8, 12]))
    return random.choice(
        [
            lambda v: a(v) * factor + b(v),
            lambda v: a(v) * divisor + b(v),
            lambda v: factor - a(v),
            lambda v: (a(v) + b(v)) // divisor,
            lambda v: (a(v) + factor) % divisor,
            lambda v: a(v) // divisor % 2 * divisor + a(v) % divisor,
        ]
    )


def parse_formula(text):
    return Parser(make_context(), f"#kernel.expr<{text}>").parse_attribute().data


def cases(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        axes, f = variables(random, "x"), formula(random, 3, 4)
        yield random, axes, f, f([axis.expr for axis in axes])


@pytest.mark.seeds(10, 400)
def test_an_expression_keeps_its_values_and_tells_the_truth_about_them(seed):
    for _, axes, f, expr in cases(seed):
        points = grid(axes)
        values = f(list(points.values()))
        assert (expr.evaluate(points) == values).all(), expr
        assert expr.bounds[0] <= values.min() and values.max() <= expr.bounds[1], expr
        assert not (values % expr.alignment if expr.alignment else values).any(), expr
        for i, axis in enumerate(axes):
            if (stride := expr.stride(axis)) is not None:
                assert (np.diff(values, axis=i) == stride).all(), expr
        bound, inside = RangeCheck(expr, 5), (values >= 0) & (values < 5)
        assert inside.all() >= bound.always and (not inside.any()) >= bound.never, expr


@pytest.mark.seeds(10, 400)
def test_text_parses_back_to_the_same_values(seed):
    for _, axes, _, expr in cases(seed):
        names, points = {axis.name: axis for axis in axes}, grid(axes)
        text = str(Formula.from_expr(expr, {axis: axis.name for axis in axes}))
        assert str(parsed := parse_formula(text)) == text
        assert np.all(parsed.bind(names).evaluate(points) == expr.evaluate(points)), text


@pytest.mark.seeds(10, 400)
def test_substitution_is_composition(seed):
    for random, axes, f, expr in cases(seed):
        others = variables(random, "y")
        inner = [formula(random, 3, 2) for _ in axes]

        def moved(values, inner=inner, axes=axes):
            return [g(values) % axis.extent for g, axis in zip(inner, axes)]

        composed = expr.substitute(dict(zip(axes, moved([axis.expr for axis in others]))))
        points = grid(others)
        assert (composed.evaluate(points) == f(moved(list(points.values())))).all(), expr


@pytest.mark.seeds(20, 1000)
def test_reshape_keeps_the_row_major_position(seed):
    random = np.random.default_rng(seed)
    factors = random.choice([1, 2, 2, 3, 5], 6)

    def shape():
        parts = np.split(random.permutation(factors), sorted(random.integers(7, size=3)))
        return [int(math.prod(part)) for part in parts]

    old, new = shape(), shape()
    axes = [Var(f"x{i}", n) for i, n in enumerate(old)]
    there = index.reshape([axis.expr for axis in axes], old, new)
    expected = np.indices(new).reshape(len(new), *old)
    for coordinate, values in zip(there, expected, strict=True):
        assert (coordinate.evaluate(grid(axes)) == values).all(), (old, new)


def test_ranges_remove_divisions():
    i, j = Var("i", 10).expr, Var("j", 4).expr
    assert ((4 * i + j) // 4, (4 * i + j) % 4, j // 4) == (i, j, ZERO)
    assert i // 3 * 3 + i % 3 == i
    assert index.linearize(index.delinearize(4 * i + j, [5, 2, 4]), [8, 4, 1]) == 4 * i + j


@pytest.mark.parametrize("text", ["i * i", "i floordiv 0", "4 mod i", "i +", "i / 2", "1.5", "(i"])
def test_what_is_not_an_index_is_refused(text):
    with pytest.raises(ParseError):
        parse_formula(text)


@pytest.mark.parametrize(
    "text, function",
    [
        ("-i floordiv 4", lambda i, j: -i // 4),
        ("j - i mod 4", lambda i, j: j - i % 4),
        ("3*i mod 4 * 2", lambda i, j: 3 * i % 4 * 2),
        ("2*(i - (j - 1)) - i*3", lambda i, j: 2 * (i - (j - 1)) - i * 3),
    ],
)
def test_operators_bind_as_they_do_in_mlir(text, function):
    points = grid(axes := [Var("i", 9), Var("j", 3)])
    expr = parse_formula(text).bind({axis.name: axis for axis in axes})
    assert np.all(expr.evaluate(points) == function(*points.values()))


@pytest.mark.seeds(10, 400)
def test_an_access_is_out_of_bounds_exactly_when_some_point_is(seed):
    for random, axes, _, offset in cases(seed):
        points, checked = grid(axes), formula(random, 3, 2)([axis.expr for axis in axes])
        offset += int(random.choice([0, 1])) * checked
        predicate, length = (RangeCheck(checked, 9),), int(random.integers(1, 60))
        at, check = offset.evaluate(points), checked.evaluate(points)
        is_bad = np.any((check >= 0) & (check < 9) & ((at < 0) | (at >= length)))
        found = accesses.find_out_of_bounds(offset, predicate, length)
        assert (found is not None) == is_bad, (offset, checked)
        if found is not None:
            assert 0 <= checked.evaluate(found) < 9 and not 0 <= offset.evaluate(found) < length


@pytest.mark.seeds(10, 400)
def test_a_store_collides_exactly_when_two_points_share_an_offset(seed):
    for random, axes, _, _ in cases(seed):
        points, shape = grid(axes), [axis.extent for axis in axes]
        offset, checked = (formula(random, 3, 2)([axis.expr for axis in axes]) for _ in range(2))
        offset += int(random.choice([0, 7, 60])) * axes[0].expr
        at, check = (np.broadcast_to(x.evaluate(points), shape) for x in (offset, checked))
        written = at[(check >= 0) & (check < 9)]
        real = tuple(axis for axis in axes if axis.extent > 1)
        found = accesses.find_collision((accesses.Access(real, offset, (RangeCheck(checked, 9),)),))
        assert (found is not None) == (len(set(written)) < len(written)), (offset, checked)


def test_equal_expressions_are_one_object_with_plain_integers():
    i = Var("interned", np.int64(7))
    expr = i.expr * np.int64(3) + np.int64(2)
    assert expr is Var("interned", 7).expr * 3 + 2 is copy.deepcopy(expr)
    symbolic = (expr + sizes.symbol("n") // 2) // 5
    assert pickle.loads(pickle.dumps(symbolic)) is symbolic and ZERO.terms == ()
    assert {type(i.extent), type(expr.constant), type(expr.terms[0][1])} == {int}

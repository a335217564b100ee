"""A plan with symbols is solved, evaluated, laid out and stored rightly. No kernel is compiled here."""

import itertools
import json
import random

import numpy as np
import pytest
from open_sizes import PAST, B, H, S, T

import mixr
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Unfit
from mixr.dtypes import f32
from mixr.frontend import mlir
from mixr.runtime.arrays import address_of
from mixr.runtime.binding import Binder
from mixr.runtime.bound_plan import build_bound_plan
from mixr.runtime.input_shapes import InputShapes
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorSpec
from mixr.runtime.resources import ArraySet, Resources
from mixr.runtime.size_table import SizeTable, read_rows
from mixr.support.arena import place_buffers


def draw_size(rng, depth):
    if not depth:
        return rng.choice([B, S, PAST, rng.randint(0, 9)])
    a, b = draw_size(rng, depth - 1), draw_size(rng, depth - 1)
    if rng.random() < 0.3:
        return a // (b if b != 0 and sizes.is_nonnegative(b) else 3)
    return rng.choice([a + b, a - b, a * b, sizes.minimum(a, b), sizes.maximum(a, b)])


def test_a_table_evaluates_and_stores_any_size():
    rng, table = random.Random(0), SizeTable()
    drawn = [draw_size(rng, 3) for _ in range(100)] + [sizes.as_length(S - 2), S // PAST]
    rows = list(map(table.add, drawn))
    stored, evaluate = read_rows(json.loads(json.dumps(table.rows))), table.build_evaluator()
    assert [stored[row] for row in rows] == drawn
    for numbers in itertools.product([1, 7], [1, 30], [0, 5]):
        values = dict(zip(["B", "S", "past"], numbers))
        found = evaluate(values)
        assert [found[row] for row in rows] == [sizes.estimate(n, values.get) for n in drawn]


def test_the_name_of_a_symbol_never_becomes_code():
    table = SizeTable()
    row = table.add(2 * sizes.symbol("lambda") + sizes.symbol("v1") + sizes.symbol("values"))
    assert table.build_evaluator()({"lambda": 3, "v1": 10, "values": 100})[row] == 116


@pytest.mark.parametrize(
    "declared",
    [
        [(B, 16 * H + 3)],
        [(B, PAST + S), (B, S)],
        [(B * S, 4), (S,)],
        [(S + T,), (S + 2 * T,)],
        [(B + S, S + T), (T + B,)],
        [(S,), (sizes.as_length(S - 2), (S + 1) // 2)],
    ],
)
def test_symbols_are_solved_from_shapes(declared):
    inputs = InputShapes("xy"[: len(declared)], declared)
    values = {"B": 3, "S": 5, "T": 11, "H": 2, "past": 0}
    shapes = [tuple(sizes.substitute(n, values) for n in shape) for shape in declared]
    assert inputs.solve(shapes) == {name: values[name] for name in inputs.symbols}


@pytest.mark.parametrize(
    "shapes, message",
    [
        ([(2, 5), (3, 9, 16)], r"axis 0 of input 'y' has length 3, but must be B, .* of input 'x'"),
        ([(2, 5), (2, 4, 16)], r"axis 1 of input 'y' .* S \+ past, which no value of past gives"),
        ([(2, 5), (2, 9, 17)], r"axis 2 of input 'y' .* 16\*H, which no value of H gives"),
        ([(2,), (2, 9, 16)], r"input 'x' must have shape \(B, S\), but has \(2,\)"),
    ],
)
def test_a_wrong_shape_is_named(shapes, message):
    with pytest.raises(Unfit, match=message):
        InputShapes("xy", [(B, S), (B, PAST + S, 16 * H)]).solve(shapes)


def test_a_symbol_that_no_shape_gives_is_an_error():
    with pytest.raises(mixr.Error, match="do not tell the value of"):
        InputShapes("x", [(B * S,)]).solve([(6,)])


def test_buffers_take_the_first_gap_that_no_live_one_has():
    rng, placed = random.Random(0), []
    lives = [(rng.randint(0, 2000), t // 2, t // 2 + rng.randint(0, 12)) for t in range(300)]
    for (size, first, last), offset in zip(lives, place_buffers(lives)):
        live = [(start, end) for start, end, until in placed if until >= first and end > start]
        fits = (x for x in range(0, 1 << 20, 256) if all(x + size <= a or b <= x for a, b in live))
        assert offset == next(fits)
        placed.append((offset, offset + size, last))


def buffer(space, number, count):
    return BufferSlice(space, number, 0, f32, count)


def make_plan(launches, init_launches=(), **fields):
    x, y = (TensorSpec(name, f32, (S,), (1,), S) for name in "xy")
    constants, ranges = (np.zeros(8, np.float32),), {"S": SizeRange(1, 8, 1000)}
    return Plan((x,), (y,), constants, 0, launches, init_launches, ranges=ranges, **fields)


def bind(plan, length):
    return build_bound_plan(binder := Binder(plan), binder.bind({"S": length})).plan


X, Y = buffer("argument", 0, S), buffer("result", 0, S)


def test_only_the_launches_that_run_take_memory_or_require_anything():
    big, small, packed = (
        buffer("workspace", 1, 64 * S),
        buffer("workspace", 2, S),
        buffer("prepared", 3, 8),
    )
    launches = (
        Launch(
            "large", S, 1, 0, (X, packed, big), when=(S - 11,), requires=(500 - S,), bytes=4 * S
        ),
        Launch("finish", 1, 1, 0, (big, Y), when=(S - 11,), continues=True),
        Launch("tail", S // 8, 1, 0, (X, small), when=(10 - S,)),
        Launch("small", 1, 1, 4 * S, (small, Y), when=(10 - S,), continues=True, sizes=(S - 3,)),
    )
    pack = Launch("pack", 1, 1, 0, (buffer("constant", 0, 8), packed))
    plan = make_plan(launches, (pack,), allocations=(small,))
    found = bind(plan, 100)
    assert [x.kernel for x in found.launches + found.init_launches] == ["large", "finish", "pack"]
    assert (found.workspace_bytes, found.launch_groups) == (25600, [[0, 1]])
    assert (found.launches[0].bytes, found.allocations[0].count) == (400, 100)
    (only,) = (found := bind(plan, 2)).launches
    assert (only.kernel, only.continues, only.sizes, only.scratch_bytes) == (
        "small",
        False,
        (-1,),
        8,
    )
    assert (found.workspace_bytes, found.init_launches) == (8, ())
    with pytest.raises(Unfit, match=r"needs -S \+ 500 to be at least 0, which fails at S = 501"):
        bind(plan, 501)
    with pytest.raises(Unfit, match=r"S is 1001 \(by axis 0 of input 'x'\), .* from 1 to 1000"):
        bind(plan, 1001)


def test_an_empty_axis_is_refused_only_by_a_launch_that_runs():
    launch = Launch("k", 1, 1, 0, (X, Y), when=(S - 2,), sizes=(sizes.as_length(S - 2),))
    assert not bind(make_plan((launch,)), 1).launches
    with pytest.raises(Unfit, match="S - 3"):
        bind(make_plan((launch,)), 2)


@pytest.mark.parametrize(
    "source, count, is_fixed",
    [(buffer("constant", 0, 8), 8, True), (buffer("constant", 0, 8), S, False), (X, 8, False)],
)
def test_an_init_launch_runs_in_each_call_if_its_data_can_differ(source, count, is_fixed):
    packed, between = buffer("prepared", 1, count), buffer("workspace", 2, S)
    launches = Launch("a", 1, 1, 0, (X, packed, between)), Launch("b", 1, 1, 0, (between, Y))
    binder = Binder(make_plan(launches, (Launch("pack", 1, 1, 0, (source, packed)),)))
    binding = binder.bind({"S": 8})
    assert (len(binder.packings), binding.repack_count) == ((1, 0) if is_fixed else (0, 1))
    assert (binding.workspace_bytes, binding.memory_bytes) == (32, 32 if is_fixed else 256 + 32)


def test_arrays_are_shared_only_if_all_their_bytes_are_equal():
    known, first = ArraySet(), np.zeros(1 << 20, np.float32)
    other = first.copy()
    other[12345] = -0.0
    assert known.intern(first) is known.intern(first.copy()) is first
    assert known.intern(other) is known.intern(other.copy()) is other


def test_a_growing_result_reuses_blocks_and_a_small_one_holds_no_large_block():
    def take(count):
        return resources.make_result_pool(0, TensorSpec("y", f32, (count,), (1,), count)).take()

    resources, blocks = Resources(), []
    for count in range(100_000, 110_000, 100):
        result = take(count)
        blocks.append(id(result.base))
    assert len(set(blocks[4:])) == 2 and address_of(result) % 64 == 0
    del result
    assert take(10_000).base.nbytes < 50_000


PLAN = """
func.func private @k(%y: memref<?xf32, #migraphx.size<n>>, %n: i64)
    attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 1.0 : f32
  simt.store %v, %y, %i {offsets = [0]} : f32, memref<?xf32, #migraphx.size<n>>, i32
  return
}
func.func @f(%x: !migraphx.shaped<[n]xf32, 1>) -> !migraphx.shaped<[n]xf32, 1>
    attributes {mixr.target = "avx2"} {
  %out = host.alloc -> memref<?xf32, #migraphx.size<n>>
  host.launch %out {blocks = 1, kernel = @k, sizes = [#migraphx.size<n>], when = [#migraphx.size<n - 9>]}
      : memref<?xf32, #migraphx.size<n>>
  host.launch %out {blocks = 1, kernel = @k, sizes = [1], when = [#migraphx.size<8 - n>]}
      : memref<?xf32, #migraphx.size<n>>
  %y = host.result %out : memref<?xf32, #migraphx.size<n>> -> !migraphx.shaped<[n]xf32, 1>
  return %y : !migraphx.shaped<[n]xf32, 1>
}
"""


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("sizes = [1]", "sizes = [#migraphx.size<m>]", "symbol '?m'?"),
        ("<8 - n>", "<8 - n?>", r"n\?"),
        ("<8 - n>", "<-n>", "no variant of that runs where n = 1"),
        ("host.alloc ->", "host.alloc {offset = 0} ->", "cannot have an offset"),
    ],
)
def test_a_plan_with_symbols_is_verified(old, new, message):
    mlir.parse(PLAN)
    with pytest.raises(mixr.Error, match=message):
        mlir.parse(PLAN.replace(old, new))

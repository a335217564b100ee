"""Results that overwrite arguments: their values, what is written, and what callers may pass."""

import json
import random
import zipfile

import numpy as np
import pytest
from programs import CPU, Graph, check

import mixr
from mixr import targets
from mixr.algebra import sizes
from mixr.dialects import functions, signature
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.program import plan_of
from mixr.tuning.tunable_kernels import KernelSequence
from mixr.verification.kernel_isolation import check_kernels, passes_chained_check
from mixr.verification.reference_run import ReferenceRun


def build(g, results, overwrites):
    module = g.module("test", results)
    signature.mark_overwrites(functions.select(module), overwrites)
    return mlir.text_of(module)


def cut(g, x, axis, start, end):
    return g.slice(x, axes=[axis], starts=[start], ends=[end])


def assign(g, x, axis, start, part):
    """Build `x[start:start + len(part)] = part` along an axis."""
    end, length = start + shaped(part).shape[axis], shaped(x).shape[axis]
    before = [cut(g, x, axis, 0, start)] if start else []
    after = [cut(g, x, axis, end, length)] if end < length else []
    return g.concat(*before, part, *after, axis=axis)


def decode(g, new=1):
    keys, values = g.argument((1, 2, 48, 16)), g.argument((1, 2, 48, 16))
    q, k, v = (g.argument((1, 2, new, 16)) for _ in range(3))
    at = g.argument((1, 1, new, 1), "si32")
    keys, values = g.scatter_none(keys, at, k, axis=2), g.scatter_none(values, at, v, axis=2)
    weights = g.softmax(g.dot(q, g.swap(keys)), axis=3)
    return [keys, values, g.dot(weights, values)], {0: 0, 1: 1}


def scatter(g, kind, count, dtype, axis=0, shared=True):
    x = g.argument((24, 12), dtype)
    shape = (count, 12) if axis == 0 else (24, count)
    at = g.argument([n if i == axis or not shared else 1 for i, n in enumerate(shape)], "si64")
    return [g.op(f"scatter_{kind}", x, at, g.argument(shape, dtype), axis=axis)], {0: 0}


def increment(g, shape=(13, 7), dtype="f32"):
    x = g.argument(shape, dtype)
    return [g.add(x, g.full(1, x))], {0: 0}


def add_transposed(g):
    x, y = g.argument((37, 45), "f32"), g.argument((45, 37), "f32")
    return [g.add(x, g.swap(y))], {0: 0}


def transpose_itself(g):
    x = g.argument((20, 20), "f32")
    return [g.add(x, g.swap(x))], {0: 0}


def set_slice(g):
    x = g.argument((6, 9), "f32")
    return [assign(g, x, 1, 2, g.argument((6, 3), "f32"))], {0: 0}


def double_box(g):
    x = g.argument((6, 9), "f32")
    rows = cut(g, x, 0, 1, 3)
    box = cut(g, rows, 1, 2, 5)
    return [assign(g, x, 0, 1, assign(g, rows, 1, 2, g.add(box, box)))], {0: 0}


def shift(g):
    x = g.argument((40, 9), "f32")
    return [assign(g, x, 0, 1, cut(g, x, 0, 0, 39))], {0: 0}


def overlapping_slices(g):
    x, a, b = g.argument((10, 8), "f32"), g.argument((4, 8), "f32"), g.argument((4, 8), "f32")
    first = assign(g, x, 0, 1, a)
    return [assign(g, first, 0, 3, b), g.reduce_sum(first, axes=[0])], {0: 0}


def undo_half(g):
    x, a = g.argument((10, 8), "f32"), g.argument((4, 8), "f32")
    first = assign(g, x, 0, 3, a)
    return [g.concat(cut(g, first, 0, 0, 5), cut(g, x, 0, 5, 10), axis=0)], {0: 0}


def layers_of_one_cache(g):
    cache, at = g.argument((3, 10, 8), "f32"), g.argument((1, 1), "si32")
    row = g.argument((1, 8), "f32")
    for layer in range(3):
        own = g.scatter_none(g.reshape(cut(g, cache, 0, layer, layer + 1), 10, 8), at, row, axis=0)
        cache = assign(g, cache, 0, layer, g.reshape(own, 1, 10, 8))
        row = g.reduce_sum(own, axes=[0])
    return [cache, row], {0: 0}


def flat_scatter(g):
    x, at, y = g.argument((5, 6), "f32"), g.argument((4,), "si32"), g.argument((4,), "f32")
    return [g.reshape(g.scatter_none(g.reshape(x, 30), at, y, axis=0), 5, 6)], {0: 0}


def merged_axes(g):
    """This is `x[sequences, :, positions] = y`, whose two indices make one."""
    x, at, y = g.argument((3, 2, 5, 8)), g.argument((3, 1, 1), "si64"), g.argument((3, 2, 8))
    rows = g.scatter_none(g.reshape(g.transpose(x, 0, 2, 1, 3), 15, 2, 8), at, y, axis=0)
    return [g.transpose(g.reshape(rows, 3, 5, 2, 8), 0, 2, 1, 3), rows], {0: 0}


def twins(g, is_chained):
    """Two scatters have the same positions. The second's rows may come from the first's result."""
    x, y = g.argument((24, 12), "f32"), g.argument((24, 12), "f32")
    at, rows = g.argument((1, 1), "si32"), g.argument((1, 12), "f32")
    x = g.scatter_none(x, at, rows, axis=0)
    rows = cut(g, x, 0, 23, 24) if is_chained else g.softmax(rows, axis=1)
    return [x, g.scatter_none(y, at, rows, axis=0)], {0: 0, 1: 1}


def read_before(g):
    (new,), marks = scatter(g, "none", 3, "f32")
    return [new, g.reduce_sum(g.entry.args[0], axes=[1])], marks


def read_with_new(g):
    (new,), marks = scatter(g, "none", 3, "f32")
    return [new, g.sub(new, g.entry.args[0])], marks


def move_rows(g):
    x, at = g.argument((24, 12), "f32"), g.argument((3, 1), "si32")
    return [g.scatter_none(x, at, cut(g, x, 0, 4, 7), axis=0)], {0: 0}


def return_twice(g):
    (new,), marks = scatter(g, "none", 3, "f32")
    return [new, new, g.entry.args[0]], marks


def swap(g):
    x, y = g.argument((5, 8), "f32"), g.argument((5, 8), "f32")
    return [y, x], {0: 0, 1: 1}


def unchanged(g):
    x = g.argument((5, 8), "f32")
    return [x, g.neg(x)], {0: 0}


def multiply_into(g, accumulates):
    x, a, b = g.argument((32, 32)), g.argument((32, 32)), g.argument((32, 32))
    return [g.add(x, g.dot(a, b)) if accumulates else g.dot(a, b), g.dot(x, b)], {0: 0}


def normalize(g):
    return [g.softmax(g.argument((6, 70), "f32"), axis=1)], {0: 0}


def count_tokens(g):
    cache, row = g.argument((24, 8), "f32"), g.argument((1, 8), "f32")
    length = g.argument((1, 1), "si64")
    return [g.scatter_none(cache, length, row, axis=0), g.add(length, g.full(1, length))], {
        0: 0,
        1: 2,
    }


CASES = {
    "decode": (decode, 2),
    "prefill": (lambda g: decode(g, 20), 2),
    "few_updates": (lambda g: scatter(g, "none", 9, "bf16"), 1),
    "many_updates": (lambda g: scatter(g, "none", 70, "si8", shared=False), 1),
    "along_rows": (lambda g: scatter(g, "none", 5, "f16", axis=1, shared=False), 1),
    "few_sums": (lambda g: scatter(g, "add", 9, "f16"), 1),
    "many_sums": (lambda g: scatter(g, "add", 70, "f32"), 1),
    "maxima": (lambda g: scatter(g, "max", 30, "si32", axis=1), 1),
    "increment": (increment, 1),
    "counter": (lambda g: increment(g, (1,), "si64"), 1),
    "add_transposed": (add_transposed, 1),
    "transpose_itself": (transpose_itself, 2),
    "set_slice": (set_slice, 1),
    "double_box": (double_box, 1),
    "shift": (shift, 2),
    "overlapping_slices": (overlapping_slices, 3),
    "undo_half": (undo_half, 1),
    "layers_of_one_cache": (layers_of_one_cache, 6),
    "flat_scatter": (flat_scatter, 1),
    "merged_axes": (merged_axes, 2),
    "twins": (lambda g: twins(g, False), 2),
    "chained_twins": (lambda g: twins(g, True), 2),
    "read_before": (read_before, 2),
    "read_with_new": (read_with_new, 2),
    "move_rows": (move_rows, 2),
    "return_twice": (return_twice, 3),
    "swap": (swap, 4),
    "unchanged": (unchanged, 1),
    "product": (lambda g: multiply_into(g, False), 2),
    "accumulate": (lambda g: multiply_into(g, True), 3),
    "normalize": (normalize, 2),
    "count_tokens": (count_tokens, 2),
}
"""Each case has the function that builds it, and the number of kernels that it takes."""


def state(name):
    g = Graph()
    return build(g, *CASES[name][0](g))


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_an_overwriting_result_has_the_values_of_the_graph(name, device):
    check(state(name), device, kernels=CASES[name][1])


@pytest.mark.quick(2)
@pytest.mark.parametrize("count", [3, 40, sizes.symbol("count")], ids=str)
def test_rows_that_follow_each_other_take_one_launch_wherever_they_start(count, device):
    g = Graph()
    x, start, rows = g.argument((8, 9, 4)), g.argument((8, 1, 1), "si32"), g.argument((8, count, 4))
    at = g.add(start, g.op("iota", shape=(1, count, 1), dtype=shaped(start).dtype, axis=1))
    program = device.compile(build(g, [g.scatter_none(x, at, rows, axis=1)], {0: 0}))
    count, starts = 12 if sizes.is_symbolic(count) else count, [-50, -15, -10, -9, -2, 0, 7, 20]
    x, rows = np.zeros((8, 9, 4), "f2"), np.arange(8 * count * 4, dtype="f2").reshape(8, count, 4)
    (result,) = program(x, np.int32(starts).reshape(8, 1, 1), rows)
    for line, first in enumerate(starts):
        for i, index in enumerate(range(first, first + count)):
            x[line, np.clip(index + 9 * (index < 0), 0, 8)] = rows[line, i]
    assert (result == x).all() and len(program.kernels) == 1


def update_at_random(g, rng, x, values, depth=0):
    """Return `x` after some update, whose new elements may come from any of the earlier values."""
    shape, axis = shaped(x).shape, rng.randrange(2)

    def draw(shape):
        fits = [v for v in values if all(n <= m for n, m in zip(shape, shaped(v).shape))]
        if not fits or rng.random() < 0.4:
            return g.argument(shape, "f32")
        value = rng.choice(fits)
        for i, n in enumerate(shape):
            start = rng.randint(0, shaped(value).shape[i] - n)
            value = cut(g, value, i, start, start + n)
        return value

    start = rng.randrange(shape[axis])
    window = cut(g, x, axis, start, rng.randint(start + 1, shape[axis]))
    match max(0, rng.randrange(-2, 6 if depth < 2 else 4)):
        case 0:
            window = cut(g, x, axis, 0, 1) if rng.random() < 0.5 else window
            lengths = [n if i == axis else 1 for i, n in enumerate(shaped(window).shape)]
            known = (v for v in g.entry.args if shaped(v) == Shaped.of(lengths, DTYPES["si32"]))
            at = next(known, None) or g.argument(lengths, "si32")
            kind = rng.choice(["scatter_none", "scatter_none", "scatter_add"])
            return g.op(kind, x, at, draw(shaped(window).shape), axis=axis)
        case 1:
            return assign(g, x, axis, start, draw(shaped(window).shape))
        case 2:
            return assign(g, x, axis, start, g.add(window, draw(shaped(window).shape)))
        case 3:
            return assign(g, rng.choice([x, x, draw(shape)]), axis, start, window)
        case 4:
            return assign(g, x, axis, start, update_at_random(g, rng, window, values, depth + 1))
    return g.swap(update_at_random(g, rng, g.swap(x), values, depth + 1))


def state_at_random(seed):
    g, rng = Graph(), random.Random(seed)
    latest = [g.argument((6, 6), "f32") for _ in range(2)]
    values, others = list(latest), []
    for _ in range(rng.randint(1, 5)):
        i = rng.randrange(2)
        latest[i] = update_at_random(g, rng, latest[i], values)
        values.append(latest[i])
        if rng.random() < 0.3:
            combined = g.op(rng.choice(["dot", "add"]), rng.choice(values), rng.choice(values))
            others.append(combined)
            values.append(combined)
    return build(g, [*latest, *others], {0: 0, 1: 1})


@pytest.mark.seeds(10, 200)
def test_random_updates_keep_what_later_kernels_read(seed):
    check(state_at_random(seed), CPU)


def test_only_a_call_that_names_the_array_as_its_output_changes_it(device):
    program, x = device.compile(state("increment")), np.zeros((13, 7), np.float32)
    assert (program(x)[0] == 1).all() and (program.run({"arg0": x})["output0"] == 1).all()
    program.run({"arg0": x}, out={"output0": (other := np.empty_like(x))})
    assert (other == 1).all() and not x.any()
    for _ in range(3):
        program.run({"arg0": x}, out={"output0": x})
    assert (x == 3).all()


def test_an_argument_with_gaps_keeps_them(device):
    g = Graph()
    x = g.argument((5, 4), "f32", strides=(8, 1))
    module = g.module("test", [g.neg(x)])
    dense = "5x4xf32, 4x1"
    text = mlir.text_of(module).replace(dense, "5x4xf32, 8x1")
    signature.mark_overwrites(functions.select(module := mlir.parse(text)), {0: 0})
    memory = np.ones((5, 8), np.float32)
    device.compile(mlir.text_of(module)).run(
        {"arg0": memory[:, :4]}, out={"output0": memory[:, :4]}
    )
    assert (memory[:, :4] == -1).all() and (memory[:, 4:] == 1).all()


def test_an_output_may_share_memory_only_with_the_whole_of_its_own_argument():
    program, memory = CPU.compile(state("swap")), np.zeros((6, 8), np.float32)
    x, y = memory[:5], np.zeros((5, 8), np.float32)
    for feeds, out in ((x, y), memory[1:]), ((x, y), y), ((x, x), x):
        with pytest.raises(mixr.Error, match="shares its memory"):
            program.run(dict(zip(program.input_names, feeds)), out={"output0": out})


@pytest.mark.parametrize("name", ["decode", "set_slice", "layers_of_one_cache"])
def test_an_update_moves_only_its_own_elements(name, device):
    plan = plan_of(device.compile(state(name)))
    writers = [x for x in plan.launches if "scatter" in x.kernel] or plan.launches
    assert all(launch.bytes < plan.results[0].bytes * 3 // 4 for launch in writers)
    caches = {result.overwrites for result in plan.results}
    buffers = [buffer for launch in plan.launches for buffer in launch.buffers]
    assert not any(x.space == "argument" and x.number in caches for x in buffers)
    assert all(
        x.bytes < plan.results[0].bytes // 2 for x in plan.allocations if x.space != "result"
    )


def test_a_cache_with_open_axes_is_updated_in_place(device, tmp_path):
    g, (capacity, new) = Graph(), map(sizes.symbol, ("capacity", "new"))
    cache, rows = g.argument((capacity, 8), "f32"), g.argument((new, 8), "f32")
    cache = g.scatter_none(cache, g.argument((new, 1), "si64"), rows, axis=0)
    text = build(g, [cache, g.reduce_sum(cache, axes=[0]), g.add(rows, rows)], {0: 0, 2: 1})
    device.compile(text).save(tmp_path / "m.mixr")
    assert json.loads(zipfile.ZipFile(tmp_path / "m.mixr").read("program.json"))["format"] == 6
    program = mixr.load(tmp_path / "m.mixr", simulate=device.simulate)
    for capacity, new in (7, 1), (90, 37):
        cache, rows = np.ones((capacity, 8), np.float32), np.full((new, 8), 3, np.float32)
        feeds = {"arg0": cache, "arg1": rows, "arg2": np.arange(2, 2 + new)[:, None]}
        total = program.run(feeds, out={"output0": cache, "output2": rows})["output1"]
        assert (total == capacity + 2 * new).all() and (rows == 6).all()
        assert (cache[2 : 2 + new] == 3).all() and cache.sum() == total.sum()


@pytest.mark.parametrize(
    "name", ["decode", "layers_of_one_cache", "merged_axes", "shift", "read_with_new", "swap"]
)
def test_each_kernel_can_be_checked_and_tuned_alone(name):
    function, program = functions.select(mlir.parse(state(name))), CPU.compile(state(name))
    run = ReferenceRun.for_program(program, function, inputs := draw_arguments(function, 0))
    assert [x.passed for x in check_kernels(program, run)] == [True] * CASES[name][1]
    assert passes_chained_check(program, run)
    sequence = KernelSequence(function, targets.get_target("cpu"))
    list(sequence.run([x.ravel() for x in inputs]))
    np.testing.assert_equal(sequence.results, [x.ravel() for x in program(*inputs)])


def test_a_kernel_that_assumes_a_second_row_can_be_tuned_alone():
    g, n = Graph(), sizes.symbol("n")
    x = g.argument((n, 8), "f32")
    x = g.concat(cut(g, x, 0, 0, n - 1), g.neg(g.argument((1, 8), "f32")), axis=0)
    function = functions.select(mlir.parse(build(g, [x, g.softmax(x, axis=1)], {0: 0})))
    sequence = KernelSequence(function, targets.get_target("cpu"), {"n": 5})
    list(sequence.run([np.ones(40, "f4"), np.ones(8, "f4")]))
    assert sequence.results[0].tolist() == [1] * 32 + [-1] * 8


@pytest.mark.parametrize(
    "marks, reason",
    [
        ({0: 7}, "has 3 arguments"),
        ({0: 2}, "one shape, type and layout"),
        ({0: 0, 1: 0}, "an earlier result overwrites"),
        ({5: 0}, "no result 5"),
    ],
)
def test_a_wrong_mark_is_refused(marks, reason):
    with pytest.raises(mixr.Error, match=reason):
        build(g := Graph(), return_twice(g)[0], marks)

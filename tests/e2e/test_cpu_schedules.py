"""Each instruction set's schedules, on random problems, with and without constant weights."""

import math
import random

import pytest
import test_random_problems as problems
from cpu_checks import checked_accesses
from programs import Device, Graph, check
from test_random_problems import finished, in_any_layout, length
from xdsl.dialects.builtin import StringAttr

from mixr import targets
from mixr.dialects import functions, signature
from mixr.dtypes import i32
from mixr.frontend import mlir
from mixr.reference.inputs import random_arguments
from mixr.tuning.pieces import Pieces


def image_operand(g, pick, shape, dtype):
    if pick.random() < 0.5:
        return g.argument(shape, dtype)
    stored = g.argument((shape[0], *shape[2:], shape[1]), dtype)
    return g.transpose(stored, 0, len(shape) - 1, *range(1, len(shape) - 1))


def three_by_three(pick):
    g, dtype, groups = Graph(), pick.choice(["f32", "f32", "f16"]), pick.choice([1, 1, 2])
    inputs, outputs = (pick.randint(16, 90) for _ in "io")
    shape = pick.randint(1, 3), groups * inputs, pick.randint(3, 30), pick.randint(3, 45)
    x, w = image_operand(g, pick, shape, dtype), g.argument((groups * outputs, inputs, 3, 3), dtype)
    window = {"stride": [1, 1], "dilation": [1, 1], "padding": pick.choices([0, 1, 1, 2], k=4)}
    return finished(g, pick, g.convolution(x, w, group=groups, **window))


def depthwise(pick):
    g, dtype, rank = Graph(), pick.choice(["f32", "f16", "i8"]), pick.choice([1, 2, 2])
    channels, each = pick.choice([3, 4, 16, 40, pick.randint(2, 200)]), pick.choice([1, 1, 1, 2])
    sides = [pick.randint(13, 40) for _ in range(rank)]
    x = image_operand(g, pick, (pick.randint(1, 2), channels, *sides), dtype)
    w = g.argument((channels * each, 1, *pick.choices([2, 3, 3, 5, 7], k=rank)), dtype)
    window = {name: pick.choices([1, 1, 2], k=rank) for name in ("stride", "dilation")}
    window |= {"padding": pick.choices([0, 1, 3], k=2 * rank), "group": channels}
    if dtype == "i8":
        return finished(g, pick, g.quant_convolution(x, w, dtype=i32, **window))
    return finished(g, pick, g.convolution(x, w, **window))


def transposed_convolution(pick):
    g, inputs = Graph(), pick.randint(1, 40)
    x = image_operand(
        g, pick, (pick.randint(1, 2), inputs, *pick.choices(range(4, 20), k=2)), "f32"
    )
    w = g.argument((inputs, pick.randint(1, 40), *pick.choices([2, 3, 4], k=2)), "f32")
    window = {name: pick.choices([1, 1, 2], k=2) for name in ("stride", "dilation")}
    y = g.backwards_data_convolution(x, w, padding=pick.choices([0, 1], k=4), group=1, **window)
    return finished(g, pick, y)


def few_rows(pick):
    g, dtype = Graph(), pick.choice(["f32", "f16", "bf16", "f64", "i8"])
    m, n, k = pick.choice([1, 1, 2, 5, 8]), length(pick, 3000), length(pick, 700)
    a, b = in_any_layout(g, pick, (m, k), dtype), in_any_layout(g, pick, (k, n), dtype)
    return finished(g, pick, g.quant_dot(a, b, dtype=i32) if dtype == "i8" else g.dot(a, b))


def integers(pick):
    g, (m, n, k) = Graph(), (length(pick, 200) for _ in "mnk")
    dtypes = pick.choice([("i8", "i8"), ("ui8", "ui8"), ("i16", "i16"), ("ui8", "i8")])
    a, b = (in_any_layout(g, pick, *each) for each in zip([(m, k), (k, n)], dtypes))
    if dtypes[0] != dtypes[1] or dtypes[0] == "i16":
        return g.text(g.dot(g.convert(a, i32), g.convert(b, i32)))
    return g.text(g.quant_dot(a, b, dtype=i32))


def rows(pick):
    g, dtype = Graph(), pick.choice(["f32", "f32", "f16", "f64"])
    shape = pick.randint(1, 5), pick.randint(1, 70), length(pick, 300)
    x = g.add(in_any_layout(g, pick, shape, dtype), in_any_layout(g, pick, shape, dtype))
    axis = pick.choice([2, 2, 1])
    centred = g.sub(x, g.reduce_mean(x, axes=[axis]))
    spread = g.reduce_sum(g.mul(centred, centred), axes=[axis])
    norm = g.div(centred, g.sqrt(g.add(spread, g.full(1, spread))))
    return g.text(pick.choice([x, g.softmax(x, axis=axis), norm, g.reduce_min(x, axes=[1, 2])]))


def resize(pick):
    g, rank = Graph(), pick.choice([1, 2, 2, 3])
    shape = 2, pick.randint(1, 9), *(pick.randint(4, 300 // rank**2) for _ in range(rank))
    scales = [1.0, 1.0, *pick.choices([0.3, 0.5, 1.0, 1.7, 2.0, 2.0, 3.0], k=rank)]
    x = image_operand(g, pick, shape, pick.choice(["f32", "f32", "f16"]))
    y = g.resize(x, mode=pick.choice(["nearest", "linear", "cubic"]), scales=scales)
    return finished(g, pick, y)


PROBLEMS = [
    *(problems.attention, problems.dot, problems.convolution),
    *(three_by_three, depthwise, transposed_convolution, few_rows, integers, rows, resize),
]


def with_weights(function):
    """All of its arguments but the first count as constant."""
    signature.describe(function, ["x"], signature.output_names(function), [])


@pytest.mark.seeds(20, 100)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_random_schedule_of_a_random_problem(problem, seed):
    pick, cpu = random.Random(f"{problem.__name__} {seed}"), list(targets.CPUS.values())[seed % 5]
    module = mlir.parse(problem(pick))
    (function,) = functions.entry_points(module)
    inputs = random_arguments(function, seed)
    if problem is three_by_three or pick.random() < 0.5:
        with_weights(function)
    pieces = Pieces(function, cpu).each
    if len(pieces) == 1 and pick.random() < 0.5:
        space = pieces[0].space
        config = space[math.floor(len(space) * pick.random() ** 2)]
        function.attributes["perf_config"] = StringAttr(str(config))
    with checked_accesses():
        check(mlir.text_of(module), Device(cpu.name, simulate=True), inputs=inputs)

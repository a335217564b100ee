"""What fusion makes of a symbolic graph is right at the least sizes, and at others."""

import numpy as np
import pytest
from commands import pipe
from open_sizes import PAST, B, H, S, W, check_sizes, write_graph

from mixr.dtypes import f16, f32
from mixr.runtime.symbolic import ranges_of

UNNAMED = """
func.func @f(%x: !migraphx.shaped<?x4xf32, 4x1>, %y: !migraphx.shaped<4x?xf32, ?x1>)
    -> !migraphx.shaped<?x?xf32, ?x1> {
  %0 = migraphx.dot %x, %y : <?x4xf32, 4x1>, <4x?xf32, ?x1> -> <?x?xf32, ?x1>
  return %0 : !migraphx.shaped<?x?xf32, ?x1>
}"""


@pytest.mark.quick(1)
@pytest.mark.sampled
def test_a_file_with_unnamed_lengths_runs_at_any_size(device):
    program = device.compile(UNNAMED)
    assert [each.high for each in ranges_of(program).values()] == [None, None]
    for m, n in (1, 1), (33, 5), (0, 3):
        x, y = (np.arange(a * b, dtype=np.float32).reshape(a, b) for a, b in [(m, 4), (4, n)])
        assert np.array_equal(program(x, y)[0], x @ y)


def extend_a_cache_in_place(g):
    new = g.op("dot", g.argument([B, S, 16], f16), g.argument([16, 512], f16))
    return g.op("concat", g.argument([B, PAST, 512], f16), new, axis=1)


def begin_a_sum_in_a_product(g):
    product = g.op("dot", g.argument([B, S, 16], f16), g.argument([16, 64], f16))
    return g.op("reduce_sum", product, axes=[2])


def shrink_with_antialias(g):
    x = g.argument([B, 2, H, W], f32)
    return g.op("resize", x, axes=[2, 3], sizes=[4, 5], mode="linear", antialias=1)


def double_without_tables(g):
    return g.op("resize", g.argument([B, H, W, 8], f16), axes=[1, 2], scales=[2.0, 2.0])


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize(
    "build",
    [
        extend_a_cache_in_place,
        begin_a_sum_in_a_product,
        shrink_with_antialias,
        double_without_tables,
    ],
)
def test_a_fusion_holds_at_every_size(build, device):
    program = device.compile(write_graph(build))
    ranges = ranges_of(program)
    assert all(each.high is None for each in ranges.values())
    others = {"B": 2, "S": 19, "past": 5, "H": 19, "W": 4}
    check_sizes(
        program, {name: x.low for name, x in ranges.items()}, {x: others[x] for x in ranges}
    )


def test_a_graph_stores_what_its_large_sizes_should():
    """At the typical length, one kernel would be faster. At ten times that, it would be far slower."""

    def rotate(g):
        angles = g.op("sin", g.argument((S, 1, 64), f16))
        return g.op("mul", g.argument((S, 128, 64), f16), g.broadcast(angles, (S, 128, 64)))

    def count_kernels(pipeline):
        return pipe(f"mixr-opt - -p '{pipeline}'", write_graph(rotate)).count("kernel.map_reduce")

    assert (count_kernels("specialize{S=128},fuse"), count_kernels("fuse")) == (1, 2)

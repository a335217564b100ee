import numpy as np
import pytest
from programs import Graph, check

from mixr.dtypes import f32, i32


def test_reshape_reads_in_logical_order(device):
    g = Graph()
    repeated = g.broadcast(g.argument((3, 1), f32), (3, 2))
    program = device.compile(g.text(g.reshape(repeated, 2, 3), g.reshape(g.swap(repeated), 2, 3)))
    plain, transposed = program(np.array([[1], [2], [3]], np.float32))
    assert plain.tolist() == [[1, 1, 2], [2, 3, 3]]
    assert transposed.tolist() == [[1, 2, 3], [1, 2, 3]]


@pytest.mark.quick(11)
@pytest.mark.parametrize("dtype", ["i8", "f16", "f32", "f64"])
@pytest.mark.parametrize(
    "shape, order",
    [
        ((2, 32, 6, 8), (0, 2, 3, 1)),
        ((2, 3, 17, 9), (0, 2, 3, 1)),
        ((2, 4, 24, 16), (0, 2, 1, 3)),
        ((131, 77), (1, 0)),
        ((4, 6, 8, 10), (3, 2, 1, 0)),
    ],
)
def test_reshape_of_a_transpose(shape, order, dtype, device):
    g = Graph()
    check(
        g.text(g.reshape(g.transpose(g.argument(shape, dtype), *order), -1, shape[order[-1]])),
        device,
        kernels=1,
    )


@pytest.mark.quick(11)
@pytest.mark.parametrize(
    "strides", [(0, 0, 1), (0, 12, 1), (1, 4, 24), (200, 20, 1), (3, 0, 20), (2, 1, 1)]
)
@pytest.mark.parametrize("dims", [(288,), (8, 36), (9, 2, 16)])
def test_reshape_collapses_axes_that_are_not_packed(strides, dims, device):
    g = Graph()
    check(g.text(g.reshape(g.argument((4, 6, 12), f32, strides), *dims)), device, kernels=1)


def test_a_chain_of_views_folds_into_its_neighbour(device):
    g = Graph()
    x = g.slice(g.argument((6, 10, 7)), axes=[1, 2], starts=[1, 2], ends=[9, 7])
    x = g.reshape(g.swap(g.reshape(g.transpose(x, 2, 0, 1), 15, 16)), 4, 60)
    check(g.text(g.reduce_sum(g.mul(x, g.argument((4, 60))), axes=[1])), device, kernels=1)


def test_strides_mark_the_new_axis_of_a_multibroadcast(device):
    program = device.compile("""
      func.func @f(%x: !migraphx.shaped<2x2xi32, 2x1>) -> !migraphx.shaped<8xi32, 1> {
        %0 = migraphx.multibroadcast %x {out_lens = [2, 2, 2]} : <2x2xi32, 2x1> -> <2x2x2xi32, 2x0x1>
        %1 = migraphx.reshape %0 {dims = [-1]} : <2x2x2xi32, 2x0x1> -> <8xi32, 1>
        return %1 : !migraphx.shaped<8xi32, 1>
      }""")
    assert program(np.array([[1, 2], [3, 4]], np.int32))[0].tolist() == [1, 2, 1, 2, 3, 4, 3, 4]


@pytest.mark.quick(6)
@pytest.mark.parametrize("strides", ["1x72", "64x1", "96x2", "0x1"])
@pytest.mark.parametrize("op", ["dot", "add"])
def test_results_have_the_strides_that_they_declare(op, strides, device):
    other = "40x40xf16, 40x1" if op == "dot" else "1x40xf16, 40x1"
    result = f"!migraphx.shaped<72x40xf16, {strides}>"
    text = f"""
      func.func @f(%a: !migraphx.shaped<72x40xf16, 40x1>, %b: !migraphx.shaped<{other}>) -> {result} {{
        %0 = migraphx.{op} %a, %b : <72x40xf16, 40x1>, <{other}> -> {result}
        return %0 : {result}
      }}"""
    check(text, device, kernels=1)


def test_an_argument_or_one_value_may_be_several_results(device):
    g = Graph()
    x = g.argument((3, 5), i32)
    doubled = g.add(x, x)
    check(g.text(x, doubled, doubled, g.literal([[4, 1], [0, 9]], i32)), device)


def test_rank_zero(device):
    g = Graph()
    x = g.argument((), f32)
    program = device.compile(g.text(g.mul(x, x), g.reshape(x, 1, 1)))
    assert [out.tolist() for out in program(np.float32(3))] == [9, [[3]]]

import ml_dtypes
import numpy as np
import pytest
from programs import Graph, check

from mixr import Error
from mixr.dialects import functions
from mixr.dialects.migraphx.values import narrow
from mixr.dtypes import DTYPES, f32, i8, i32
from mixr.frontend import mlir
from mixr.reference.evaluate import evaluate

UNARY = ["abs", "ceil", "floor", "neg", "relu", "recip", "exp", "log", "sqrt", "rsqrt", "tanh"]
BINARY = ["add", "sub", "mul", "div", "pow", "max", "min"]
COMPARISONS = ["equal", "greater", "greater_or_equal", "less", "less_or_equal"]
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    3,
    -3,
    2.5,
    1e-6,
    1e-40,
    88.5,
    -100,
    6e4,
    np.inf,
    -np.inf,
    np.nan,
]
FLOATS = [name for name, dtype in DTYPES.items() if dtype.is_float]


def special(dtype):
    if dtype.is_float:
        return narrow(np.array(SPECIAL), dtype)
    return np.array(
        [0, 1, 2, 3, 7, dtype.limits[1], dtype.limits[0], *[-1, -2, -7] * (not dtype.is_unsigned)],
        dtype.numpy,
    )


def results_and_reference(g, results, inputs, device):
    text = g.text(*results)
    (function,) = functions.entry_points(mlir.parse(text))
    return zip(device.compile(text)(*inputs), evaluate(function, inputs))


def assert_within_ulps(actual, expected, dtype, ulps, label=""):
    """Each element on its own, with NaNs, infinities and the signs of zeros in the same places."""
    if not dtype.is_float:
        np.testing.assert_array_equal(actual, expected, label)
        return
    tiny = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal) if dtype.name != "bf16" else 2e-38
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(
        actual, expected, ulps * dtype.epsilon, tiny * bool(ulps), err_msg=label
    )
    zeros = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), label)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "name", ["f64", "f32", "f16", "bf16", "i8", "si32", "ui8", "ui32", "i64", "si4", "ui4"]
)
def test_every_op_on_special_values(name, device):
    g, dtype = Graph(), DTYPES[name]
    values = special(dtype)
    a, b = g.argument((len(values), 1), dtype), g.argument((1, len(values)), dtype)
    unary = UNARY + ["erf", "sigmoid"] * dtype.is_float
    results = [
        *(g.op(kind, a) for kind in unary),
        *(g.op(kind, a, b) for kind in BINARY + COMPARISONS),
    ]
    pairs = results_and_reference(g, results, [values[:, None], values[None]], device)
    for kind, (actual, expected) in zip(unary + BINARY + COMPARISONS, pairs):
        assert_within_ulps(
            actual, expected, dtype, 1024 if (kind, name) == ("pow", "f64") else 2, kind
        )


@pytest.mark.quick(4)
@pytest.mark.parametrize("name, ulps", [("f64", 4), ("f32", 2), ("f16", 1), ("bf16", 1)])
def test_elementary_functions_keep_their_error_bound(name, ulps, device):
    g, dtype, kinds = Graph(), DTYPES[name], ["exp", "log", "tanh", "erf", "sigmoid"]
    sizes = np.concatenate([np.linspace(0, 7, 6000), np.geomspace(1e-30, 80, 2192)])
    values = narrow(np.concatenate([sizes, -sizes]), dtype)
    x = g.argument(values.shape, dtype)
    for kind, pair in zip(
        kinds, results_and_reference(g, [g.op(k, x) for k in kinds], [values], device)
    ):
        assert_within_ulps(*pair, dtype, ulps, kind)


@pytest.mark.quick(7)
@pytest.mark.parametrize("name", [name for name in FLOATS if DTYPES[name].bits < 32])
def test_narrow_floats_convert_exactly_both_ways(name, device):
    g, dtype = Graph(), DTYPES[name]
    codes = np.arange(2**dtype.bits).astype(f"uint{8 * dtype.bytes}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = np.unique(codes.astype(np.float32))
        ties = exact[:-1] / 2 + exact[1:] / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
        wide = np.concatenate(
            [exact, ties, *near, exact * 1.04, exact * 1.2, np.float32(SPECIAL)], dtype=np.float32
        )
    wide = wide[~np.isnan(wide)] if dtype.bits == 4 else wide  # f4 has no NaN.
    results = (
        g.convert(g.argument(codes.shape, dtype), f32),
        g.convert(g.argument(wide.shape, f32), dtype),
    )
    for pair in results_and_reference(g, results, [codes, wide], device):
        assert_within_ulps(*pair, dtype, 0)


@pytest.mark.quick(5)
@pytest.mark.parametrize(
    "source", ["f64", "f32", "f16", "si8", "ui8", "i32", "ui32", "i64", "si4", "ui4"]
)
def test_convert_to_every_type(source, device):
    g, dtype = Graph(), DTYPES[source]
    targets = [
        DTYPES[name]
        for name in [
            "f64",
            "f32",
            "f16",
            "bf16",
            "f8E5M2",
            "i8",
            "ui8",
            "si16",
            "si32",
            "ui32",
            "i64",
            "ui64",
            "si4",
            "ui4",
        ]
    ]
    values = special(dtype)
    x = g.argument(values.shape, dtype)
    for to, pair in zip(
        targets, results_and_reference(g, [g.convert(x, to) for to in targets], [values], device)
    ):
        assert_within_ulps(*pair, to, 0, to.name)


def test_float_to_integer_truncates_and_saturates(device):
    g = Graph()
    program = device.compile(g.text(g.convert(g.argument([6], f32), i8)))
    assert program(np.float32([1.9, -1.9, 300, -300, np.nan, np.inf]))[0].tolist() == [
        1,
        -1,
        127,
        -128,
        0,
        127,
    ]


def test_an_explicit_convert_rounds_inside_a_kernel(device):
    g = Graph()
    x = g.argument([1], f32)
    assert (
        device.compile(g.text(g.sub(g.convert(g.convert(x, "f16"), f32), x)))(np.float32([2049]))[0]
        == -1
    )


def test_integer_division_rounds_toward_zero(device):
    g = Graph()
    program = device.compile(g.text(g.div(g.argument([4], i32), g.argument([4], i32))))
    assert program(np.int32([-9, 9, -9, 9]), np.int32([4, -4, -4, 4]))[0].tolist() == [-2, -2, 2, 2]


@pytest.mark.quick(7)
@pytest.mark.parametrize("dtype", ["f16", "f32", "si32"])
@pytest.mark.parametrize("shape", [(1,), (7, 13), (3, 5, 64), (4099,)])
def test_where_and_clip(shape, dtype, device):
    g = Graph()
    x, y = g.argument(shape, dtype), g.argument(shape, dtype)
    chosen = g.where(g.convert(g.greater(x, y), i8), x, g.neg(y))
    check(
        g.text(g.where(g.argument(shape, "ui8"), g.clip(chosen, g.full(-1, x), g.full(1, x)), y)),
        device,
        kernels=1,
    )


@pytest.mark.quick(5)
@pytest.mark.parametrize("to", ["si8", "ui8", "si4", "si32", "f8E4M3FN", "f8E5M2FNUZ"])
def test_quantize_and_dequantize(to, device):
    g, dtype = Graph(), DTYPES[to]
    x, scale, bias = (
        g.argument((3, 400), f32),
        g.literal([[0.5], [0.01], [3]], f32),
        g.literal([[1], [0], [2]], dtype),
    )
    quantized = g.quantizelinear(x, scale, bias)
    results = (
        quantized,
        g.dequantizelinear(quantized, scale, bias),
        g.quantizelinear(x, scale, dtype=dtype),
    )
    values = np.tile(np.arange(-50, 50, 0.25, dtype=np.float32), (3, 1))
    for pair, result in zip(
        results_and_reference(g, results, [values], device), (dtype, f32, dtype)
    ):
        assert_within_ulps(*pair, result, result is f32)


def test_unpack_takes_the_low_nibble_first(device):
    g = Graph()
    program = device.compile(
        g.text(g.unpack(g.argument([2], "si8"), axis=0), g.unpack(g.argument([2], "ui8"), axis=0))
    )
    data = np.array([0x1F, 0x87], np.uint8)
    assert [out.tolist() for out in program(data.view(np.int8), data)] == [
        [-1, 1, 7, -8],
        [15, 1, 7, 8],
    ]


def test_literals_of_each_spelling(device):
    program = device.compile("""
      func.func @f() -> (!migraphx.shaped<3xf16, 1>, !migraphx.shaped<2xf32, 1>,
                         !migraphx.shaped<2x2xui8, 2x1>,
                         !migraphx.shaped<2xsi32, 1>, !migraphx.shaped<2xbf16, 1>) {
        %0 = migraphx.literal(dense<[0xFC00, -0.0, 0.0]> : tensor<3xf16>) : <3xf16, 1>
        %1 = migraphx.literal(dense<"0x0000803F000000C0"> : tensor<2xf32>) : <2xf32, 1>
        %2 = migraphx.literal(dense<[[250, 251], [252, 253]]> : tensor<2x2xui8>) : <2x2xui8, 2x1>
        %3 = migraphx.literal(dense<-7> : tensor<1xi32>) : <2xsi32, 1>
        %4 = migraphx.literal(dense<[1.5, 0xFF80]> : tensor<2xbf16>) : <2xbf16, 1>
        return %0, %1, %2, %3, %4 : !migraphx.shaped<3xf16, 1>, !migraphx.shaped<2xf32, 1>,
            !migraphx.shaped<2x2xui8, 2x1>, !migraphx.shaped<2xsi32, 1>, !migraphx.shaped<2xbf16, 1>
      }""")
    halves, *others = program()
    assert halves.view(np.uint16).tolist() == [0xFC00, 0x8000, 0]
    assert [x.astype(np.float64).tolist() for x in others] == [
        [1, -2],
        [[250, 251], [252, 253]],
        [-7, -7],
        [1.5, -np.inf],
    ]


def test_twelve_arguments_are_not_sorted_as_text(device):
    g = Graph()
    total, *others = (g.mul(x := g.argument([1], f32), g.full(i, x)) for i in range(12))
    for term in others:
        total = g.add(total, term)
    program = device.compile(g.text(total))
    assert program(*(np.float32([i]) for i in range(12)))[0] == 506
    assert program.run({f"arg{i}": np.float32([i]) for i in reversed(range(12))})["output0"] == 506


@pytest.mark.slow
def test_a_very_long_chain(device):
    g = Graph()
    x = y = g.argument([40], i32)
    for _ in range(700):
        y = g.add(y, x)
    check(g.text(y), device)


@pytest.mark.parametrize("other", [(), (1,), (3,), (0,), (2, 1), (4, 1, 1), (1, 2, 3), (3, 3)])
@pytest.mark.parametrize("shape", [(2, 3), (1, 1), (2, 0), (5, 2, 1)])
def test_shapes_broadcast_as_in_numpy(shape, other):
    g = Graph()
    x, y = g.argument(shape), g.argument(other)
    try:
        expected = np.broadcast_shapes(shape, other)
    except ValueError:
        with pytest.raises(Error, match="cannot broadcast"):
            g.add(x, y)
    else:
        assert g.add(x, y).type.shape == expected

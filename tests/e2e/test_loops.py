"""`lower-to-loops` keeps the meaning of any graph, in mixr and under upstream's own tools."""

import subprocess
from pathlib import Path
from shutil import which

import numpy as np
import pytest
from commands import pipe, printed, refusal
from programs import ROOT, Graph
from random_onnx import check_seed
from test_open_random_graphs import specialize
from test_random_graphs import RandomGraph

import mixr
from mixr.dtypes import DTYPES

LOWER = "mixr-opt - -p keep-reference,lower-to-loops"
TO_LLVM = (
    "--convert-scf-to-cf --arith-expand=include-bf16=true --convert-math-to-llvm "
    "--convert-math-to-libm --convert-to-llvm --reconcile-unrealized-casts"
)
needs_mlir = pytest.mark.skipif(not which("mlir-opt-19"), reason="mlir-19-tools is not installed")


def upstream(line, text):
    done = subprocess.run(line.split(), input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def check_nest(text):
    report = mixr.verify(nest := pipe(LOWER, text))
    assert report.passed, f"{report}\n{nest[:8000]}"
    return nest


def resize(shape, dtype="f32", **settings):
    g = Graph()
    return g.text(g.resize(g.argument(shape, dtype), **settings))


def strided(g):
    """Arguments that transpose, broadcast, leave gaps and overlap, and one that is returned."""
    layouts = (1, 4), (0, 1), (16, 3), (1, 1)
    a, *others = (g.argument((4, 5), "f32", strides) for strides in layouts)
    return [g.add(a, x) for x in others] + [a]


def through_every_type(g):
    x = g.mul(x := g.argument((64,), "f64"), g.full(40, x))
    floats = [name for name, dtype in DTYPES.items() if dtype.is_float]
    results = [g.convert(x, name) for name in (*floats, "si4", "ui4", "ui8", "i32", "ui64")]
    return results + [g.convert(g.argument((64,), name), "f32") for name in floats]


def padded_convolution(g):
    x, w = g.argument((2, 4, 6, 5), "bf16"), g.argument((6, 2, 3, 2), "bf16")
    settings = {"stride": [2, 1], "dilation": [1, 2], "padding": [1, 0, 2, 1], "group": 2}
    return [g.convolution(x, w, **settings)]


def transposed_convolution(g):
    x, w = g.argument((1, 2, 4, 5), "f32"), g.argument((2, 3, 3, 3), "f32")
    settings = {"stride": [2, 3], "dilation": [1, 2], "padding": [1, 1, 0, 1], "group": 1}
    return [g.backwards_data_convolution(x, w, **settings)]


def reduced_product(g):
    return [g.reduce_max(g.dot(g.argument((32, 8)), g.argument((8, 32))), axes=[1])]


def long_sum(g):
    return [g.reduce_sum(g.abs(g.argument((1 << 18,), "f32")), axes=[0])]


def two_kernels(g):
    first = g.relu(g.dot(g.argument((8, 16)), g.argument((16, 300))))
    return [g.softmax(first, axis=0), g.dot(first, g.argument((300, 300)))]


def every_function(g):
    x = g.argument((8,), "f32")
    anywhere = "atan", "ceil", "cos", "erf", "exp", "floor", "nearbyint", "sigmoid", "sin", "tanh"
    positive = "expm1", "log", "log1p", "rsqrt", "sqrt"
    results = [g.op(kind, x) for kind in anywhere] + [g.op(kind, g.abs(x)) for kind in positive]
    return [*results, g.pow(g.abs(x), x)]


def empty(g):
    return [g.dot(g.argument((3, 0), "f32"), g.argument((0, 2), "f32")), g.neg(g.argument((0, 2)))]


def write(build):
    g = Graph()
    return g.text(*build(g))


BUILDS = strided, through_every_type, padded_convolution, transposed_convolution
BUILDS += reduced_product, long_sum, two_kernels, every_function, empty
GRAPHS = {build.__name__: write(build) for build in BUILDS}
GRAPHS |= {path.stem: path.read_text() for path in sorted(ROOT.glob("examples/*.mlir"))}
GRAPHS["open_linear"] = specialize(GRAPHS["open_linear"], {"batch": 2, "length": 3})


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_nest_matches_its_graph(name):
    check_nest(GRAPHS[name])


@pytest.mark.seeds(8, 200)
def test_a_random_graph(seed):
    check_nest(RandomGraph(seed).text())


@pytest.mark.seeds(8, 200)
def test_a_random_onnx_model_with_its_weights(seed):
    verdict = check_seed(
        seed,
        lambda model, **options: mixr.compile(model, "cpu", passes="lower-to-loops", **options),
    )
    assert not verdict.faults and not verdict.refusal


CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
RESIZES = [
    {"mode": "cubic", "sizes": [13, 4], "antialias": 1},
    {"mode": "cubic", "sizes": [13, 17], "exclude_outside": 1, "cubic_coeff_a": -0.5},
    {"mode": "linear", "sizes": [13, 5], "coordinate_transformation_mode": "align_corners"},
    {"mode": "linear", "scales": [1.3333333333333333, 0.7]},
    {"mode": "linear", "sizes": [5, 6], "roi": [0.9, -0.25, 0.1, 1.25], **CROP},
    *(
        {"sizes": [14, 6], "nearest_mode": mode, "coordinate_transformation_mode": "asymmetric"}
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
]


@pytest.mark.quick(4)
@pytest.mark.parametrize("settings", RESIZES, ids=str)
@pytest.mark.parametrize("dtype", ["f64", "f32", "ui8"])
def test_a_resize_computes_the_taps_that_its_kernel_has_in_tables(settings, dtype):
    graph = resize((7, 9), dtype, **settings)
    x = np.random.default_rng(0).uniform(0, 255, (7, 9)).astype(DTYPES[dtype].numpy)
    if dtype != "ui8":
        x[3, 4] = np.inf  # A tap of weight zero must not spread it.
    computed = mixr.compile(check_nest(graph))(x)[0]
    tabulated = mixr.compile(pipe("mixr-opt - -p fuse | mixr-opt - -p lower-to-loops", graph))(x)[0]
    np.testing.assert_allclose(computed, tabulated, rtol=1e-13 if dtype == "f64" else 1e-6)


def test_padding_does_not_meet_an_infinite_weight():
    g = Graph()
    x, w = g.argument((1, 1, 2), "f32"), g.argument((1, 1, 3), "f32")
    text = g.text(g.convolution(x, w, stride=[1], dilation=[1], padding=[1, 1], group=1))
    program = mixr.compile(text, "cpu", passes="lower-to-loops")
    (y,) = program(np.float32([[[2, 3]]]), np.float32([[[np.inf, 1, 1]]]))
    assert y.tolist() == [[[5, np.inf]]]


WRAPPED = """!t = !migraphx.shaped<4xf32, 1>
module attributes {features = #rock<features mfma>} {
  func.func @negate(%x: !t) -> !t attributes {kernel, chip = [#rock.chip<"gfx942">]} {
    %y = migraphx.neg %x : !t -> !t
    return %y : !t
  }
  func.func @wrapper(%x: !t) -> !t {
    %token, %y = mhal.launch @negate(%x) : (!t) -> !t
    mhal.await %token : !mhal.token
    return %y : !t
  }
}"""


def test_a_wrapper_calls_its_nest_and_nothing_of_rocmlir_is_left():
    nest = pipe("mixr-opt - -p lower-to-loops", WRAPPED)
    assert "func.call @negate" in nest and "rock" not in nest and "mhal" not in nest
    assert mixr.compile(nest)(np.float32([1, 2, 3, 4]))[0].tolist() == [-1, -2, -3, -4]
    check_nest(WRAPPED)


def test_only_mixr_runner_takes_a_harness_that_verifies():
    harness = pipe("mixr-gen - -ph -pv", GRAPHS["reshape"])
    assert "[1 1 1]" in pipe("mixr-opt - -p lower-to-loops | mixr-runner", harness)
    assert "only mixr-runner verifies" in refusal("mixr-opt - -p lower-harness", harness)


def test_a_nest_gets_no_clone_harness():
    nest = pipe(LOWER, GRAPHS["reshape"])
    assert "no clone harness" in refusal("mixr-gen - --clone-harness -fut merge_heads", nest)


def test_scheduled_ir_is_refused():
    scheduled = pipe("mixr-opt - -p fuse,schedule{target=cpu}", GRAPHS["reshape"])
    assert "before it is scheduled" in refusal("mixr-opt - -p lower-to-loops", scheduled)


@needs_mlir
@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["resize", "strided", "through_every_type"])
@pytest.mark.parametrize(
    "flags", ["--canonicalize --cse", "--mlir-print-op-generic --mlir-print-debuginfo"]
)
def test_a_nest_comes_back_from_mlir_opt_with_its_reference(name, flags):
    nest = pipe(f"{LOWER} --mlir-print-debuginfo", GRAPHS[name])
    assert mixr.verify(upstream(f"mlir-opt-19 {flags}", nest)).passed


@needs_mlir
@pytest.mark.quick(2)
@pytest.mark.parametrize("name", GRAPHS)
def test_upstreams_runner_prints_the_same_values(name):
    harness = pipe(
        "mixr-gen - -ph -pr -pvr -rand 1 -rand_type float -rand_min -2 -rand_max 2", GRAPHS[name]
    )
    ours = pipe("mixr-opt - -p lower-to-loops | mixr-runner --arch cpu", harness)
    llvm = upstream(f"mlir-opt-19 {TO_LLVM}", pipe("mixr-opt - -p lower-harness", harness))
    library = (
        Path(which("mlir-opt-19")).resolve().parents[1] / "lib" / "libmlir_runner_utils.so.19.1"
    )
    theirs = upstream(f"mlir-cpu-runner-19 -entry-point-result=void -shared-libs={library}", llvm)
    assert (buffers := printed(ours.replace("data = \n[]", "")))
    for pair in zip(buffers, printed(theirs), strict=True):
        np.testing.assert_array_equal(*pair)

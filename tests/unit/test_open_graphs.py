"""Graphs with symbolic sizes: what they require, how they specialize, and the tables of a resize."""

import itertools
import random
from functools import reduce

import numpy as np
import pytest
from open_sizes import PAST, B, H, S, T, write_graph
from programs import Graph
from xdsl.dialects.builtin import FloatAttr
from xdsl.dialects.builtin import f32 as single

import mixr
from mixr.algebra import hints, scalar
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import Unfit, substitute
from mixr.dialects import dims, functions, kernel
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.resize import CHOICES
from mixr.dialects.tracing import Trace
from mixr.dtypes import f16, f32, f64, i32, i64
from mixr.frontend import mlir
from mixr.transforms import pipelines
from mixr.transforms.fuse import tap_kernels
from mixr.transforms.fuse.report import FusionReport
from mixr.transforms.pipeline_parser import parse_passes


def run_passes(text, passes):
    pipelines.run(parse_passes(passes), module := mlir.parse(text))
    return mlir.parse(mlir.text_of(module, generic=True))


def fuse(text):
    return functions.select(run_passes(text, "inline-calls,simplify-views,fuse"))


def list_kinds(function):
    return [op.kind for op in function.body.ops if isinstance(op, kernel.KernelOp)]


def take_prefix(g):
    g.argument([S], f32)
    return g.op("slice", g.argument([512], f32), axes=[0], starts=[0], ends=[S])


def convolve(g):
    x, w = g.argument([B, 2, H], f32), g.argument([4, 2, 3], f32)
    return g.op("convolution", x, w, dilation=[1], group=1, padding=[0, 0], stride=[1])


@pytest.mark.parametrize(
    ("build", "required"),
    [
        (take_prefix, 512 - S),
        (convolve, H - 3),
        (lambda g: g.op("topk", g.argument([S], f32), axis=0, k=5), S - 5),
        (lambda g: g.reshape(g.argument([S], f32), -1, 2), S // 2 * 2 - S),
        (lambda g: g.op("gather", g.argument([PAST], f32), g.argument([T], i32), axis=0), PAST - 1),
        (lambda g: g.op("pad", g.argument([S], f32), g.literal(0, f32), pads=[0, 64 - S]), 64 - S),
    ],
)
def test_what_an_op_assumes_becomes_a_requirement(build, required):
    assert required in dims.read_requirements(fuse(write_graph(build)))


def test_a_result_with_a_static_stride_requires_rows_that_fit():
    text = """
    func.func @f(%x: !migraphx.shaped<2x?xf32, ?x1>) -> !migraphx.shaped<2x?xf32, 16x1> {
      %0 = migraphx.neg %x : <2x?xf32, ?x1> -> <2x?xf32, 16x1>
      return %0 : !migraphx.shaped<2x?xf32, 16x1>
    }"""
    (required,) = dims.read_requirements(fuse(text))
    assert str(required) == "[-arg0_1 + 16]"


def test_a_caller_inherits_what_its_callee_requires():
    type = "!migraphx.shaped<[n]xf32, 1>"
    text = f"""
    func.func @f(%x: {type}) -> {type} {{
      %0 = func.call @g(%x) : ({type}) -> {type}
      %1 = migraphx.neg %0 : {type} -> {type}
      return %1 : {type}
    }}
    func.func @g(%x: {type}) -> {type}
        attributes {{mixr.dims = {{n = [1, 4, 9]}}, mixr.requires = [#migraphx.size<n - 2>]}} {{
      return %x : {type}
    }}"""
    caller = functions.select(run_passes(text, "inline-calls"), "f")
    assert dims.read_ranges(caller) == {"n": SizeRange(1, 4, 9)}
    assert str(dims.read_requirements(caller)) == "([n - 2],)"
    assert "[n]" not in mlir.text_of(run_passes(text, "specialize{n=3}"))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("specialize{T=2}", "has no symbol 'T'; its symbols are B, H"),
        ("specialize", "specialize needs a value, as in 'specialize{B=8}'"),
        ("specialize{B=x}", "the size of 'B' must be one integer"),
        ("specialize{B=-1}", "the size of 'B' must be one integer"),
        ("specialize{B=65}", "B = 65 is out of its range, which is 1 to 64"),
        ("specialize{H=1}", r"<text>:3:\d+: .*where H = 1, the length .* would be -1"),
        ("specialize{H=2}", "where H = 2, migraphx.convolution has a filter .* wider"),
        ("simplify-views,specialize{H=2}", r"requires \[H - 3\] to be at least 0, but it is -1"),
        ("fuse,specialize{H=8}", "is lowered already; specialize it before 'fuse'"),
        ("lower-to-loops", "first run 'specialize{B=8 H=128}'"),
    ],
)
def test_specialize_says_what_does_not_fit(passes, message):
    with pytest.raises(mixr.Error, match=message):
        run_passes(write_graph(convolve, {"B": SizeRange(1, 8, 64)}), passes)


def test_a_length_of_0_gives_a_valid_graph():
    def build(g):
        x, updates, indices = (
            g.argument([B, S], f32),
            g.argument([B, T], f32),
            g.argument([1, T], i32),
        )
        scattered = g.op("scatter_add", x, indices, updates, axis=1)
        rest = g.op("slice", scattered, axes=[1], starts=[1], ends=[S])
        return [scattered, g.reshape(rest, -1, B)]

    for values in "B=0 S=3 T=2", "B=2 S=1 T=2", "B=2 S=3 T=0":
        function = functions.select(run_passes(write_graph(build), f"specialize{{{values}}},fuse"))
        assert not dims.find_symbols(function)
    with pytest.raises(Unfit):
        run_passes(write_graph(build), "specialize{B=2 S=0 T=2}")


def attend_with_cache(g):
    x = g.argument([B, S, 512], f16)

    def project():
        y = g.op("dot", x, g.argument([512, 512], f16))
        return g.transpose(g.reshape(y, B, S, 8, 64), 0, 2, 1, 3)

    k, v = (g.op("concat", g.argument([B, 8, PAST, 64], f16), project(), axis=2) for _ in "kv")
    weights = g.op("softmax", g.op("dot", project(), g.transpose(k, 0, 1, 3, 2)), axis=3)
    return [g.op("dot", weights, v), k, v]


def pool_a_product(g):
    y = g.op("dot", g.argument([B, S, 64], f16), g.argument([64, 256], f16))
    return g.op("reduce_sum", y, axes=[2])


def roll(g):
    x = g.argument([B, S + 3], f32)
    tail, head = (g.op("slice", x, axes=[1], starts=[a], ends=[b]) for a, b in [(3, S + 3), (0, 3)])
    return g.op("concat", tail, head, axis=1)


def flip_the_depth_of_a_product(g):
    x, last = g.argument([B, S], f16), g.op("dim", shape=[1], dtype=i64, size=S - 1)
    flipped = g.op("sub", last, g.op("iota", shape=[S], dtype=i64, axis=0))
    return g.op("dot", g.op("gather", x, flipped, axis=1), g.argument([S, 8], f16))


@pytest.mark.parametrize(
    "build", [attend_with_cache, pool_a_product, roll, flip_the_depth_of_a_product]
)
def test_a_graph_gets_the_kernels_of_its_static_twin(build):
    text = write_graph(build)
    typical = " ".join(
        f"{name}=128" for name in dims.find_symbols(functions.select(mlir.parse(text)))
    )
    twin = fuse(mlir.text_of(run_passes(text, f"specialize{{{typical}}}")))
    symbolic = fuse(text)
    assert list_kinds(symbolic) == list_kinds(twin)
    assert [op.name for op in symbolic.walk()] == [op.name for op in twin.walk()]


def test_a_plug_in_traces_symbolic_sizes():
    def decompose(x):
        rows, n = x.shape
        return (x.reindex(x.shape, lambda i, j: (i, n - 1 - j)) / n).reshape(rows * n)

    trace, x = Trace(), Graph().argument([B, S], f32)
    trace.run(decompose, [x], mx.Shaped.of([B * S], f32))
    assert [op.kind for op in trace.ops] == ["reindex", "dim", "convert", "div", "reshape"]


def test_the_report_explains_the_tables_of_a_resize():
    def build(g):
        return g.op("resize", g.argument([H, S], f32), sizes=[4, 2 * S], mode="linear", antialias=1)

    report = FusionReport(functions.select(mlir.parse(write_graph(build))))
    assert {group.main.kind for group in report.groups} == {"resize"}
    for group in report.groups:
        assert list(report.explain_boundaries(group, range(len(report.groups))))


NUMPY_OPS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "divf": np.divide, "max": np.maximum,
    "min": np.minimum, "abs": np.abs, "select": np.where,
    "divsi": lambda a, b: np.sign(a) * (np.abs(a) // b),
}  # fmt: skip
COMPARISONS = {"slt": np.less, "ole": np.less_equal, "ult": lambda a, b: (a >= 0) & (a < b)}


def evaluate(root, at):
    """Compute a scalar expression of a kernel that fills tables, at some positions."""
    values = {}
    for node in scalar.walk([root], lambda node: isinstance(node, scalar.Reduce)):
        if isinstance(node, scalar.Reduce):
            terms = (
                evaluate(node.body, at | {node.axes[0]: i}) for i in range(node.axes[0].extent)
            )
            value = reduce(np.add, terms)
        elif isinstance(node, scalar.Apply):
            args, name = [values[arg] for arg in node.args], node.op.partition(".")[2]
            found = (op for prefix, op in NUMPY_OPS.items() if name.startswith(prefix))
            value = (COMPARISONS.get(node.flag) or next(found, lambda x: x))(*args)
        else:
            value = node.value if isinstance(node, scalar.Constant) else node.index.evaluate(at)
        values[node] = np.asarray(value).astype(bool if node.type.bits == 1 else node.type.numpy)
    return values[root]


def fill_tables(line, dtype, values):
    taps = tap_kernels.allocate_taps(line, dtype)
    (spec,) = hints.at_values(tap_kernels.build_tap_kernels({taps: line}), values)
    at = dict(zip(spec.axes, np.indices([axis.extent for axis in spec.axes])))
    tables = {}
    for store in spec.stores:
        table = tables.setdefault(
            store.buffer, np.zeros(substitute(store.buffer.type.size, values))
        )
        with np.errstate(invalid="ignore"):
            offsets, found = np.broadcast_arrays(
                store.offset.evaluate(at), evaluate(store.value, at)
            )
        table[offsets] = found
    return tables[taps.first], tables.get(taps.weights)


@pytest.mark.parametrize("coordinates", CHOICES["coordinate_transformation_mode"])
def test_tables_that_kernels_fill_are_the_static_ones(coordinates):
    rng = random.Random(coordinates)
    for mode, by_scale in itertools.product(CHOICES["mode"], [False, True]):
        settings = dict(
            mode=mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode=rng.choice(CHOICES["nearest_mode"]),
            antialias=rng.getrandbits(1),
            exclude_outside=rng.getrandbits(1),
            roi=rng.choice([[0.0, 1.0], [0.9, 0.1], [-0.25, 1.5]]),
        )
        scale = FloatAttr(float(np.float32(rng.choice([0.7, 0.5, 1.3, 2, 3]))), single)
        dtype = rng.choice([f32, f64])

        def lower(old, new, settings=settings, by_scale=by_scale, scale=scale, dtype=dtype):
            amount = {"scales": [scale]} if by_scale else {"sizes": [new]}
            g = Graph()
            return g.resize(
                g.argument([old], dtype), shape=(), **settings, **amount
            ).owner.lower_axes()

        (line,) = lower(S, T).values()
        for old, new in (2, 1), (3, 7), (10, 4), (8, 16), (rng.randint(2, 99), rng.randint(1, 99)):
            for static in lower(old, new).values():
                first, weights = fill_tables(line, dtype, {"S": old, "T": new})
                wanted_first, wanted = static.tabulate_taps()
                assert (first == wanted_first).all(), (settings, old, new)
                if weights is not None:
                    wanted = wanted.astype(dtype.numpy).reshape(-1)
                    np.testing.assert_allclose(weights, wanted, rtol=0, atol=2**-50)

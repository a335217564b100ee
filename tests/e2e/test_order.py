"""Top-k, scans and scatters give NumPy's results on every target, by each path of their schedules."""

import numpy as np
import pytest
from mutants import graphs
from nets import Net, check_model, peer
from programs import CPU, Graph
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr import targets
from mixr.dialects import functions, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.migraphx.error_bounds import Estimate
from mixr.dtypes import DTYPES
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.reference.rankings import Ranking
from mixr.runtime.program import plan_of
from mixr.schedules.common.space import PerfConfig
from mixr.transforms import pipelines
from mixr.transforms.lower import choices
from mixr.verification import kernel_isolation
from mixr.verification.reference_run import ReferenceRun
from mixr.verification.under_test import ProgramUnderTest


def draw_keys(shape, dtype):
    """Draw values with many ties, and with the ends of their type."""
    random, dtype = np.random.default_rng(0), DTYPES[dtype]
    if dtype.is_float:
        x = np.rint(40 * random.standard_normal(shape)) / 8
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        x = random.integers(*dtype.limits, shape, dtype.numpy)
        ends = np.array([*dtype.limits, 0], dtype.numpy)
    x = np.where(random.random(shape) < min(0.2, 6 / shape[1]), random.choice(ends, shape), x)
    return x.astype(dtype.numpy)


def top_k(shape, k, dtype, largest=1):
    """Return a graph, its inputs and its results. Each of the three cases works along axis 1."""
    g, x = Graph(), draw_keys(shape, dtype)
    source, settings = g.argument(shape, dtype), {"axis": 1, "k": k, "largest": largest}
    text = g.text(g.topk(source, **settings), g.topk_indices(source, **settings))
    wide = x.astype(np.float64) if DTYPES[dtype].is_float else x
    ranks = np.unique(wide, return_inverse=True)[1].reshape(shape)
    order = np.argsort(-ranks if largest else ranks, 1, kind="stable")[:, :k]
    return text, [x], [np.take_along_axis(x, order, 1), order]


def scan(shape, dtype, kind="sum", exclusive=0, reverse=0):
    g, x = (
        Graph(),
        np.random.default_rng(0).choice([-3, -1, 1, 5], shape).astype(DTYPES[dtype].numpy),
    )
    flags = {"exclusive": exclusive, "reverse": reverse}
    text = g.text(g.op(f"prefix_scan_{kind}", g.argument(shape, dtype), axis=1, **flags))
    terms = x[:, ::-1] if reverse else x
    if exclusive:
        terms = np.roll(terms, 1, 1)
        terms[:, 0] = 0 if kind == "sum" else 1
    result = (np.cumsum if kind == "sum" else np.cumprod)(terms.astype(np.int64), 1).astype(x.dtype)
    return text, [x], [result[:, ::-1] if reverse else result]


def scatter(shape, index_shape, dtype, kind, crowded=False, negated=False):
    """Some indices are out of range. If they are `crowded`, most name one target."""
    g, random, length = Graph(), np.random.default_rng(0), shape[1]
    update_shape = shape[0], index_shape[1], *shape[2:]
    x, updates = (random.integers(-9, 9, each) | 1 for each in (shape, update_shape))
    indices = random.integers(-length - 1, length + 2, index_shape)
    if crowded:
        indices[random.random(index_shape) < 0.9] = length // 2
    operands = (
        g.argument(shape, dtype),
        g.argument(index_shape, "si64"),
        g.argument(update_shape, dtype),
    )
    y = g.op(f"scatter_{kind}", *operands, axis=1)

    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(kind)
    result, positions = (
        x.copy(),
        np.where(indices < 0, indices + length, indices).clip(0, length - 1),
    )
    for number in range(index_shape[1]):
        update = updates[:, [number]]
        at = np.broadcast_to(positions[:, [number]], update.shape)
        if combine:
            update = combine(np.take_along_axis(result, at, 1), update)
        np.put_along_axis(result, at, update, 1)
    x, updates, result = (a.astype(DTYPES[dtype].numpy) for a in (x, updates, result))
    return (
        g.text(g.neg(y) if negated else y),
        [x, indices, updates],
        [-result if negated else result],
    )


def assert_gives(program, inputs, expected):
    for actual, wanted in zip(program(*inputs), expected, strict=True):
        if actual.dtype.kind not in "iu":
            actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
            assert (np.signbit(actual) == np.signbit(wanted))[wanted == 0].all() or len(
                expected
            ) == 1
        np.testing.assert_array_equal(actual, wanted)


TOP_K = {
    "a router": ((133, 8), 2, "f16"),
    "groups": ((3, 5003), 20, "f32"),
    "groups in parts": ((1, 150001), 50, "bf16", 0),
    "a sort in a block": ((3, 700), 700, "f16", 0),
    "a sort in parts": ((1, 9001), 9001, "si32"),
    "a large k in parts": ((1, 40000), 1100, "f32"),
    "a large k in groups": ((1, 40000), 300, "f16"),
    "two words": ((2, 3000), 9, "f64"),
    "unsigned": ((9, 100), 100, "ui64"),
    "strided": ((2, 150, 21), 3, "si8", 0),
    "one candidate": ((5, 1), 1, "f32"),
}
SCANS = {
    "short rows": ((70, 5), "f32"),
    "unaligned rows": ((5, 1001), "si32", "prod", 1),
    "a long row": ((1, 280000), "f32", "sum", 0, 1),
    "columns": ((2, 37, 44), "f16", "sum", 1, 1),
    "a few long columns": ((1, 90001, 3), "si64"),
    "bytes": ((3, 300), "ui8", "sum", 1),
}
SCATTERS = {
    "a few into a cache": ((3, 50, 16), (1, 3, 1), "f16", "none"),
    "the last wins": ((2, 40, 12), (2, 300, 1), "bf16", "none"),
    "rows that add": ((1, 300, 40), (1, 500, 1), "f32", "add", False, True),
    "elements": ((3, 20, 37), (3, 30, 37), "si32", "max"),
    "along the last axis": ((70, 8), (70, 2), "f64", "min"),
    "one crowded target": ((1, 9, 2), (1, 20000, 1), "si64", "add", True),
    "products": ((2, 1, 3), (2, 700, 3), "si16", "mul", True, True),
}


@pytest.mark.quick(6)
@pytest.mark.parametrize("case", TOP_K)
def test_top_k(case, device):
    text, inputs, expected = top_k(*TOP_K[case])
    assert_gives(device.compile(text), inputs, expected)


@pytest.mark.quick(4)
@pytest.mark.parametrize("case", SCANS)
def test_scan(case, device, multiprocessors):
    text, inputs, expected = scan(*SCANS[case])
    assert_gives(device.compile(text), inputs, expected)


@pytest.mark.quick(4)
@pytest.mark.parametrize("case", SCATTERS)
def test_scatter(case, device):
    text, inputs, expected = scatter(*SCATTERS[case])
    assert_gives(device.compile(text), inputs, expected)


SMALL = {
    "topk": lambda: top_k((9, 1100), 6, "f16"),
    "sort": lambda: top_k((1, 611), 611, "ui32", 0),
    "scan": lambda: scan((3, 1100), "f32", "sum", 1, 1),
    "scatter": lambda: scatter((2, 30, 8), (2, 40, 1), "f32", "add", negated=True),
}


@pytest.mark.parametrize("case", SMALL)
def test_the_plain_loops(case):
    text, inputs, expected = SMALL[case]()
    assert_gives(mixr.compile(text, "cpu", passes=["lower-to-loops"]), inputs, expected)


def fuse(text):
    module = mlir.parse(text)
    pipelines.run(pipelines.build_fusion_passes(), module)
    return [op for op in module.walk() if isinstance(op, kernel.KernelOp)]


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("case", SMALL)
def test_other_candidates(case, device):
    text, inputs, expected = SMALL[case]()
    (op,), module = fuse(text), mlir.parse(text)
    _, *others = choices.list_candidates(kernel_spec.read(op), targets.get_target(device.target))
    for candidate in others[:: -(len(others) // 4 + 1)]:
        pin = PerfConfig(device.target, op.kind, candidate.knobs)
        functions.select(module).attributes[functions.PERF_CONFIG] = StringAttr(str(pin))
        assert_gives(device.compile(mlir.text_of(module)), inputs, expected)


# ---- Schedules and work


def plan(kind, shapes, dtypes, **settings):
    g = Graph()
    text = g.text(g.op(kind, *map(g.argument, shapes, dtypes), **settings))
    return plan_of(mixr.compile(text, "sm_90a", simulate=True))


def count_threads(launch):
    return launch.blocks * launch.threads


def test_a_top_k_has_work_and_workspace_in_proportion_to_its_row():
    (router,) = plan("topk", [(1 << 20, 8)], ["f16"], axis=1, k=2).launches
    assert count_threads(router) == 1 << 20 and not router.scratch_bytes
    assert router.bytes == 2 * (8 + 2) << 20

    sampler = plan("topk_indices", [(1, 152000)], ["f32"], axis=1, k=50)
    first, last = sampler.launches
    assert first.blocks >= 8 and last.blocks == 1 and "group_size=16" in first.config
    assert sampler.workspace_bytes <= 16 << 10 and first.operations < 2 * 152000

    sort = plan("topk", [(1, 1 << 22)], ["f32"], axis=1, k=1 << 22)
    assert len(sort.launches) == 11 and min(launch.blocks for launch in sort.launches) >= 1024
    assert sort.workspace_bytes < 17 << 22  # Two arrays of keys serve all the merges.


@pytest.mark.parametrize(
    "shape, axis, launches",
    [((1, 1 << 24), 1, 2), ((64, 131072), 1, 2), ((65536, 512), 0, 2), ((16384, 1024), 1, 1)],
)
def test_a_scan_fills_the_chip_in_one_or_two_passes(shape, axis, launches):
    found = plan("prefix_scan_sum", [shape], ["f32"], axis=axis)
    assert len(found.launches) == launches and found.workspace_bytes <= 1 << 20
    assert min(map(count_threads, found.launches)) >= 132 * 256


def test_a_scatter_sorts_only_many_indices_and_each_only_once():
    dtypes = ["f16", "si64", "f16"]
    (cache,) = plan(
        "scatter_none", [(64, 32768, 128), (1, 1, 1), (64, 1, 128)], dtypes, axis=1
    ).launches
    assert count_threads(cache) * 16 == 64 * 32768 * 128 * 2

    g = Graph()
    indices = g.broadcast(g.argument((16384, 1), "si64"), (16384, 128))
    text = g.text(g.scatter_add(g.argument((4096, 128)), indices, g.argument((16384, 128)), axis=0))
    (op,) = fuse(text)
    assert not op.batch and [axis.size.static for axis in op.columns] == [128]
    assert len(plan_of(mixr.compile(text, "sm_90a", simulate=True)).launches) <= 5


def test_work_before_and_after_joins_the_kernel():
    g = Graph()
    x = g.tanh(g.swap(g.argument((300, 6), "f32")))
    best = g.exp(g.topk(x, axis=1, k=4))
    running = g.reshape(g.relu(g.prefix_scan_sum(x, axis=1, reverse=1)), 1800)
    text = g.text(best, g.topk_indices(x, axis=1, k=4), running)
    assert sorted(op.kind for op in fuse(text)) == ["scan", "topk"]
    assert mixr.verify(text, target="cpu").verdict == "PASS"


# ---- ONNX


def route_and_combine(dtype=np.float32):
    """Return the router of a mixture of experts, with a running count of each expert's tokens."""
    net = Net()
    scores = net.MatMul(net.input("x", (40, 32), dtype), net.weight(32, 16).astype(dtype))
    values, indices = net.TopK(scores, np.int64([3]), outputs=2)
    gates = net.ScatterElements(np.zeros((40, 16), dtype), indices, net.Softmax(values), axis=1)
    return net.model(gates, indices, net.CumSum(gates, np.array(0), exclusive=1))


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_router_verifies(dtype):
    model = route_and_combine(dtype)
    assert mixr.verify(model, target="cpu").verdict == "PASS"


def test_a_kernel_of_several_launches_is_checked_alone_and_saved(tmp_path):
    g = Graph()
    x = g.prefix_scan_sum(g.argument((1, 300000), "f32"), axis=1)
    program = CPU.compile(g.text(g.topk(x, axis=1, k=5)))
    function = ProgramUnderTest.from_program(program).function
    run = ReferenceRun.for_program(program, function, inputs := draw_arguments(function))
    assert len(program.kernels) > 2 and kernel_isolation.can_isolate_kernels(
        program, run.fusion_report
    )
    assert [check.passed for check in kernel_isolation.check_kernels(program, run)] == [True, True]
    program.save(tmp_path / "saved.mixr")
    assert (mixr.load(tmp_path / "saved.mixr")(*inputs)[0] == program(*inputs)[0]).all()


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_onnx_scatters_agree_with_onnxruntime(reduction):
    net, random = Net(), np.random.default_rng(0)
    x, pairs = net.input("x", (5, 6, 7)), net.input("pairs", (2, 20, 2), np.int64)
    corner = net.input("corner", (3, 9, 4), np.int64)
    model = net.model(
        net.ScatterND(x, pairs, net.weight(2, 20, 7), reduction=reduction),
        net.ScatterElements(x, corner, net.weight(3, 9, 4), axis=1, reduction=reduction),
    )
    inputs = {
        "x": random.standard_normal((5, 6, 7), np.float32),
        "pairs": random.integers(-5, 5, (2, 20, 2)),
        "corner": random.integers(-6, 6, (3, 9, 4)),
    }
    for found, expected in zip(CPU.compile(model).run(inputs).values(), peer(model, inputs)):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rows, is_slice", [((3, 30, 1), True), ((29, 2, -1), False)])
def test_an_assignment_to_a_slice_is_elementwise(rows, is_slice):
    net = Net()
    x, y = net.input("x", (32, 4)), net.input("y", (27, 4))
    model = net.model(net.Relu(net.ScatterND(net.Neg(x), net.Unsqueeze(net.Range(*rows), [1]), y)))
    (launch,) = plan_of(check_model(model, CPU, bound=0)).launches
    assert ("map_reduce" in launch.config) == is_slice


# ---- What verify lets pass


def test_a_rank_may_change_only_between_values_that_tie():
    g, random = Graph(), np.random.default_rng(0)
    scores = g.dot(g.argument((4, 64), "f32"), g.argument((64, 300), "f32"))
    text = g.text(g.topk_indices(scores, axis=1, k=5))
    a, b = (random.standard_normal(shape, np.float32) for shape in ((4, 64), (64, 300)))
    best = (a @ b)[0].argmax()
    b[:, (best + 1) % 300] = b[:, best] * np.float32(1 + 2e-7)
    order = np.argsort(-(a.astype("f8") @ b), 1)[:, :5]

    def verify(row, places):
        indices = order.copy()
        indices[row] = indices[row, places]
        return mixr.verify(text, [a, b], target="cpu", expected=[indices]).verdict

    assert verify(0, [0, 1, 2, 3, 4]) == verify(0, [1, 0, 2, 3, 4]) == "PASS"
    assert verify(0, [0, 1, 3, 2, 4]) == verify(0, [0, 0, 2, 3, 4]) == "FAIL"


def test_a_rival_shifts_equal_values_by_one_place():
    values = Estimate(np.array([[1.0, 1, 1, 1, 0.99, 0]]), np.array([[0, 0, 0, 0, 0.01, 0]]))
    reference = np.array([[0, 1, 2]])
    ranking = Ranking.find(reference, values)
    assert ranking.find_ties(np.array([[4, 0, 1]]), reference).all()
    assert ranking.find_ties(np.array([[3, 1, 5]]), reference).tolist() == [[False, True, False]]


def test_exact_ties_go_to_the_lower_index():
    g, x = Graph(), np.float32([[1, 0.0, 1, -0.0]])
    text = g.text(g.topk_indices(g.argument((1, 4), "f32"), axis=1, k=4))
    for order, verdict in ([0, 2, 1, 3], "PASS"), ([2, 0, 1, 3], "FAIL"), ([0, 2, 3, 1], "FAIL"):
        assert mixr.verify(text, [x], target="cpu", expected=[np.int64([order])]).verdict == verdict


def test_a_scan_may_round_in_any_order_but_not_lose_a_term():
    g, x = Graph(), np.random.default_rng(0).random((8, 20000), np.float32)
    text = g.text(g.prefix_scan_sum(g.argument(x.shape, "f32"), axis=1))
    assert mixr.verify(text, [x], target="cpu", expected=[x.cumsum(1)]).verdict == "PASS"
    lost = x.astype("f8").cumsum(1)
    lost[3, 10000:] -= 0.5
    assert mixr.verify(text, [x], target="cpu", expected=[lost.astype("f4")]).verdict == "FAIL"


def test_verify_draws_updates_that_meet():
    """The edited kernel applies its three updates backwards, so that the first wins."""
    g = Graph()
    operands = g.argument((5000, 4), "f32"), g.argument((3, 1), "si64"), g.argument((3, 4), "f32")
    module = mlir.parse(g.text(g.scatter_none(*operands, axis=0)))
    pipelines.run([pipelines.find_pass(name)() for name in ("keep-reference", "fuse")], module)
    right = mlir.text_of(module)
    wrong = right.replace("[u]", "[2 - u]").replace("[4*u + j]", "[8 - 4*u + j]")
    assert mixr.verify(right, target="cpu").verdict == "PASS"
    assert mixr.verify(wrong, target="cpu").verdict == "FAIL"


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "old, new", [("constant 2000", "constant 2001"), ("arith.addi", "arith.subi")]
)
def test_verify_draws_negative_indices_for_a_few_updates(old, new):
    module = mlir.parse(graphs.cache_update("f16").text)
    pipelines.run([pipelines.find_pass(name)() for name in ("keep-reference", "fuse")], module)
    assert mixr.verify(mlir.text_of(module).replace(old, new, 1), target="cpu").verdict == "FAIL"


@pytest.mark.parametrize(
    "indices, updates, message",
    [((2, 1), (3, 2), r"need \(2, 3\)"), ((1, 3), (1,), r"indices have shape \(1, 3\)")],
)
def test_a_scatter_of_the_wrong_shape_is_refused(indices, updates, message):
    net = Net()
    x, at = net.input("x", (4, 3)), net.input("at", indices, np.int64)
    with pytest.raises(mixr.Error, match=message):
        CPU.compile(net.model(net.ScatterND(x, at, net.input("updates", updates))))


def test_the_drift_of_an_f64_reference_fails_no_scan():
    """Each of many equal terms is rounded the same way, if they are added in order."""
    g = Graph()
    text = g.text(g.prefix_scan_sum(g.argument((8, 3000), "f64", (1, 0)), axis=1))
    assert mixr.verify(text, target="cpu").verdict == "PASS"

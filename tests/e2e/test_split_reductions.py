"""A reduction that is split through a workspace gives the same values, whatever its layout."""

import json
import math

import numpy as np
import pytest
from commands import pipe
from programs import CPU, Device, Graph, check, knobs
from xdsl.dialects.builtin import StringAttr

import mixr
from mixr import targets
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f16, f32, i32
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.tuning.tunable_kernels import KernelSequence
from mixr.verification import kernel_isolation
from mixr.verification.reference_run import ReferenceRun


def pin(text, device, knobs, kind="map_reduce"):
    module = mlir.parse(text)
    (function,) = functions.entry_points(module)
    function.attributes["perf_config"] = StringAttr(f"v1:{device.target}:{kind}:{knobs}")
    return mlir.text_of(module)


def check_split(text, device, parts, launches=None, kind="map_reduce", inputs=None):
    program = check(pin(text, device, f"parts={parts}", kind), device, inputs=inputs)
    assert knobs(program)["parts"] == parts
    assert len(program.kernels) == launches if launches else len(program.kernels) > 1
    return program


def standardize(g, x, axes):
    centred = g.sub(x, g.reduce_mean(x, axes=axes))
    variance = g.reduce_mean(g.mul(centred, centred), axes=axes)
    return g.mul(centred, g.rsqrt(g.add(variance, g.full(1e-5, variance))))


def group_norm(images, height, width, channels, groups, reads_last=True, writes_last=True):
    """This is the graph that PyTorch exports, with either layout on either side."""
    g, shape = Graph(), (images, channels, height, width)
    if reads_last:
        x = g.transpose(g.argument((images, height, width, channels)), 0, 3, 1, 2)
    else:
        x = g.argument(shape)
    grouped = g.reshape(g.convert(x, f32), images, groups, channels // groups * height * width)
    scaled = g.mul(standardize(g, grouped, [2]), g.argument((groups, 1), f32))
    y = g.convert(g.reshape(scaled, *shape), f16)
    y = g.add(g.mul(y, g.argument((channels, 1, 1))), g.argument((channels, 1, 1)))
    return g.text(g.transpose(y, 0, 2, 3, 1) if writes_last else y)


def reduction(shape, axes, dtype=f16, kind="sum"):
    g = Graph()
    return g.text(g.op(f"reduce_{kind}", g.argument(shape, dtype), axes=axes))


def softmax(shape, axis=1, dtype=f16):
    g = Graph()
    return g.text(g.softmax(g.argument(shape, dtype), axis=axis))


def gemm(m, n, k, dtype=f16):
    g = Graph()
    y = g.dot(g.argument((m, k), dtype), g.swap(g.argument((n, k), dtype)))
    return g.text(g.relu(g.add(y, g.argument([n], dtype))))


def attention(heads, queries, keys, size=16, dtype=f16, masked=False):
    g = Graph()
    q, k, v = (g.argument((heads, n, size), dtype) for n in (queries, keys, keys))
    scores = g.dot(q, g.swap(k))
    scores = g.mul(scores, g.full(0.25, scores))
    if masked:
        scores = g.add(scores, g.argument(shaped(scores).shape, dtype))
    return g.text(g.dot(g.softmax(scores, axis=2), v))


@pytest.mark.quick(5)
@pytest.mark.parametrize(
    "shape, axes, dtype, kind, parts",
    [
        ((1009,), [0], "f16", "mean", 4),
        ((3, 1001), [1], "f32", "max", 3),
        ((3, 1009), [1], "si8", "sum", 8),
        ((307, 72), [0], "f16", "sum", 4),
        ((1031, 3), [0], "f16", "min", 2),
        ((523, 10), [0], "ui32", "mean", 2),
        ((5, 6, 67), [0, 2], "f64", "sum", 2),
        ((5, 6, 67), [0, 2], "f32", "sum", 16),
        ((67, 3, 33), [0, 2], "f32", "sum", 3),
        ((2, 101, 4, 5), [1, 3], "bf16", "mean", 4),
        ((40,), [0], "f32", "prod", 1000),
    ],
)
def test_parts_need_not_divide_a_reduction(shape, axes, dtype, kind, parts, device):
    check_split(reduction(shape, axes, dtype, kind), device, parts, launches=2)


@pytest.mark.quick(2)
@pytest.mark.parametrize("layouts", [(True, True), (False, False), (False, True)], ids=str)
@pytest.mark.parametrize("sizes", [(2, 9, 23, 40, 4), (1, 17, 17, 6, 6)], ids=str)
def test_a_norm_reads_its_input_once_for_its_statistics(sizes, layouts, device):
    check_split(group_norm(*sizes, *layouts), device, 4, launches=3)


@pytest.mark.quick(1)
def test_a_large_mean_and_an_outlier_do_not_cancel_the_variance(device):
    g = Graph()
    text = g.text(standardize(g, g.argument((3, 2003), f32), [1]))
    x = np.random.default_rng(0).standard_normal((3, 2003), np.float32)
    x[0] += 3000
    x[1, 0] = 1e5
    x[2] = 7
    program = check_split(text, device, 8, launches=3, inputs=[x])
    assert not program(x)[0][2].any()


@pytest.mark.quick(1)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_masked_part_of_a_softmax_adds_nothing(axis, device):
    x = np.random.default_rng(0).standard_normal((6, 307), np.float32) * 30
    x[0, :200], x[1, 1:], x[2], x[3, 5], x[4, 306] = -np.inf, -np.inf, -np.inf, np.nan, np.inf
    x = x if axis else x.T.copy()
    check_split(softmax(x.shape, axis, f32), device, 4, launches=3, inputs=[x])


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_each_kernel_of_a_split_sees_the_same_number(dtype, device):
    """The index of a computed value's maximum is found by comparing it, in a later kernel."""
    g = Graph()
    x, root = g.argument((4, 503), dtype), g.sqrt(g.argument((4, 1), dtype))
    y = g.softmax(g.div(g.add(g.mul(x, x), x), root), axis=1)
    positions = g.broadcast(g.literal(np.arange(503), i32), (4, 503))
    is_maximum = g.convert(g.equal(y, g.reduce_max(y, axes=[1])), "i8")
    found = g.where(is_maximum, positions, g.full(503, positions))
    values = np.random.default_rng(0).uniform(0, 1, (4, 503)).astype(shaped(x).dtype.numpy)
    values[range(4), [0, 250, 499, 502]] = 1.5
    program = device.compile(pin(g.text(g.reduce_min(found, axes=[1])), device, "parts=4"))
    assert program(values, np.full((4, 1), 3, values.dtype))[0].ravel().tolist() == [
        0,
        250,
        499,
        502,
    ]


@pytest.mark.quick(1)
def test_reductions_of_different_lengths_share_a_kernel(device):
    g = Graph()
    a, b, c = (g.argument((3, n), f32) for n in (301, 100, 5))
    y = g.add(g.reduce_max(a, axes=[1]), g.reduce_sum(b, axes=[1]))
    y = g.reduce_sum(g.abs(g.sub(a, g.mul(y, g.reduce_min(c, axes=[1])))), axes=[1])
    check_split(g.text(y), device, 2, launches=5)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "sizes, parts, launches",
    [
        ((33, 40, 512), 4, 2),
        ((20, 24, 257), 2, 3),
        ((17, 16, 300, "f32"), 3, 3),
        ((1, 40, 1031), 4, 2),
    ],
)
def test_split_k_applies_the_epilogue_once(sizes, parts, launches, device):
    if device is CPU and sizes[0] == 1:
        launches = 3  # Only a GPU makes a reduction of it, which needs no kernel for the remainder.
    check_split(gemm(*sizes), device, parts, launches, "contract")


@pytest.mark.quick(1)
def test_split_k_of_integers_is_exact(device):
    g = Graph()
    y = g.quant_dot(g.argument((20, 384), "i8"), g.swap(g.argument((24, 384), "i8")), dtype=i32)
    check_split(g.text(y), device, 3, 2, "contract")


@pytest.mark.quick(1)
def test_an_infinite_weight_of_a_split_convolution_does_not_meet_the_padding(device):
    g, window = Graph(), dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    x, w = (g.transpose(g.argument(s), 0, 3, 1, 2) for s in ((1, 5, 5, 64), (16, 3, 3, 64)))
    image, filter = np.ones((1, 5, 5, 64), np.float16), np.ones((16, 3, 3, 64), np.float16)
    filter[3, 0, 0, 40] = np.inf
    check_split(g.text(g.convolution(x, w, **window)), device, 2, 2, "contract", [image, filter])


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("keys, launches", [(256, 2), (257, 3), (301, 3)])
def test_split_kv_leaves_out_masked_parts(keys, launches, dtype, device):
    text = attention(2, 5, keys, dtype=dtype, masked=True)
    (function,) = functions.entry_points(mlir.parse(text))
    *operands, mask = (np.array(x) for x in draw_arguments(function, 0))
    mask[:, 0, :200], mask[:, 1, 1:], mask[:, 2, :-1], mask[0, 3] = (-math.inf,) * 4
    check_split(text, device, 4, launches, "attention", [*operands, mask])


@pytest.mark.quick(1)
def test_two_products_with_no_softmax_are_split_too(device):
    g = Graph()
    y = g.dot(g.relu(g.dot(g.argument((20, 16)), g.argument((16, 256)))), g.argument((256, 16)))
    check_split(g.text(y), device, 2, 2, "attention")


def test_the_pass_gives_kernel_ops_that_read_back_and_run():
    text = group_norm(1, 9, 23, 40, 4)
    lowered = pipe("mixr-opt - -p fuse,split-reductions{parts=4} | mixr-opt -", text)
    check(lowered, CPU, kernels=3, graph=text)


def test_a_pin_that_cannot_be_met_is_refused():
    with pytest.raises(mixr.Error, match="parts=2, but this kernel has no sum that can be split"):
        CPU.compile(pin(reduction((4, 8), [1]), CPU, "parts=2"))
    with pytest.raises(mixr.Error, match="parts=0, but the least is 1"):
        CPU.compile(pin(reduction((4, 800), [1]), CPU, "parts=0"))


def multiply_interleaved_vectors():
    g = Graph()
    return g.text(g.dot(g.argument((8, 1, 70)), g.transpose(g.argument((6, 70, 8)), 2, 1, 0)))


@pytest.mark.parametrize(
    "text, kind, released",
    [
        (group_norm(1, 6, 6, 16, 4), "map_reduce", "lanes=4,run=1,unroll=4,early=1"),
        (multiply_interleaved_vectors(), "contract", "lanes=32,blocks=1,unroll=4,early=1"),
    ],
    ids=["norm", "gemv"],
)
def test_a_released_pin_holds_though_the_default_now_reads_the_other_way(text, kind, released):
    device = Device("sm_90a", simulate=True)
    program = check(pin(text, device, released, kind), device)
    assert program._plan.launches[0].config.endswith(released)
    with pytest.raises(mixr.Error, match="perf_config .*cluster_size"):
        device.compile(pin(text, device, "vector_width=1,cluster_size=1", kind))


@pytest.mark.parametrize("device", [CPU, Device("sm_80", simulate=True)], ids=str)
def test_the_tuner_can_name_each_count_of_parts(device):
    text = reduction((1 << 20,), [0])
    (function,) = functions.entry_points(mlir.parse(text))
    space = KernelSequence(function, targets.get_target(device.target)).kernels[0].candidates
    assert str(space[0]) == device.compile(text)._plan.launches[0].config
    assert len({config.knobs.get("parts") for config in space[:4]}) == 4
    for config in space[1:3]:
        launches = device.compile(pin(text, device, str(config).rpartition(":")[2]))._plan.launches
        assert {launch.config for launch in launches} == {str(config)}
        assert (len(launches) > 1) == ("parts" in config.knobs)


def test_a_split_kernel_is_checked_and_explained_as_one(tmp_path):
    g = Graph()
    y = g.dot(g.softmax(g.argument((2, 70000), f32), axis=1), g.argument((70000, 2), f32))
    text = g.text(g.exp(g.reduce_max(y, axes=[0])), g.neg(g.argument([7], f32)))
    (function,) = functions.entry_points(mlir.parse(text))
    CPU.compile(text).save(tmp_path / "saved.mixr")
    program = mixr.load(tmp_path / "saved.mixr")
    run = ReferenceRun.for_program(program, function, draw_arguments(function, 0))

    assert len(program.kernels) > len(run.fusion_report.groups)
    assert kernel_isolation.can_isolate_kernels(program, run.fusion_report)
    checks = list(kernel_isolation.check_kernels(program, run))
    assert len(checks) == len(run.fusion_report.groups) and all(each.passed for each in checks)
    explained = json.loads(pipe("mixr explain - --target sm_90a --json", softmax((2, 1 << 22))))
    (explained,) = explained["functions"]
    assert [kernel["continues"] for kernel in explained["kernels"]] == [False, True, True]
    assert all(kernel["ops"] for kernel in explained["kernels"])


def test_explain_names_a_reader_by_its_launch():
    g = Graph()
    y = g.dot(g.reduce_sum(g.argument((4096, 512)), axes=[0]), g.argument((512, 64)))
    (explained,) = json.loads(pipe("mixr explain - --target cpu --json", g.text(y)))["functions"]
    first, reader = (kernel for kernel in explained["kernels"] if not kernel["continues"])
    assert reader["number"] > 2
    assert first["stops"][0].startswith(f"kernel {reader['number']} reads it")


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "left, right, axis",
    [
        ((10**6, 1), (1, 10**6), 1),
        ((4096, 512, 1), (1, 512, 4096), 1),
        ((5000, 1, 800), (5000, 900, 1), 0),
    ],
)
def test_the_terms_of_broadcasts_get_no_large_workspace(left, right, axis, target):
    g, shape = Graph(), np.broadcast_shapes(left, right)
    a, b = (g.broadcast(g.argument(each, f32), shape) for each in (left, right))
    program = mixr.compile(
        g.text(g.reduce_sum(g.abs(g.sub(a, b)), axes=[axis])), target, simulate=True
    )
    assert program.workspace_bytes <= 4 * 4 * sum(
        x.count for x in program._plan.arguments + program._plan.results
    )

"""Small models compute the right values under the plans that large ones get, and under their own."""

import random
from dataclasses import replace

import families
import pytest
from commands import pipe
from programs import CPU, Graph, check

from mixr.dialects import functions
from mixr.dialects.migraphx import TensorOp, shaped
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.transforms import pipelines
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.layouts import choose_layout, find_images
from mixr.verification import kernel_isolation
from mixr.verification.reference_run import ReferenceRun

SIZES = {
    "rotary_attention": (24, 4, 16),
    "split_attention": (2, 20, 2, 16),
    "gated_unit": (20, 16),
    "dense_block": (2, 5, 8, 2),
    "residual_dense_block": (1, 6, 8),
    "inception": (1, 6, 8),
    "skip_connection": (1, 6, 8),
    "shifted_windows": (1, 2, 16),
    "single_head": (2, 40, 16),
    "sandwich_norms": (9, 16, 5),
    "response_norm": (2, 70, 8),
    "embeddings": (5, 7, 16),
    "lstm": (4, 2, 8),
    "gated_scan": (7, 2, 8),
}


@pytest.fixture(params=["small", "large"])
def scale(request, monkeypatch):
    """With launches that cost nothing, any problem is planned as a large one is."""
    monkeypatch.setenv("MIXR_CACHE", "")
    if request.param == "large":
        make_launches_free(monkeypatch)


def make_launches_free(monkeypatch):
    free = replace(costs.load_fusion_costs(), launch=0)
    monkeypatch.setattr(costs, "load_fusion_costs", lambda: free)


def check_fused(text, device):
    """Check a module, and that its fused IR verifies: no kernel reads what it writes."""
    pipelines.run(pipelines.build_fusion_passes(), module := mlir.parse(text))
    mlir.parse(mlir.text_of(module))
    return check(text, device)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize("family", SIZES)
def test_family(family, device, monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    make_launches_free(monkeypatch)
    g = Graph()
    check_fused(g.text(*getattr(families, family)(g, *SIZES[family])), device)


@pytest.mark.quick(2)
@pytest.mark.seeds(4, 200)
def test_random_concats(seed, scale):
    """Concats nest, repeat their parts, extend each other, and are results or operands."""
    g, choose = Graph(), random.Random(seed).choice
    values = [families.linear(g, g.argument((8, 16)), 16), g.argument((8, 16))]
    lists = [values[:1]]
    for _ in range(7):
        x, rows = choose(values[-3:]), [v for v in values if shaped(v).shape[0] == 8]
        match choose(["extend", "extend", "join", "stack", "dot", "dot", "tanh", "centre", "cut"]):
            case "extend":
                lists.append([*choose(lists[-2:]), choose(rows[-2:])])
                values.append(g.concat(*lists[-1], axis=1))
            case "join":
                values.append(g.concat(choose(rows), choose(rows), axis=1))
            case "stack":
                like = [v for v in values if shaped(v).shape[1] == shaped(x).shape[1]]
                values.append(g.concat(choose(like), x, axis=0))
            case "dot":
                values.append(families.linear(g, x, choose([8, 16, 20])))
            case "tanh":
                values.append(g.tanh(x))
            case "centre":
                values.append(g.sub(x, g.reduce_mean(x, axes=[choose([0, 1])])))
            case "cut":
                values.append(g.slice(x, axes=[1], starts=[0], ends=[8]))
    check_fused(g.text(values[-1], choose(values), choose(values[-3:])), CPU)


def test_kernels_that_write_parts_of_a_concat_can_be_checked_alone():
    g = Graph()
    x = g.argument((8, 16))
    first, second, third = (families.linear(g, x, 16) for _ in range(3))
    inner = g.concat(second, third, axis=1)
    text = g.text(g.concat(first, inner, axis=1), families.linear(g, inner, 8))
    program, (function,) = check(text, CPU, kernels=4), functions.entry_points(mlir.parse(text))
    run = ReferenceRun.for_program(program, function, draw_arguments(function, 0))
    assert kernel_isolation.can_isolate_kernels(program, run.fusion_report)
    assert [each.passed for each in kernel_isolation.check_kernels(program, run)] == [True] * 4
    assert kernel_isolation.passes_chained_check(program, run)


def test_a_kernel_that_is_checked_alone_may_round_what_another_multiplies():
    g = Graph()
    x = g.argument((8, 16))
    y = g.tanh(x)
    text = g.text(g.sub(x, y), families.linear(g, y, 16))
    program, (function,) = check(text, CPU, kernels=2), functions.entry_points(mlir.parse(text))
    run = ReferenceRun.for_program(program, function, draw_arguments(function, 0))
    assert all(each.passed for each in kernel_isolation.check_kernels(program, run))


def test_a_sum_over_groups_of_channels_keeps_them_innermost():
    """Split attention, as in ResNeSt, views an image's channels as two axes and sums over one."""
    g, window = Graph(), dict(padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1)
    x = g.convolution(g.argument((2, 8, 6, 5)), g.argument((48, 8, 3, 3)), **window)
    x = g.reshape(g.reduce_sum(g.reshape(x, 2, 2, 24, 6, 5), axes=[1]), 2, 24, 6, 5)
    text = g.text(g.mul(x, g.broadcast(g.reduce_max(x, axes=[2, 3]), (2, 24, 6, 5))), g.relu(x))
    module = mlir.parse(text)
    ops = [op for op in functions.select(module).body.ops if isinstance(op, TensorOp)]
    (total,) = (op.result for op in ops if op.kind == "reduce_sum")
    assert choose_layout(total, find_images(ops)).strides[2:] == (1, 120, 24)
    check(text, CPU)


def test_a_slice_of_nested_concats_loads_each_part_once():
    g = Graph()
    a, b, c = (g.argument((4, 16)) for _ in range(3))
    inner = g.relu(g.concat(a, b, axis=1))
    left, right = (g.slice(inner, axes=[1], starts=[n], ends=[n + 16]) for n in (0, 16))
    text = g.text(g.relu(g.concat(right, c, left, axis=1)))
    assert pipe("mixr-opt - -p fuse", text).count("kernel.load") == 3
    check(text, CPU)

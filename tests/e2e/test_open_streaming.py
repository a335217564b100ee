"""A memory-bound schedule that was chosen for some typical sizes is right at all others."""

import random
from itertools import islice

import cpu_checks
import numpy as np
import pytest
from open_sizes import PAST, B, H, S, T, W, check_sizes, write_graph
from programs import CPU
from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir.affine import AffineExpr, AffineMap

from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import substitute
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import length_of
from mixr.dtypes import f16, f32, i32, i64
from mixr.transforms.lower import choices, variants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def one_variant(monkeypatch):
    """The schedule for the typical sizes then runs at every size."""
    monkeypatch.setattr(variants, "find_measure", lambda _: 1)
    monkeypatch.setenv("MIXR_CACHE", "")


def combine(g, kind, x, small):
    return g.op(kind, x, g.broadcast(small, shaped(x).shape))


def biased(shape, bias, dtype=f16):
    return lambda g: combine(g, "add", g.argument(shape, dtype), g.argument(bias, dtype))


def unary(kind, shape, dtype=f16, **settings):
    return lambda g: g.op(kind, g.argument(shape, dtype), **settings)


def joined(first, second, axis):
    return lambda g: g.op("concat", g.argument(first, f16), g.argument(second, f16), axis=axis)


def centered(shape, axes, dtype=f16):
    def build(g):
        x = g.argument(shape, dtype)
        return combine(g, "sub", x, g.op("reduce_mean", x, axes=axes))

    return build


def gathered(g):
    return g.op("gather", g.argument((T, 24), f16), g.argument((B, S), i64), axis=0)


def padded(g):
    x, fill = g.argument((B, 3, H, W), f32), g.literal(np.array([2.0]), f32)
    return g.op("pad", x, fill, pads=[0, 0, 1, 2, 0, 0, 0, 1])


def scaled_channels(g):
    x = g.argument((B, H, W, 16), f16)
    for kind in "mul", "add", "sub":
        x = combine(g, kind, x, g.argument((B, 1, 1, 16), f16))
    return x


def gemv(g):
    return g.op("dot", g.argument((B, S, T), f32), g.argument((B, T, 1), f32))


def depthwise(channels_last, stride=1, dilation=1):
    def build(g):
        shape = (B, H, W, 8) if channels_last else (B, 8, H, W)
        x, weights = g.argument(shape, f16), g.argument((8, 1, 3, 3), f16)
        x = g.transpose(x, 0, 3, 1, 2) if channels_last else x
        settings = {"dilation": [dilation] * 2, "padding": [dilation] * 4, "stride": [stride] * 2}
        y = g.op("convolution", x, weights, group=8, **settings)
        return g.transpose(y, 0, 2, 3, 1) if channels_last else y

    return build


def pooled(kind, taps, stride, channels_last=False):
    """State a padded pool as a window view and a reduction."""

    def build(g):
        x = g.argument((B, H, W, 16) if channels_last else (B, 5, H, W), f32)
        x = g.transpose(x, 0, 3, 1, 2) if channels_last else x
        fill = g.literal(np.array([-np.inf if kind == "max" else 0.0]), f32)
        x = g.op("pad", x, fill, pads=[0, 0, taps // 2, taps // 2] * 2)
        n, c, y, z, i, j = map(AffineExpr.dimension, range(6))
        window = AffineMapAttr(AffineMap(6, 0, (n, c, y * stride + i, z * stride + j)))
        shape = (*shaped(x).shape[:2], (H - 1) // stride + 1, (W - 1) // stride + 1)
        x = g.op("reindex", x, shape=(*shape, taps, taps), map=window)
        x = g.reshape(g.op(f"reduce_{kind}", x, axes=[4, 5]), *shape)
        return g.transpose(x, 0, 2, 3, 1) if channels_last else x

    return build


def sorted_rows(g):
    return top_k((B, T), T)(g)


def top_k(shape, k, dtype=f32):
    def build(g):
        x = g.argument(shape, dtype)
        return [g.op(kind, x, axis=1, k=k, largest=1) for kind in ("topk", "topk_indices")]

    return build


def scattered(kind, shape, index_shape):
    def build(g):
        updates = g.argument((shape[0], index_shape[1], *shape[2:]), i32)
        x, indices = g.argument(shape, i32), g.argument(index_shape, i64)
        return g.op(f"scatter_{kind}", x, indices, updates, axis=1)

    return build


def resized(mode, scales, shape=(B, 4, H, W)):
    return unary("resize", shape, f32, mode=mode, scales=scales)


SMALL, LARGE = (2, 12), (64, 300)
"""These are the typical batch, and the typical value of each other symbol."""

CASES = {
    "flat": (unary("relu", (B, S, T)), LARGE),
    "a bias on planes": (biased((B, 3, H, W), (3, 1, 1)), LARGE),
    "a bias on small planes": (biased((B, 3, H, W), (3, 1, 1)), (2, 5)),
    "a mask on rows": (biased((B, 2, S, T), (B, 1, 1, T), f32), LARGE),
    "scaled channels": (scaled_channels, LARGE),
    "joined channels": (joined((B, 8, H, W), (B, 16, H, W), 1), LARGE),
    "joined rows": (joined((B, 3, PAST), (B, 3, S), 2), LARGE),
    "a gather": (gathered, LARGE),
    "padding": (padded, LARGE),
    "a transpose": (unary("transpose", (B, S, T), permutation=[0, 2, 1]), LARGE),
    "to channels last": (unary("transpose", (B, 3, H, W), permutation=[0, 2, 3, 1]), LARGE),
    "to channels first": (unary("transpose", (B, H, W, 24), permutation=[0, 3, 1, 2]), LARGE),
    "a norm": (centered((B, S, 72), [2]), LARGE),
    "a group norm": (centered((B, 2, 3, H, W), [2, 3, 4]), SMALL),
    "a softmax": (unary("softmax", (B, 3, T), axis=2), (512, 40)),
    "a short softmax": (unary("softmax", (B, S, T), f32, axis=2), SMALL),
    "a long softmax": (unary("softmax", (B, T), f32, axis=1), (1, 30000)),
    "a softmax down columns": (unary("softmax", (B, T, 20), f32, axis=1), (8, 40)),
    "a softmax over classes": (unary("softmax", (B, S, 21), axis=2), LARGE),
    "a softmax over channels": (unary("softmax", (B, 5, H, W), f32, axis=1), LARGE),
    "a mean of planes": (unary("reduce_mean", (B, 3, H, W), axes=[2, 3]), SMALL),
    "a mean of tokens": (unary("reduce_mean", (B, T, 40), axes=[1]), LARGE),
    "a maximum of rows": (unary("reduce_max", (B, T), f32, axes=[1]), LARGE),
    "a sum of open columns": (unary("reduce_sum", (B, S, T), f32, axes=[1]), LARGE),
    "a max pool": (pooled("max", 3, 2), (4, 112)),
    "a wide pool": (pooled("sum", 5, 1), SMALL),
    "a pool with channels last": (pooled("max", 3, 2, channels_last=True), (4, 56)),
    "a GEMV": (gemv, LARGE),
    "depthwise": (depthwise(True), (8, 56)),
    "depthwise on planes": (depthwise(False, stride=2), (8, 56)),
    "dilated depthwise": (depthwise(True, dilation=2), SMALL),
    "a nearest resize": (resized("nearest", [1, 1, 2, 2]), LARGE),
    "a linear resize": (resized("linear", [1, 1, 1.5, 2.5]), LARGE),
    "a cubic resize": (resized("cubic", [1, 2, 2, 1], (B, H, W, 8)), SMALL),
    "a resize of a batch": (resized("linear", [1, 1, 2, 2], (B, 3, 9, 20)), LARGE),
    "an argmax": (top_k((B, 3001), 1), SMALL),
    "a router": (top_k((T, 8), 2, f16), LARGE),
    "the best of a row": (top_k((B, T + 4), 5), (2, 3000)),
    "the best of a column": (top_k((B, T + 1, 20), 2, f16), LARGE),
    "a sort": (sorted_rows, LARGE),
    "a scan": (unary("prefix_scan_sum", (B, T), i64, axis=1), LARGE),
    "a scan in parts": (unary("prefix_scan_sum", (B, T), i32, axis=1, reverse=1), (1, 12000)),
    "a scan of columns": (unary("prefix_scan_sum", (B, S, T), i32, axis=1, exclusive=1), LARGE),
    "a scatter into a cache": (scattered("none", (B, T, 8), (1, S, 1)), LARGE),
    "a scatter with an epilogue": (
        lambda g: g.op("neg", scattered("max", (B, T, H), (B, S, H))(g)),
        SMALL,
    ),
    "a histogram": (scattered("add", (B, 3), (B, T)), (1, 20000)),
}
SIZES = [
    {"B": 1, "S": 1, "T": 1, "H": 1, "W": 1, "past": 0},
    {"B": 3, "S": 7, "T": 13, "H": 2, "W": 3, "past": 5},
    {"B": 2, "S": 67, "T": 64, "H": 8, "W": 16, "past": 64},
    {"B": 3, "S": 3, "T": 1103, "H": 19, "W": 37, "past": 300},
]


def compile_case(name, device, high=None, typical=None):
    build, (batch, length) = CASES[name][0], typical or CASES[name][1]
    ranges = {name: SizeRange(1, min(length, high or length), high) for name in "STHW"}
    ranges |= {"B": SizeRange(1, batch), "past": SizeRange(0, length)}
    return device.compile(write_graph(build, ranges))


@pytest.mark.quick(12)
@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_each_size_is_right(name, device):
    check_sizes(compile_case(name, device), *SIZES)


@pytest.mark.quick(2)
@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", ["a softmax", "a softmax down columns", "the best of a row", "a histogram"]
)
def test_a_bounded_row_is_right_up_to_its_bound(name, device):
    check_sizes(compile_case(name, device, high=64), *SIZES[:3])


@pytest.mark.quick(2)
@pytest.mark.seeds(3, 200)
def test_any_schedule_for_any_typical_sizes(seed, device, monkeypatch):
    pick, list_candidates = random.Random(f"{seed} {device}"), choices.list_candidates

    def pick_candidate(spec, target):
        return iter([pick.choice([*islice(list_candidates(spec, target), 30)])])

    monkeypatch.setattr(choices, "list_candidates", pick_candidate)
    name, high = pick.choice([*CASES]), pick.choice([None, None, 70, 200])
    typical = pick.choice([1, 8, 200]), pick.choice([1, 5, 32, 130, 1000])
    sizes = {name: pick.choice([1, 2, pick.randint(1, 70), pick.randint(1, 20)]) for name in "STHW"}
    sizes |= {"B": pick.randint(1, 3), "past": pick.randint(0, 20)}
    check_sizes(compile_case(name, device, high, typical), SIZES[0], sizes)


@pytest.mark.quick(2)
@pytest.mark.seeds(4, len(CASES))
def test_the_cpu_stays_within_its_buffers(seed, monkeypatch):
    name = random.Random(0).sample([*CASES], len(CASES))[seed]
    for values in SIZES[:2]:
        monkeypatch.setattr(
            cpu_checks, "length_of", lambda x, at=values: substitute(length_of(x), at)
        )
        with cpu_checks.checked_accesses():
            check_sizes(compile_case(name, CPU), values)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["a softmax", "a linear resize", "a sort", "a scan in parts"])
def test_a_row_that_outgrows_the_cpus_scratch_memory(name):
    length = 20001 if name == "a sort" else 70001
    check_sizes(compile_case(name, CPU), {"B": 1, "T": length, "H": 2, "W": 1700})


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("name", ["a sort", "a histogram"])
def test_a_row_of_several_runs(name, device):
    check_sizes(compile_case(name, device), {"B": 1, "T": 4500})

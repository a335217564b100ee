"""One compile of a GPU's GEMM, attention or convolution is right at every size, in each schedule."""

from dataclasses import replace
from functools import partial

import numpy as np
import open_products as products
import pytest
from open_products import attend, batched_gemm, convolve, linear
from open_sizes import PAST, B, H, S, T, W, check_sizes, compile_open, write_graph
from plans import HOPPER, fuse
from programs import CARDS, SIMULATORS

from mixr import targets
from mixr.algebra import hints
from mixr.algebra.hints import Scenario, SizeRange
from mixr.frontend import mlir
from mixr.runtime.symbolic import bind_sizes
from mixr.schedules import gpu
from mixr.schedules.common.bands import find_visible_band

GPUS = [*SIMULATORS, *CARDS]
on_hopper = pytest.mark.parametrize("device", [x for x in GPUS if x.target == "sm_90a"], ids=str)
on_others = pytest.mark.parametrize(
    "device", [x for x in GPUS if x.target in ("sm_80", "gfx942")], ids=str
)
LEAST_HALF = -65504


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def expect(**typical):
    return {name: SizeRange(int(name != "past"), n) for name, n in typical.items()}


def compile_pinned(build, device, kind, pin, **typical):
    config = f"v1:{device.target}:{kind}:{pin}"
    return compile_open(
        build, device.target, device.simulate, expect(**typical), perf_config=config
    )


def fuse_one(build):
    (spec,) = fuse(mlir.parse(write_graph(build)))
    return spec


# ---- GEMMs


@on_hopper
@pytest.mark.parametrize(
    "pin",
    [
        "ping_pong=1,block_m=64,multicast=0",
        slow("multicast=2,ping_pong=0,block_m=128"),
        slow("multicast=1,raster_n=0,block_m=128"),
    ],
)
def test_blocks_and_consumers_may_get_any_number_of_tiles(pin, device, multiprocessors):
    rows = 200 * multiprocessors
    build = partial(linear, rows=(B, S), k=128, n=136)
    program = compile_pinned(build, device, "contract", pin, B=2, S=rows)
    check_sizes(program, {"B": 1, "S": 1}, {"B": 3, "S": 21}, {"B": 1, "S": rows - 7})


@on_hopper
def test_split_k_takes_more_tiles_than_fit_and_fewer_steps_than_blocks(device, multiprocessors):
    build = partial(linear, rows=(S,), k=8 * T, n=64)
    program = compile_pinned(build, device, "contract", "split_k=2,block_m=64", S=20, T=64)
    check_sizes(program, {"S": 1, "T": 1}, {"S": 17, "T": 41}, {"S": 40 * multiprocessors, "T": 9})


@pytest.mark.slow
@pytest.mark.parametrize("device", [x for x in GPUS if x.target in ("sm_90a", "sm_80")], ids=str)
def test_every_side_of_a_gemm_may_be_symbolic_and_unaligned(device, multiprocessors):
    build = partial(batched_gemm, batch=B, m=S, k=T, n=W)
    program = compile_pinned(build, device, "contract", "block_m=64", B=2, S=256, T=256, W=256)
    check_sizes(program, dict.fromkeys("BSTW", 1), {"B": 2, "S": 70, "T": 131, "W": 37})


# ---- Attention


@on_hopper
@pytest.mark.parametrize(
    "mask",
    [products.window, *map(slow, (products.chunks, products.prefix, products.padded_causal))],
)
def test_masks_by_position_hold_with_any_past(mask, device, multiprocessors):
    build = partial(attend, batch=B, queries=S, keys=S + PAST, mask=mask, hidden=LEAST_HALF)
    pin = "block_m=64,block_n=64,split_kv=1"
    program = compile_pinned(build, device, "attention", pin, B=4, S=512, past=64)
    batch = multiprocessors // 2 + 1
    check_sizes(program, {"B": 1, "S": 1, "past": 0}, {"B": batch, "S": 140, "past": 37})


@on_others
@pytest.mark.slow
def test_the_multistage_attention_may_have_no_whole_block(device):
    build = partial(attend, batch=1, queries=S, keys=S + PAST, mask=products.window, group=3)
    program = compile_pinned(build, device, "attention", "block_n=32", S=128, past=128)
    check_sizes(program, {"S": 1, "past": 0}, {"S": 33, "past": 0}, {"S": 70, "past": 101})


@on_hopper
def test_split_kv_may_have_more_blocks_in_a_cluster_than_of_keys(device, multiprocessors):
    build = partial(attend, batch=B, queries=1, keys=T, bias_rows=1, group=4)
    program = compile_pinned(build, device, "attention", "split_kv=3,block_n=32", B=1, T=1024)
    check_sizes(program, {"B": 1, "T": 1}, {"B": 3, "T": 33}, {"B": 1, "T": 200})


@on_hopper
@pytest.mark.slow
def test_a_bias_with_unaligned_rows_is_copied_for_tma(device, multiprocessors):
    build = partial(attend, batch=B, queries=S, keys=S, bias_rows=S, group=4)
    program = compile_pinned(build, device, "attention", "packing=1,block_m=64", B=8, S=512)
    check_sizes(program, {"B": 1, "S": 1}, {"B": 2, "S": 131})


@on_hopper
@pytest.mark.slow
def test_hidden_blocks_are_not_read_and_each_tile_is_dealt_once(
    device, multiprocessors, monkeypatch
):
    """A small cache cuts the batch into groups. The last values are NaN, and hidden from most."""
    chip = replace(targets.GPUS[device.target], cache_bytes=1 << 18)
    monkeypatch.setitem(targets.GPUS, chip.name, chip)
    build = partial(attend, batch=B, queries=S, keys=S, mask=products.causal)
    pin = "block_m=64,block_n=64,split_kv=1"
    program = compile_pinned(build, device, "attention", pin, B=4, S=512)
    batch = multiprocessors + 1
    q, k = np.zeros((batch, 130, 1, 32), np.float16), np.zeros((batch, 1, 130, 32), np.float16)
    v = np.ones_like(k)
    v[:, :, -1] = np.nan
    (found,) = bind_sizes(program, {"B": batch, "S": 130})(q, k, v)
    assert np.allclose(found[:, :128], 1, atol=2e-3) and np.isnan(found[:, -1]).all()


@pytest.mark.parametrize("mask", products.MASKS)
def test_each_mask_has_a_last_key_and_an_unmasked_stretch(mask):
    spec = fuse_one(
        partial(attend, batch=B, queries=S, keys=S + PAST, mask=mask, hidden=LEAST_HALF)
    )
    band = find_visible_band(spec, 128, 128)
    assert band.hidden_after and band.known_conditions
    assert bool(band.guard) == (mask is products.padded_causal)


def test_a_finite_fill_that_may_hide_a_whole_row_skips_nothing():
    build = partial(attend, batch=B, queries=S, keys=T, mask=products.causal, hidden=LEAST_HALF)
    assert not find_visible_band(fuse_one(build), 128, 128).hidden_after


# ---- Convolutions


@on_hopper
@pytest.mark.parametrize(
    ("options", "pin"),
    [
        ({"stride": 2}, "by_tap=1,patch_taps=0,split_k=1"),
        slow({}, "patch_taps=3,split_k=1"),
        slow({"stride": 2, "window": 4, "transposed": True}, "phases=1,by_tap=1"),
        slow({"group": 16}, "packed_groups=16"),
    ],
    ids=["im2col", "patches", "phases", "groups"],
)
def test_images_of_any_size_are_loaded_by_tma(options, pin, device, multiprocessors):
    build = partial(convolve, shape=(B, H, W, 64), filters=64, **options)
    program = compile_pinned(build, device, "contract", pin, B=4, H=32, W=32)
    check_sizes(program, dict.fromkeys("BHW", 1), {"B": 2, "H": 6, "W": 13})


# ---- Speed


@pytest.mark.parametrize(
    ("build", "typical"),
    [
        (lambda g, B, S: linear(g, (B, S), 3072, 768), {"B": 1, "S": 8}),
        (lambda g, B, S: linear(g, (B, S), 768, 3072), {"B": 64, "S": 512}),
        (
            lambda g, B, S: attend(g, B, S, S, products.causal, group=4, dim=128),
            {"B": 8, "S": 4096},
        ),
        (lambda g, B, S: convolve(g, (B, 14, 14, 256), 256), {"B": 64, "S": 1}),
    ],
    ids=["few rows", "many rows", "causal", "convolution"],
)
def test_a_symbolic_kernel_gets_the_tiling_of_the_static_one(build, typical):
    static = next(gpu.candidates(fuse_one(partial(build, **typical)), HOPPER))
    symbolic = fuse_one(partial(build, B=B, S=S))
    with hints.expecting(Scenario(expect(**typical))):
        assert next(gpu.candidates(symbolic, HOPPER)).knobs == static.knobs

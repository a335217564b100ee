"""AMD's GEMM and attention: what can be counted in their assembly, and each of their parts."""

import itertools
import re
from functools import cache

import numpy as np
import problems
import pytest
from amd_assembly import count_waves_per_simd, find_main_loop, read_resource
from programs import Device, Graph, check, knobs
from test_split_reductions import pin

import mixr
from mixr import targets
from mixr.backends.simulator.lanes import LaneGroup
from mixr.dtypes import bf16, f32, i32

MI300, MI350 = Device("gfx942", simulate=True), Device("gfx950", simulate=True)


def scaled_dot(m, n, k, block=32, scale="f8E8M0FNU"):
    g = Graph()
    a, b = (g.argument((rows, k), "f4E2M1FN") for rows in (m, n))
    a_scales, b_scales = (
        g.reshape(g.broadcast(g.argument((x, k // block, 1), scale), (x, k // block, block)), x, k)
        for x in (m, n)
    )
    return g.text(g.quant_dot(a, g.swap(b), a_scales, g.swap(b_scales), dtype=f32))


def transposed_bytes(side):
    g = Graph()
    a, b = (g.swap(g.argument((side, side), "i8")) for _ in "ab")
    return g.text(g.quant_dot(a, b, dtype=i32))


def list_instructions(program):
    return set(re.findall(r"@llvm\.amdgcn\.([\w.]+)", program.kernels[0]._llvm))


# ---- The assembly


@cache
def compile_benchmark(name, chip):
    (kernel,) = mixr.compile(problems.PROBLEMS[name]().text, chip, simulate=True).kernels
    return kernel.assembly


@pytest.mark.parametrize(
    "name, chip, most_instructions",
    [
        ("gemm-4096", "gfx942", 2),
        ("attn-long", "gfx942", 4),
        pytest.param("attn-causal", "gfx942", 4, marks=pytest.mark.slow),
        ("gemm-4096", "gfx950", 1.5),
        pytest.param("attn-long", "gfx950", 3.5, marks=pytest.mark.slow),
        pytest.param("gemm-4096", "gfx90a", 2.5, marks=pytest.mark.slow),
        pytest.param("gemm-4096", "gfx1200", 4.5, marks=pytest.mark.slow),
    ],
)
def test_the_main_loop(name, chip, most_instructions):
    """`most_instructions` is for each 16x16x16 of matrix work, and counts waits and rare branches."""
    assembly = compile_benchmark(name, chip)
    loop = find_main_loop(assembly)

    assert count_waves_per_simd(assembly, targets.GPUS[chip]) >= 2
    assert read_resource(assembly, "vgpr_spill_count") == 0
    assert loop.instructions_per_work <= most_instructions
    assert min(loop.measure_load_distances()) >= 1
    assert loop.count("buffer_load") and not loop.count("global_load", "v_accvgpr")


def test_an_mi300_takes_the_largest_tile_with_no_vector_arithmetic_on_addresses():
    loop = find_main_loop(compile_benchmark("gemm-4096", "gfx942"))
    assert loop.work == 256 * 256 * 64 / 16**3 / 8
    assert loop.count("v_") == loop.count("v_mfma", "v_perm")
    # Products lie between the reads of LDS, and not after all of them.
    kinds = [x[:4] for x in loop.instructions if x.startswith(("ds_read", "v_mfma"))]
    assert max(len([*run]) for kind, run in itertools.groupby(kinds) if kind == "ds_r") <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "device, make",
    [
        (MI300, lambda: problems.gemm(4000, 4000, 4000).text),
        (MI300, lambda: problems.gemm(4096, 4096, 4096, dtype=bf16).text),
        (MI350, lambda: problems.convolution(64, 256, 256, 32, 3, 1).text),
        (MI300, lambda: transposed_bytes(4096)),
    ],
    ids=["masked", "bf16", "padded", "bytes"],
)
def test_two_waves_leave_enough_registers(device, make):
    (kernel,) = device.compile(make()).kernels
    assert read_resource(kernel.assembly, "vgpr_spill_count") == 0


def test_an_mi350_keeps_its_tiles_out_of_registers():
    loop = find_main_loop(compile_benchmark("gemm-4096", "gfx950"))
    assert all(x.endswith(" lds") for x in loop.instructions if x.startswith("buffer_load"))
    assert loop.count("ds_read_b64_tr_b16") and not loop.count("ds_write", "v_perm")


def test_further_stages_give_direct_loads_further_steps():
    text = pin(
        problems.gemm(64, 64, 1024).text, MI350, "block_m=64,block_n=64,stages=4", "contract"
    )
    (kernel,) = MI350.compile(text).kernels
    assert set(find_main_loop(kernel.assembly).measure_load_distances()) == {3}


def test_a_softmax_tests_no_score_for_nan():
    assert find_main_loop(compile_benchmark("attn-long", "gfx942")).count("v_cmp_o", "v_cmp_u") <= 2


# ---- Filling the chip


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "make",
    [
        lambda: problems.gemm(64, 64, 4096),
        lambda: problems.attention(1, 8, 1, 128, keys=4096, shared=1),
        lambda: problems.gemm(128, 128, 10000),
        problems.PROBLEMS["odd-gemm-deep"],
        problems.PROBLEMS["odd-attn-decode-one"],
        lambda: problems.attention(5, 32, 1, 128, keys=8000),
    ],
)
def test_a_deep_sum_fills_two_thirds_of_an_mi300(make):
    assert MI300.compile(make().text)._plan.launches[0].blocks >= 2 / 3 * 304


def test_a_chiplet_takes_neighbouring_tiles(monkeypatch):
    """Of 19 tiles, each chiplet gets two in a row, and the last three keep their blocks."""
    touch, tiles = LaneGroup.check_access, {}

    def noting(group, buffer, starts, run, lanes, writes):
        if writes and buffer.address is None:
            tiles[int(group.blocks[0])] = int(starts.min()) // (16 * 96)
        touch(group, buffer, starts, run, lanes, writes)

    monkeypatch.setattr(LaneGroup, "check_access", noting)
    check(
        pin(problems.gemm(19 * 16, 96, 64).text, MI300, "block_m=16,block_n=128", "contract"), MI300
    )
    assert [tiles[block] for block in range(19)] == [*range(0, 16, 2), *range(1, 16, 2), 16, 17, 18]


# ---- Results


@pytest.mark.quick(3)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "device, config",
    [
        (MI300, "block_m=256,block_n=256,warps=8,stages=1,block_k=64"),
        (MI300, "block_m=256,block_n=256,warps=8,stages=2,block_k=32"),
        (MI300, "block_m=64,block_n=64,warps=4,stages=2,block_k=128"),
        (MI350, "block_m=256,block_n=256,warps=8,stages=2,block_k=64"),
        (MI350, "block_m=128,block_n=128,warps=4,stages=4,block_k=32"),
    ],
    ids=str,
)
def test_depths_and_stages(device, config, transposed):
    text = problems.gemm(136, 144, 328, transposed).text
    found = knobs(check(pin(text, device, config, "contract"), device))
    assert ",".join(f"{name}={value}" for name, value in found.items()) == config


@pytest.mark.parametrize("lazy", [0, 1])
def test_a_plain_maximum_keeps_a_nan_score_to_its_row(lazy):
    text = problems.attention(1, 1, 16, 32, keys=96, bias=(1, 1, 16, 96)).text
    program = MI300.compile(pin(text, MI300, f"block_n=32,lazy_rescale={lazy}", "attention"))
    assert "maxnum" in program.kernels[0]._llvm
    q, k, v, bias = (
        np.ones((1, 1, n, d), np.float16) for n, d in ((16, 32), (96, 32), (96, 32), (16, 96))
    )
    bias[..., 1, 5] = bias[..., 2, 95] = bias[..., 3, :] = np.nan
    rows = program(q, k, v, bias)[0][0, 0]
    assert np.isnan(rows[1:4]).all() and (np.delete(rows, [1, 2, 3], 0) == 1).all()


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype, format", [("f8E4M3FN", "fp8"), ("f8E5M2", "bf8")])
@pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])
def test_ocp_fp8_has_instructions_of_its_own(chip, dtype, format):
    g = Graph()
    a, b = g.argument((40, 272), dtype), g.argument((272, 48), dtype)
    program = check(g.text(g.quant_dot(a, b, dtype=f32)), Device(chip, simulate=True))
    name = (
        "v_mfma_f32_16x16x128_f8f6f4"
        if chip == "gfx950"
        else f"v_wmma_f32_16x16x16_{format}_{format}"
    )
    assert set(re.findall(r"v_(?:mfma|wmma)\w+", program.kernels[0].assembly)) == {name}


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "block, scale, is_scaled",
    [
        (32, "f8E8M0FNU", True),
        (96, "f8E8M0FNU", True),
        (16, "f8E8M0FNU", False),
        (32, "f32", False),
    ],
)
def test_fp4_takes_the_scaled_instruction_if_its_scales_suit(block, scale, is_scaled):
    program = check(scaled_dot(40, 72, 288, block, scale), MI350)
    assert ("mfma.scale.f32.16x16x128.f8f6f4" in list_instructions(program)) == is_scaled

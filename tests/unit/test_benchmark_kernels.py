"""What the benchmark kernels take of each chip. This needs no GPU, and times nothing."""

import re
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from nets import bert_layer, short_resnet50
from programs import ROOT, multiplies_matrices

import mixr

PROBLEMS = runpy.run_path(str(ROOT / "benchmarks" / "problems.py"))["PROBLEMS"]
TOO_SMALL_FOR_TENSOR_CORES = "gemm-tiny-batched", "gemm-tall"


@pytest.fixture(scope="module")
def ptxas():
    in_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    return next(in_wheel, None) or shutil.which("ptxas") or pytest.skip("needs ptxas")


def assert_stays_in_registers(kernel, ptxas, folder):
    (folder / "kernel.ptx").write_text(kernel.assembly)
    command = [ptxas, "-v", f"-arch={kernel._target.name}", "kernel.ptx", "-o", "kernel.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in done.stderr
    # These remarks tell of a serialised wgmma, an injected wait or an ignored setmaxnreg.
    assert not re.search(r"C75\d\d", done.stderr), done.stderr
    assert ".local" not in kernel.assembly


def assert_fits_an_amd_chip(kernel):
    def used(resource):
        return int(re.search(rf"\.{resource}: +(\d+)", kernel.assembly)[1])

    chip = kernel._target
    assert used("private_segment_fixed_size") == used("vgpr_spill_count") == 0
    assert used("group_segment_fixed_size") <= chip.shared_bytes_per_block
    assert used("vgpr_count") <= (512 if chip.warp_size == 64 else 256)
    assert used("vgpr_count") * used("max_flat_workgroup_size") <= chip.registers_per_block
    assert used("wavefront_size") == chip.warp_size


@pytest.mark.quick(24)
@pytest.mark.parametrize(
    "target", ["sm_90a", "sm_80", "gfx90a", "gfx942", "gfx1100", "gfx950", "gfx1200"]
)
@pytest.mark.parametrize("name", PROBLEMS)
def test_one_kernel_that_stays_in_registers(name, target, request, tmp_path):
    usual = target == "sm_90a" or (
        not name.startswith("odd") and target not in ("gfx950", "gfx1200")
    )
    if not usual and not request.config.getoption("--full"):
        pytest.skip("runs with --full")
    program = mixr.compile(PROBLEMS[name]().text, target)
    for kernel in program.kernels:
        if target.startswith("sm"):
            assert_stays_in_registers(kernel, request.getfixturevalue("ptxas"), tmp_path)
        else:
            assert_fits_an_amd_chip(kernel)
    # Without clusters, split-K and split-KV take a workspace and a launch that finishes them.
    is_split = "parts=" in program._plan.launches[0].config
    assert not is_split or (target != "sm_90a" and re.search("decode|deep|gemm-1500", name))
    # A bias with unaligned rows, which a whole batch shares, is first copied.
    has_two = is_split or name == "odd-attn-bias-197"
    assert (len(program.kernels) > 1, program.workspace_bytes > 0) == (has_two, has_two)
    assert len(program.kernels) <= 2 + (is_split and name.startswith("odd"))  # It has a remainder.
    multiplies = re.search("attn|gemm|conv", name) and name not in TOO_SMALL_FOR_TENSOR_CORES
    if "f32" in name:  # Only AMD's data-centre chips have a matrix instruction for it.
        multiplies = target.startswith("gfx9")
    assert multiplies_matrices(program) == bool(multiplies)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, sizes, launches",
    [(bert_layer, (1, 128), 7), (bert_layer, (64, 128), 7), (short_resnet50, [64], 32)],
)
def test_the_models_kernels(model, sizes, launches, ptxas, tmp_path):
    program = mixr.compile(model(*sizes), "sm_90a")
    assert len(program.kernels) == launches
    for kernel in set(program.kernels):
        assert_stays_in_registers(kernel, ptxas, tmp_path)
        assert "griddepcontrol.wait" in kernel.assembly


@pytest.mark.parametrize("element, sign", [("si8", "s"), ("ui16", "u")])
def test_narrow_integers_are_clipped_in_32_bits(element, sign, ptxas, tmp_path):
    short = f"<7x{element}, 1>"
    full = f"!migraphx.shaped{short}"
    text = f"""func.func @clip(%x: {full}, %low: {full}, %high: {full}) -> {full} {{
      %0 = migraphx.clip %x, %low, %high : {short}, {short}, {short} -> {short}
      %1 = migraphx.relu %0 : {short} -> {short}
      return %1 : {full}
    }}"""
    (kernel,) = mixr.compile(text, "sm_90a").kernels
    assert set(re.findall(r"\b(?:min|max)\.(\w+)", kernel.assembly)) == {f"{sign}32"}
    assert_stays_in_registers(kernel, ptxas, tmp_path)

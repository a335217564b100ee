"""What NVIDIA's assembler makes of the benchmark kernels. This needs no GPU, and times nothing."""

import re
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from nets import bert_layer, short_resnet50
from programs import ROOT

import mixr

PROBLEMS = runpy.run_path(str(ROOT / "benchmarks" / "problems.py"))["PROBLEMS"]
TOO_SMALL_FOR_TENSOR_CORES = "gemm-tiny-batched", "gemm-tall"


@pytest.fixture(scope="module")
def ptxas():
    in_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    return next(in_wheel, None) or shutil.which("ptxas") or pytest.skip("needs ptxas")


def assert_stays_in_registers(kernel, ptxas, folder):
    (folder / "kernel.ptx").write_text(kernel.assembly)
    command = [ptxas, "-v", "-arch=sm_90a", "kernel.ptx", "-o", "kernel.cubin"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in done.stderr
    # These remarks tell of a serialised wgmma, an injected wait or an ignored setmaxnreg.
    assert not re.search(r"C75\d\d", done.stderr), done.stderr
    assert ".local" not in kernel.assembly


@pytest.mark.parametrize("name", PROBLEMS)
def test_one_kernel_that_stays_in_registers(name, ptxas, tmp_path):
    program = mixr.compile(PROBLEMS[name]().text, "sm_90a")
    (kernel,) = program.kernels
    assert_stays_in_registers(kernel, ptxas, tmp_path)
    assert program.workspace_bytes == 0
    multiplies = re.search("attn|gemm|conv", name) and name not in TOO_SMALL_FOR_TENSOR_CORES
    assert ("wgmma" in kernel.assembly) == bool(multiplies)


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

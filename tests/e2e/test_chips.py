"""The older and smaller chips compile each kind of kernel, with the matrix instructions that they have."""

import ctypes
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from cuda_stand_in import CudaStandIn
from programs import Device, Graph, check

import mixr
from mixr.dtypes import f32, i32
from mixr.runtime.gpu import Cuda
from mixr.targets.chips import SMALLER_RDNA3


def make_dot(dtype, result=None, m=70, n=40, k=150, is_b_transposed=False):
    g = Graph()
    a = g.argument((m, k), dtype)
    b = g.swap(g.argument((n, k), dtype)) if is_b_transposed else g.argument((k, n), dtype)
    return g.text(g.quant_dot(a, b, dtype=result) if result else g.relu(g.dot(a, b)))


def make_attention(dtype):
    g = Graph()
    q, k, v = (g.argument((2, length, 64), dtype) for length in (40, 150, 150))
    return g.text(g.dot(g.softmax(g.dot(q, g.swap(k)), axis=2), v))


def make_convolution():
    g = Graph()
    x, w = g.argument((1, 32, 9, 9), strides=(2592, 1, 288, 32)), g.argument((40, 32, 3, 3))
    return g.text(g.convolution(x, w, padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1))


def make_rows():
    g = Graph()
    x = g.convert(g.tanh(g.argument((9, 304), f32)), "bf16")
    return g.text(g.softmax(x, axis=1), g.convert(g.reduce_max(x, axes=[1]), "f16"))


FORMS = {
    "f16": lambda: make_dot("f16"),
    "aligned": lambda: make_dot("f16", m=128, n=128, k=256),
    "bf16": lambda: make_dot("bf16"),
    "f32": lambda: make_dot("f32"),
    "i8": lambda: make_dot("i8", i32, k=320, is_b_transposed=True),
    "f8": lambda: make_dot("f8E4M3FN", f32),
    "attention": lambda: make_attention("f16"),
    "bf16_attention": lambda: make_attention("bf16"),
    "convolution": make_convolution,
    "rows": make_rows,
}
WITHOUT_MATRIX_INSTRUCTIONS = {
    "sm_75": ("bf16", "f32", "bf16_attention", "rows"),
    "gfx908": ("rows",),
    "gfx1030": tuple(FORMS),
} | {chip.name: ("f32", "rows") for chip in SMALLER_RDNA3}


def check_form(form, device):
    program = check(FORMS[form](), device)
    found = any(re.search(r"mma\.sync|v_mfma|v_wmma", x.assembly) for x in program.kernels)
    assert found == (form not in WITHOUT_MATRIX_INSTRUCTIONS[device.target])


@pytest.mark.few(8)
@pytest.mark.quick(4)
@pytest.mark.parametrize("chip", WITHOUT_MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_in_the_simulator(form, chip):
    check_form(form, Device(chip, simulate=True))


@pytest.mark.few(4)
@pytest.mark.quick(1)
@pytest.mark.parametrize("form", FORMS)
def test_the_code_for_sm_75_has_no_later_instruction(form, tmp_path):
    in_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    ptxas = next(in_wheel, None) or shutil.which("ptxas") or pytest.skip("needs ptxas")
    for kernel in mixr.compile(FORMS[form](), "sm_75").kernels:
        (tmp_path / "kernel.ptx").write_text(kernel.assembly)
        subprocess.run([ptxas, "-O0", "-arch=sm_75", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("form", FORMS)
def test_the_code_for_sm_75_on_a_card(form, gpu):
    if not gpu.target.startswith("sm_"):
        pytest.skip("needs an NVIDIA GPU")
    check_form(form, Device("sm_75"))


def test_a_large_product_for_sm_75_on_a_card(gpu):
    if not gpu.target.startswith("sm_"):
        pytest.skip("needs an NVIDIA GPU")
    check(make_dot("f16", m=2048, n=2048, k=1024), Device("sm_75"))
    check(make_dot("i8", i32, m=1024, n=1024, k=1024), Device("sm_75"))


@pytest.mark.parametrize("version", [11080, 12000])
def test_a_driver_before_cuda_12_is_passed_over(version, monkeypatch, capsys):
    (library := CudaStandIn()).version = version
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    is_old = version < 12000
    assert (Cuda.load.__wrapped__() is None) == is_old
    assert ("is for CUDA 11.8; mixr needs 12.0" in capsys.readouterr().err) == is_old

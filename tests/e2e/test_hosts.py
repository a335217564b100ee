"""Code for hosts other than this one: AArch64 under qemu-user, and the objects of other systems."""

import ctypes
import platform
import random

import aarch64
import llvmlite.binding as llvm
import pytest
import test_cpu_schedules as schedules
from commands import pipe
from programs import Device, check

from mixr import targets
from mixr.backends.llvm import worker
from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.cpu.linker import Linker
from mixr.targets import processors


@pytest.fixture
def emulated(monkeypatch):
    """Make each program for an Arm target run its own objects under qemu."""
    if aarch64.MISSING_TOOLS or platform.system() != "Linux":
        pytest.skip(f"needs Linux, and {', '.join(aarch64.TOOLS)}")

    monkeypatch.setattr(targets, "find_missing_features", lambda target: [])
    monkeypatch.setattr("mixr.runtime.cpu.device.CpuDevice", aarch64.EmulatedDevice)


IMAGES = "-batchsize 2 -in_channels 24 -out_channels 24 -in_h 9 -in_w 11 -fil_h 3 -fil_w 3"


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "target, flags",
    [
        ("neondot", "-op gemm -t i8 -m 37 -n 45 -k 131"),
        ("neon", "-op gemm -t i8 -m 37 -n 45 -k 131 -transB"),
        ("neon", "-op gemm -t f32 -m 70 -n 51 -k 67 -transA"),
        ("neon", f"-t f16 {IMAGES} -padding_h 1"),
        ("neondot", f"-t i8 {IMAGES} -g 24 -in_layout nhwc"),
        ("neon", "-op attention -t bf16 -seq_len 45 -head_dim 24 -causal -return_lse"),
    ],
)
def test_arm_code_computes_generated_problems(target, flags, emulated):
    check(pipe(f"mixr-gen {flags}"), Device(target))


@pytest.mark.few(5)
@pytest.mark.quick(1)
@pytest.mark.seeds(2, 10)
@pytest.mark.parametrize("problem", schedules.PROBLEMS)
def test_arm_code_computes_random_problems(problem, seed, emulated):
    module = mlir.parse(problem(random.Random(f"arm {problem.__name__} {seed}")))
    (function,) = functions.entry_points(module)
    inputs = draw_arguments(function, seed)
    if seed % 4 in (1, 2):
        schedules.with_weights(function)
    check(mlir.text_of(module), Device(["neon", "neondot"][seed % 2]), inputs=inputs)


def test_the_emulator_traps_an_instruction_that_its_processor_lacks(emulated, monkeypatch):
    monkeypatch.setitem(aarch64.MODELS, "neondot", aarch64.MODELS["neon"])
    with pytest.raises(AssertionError, match="Illegal instruction"):
        check(schedules.product("i8"), Device("neondot"))


@pytest.mark.parametrize(
    "system, capabilities, has_dot",
    [("Linux", 1 << 20 | 0xFF, True), ("Linux", 0xFF, False), ("Darwin", 0, True)],
)
def test_dot_products_are_found_where_llvm_does_not_list_them(
    system, capabilities, has_dot, monkeypatch
):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"crc": True, "sve": False})
    monkeypatch.setattr(processors, "_read_hardware_capabilities", lambda: capabilities)
    monkeypatch.setattr(processors, "host_machine", processors.host_machine.__wrapped__)
    assert targets.find_missing_features(targets.CPUS["neon"]) == []
    assert targets.find_missing_features(targets.CPUS["neondot"]) == ["dotprod"] * (not has_dot)


SCALE = """
@table = private constant [2 x float] [float 1.5, float 2.25]
define float @scale(float %x, i64 %i) nounwind {
  %at = getelementptr float, ptr @table, i64 %i
  %factor = load float, ptr %at
  %y = fmul float %x, %factor
  %z = fadd float %y, 0.125
  ret float %z
}
"""
CALLER = """
define float @call(ptr %f) {{
  %y = call {convention} float %f(float 4.0, i64 1)
  ret float %y
}}
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
@pytest.mark.parametrize(
    "system, magic, prefix, convention",
    [
        ("pc-windows-msvc", b"\x7fELF", "", "win64cc"),
        ("apple-darwin23.0.0", b"\xcf\xfa\xed\xfe", "_", "ccc"),
    ],
)
def test_the_loader_takes_the_objects_of_other_systems(
    system, magic, prefix, convention, monkeypatch
):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(llvm, "get_process_triple", lambda: f"x86_64-{system}")
    code = worker._compile(SCALE, "cpu", ("x86_64", "x86-64", []), False)
    assert code.startswith(magic)
    linker = Linker()
    (scale,) = linker.link(code, [f"{prefix}scale"]).values()
    (call,) = linker.link(CALLER.format(convention=convention), ["call"]).values()
    assert ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p)(call)(scale) == 9.125

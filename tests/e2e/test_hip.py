"""AMD programs through the HIP runtime, on a stand-in that runs their LLVM IR on the host."""

import ctypes
import gc
import json
import re
import sys
from ctypes import CFUNCTYPE, c_int, c_uint, c_void_p

import numpy as np
import pytest
from amd_emulation import Emulated, build_library
from commands import pipe, refusal
from programs import Device, Graph, check
from test_amd_kernels import scaled_dot

import mixr
from mixr.dialects.migraphx import shaped
from mixr.dtypes import f32, i32, i64
from mixr.runtime.gpu import Cuda, Hip
from mixr.runtime.gpu.cuda import targets_for
from mixr.runtime.gpu.device import GpuDevice

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs Linux")
CHIPS = "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200"
HIP = Device("hip")


class StandIn:
    """Its C variables are read and set by name."""

    def __init__(self):
        self.library = ctypes.CDLL(build_library("hip_stand_in"))
        self.kernels, self.emulated = [], {}

        def count(pattern):
            return CFUNCTYPE(c_int, c_void_p)(
                lambda image: len(re.findall(pattern, self._kernel(image)._llvm.split("entry:")[0]))
            )

        self.callbacks = {
            "parameter_count": count("%argument"),
            "address_count": count("(?<!i64) %argument"),
            "run_kernel": CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint, c_uint)(self._run),
        }
        for name, callback in self.callbacks.items():
            c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, c_void_p).value

    def __getitem__(self, name):
        return c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        type = ctypes.c_char * 256 if "arch" in name else c_int
        type.in_dll(self.library, name).value = value.encode() if "arch" in name else value

    def _kernel(self, image):
        def loaded(
            kernel,
        ):  # The header has the size, so it is safe to read the rest once it agrees.
            return all(
                ctypes.string_at(image, n) == kernel.binary[:n] for n in (64, len(kernel.binary))
            )

        return next(filter(loaded, self.kernels))

    def _run(self, image, parameters, blocks, threads):
        return self.emulated[self._kernel(image)].launch(parameters, blocks, threads)


@pytest.fixture
def hip(monkeypatch):
    stand_in, made = StandIn(), GpuDevice.__init__

    def noting(device, binder, kernels, *others):
        stand_in.kernels += kernels
        stand_in.emulated |= {kernel: Emulated(kernel) for kernel in kernels}
        made(device, binder, kernels, *others)

    monkeypatch.setattr(GpuDevice, "__init__", noting)
    monkeypatch.setattr(Cuda, "load", lambda: None)
    monkeypatch.setenv("MIXR_HIP_LIBRARY", str(build_library("hip_stand_in")))
    for name, value in {"cards": 2, "device": 0, "failure": 0, "memory_left": 1 << 30}.items():
        stand_in[name] = value
    stand_in["arch"], stand_in["first_arch"] = "gfx90a:sramecc+:xnack-", ""
    Hip.load.cache_clear()
    yield stand_in
    Hip.load.cache_clear()


def dot(dtype, result=None, m=70, n=40, k=150, **settings):
    g = Graph()
    a, b = g.argument((m, k), dtype), g.argument((k, n), dtype)
    return g.text(g.quant_dot(a, b, dtype=result) if result else g.dot(a, b, **settings))


def aligned_dot_with_a_reduction():
    g = Graph()
    c = g.dot(g.argument((64, 192)), g.swap(g.argument((64, 192))))
    return g.text(c, g.reduce_sum(g.abs(c), axes=[0]), g.reduce_max(c, axes=[1]))


def convolution():
    g = Graph()
    x, w = g.argument((1, 8, 9, 7), strides=(504, 1, 56, 8)), g.argument((24, 8, 3, 3))
    return g.text(
        g.relu(g.convolution(x, w, padding=[1] * 4, stride=[1, 1], dilation=[1, 1], group=1))
    )


def attention(dtype, causal=False):
    g = Graph()
    q, k, v = (g.argument((1, n, 40), dtype) for n in (50, 150, 150))
    scores = g.dot(q, g.swap(k))
    scores = g.add(g.mul(scores, g.full(0.2, scores)), g.argument(shaped(scores).shape, dtype))
    if causal:
        key, row = (
            g.broadcast(g.literal(x, i32), (1, 50, 150))
            for x in (np.arange(150), np.arange(90, 140)[:, None])
        )
        scores = g.where(g.convert(g.greater(key, row), "i8"), g.full(-np.inf, scores), scores)
    return g.text(g.dot(g.softmax(scores, axis=2), v))


def one_op(kind, shape, dtype, **settings):
    g = Graph()
    return g.text(g.op(kind, g.argument(shape, dtype), **settings))


def elementwise():
    g = Graph()
    x = g.argument((5, 37), f32)
    results = g.tanh(x), g.erf(x), g.sigmoid(x), g.sqrt(g.abs(x))
    return g.text(
        *results, *(g.convert(x, to) for to in ("bf16", "f16", "f8E4M3FNUZ", "i8", "f64"))
    )


def gather():
    g = Graph()
    return g.text(g.gather(g.argument((30, 7), "i8"), g.argument([11], i64), axis=0))


FORMS = {
    "f16": lambda: dot("f16"),
    "bf16": lambda: dot("bf16"),
    "f32": lambda: dot("f32"),
    "tf32": lambda: dot("f32", precision="tf32"),
    "f64": lambda: dot("f64", m=20, k=50),
    "i8": lambda: dot("i8", i32),
    "e4m3": lambda: dot("f8E4M3FNUZ", f32),
    "e5m2": lambda: dot("f8E5M2FNUZ", f32),
    "ocp e4m3": lambda: dot("f8E4M3FN", f32),
    "ocp e5m2": lambda: dot("f8E5M2", f32, k=288),
    "mxfp4": lambda: scaled_dot(40, 48, 288),
    "aligned": lambda: dot("bf16", k=264),
    "reduced": aligned_dot_with_a_reduction,
    "convolution": convolution,
    "attention": lambda: attention("f16"),
    "causal": lambda: attention("bf16", causal=True),
    "f32 attention": lambda: attention("f32"),
    "softmax": lambda: one_op("softmax", (3, 1001), "f16", axis=1),
    "column sums": lambda: one_op("reduce_sum", (300, 20), "f64", axes=[0]),
    "transpose": lambda: one_op("transpose", (3, 24, 17), "f16", permutation=[0, 2, 1]),
    "resize": lambda: one_op("resize", (2, 9, 12), "f16", mode="cubic", scales=[1.0, 2.0, 1.5]),
    "elementwise": elementwise,
    "gather": gather,
}


@pytest.mark.few(38)
@pytest.mark.quick(5)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("form", FORMS)
def test_the_emitted_llvm_ir(form, chip, hip):
    hip["arch"] = chip
    assert check(FORMS[form](), HIP).target == chip


@pytest.mark.quick(1)
@pytest.mark.parametrize("chip", ["gfx908", "gfx1030", "gfx1151"])
def test_the_emitted_bf16_product_of_further_chips(chip, hip):
    hip["arch"] = chip
    assert check(dot("bf16"), HIP).target == chip


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "form, chip",
    [("aligned", "gfx950"), ("mxfp4", "gfx950"), ("ocp e5m2", "gfx950"), ("ocp e4m3", "gfx1200")],
)
def test_the_instructions_of_newer_chips(form, chip, hip):
    hip["arch"] = chip
    check(FORMS[form](), HIP)


def test_buffers_too_large_for_a_buffer_instruction(hip, monkeypatch):
    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr("mixr.backends.llvm.amdgpu.OUT_OF_RANGE", 1)
    assert "buffer_load" not in check(dot("f16"), HIP).kernels[0].assembly


def two_kernels():
    g = Graph()
    x = g.reduce_sum(g.argument((4, 50), f32), axes=[1])
    return g.text(g.softmax(g.reshape(x, 1, 4), axis=1), g.reduce_max(x, axes=[0]))


def test_auto_picks_the_card_and_leaves_the_thread_as_it_was(hip):
    hip["device"] = 1
    program = check(two_kernels(), Device("auto"))
    hip["device"] = 0
    program(np.ones((4, 50), np.float32))
    assert (program.target, program._device.name) == ("gfx90a", "Stand-in 1")
    assert (hip["device"], hip["capture_mode"]) == (0, 0)


def test_auto_passes_over_a_card_that_has_no_back_end(hip, capsys):
    hip["first_arch"] = "gfx90c"
    for target in "auto", "hip", "gfx90a":
        program = check(two_kernels(), Device(target))
        assert (program.target, program._device.name) == ("gfx90a", "Stand-in 1")
    with pytest.raises(mixr.Error, match="no back end for the Stand-in 0"):
        mixr.compile(two_kernels(), device=0)
    hip["arch"] = "gfx803"
    assert not capsys.readouterr().err and mixr.compile(two_kernels()).target == "cpu"
    assert "(gfx90c) or the Stand-in 1 (gfx803), so the target is cpu" in capsys.readouterr().err


def test_a_runtime_that_is_too_old_is_passed_over(hip, monkeypatch, capsys):
    monkeypatch.setenv("MIXR_HIP_LIBRARY", str(build_library("amd_lanes")))
    assert mixr.compile(two_kernels()).target == "cpu"
    assert "is older than ROCm 6" in capsys.readouterr().err


def test_later_runs_replay_a_graph_and_nothing_leaks(hip):
    gc.collect()
    before, program = hip["live_objects"], HIP.compile(two_kernels())
    replays, x = hip["replays"], np.zeros((4, 50), np.float32)
    assert [program(x + i)[1].item() for i in range(3)] == [0, 50, 100]
    assert hip["replays"] == replays + 2
    del program
    gc.collect()
    assert hip["live_objects"] == before


class OnDevice:
    """A tensor in the stand-in's memory, with the array interface that CuPy has on ROCm."""

    def __init__(self, array):
        self.address = Hip.load().allocate(array.nbytes)
        self.array = np.frombuffer(
            (ctypes.c_char * array.nbytes).from_address(self.address), array.dtype
        )
        self.array[:] = array.ravel()
        self.__cuda_array_interface__ = {
            "data": (self.address, False),
            "shape": array.shape,
            "typestr": array.dtype.str,
        }


def test_launch_on_device_tensors(hip):
    program = HIP.compile(one_op("relu", [300], "f32"))
    x, y = (OnDevice(np.arange(-150, 150, dtype=np.float32)) for _ in "xy")
    program.launch([x], [y])
    assert (y.array == x.array.clip(0)).all()
    with pytest.raises(mixr.Error, match="must be a tensor in GPU memory"):
        program.launch([x.array], [y])


def test_perf_and_a_saved_program(hip, tmp_path):
    (source := tmp_path / "relu.mlir").write_text(one_op("relu", [3000], "f32"))
    pipe(f"mixr compile {source} --target gfx90a:sramecc+:xnack- -o {tmp_path}/relu.mixr")
    (report,) = json.loads(pipe(f"mixr perf {tmp_path}/relu.mixr --repeats 1 --json"))["functions"]
    assert (report["microseconds"], report["peak_gbps"]) == pytest.approx((250, 1638.4))
    assert "v_max" in mixr.load(tmp_path / "relu.mixr").kernels[0].assembly


@pytest.mark.parametrize(
    "name, value, target, complaint",
    [
        ("cards", 0, "hip", "needs an AMD GPU with ROCm 6 or later, and none is here; use cpu"),
        ("arch", "gfx803", "hip", "or the Stand-in 1 (gfx803); use cpu"),
        ("memory_left", 100, "hip", "the GPU is out of memory: it has no room for"),
        ("failure", 700, "hip", "a kernel faulted on the GPU: an illegal memory access"),
    ],
)
def test_faults(name, value, target, complaint, hip):
    hip[name] = value
    assert complaint in refusal(f"mixr run - --target {target}", one_op("relu", [300], "f32"))


def test_code_for_another_chip_does_not_go_to_the_card(hip):
    with pytest.raises(mixr.Error, match="for gfx942, and no such GPU is here"):
        mixr.compile(one_op("relu", [3], "f32"), "gfx942")(np.ones(3, np.float32))


def test_a_library_that_cannot_be_loaded(hip, monkeypatch):
    monkeypatch.setenv("MIXR_HIP_LIBRARY", "/no/such/library.so")
    with pytest.raises(mixr.Error, match="MIXR_HIP_LIBRARY cannot be loaded"):
        HIP.compile(one_op("relu", [3], "f32"))


def test_the_targets_that_each_nvidia_card_runs():
    later = [targets_for(card) for card in ((8, 0), (8, 6), (8, 9), (10, 0), (12, 0))]
    assert later == [("sm_80", "sm_75")] * 5
    assert (targets_for((7, 0)), targets_for((7, 5))) == ((), ("sm_75",))
    assert targets_for((9, 0)) == ("sm_90a", "sm_80", "sm_75")

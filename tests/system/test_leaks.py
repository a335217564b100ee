"""Calls and compiles give back what they take, on the host and on the card."""

import ctypes
import gc
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from programs import CARDS, CPU, Graph

from mixr.backends import machine_code
from mixr.dtypes import f32
from mixr.runtime.gpu.driver import Driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Heap(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


on_hardware = pytest.mark.parametrize("device", [CPU, *CARDS[:1]], ids=str)
MAKERS = (
    "Malloc ModuleLoadData LibraryLoadData StreamCreate GraphInstantiateWithFlags StreamEndCapture"
)
RELEASERS = "Free ModuleUnload LibraryUnload StreamDestroy GraphExecDestroy GraphDestroy"
driver_calls = Counter()


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    """Other tests use the card at the same time, so its free memory says nothing."""
    call = Driver.call
    monkeypatch.setattr(
        Driver,
        "call",
        lambda self, name, *rest: driver_calls.update([name]) or call(self, name, *rest),
    )


def held():
    """Bytes that malloc has given out, Python's objects, mappings, open files, and the card's objects."""
    sys._clear_type_cache()  # It keeps up to 4096 names of attributes alive.
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    figures, maps = mallinfo().figures, Path("/proc/self/maps").read_text().count("\n")
    made, released = (sum(map(driver_calls.__getitem__, x.split())) for x in (MAKERS, RELEASERS))
    files = len(os.listdir("/proc/self/fd"))
    return np.array(
        [figures[4] + figures[7], sys.getallocatedblocks(), maps, files, made - released]
    )


def compile_workers():
    """The resident bytes of each."""
    processes = (worker.process.pid for worker in machine_code._idle)
    return {pid: 4096 * int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes}


def two_kernels(factor):
    g = Graph()
    x = g.argument((8, 8), f32)
    return g.text(g.mul(x, g.full(factor / 8, x)), g.reduce_sum(x, axes=[0]))


@on_hardware
def test_ten_thousand_calls(device):
    program, x = device.compile(two_kernels(1)), np.ones((8, 8), np.float32)
    before = [program(x) for _ in range(3)] and held()
    for _ in range(10_000):
        y, _ = program(x)
    assert (y == 1 / 8).all() and (held() - before <= [40_000, 500, 2, 0, 0]).all()


@on_hardware
def test_two_hundred_compiles(device, monkeypatch):
    # pathlib interns each cache entry's name, and early releases of Python 3.12 never free those.
    monkeypatch.setattr(sys, "intern", lambda text: text)

    def use(factor):
        y, _ = device.compile(two_kernels(factor))(np.ones((8, 8), np.float32))
        assert (y == factor / 8).all()

    before = [use(factor) for factor in range(10)] and held()
    earlier = compile_workers()
    for factor in range(10, 210):
        use(factor)
    workers = compile_workers()
    assert (held() - before <= [200 * 1000, 150, 20, 8, 0]).all()
    assert all(workers[each] - earlier[each] < 8 << 20 for each in earlier)

"""Calls and compiles give back what they take, on the host and on the card."""

import ctypes
import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from programs import Device, Graph

from mixr.dtypes import f32

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Heap(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return Device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


def held():
    """Bytes that malloc has given out, Python's objects, mappings, open files and threads."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    figures, maps = mallinfo().figures, Path("/proc/self/maps").read_text().count("\n")
    files = len(os.listdir("/proc/self/fd"))
    return np.array(
        [figures[4] + figures[7], sys.getallocatedblocks(), maps, files, threading.active_count()]
    )


def two_kernels(factor):
    g = Graph()
    x = g.argument((8, 8), f32)
    return g.text(g.mul(g.softmax(g.softmax(x, axis=0), axis=1), g.full(factor, x)))


def test_ten_thousand_calls(device):
    program, x = device.compile(two_kernels(1)), np.ones((8, 8), np.float32)
    before = [program(x) for _ in range(3)] and held()
    for _ in range(10_000):
        (y,) = program(x)
    assert (y == 1 / 8).all() and (held() - before <= [40_000, 500, 2, 0, 0]).all()


def test_two_hundred_compiles(device):
    def use(factor):
        (y,) = device.compile(two_kernels(factor))(np.ones((8, 8), np.float32))
        assert (y == factor / 8).all()

    before = [use(factor) for factor in range(10)] and held()
    for factor in range(10, 210):
        use(factor)
    print(held() - before)
    assert (held() - before <= [200 * 2000, 200 * 10, 20, 8, 0]).all()

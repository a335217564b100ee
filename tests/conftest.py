"""These fixtures serve all tests. selection.py chooses which cases run."""

import gc
import os
import re
import zlib

import pytest
from programs import CARDS, CPU, SIMULATORS

from mixr import targets
from mixr.backends import codegen
from mixr.backends.simulator import shared_memory
from mixr.compiler import lowering
from mixr.compiler.api import resolve_target
from mixr.schedules.gpu.tma.tile_scheduler import TileScheduler

pytest_plugins = ["selection"]


def pytest_collection_finish():
    """PyTorch and the collected cases are most of a worker's objects. Later collections skip them."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["MIXR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def compile_a_sample(request, monkeypatch):
    """A simulated program needs no LLVM. One test in four runs it anyway, and all do with --full."""
    checksum = zlib.adler32(request.node.nodeid.encode())
    if checksum % 4 == 0 or request.config.getoption("--full"):
        monkeypatch.setattr(lowering, "defer_kernels", codegen.compile_kernels)


@pytest.fixture(autouse=True)
def no_lapped_waits(request, monkeypatch):
    """Only stored IR may have a wait that can hang a card. The simulator just notes one."""

    def fail():
        raise shared_memory.Fault(
            "completes a phase while a warp may still wait for the one before"
        )

    if not re.search("released|lapped", request.node.nodeid):
        monkeypatch.setattr(shared_memory, "report_lapped_wait", fail)


@pytest.fixture
def multiprocessors(device, monkeypatch):
    """Return how many the device has. A simulated chip gets four, which a small problem overflows."""
    if device.simulate:
        chip = targets.GPUS[device.target].with_multiprocessors(4)
        monkeypatch.setitem(targets.GPUS, chip.name, chip)
    return 4 if device.target == "cpu" else resolve_target(device.target).multiprocessors


@pytest.fixture
def tile_loops(monkeypatch):
    """Return a set that says how Hopper's blocks get their tiles: "one", "in turn" or "table"."""
    found, each_tile = set(), TileScheduler.each_tile

    def watched(scheduler):
        order = "table" if scheduler._tables else "in turn"
        found.add(order if scheduler.is_persistent else "one")
        return each_tile(scheduler)

    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(TileScheduler, "each_tile", watched)
    return found


@pytest.fixture(params=[CPU, *SIMULATORS, *CARDS], ids=str)
def device(request):
    return request.param


@pytest.fixture
def no_compiler(monkeypatch):
    """Once this is called, a compile fails the test."""
    return lambda: monkeypatch.setattr(
        "mixr.backends.codegen.run_llvm", lambda *_: pytest.fail("it compiled")
    )


@pytest.fixture
def gpu():
    return CARDS[-1] if CARDS else pytest.skip("needs a GPU")

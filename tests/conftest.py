import os
import zlib
from dataclasses import replace

import pytest
from programs import Device

from mixr import targets
from mixr.compiler import lowering
from mixr.runtime.gpu import find_card
from mixr.schedules.gpu.tma.tile_scheduler import Work

CPU = Device("cpu")
SIMULATORS = [Device(name, simulate=True) for name in targets.GPUS]
CARDS = [Device(name) for name, chip in targets.GPUS.items() if find_card(chip)]
IN_TURN = "sm_80", "gfx90a", "gfx942", "gfx1100", "sm_80", "gfx950", "gfx1100", "gfx1200"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every seed, and every simulated chip")
    parser.addoption("--devices", help="such as gfx942,sm_80 to simulate those, or cpu, or gpu")


def pytest_collection_modifyitems(config, items):
    """Unless the flags say otherwise, each test is simulated for sm_90a, and half for another chip."""
    asked = config.getoption("--devices")

    def wanted(item):
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if not device:
            return not asked or ("gpu" in asked.split(",") and "gpu" in item.fixturenames)
        if asked:
            return (device.target if device.simulate else str(device)[:3]) in asked.split(",")
        turn = zlib.crc32(item.nodeid.replace(str(device), "").encode())
        chips = "sm_90a", *IN_TURN[turn % (2 * len(IN_TURN)) :][:1]
        if item.get_closest_marker("sampled") and turn % 3:
            chips = ()
        return not device.simulate or device.target in chips or config.getoption("--full")

    if asked == "gpu" and not CARDS:
        raise pytest.UsageError("there is no GPU here that mixr has a back end for")
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_generate_tests(metafunc):
    """`@pytest.mark.seeds(quick, full)` runs a test for that many values of `seed`."""
    if mark := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(mark.args[metafunc.config.getoption("--full")]))


def pytest_configure(config):
    config.addinivalue_line("markers", "seeds(quick, full): how many seeds a property test takes")
    config.addinivalue_line("markers", "sampled: only --full simulates more than a third of it")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["MIXR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def compile_a_sample(request, monkeypatch):
    """A simulated program needs no LLVM. One test in four runs it anyway, and all do with --full."""
    turn = zlib.adler32(request.node.nodeid.encode())
    if turn % 4 == 0 or request.config.getoption("--full"):
        monkeypatch.setattr(lowering, "defer_kernels", lowering.compile_kernels)


@pytest.fixture
def multiprocessors(device, monkeypatch):
    """Return how many the device has. A simulated chip gets four, which a small problem overflows."""
    if device.simulate:
        chip = replace(targets.GPUS[device.target], groups=(4,))
        monkeypatch.setitem(targets.GPUS, chip.name, chip)
    return 4 if device.target == "cpu" else targets.GPUS[device.target].multiprocessors


@pytest.fixture
def tile_loops(monkeypatch):
    """Return a set that says how Hopper's blocks get their tiles: "one", "in turn" or "dealt"."""
    found, each_tile = set(), Work.each_tile

    def watched(work):
        found.add("one" if not work.loops else "dealt" if work._dealt else "in turn")
        return each_tile(work)

    monkeypatch.setenv("MIXR_CACHE", "")
    monkeypatch.setattr(Work, "each_tile", watched)
    return found


@pytest.fixture(params=[CPU, *SIMULATORS, *CARDS], ids=str)
def device(request):
    return request.param


@pytest.fixture
def gpu():
    return CARDS[-1] if CARDS else pytest.skip("needs a GPU")

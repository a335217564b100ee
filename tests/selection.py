"""This plug-in of pytest chooses the cases that a run takes. docs/testing.md has the rules.

Every choice comes from a checksum of the case's id, so it is the same in each run and worker.
"""

import re
import zlib
from collections import defaultdict

import pytest
from programs import CARDS, SIMULATORS

from mixr import targets

SECOND_CHIPS = "sm_80", "gfx90a", "gfx942", "gfx1100", "sm_80", "gfx950", "gfx1100", "gfx1200"
"""Half of the simulated cases take one of these, besides sm_90a."""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every seed, and every simulated chip")
    parser.addoption("--devices", help="such as gfx942,sm_80 to simulate those, or cpu, or gpu")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Return the cores that this process may use. xdist would count all of the machine's."""
    return targets.count_cores()


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("seeds"):
        default, full = mark.args
        metafunc.parametrize(
            "seed", range(full if metafunc.config.getoption("--full") else default)
        )


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` reads them.
def pytest_collection_modifyitems(config, items):
    asked = config.getoption("--devices")
    if asked == "gpu" and not CARDS:
        raise pytest.UsageError("there is no GPU here that mixr has a back end for")
    known = ["cpu", "gpu", *(device.target for device in SIMULATORS)]
    if unknown := [name for name in (asked.split(",") if asked else ()) if name not in known]:
        raise pytest.UsageError(f"--devices takes {', '.join(known)}, and not {unknown[0]}")
    kept, dropped = [], []
    for item in items:
        if asked:
            is_kept = runs_on(item, asked.split(","))
        else:
            is_kept = config.getoption("--full") or runs_by_default(item)
        (kept if is_kept else dropped).append(item)
    if not asked and not config.getoption("--full"):
        spare = find_spare_cases(kept)
        dropped += [item for item in kept if item in spare]
        kept = [item for item in kept if item not in spare]
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
    mark_slow_cases(items)


def get_device(item):
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


def runs_on(item, names):
    """Return whether a case runs on one of the devices that `--devices` names."""
    device = get_device(item)
    if device is None:
        return "gpu" in names and "gpu" in item.fixturenames
    if device.simulate or device.target == "cpu":
        return device.target in names
    return "gpu" in names


def runs_by_default(item):
    """Return whether a case runs without `--full`. One for a real device always does."""
    device = get_device(item)
    if device and not device.simulate:
        return True
    checksum = zlib.crc32(item.nodeid.replace(str(device), "").encode())
    if item.get_closest_marker("sampled") and checksum % 3 != 0:
        return False
    if device is None:
        return True
    choices = [*SECOND_CHIPS, *(None for _ in SECOND_CHIPS)]
    return device.target in ("sm_90a", choices[checksum % len(choices)])


def find_spare_cases(items):
    """Return all but a few cases of each test that is marked `few`."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("few"):
            grids[item.path, item.originalname].append(item)
    chosen = (choose_varied_cases(x, *x[0].get_closest_marker("few").args) for x in grids.values())
    return {case for cases in grids.values() for case in cases}.difference(*chosen)


def mark_slow_cases(items):
    """Mark the system tests as slow, and all but a few cases of each test that is marked `quick`."""
    grids = defaultdict(list)
    for item in items:
        if item.path.parent.name == "system":
            item.add_marker("slow")
        elif item.get_closest_marker("quick") and not item.get_closest_marker("slow"):
            grids[item.path, item.originalname].append(item)
    for cases in grids.values():
        (count,) = cases[0].get_closest_marker("quick").args
        for case in set(cases) - choose_varied_cases(cases, count):
            case.add_marker("slow")


def choose_varied_cases(cases, count):
    """Choose cases one by one, each with the most parameter values that no earlier one has."""
    shuffled = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    unseen = {case: set(enumerate(re.split(r"[][-]", case.name))) for case in shuffled}
    chosen = set()
    while unseen and len(chosen) < count:
        chosen.add(best := max(unseen, key=lambda case: len(unseen[case])))
        seen = unseen.pop(best)
        for values in unseen.values():
            values -= seen
    return chosen

import os

import pytest
from programs import Device

from mixr import targets
from mixr.runtime.program import card_for

CPU = Device("cpu")
SIMULATOR = Device("sm_90a", simulate=True)
GPU = Device("sm_90a")
HAS_GPU = card_for(targets.SM90) is not None


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every seed of the property tests")


def pytest_generate_tests(metafunc):
    """`@pytest.mark.seeds(quick, full)` runs a test for that many values of `seed`."""
    if mark := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(mark.args[metafunc.config.getoption("--full")]))


def pytest_configure(config):
    config.addinivalue_line("markers", "seeds(quick, full): how many seeds a property test takes")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["MIXR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=[CPU, SIMULATOR, *[GPU] * HAS_GPU], ids=str)
def device(request):
    return request.param


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs an sm_90a GPU")
    return GPU

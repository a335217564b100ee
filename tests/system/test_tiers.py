"""Each case is in exactly one of the two tiers."""

import re
import sys

from programs import ROOT, shell

TESTS = """
import pytest

@pytest.mark.quick(3)
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "chwn"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_grid(layout, size): pass

@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_sizes(size): pass

def test_plain(): pass
"""


def test_the_tiers_share_out_the_cases(tmp_path):
    (tmp_path / "system").mkdir()
    (tmp_path / "system/test_system.py").write_text("def test_signal(): pass")
    (tmp_path / "test_others.py").write_text(TESTS)

    def collect(tier):
        flags = f"-c {ROOT}/pyproject.toml -p no:cacheprovider -p selection --collect-only -q"
        command = f"PYTHONPATH={ROOT}/tests {sys.executable} -m pytest {flags} -m '{tier}' ."
        done = shell(command, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return set(re.findall(r"::test_(.*)", done.stdout))

    quick, slow = collect("not slow"), collect("slow")
    assert quick.isdisjoint(slow) and len(quick | slow) == 14
    assert {"plain", "sizes[1]", "sizes[3]"} <= quick and {"signal", "sizes[2]"} <= slow
    sizes, layouts = zip(*re.findall(r"grid\[(\d)-(\w+)\]", " ".join(quick)))
    assert sorted(sizes) == ["1", "2", "3"] and sorted(layouts) == ["chwn", "nchw", "nhwc"]

"""Imports point one way."""

import ast
import subprocess
import sys

import pytest
from programs import ROOT

from mixr.transforms import pipelines

LAYERS = [
    "support",
    "dtypes",
    "algebra targets records plugins",
    "dialects",
    "reference schedules backends extend",
    "frontend",
    "transforms",
    "runtime",
    "compiler",
    "verification onnx_backend pytorch",
    "tuning distributed",
    "tools",
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts.split()}
PARTS = sorted(
    {
        path.relative_to(ROOT / "mixr").parts[0].removesuffix(".py")
        for path in ROOT.glob("mixr/**/*.py")
    }
    - {"__init__"}
)


def imports(part):
    """The dotted names that a part imports, at the top of its files or inside functions."""
    names = set()
    for path in [*ROOT.glob(f"mixr/{part}/**/*.py"), *ROOT.glob(f"mixr/{part}.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
    return names


def parts_used_by(part):
    return {name.split(".")[1] for name in imports(part) if name.startswith("mixr.")} - {part}


@pytest.mark.quick(7)
@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_lower_ones(part):
    assert part in HEIGHT, "give it a layer"
    assert [used for used in parts_used_by(part) if HEIGHT.get(used, -1) >= HEIGHT[part]] == []


def test_the_reference_cannot_share_a_mistake_of_the_lowering():
    assert parts_used_by("reference") <= {"dialects", "dtypes", "support"}


def test_the_algebra_needs_no_xdsl():
    assert [name for name in imports("algebra") if name.startswith("xdsl")] == []


def test_the_early_stages_of_a_pipe_load_nothing_slow():
    code = "import sys; from mixr.tools.rocmlir import opt, gen, driver; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"llvmlite", "ml_dtypes", "onnx", "mixr.schedules.gpu"} & set(loaded)


def test_reading_and_printing_loads_no_pass_and_no_numpy():
    code = "import sys; from mixr.tools.rocmlir import opt; opt.main(['examples/attention.mlir'])"
    code += "; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "migraphx.dot" in loaded and not {"numpy", "mixr.transforms.fuse"} & set(loaded)


@pytest.mark.parametrize("name", pipelines.PASSES)
def test_a_pass_is_listed_under_its_own_name(name):
    assert pipelines.find_pass(name).name == name

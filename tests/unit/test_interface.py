"""The public names and flags. A release's stay in every later one, so these lists only grow."""

import inspect
import re
from functools import cache

import pytest
from programs import ROOT, shell

import mixr
import mixr.onnx_backend

SIGNATURES = {
    "compile": "source, target='auto', function=None, shapes=None, precision=None, simulate=False, "
    "*, keep=(), passes=(), dims=None, device=None, threads=None, calibration=None, max_error=None",
    "load": "path, *, simulate=False, device=None, threads=None",
    "load_plugin": "path",
    "verify": "source, inputs=None, *, target='auto', function=None, shapes=None, precision=None, "
    "simulate=False, seed=0, atol=None, rtol=None, rms=None, expected=None, against=(), keep=(), "
    "passes=(), dims=None, kernel=None, kernel_device=None, calibration=None, max_error=None",
}
MEMBERS = (
    "infer_outputs input_names inputs kernels launch output_names outputs quantization run save"
)
MEMBERS += " session target workspace_bytes"
COMMON = "target function inputs fill0 fill1 input-dim precision fp16 bf16 tf32 seed perf-config tuning json"
COMMON += " int8 fp8 int4 calibration max-error keep load passes dim"
FLAGS = {
    "run": "simulate outputs save-inputs",
    "verify": "simulate html atol rtol rms expected against reduce jobs timeout scheduler "
    "save-inputs save-reference",
    "explain": "html ir",
    "perf": "simulate html repeats",
    "tune": "candidates timeout jobs again scheduler",
    "compile": "o",
}
TOOLS = "mixr-opt", "mixr-gen", "mixr-driver", "mixr-runner"


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters(name):
    signature = inspect.signature(getattr(mixr, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


def test_only_documented_names_are_public():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert sorted(mixr.__all__) == sorted(["Error", "Program", *SIGNATURES])
    assert [name for name in dir(mixr.Program) if name[0] != "_"] == MEMBERS.split()
    assert mixr.onnx_backend.__all__ == [
        "is_compatible",
        "prepare",
        "run_model",
        "run_node",
        "supports_device",
    ]
    assert all(f"mixr.{name}" in manual for name in mixr.__all__)
    assert all(f"program.{name}" in manual for name in MEMBERS.split())


@cache
def help_of(command):
    done = shell(f"{command} --help && {command} --version")
    assert done.returncode == 0 and done.stdout.endswith(f"\nmixr {mixr.__version__}\n")
    return set(re.findall(r"(?<![\w-])--?([\w-]+)", done.stdout))


@pytest.mark.parametrize("action", FLAGS)
def test_a_command_keeps_its_flags(action):
    assert set(f"{COMMON} {FLAGS[action]}".split()) <= help_of(f"mixr {action}")


@pytest.mark.parametrize(
    "pages, commands",
    [
        ("commands verifying tuning fleets", [f"mixr {action}" for action in FLAGS]),
        ("rocmlir", TOOLS),
    ],
)
def test_each_flag_in_the_manuals_tables_exists(pages, commands):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages.split())
    cells = " ".join(re.findall(r"(?m)^\| (`-.*?) \| ", text))
    listed = set(re.findall(r"`--?([\w-]+)(?=[ `=])", cells))
    assert len(listed) > 20 and listed - set().union(*map(help_of, commands)) == set()

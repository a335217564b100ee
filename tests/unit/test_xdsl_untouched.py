"""Importing and using mixr changes nothing in xDSL for other code in the process."""

import subprocess
import sys

import pytest
from programs import ROOT

SCRIPT = """
import importlib, pkgutil, sys
from xdsl.ir import OpTraits
from xdsl.irdl import OpDef

for name in sys.argv[1:]:
    importlib.import_module(name)


def describe(value):
    if isinstance(value, OpTraits):
        return value.traits
    if isinstance(value, OpDef):
        return {name: describe(field) for name, field in vars(value).items()}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | set):
        return type(value)(value)
    return id(value)


def take_snapshot():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "xdsl":
            for key, value in list(vars(module).items()):
                found[name, key] = describe(value)
                is_ours = getattr(value, "__module__", None) == name
                if is_ours and isinstance(value, type):
                    found |= {(name, key, k): describe(v) for k, v in list(vars(value).items())}
                    if hasattr(value, "get_irdl_definition") and "get_irdl_definition" in vars(value):
                        found[name, key, "definition"] = describe(value.get_irdl_definition())
                elif type(value).__name__ == "Dialect":
                    found[name, key, "members"] = [*value.operations, *value.attributes]
    return found


def list_changes(before, after):
    keys = before.keys() | after.keys()
    # Python itself caches these in a class or a module.
    keys = (k for k in keys if k[-1] not in ("__annotations__", "__slotnames__", "__warningregistry__"))
    return sorted(k for k in keys if before.get(k) != after.get(k))


take_snapshot()  # Traits are built on first use, which may import further modules.
before = take_snapshot()

import mixr

for module in pkgutil.walk_packages(mixr.__path__, "mixr."):
    importlib.import_module(module.name)
assert mixr.verify("examples/reshape.mlir", target="cpu", passes="canonicalize,cse")
mixr.compile("examples/reshape.mlir", "sm_80", simulate=True)

if sys.argv[1:]:
    assert list_changes(before, after := take_snapshot()) == [], list_changes(before, after)
    sys.modules["xdsl.printer"].Printer.print_op = None
    assert list_changes(before, take_snapshot()) == [("xdsl.printer", "Printer", "print_op")]
else:
    print(*(name for name in sys.modules if name.startswith("xdsl")))
"""


def run_script(*modules):
    command = [sys.executable, "-c", SCRIPT, *modules]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_no_class_trait_or_global_of_xdsl_changes():
    """The first run finds the modules of xDSL that mixr uses, and the second watches them."""
    modules = run_script().split()
    assert "xdsl.dialects.func" in modules
    run_script(*modules)

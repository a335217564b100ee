"""Scheduled IR that was edited by hand is refused with its line, or else it compiles and runs.

CPU kernels are compiled but not run, since nothing checks their accesses.
"""

import gzip
import re
from functools import cache
from random import Random

import numpy as np
import pytest
from programs import ROOT

import mixr
from mixr import targets
from mixr.compiler.lowering import compile_function
from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments

FILES = sorted(path.name for path in (ROOT / "tests/stored/e213fc6/scheduled").iterdir())
SMALL_FILES = [name for name in FILES if not re.match("weights|elementwise|.*attention", name)]
NUMBERS = [-1, 0, 1, 2, 3, 7, 16, 64, 128, 300]
"""None is large, so that no loop runs for long."""
TYPES = "i1", "i8", "i16", "i32", "i64", "ui32", "index", "f16", "bf16", "f32", "f64", "f8E5M2"
PATTERNS = {
    "value": r"%\d+",
    "number": r"(?<![\w%.#^+-])\d+(?![\d.e])|(?<=<)\d+",
    "type": r"(?<![a-w\d])(?:[if]\d+)\b",
    "op": r"\b(?:simt|arith|math|host|vector)\.\w+",
    "setting": r"\b\w+ = (?:\[[^\]]*\]|[\w@\"]+),? ?",
}


@cache
def read_lines(name):
    text = gzip.decompress((ROOT / "tests/stored/e213fc6/scheduled" / name).read_bytes()).decode()
    return mlir.text_of(mlir.parse(text)).splitlines(keepends=True)


def edit(lines, random):
    """Change one thing on one line. Each kind of op is as likely as any other to be the one."""
    kinds = {}
    for i, line in enumerate(lines):
        kinds.setdefault(tuple(re.findall(r"[a-z]+\.\w+", line)[:1]), []).append(i)
    at = random.choice(random.choice(list(kinds.values())))
    line, kind = lines[at], random.choice([*PATTERNS, "number", "number", "value", "line"])
    found = list(re.finditer(PATTERNS[kind], line)) if kind != "line" else []
    if not found:
        return [*lines[:at], *random.choice([[], [line, line]]), *lines[at + 1 :]]
    old = random.choice(found)
    others = re.findall(PATTERNS[kind], "".join(lines[max(at - 25, 0) : at + 1]))
    new = str(random.choice({"number": NUMBERS, "type": TYPES, "setting": [""]}.get(kind, others)))
    if kind == "type" and random.random() < 0.5:  # Everywhere, so that the types still agree.
        return [re.sub(rf"(?<![a-w\d]){old[0]}\b", new, each) for each in lines]
    return [*lines[:at], line[: old.start()] + new + line[old.end() :], *lines[at + 1 :]]


def is_accepted(name, seed):
    text, target = "".join(edit(read_lines(name), Random(seed))), name.split(".")[1]
    try:
        module = mlir.parse(text, "edited.mlir")
        (function,) = functions.entry_points(module)
        program = compile_function(function, targets.get_target(target), simulate=True)
        if target in targets.GPUS:
            with np.errstate(all="ignore"):
                program(*draw_arguments(function, count=len(function.args)))
        assert all(kernel.binary for kernel in program.kernels)
    except mixr.Error as error:
        assert re.match(r"edited\.mlir:\d+", str(error)), error
        assert "LLVM could not" not in str(error), error
        return False
    return True


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", SMALL_FILES)
def test_an_edit_is_refused_with_its_line_or_runs(name, request):
    count = 200 if request.config.getoption("--full") else 12
    assert not all([is_accepted(name, seed) for seed in range(count)])

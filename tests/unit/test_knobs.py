"""The manual lists every knob, with its former name."""

import re

import problems
from programs import ROOT, Graph

from mixr import targets
from mixr.dialects import functions
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dtypes import f32
from mixr.frontend import mlir
from mixr.schedules.common.space import FORMER_KNOB_NAMES, KINDS
from mixr.transforms.lower import choices
from mixr.tuning.tunable_kernels import KernelSequence

PROBLEMS = [
    problems.gemm(64, 64, 64),
    problems.attention(1, 1, 32, 32),
    problems.resize((1, 1, 32, 32), f32, "linear", 2.0),
    problems.softmax(4, 4096),
    problems.softmax(64, 4),
    problems.softmax(65536, 21),
]


def list_texts():
    yield from (problem.text for problem in PROBLEMS)
    for kind in "topk", "prefix_scan_sum", "scatter_add":
        g = Graph()
        x, indices = g.argument((8, 64)), g.argument((8, 64), "si64")
        operands = (x, indices, x) if kind == "scatter_add" else (x,)
        yield g.text(g.op(kind, *operands, axis=1, k=3))
    g = Graph()
    rows, columns = g.argument((20, 1, 64), f32), g.argument((1, 40, 64), f32)
    terms = g.mul(*(g.broadcast(x, (20, 40, 64)) for x in (rows, columns)))
    yield g.text(g.reduce_sum(terms, axes=[2]))


def read_manual(kind):
    """Return each knob of a kind, with the set of its former names."""
    section = (ROOT / "docs/tuning.md").read_text().split(f"### `{kind}`")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return {knob: set(re.findall(r"`(\w+)`", former)) for knob, former in rows}


def test_the_manual_has_each_knob_and_each_former_name():
    found = {kind: {} for kind in KINDS}
    for text in list_texts():
        (function,) = functions.entry_points(mlir.parse(text))
        for device, name in ("gpu", "sm_90a"), ("gpu", "gfx90a"), ("cpu", "avx2"):
            (kernel,) = KernelSequence(function, targets.get_target(name)).kernels
            default = next(choices.list_candidates(kernel_spec.read(kernel.op), kernel.target))
            renames = FORMER_KNOB_NAMES.get((device, kernel.op.kind), {}).items()
            for knob in default.knobs:
                former = {old for old, new in renames if new == knob}
                found[kernel.op.kind].setdefault(knob, set()).update(former)
    assert found == {kind: read_manual(kind) for kind in KINDS}

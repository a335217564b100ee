"""The tests share these ways to state a program, and to check it against the reference."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import mixr
from mixr import targets
from mixr.dialects import functions
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, f16
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder
from mixr.reference.inputs import draw_arguments
from mixr.runtime.gpu import find_card
from mixr.schedules.common.space import parse_perf_configs
from mixr.targets.chips import SMALLER_RDNA3
from mixr.verification.reference_run import ReferenceRun

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Device:
    """A device is the CPU, a card, or the simulator of a chip."""

    target: str
    simulate: bool = False

    def __str__(self):
        if self.target == "cpu":
            return "cpu"
        return f"{'simulated' if self.simulate else 'gpu'}_{self.target}"

    def compile(self, source, **options):
        return mixr.compile(source, self.target, simulate=self.simulate, **options)


CPU = Device("cpu")
SIMULATORS = [
    Device(x.name, simulate=True) for x in targets.GPUS.values() if x not in SMALLER_RDNA3
]
"""The smaller chips of RDNA 3 have the instructions of gfx1100, so only test_chips.py takes them."""
CARDS = [Device(name) for name, chip in targets.GPUS.items() if find_card(chip)]
CARDS = [card for card in CARDS if card.target != "sm_75"] or CARDS
"""On a later card, only test_chips.py runs the code for sm_75."""


class Graph(GraphBuilder):
    """`g.add(a, b)` is the op of that name."""

    def __getattr__(self, kind):
        return lambda *operands, **settings: self.op(kind, *operands, **settings)

    def argument(self, shape, dtype=f16, strides=None):
        return super().argument(shape, DTYPES.get(dtype, dtype), strides)

    def convert(self, x, dtype):
        return self.op("convert", x, dtype=DTYPES.get(dtype, dtype))

    def full(self, value, like):
        return self.broadcast(self.literal(value, shaped(like).dtype), shaped(like).shape)

    def swap(self, x):
        rank = shaped(x).rank
        return self.transpose(x, *range(rank - 2), rank - 1, rank - 2)

    def text(self, *results):
        return mlir.text_of(self.module("test", results))


def check(text, device, kernels=None, inputs=None, seed=0, graph=None):
    """Compile a module, compare each result with the reference, and return the program.

    For lowered IR, `graph` is the text that the reference evaluates. `kernels` counts the kernel ops,
    of which a split one has several launches.
    """
    program = device.compile(text)
    (function,) = functions.entry_points(mlir.parse(graph or text))
    inputs = draw_arguments(function, seed) if inputs is None else inputs
    for verdict in ReferenceRun.for_program(program, function, inputs).check(program):
        assert verdict.passed, f"{verdict}\n{text[:6000]}"
    assert kernels in (None, len(program._plan.launch_groups)), [
        kernel.name for kernel in program.kernels
    ]
    return program


def multiplies_matrices(program):
    """Return whether any launch of its first kernel op uses the tensor or matrix cores."""
    launches = program.kernels[: len(program._plan.launch_groups[0])]
    return any(re.search(r"wgmma|mma\.sync|v_mfma|v_wmma", each.assembly) for each in launches)


def knobs(program):
    """Return the knobs of its first kernel's schedule."""
    return parse_perf_configs(program._plan.launches[0].config)[0].knobs


def shell(command, text=None, cwd=ROOT):
    """Run a command line with mixr's commands on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        input=text or "",
        cwd=cwd,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )

"""Hand edits of `kernel`, `simt` and `host` IR, most of which still parse.

What the verifiers accept must reach LLVM text, and run in the simulator, with no other exception
than a `mixr.Error`.
"""

import re
from functools import cache

import numpy as np
from commands import pipe
from programs import ROOT

import mixr
from fuzz.common import SMALL, WILD
from mixr.runtime.program import plan_of

GRAPHS = ROOT / "tests" / "stored" / "e213fc6" / "graphs"
FUSED = "attention convolution cubic_resize gemm gemm_gemm indexing nibbles reduced_gemm softmax"
SCHEDULED = "gemm sm_90a", "softmax sm_80", "transpose avx2", "int8_gemm gfx1100", "nibbles gfx942"
TARGETS = "sm_90a", "sm_80", "gfx942", "avx2"
KINDS_OF_TOKEN = (
    r"(?<![\w%.])\d+\b",
    r"%\w+",
    r"\b(?:arith|math|kernel|simt|host)\.\w+",
    r"(?<![a-wyz])[if]\d+\b",
    r"(?<![\w%.#@!])[a-z_]+\d?\b(?![.<])",
)
"""A number, a value, an op, an element type, or a word such as an axis or a keyword."""


@cache
def lower(source):
    graph, *target = source.split()
    flags = f"-c -arch {target[0]}" if target else "-kernel-pipeline highlevel"
    return pipe(f"mixr-driver {flags} {GRAPHS / graph}.mlir")


def edit(text, random, numbers):
    """Change the lowered part of a module, which comes before its reference."""
    end = re.search(r"func\.func @\w+_reference", text).start()
    lines = text[:end].split("\n")
    at = random.randrange(1, len(lines) - 1)
    match random.randrange(8):
        case 0:
            del lines[at]
        case 1:
            lines.insert(at + random.randint(-3, 3), lines.pop(at))
        case 2:
            lines[at] = re.sub(r"(?<=[{ ])\w+ = (\[.*?\]|[\w\"]+)(, )?", "", lines[at], count=1)
        case _:
            pattern = random.choice([KINDS_OF_TOKEN[0], *KINDS_OF_TOKEN])
            if found := list(re.finditer(pattern, lines[at])):
                near = re.findall(pattern, "\n".join(lines[max(0, at - 12) : at + 1]))
                new = random.choice(numbers if pattern is KINDS_OF_TOKEN[0] else near)
                start, stop = random.choice(found).span()
                lines[at] = f"{lines[at][:start]}{new}{lines[at][stop:]}"
    return "\n".join(lines) + text[end:]


def mutation(random):
    source = random.choice([*FUSED.split(), *SCHEDULED, *SCHEDULED])
    target = source.partition(" ")[2] or random.choice(TARGETS)
    # A processor's code could leave its buffers, and a wild loop bound would never end.
    runs = target != "avx2" and random.random() < 0.3
    original = text = lower(source)
    while text == original:
        text = edit(text, random, SMALL if runs else SMALL + WILD)
    program = mixr.compile(text, target, simulate=True)
    if runs:
        program(*(np.zeros(x.shape, x.dtype.numpy) for x in plan_of(program).arguments))

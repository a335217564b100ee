"""Odd values, damage to bytes, and what is done with a function that a reader accepts."""

from mixr import targets
from mixr.dialects import dims, functions
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolate_function
from mixr.verification.checks import run_checks
from mixr.verification.outcomes import FAIL
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_tolerances import UserTolerances

SMALL = [0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16]
WILD = [-1, -2, -5, 0, 255, 1000, 65537, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, 2.0, -1.0, 1e-30, 1e30, 3.3, float("inf"), float("nan")]
TARGETS = "cpu", "cpu", "sm_90a", "sm_80", "gfx942", "gfx1100"
COMPILED_SHARE = 0.3
"""The others stop once they are fused, which is ten times as quick."""
MOST_RUN_ELEMENTS = 20_000
"""A smaller graph that compiles must also match the reference."""


def integer(random, wild=0.08):
    return random.choice(WILD if random.random() < wild else SMALL)


def shape(random):
    return [integer(random, 0.02) % 2**62 for _ in range(random.choice([0, 1, 2, 2, 3, 4, 4, 5]))]


def damaged(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at, length = random.randrange(len(data) + 1), random.choice([1, 1, 1, 2, 4, 8, 64])
        match random.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[random.randrange(len(data) + 1) :][:length]
            case 3:
                data[at : at + length] = random.choice([b"\0", b"\xff", b"\x7f"]) * length
            case 4:
                data[at : at + length] = random.randbytes(length)
            case _ if at < len(data):
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def lower(function, random, weights=()):
    if random.random() > COMPILED_SHARE:
        return pipelines.run(pipelines.build_fusion_passes(), isolate_function(function)[0])
    target, precision = random.choice(TARGETS), random.choice([None, None, None, "fp16", "tf32"])
    if dims.find_symbols(function):
        passes = pipelines.build_lowering_passes(target)
        return pipelines.run(passes, isolate_function(function)[0])
    values = [*function.args, *(value for op in function.body.ops for value in op.results)]
    sizes = [max(getattr(value.type, name, 0) for name in ("count", "size")) for value in values]
    runs = functions.is_graph(function) and sum(sizes) < MOST_RUN_ELEMENTS
    subject = ProgramUnderTest.compile(
        function, targets.get_target(target), runs, weights, None, precision
    )
    if runs:
        found = run_checks(subject, subject.complete_inputs({}, 0, tried=True)[0], UserTolerances())
        assert found.program_check.outcome != FAIL or found.overflow, "\n".join(
            [target, *found.format_lines()]
        )

"""`verify` catches planted faults, with its own inputs and bounds."""

import random
import re
import sys
from functools import cache

import numpy as np
import pytest
from mutants import graphs
from mutants.witnesses import Witnesses
from mutations import FAULTS, PROGRAMS, f16_accumulation, lowered, missing_barrier
from programs import ROOT, shell

import mixr
from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.verification.reference_run import ReferenceRun

EACH = 6, 16
"""Distinct faults of each kind. With --full they are 112 in all."""
CHIPS = "sm_80", "gfx942", "sm_90a", "gfx1100"


def bits(text, target):
    """Of the results on other inputs than `verify` takes. None if the simulator stops it."""
    (function,) = functions.entry_points(mlir.parse(text))
    program = mixr.compile(text, target, simulate=True)
    inputs = draw_arguments(functions.find_reference(function), 1000)
    try:
        return [
            np.array(x).tobytes()
            for x in ReferenceRun.for_program(program, function, inputs).run_program(program)
        ]
    except mixr.Error:
        return None


@cache
def passes(text, target):
    return mixr.verify(text, target=target, simulate=True).passed


def is_caught(text, target):
    try:
        return not mixr.verify(text, target=target, simulate=True).passed
    except mixr.Error as fault:
        assert "simt." in str(fault), "only the simulator may refuse it"
        return True


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_that_change_a_result_are_caught(fault, request):
    pick, seen, missed = random.Random(fault.__name__), set(), []
    changed, wanted = 0, EACH[request.config.getoption("--full")]
    for _ in range(100 * wanted):
        program, dtype = pick.choice(PROGRAMS), pick.choice(["f16", "f16", "f32", "bf16"])
        on_gpu = fault is missing_barrier or pick.random() < 0.2
        processors = ["cpu", "avx512", "neon"] if fault is f16_accumulation else ["cpu"]
        target = pick.choice(CHIPS if on_gpu else processors)
        if (text := fault(pick, program, dtype, target)) is None or (text, target) in seen:
            continue
        seen.add((text, target))
        assert passes(program(dtype), target), "a false alarm"
        if is_caught(text, target):
            changed += 1
        elif bits(text, target) != bits(program(dtype), target):
            changed += 1
            missed.append((program.__name__, dtype, target))
        if changed == wanted:
            break
    assert changed == wanted and not missed


@pytest.mark.slow
def test_no_mutant_of_a_sample_survives():
    outcome = shell(
        f"{sys.executable} -m mutants --types f16 --sample 1 --jobs 1", cwd=ROOT / "tests"
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    fates = {fate: int(n) for n, fate in re.findall(r"(\d+) (caught|refused)", outcome.stdout)}
    # The verifiers refuse a store that overlaps or a table that does not fit, before `verify` runs.
    assert fates["caught"] > 18 and sum(fates.values()) > 26


def test_the_witnesses_tell_a_wrong_mutant_from_a_harmless_one():
    case = graphs.product_with_relu("f16")
    text = lowered(case.text, "highlevel", "cpu")
    witnesses = Witnesses(case, text, "cpu")
    assert witnesses.measure_change(mixr.compile(text, "cpu")) == 0
    shorter = text.replace("(k: 300)", "(k: 299)")
    assert witnesses.measure_change(mixr.compile(shorter, "cpu")) > 100

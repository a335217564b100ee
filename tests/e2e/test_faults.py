"""A kernel that is broken on its way to the runner is caught."""

import re
from functools import cache
from unittest import mock

import pytest
from commands import pipe, refusal, run, runner
from programs import shell

from mixr.backends.simulator import shared_memory
from mixr.schedules.gpu.tma.pipeline import MbarrierPipeline
from mixr.support.errors import note

RANDOM = "-pv -rand 1 -rand_type float"
SIZES = "-seq_len_q 32 -seq_len_k 32 -head_dim_qk 32 -head_dim_v 32"
ATTENTION = f"--operation attention -t f16 {SIZES} -with-attn-bias"
SQUARE = "--operation gemm -t f16 -m 64 -n 64 -k 64"
ALIGNED = "--operation gemm -t f16 -m 128 -n 64 -k 256"
RAGGED = "--operation gemm -t f16 -m 67 -n 65 -k 131 -perf_config v1:sm_90a:contract:consumers=2"
"""TMA cannot read these rows, so threads write the tiles."""
DEEP = "--operation gemm -t f16 -m 16 -n 32 -k 4096"
"""A cluster of blocks shares its one tile."""


@cache
def lowered(problem, target="sm_90a"):
    return pipe(f"mixr-gen {problem} {RANDOM} --arch {target} | mixr-driver -c")


def edited(text, pattern, replacement=""):
    changed, count = re.subn(pattern, replacement, text)
    assert count, f"the kernel has no {pattern}"
    return changed


def fault(text):
    """What the simulator says. It must point at a line that holds the op it names."""
    message = refusal("mixr-runner --simulate", text)
    line, op = re.match(r"<stdin>:(\d+):\d+: error: .*?(simt\.\w+)", message).groups()
    assert op in text.splitlines()[int(line) - 1]
    return message


@pytest.mark.quick(2)
@pytest.mark.parametrize("problem", [ATTENTION, SQUARE, ALIGNED, RAGGED, DEEP])
def test_the_unbroken_kernels_pass(problem):
    assert pipe("mixr-runner --simulate", lowered(problem)) == "[1 1 1]\n"


@pytest.mark.quick(1)
def test_sed_in_the_pipe_changes_the_result(device):
    line = f"sed s/arith.addf/arith.subf/ | {runner(device)}"
    done = shell(line, lowered(ATTENTION, device.target))
    assert done.returncode == 1 and done.stdout.splitlines()[-1].startswith("[0 "), done.stderr


def test_swapped_launch_arguments(device):
    text = edited(lowered(SQUARE, device.target), r"(host\.launch) (%\w+), (%\w+)", r"\1 \3, \2")
    outcome = run(runner(device), text)
    assert outcome.status == 1 and outcome.out.splitlines()[-1].startswith("[0 ")


def test_a_launch_with_too_few_blocks():
    text = edited(
        lowered("--operation gemm -t f16 -g 3 -m 64 -n 64 -k 64"), r"blocks = \d+", "blocks = 0"
    )
    assert run("mixr-runner --simulate", text).status == 1


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "problem, op, complaint",
    [
        (ALIGNED, "barrier", "races with the initialisation|is not initialised|no mbarrier"),
        (ALIGNED, "mbarrier_wait", "races|nothing has written"),
        (RAGGED, "proxy_fence", "no proxy fence"),
        (ALIGNED, "mbarrier_arrive", "deadlock"),
        (ALIGNED, "tma_load", "deadlock"),
        (DEEP, "cluster_barrier", "out of bounds"),
    ],
    ids=["barrier", "mbarrier_wait", "proxy_fence", "mbarrier_arrive", "tma_load", "cluster"],
)
def test_a_missing_synchronisation(problem, op, complaint):
    assert re.search(complaint, fault(edited(lowered(problem), rf"(?m)^ *simt\.{op}\b.*\n")))


@pytest.mark.parametrize("op", ["wgmma_wait", "wgmma_fence"])
def test_a_missing_wgmma_wait_or_fence(op):
    text = lowered(ALIGNED)
    for results, operands in re.findall(rf"(%.*) = simt\.{op} (%[^{{:]*)", text):
        for result, operand in zip(results.split(","), operands.split(",")):
            text = re.sub(rf"{result.strip()}\b", operand.strip(), text)
    message = refusal("mixr-runner --simulate", edited(text, rf"(?m)^.*simt\.{op}\b.*\n"))
    assert f"no {op}" in message


def test_a_read_before_the_earlier_launch_has_ended():
    late = r"(?s)( *simt\.grid_dependency_wait\n)(.*?)( *func\.return\n)"
    assert "the launch before" in fault(edited(lowered(ALIGNED), late, r"\2\1\3"))


@pytest.mark.parametrize("kept, complaint", [(0, "may end while"), (1, "races with a write")])
def test_a_cluster_needs_a_barrier_on_each_side_of_its_reads(kept, complaint):
    lines = lowered(DEEP).splitlines(keepends=True)
    barriers = [i for i, line in enumerate(lines) if "simt.cluster_barrier" in line]
    text = "".join(line for i, line in enumerate(lines) if i not in barriers[1 - kept :: 2])
    assert complaint in refusal("mixr-runner --simulate", text)


def test_an_access_out_of_bounds():
    text = edited(lowered(RAGGED), r"memref<4355xf16>", "memref<4354xf16>")
    assert "needs a memref<4355xf16>" in refusal("mixr-runner --simulate", text)

    def far(match):
        return match[1] + ", ".join(str(int(n) + 4355) for n in match[2].split(","))

    text = edited(lowered(RAGGED), r"(simt\.store .*offsets = \[)([^\]]*)(?=.*4355xf16)", far)
    assert "out of bounds" in fault(text)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "target, op",
    [
        ("gfx942", "barrier"),
        ("gfx1100", "barrier"),
        ("sm_80", "barrier"),
        ("sm_80", "async_copy_wait"),
        ("sm_80", "async_copy_commit"),
    ],
)
def test_a_missing_synchronisation_in_the_multistage_loop(target, op):
    pinned = f"{ALIGNED} -perf_config v1:{target}:contract:rows=64,columns=64,warps=4"
    assert "no barrier orders" in fault(
        edited(lowered(pinned, target), rf"(?m)^ *simt\.{op}\b.*\n")
    )


def test_lanes_that_must_repeat_each_other_on_gfx1100():
    text = edited(
        lowered(ATTENTION, "gfx1100"), r"(simt\.shuffle_xor .*lane_mask = )16(.*xf16>)", r"\g<1>1\2"
    )
    assert "repeat the operands" in fault(text)


def test_an_instruction_of_another_chip():
    text = edited(lowered(SQUARE, "gfx90a"), "mfma.f32.16x16x16f16", "mfma.f32.16x16x32.f16")
    assert "gfx90a has no instruction mfma.f32.16x16x32.f16" in refusal(
        "mixr-runner --simulate", text
    )


def test_paired_blocks_must_both_free_a_stage():
    pin = "v1:sm_90a:contract:rows=128,columns=128,multicast=2,stages=2"
    text = lowered(f"--operation gemm -t f16 -m 256 -n 128 -k 512 -perf_config {pin}")
    assert pipe("mixr-runner --simulate", text) == "[1 1 1]\n"
    assert re.search("race|may still wait", fault(edited(text, "arrivals = 16", "arrivals = 8")))


def test_a_wait_that_can_be_lapped_is_noted(monkeypatch):
    """Without the branch around it, threads that load nothing by TMA would wait for its stages too."""
    monkeypatch.setattr(shared_memory, "note_once", note)
    problem = (
        "--operation attention -t f16 -seq_len_q 64 -seq_len_k 2048 -head_dim_qk 64 -head_dim_v 9"
    )
    pin = "--perf_config v1:sm_90a:attention:split_kv=1,stages=2"
    text = lowered(f"{problem} {pin}")
    assert "lap behind" not in run("mixr-runner --simulate", text).err
    with mock.patch.object(MbarrierPipeline, "_has_idle_threads", False):
        racy = lowered.__wrapped__(f"{problem} {pin}")
    assert "lap behind" in run("mixr-runner --simulate", racy).err

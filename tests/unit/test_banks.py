"""Tiles in shared memory are read and written without bank conflicts, as the simulator sees them."""

import numpy as np
import problems
import pytest
from programs import Device, check

from mixr.backends.simulator.lanes import LaneGroup

PROBLEMS = {
    "gemm": (problems.gemm(128, 128, 128), "contract:rows=128,columns=64"),
    "transposed": (problems.gemm(128, 128, 128, transposed=True), "contract:rows=128,columns=64"),
    "wide": (problems.gemm(32, 256, 128), "contract:rows=32,columns=256"),
    "convolution": (problems.convolution(1, 64, 64, 12, 3, 1), "contract:rows=128,columns=64"),
    "attention": (problems.attention(1, 1, 128, 64), "attention:keys=64,columns=64"),
}
# Lanes that are served together. CDNA's reads of 16 bytes pair each four with four of the next row.
NEIGHBOURS = np.arange(64).reshape(8, 8)
CDNA_READS = np.array([[*range(i, i + 4), *range(i ^ 20, (i ^ 20) + 4)] for i in (0, 4, 8, 12)])
CDNA_READS = np.vstack([CDNA_READS, CDNA_READS + 32])


@pytest.mark.quick(2)
@pytest.mark.parametrize("chip", ["sm_80", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_eight_lanes_cover_all_32_banks(name, chip, monkeypatch):
    touch, worst = LaneGroup.check_access, []

    def counting(group, buffer, starts, run, lanes, writes):
        size = buffer.elements.itemsize
        if buffer.address is not None and run * size == 8:  # Half a wave shares gfx950's 64 banks.
            assert chip == "gfx950" and not writes
            pairs = ((buffer.address + starts * size) // 8).reshape(
                -1, 32, len(starts) // group.size
            )
            worst.extend(np.bincount(x % 32).max() for x in pairs.swapaxes(1, 2).reshape(-1, 32))
        elif buffer.address is not None:
            assert run * size == 16
            chunks = ((buffer.address + starts * size) // 16).reshape(
                -1, group.warp_size, len(starts) // group.size
            )
            phases = [
                NEIGHBOURS[: group.warp_size // 8],
                *[CDNA_READS] * (group.warp_size == 64 and not writes),
            ]
            for served in (
                np.concatenate([chunks[:, each] for each in phases], 1)
                .swapaxes(2, 3)
                .reshape(-1, 8)
            ):
                worst.append(np.bincount(np.unique(served) % 8).max())
        touch(group, buffer, starts, run, lanes, writes)

    monkeypatch.setattr(LaneGroup, "check_access", counting)
    problem, pin = PROBLEMS[name]
    text = problem.text.replace(
        " {\n    %", f' attributes {{perf_config = "v1:{chip}:{pin}"}} {{\n    %', 1
    )
    check(text, Device(chip, simulate=True))
    assert max(worst) == 1

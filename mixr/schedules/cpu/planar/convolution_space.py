"""This module lists the candidates of a convolution on planes, each with its estimated cycles.

They have a GEMM's knobs, with `vectorize_m` set: `block_m` counts pixels, and `block_n` output
channels. The register tile has `mr` output channels and `nr` pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.space import PLANAR, Candidate, Knobs
from mixr.schedules.cpu.blocking import TASK_ELEMENTS, BlockGrid, choose_block_size
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.gemm_space import MICROKERNELS_TRIED, RankedCandidate, list_balanced_sizes
from mixr.schedules.cpu.microkernel import (
    GEMV_VECTORS,
    K_BLOCK_STEPS,
    MicroKernel,
    list_microkernels,
)
from mixr.schedules.cpu.multiply_add import MultiplyAdd
from mixr.schedules.cpu.planar.convolution import PlanarBlocking, build_convolution
from mixr.schedules.cpu.planar.convolution_problem import PlanarConvolution
from mixr.schedules.cpu.planar.windows import WindowBlocks
from mixr.targets import Cpu

PATCH_SIZES = 256, 512, 1024, 2048, 4096
OUTPUT_BLOCK_SIZES = 12, 24, 48, 96
MAX_INPUT_BLOCK = 128
"""A register tile reads a few cache lines from each input channel, and all those must stay in L1."""


def estimate_candidates(problem: PlanarConvolution, cpu: Cpu) -> Iterator[RankedCandidate]:
    """Yield each combination of blocks and a micro-kernel, in no particular order."""
    spec, n = problem.spec, num_points(problem.spec.n)
    input_limit = min(MAX_INPUT_BLOCK, K_BLOCK_STEPS[0] // problem.taps_per_phase)
    inputs = BlockGrid.fit([problem.channels], input_limit)
    for pixels in dict.fromkeys(WindowBlocks.fit(problem.window, size) for size in PATCH_SIZES):
        results = math.prod(pixels.typical.sizes) * problem.phases * n
        groups_per_thread = ceil_div(hint(num_points(spec.batch)), cpu.threads)
        groups = BlockGrid.fit([spec.batch], min(TASK_ELEMENTS // results, groups_per_thread))
        for microkernel in _choose_microkernels(problem, pixels.typical, cpu):
            limits = list_balanced_sizes(n, OUTPUT_BLOCK_SIZES, cpu.threads)
            for size in dict.fromkeys(
                choose_block_size(n, each, microkernel.mr) for each in limits
            ):
                outputs = BlockGrid((spec.n,), (size,))
                blocking = PlanarBlocking(problem, microkernel, groups, pixels, outputs, inputs)
                candidate = Candidate(
                    _list_knobs(blocking), partial(build_convolution, blocking, cpu)
                )
                yield RankedCandidate(_estimate_cycles(blocking, cpu), candidate)


def _choose_microkernels(
    problem: PlanarConvolution, pixels: WindowBlocks, cpu: Cpu
) -> list[MicroKernel]:
    instruction = MultiplyAdd(problem.spec.accumulator, problem.spec.accumulator)
    n, length = num_points(problem.spec.n), pixels.measure_flat_length(pixels.sizes)
    ranked = list_microkernels(cpu, instruction, n, length)
    if n > 1:
        return ranked[:MICROKERNELS_TRIED]
    vectors = ceil_div(length, ranked[0].lanes)
    return [replace(ranked[0], vectors=choose_block_size(vectors, GEMV_VECTORS))]


def _list_knobs(blocking: PlanarBlocking) -> Knobs:
    problem = blocking.problem
    return {
        "block_m": math.prod(blocking.pixels.limits) * problem.phases,
        "block_n": blocking.outputs.size,
        "block_k": blocking.inputs.size * problem.taps_per_phase,
        "mr": blocking.microkernel.mr,
        "nr": blocking.microkernel.nr,
        "vectorize_m": 1,
        "winograd": 0,
        PLANAR: 1,
    }


def _estimate_cycles(blocking: PlanarBlocking, cpu: Cpu) -> float:
    """Estimate the cycles from a launch's start until its last thread ends."""
    blocking = replace(blocking, pixels=blocking.pixels.typical)
    problem, microkernel, pixels = blocking.problem, blocking.microkernel, blocking.pixels
    spec, mr, vectors = problem.spec, microkernel.mr, microkernel.vectors
    n, phases = num_points(spec.n), problem.phases

    # These are the cycles of one block of pixels, in one group.
    load_cycles = mr / COSTS.loads_per_cycle + vectors * COSTS.planar_load
    step = max(mr * vectors / COSTS.fmas_per_cycle, load_cycles, COSTS.fma_latency)
    step += COSTS.planar_k_step + COSTS.k_step_per_row * mr
    if n > 1 and not problem.prepacks_weights:
        step += COSTS.planar_unpacked_weight * mr
    per_call = COSTS.microkernel_call + COSTS.accumulator_store * mr * vectors
    per_tile = step * num_points(spec.k) + per_call * phases * blocking.inputs.count
    cycles = blocking.tiles * ceil_div(n, mr) * per_tile
    staged = num_points(problem.channels) * blocking.outputs.count * pixels.patch_size
    reads_along_pixels = problem.window.contiguous_axis == problem.window.axes[-1]
    cycles += staged * (COSTS.planar_copy if reads_along_pixels else COSTS.transpose)
    stored = n * phases * math.prod(pixels.sizes)
    rows = staged / (pixels.lengths[-1] * pixels.axes[-1].stride)
    rows += stored / (pixels.sizes[-1] * pixels.axes[-1].upsampling)
    cycles += stored * COSTS.planar_copy + rows * COSTS.planar_row
    if pixels.count > 1:
        cycles += (
            n + num_points(problem.channels) * blocking.outputs.count
        ) * COSTS.planar_stream_start
    if problem.prepacks_weights:
        cycles += n * num_points(spec.k) * COSTS.prepacked

    working_set = blocking.inputs.size * pixels.patch_size
    working_set += blocking.outputs.size * phases * blocking.tiles * microkernel.nr
    working_set += blocking.outputs.size * blocking.inputs.size * problem.taps_per_phase * phases
    cycles *= COSTS.estimate_cache_slowdown(
        working_set * spec.accumulator.bytes, cpu.cache_bytes, COSTS.planar_cache_share
    )
    cycles *= hint(num_points(spec.batch)) * pixels.count
    return COSTS.estimate_makespan(cycles, hint(math.prod(blocking.task_shape)), cpu.threads)

"""This module estimates a CPU GEMM's cycles, from the coefficients in `costs.py`.

The time is that of the micro-kernel, plus packing, plus the epilogue. Small blocks pack each operand
more often. Large ones overflow L2, or leave threads idle.
"""

import math

from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import measure_step
from mixr.schedules.builder import ceil_div
from mixr.schedules.cpu.blocking import measure_stride
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.gemm_blocking import CacheBlocking
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem


class CpuGemmEstimator:
    """An estimator holds what one element of each matrix costs, which no block size changes."""

    def __init__(self, problem: CpuGemmProblem):
        self.problem, spec = problem, problem.spec
        groups = spec.batch, spec.m, spec.n, spec.k
        self.batches, self.m, self.n, self.k = (max(hint(num_points(axes)), 1) for axes in groups)

        if problem.reads_lhs_in_place:
            self.lhs_cost = COSTS.in_place
        elif problem.is_depthwise and measure_stride(spec.lhs, spec.n) != 1:
            self.lhs_cost = COSTS.transpose
        elif problem.conv_axes or measure_stride(spec.lhs, problem.k_groups[-1]) == 1:
            self.lhs_cost = COSTS.copy
        else:
            self.lhs_cost = COSTS.transpose

        if problem.instruction.has_short_pairs:
            self.lhs_cost += COSTS.center

        self.streams_rhs_rows = False
        """This holds if each task reads a piece of every row of B."""
        self.expands_rhs = not problem.has_few_rows and (problem.quantized or problem.widens_bytes)
        """This holds if each task widens its blocks of narrow weights."""
        if self.expands_rhs:
            self.rhs_cost = COSTS.decode
        elif problem.prepacks_rhs:
            self.rhs_cost = COSTS.prepacked
        elif find_conv_axes(spec.transpose()):
            self.rhs_cost = COSTS.gather
        elif measure_stride(spec.rhs, spec.n) == 1:
            self.rhs_cost, self.streams_rhs_rows = COSTS.copy, True
        else:
            self.rhs_cost = COSTS.transpose

        if problem.epilogue.transposes:
            self.result_cost = COSTS.transpose
        elif spec.n and measure_step(spec.stores[0].offset, spec.n[-1]) > 1:
            self.result_cost = COSTS.scatter
        else:
            self.result_cost = COSTS.in_place

    def estimate_cycles(self, blocking: CacheBlocking) -> float:
        """Estimate the cycles from a launch's start until its last thread ends."""
        problem, cpu, m, n, k = self.problem, self.problem.cpu, self.m, self.n, self.k
        blocking = blocking.typical
        patch_ratio = math.prod(
            axis.measure_patch_ratio(blocking.m.sizes[problem.m_groups.index((axis.row,))])
            for axis in problem.conv_axes
        )
        # A is packed once for each block of n, and B once for each block of m.
        lhs_copies = n if problem.is_depthwise else blocking.n.count
        cycles = self._estimate_microkernels(blocking)
        cycles += m * k * patch_ratio * self.lhs_cost * lhs_copies
        cycles += n * k * self.rhs_cost * blocking.m.count
        cycles += self._count_streams(blocking) * COSTS.stream_start + m * n * self.result_cost
        if not problem.has_few_rows:
            working_set = self._measure_working_set(blocking, patch_ratio)
            share = COSTS.gemm_cache_share
            cycles *= COSTS.estimate_cache_slowdown(working_set, cpu.cache_bytes, share)
        tasks = self.batches * blocking.m.count * blocking.n.count
        return COSTS.estimate_makespan(cycles * self.batches, tasks, cpu.threads)

    def _estimate_microkernels(self, blocking: CacheBlocking) -> float:
        microkernel, grid = blocking.microkernel, blocking.m
        strips = grid.count * ceil_div(grid.size, microkernel.mr)
        if grid.size == grid.sizes[-1]:  # The last block skips the strips that overhang.
            overhang = -num_points(grid.groups[-1]) % grid.size
            strips -= overhang // microkernel.mr
        tiles = strips * ceil_div(self.n, microkernel.nr)
        accumulators = microkernel.mr * microkernel.vectors
        per_call = COSTS.microkernel_call + COSTS.accumulator_store * accumulators
        if microkernel.has_short_strips:
            steps = microkernel.estimate_cycles(grid.size, self.n) * self.k
            return grid.count * steps + tiles * per_call * blocking.k.count
        return tiles * (microkernel.estimate_cycles(1, 1) * self.k + per_call * blocking.k.count)

    def _count_streams(self, blocking: CacheBlocking) -> float:
        """Count the further pieces into which the blocks of n cut the rows of C and of B."""
        rows: float = self.m
        if self.streams_rhs_rows:
            factor = COSTS.gemv_stream_factor if self.problem.has_few_rows else 1
            rows += self.k * blocking.m.count * factor
        elif self.problem.has_few_rows and self.problem.prepacks_rhs and not self.problem.quantized:
            rows += blocking.k.count * COSTS.gemv_stream_factor
        return rows * (blocking.n.count - 1)

    def _measure_working_set(self, blocking: CacheBlocking, patch_ratio: float) -> float:
        """Return the bytes that a task keeps in L2."""
        problem, acc_bytes = self.problem, self.problem.spec.accumulator.bytes
        block_m, block_n, block_k = blocking.m.size, blocking.n.size, blocking.k.size
        total: float = block_k * block_n * problem.instruction.operand_type.bytes
        if (
            problem.instruction.has_short_pairs
        ):  # Its micro-kernel is slow enough for L3 to feed it.
            return total
        if problem.prepacks_rhs and not self.expands_rhs:
            total *= 2  # The next block of B is being prefetched.
        if blocking.keeps_whole_block:
            total += block_m * block_n * acc_bytes
        if not problem.reads_lhs_in_place:
            channels = block_n if problem.is_depthwise else 1
            total += block_m * block_k * patch_ratio * acc_bytes * channels
        return total

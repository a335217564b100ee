"""This cost model estimates the cycles of a `map_reduce`, to tell whether splitting it pays.

A kernel takes as long as the slowest of three things: the chip's memory, the multiprocessors that
have blocks, and each thread's chain of loads. Bytes count for more where accesses are narrow, or use
only part of what the memory sends.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mixr.algebra import scalar, work
from mixr.algebra.hints import at_hints, hint
from mixr.algebra.index import Expr, num_points
from mixr.algebra.kernel_spec import Axes, KernelSpec, MapReduce, order_by_stride
from mixr.algebra.reductions import find_streamed_load, split_reduced_axes
from mixr.dialects.syntax import length_of
from mixr.schedules.builder import ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.traits import (
    LINE_BYTES,
    SHORT_ROW,
    count_passes,
    measure_longest_row,
    measure_run,
    measure_term_bytes,
)
from mixr.schedules.gpu import column_reduction, row_reduction
from mixr.schedules.gpu.column_reduction import ColumnTiling
from mixr.schedules.gpu.common.streaming import MAX_THREADS, UNROLL, USUAL_THREADS, VECTOR_BYTES
from mixr.schedules.gpu.row_reduction import RowTiling
from mixr.targets import Gpu
from mixr.targets.costs import CostModel

HELD_BYTES = USUAL_THREADS * UNROLL * VECTOR_BYTES
"""A usual block holds this much in its registers."""
BLOCKS_PER_MULTIPROCESSOR = 4
"""So many usual blocks run at once."""
MAX_WASTE = 16
"""Blocks that read the same bursts at about the same time share them in L2."""


@dataclass(frozen=True)
class ReductionCosts(CostModel):
    """A coefficient is in cycles of one multiprocessor, unless its name gives another unit."""

    NAME = "reduction"

    launch: float
    """A kernel with next to no work takes this long."""
    memory_latency: float
    bytes_per_cycle: float
    """One multiprocessor moves at most this much."""
    reread_share: float
    """A later pass over a row costs this much of the first, since L2 may still hold it."""
    access_overhead_bytes: float
    """A thread's load or store costs as much as if it moved this many more bytes."""
    burst_bytes: float
    """Memory sends this much at a time."""
    min_speedup: float
    """A split must be estimated to be this many times as fast, since estimates are rough."""
    min_product_speedup: float
    """This is the margin of a GEMM or an attention. It is less, since their splits beat the estimate."""


class _Stream(NamedTuple):
    """A stream is the main load or store of one pass along `axes`."""

    buffer: object
    offset: Expr
    element_bytes: int
    axes: Axes


def estimate_memory_cycles(spec: KernelSpec, gpu: Gpu) -> float:
    """Return the time to move each of a kernel's bytes once."""
    moved = work.count_bytes(at_hints(spec), lambda buffer: hint(length_of(buffer.type)))
    return moved / gpu.bytes_per_cycle


def estimate_cycles(spec: MapReduce, gpu: Gpu, costs: ReductionCosts) -> float:
    """Return the estimated time of the kernel's default schedule, as one launch."""
    spec = at_hints(spec)
    if not scalar.find_reductions(spec.roots) or measure_longest_row(spec) <= SHORT_ROW:
        return costs.launch + estimate_memory_cycles(spec, gpu)
    t = _choose_tiling(split_reduced_axes(spec), gpu)
    traffic, iterations, earlier_runs = 0.0, 0, dict[object, int]()
    for stream in _list_streams(t.spec):
        steps = ceil_div(num_points(stream.axes), t.step)
        run = measure_run(stream.offset, stream.axes)
        if earlier_runs.get(stream.buffer) == run and steps == 1:
            continue  # It is still in registers.
        size = num_points(stream.offset.vars & {*t.spec.rows, *stream.axes}) * stream.element_bytes
        may_be_cached = steps <= UNROLL or size <= gpu.cache_bytes
        share = costs.reread_share if stream.buffer in earlier_runs and may_be_cached else 1
        traffic += size * share * _estimate_waste(stream, t, costs)
        iterations += steps
        earlier_runs[stream.buffer] = run
    busiest = ceil_div(t.blocks, gpu.multiprocessors)
    waves = ceil_div(busiest * t.threads, MAX_THREADS)
    return costs.launch + max(
        traffic / gpu.bytes_per_cycle,
        traffic / t.blocks * busiest / costs.bytes_per_cycle,
        waves * iterations * costs.memory_latency,
    )


def count_best_parts(partial: MapReduce, gpu: Gpu) -> int:
    """Return the parts for a partial kernel that has only one so far.

    One pass needs only enough blocks to fill the chip. For several, each part must fit in registers.
    """
    if not scalar.find_reductions(partial.roots):
        return 2
    size, rows = measure_term_bytes(partial), hint(num_points(partial.rows))
    strips, held = rows, HELD_BYTES // size
    if column_reduction.match(partial):
        strips, held = ceil_div(rows * size, LINE_BYTES), HELD_BYTES // LINE_BYTES
    parts = next_power_of_two(ceil_div(measure_longest_row(partial), held))
    if count_passes(partial) == 1:
        to_fill_chip = max(1, BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // strips)
        parts = min(parts, previous_power_of_two(to_fill_chip))
    return max(2, parts)


def _choose_tiling(spec: MapReduce, gpu: Gpu) -> RowTiling | ColumnTiling:
    if interleaved := column_reduction.match(spec):
        return column_reduction.choose_tiling(interleaved, gpu)
    return row_reduction.choose_tiling(spec, gpu)


def _list_streams(spec: MapReduce) -> Iterator[_Stream]:
    for node in scalar.find_reductions(spec.roots):
        if load := find_streamed_load(node.body):
            axes = order_by_stride(node.axes, load.offset)
            yield _Stream(load.buffer, load.offset, load.type.bytes, axes)
    for store in spec.stores if spec.columns else ():
        if load := find_streamed_load(store.value):
            yield _Stream(load.buffer, load.offset, load.type.bytes, spec.columns)
        yield _Stream(store.buffer, store.offset, store.value.type.bytes, spec.columns)


def _estimate_waste(stream: _Stream, t: RowTiling | ColumnTiling, costs: ReductionCosts) -> float:
    """Return how many times as long a stream takes as it would in whole lines and full vectors."""
    lanes = t.spec.rows if isinstance(t, ColumnTiling) else stream.axes
    if stream.offset.vars.isdisjoint(lanes):
        return 1
    run, width, bursts = measure_run(stream.offset, lanes), t.vector_width, 1.0
    if (run_bytes := run * stream.element_bytes) < LINE_BYTES:
        width, burst = math.gcd(width, run), round(costs.burst_bytes)
        bursts = min(MAX_WASTE, (run_bytes + burst - math.gcd(run_bytes, burst)) / run_bytes)
    overhead = costs.access_overhead_bytes
    narrowness = (1 + overhead / (width * stream.element_bytes)) / (1 + overhead / VECTOR_BYTES)
    return max(bursts, narrowness)

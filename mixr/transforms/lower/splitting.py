"""Decide whether a kernel is split through a workspace: into parts of its sum, or into its GEMMs.

On a GPU, the split must be clearly faster by estimate, with its further launches. AMD's estimates are
not fitted to a card, so there a deep sum is also split until it fills most of the chip. On a CPU the
sizes alone decide, and never the number of threads, so that results do not depend on that.
"""

import math
import sys
from typing import TypeGuard

from mixr.algebra import scalar, work
from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.hints import at_hints, hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce
from mixr.algebra.read_backs import split_stages
from mixr.algebra.reductions import find_streamed_load
from mixr.algebra.sizes import NeedsStatic
from mixr.schedules import gpu as gpu_schedules
from mixr.schedules.builder import ceil_div, next_power_of_two, previous_power_of_two
from mixr.schedules.common.masks import is_positional
from mixr.schedules.common.space import PARTS, UNFUSED, Candidate, Knobs
from mixr.schedules.common.traits import (
    SHORT_ROW,
    find_main_reduction,
    has_little_reuse,
    measure_longest_row,
    measure_run,
    measure_term_bytes,
    runs_along_rows,
)
from mixr.schedules.cpu.row_reduction import is_cheaper_in_one_task
from mixr.schedules.gpu import gated_products, reduction_cost
from mixr.schedules.gpu.contract import MIN_THIN_ROWS, SMALL_TILE, is_small_but_deep
from mixr.schedules.gpu.narrow.problem import NARROW
from mixr.schedules.gpu.reduction_cost import ReductionCosts
from mixr.support.errors import Error
from mixr.targets import Gpu, Target
from mixr.targets.chips import KiB, MiB
from mixr.targets.costs import load_costs
from mixr.transforms.kernel.split import split_reductions
from mixr.transforms.kernel.unfuse import can_unfuse, unfuse
from mixr.transforms.lower import followers

MIN_ROW = 256
"""A shorter row is never worth a further launch."""
TILE = 128
"""A GEMM's or an attention's tile of this side uses the matrix instructions well."""
MIN_PART = 256
"""A part of a GEMM's k, or of an attention's keys, is at least this long."""
DEEP_SUM, MIN_FILL, MIN_PART_TO_FILL = 4096, 2 / 3, 64
"""On AMD, a sum this long should have blocks for this share of the chip, with parts no shorter."""
WIDE_HEAD = 256
"""With a longer head, a fused attention loads its queries again, or computes its scores again."""
SMALL_WORKSPACE_BYTES, MAX_WORKSPACE_SHARE = 32 * MiB, 4
"""A larger workspace may be only so many times the bytes that its kernel reads and writes."""

CPU_TASKS = 8
"""With this many rows, a kernel has a task for each thread of a usual CPU."""
CPU_LONG_ROW = 1 << 16
"""Up to this length, one thread keeps a row's values in its cache between passes."""
CPU_PART_BYTES = 64 * KiB
CPU_CACHE_BYTES = 512 * KiB
CPU_STRIP_LENGTH = 64
"""A part of interleaved rows is this long, so that a task stays within a few pages."""
CPU_MIN_PART_K, CPU_MAX_PARTS_OF_K = 2048, 64


def name_way(parts: int, unfused: int = 0) -> Knobs:
    """Return a way to split a kernel: the one knob that asks for it, or none for no split."""
    if parts < 1:
        raise Error(f"perf_config asks for {PARTS}={parts}, but the least is 1")
    if unfused and (unfused, parts) != (1, 1):
        raise Error(f"perf_config may have {UNFUSED}=1, and then no {PARTS}")
    if unfused:
        return {UNFUSED: 1}
    return {PARTS: parts} if parts > 1 else {}


def split(spec: KernelSpec, target: Target, way: Knobs) -> list[KernelSpec]:
    """Return the kernels that do a kernel's work in this way, or only one if it cannot be done."""
    if PARTS in way:
        first, later = followers.separate(spec)
        kernels = split_reductions(_convert_small_gemm(first, target), way[PARTS])
        return [spec] if later and len(kernels) == 1 else [*kernels, *later]
    return unfuse(spec) if way and isinstance(target, Gpu) and can_unfuse(spec) else [spec]


def try_split(spec: KernelSpec, target: Target, way: Knobs) -> list[KernelSpec]:
    """Do as `split`, but leave a kernel whole if its sum is symbolic and has no equal parts."""
    try:
        return split(spec, target, way)
    except NeedsStatic:
        return [spec]


def choose_way(spec: KernelSpec, target: Target, default: Candidate) -> Knobs:
    """Return how an untuned kernel is split. `default` is its best schedule as one launch."""
    if NARROW in default.knobs:  # Those schedules share out a long sum themselves.
        return {}
    spec, later = split_stages(spec)
    if later and isinstance(target, Gpu):  # A split leaves their time as it is.
        default = next(gpu_schedules.candidates(spec, target))
    parts = _choose_parts(spec, target, default)
    if isinstance(target, Gpu) and _may_gain_unfused(spec):
        costs = load_costs(ReductionCosts, target.name)
        if parts > 1:
            fused = _find_best_split(spec, target, default)[1]
        else:
            fused = _estimate_launch(spec, target, costs, default)
        steps = (_convert_small_gemm(step, target) for step in unfuse(spec))
        apart = sum(_estimate_later_step(step, spec, target, costs) for step in steps)
        if apart * costs.min_speedup < fused:
            return {UNFUSED: 1}
    return name_way(parts)


def list_ways_to_tune(spec: KernelSpec, target: Target) -> list[Knobs]:
    """Return the splits that are worth timing."""
    ways = [name_way(parts) for parts in dict.fromkeys(_list_parts_to_tune(spec, target))]
    may_unfuse = isinstance(target, Gpu) and _may_gain_unfused(spec)
    return [*ways, {UNFUSED: 1}] if may_unfuse else ways


def _choose_parts(spec: KernelSpec, target: Target, default: Candidate) -> int:
    spec = _convert_small_gemm(spec, target)
    if isinstance(target, Gpu):
        parts = _find_best_split(spec, target, default)[0] if _may_gain(spec, target) else 1
        parts = _raise_parts_to_fill_chip(spec, target, parts, default)
    else:
        parts = _choose_cpu_parts(spec)
    return parts if parts == 1 or _has_small_workspace(spec, parts) else 1


def _has_small_workspace(spec: KernelSpec, parts: int) -> bool:
    """Tell whether a split's partial results are in proportion to the memory that the kernel uses.

    They need not be, where broadcasts make far more terms than there are elements, as for the
    distances between all pairs of points.
    """
    stores = split_reductions(spec, parts)[0].stores
    workspace = sum(num_points(x.offset.vars) * x.value.type.bytes for x in stores)
    return workspace <= _find_workspace_limit(spec)


def _find_workspace_limit(spec: KernelSpec) -> int:
    used = work.count_bytes(spec, lambda _: sys.maxsize)
    return max(SMALL_WORKSPACE_BYTES, MAX_WORKSPACE_SHARE * used)


def may_split_again(step: KernelSpec, whole: KernelSpec) -> bool:
    """Tell whether a later kernel of a split has far shorter rows than the whole, so that this ends."""
    step, whole = at_hints(step), at_hints(whole)
    if not isinstance(step, MapReduce):
        return False
    return not isinstance(whole, MapReduce) or 8 * measure_longest_row(step) <= measure_longest_row(
        whole
    )


def _list_parts_to_tune(spec: KernelSpec, target: Target) -> list[int]:
    spec = _convert_small_gemm(split_stages(spec)[0], target)
    if not isinstance(target, Gpu):
        best = _choose_cpu_parts(spec)
    elif isinstance(spec, Contract | Attention):
        best = _count_parts_to_fill_chip(spec, target)
    else:
        best = _count_parts_of_rows(spec, target)
    counts = (best, 2 * best, best // 2, 4 * best, best // 4)
    return [n for n in counts if min(n, best) > 1 and _has_small_workspace(spec, n)]


def _convert_small_gemm(spec: KernelSpec, target: Target) -> KernelSpec:
    """Return a GEMM as the reduction that a GPU schedules it as, if it has little reuse."""
    if not isinstance(spec, Contract) or not isinstance(target, Gpu):
        return spec
    if not has_little_reuse(spec, SMALL_TILE) or any(store.combiner for store in spec.stores):
        return spec
    if hint(num_points(spec.batch + spec.m)) >= MIN_THIN_ROWS and find_conv_axes(spec):
        return spec  # Its windows overlap, and other schedules reuse those.
    return spec if is_small_but_deep(at_hints(spec), target) else spec.to_map_reduce()


def _has_long_rows(spec: MapReduce) -> bool:
    return bool(scalar.find_reductions(spec.roots)) and measure_longest_row(spec) >= MIN_ROW


def _prepare_partial_kernel(spec: MapReduce) -> MapReduce:
    """Return the first kernel of a split into one part, which shows how its rows lie in memory."""
    partial = split_reductions(spec, 1)[0]
    assert isinstance(partial, MapReduce)
    return partial


# ---- GPUs


def _may_gain(spec: KernelSpec, gpu: Gpu) -> bool:
    """Tell whether a kernel has long rows, or leaves half of the chip idle even with clusters."""
    if isinstance(spec, Contract | Attention):
        is_long = _count_terms(spec) >= 2 * MIN_PART
        return is_long and 2 * _count_tiles(spec) * gpu.max_cluster <= gpu.multiprocessors
    return isinstance(spec, MapReduce) and _has_long_rows(spec) and not gated_products.match(spec)


def _may_gain_unfused(spec: KernelSpec) -> TypeGuard[Attention]:
    """Tell whether an attention's scores are few enough to store, and its fused kernel is awkward."""
    if not can_unfuse(spec) or is_positional(spec):
        return False
    is_wide = max(num_points(spec.head_dim), num_points(spec.head_dim_v)) > WIDE_HEAD
    scores = num_points(spec.batch + spec.seq_q + spec.seq_kv) * spec.accumulator.bytes
    return is_wide and scores <= _find_workspace_limit(spec)


def _find_best_split(spec: KernelSpec, gpu: Gpu, default: Candidate) -> tuple[int, float]:
    """Return the best count of parts, and the estimated cycles with it."""
    costs = load_costs(ReductionCosts, gpu.name)
    best = 1, _estimate_launch(spec, gpu, costs, default)
    margin = costs.min_speedup if isinstance(spec, MapReduce) else costs.min_product_speedup
    to_beat = best[1] / margin
    if math.isinf(to_beat) or to_beat < 2 * costs.launch + reduction_cost.estimate_memory_cycles(
        spec, gpu
    ):
        return best
    for parts in _list_promising_parts(spec, gpu):
        first, *later = split_reductions(spec, parts)
        if not later:
            continue
        cycles = _estimate_launch(first, gpu, costs, next(gpu_schedules.candidates(first, gpu)))
        cycles += sum(_estimate_later_step(each, spec, gpu, costs) for each in later)
        if cycles < to_beat:
            best, to_beat = (parts, cycles), cycles
    return best


def _raise_parts_to_fill_chip(spec: KernelSpec, gpu: Gpu, parts: int, default: Candidate) -> int:
    """Return the fewest parts from these on with which a deep product fills most of an AMD chip."""
    if gpu.platform != "hip" or not isinstance(spec, Contract | Attention):
        return parts
    most = _count_terms(spec) // MIN_PART_TO_FILL if _count_terms(spec) >= DEEP_SUM else 0
    best, tried = (0, parts), parts
    while tried <= most:
        first = split_reductions(spec, tried)[0] if tried > 1 else spec
        estimate = (
            default if first is spec else next(gpu_schedules.candidates(first, gpu))
        ).estimate
        if (
            not estimate
            or not estimate.blocks
            or (tried > 1 and not _has_small_workspace(spec, tried))
        ):
            break
        if estimate.blocks >= MIN_FILL * gpu.multiprocessors:
            return tried
        if estimate.blocks > best[0]:
            best = estimate.blocks, tried
        tried = min(ceil_div(3 * tried, 2), most) if tried < most else most + 1
    return best[1]


def _list_promising_parts(spec: KernelSpec, gpu: Gpu) -> list[int]:
    if not isinstance(spec, Contract | Attention):
        return [_count_parts_of_rows(spec, gpu)]
    best = _count_parts_to_fill_chip(spec, gpu)
    return [n for n in (best // 2, best, 2 * best) if 1 < n <= _count_terms(spec) // MIN_PART]


def _count_parts_of_rows(spec: KernelSpec, gpu: Gpu) -> int:
    if not isinstance(spec, MapReduce) or not _has_long_rows(spec):
        return 1
    return reduction_cost.count_best_parts(_prepare_partial_kernel(spec), gpu)


def _count_tiles(spec: Contract | Attention) -> int:
    m_tiles, n_tiles = (ceil_div(num_points(axes), TILE) for axes in (spec.m, spec.n))
    return num_points(spec.batch) * m_tiles * n_tiles


def _count_terms(spec: Contract | Attention) -> int:
    return num_points(spec.k if isinstance(spec, Contract) else spec.seq_kv)


def _count_parts_to_fill_chip(spec: Contract | Attention, gpu: Gpu) -> int:
    most = min(gpu.multiprocessors // _count_tiles(spec), _count_terms(spec) // MIN_PART)
    return previous_power_of_two(max(1, most))


def _estimate_later_step(
    step: KernelSpec, whole: KernelSpec, gpu: Gpu, costs: ReductionCosts
) -> float:
    """Return the time of a kernel after the first of a split, which may be split in turn."""
    default = next(gpu_schedules.candidates(step, gpu))
    if may_split_again(step, whole) and _may_gain(step, gpu):
        return _find_best_split(step, gpu, default)[1]
    return _estimate_launch(step, gpu, costs, default)


def _estimate_launch(
    spec: KernelSpec, gpu: Gpu, costs: ReductionCosts, default: Candidate
) -> float:
    if isinstance(spec, MapReduce):
        return reduction_cost.estimate_cycles(spec, gpu, costs)
    if default.estimate is None:
        return math.inf
    memory = reduction_cost.estimate_memory_cycles(spec, gpu)
    if isinstance(spec, Attention) and is_positional(spec):
        memory = 0  # Its mask may hide most keys, which are then never read.
    return costs.launch + max(default.estimate.cycles, memory)


# ---- CPUs


def _choose_cpu_parts(spec: KernelSpec) -> int:
    if isinstance(spec, Contract):
        return _choose_cpu_parts_of_k(spec)
    if not isinstance(spec, MapReduce) or not _has_long_rows(spec):
        return 1
    rows, row_length = num_points(spec.rows), measure_longest_row(spec)
    if rows * row_length <= CPU_LONG_ROW:
        return 1
    partial = _prepare_partial_kernel(spec)
    if not scalar.find_reductions(partial.roots):
        return 2
    length, size = measure_longest_row(partial), measure_term_bytes(partial)
    load = find_streamed_load(find_main_reduction(partial).body)
    interleaved = measure_run(load.offset, partial.rows) if load and runs_along_rows(partial) else 0
    if interleaved * length * size > CPU_CACHE_BYTES:
        return max(2, next_power_of_two(ceil_div(length, CPU_STRIP_LENGTH)))
    stored_run = measure_run(spec.stores[0].offset, spec.columns)
    has_scattered_stores = stored_run < min(SHORT_ROW, num_points(spec.columns))
    lacks_tasks = rows < CPU_TASKS and not is_cheaper_in_one_task(spec)
    if row_length > CPU_LONG_ROW and (lacks_tasks or has_scattered_stores):
        return max(2, next_power_of_two(ceil_div(length * size, CPU_PART_BYTES)))
    return 1


def _choose_cpu_parts_of_k(spec: Contract) -> int:
    """Split a sum that is far longer than the result's sides, where tasks could share only those."""
    m, n, k = num_points(spec.m), num_points(spec.n), num_points(spec.k)
    is_small = num_points(spec.batch) < CPU_TASKS and m * n <= TILE * TILE
    if not is_small or k < max(4 * CPU_MIN_PART_K, 16 * max(m, n)) or m * n * k <= CPU_LONG_ROW:
        return 1
    return min(CPU_MAX_PARTS_OF_K, previous_power_of_two(k // CPU_MIN_PART_K))

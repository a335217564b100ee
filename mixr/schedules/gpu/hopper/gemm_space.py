"""This lists the tilings of Hopper's GEMM, from the problem's sizes and the chip."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.algebra.guards import find_support
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.common.space import CycleEstimate
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.mma import Fma, Mma
from mixr.schedules.gpu.common.operands import MAX_GATHERED_K, TiledOperand
from mixr.schedules.gpu.common.order import count_axes_to_batch, make_n_contiguous
from mixr.schedules.gpu.hopper.gemm_cost import GemmEstimator, HopperGemmCosts
from mixr.schedules.gpu.hopper.gemm_tiling import MAX_STAGES, HopperGemmTiling
from mixr.schedules.gpu.hopper.patches import list_patches
from mixr.schedules.gpu.hopper.residuals import find_residuals
from mixr.schedules.gpu.hopper.split_k import list_splits
from mixr.schedules.gpu.hopper.wgmma import Wgmma, is_promoted, select_wgmma
from mixr.schedules.gpu.tma.warp_specialization import WGMMA_M
from mixr.targets import Gpu
from mixr.targets.costs import load_costs


class _ConsumerSetup(NamedTuple):
    """This says how the consumers cover a tile. Their registers hold up to `max_block_n` columns."""

    block_m: int
    consumers: int
    max_block_n: int
    ping_pong: bool = False
    needs_tma: bool = False
    """A setup that leaves the producer few registers needs TMA to load both operands."""


CONSUMER_SETUPS = (
    _ConsumerSetup(block_m=128, consumers=2, max_block_n=256),
    _ConsumerSetup(block_m=64, consumers=1, max_block_n=256),
    _ConsumerSetup(block_m=192, consumers=3, max_block_n=192, needs_tma=True),
    _ConsumerSetup(block_m=256, consumers=2, max_block_n=192, needs_tma=True),
    _ConsumerSetup(block_m=128, consumers=2, max_block_n=192, ping_pong=True, needs_tma=True),
    _ConsumerSetup(block_m=64, consumers=2, max_block_n=256, ping_pong=True, needs_tma=True),
)


def rank_tilings(
    spec: Contract, gpu: Gpu
) -> Iterator[tuple[HopperGemmTiling, CycleEstimate | None]]:
    """Yield the tilings in the order of their estimates, and then variants that only a tuner tries."""
    fitting = _list_fitting(spec, gpu, is_basic=False)
    costs, estimate = load_costs(HopperGemmCosts, gpu.name), GemmEstimator(spec).estimate_cycles
    ranked = sorted(fitting, key=lambda tiling: estimate(tiling, costs))
    for tiling in ranked:
        yield _add_cache_hints(tiling), CycleEstimate(costs, partial(estimate, tiling))
    for tiling in map(_add_cache_hints, ranked):
        yield from ((variant, None) for variant in _list_variants(tiling) if variant.fits)


def list_basic_tilings(spec: Contract, gpu: Gpu) -> Iterator[HopperGemmTiling]:
    """Yield the basic tilings and their variants. Some have more stages than any other."""
    for tiling in map(_add_cache_hints, _list_fitting(spec, gpu, is_basic=True)):
        yield tiling
        yield from (variant for variant in _list_variants(tiling) if variant.fits)


def _list_fitting(spec: Contract, gpu: Gpu, is_basic: bool) -> Iterator[HopperGemmTiling]:
    mma = select_wgmma(
        gpu, (spec.lhs, spec.rhs), spec.accumulator, spec.tf32, promotes=not is_basic
    )
    mma = mma or Fma(spec.accumulator, num_points(spec.axes))
    tilings = _list_tilings(_arrange_axes(spec), gpu, mma, is_basic)
    for tiling in map(_choose_residual_stages, tilings):
        if tiling.fits:
            yield from map(tiling.with_raster_order, _list_raster_orders(tiling))


def can_load_lhs_by_tma(spec: Contract, mma: Mma) -> bool:
    """Tell whether some tiling loads A by TMA."""
    return bool(_make_lhs(spec, mma).tma_view) or steps_by_tap(spec, mma)


def steps_by_tap(spec: Contract, mma: Mma) -> bool:
    """Tell whether TMA can load A only if each step stays within one tap."""
    lhs = _make_lhs(spec, mma)
    return not lhs.tma_view and bool(_step_by_tap(lhs).tma_view)


def _make_lhs(spec: Contract, mma: Mma) -> TiledOperand:
    spec = _batch_uneven_m(spec)
    return mma.make_operand(spec.lhs, spec.m, spec.k)


def _step_by_tap(operand: TiledOperand) -> TiledOperand:
    return replace(operand, taps=operand.k_axes[:-1], k_axes=operand.k_axes[-1:])


def _arrange_axes(spec: Contract) -> Contract:
    """Make the result contiguous along n, and make both m and n evenly strided if that is cheap."""
    transposed = _batch_uneven_m(make_n_contiguous(spec)).transpose()
    return _batch_uneven_m(transposed).transpose()


def _batch_uneven_m(spec: Contract) -> Contract:
    """Move outer axes of m to the batch if TMA can then load A, and if possible store the result."""
    if any(not check.index.vars.isdisjoint(spec.batch) for check in find_support(spec.lhs)):
        return spec  # In im2col mode, the phases of a window can move only if its pixels do.
    loaded = [spec.lhs.offset] if isinstance(spec.lhs, Load) and not spec.lhs.predicate else []
    outer = count_axes_to_batch(spec.m, [*loaded, spec.stores[0].offset], 2 * WGMMA_M)
    if outer == 0:
        outer = count_axes_to_batch(spec.m, loaded, WGMMA_M)
    return replace(spec, batch=spec.batch + spec.m[:outer], m=spec.m[outer:])


def _list_tilings(spec: Contract, gpu: Gpu, mma: Mma, is_basic: bool) -> Iterator[HopperGemmTiling]:
    with_tile = cache(TiledOperand.with_tile)  # Tilings then share what their operands work out.
    for lhs, rhs, block_k in _list_k_loops(spec, mma):
        all_by_tma = bool(isinstance(mma, Wgmma) and lhs.tma_view and rhs.tma_view)
        for setup in CONSUMER_SETUPS:
            if setup.needs_tma and not all_by_tma:
                continue
            for block_n in _list_block_ns(spec, gpu, mma, rhs, setup):
                tiles = with_tile(lhs, setup.block_m, block_k), with_tile(rhs, block_n, block_k)
                plain = HopperGemmTiling(
                    spec, gpu, mma, *tiles, setup.consumers, setup.ping_pong, is_basic=is_basic
                )
                patched = _list_patched(plain) if all_by_tma else []
                for tiling in plain, *patched:
                    for clustered in _list_clusters(tiling, all_by_tma):
                        # With one wave, the second of two ping-pong consumers would get no tile.
                        if not setup.ping_pong or clustered.waves > 1:
                            yield clustered


def _list_k_loops(spec: Contract, mma: Mma) -> Iterator[tuple[TiledOperand, TiledOperand, int]]:
    """Yield the ways to step through k, each as the two operands and a `block_k`."""
    lhs = mma.make_operand(spec.lhs, spec.m, spec.k)
    rhs = mma.make_operand(spec.rhs, spec.n, spec.k)
    k = num_points(spec.k)
    yield lhs, rhs, mma.choose_block_k(k)

    # If each step stays within one tap of a convolution, TMA may be able to load it.
    by_tap = _step_by_tap(lhs), _step_by_tap(rhs)
    if any(new.tma_view and not old.tma_view for old, new in zip((lhs, rhs), by_tap)):
        yield by_tap[0], by_tap[1], mma.choose_block_k(num_points(spec.k[-1:]))

    # A convolution of few channels may gather all of k in one step.
    all_k = round_up(hint(k), mma.k_granule)
    may_gather = isinstance(mma, Wgmma) and mma.choose_block_k(k) < all_k <= MAX_GATHERED_K
    if may_gather and not is_promoted(mma) and lhs.with_tile(WGMMA_M, all_k).is_gathered:
        yield lhs, rhs, all_k


def _list_block_ns(
    spec: Contract, gpu: Gpu, mma: Mma, rhs: TiledOperand, setup: _ConsumerSetup
) -> list[int]:
    n, widths, limit = count_typical(spec.n), [256, 192, 128, 64, 32], setup.max_block_n
    if isinstance(mma, Wgmma):
        m_tiles = count_typical(spec.batch) * ceil_div(count_typical(spec.m), setup.block_m)
        if m_tiles <= gpu.multiprocessors:  # This size makes just one full wave.
            widths.append(max(16, ceil_div(n, gpu.multiprocessors // m_tiles)))
    else:  # Multiply-adds hold a second accumulator, for the current stage.
        limit = min(limit, 512 // spec.accumulator.bytes)
    granule = math.lcm(mma.find_n_granule(rhs), spec.count_combined(spec.n))
    return sorted(
        {round_up(min(n, size), granule) for size in widths if size <= limit}, reverse=True
    )


def _list_patched(t: HopperGemmTiling) -> list[HopperGemmTiling]:
    """Return the tiling with each patch. Its steps need not fill a line, so they share k evenly."""
    if sizes.is_symbolic(num_points(t.spec.k)):
        return []
    block_k = round_up(ceil_div(num_points(t.lhs.k_axes), t.steps_per_tap), t.mma.k_granule)
    lhs, rhs = replace(t.lhs, block_k=block_k), replace(t.rhs, block_k=block_k)
    return [replace(t, lhs=lhs, rhs=rhs, patch=patch) for patch in list_patches(lhs)]


def _list_clusters(t: HopperGemmTiling, all_by_tma: bool) -> Iterator[HopperGemmTiling]:
    """Yield the tiling with no cluster, with each split-K, and with each operand multicast."""
    yield t
    if t.m_repeats == 1:
        for split_k in list_splits(t.gpu, math.prod(t.typical_grid), hint(t.steps_per_tap))[1:]:
            yield replace(t, split_k=split_k)
    if all_by_tma and not t.rhs_is_resident and t.consumers > 1:
        _, m_tiles, n_tiles = t.typical_grid
        # Each block's half of a tile must be whole groups of the swizzle's eight lines.
        if m_tiles > 1 and t.rhs.tile_lines % 16 == 0:
            yield replace(t, rhs=replace(t.rhs, multicast=True))
        if n_tiles > 1 and t.lhs.tile_lines % 16 == 0 and not t.patch:
            yield replace(t, lhs=replace(t.lhs, multicast=True))


def _list_raster_orders(t: HopperGemmTiling) -> list[bool]:
    """Return the values of `raster_n` with which neighbouring blocks have several tiles to take."""
    _, m_tiles, n_tiles = t.typical_grid
    if n_tiles == 1:
        return [False]
    if m_tiles == 1:
        return [True]
    if t.block_m == t.block_n and count_typical(t.spec.m) > count_typical(t.spec.n):
        # Square tiles tie in the estimate, so the first order shares the larger operand.
        return [True, False]
    return [False, True]


def _list_residual_stages(t: HopperGemmTiling) -> list[int]:
    if t.split_k > 1 or not find_residuals(t.spec, t.mma, t.panel_n):
        return []
    return [n for n in (4, 3, 2, 1) if t.epilogue_panels % n == 0]


def _choose_residual_stages(tiling: HopperGemmTiling) -> HopperGemmTiling:
    """Prefetch as many panels of the residuals as leave the main loop enough stages."""
    counts = _list_residual_stages(tiling)
    if not counts or tiling.preloads_epilogue:
        return tiling
    options = [tiling.with_rings(stages, n) for stages in (2, 1) for n in counts]

    def rate(t: HopperGemmTiling) -> tuple[int, ...]:
        useful_stages = min(t.stages, 4, hint(t.k_steps) + 1)
        return useful_stages, min(t.residual_stages, 2), t.epilogue_stages, t.stages

    best = max(options, key=rate)
    return best if best.fits else tiling


def _add_cache_hints(t: HopperGemmTiling) -> HopperGemmTiling:
    _, m_tiles, n_tiles = t.typical_grid
    lhs, rhs = replace(t.lhs, is_read_once=n_tiles == 1), replace(t.rhs, is_read_once=m_tiles == 1)
    return replace(t, lhs=lhs, rhs=rhs)


def _list_variants(t: HopperGemmTiling) -> list[HopperGemmTiling]:
    """Return the tiling with one of its finer knobs changed, in each way."""
    variants = [replace(t, max_stages=n) for n in (2, 3, 4, 6, 8, MAX_STAGES)]
    variants += [replace(t, max_raster_group=n) for n in (4, 8, 32)]
    variants += [replace(t, epilogue_stages=n) for n in (1, 2, 4) if n <= t.epilogue_panels]
    variants += [replace(t, residual_stages=n) for n in (0, *_list_residual_stages(t))]
    distinct = {tuple(variant.knobs.values()): variant for variant in variants}
    return [variant for variant in distinct.values() if variant.knobs != t.knobs]

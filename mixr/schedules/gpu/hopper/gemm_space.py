"""The ways to tile a contraction, from its sizes and the chip."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.gpu.common.mma import Fma, Mma, depth_step
from mixr.schedules.gpu.common.operands import MAX_GATHERED_DEPTH, Operand
from mixr.schedules.gpu.common.order import with_inner_columns
from mixr.schedules.gpu.common.tiles import evenly_strided
from mixr.schedules.gpu.hopper.gemm_cost import Estimate
from mixr.schedules.gpu.hopper.gemm_tiles import MAX_STAGES, Tiling
from mixr.schedules.gpu.hopper.patches import patches_of
from mixr.schedules.gpu.hopper.residuals import matrices
from mixr.schedules.gpu.hopper.split_k import splits
from mixr.schedules.gpu.hopper.wgmma import Wgmma, matrix_input
from mixr.schedules.gpu.tma.warp_specialization import ROWS
from mixr.targets import Gpu

# Rows of a tile, consumers, whether they alternate, and the most columns that their registers hold.
PLAIN_TEAMS = (128, 2, False, 256), (64, 1, False, 256)
COPYING_TEAMS = (192, 3, False, 192), (256, 2, False, 192), (128, 2, True, 192), (64, 2, True, 256)
"""These leave the producer few registers, so the copy engine must bring both operands."""


def tilings(spec: Contract, gpu: Gpu) -> Iterator[Tiling]:
    """By their estimates, and then each again with its finer settings changed."""
    inputs = matrix_input(gpu, (spec.lhs, spec.rhs), spec.accumulator, spec.tf32)
    mma = Wgmma(inputs, spec.accumulator) if inputs else Fma(spec.accumulator)
    fitting = (t for t in map(_with_residuals, _coarse(_arranged(spec), gpu, mma)) if t.fits)
    ranked = sorted(fitting, key=Estimate(spec))
    yield from map(_with_hints, ranked)
    yield from (fine for t in ranked for fine in _finer(_with_hints(t)) if fine.fits)


def _arranged(spec: Contract) -> Contract:
    """With the result's inner axis among the columns, and each side evenly strided if that is cheap."""
    spec = with_inner_columns(spec)
    for _ in range(2):
        loaded = [spec.lhs.offset] if isinstance(spec.lhs, Load) and not spec.lhs.predicate else []
        outer = evenly_strided(spec.m, [*loaded, spec.stores[0].offset], 2 * ROWS)
        outer = outer or evenly_strided(spec.m, loaded, ROWS)
        spec = replace(spec, batch=spec.batch + spec.m[:outer], m=spec.m[outer:]).transpose()
    return spec


def _operands(spec: Contract, mma: Mma) -> Iterator[tuple[Operand, Operand, int]]:
    """The ways to step through the depth: both sides, and the length of a step."""
    lhs = mma.operand(spec.lhs, spec.m, spec.k)
    rhs = mma.operand(spec.rhs, spec.n, spec.k)
    depth = num_points(spec.k)
    yield lhs, rhs, depth_step(mma, depth)
    by_tap = [replace(o, taps=spec.k[:-1], depth=spec.k[-1:]) for o in (lhs, rhs)]
    if any(new.box and not old.box for old, new in zip((lhs, rhs), by_tap)):
        yield by_tap[0], by_tap[1], depth_step(mma, num_points(spec.k[-1:]))
    whole = round_up(depth, mma.depth_granule)
    if isinstance(mma, Wgmma) and whole <= MAX_GATHERED_DEPTH and lhs.tiled(ROWS, whole).gathered:
        yield lhs, rhs, whole


def _coarse(spec: Contract, gpu: Gpu, mma: Mma) -> Iterator[Tiling]:
    widest = 256 if isinstance(mma, Wgmma) else 512 // spec.accumulator.bytes
    for lhs, rhs, depth in _operands(spec, mma):
        columns = num_points(spec.n)
        granule = math.lcm(mma.granule_for(rhs), spec.count_combined(spec.n))
        copied = bool(isinstance(mma, Wgmma) and lhs.box and rhs.box)
        for rows, consumers, alternate, most in PLAIN_TEAMS + COPYING_TEAMS * copied:
            widths = [256, 192, 128, 64, 32]
            others = num_points(spec.batch) * ceil_div(num_points(spec.m), rows)
            if isinstance(mma, Wgmma) and others <= gpu.multiprocessors:  # Just one full wave.
                widths.append(max(16, ceil_div(columns, gpu.multiprocessors // others)))
            rounded = {round_up(min(columns, n), granule) for n in widths if n <= min(most, widest)}
            for width in sorted(rounded, reverse=True):
                tiles = lhs.tiled(rows, depth), rhs.tiled(width, depth)
                whole = Tiling(spec, gpu, mma, *tiles, consumers, alternate)
                clustered = (
                    t for each in _patched(whole, copied) for t in _clustered(each, copied)
                )
                for t in (t for t in clustered if t.waves > alternate):
                    yield from (replace(t, across=across) for across in _directions(t))


def _patched(t: Tiling, copied: bool) -> Iterator[Tiling]:
    """As it is, and with each patch. Then steps need not fill a line, so they share the channels evenly."""
    yield t
    if copied:
        step = round_up(ceil_div(num_points(t.lhs.depth), t.steps_a_tap), t.mma.depth_granule)
        lhs, rhs = replace(t.lhs, step=step), replace(t.rhs, step=step)
        yield from (replace(t, lhs=lhs, rhs=rhs, patch=patch) for patch in patches_of(lhs))


def _directions(t: Tiling) -> list[bool]:
    """Square tiles tie in the estimate, so the first is that in which neighbours share the larger side."""
    tall = t.lhs.width == t.rhs.width and num_points(t.spec.m) > num_points(t.spec.n)
    return [across for across in (tall, not tall) if t.shape[1 + across] > 1] or [False]


def _clustered(whole: Tiling, copied: bool) -> Iterator[Tiling]:
    """With each block alone, with the depth split over a cluster, and with pairs that share loads."""
    yield whole
    if whole.slabs == 1:
        counts = splits(whole.gpu, math.prod(whole.shape), whole.steps_a_tap)
        yield from (replace(whole, split=count) for count in counts[1:])
    _, rows, columns = whole.shape
    if copied and not whole.resident and whole.consumers > 1:
        if rows > 1 and whole.rhs.sides[0] % 16 == 0:
            yield replace(whole, rhs=replace(whole.rhs, multicast=True))
        if columns > 1 and whole.lhs.sides[0] % 16 == 0 and not whole.patch:
            yield replace(whole, lhs=replace(whole.lhs, multicast=True))


def _fetch_counts(tiling: Tiling) -> list[int]:
    able = tiling.split == 1 and matrices(tiling.spec, tiling.mma)
    return [n for n in (4, 3, 2, 1) if able and tiling.panels % n == 0]


def _with_residuals(tiling: Tiling) -> Tiling:
    """As many panels ahead as leave the ring its stages. A tile that has few loads them at once."""
    options = [replace(tiling, fetched=n) for n in _fetch_counts(tiling) if not tiling.loads_early]
    options += [replace(option, slots=1) for option in options]

    def merit(t: Tiling) -> tuple[int, ...]:
        return min(t.stages, 4, t.steps + 1), min(t.fetched, 2), t.slots, t.stages

    best = max(options, key=merit, default=tiling)
    return best if best.fits else tiling


def _with_hints(tiling: Tiling) -> Tiling:
    _, rows, columns = tiling.shape
    lhs, rhs = replace(tiling.lhs, once=columns == 1), replace(tiling.rhs, once=rows == 1)
    return replace(tiling, lhs=lhs, rhs=rhs)


def _finer(t: Tiling) -> Iterator[Tiling]:
    changed = [replace(t, most_stages=n) for n in (2, 3, 4, 6, 8, MAX_STAGES)]
    changed += [replace(t, most_band=n) for n in (4, 8, 32)]
    changed += [replace(t, slots=n) for n in (1, 2, 4) if n <= t.panels]
    changed += [replace(t, fetched=n) for n in (0, *_fetch_counts(t))]
    distinct = {tuple(each.knobs.values()): each for each in changed}
    return (each for each in distinct.values() if each.knobs != t.knobs)

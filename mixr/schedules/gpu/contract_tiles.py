"""Choose a contraction's tiles from its sizes and the chip."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra.forms import Contract, step
from mixr.algebra.index import volume
from mixr.algebra.scalar import Load
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.gpu.epilogue import Epilogue, boxes
from mixr.schedules.gpu.mma import Fma, Mma, Wgmma, depth_step, matrix_input
from mixr.schedules.gpu.movers import MAX_GATHERED_DEPTH, Operand
from mixr.schedules.gpu.partials import joined_cycles, partial_bytes, splits
from mixr.schedules.gpu.team import BARRIER_BYTES, ROWS
from mixr.schedules.gpu.tiles import Box, evenly_strided
from mixr.targets import Gpu

MAX_STAGES = 12
STAGING_SLOTS = 2
MAX_RESIDENT_STEPS = 16
STEP_LATENCY = 400
"""Cycles that a lone consumer takes for a step of any size, as measured on an H100."""


@dataclass(frozen=True)
class Tiling:
    form: Contract
    gpu: Gpu
    mma: Mma
    lhs: Operand
    rhs: Operand
    split: int = 1

    @property
    def consumers(self) -> int:
        return self.lhs.width // ROWS

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tiles along the batch, the rows and the columns."""
        rows, columns = (ceil_div(volume(o.across), o.width) for o in (self.lhs, self.rhs))
        return volume(self.form.batch), rows, columns

    @property
    def waves(self) -> int:
        return ceil_div(math.prod(self.shape), self.gpu.multiprocessors)

    @property
    def steps(self) -> int:
        """Those that one block takes for a tile."""
        return volume(self.lhs.taps) * ceil_div(volume(self.lhs.depth), self.lhs.step * self.split)

    @property
    def rows(self) -> int:
        """Those of a tile that can be in the result."""
        return min(self.lhs.width, volume(self.form.rows))

    @property
    def partial_bytes(self) -> int:
        return (self.split > 1) * partial_bytes(self.form.accumulator, self.rows, self.rhs.width)

    @property
    def room(self) -> int:
        """Shared memory for operands."""
        slot = Epilogue.bytes_a_slot(self.form, self.mma, self.rhs.width, self.consumers)
        return (
            self.gpu.shared_bytes_per_block
            - STAGING_SLOTS * slot
            - self.partial_bytes
            - BARRIER_BYTES
        )

    @property
    def resident(self) -> bool:
        """Whether the right operand is the same for every tile, and stays in shared memory."""
        same = self.shape[2] == 1 and self.rhs.value.vars.isdisjoint(self.form.batch)
        needed = self.steps * self.rhs.bytes + min(4, self.steps + 1) * self.lhs.bytes
        return same and self.waves > 1 and self.steps <= MAX_RESIDENT_STEPS and needed <= self.room

    @property
    def streamed(self) -> tuple[Operand, ...]:
        return (self.lhs,) if self.resident else (self.lhs, self.rhs)

    @property
    def stages(self) -> int:
        room = self.room - self.resident * self.steps * self.rhs.bytes
        # Gathers go through the L1 cache, which has what shared memory leaves.
        most = 2 if self.lhs.gathered else MAX_STAGES
        return min(room // sum(o.bytes for o in self.streamed), most, self.steps * self.waves)

    @property
    def cycles(self) -> float:
        """An estimate for one multiprocessor: each step is bound by arithmetic or by its loads."""
        rows, columns = self.lhs.width, self.rhs.width
        if isinstance(self.mma, Wgmma):
            panels = self.lhs.step * self.mma.inputs.bytes / 128
            arithmetic = self.consumers * max(2 * columns, ROWS + columns) * panels
        else:
            arithmetic = (rows + 32) * (columns + 32) * self.lhs.step / 128
        loads = sum(o.cycles for o in self.streamed)
        copied = any(boxes(self.form, self.mma, columns))
        stores = columns * (4 if copied else 4 + self.rows / 8)
        tile = self.steps * max(arithmetic, loads, STEP_LATENCY / self.consumers) + 600 + stores
        # At equal work, three consumers measure up to a tenth slower than two.
        own = self.waves * tile * (1.1 if self.consumers == 3 else 1)
        read = [o for o in (self.lhs, self.rhs) if isinstance(o.box, Box)]
        return joined_cycles(self.gpu, own, read, self.split, self.partial_bytes)


def choose(form: Contract, gpu: Gpu) -> Tiling:
    inputs = matrix_input(gpu, (form.lhs, form.rhs), form.accumulator, form.tf32)
    mma = Wgmma(inputs, form.accumulator) if inputs else Fma(form.accumulator)
    candidates = (
        t
        for t in _tilings(_arranged(form), gpu, mma)
        if t.stages >= min(2 + (t.split > 1), t.steps)
    )
    best = min(candidates, key=lambda tiling: tiling.cycles)
    _, rows, columns = best.shape
    lhs, rhs = replace(best.lhs, once=columns == 1), replace(best.rhs, once=rows == 1)
    return replace(best, lhs=lhs, rhs=rhs)


def _arranged(form: Contract) -> Contract:
    """With the result's inner axis among the columns, and each side evenly strided if that is cheap."""
    if step(form.stores[0].offset, form.rows[-1]) == 1:
        form = form.transposed()
    for _ in range(2):
        loaded = [form.lhs.offset] if isinstance(form.lhs, Load) and not form.lhs.guards else []
        outer = evenly_strided(form.rows, [*loaded, form.stores[0].offset], 2 * ROWS)
        outer = outer or evenly_strided(form.rows, loaded, ROWS)
        form = replace(
            form, batch=form.batch + form.rows[:outer], rows=form.rows[outer:]
        ).transposed()
    return form


def _operands(form: Contract, mma: Mma) -> Iterator[tuple[Operand, Operand, int]]:
    """The ways to step through the depth: both sides, and the length of a step."""
    lhs = mma.operand(form.lhs, form.rows, form.depth)
    rhs = mma.operand(form.rhs, form.columns, form.depth)
    depth = volume(form.depth)
    yield lhs, rhs, depth_step(mma, depth)
    by_tap = [replace(o, taps=form.depth[:-1], depth=form.depth[-1:]) for o in (lhs, rhs)]
    if any(new.box and not old.box for old, new in zip((lhs, rhs), by_tap)):
        yield by_tap[0], by_tap[1], depth_step(mma, volume(form.depth[-1:]))
    whole = round_up(depth, mma.depth_granule)
    if isinstance(mma, Wgmma) and whole <= MAX_GATHERED_DEPTH and lhs.tiled(ROWS, whole).gathered:
        yield lhs, rhs, whole


def _tilings(form: Contract, gpu: Gpu, mma: Mma) -> Iterator[Tiling]:
    widest = 256 if isinstance(mma, Wgmma) else 512 // form.accumulator.bytes
    for lhs, rhs, depth in _operands(form, mma):
        columns, granule = volume(form.columns), mma.granule_for(rhs)
        copied = isinstance(mma, Wgmma) and lhs.box and rhs.box
        for consumers in (2, 1, 3) if copied else (2, 1):
            most = 192 if consumers == 3 else widest  # What their registers hold.
            widths = [256, 192, 128, 64, 32]
            others = volume(form.batch) * ceil_div(volume(form.rows), consumers * ROWS)
            if isinstance(mma, Wgmma) and others <= gpu.multiprocessors:  # Just one full wave.
                widths.append(max(32, ceil_div(columns, gpu.multiprocessors // others)))
            rounded = {round_up(min(columns, n), granule) for n in widths if n <= most}
            for width in sorted(rounded, reverse=True):
                tiles = lhs.tiled(consumers * ROWS, depth), rhs.tiled(width, depth)
                whole = Tiling(form, gpu, mma, *tiles)
                steps = ceil_div(volume(lhs.depth), depth)
                for split in splits(gpu, math.prod(whole.shape), steps):
                    yield replace(whole, split=split)

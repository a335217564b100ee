"""The ways to tile an attention kernel, from its sizes and the chip."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.forms import Attention
from mixr.algebra.index import volume
from mixr.schedules.builder import ceil_div, round_up
from mixr.schedules.gpu.hopper.epilogue import Epilogue
from mixr.schedules.gpu.hopper.partials import partial_bytes, splits
from mixr.schedules.gpu.hopper.team import BARRIER_BYTES, ROWS
from mixr.schedules.gpu.hopper.wgmma import Wgmma, matrix_input
from mixr.schedules.gpu.layout import PART
from mixr.schedules.gpu.mma import Fma, Mma, depth_step
from mixr.schedules.gpu.online_softmax import may_be_lazy
from mixr.schedules.gpu.operands import Operand
from mixr.schedules.gpu.trips import along_keys, arranged, score_matrices
from mixr.targets import Gpu

MAX_RESIDENT_DEPTH = 256
"""Deeper queries do not stay in shared memory: they come again with each block of keys."""


@dataclass(frozen=True)
class Tiling:
    form: Attention
    first: Mma
    second: Mma
    query: Operand
    key: Operand
    value: Operand
    biases: tuple[Operand, ...]
    """Loads of the score that vary along both rows and keys, and that the copy engine brings."""
    stages: int = 2
    query_stages: int = 1
    slots: int = 1
    split: int = 1
    lazy: bool = False

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "rows": self.query.width,
            "keys": self.key.width,
            "columns": self.value.width,
            "depth": self.key.step,
            "split": self.split,
            "stages": self.stages,
            "lazy": int(self.lazy),
        }

    @property
    def may_be_lazy(self) -> bool:
        return may_be_lazy(self.form) and self.key_blocks > 1

    @property
    def consumers(self) -> int:
        return self.query.width // ROWS

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tiles along the batch, the rows and the columns."""
        rows, columns = (ceil_div(volume(o.across), o.width) for o in (self.query, self.value))
        return volume(self.form.batch), rows, columns

    @property
    def key_blocks(self) -> int:
        return ceil_div(volume(self.form.keys), self.key.width)

    @property
    def depth_steps(self) -> int:
        return ceil_div(volume(self.form.depth), self.key.step)

    @property
    def rows(self) -> int:
        """Those of a tile that can be in the result."""
        return min(self.query.width, volume(self.form.rows))

    @property
    def partial_bytes(self) -> int:
        return (self.split > 1) * partial_bytes(self.form.accumulator, self.rows, self.value.width)

    @property
    def shared_bytes(self) -> int:
        queries = self.query_stages if self.depth_steps == 1 else self.stages
        streamed = sum(operand.bytes for operand in (self.key, self.value, *self.biases))
        slot = Epilogue.bytes_a_slot(self.form, self.second, self.value.width, self.consumers)
        weights = self.second.scratch_bytes(self.query.width, self.key.width)
        tiles = queries * self.query.bytes + self.stages * streamed
        return tiles + self.slots * slot + weights + self.partial_bytes + BARRIER_BYTES

    def fits(self, gpu: Gpu) -> bool:
        return self.shared_bytes <= gpu.shared_bytes_per_block

    @property
    def fits_registers(self) -> bool:
        """A thread holds its part of the result, of the scores, and of the weights before them."""
        words, keys = self.form.accumulator.bytes // 4, self.key.width
        gathered = [load for load in score_matrices(self.form) if load not in self.staged]
        held = self.value.width // 2 + keys // 2 + keys * self.second.inputs.bytes // 8 // words
        held += min(len(gathered), 2) * keys // 4
        held += keys // 8 * any(x.vars.isdisjoint(self.form.rows) for x in along_keys(self.form))
        if isinstance(self.second, Fma):
            held += self.value.width // 2
        computed = any(not o.box for o in (self.query, self.key, self.value))
        most = {1: 200, 2: 150 if computed else 196, 3: 0 if computed else 128}[self.consumers]
        return held * words <= most

    @property
    def staged(self) -> list[scalar.Scalar]:
        return [bias.value for bias in self.biases]

    def cycles(self, gpu: Gpu) -> float:
        """An estimate for one multiprocessor. Consumers hide each other's softmax behind products."""
        keys, depth = self.key.width, self.key.step * self.depth_steps
        rate = 32 if isinstance(self.first, Wgmma) else 32 / 24
        products = keys * (depth + self.value.width) / rate
        softmax = 5 * keys + 2 * self.value.width
        streamed = [self.key] * self.depth_steps + [self.value, *self.biases]
        streamed += [self.query] * self.depth_steps * (self.depth_steps > 1)
        loads = sum(o.cycles for o in streamed)
        turn = max(products, 0.56 * softmax) + 100
        block = max(self.consumers * turn, products + softmax + 150, loads)
        tile = ceil_div(self.key_blocks, self.split) * block + self.query.cycles + 1000
        tile += 4 * self.value.width + 600 * (
            self.value.width < min(PART, volume(self.form.columns))
        )
        staggered = 2 * (self.consumers - 1) * products  # Each starts after the one before.
        own = ceil_div(math.prod(self.shape), gpu.multiprocessors) * tile + staggered
        own *= 1.06 if keys > 128 else 1  # Measured: they leave few registers and few stages.
        read = sum(volume(o.value.vars) * o.value.type.bytes for o in (self.key, self.value))
        join = 2000 + (self.split - 1) * (300 + self.partial_bytes / 24 / self.split)
        return 0.9 * max(own, read / gpu.bytes_per_cycle) + 0.1 * own + join * (self.split > 1)


def tilings(form: Attention, gpu: Gpu) -> Iterator[Tiling]:
    """By their estimates, and then each again with its finer settings changed."""
    form = arranged(form, ROWS)
    fitting = (t for t in _coarse(form, gpu) if t.fits(gpu) and t.fits_registers)
    ranked = sorted(fitting, key=lambda tiling: (tiling.depth_steps > 1, tiling.cycles(gpu)))
    yield from (_completed(tiling, gpu) for tiling in ranked)
    for t in (_completed(tiling, gpu) for tiling in ranked):
        finer = [replace(t, stages=n) for n in (2, 3, 4, 6) if n != t.stages]
        finer += [replace(t, lazy=not t.lazy)] * t.may_be_lazy
        yield from (each for each in finer if each.fits(gpu))


def _completed(t: Tiling, gpu: Gpu) -> Tiling:
    """With the shared memory that is left put to use, and hints for the cache."""
    tiles = ceil_div(math.prod(t.shape), gpu.multiprocessors)
    extras = [{"slots": min(2, ceil_div(t.value.width, PART))}, {"query_stages": min(2, tiles)}]
    extras += [{"stages": n} for n in (3, 4) if n <= t.key_blocks * t.depth_steps * tiles]
    for extra in extras:
        if (roomier := replace(t, **extra)).fits(gpu):
            t = roomier
    _, rows, columns = t.shape
    once = rows == 1 and t.form.key.vars >= set(t.form.batch)
    key, value = replace(t.key, once=once and columns == 1), replace(t.value, once=once)
    lazy = t.may_be_lazy and t.value.width > PART and t.key_blocks >= 16 * t.split
    return replace(t, key=key, value=value, lazy=lazy)


def _coarse(form: Attention, gpu: Gpu) -> Iterator[Tiling]:
    scores = matrix_input(gpu, (form.query, form.key), form.product_type)
    weights = matrix_input(gpu, (form.value,), form.accumulator)
    if scores and weights:
        first, second = Wgmma(scores, form.product_type), Wgmma(weights, form.accumulator)
    else:
        first, second = Fma(form.product_type), Fma(form.accumulator)
    query = first.operand(form.query, form.rows, form.depth)
    key = first.operand(form.key, form.keys, form.depth)
    value = second.operand(form.value, form.columns, form.keys)
    matrices = (Operand(load, form.rows, form.keys) for load in score_matrices(form))
    biases = [m for m in matrices if m.value.type.bytes == 2 and m.box and not m.transposed]
    biases = biases[:2] if isinstance(first, Wgmma) else []

    depth = volume(form.depth)
    resident = [round_up(depth, first.depth_granule)] if depth <= MAX_RESIDENT_DEPTH else []
    granule = max(first.granule_for(key), second.depth_granule, 16)
    all_keys = round_up(volume(form.keys), granule)
    all_columns = round_up(volume(form.columns), second.granule_for(value))
    even = round_up(ceil_div(all_keys, ceil_div(all_keys, 128)), granule)
    for step in dict.fromkeys([*resident, depth_step(first, depth)]):
        for rows in 3 * ROWS, 2 * ROWS, ROWS:
            for keys in dict.fromkeys(min(all_keys, n) for n in (128, even, 96, 64, 32, 176)):
                for columns in dict.fromkeys(min(all_columns, n) for n in (256, 128, 64, 32)):
                    tiles = (
                        query.tiled(rows, step),
                        key.tiled(keys, step),
                        value.tiled(columns, keys),
                    )
                    staged = tuple(x.tiled(rows, keys) for x in biases)
                    whole = Tiling(form, first, second, *tiles, staged)
                    for split in splits(gpu, math.prod(whole.shape), whole.key_blocks):
                        yield replace(whole, split=split)

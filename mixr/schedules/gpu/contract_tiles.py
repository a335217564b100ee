"""One way to tile a contraction: what it needs of the chip, and how long it should take."""

import math
from dataclasses import dataclass
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.forms import Contract
from mixr.algebra.index import volume
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.epilogue import Epilogue, boxes, early_words
from mixr.schedules.gpu.mma import PART, Mma, Wgmma
from mixr.schedules.gpu.movers import Operand
from mixr.schedules.gpu.partials import joined_cycles, partial_bytes
from mixr.schedules.gpu.residuals import PANEL_BYTES, matrices
from mixr.schedules.gpu.team import BARRIER_BYTES, ROWS, WARPS
from mixr.schedules.gpu.tiles import Box
from mixr.targets import Gpu

MAX_STAGES = 12
MAX_RESIDENT_STEPS = 16
MAX_EARLY_WORDS = 48
STEP_LATENCY = 400
"""Cycles that a lone consumer takes for a step of any size, as measured on an H100."""


@dataclass(frozen=True)
class Tiling:
    form: Contract
    gpu: Gpu
    mma: Mma
    lhs: Operand
    rhs: Operand
    consumers: int
    alternate: bool = False
    split: int = 1
    slots: int = 2
    """Panels of the result that each warp stages for the copy engine."""
    fetched: int = 0
    """Panels of each residual that each warp fetches ahead."""
    most_stages: int = MAX_STAGES
    most_band: int = 16
    prefetches: bool = True

    @property
    def knobs(self) -> dict[str, int]:
        return {
            "rows": self.lhs.width,
            "columns": self.rhs.width,
            "depth": self.lhs.step,
            "by_tap": int(bool(self.lhs.taps)),
            "consumers": self.consumers,
            "alternate": int(self.alternate),
            "multicast": self.lhs.multicast + 2 * self.rhs.multicast,
            "split": self.split,
            "stages": self.stages,
            "slots": self.slots,
            "fetched": self.fetched,
            "band": self.band,
            "prefetch": int(self.prefetched is not None),
        }

    @property
    def slabs(self) -> int:
        """Products of 64 rows that a consumer makes in each step."""
        return self.lhs.width // ROWS // (1 if self.alternate else self.consumers)

    @property
    def panels(self) -> int:
        """Those of a tile that each consumer warp writes."""
        return self.slabs * ceil_div(self.rhs.width, PART)

    @property
    def paired(self) -> bool:
        return self.lhs.multicast or self.rhs.multicast

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Tiles, or pairs of them, along the batch, the rows and the columns."""
        rows, columns = (
            ceil_div(volume(own.across), own.width * (1 + other.multicast))
            for own, other in ((self.lhs, self.rhs), (self.rhs, self.lhs))
        )
        return volume(self.form.batch), rows, columns

    @property
    def band(self) -> int:
        """Tiles go down this many rows before the next column, so that a wave shares operands."""
        most = ceil_div(self.most_band, 1 + self.rhs.multicast) if self.shape[2] > 1 else 1
        return max(n for n in range(1, most + 1) if self.shape[1] % n == 0)

    @property
    def waves(self) -> int:
        return ceil_div(math.prod(self.shape), self.gpu.multiprocessors // (1 + self.paired))

    @property
    def steps_a_tap(self) -> int:
        return ceil_div(volume(self.lhs.depth), self.lhs.step * self.split)

    @property
    def steps(self) -> int:
        """Those that one block takes for a tile."""
        return volume(self.lhs.taps) * self.steps_a_tap

    @property
    def rows(self) -> int:
        """Those of a tile that can be in the result."""
        return min(self.lhs.width, volume(self.form.rows))

    @property
    def partial_bytes(self) -> int:
        return (self.split > 1) * partial_bytes(self.form.accumulator, self.rows, self.rhs.width)

    @cached_property
    def room(self) -> int:
        """Shared memory for operands."""
        slot = Epilogue.bytes_a_slot(self.form, self.mma, self.rhs.width, self.consumers)
        ahead = self.fetched and self.fetched * len(matrices(self.form, self.mma))
        others = self.slots * slot + ahead * WARPS * self.consumers * PANEL_BYTES
        return self.gpu.shared_bytes_per_block - others - self.partial_bytes - BARRIER_BYTES

    @cached_property
    def resident(self) -> bool:
        """Whether the right operand is the same for every tile, and stays in shared memory."""
        same = self.shape[2] == 1 and self.rhs.value.vars.isdisjoint(self.form.batch)
        needed = self.steps * self.rhs.bytes + min(4, self.steps + 1) * self.lhs.bytes
        fits = self.steps <= MAX_RESIDENT_STEPS and needed <= self.room
        return same and self.waves > 1 and fits and not self.paired

    @property
    def streamed(self) -> tuple[Operand, ...]:
        return (self.lhs,) if self.resident else (self.lhs, self.rhs)

    @cached_property
    def stages(self) -> int:
        room = self.room - self.resident * self.steps * self.rhs.bytes
        # Gathers go through the L1 cache, which has what shared memory leaves.
        most = 2 if self.lhs.gathered else self.most_stages
        return min(room // sum(o.bytes for o in self.streamed), most, self.steps * self.waves)

    @property
    def fits(self) -> bool:
        return self.stages >= min(2 + (self.split > 1), self.steps)

    @property
    def prefetched(self) -> int | None:
        """The operand to bring into L2 while the launch before still runs: a layer's weights."""
        sizes = [volume(o.value.vars) for o in (self.lhs, self.rhs)]
        side = int(sizes[1] >= sizes[0])
        copied = isinstance((self.lhs, self.rhs)[side].box, Box)
        return side if self.prefetches and self.waves == 1 and copied else None

    @property
    def loads_early(self) -> bool:
        """Whether a block with one small tile makes its epilogue's loads before its products."""
        alone = self.waves == 1 and self.slabs == 1 and self.rhs.width <= 2 * PART
        few = early_words(self.form, self.rhs.width) <= MAX_EARLY_WORDS
        return alone and few and isinstance(self.mma, Wgmma) and not self.fetched

    @cached_property
    def cycles(self) -> float:
        """An estimate for one multiprocessor: each step is bound by arithmetic or by its loads."""
        rows, columns = self.lhs.width, self.rhs.width
        if isinstance(self.mma, Wgmma):
            panels = self.lhs.step * self.mma.inputs.bytes / 128
            arithmetic = rows // ROWS * max(2 * columns, ROWS + columns) * panels
        else:
            arithmetic = (rows + 32) * (columns + 32) * self.lhs.step / 128
        loads = sum(o.cycles * (0.6 if o.multicast else 1) for o in self.streamed)
        copied = any(boxes(self.form, self.mma, columns))
        work = len(scalar.walk(store.value for store in self.form.stores))
        stores = 600 + self.slabs * columns * (4 + work / 3 + (0 if copied else self.rows / 8))
        products = self.steps * max(arithmetic, loads, STEP_LATENCY * ROWS / rows)
        own = self.waves * (products + stores)
        if self.alternate:
            own = self.waves * max(products + 100, (products + stores) / 2) + stores
        # At equal work, three consumers measure up to a tenth slower than two.
        own = own * (1.1 if self.consumers == 3 else 1) + 500 * self.paired
        read = [o for o in (self.lhs, self.rhs) if isinstance(o.box, Box)]
        return joined_cycles(self.gpu, own, read, self.split, self.partial_bytes)

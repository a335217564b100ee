"""A sum split over the blocks of a cluster, for problems with too few tiles to fill the chip.

Each block leaves its registers in its own shared memory, where its operands were. The tile is then
cut into pieces, at most one for each warp of the cluster, which adds that piece's parts in one
order. So there is no workspace and no second kernel, and results are the same from run to run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points
from mixr.dialects.simt import WARP
from mixr.dtypes import DType, i8
from mixr.schedules.builder import Address, IterArg, RegisterAxis, Value, ceil_div, sort_axes
from mixr.schedules.gpu.common.layout import WARP_ROWS, Layout
from mixr.schedules.gpu.tma.warp_specialization import Team
from mixr.targets import Gpu

STATE_CHUNKS = 4
"""Of 16 bytes: the most that a lane's maxima and sums of a softmax take."""


def splits(gpu: Gpu, tiles: int, steps: int) -> list[int]:
    """The sizes of cluster that leave each block a few steps, and that all run at once."""

    def fit(size: int) -> bool:
        # A cluster stays within one group of multiprocessors, so large ones leave some idle.
        return tiles <= sum(group // size for group in gpu.sms_per_gpc) and steps >= 2 * size

    return [1, *filter(fit, range(2, gpu.max_cluster + 1))]


def piece_width(rows: int, width: int, granule: int, warps: int) -> int:
    """The fewest columns with which so many warps cover a tile, at 16 rows each."""
    most = warps // ceil_div(rows, WARP_ROWS)
    return width // max(n for n in range(1, most + 1) if width % (n * granule) == 0 or n == 1)


def partial_bytes(dtype: DType, rows: int, width: int, piece: int) -> int:
    """Shared memory for a block's part of a tile."""
    chunks = width // piece * ceil_div(WARP_ROWS * piece * dtype.bytes, 16 * WARP)
    return ceil_div(rows, WARP_ROWS) * (chunks + STATE_CHUNKS) * WARP * 16


class Partials:
    """Of a tile's first `rows` rows. Make it when the scratch holds the operands and nothing else."""

    def __init__(self, team: Team, dtype: DType, rows: int, width: int, piece: int):
        self.team, self.dtype, self.piece = team, dtype, piece
        self.strips, self.pieces = ceil_div(rows, WARP_ROWS), width // piece
        self.run = RegisterAxis("z", 16 // dtype.bytes)
        if team.split > 1:
            b, size = team.b, partial_bytes(dtype, rows, width, piece)
            if size > b.scratch_bytes:
                b.allocate_scratch(i8, size - b.scratch_bytes)
            self.memory = b.alias_scratch(dtype, size // dtype.bytes, offset=0)

    @property
    def _number(self) -> Expr:
        """That of this warp's piece. Neighbouring pieces go to different blocks."""
        return self.team.warp * self.team.split + self.team.rank

    def finished(self, layout: Layout) -> tuple[Layout, Expr]:
        """What this warp has of the whole sum, and the column of the tile where that starts."""
        if self.team.split == 1:
            return layout, ZERO
        piece = replace(layout, width=self.piece, warp=self._number // self.pieces)
        return piece, self._number % self.pieces * self.piece

    @contextmanager
    def joined(
        self, layout: Layout, total: IterArg, state: Sequence[IterArg], merge: Callable[..., None]
    ) -> Iterator[None]:
        """In the body, `total` is this warp's piece of the whole sum, and `state` is for its rows.

        They start as the first block's values, and `merge` is given those of each later block.
        """
        team, b = self.team, self.team.b
        if team.split == 1:
            yield
            return
        team.consumers_barrier()  # Other warps may still be reading the operands.
        with b.if_then(b.test_predicate((RangeCheck(team.warp, self.strips),))):
            starts = range(0, layout.width, self.piece)
            pieces = [layout.part(total.value, start, self.piece)[1] for start in starts]
            self._publish([*pieces, *(cell.value for cell in state)])
        team.cluster_barrier()

        shapes = [pieces[0], *(cell.value for cell in state)]
        firsts = [self._number % self.pieces * self._chunks(pieces[0])]
        firsts += [
            ZERO + sum(map(self._chunks, pieces + shapes[1:i])) for i in range(1, len(shapes))
        ]
        with b.if_then(b.test_predicate((RangeCheck(self._number, self.strips * self.pieces),))):
            for cell, first, like in zip([total, *state], firsts, shapes):
                cell.value = self._read(0, first, like)
            for rank in range(1, team.split):
                merge(*(self._read(rank, first, like) for first, like in zip(firsts, shapes)))
            yield
        team.cluster_barrier(publishes=False)  # Shared memory lasts only as long as its block.

    def _chunks(self, value: Value) -> int:
        """A lane moves 16 bytes at a time."""
        return ceil_div(num_points(value.axes), self.run.extent)

    def _offset(self, strip: Expr, chunk: Expr) -> Expr:
        return ((chunk * self.strips + strip) * WARP + self.team.lane) * self.run.extent

    def _publish(self, values: Sequence[Value]) -> None:
        team, first = self.team, 0
        for value in values:
            chunk, count = RegisterAxis("y", self._chunks(value)), num_points(value.axes)
            elements = [i % count for i in range(chunk.extent * self.run.extent)]
            padded = value.shuffle(elements, sort_axes([chunk, self.run]))
            offset = self._offset(team.warp, chunk.expr + first) + self.run.expr
            team.evaluator.memory.store(padded, self.memory, offset)
            first += chunk.extent

    def _read(self, rank: int, first: Expr, like: Value) -> Value:
        b, strip = self.team.b, self._number // self.pieces
        offsets = (self._offset(strip, first + i) for i in range(self._chunks(like)))
        chunks = [
            b.cluster_load(Address(self.memory, offset), (self.run,), rank=rank)
            for offset in offsets
        ]
        return b.concat(chunks, like.axes)

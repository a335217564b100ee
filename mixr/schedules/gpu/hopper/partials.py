"""A sum split over the blocks of a cluster, for problems with too few tiles to fill the chip.

Each block leaves its registers in its own shared memory. The rows of each warp belong to one block,
which reads all the parts in one order. So there is no workspace and no second kernel, and results
are the same from run to run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mixr.algebra.index import ZERO, Bound, Expr, volume
from mixr.dialects import simt
from mixr.dialects.simt import WARP
from mixr.dtypes import DType
from mixr.schedules.builder import Cell, Element, Value, ceil_div
from mixr.schedules.gpu.hopper.team import Team
from mixr.schedules.gpu.layout import WARP_ROWS
from mixr.targets import Gpu


def splits(gpu: Gpu, tiles: int, steps: int) -> list[int]:
    """The sizes of cluster that leave each block a few steps, and that all run at once."""

    def fit(size: int) -> bool:
        # A cluster stays within one group of multiprocessors, so large ones leave some idle.
        # Cards differ in their groups, so a tenth of the chip is left as a margin.
        usable = gpu.multiprocessors * (1 if size == 2 else 0.91)
        placed = sum(group // size for group in gpu.groups)
        return tiles <= min(placed, usable / size) and steps >= 2 * size

    return [1, *filter(fit, range(2, gpu.max_cluster + 1))]


def partial_bytes(dtype: DType, rows: int, columns: int) -> int:
    """Shared memory for a block's part of a tile, with room for a softmax's state."""
    return ceil_div(rows, WARP_ROWS) * (WARP_ROWS * columns + 12 * WARP) * dtype.bytes + 16


@contextmanager
def joined(
    team: Team, rows: int, cells: Sequence[Cell], merge: Callable[[list[Value]], None]
) -> Iterator[None]:
    """The body runs once for a tile, after `merge` has taken the later blocks' values of `cells`.

    Only the first `rows` rows count.
    """
    if team.split == 1:
        yield
        return
    b, dtype, warps = team.b, cells[0].value.dtype, ceil_div(rows, WARP_ROWS)
    count, run = sum(volume(cell.value.axes) for cell in cells), Element("z", 16 // dtype.bytes)
    chunk = Element("y", ceil_div(count, run.extent))
    memory = b.scratch(dtype, chunk.extent * warps * WARP * run.extent, 16)

    def offset(chunk: Expr | int) -> Expr:
        return ((chunk * warps + team.warp) * WARP + team.lane) * run.extent

    counts = b.holds((Bound(team.warp, warps),))
    owns = b.index(team.rank).equals(b.index(team.warp % team.split))
    with b.when(counts):
        elements = [i % count for i in range(chunk.extent * run.extent)]
        values = (cell.value for cell in cells)
        held = b.result(simt.PickOp, dtype, (chunk, run), *values, elements=elements)
        team.evaluator.memory.store(held, memory, offset(chunk.expr) + run.expr)
    team.cluster_barrier()

    def part_of(rank: Expr) -> list[Value]:
        pieces = [
            b.result(simt.LoadPeerOp, dtype, (run,), memory, offset(i), rank)
            for i in range(chunk.extent)
        ]
        values, start = [], 0
        for axes in (cell.value.axes for cell in cells):
            elements = range(start, start := start + volume(axes))
            values.append(b.result(simt.PickOp, dtype, axes, *pieces, elements=elements))
        return values

    with b.when(counts & owns):
        for cell, value in zip(cells, part_of(ZERO)):
            cell.value = value
        with b.loop(team.split - 1, cells) as other:
            merge(part_of(other + 1))
        yield
    team.cluster_barrier()  # A block's shared memory lasts only as long as the block.

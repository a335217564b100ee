"""Split-K, and attention's split-KV, share one tile's sum among the blocks of a cluster.

They serve problems with too few tiles to fill the chip. Each block leaves its accumulators in its own
shared memory, where its operands were. The tile is then cut into slices of 16 rows, at most one for
each warp of the cluster. A warp reads its slice from every block through distributed shared memory,
and adds them in one order. So there is no workspace and no second kernel, and results are the same
from run to run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, RangeCheck, num_points
from mixr.algebra.kernel_spec import Attention, Contract
from mixr.dialects.simt import WARP
from mixr.dtypes import DType, i8
from mixr.schedules.builder import Address, IterArg, RegisterAxis, Value, ceil_div, sort_axes
from mixr.schedules.gpu.common.layout import WARP_M, AccumulatorLayout
from mixr.schedules.gpu.tma.warp_specialization import WarpSpecializedBlock
from mixr.targets import Gpu

CHUNK_BYTES = 16
"""A lane moves this much at a time."""
STATE_CHUNKS = 4
"""A lane's maxima and sums of a softmax take at most this many chunks."""


def list_splits(gpu: Gpu, tiles: int, steps: int) -> list[int]:
    """Return the cluster sizes that leave each block two steps, and whose clusters all run at once."""
    splits = range(2, min(gpu.max_cluster, steps // 2) + 1)
    return [1, *(size for size in splits if tiles <= count_clusters_at_once(gpu, size))]


def count_clusters_at_once(gpu: Gpu, size: int) -> int:
    """A cluster stays within one GPC, so large ones leave some multiprocessors idle."""
    return _count_clusters(gpu.sms_per_gpc, size)


@lru_cache(maxsize=256)
def _count_clusters(sms_per_gpc: tuple[int, ...], size: int) -> int:
    return sum(count // size for count in sms_per_gpc)


def choose_slice_width(rows: int, block_n: int, granule: int, warps: int) -> int:
    """Return the fewest columns with which so many warps cover a tile, at 16 rows each."""
    max_slices = warps // ceil_div(rows, WARP_M)
    counts = [n for n in range(2, max_slices + 1) if block_n % (n * granule) == 0]
    return block_n // max(counts, default=1)


def count_partial_bytes(dtype: DType, rows: int, block_n: int, slice_width: int) -> int:
    """Return the shared memory that holds one block's partial result of a tile."""
    chunks_per_slice = ceil_div(WARP_M * slice_width * dtype.bytes, CHUNK_BYTES * WARP)
    chunks = block_n // slice_width * chunks_per_slice + STATE_CHUNKS
    return ceil_div(rows, WARP_M) * chunks * WARP * CHUNK_BYTES


class SplitKReduction:
    """This reduces a tile's first `rows` rows over a cluster, and does nothing if there is no split.

    It reuses the start of shared memory, so make it when that holds the operands and nothing else.
    """

    def __init__(
        self,
        block: WarpSpecializedBlock,
        spec: Contract | Attention,
        rows: int,
        block_n: int,
        slice_width: int,
    ):
        self.block, self.slice_width, dtype = block, slice_width, spec.accumulator
        self.all_rows = num_points(spec.m)
        self.m_slices, self.n_slices = ceil_div(rows, WARP_M), block_n // slice_width
        self.in_chunk = RegisterAxis("z", CHUNK_BYTES // dtype.bytes)
        if block.split > 1:
            b, size = block.b, count_partial_bytes(dtype, rows, block_n, slice_width)
            if size > b.scratch_bytes:
                b.allocate_scratch(i8, size - b.scratch_bytes)
            self.memory = b.alias_scratch(dtype, size // dtype.bytes, offset=0)

    @property
    def _own_slice(self) -> Expr:
        """This warp reduces the slice of this number. Neighbouring slices go to different blocks."""
        return self.block.warp * self.block.split + self.block.cluster_rank

    def find_own_slice(self, layout: AccumulatorLayout) -> tuple[AccumulatorLayout, Expr]:
        """Return the layout of this warp's slice of the whole sum, and its first column in the tile."""
        if self.block.split == 1:
            return layout, ZERO
        m_slice, n_slice = self._own_slice // self.n_slices, self._own_slice % self.n_slices
        return replace(layout, width=self.slice_width, warp_row=m_slice), n_slice * self.slice_width

    @contextmanager
    def reduce(
        self,
        layout: AccumulatorLayout,
        acc: IterArg,
        state: Sequence[IterArg],
        merge: Callable[..., None],
    ) -> Iterator[None]:
        """In the body, `acc` is this warp's slice of the whole sum, and `state` is for its rows.

        They start as the first block's values, and `merge` is called with those of each later block.
        A warp that has no slice skips the body.
        """
        block, b = self.block, self.block.b
        if block.split == 1:
            yield
            return
        block.sync_consumers()  # Other warps may still be reading the operands.
        m_slices = self.m_slices
        if sizes.is_symbolic(self.all_rows):  # A short launch has fewer slices with any rows.
            m_slices = sizes.minimum(m_slices, ceil_div(self.all_rows, WARP_M))
        with b.if_then(b.test_predicate((RangeCheck(block.warp, m_slices),))):
            starts = range(0, layout.width, self.slice_width)
            slices = [layout.slice_columns(acc.value, n, self.slice_width) for n in starts]
            self._publish([*slices, *(each.value for each in state)])
        block.sync_cluster()

        # Each part that this warp reads is a first chunk, and a value of the same shape.
        slice_chunks = self._count_chunks(slices[0])
        parts = [(self._own_slice % self.n_slices * slice_chunks, slices[0])]
        next_chunk = len(slices) * slice_chunks
        for each in state:
            parts.append((ZERO + next_chunk, each.value))
            next_chunk += self._count_chunks(each.value)

        has_slice = RangeCheck(self._own_slice, m_slices * self.n_slices)
        with b.if_then(b.test_predicate((has_slice,))):
            for each, part in zip([acc, *state], parts):
                each.value = self._read(0, *part)
            for rank in range(1, block.split):
                merge(*(self._read(rank, *part) for part in parts))
            yield
        block.sync_cluster(release=False)  # Shared memory lasts only as long as its block.

    def _count_chunks(self, value: Value) -> int:
        return ceil_div(num_points(value.axes), self.in_chunk.extent)

    def _find_offset(self, m_slice: Expr, chunk: Expr) -> Expr:
        """The lanes' chunks lie side by side, so a warp's access meets no bank twice."""
        return ((chunk * self.m_slices + m_slice) * WARP + self.block.lane) * self.in_chunk.extent

    def _publish(self, values: Sequence[Value]) -> None:
        """Store a thread's values one after another, each padded to whole chunks."""
        first_chunk = 0
        for value in values:
            chunk, count = RegisterAxis("y", self._count_chunks(value)), num_points(value.axes)
            elements = [i % count for i in range(chunk.extent * self.in_chunk.extent)]
            padded = value.shuffle(elements, sort_axes([chunk, self.in_chunk]))
            offset = self._find_offset(self.block.warp, chunk.expr + first_chunk)
            self.block.evaluator.memory.store(padded, self.memory, offset + self.in_chunk.expr)
            first_chunk += chunk.extent

    def _read(self, rank: int, first_chunk: Expr, like: Value) -> Value:
        """Read a value of the shape of `like` from the shared memory of the block of this rank."""
        b, m_slice = self.block.b, self._own_slice // self.n_slices
        chunks = []
        for i in range(self._count_chunks(like)):
            address = Address(self.memory, self._find_offset(m_slice, first_chunk + i))
            chunks.append(b.cluster_load(address, (self.in_chunk,), rank=rank))
        return b.concat(chunks, like.axes)

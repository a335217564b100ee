"""Spell a block mask, which lists the blocks of keys that each block of queries sees.

The lists become a table with one state for each pair of blocks, and the mask of the scores reads that
through views. An attention kernel finds such a table in its score, and skips the blocks that it hides.
"""

import math
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.dtypes import i32
from mixr.frontend.builder.tensors import Tensor
from mixr.support.errors import Error

PARTIAL, FULL = 1, 2
MAX_SEARCHED = 1 << 23
"""A table is made by searching the lists if that takes at most so many steps, and else by a scatter."""


class ListedBlocks(NamedTuple):
    """Row r lists the blocks `indices[..., r, :counts[..., r]]`, in any order."""

    counts: Tensor
    indices: Tensor


def apply_block_mask(
    shape: tuple[int, ...],
    block_size: tuple[int, int],
    partial: ListedBlocks,
    full: ListedBlocks | None,
    is_visible: Tensor,
) -> Tensor:
    """Return the mask for scores of this shape. The lists' leading axes broadcast to those of the scores.

    It shows all of each `full` block, and the part of each `partial` one that `is_visible`.
    """
    rows, columns = ((n + size - 1) // size for n, size in zip(shape[-2:], block_size))
    table = _tabulate(partial, rows, columns, PARTIAL)
    if full is not None:
        table = table.op("max", _tabulate(full, rows, columns, FULL))
    for axis, size in zip((table.rank - 2, table.rank - 1), block_size):
        positions = table.builder.iota([shape[axis - table.rank]], 0)
        table = table.op("gather", positions / size, axis=axis)
    shown = table.equals(PARTIAL) & is_visible
    return shown if full is None else table.equals(FULL) | shown


def _tabulate(listed: ListedBlocks, rows: int, columns: int, state: int) -> Tensor:
    """Return a table of blocks that has `state` for the listed ones, and 0 for the others."""
    counts, indices = (x.to(i32) for x in listed)
    builder, axis = counts.builder, counts.rank - 1
    for given in counts.shape[axis], indices.shape[axis]:
        if not builder.assumptions.decide(given - rows):
            raise Error(f"the block mask has {given} rows of blocks, but the queries need {rows}")
    counts, indices = (x.take_run(axis, 0, rows) for x in (counts, indices))
    is_listed = builder.iota(indices.shape, axis + 1) < counts.reshape(*counts.shape, 1)
    shape = (*indices.shape[:-1], columns)
    steps = math.prod(shape) * indices.shape[-1]
    if sizes.is_symbolic(steps) or steps > MAX_SEARCHED:
        is_listed = is_listed & (indices >= 0) & (indices < columns)
        empty = indices.like(0).broadcast(shape)
        return empty.op("scatter_max", indices, is_listed.to(i32) * state, axis=axis + 1)
    listed_blocks = is_listed.select(indices, -1).reshape(*shape[:-1], 1, indices.shape[-1])
    matches = listed_blocks.equals(builder.iota((columns, 1), 0))
    return (matches.to(i32) * state).reduce("max", [-1], keep=False)

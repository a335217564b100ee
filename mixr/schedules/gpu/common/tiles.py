"""Tiles in shared memory have the 128-byte swizzle that TMA writes and wgmma reads.

A tile is a number of lines, each contiguous along one axis of its operand. Lines are cut into panels
that are 128 bytes wide, and the panels lie one after another. Within a panel, the 16-byte chunk c of
line i is stored at chunk c ^ (i % 8). So the same chunk of eight lines meets no bank twice.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import Address, Builder, round_up
from mixr.schedules.common.evaluate import Point

TILE_ALIGNMENT = 8 * SWIZZLE_BYTES
"""The swizzle's pattern repeats after eight lines, and the hardware derives it from the address."""


class TileOrigin(NamedTuple):
    """A tile of a result starts at row `m` and column `n`, in the batch that `point` gives."""

    point: Point
    m: Expr
    n: Expr


def panel_width(dtype: DType) -> int:
    return SWIZZLE_BYTES // dtype.bytes


@dataclass(frozen=True)
class SharedTile:
    """This is a swizzled tile of so many `lines`, from element `start` of a buffer on.

    Where threads both write and read a tile, it may differ from what TMA would write. Bit 3 of a
    line's number, and each further one, may change the pattern by its entry in `skews`. And the
    panels may be half as wide, so that two lines span the banks and share a pattern.
    """

    memory: SSAValue
    start: Expr
    lines: int
    skews: tuple[int, ...] = ()
    panel_bytes: int = SWIZZLE_BYTES

    @property
    def dtype(self) -> DType:
        return dtype_of(self.memory.type)

    @staticmethod
    def count_elements(
        dtype: DType, lines: int, line_length: int, panel_bytes: int = SWIZZLE_BYTES
    ) -> int:
        return lines * round_up(line_length, panel_bytes // dtype.bytes)

    def linearize(self, line: Expr | int, element: Expr) -> Expr:
        """Return an element's offset before the swizzle."""
        width = self.panel_bytes // self.dtype.bytes
        return self.start + (element // width * self.lines + line) * width + element % width

    def at(self, line: Expr | int, element: Expr = ZERO) -> Address:
        """Return a position's address for TMA or wgmma, which apply the swizzle themselves."""
        return Address(self.memory, self.linearize(line, element))

    def swizzle(self, b: Builder, line: Expr, element: Expr) -> Expr:
        """Return the offset at which an element is stored."""
        width, chunk_size = self.panel_bytes // self.dtype.bytes, 16 // self.dtype.bytes
        chunk = self.swizzle_chunk(b, line, element % width // chunk_size)
        line_start = self.linearize(line, element // width * width)
        return line_start + chunk * chunk_size + element % chunk_size

    def swizzle_chunk(self, b: Builder, line: Expr, chunk: Expr) -> Expr:
        """Return where in its panel a line's chunk lies, which is also which chunk lies there."""
        chunks = self.panel_bytes // 16
        pattern = b.index(line // (8 // chunks) % chunks)
        for bit, skew in enumerate(self.skews, 3):
            pattern ^= b.index(line // (1 << bit) % 2 * skew)
        return b.bind_variable(b.index(chunk) ^ pattern, chunks)

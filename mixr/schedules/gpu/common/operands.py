"""The operands of a product, in tiles, and how their memory can be read."""

from dataclasses import dataclass, replace
from functools import cached_property

from mixr.algebra import scalar
from mixr.algebra.index import Expr, num_points
from mixr.algebra.kernel_spec import Axes, find_main_load, is_inner, measure_step
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.gpu.common.tiles import Box, Tile
from mixr.schedules.gpu.tma.im2col import Window

MAX_GATHERED_DEPTH = 192


@dataclass(frozen=True)
class Operand:
    """One side of a product, in tiles of `width` along `across` by `step` along `depth`.

    `taps` are further axes of the sum. A tile has one position of them.
    `once` says that no two tiles of the result need the same tile of this.
    With `multicast`, two paired blocks need the same tile, and each copies half of it to both.
    """

    value: Scalar
    across: Axes
    depth: Axes
    width: int = 0
    step: int = 0
    taps: Axes = ()
    once: bool = False
    may_transpose: bool = True
    multicast: bool = False

    def tiled(self, width: int, step: int) -> "Operand":
        return replace(self, width=width, step=step)

    @cached_property
    def runs_across(self) -> bool:
        """Whether its memory runs along `across`, and not along the depth."""
        return is_inner(self.value, self.across) and not is_inner(self.value, self.depth)

    @property
    def transposed(self) -> bool:
        """Whether a tile's lines run along `across`. Tensor cores transpose only 16-bit types."""
        return self.runs_across and self.may_transpose

    @property
    def sides(self) -> tuple[int, int]:
        """A tile's number of lines, and their length."""
        return (self.step, self.width) if self.transposed else (self.width, self.step)

    @property
    def copied_lines(self) -> int:
        return self.sides[0] // (1 + self.multicast)

    @property
    def size(self) -> int:
        return Tile.size(self.value.type, *self.sides)

    @property
    def bytes(self) -> int:
        return self.size * self.value.type.bytes

    @cached_property
    def box(self) -> Box | Window | None:
        load = self.value
        if not isinstance(load, Load):
            return None
        axes = (self.depth, self.across) if self.transposed else (self.across, self.depth)
        box = None if load.predicate else Box.of(load.buffer, load.offset, *axes)
        if box or self.transposed:
            return box
        return Window.of(load, self.across, self.taps, self.depth)

    @cached_property
    def moves_in_runs(self) -> bool:
        """Whether 16 bytes of a tile's line can be read at once."""
        return self._in_runs((self.across if self.transposed else self.depth)[-1:])

    @cached_property
    def loads_in_runs(self) -> bool:
        """Whether 16 bytes can be read at once the way that its memory runs."""
        return self._in_runs((self.across if self.runs_across else self.depth)[-1:])

    def _in_runs(self, along: Axes) -> bool:
        run = 16 // self.value.type.bytes
        return num_points(along) % run == 0 and all(
            load.offset.stride(axis) in (0, 1)
            and all(k % run == 0 for atom, k in load.offset.terms if atom != axis)
            and load.type.bytes <= self.value.type.bytes
            for load in scalar.find_loads([self.value])
            for axis in along
        )

    @cached_property
    def gathered(self) -> bool:
        """Whether a thread fetches a whole line, element by element, as for an image of 3 channels.

        A tile must span the depth, which makes each element's offset a constant, and
        neighbouring lines must be near in memory.
        """
        load = find_main_load(self.value)
        if not load or not self.across or self.box or self.transposed or self.moves_in_runs:
            return False
        near = measure_step(load.offset, self.across[-1]) * load.type.bytes <= 16
        return near and num_points(self.depth) <= self.step <= MAX_GATHERED_DEPTH

    @property
    def cycles(self) -> float:
        """An estimate of a multiprocessor's time to fetch one tile."""
        if not self.box:  # Loads into registers cannot run ahead, so each tile waits for memory.
            return 600 + self.bytes / (32 if self.gathered else 24)
        # The copy engine takes twice as long over lines that do not start on a 32-byte sector.
        return self.bytes / (28 if self.box.pitch * self.value.type.bytes % 32 else 56)


@dataclass(frozen=True)
class Staged:
    """An operand's tile in shared memory."""

    operand: Operand
    tile: Tile

    def position(self, across: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """(line, along)"""
        return (depth, across) if self.operand.transposed else (across, depth)

"""Tiles in shared memory, and the copy engine's view of the tensors that they come from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, Var, delinearize_onto, num_points
from mixr.dialects import host
from mixr.dialects.simt import SWIZZLE_BYTES, TensorLayout
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import Address, Builder, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import Block

TILE_ALIGNMENT = 8 * SWIZZLE_BYTES
MAX_EXTENT = 2**31 - 2**16
"""Of an axis of the copy engine. Its coordinates are i32, also those of tiles that overhang."""


class Corner(NamedTuple):
    """Where a tile of a result starts. `point` places its batch."""

    point: Point
    row: Expr
    column: Expr


def panel_width(dtype: DType) -> int:
    return SWIZZLE_BYTES // dtype.bytes


@dataclass(frozen=True)
class Tile:
    """`lines` lines of elements, cut into swizzled panels that are 128 bytes wide.

    If it is `skewed`, every other eight lines swap their halves too. Lines 0-3 and 8-11, which a
    wave reads together, then meet no bank twice either.
    """

    memory: SSAValue
    start: Expr
    lines: int
    skewed: bool = False

    @property
    def dtype(self) -> DType:
        return dtype_of(self.memory.type)

    @staticmethod
    def size(dtype: DType, lines: int, length: int) -> int:
        return lines * round_up(length, panel_width(dtype))

    def unswizzled(self, line: Expr | int, along: Expr) -> Expr:
        """An element's offset before swizzling, which is how hardware is told of a position."""
        width = panel_width(self.dtype)
        return self.start + (along // width * self.lines + line) * width + along % width

    def at(self, line: Expr | int, along: Expr = ZERO) -> Address:
        """Return the address by which TMA and wgmma are told of a position in the tile."""
        return Address(self.memory, self.unswizzled(line, along))

    def offset(self, b: Builder, line: Expr, along: Expr) -> Expr:
        width, run = panel_width(self.dtype), 16 // self.dtype.bytes
        key = b.index(line % 8) ^ b.index(line // 8 % 2 * 4) if self.skewed else b.index(line % 8)
        chunk = b.bind_variable(b.index(along % width // run) ^ key, 8)
        return self.unswizzled(line, along // width * width) + chunk * run + along % run


@dataclass(frozen=True)
class Box:
    """A buffer as the copy engine sees it: lines of adjacent elements, in planes.

    All the other axes share the third coordinate, whose stride divides each of theirs.
    """

    buffer: Any
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    plane: Expr

    @staticmethod
    @lru_cache(maxsize=16)  # Each tiling of one kernel asks again.
    def of(
        buffer: Any, offset: Expr, lines: tuple[Var, ...], along: tuple[Var, ...]
    ) -> "Box | None":
        """None unless the access is strided and aligned as the copy engine needs."""
        unit = 16 // dtype_of(buffer.type).bytes
        line, element = Var("line", num_points(lines)), Var("element", num_points(along))
        flat = offset.substitute(
            delinearize_onto(line.expr, lines) | delinearize_onto(element.expr, along)
        )
        stride = flat.stride(line) if line.extent > 1 else unit
        if flat.stride(element) != 1 or stride is None or stride <= 0:
            return None
        rest = flat - element.expr - line.expr * stride
        step = rest.alignment or unit
        if math.gcd(stride, step) % unit or rest.bounds[0] < 0:
            return None
        shape = element.extent, line.extent, rest.bounds[1] // step + 1
        return (
            Box(buffer, shape, (stride, step), rest // step) if max(shape) <= MAX_EXTENT else None
        )

    @property
    def pitch(self) -> int:
        return self.strides[0]

    def tensor_map(self, block: Block, lines: int) -> SSAValue:
        """The kernel's parameter for copies of one panel of so many lines."""
        box = panel_width(dtype_of(self.buffer.type)), lines, 1
        return tensor_map(block, self.buffer, TensorLayout(self.shape, self.strides, box))

    def coordinates(self, point: Point, line: Expr, along: Expr) -> tuple[Expr, Expr, Expr]:
        return along, line, self.plane.substitute(point.at)


def tensor_map(block: Block, buffer: SSAValue, layout: TensorLayout) -> SSAValue:
    op = host.TensorMapOp(buffer, layout)
    block.host_ops.append(op)
    return block.b.argument(op.result)


def evenly_strided(axes: Sequence[Var], offsets: Sequence[Expr], tile: int) -> int:
    """How many outer axes of a group to treat as batch, so that the rest has one stride.

    The copy engine needs that. It is 0 where tiles would then overhang by much.
    """
    for outer in range(len(axes)):
        flat = Var("flat", num_points(axes[outer:]))
        placed = delinearize_onto(flat.expr, axes[outer:])
        if outer and round_up(flat.extent, tile) > 1.35 * flat.extent:
            break
        if all(offset.substitute(placed).stride(flat) is not None for offset in offsets):
            return outer
    return 0

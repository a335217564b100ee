"""In its tiled mode, TMA copies a box of a strided tensor, which a tensor map describes.

Every view here has three axes: the contiguous elements of a line, the lines, and planes. A batch of
5 row-major matrices of 100 x 64 has the shape (64, 100, 5) and the strides (64, 6400).
"""

import math
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.tensor_layout import TensorLayout
from mixr.dialects import host
from mixr.dialects.syntax import dtype_of, length_of
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.tiles import panel_width

MAX_EXTENT = 2**31 - 2**16
"""An axis may be this long. TMA's coordinates are i32, also those of tiles that overhang."""


def is_too_long(extent: int) -> bool:
    """Tell whether TMA cannot have such an axis. A symbolic one is checked at each launch."""
    return sizes.is_below(MAX_EXTENT, extent)


@dataclass(frozen=True)
class TmaTiledView:
    """This is a buffer as TMA sees it. All further axes of the access share the `plane` coordinate."""

    buffer: Any
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    plane: Expr

    @staticmethod
    @cache_while_scheduling
    def match(buffer: Any, offset: Expr, lines: Axes, elements: Axes) -> "TmaTiledView | None":
        """Return the view of an access, if its strides are regular and are multiples of 16 bytes."""
        alignment = 16 // dtype_of(buffer.type).bytes
        line, element = Var("line", num_points(lines)), Var("element", num_points(elements))
        flat = offset.substitute(
            delinearize_onto(line.expr, lines) | delinearize_onto(element.expr, elements)
        )
        line_stride = flat.stride(line) if line.extent != 1 else alignment
        if flat.stride(element) != 1 or line_stride is None:
            return None
        if line_stride == 0 or not sizes.is_nonnegative(line_stride):
            return None
        plane_offset = flat - element.expr - line.expr * line_stride
        plane_stride = plane_offset.alignment or alignment
        is_aligned = math.gcd(sizes.find_multiple(line_stride), plane_stride) % alignment == 0
        if not is_aligned or not sizes.is_nonnegative(plane_offset.bounds[0]):
            return None
        shape = element.extent, line.extent, plane_offset.bounds[1] // plane_stride + 1
        if any(map(is_too_long, shape)):
            return None
        return TmaTiledView(
            buffer, shape, (line_stride, plane_stride), plane_offset // plane_stride
        )

    @property
    def line_stride(self) -> int:
        return self.strides[0]

    def make_tensor_map(self, block: ThreadBlock, lines: int) -> SSAValue:
        """Return a tensor map whose box is one panel of so many lines."""
        box = panel_width(dtype_of(self.buffer.type)), lines, 1
        return add_tensor_map(block, self.buffer, TensorLayout(self.shape, self.strides, box))

    def find_coordinates(self, point: Point, line: Expr, element: Expr) -> tuple[Expr, ...]:
        return element, line, self.plane.substitute(point.at)


def add_tensor_map(block: ThreadBlock, buffer: SSAValue, layout: TensorLayout) -> SSAValue:
    """Return a new parameter of the kernel: a tensor map, which the host encodes at each launch."""
    last = sum((n - 1) * stride for n, stride in zip(layout.shape, (1, *layout.strides)))
    for room in length_of(buffer.type) - 1 - last, *(MAX_EXTENT - n for n in layout.shape):
        block.b.assume(sizes.drop_assumptions(room))
    op = host.TensorMapOp(buffer, layout)
    block.host_ops.append(op)
    return block.b.argument(op.result)

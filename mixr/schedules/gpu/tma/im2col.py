"""A convolution's image as the copy engine sees it in im2col mode.

One copy brings one tap of consecutive output pixels, a line of channels for each. The engine
steps through the pixels, wraps at the ends of rows and images, and fills the padding with zeros.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, Var, delinearize_onto, num_points, sum_exprs
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Load
from mixr.dialects.simt import TensorLayout
from mixr.dialects.syntax import dtype_of, length_of
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.tiles import MAX_EXTENT, panel_width, tensor_map

# CUDA Driver API, cuTensorMapEncodeIm2col.
MAX_STEP = 8
MAX_CORNER = {1: 32767, 2: 127, 3: 15}
"""By the number of axes that the window slides along."""


@dataclass(frozen=True)
class _Slide:
    """An axis of the image, read at step * pixel + tap."""

    pixel: Var
    step: int
    tap: Expr
    size: int
    stride: int

    @property
    def lower(self) -> int:
        return self.tap.bounds[0]

    @property
    def upper(self) -> int:
        return self.lower + (self.pixel.extent - 1) * self.step - (self.size - 1)

    @property
    def plain(self) -> bool:
        return self.step == 1 and self.tap == ZERO and self.size == self.pixel.extent


@dataclass(frozen=True)
class Window:
    buffer: Any
    channels: int
    pixels: tuple[Var, ...]
    """The axes that a tile's lines count through."""
    slides: tuple[_Slide, ...]
    """Innermost first. The last is plain, as the engine needs: it counts images."""

    @staticmethod
    @lru_cache(maxsize=8)  # Each tiling of one kernel asks again.
    def of(load: Load, pixels: Axes, taps: Axes, channels: Axes) -> "Window | None":
        """None unless the load is such a window, within the engine's limits."""
        channel = Var("channel", num_points(channels))
        offset = load.offset.substitute(delinearize_onto(channel.expr, channels))
        batch = sorted(offset.vars - {channel, *pixels, *taps}, key=str)
        guarded = {var for guard in load.predicate for var in guard.index.vars}
        free = [tap for tap in reversed(taps) if tap not in guarded]
        slides: list[_Slide] = []
        for pixel in reversed([*batch, *pixels]):
            if (slide := _slide(load, pixel, free)) is None or not slide.tap.vars <= set(taps):
                return None
            slides.append(slide)
        positions = [s.pixel.expr * s.step + s.tap for s in slides]
        if not slides or any(guard.index not in positions for guard in load.predicate):
            return None
        if len(slides) == 1 or not slides[-1].plain:
            slides.append(_Slide(Var("image", 1), 1, ZERO, 1, slides[-1].stride))

        most = MAX_CORNER.get(len(slides) - 1, -1)
        last = channel.extent - 1 + sum((s.size - 1) * s.stride for s in slides)
        fits = last < length_of(load.buffer.type) and all(
            s.stride * load.type.bytes % 16 == 0
            and s.step <= MAX_STEP
            and max(s.size, channel.extent) <= MAX_EXTENT
            and max(abs(s.lower), abs(s.upper), s.tap.bounds[1] - s.lower) <= most
            for s in slides
        )
        exact = offset == channel.expr + sum_exprs(x * s.stride for x, s in zip(positions, slides))
        window = Window(load.buffer, channel.extent, tuple(pixels), tuple(slides))
        return window if fits and exact else None

    @property
    def taps(self) -> int:
        return len(self.slides) - 1

    @property
    def pitch(self) -> int:
        return self.slides[0].stride

    def tensor_map(self, block: Block, lines: int) -> SSAValue:
        sliding = self.slides[:-1]
        layout = TensorLayout(
            shape=(self.channels, *(s.size for s in self.slides)),
            strides=tuple(s.stride for s in self.slides),
            box=(panel_width(dtype_of(self.buffer.type)), lines),
            steps=tuple(s.step for s in sliding),
            lower=tuple(s.lower for s in sliding),
            upper=tuple(s.upper for s in sliding),
        )
        return tensor_map(block, self.buffer, layout)

    def coordinates(self, point: Point, line: Expr, along: Expr) -> tuple[Expr, ...]:
        # A copy may run past the last pixel, but to start there is an illegal instruction.
        at = point.along(self.pixels, line % num_points(self.pixels)).at
        corner = (s.pixel.expr * s.step + s.lower for s in self.slides)
        taps = (s.tap - s.lower for s in self.slides[:-1])
        return along, *(x.substitute(at) for x in (*corner, *taps))


def _slide(load: Load, pixel: Var, free: list[Var]) -> _Slide | None:
    """A guard gives a padded axis away. Any other takes the first of the `free` taps that suits it."""
    moved = load.offset.stride(pixel) or 0
    bounds = [guard for guard in load.predicate if pixel in guard.index.vars]
    if moved <= 0 or len(bounds) > 1:
        return None
    if bounds:
        step = bounds[0].index.stride(pixel) or 0
        if step <= 0 or moved % step:
            return None
        tap = bounds[0].index - pixel.expr * step
        return _Slide(pixel, step, tap, bounds[0].limit, moved // step)
    for axis in free:
        stride = math.gcd(moved, apart := load.offset.stride(axis) or 0)
        if apart > 0 and max(moved, apart) // stride <= MAX_STEP:
            free.remove(axis)
            step, tap = moved // stride, axis.expr * (apart // stride)
            return _Slide(pixel, step, tap, (pixel.extent - 1) * step + tap.bounds[1] + 1, stride)
    return _Slide(pixel, 1, ZERO, pixel.extent, moved)

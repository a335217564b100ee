"""Draw a result's errors, with its last axis across and the others down.

A cell shows its worst element, so a right row would vanish among wrong ones. Cells therefore also end
where right rows meet wrong ones. A lone row then has cells of its own, and a label. So has a column.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixr.reference.compare import Verdict
from mixr.runtime.arrays import Array
from mixr.tools.report.markup import Markup, svg, tag
from mixr.verification.error_patterns import name_axes

MAX_CELLS, MAX_PIXELS = (64, 96), (320, 672)
MAX_EXTRA_EDGES = 16
TOP, CHARACTER, LINE = 40, 7, 14
"""These are pixels: the margin above the map, and the width and the height of a label's character."""
SHADES = [
    (0.0, "#f3f5f7", "equal"),
    (0.1, "#cfe1f2", "under a tenth of its bound"),
    (1.0, "#8ab6dc", "within its bound"),
    (10.0, "#f6a04d", "up to 10 times its bound"),
    (np.finfo(float).max, "#d7301f", "more"),
    (math.inf, "#3b0a45", "a stray NaN or infinity"),
]


@dataclass(frozen=True)
class _Side:
    """A side of the map runs along some axes of the result, and is cut into cells."""

    axes: Sequence[int]
    lengths: Sequence[int]
    span: int
    """A cell has at most this many rows or columns."""
    starts: list[int]
    pixels: int
    """Each cell is so long, however few elements it has."""
    marks: dict[int, str]
    """A short run of right or wrong rows starts at each key, and the value is its label's style."""

    @staticmethod
    def cut(axes: Sequence[int], shape: Sequence[int], is_wrong: Array, side: int) -> "_Side":
        span = 1 << max(0, math.ceil(math.log2(len(is_wrong) / MAX_CELLS[side])))
        edges = [0, *(np.flatnonzero(np.diff(is_wrong)) + 1).tolist(), len(is_wrong)]
        is_rare = is_wrong == (is_wrong.mean() <= 0.5)
        runs = [(a, b) for a, b in zip(edges, edges[1:]) if is_rare[a]][: MAX_EXTRA_EDGES // 2]
        starts = sorted({*range(0, len(is_wrong), span), *sum(runs, ())} - {len(is_wrong)})
        marks = {a: "bad" if is_wrong[a] else "good" for a, _ in runs}
        pixels = max(5, min(24, MAX_PIXELS[side] // len(starts)))
        return _Side(axes, [shape[axis] for axis in axes], span, starts, pixels, marks)

    @property
    def extent(self) -> int:
        return len(self.starts) * self.pixels

    def format_position(self, start: int) -> str:
        return ", ".join(map(str, np.unravel_index(start, self.lengths))) if self.axes else ""

    def format_title(self, names: Sequence[str]) -> str:
        return ", ".join(f"{names[axis]} (axis {axis})" for axis in self.axes)

    def list_labels(self, room: int) -> Iterator[tuple[float, str, str]]:
        """Yield each label's pixel, text and style. The marks come first, and each takes `room`."""
        step = self.span << max(0, math.ceil(math.log2(2 * room / self.pixels)))
        step = self.span if self.pixels >= room else step
        taken: list[float] = []
        for start in *self.marks, *range(0, self.starts[-1] + 1, step):
            pixel = (self.starts.index(start) + 0.5) * self.pixels
            if self.axes and all(abs(pixel - other) >= room for other in taken):
                taken.append(pixel)
                yield pixel, self.format_position(start), self.marks.get(start, "faint")


def draw_error_map(verdict: Verdict, is_image: bool = False) -> Markup:
    shape = verdict.off.shape
    if not verdict.off.size:
        return tag("p", "It has no elements.")
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    off = verdict.off.reshape(-1, shape[axes[-1]] if axes else 1)
    rows = _Side.cut(axes[:-1], shape, np.asarray(off.any(1)), 0)
    columns = _Side.cut(axes[-1:], shape, np.asarray(off.any(0)), 1)
    cells = np.where(verdict.off, np.maximum(verdict.excess, 1.5), verdict.excess).reshape(
        off.shape
    )
    for axis, side in enumerate((rows, columns)):
        cells = np.maximum.reduceat(cells, side.starts, axis)

    names = name_axes(len(shape), is_image)
    titles = rows.format_title(names), columns.format_title(names)
    left = 14 + CHARACTER * len(rows.format_position(len(off) - 1))
    parts = [
        tag("g", _draw_cells(cells, rows, columns), class_="heat"),
        tag("path", d=f"M0 0H{columns.extent}V{rows.extent}H0Z", class_="tick"),
        tag("text", f"→ {titles[1]}" if titles[1] else "", y=-26),
        tag("text", f"↓ {titles[0]}" if titles[0] else "", x=-left, y=rows.extent + 20),
        *_draw_labels(rows, columns),
    ]
    width = left + max(columns.extent + 20, CHARACTER * max(map(len, titles)) + 20)
    drawing = tag("g", parts, transform=f"translate({left} {TOP})")
    picture = svg(width, TOP + rows.extent + 28, "Errors by position", drawing)
    key = [tag("span", tag("i", style=f"background:{shade}"), text) for _, shade, text in SHADES]
    caption = f"The result is {'x'.join(map(str, shape)) or 'one element'}."
    if rows.span * columns.span > 1:
        caption += f" A cell is the worst of up to {rows.span} by {columns.span} elements."
    if rows.marks or columns.marks:
        caption += " A bold label starts a run of wrong (red) or right (blue) rows or columns."
    return tag("figure", picture, tag("figcaption", tag("p", caption), tag("p", key, class_="key")))


def _draw_cells(cells: Array, rows: _Side, columns: _Side) -> Iterator[Markup]:
    """Draw each run of equal cells in a row as one rectangle."""
    high, wide = rows.pixels, columns.pixels
    for y, levels in enumerate(np.searchsorted([limit for limit, _, _ in SHADES], cells)):
        starts = [0, *np.flatnonzero(np.diff(levels)) + 1]
        for x, end in zip(starts, [*starts[1:], len(levels)]):
            size = {"width": (end - x) * wide, "height": high}
            yield tag("rect", x=x * wide, y=y * high, **size, fill=SHADES[levels[x]][1])


def _draw_labels(rows: _Side, columns: _Side) -> Iterator[Markup]:
    for y, text, style in rows.list_labels(LINE):
        yield tag("path", d=f"M-4 {y}H0", class_="tick")
        yield tag("text", text, x=-7, y=y + 4, text_anchor="end", class_=style)
    room = CHARACTER * (1 + len(columns.format_position(columns.starts[-1])))
    for x, text, style in columns.list_labels(room):
        yield tag("path", d=f"M{x} -4V0", class_="tick")
        yield tag("text", text, x=x, y=-8, text_anchor="middle", class_=style)

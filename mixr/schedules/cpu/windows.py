"""Find a convolution in a contraction: a row axis and a depth axis that only appear as one sum.

If every index of the left operand has `2*row + tap` and neither term alone, the operand is an
image with that one axis. A block of rows then needs a small patch of it, where a matrix of all
their taps would repeat each pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Scalar
from mixr.schedules.cpu.boxes import Span, indices_of


@dataclass(frozen=True)
class Window:
    """`stride` and `dilation` have no common factor. The dilation may be negative."""

    row: Var
    tap: Var
    stride: int
    dilation: int

    def length(self, rows: int, taps: int) -> int:
        return self.stride * (rows - 1) + abs(self.dilation) * (taps - 1) + 1

    @property
    def pixel(self) -> Var:
        return Var(f"{self.row}_{self.tap}", self.length(self.row.extent, self.tap.extent))

    def position(self, row: Expr, tap: Expr, taps: int) -> Expr:
        """In a patch that serves so many taps."""
        return row * self.stride + tap * self.dilation - min(self.dilation, 0) * (taps - 1)

    def patch(self, rows: Span, taps: Span) -> Span:
        start = self.position(rows.start, taps.start, self.tap.extent - taps.size + 1)
        return Span((self.pixel,), self.length(rows.size, taps.size), start)


def windows_of(spec: Contract) -> list[Window]:
    sums = indices_of(spec.lhs)
    sums += [division.of for index in sums for division in index.find_divisions()]
    terms, found = [dict(each.terms) for each in sums], list[Window]()
    for row in spec.m:
        for tap in spec.k:
            pairs = [(t.get(row, 0), t.get(tap, 0)) for t in terms if row in t or tap in t]
            if not pairs or not all(pairs[0]):
                continue
            common = math.gcd(*pairs[0]) * (1 if pairs[0][0] > 0 else -1)
            window = Window(row, tap, pairs[0][0] // common, pairs[0][1] // common)
            if all(a * window.dilation == b * window.stride for a, b in pairs):
                found.append(window)

    def kept(window: Window) -> float:
        return window.pixel.extent / (window.row.extent * window.tap.extent)

    chosen: list[Window] = []
    for window in sorted(found, key=kept):
        if kept(window) < 1 and all(w.row != window.row and w.tap != window.tap for w in chosen):
            chosen.append(window)
    return sorted(chosen, key=lambda window: spec.m.index(window.row))


def image_of(operand: Scalar, windows: Sequence[Window]) -> Scalar:
    """The operand in terms of each window's `pixel`."""
    for window in windows:
        # Any row and tap with the right sum will do, and whole multiples of it give such a pair.
        taps = pow(window.dilation, -1, window.stride) or 1
        rows = (1 - taps * window.dilation) // window.stride
        total = window.pixel.expr + min(window.dilation, 0) * (window.tap.extent - 1)
        operand = scalar.substitute(operand, {window.row: total * rows, window.tap: total * taps})
    return operand

"""This module finds the convolution in an implicit GEMM, so that a schedule need not do im2col.

If every index of A has `2*row + tap` and neither term alone, for an axis `row` of m and an axis `tap`
of k, then A is an image with that one axis. A block of rows then needs only a small patch of it. With
3 taps, 8 rows read 17 pixels, where an im2col matrix would have 24 elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Atom, Expr, Var
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Scalar


@dataclass(frozen=True)
class ConvAxis:
    """Along this spatial axis, output `row` reads the pixel at stride * row + dilation * tap.

    The stride and the dilation have no common factor. The dilation is negative in a transposed
    convolution.
    """

    row: Var
    tap: Var
    stride: int
    dilation: int

    @property
    def pixel(self) -> Var:
        """This is the image's own axis, which takes the place of `row` and `tap`."""
        return Var(f"{self.row}_{self.tap}", self.count_pixels(self.row.extent, self.tap.extent))

    def count_pixels(self, rows: int, taps: int) -> int:
        """Return the length of the patch that so many rows and taps read."""
        return self.stride * (rows - 1) + abs(self.dilation) * (taps - 1) + 1

    def measure_patch_ratio(self, rows: int) -> float:
        """Return the size of the patch for so many rows, as a fraction of their im2col matrix.

        A symbolic number of rows counts as a large one.
        """
        rows = sizes.measure_magnitude(rows)
        return self.count_pixels(rows, self.tap.extent) / (rows * self.tap.extent)

    def locate_pixel(self, row: Expr, tap: Expr, taps: int) -> Expr:
        """Return the pixel that a row and a tap read, in a patch that serves so many taps."""
        return row * self.stride + tap * self.dilation - min(self.dilation, 0) * (taps - 1)


def find_conv_axes(spec: Contract) -> list[ConvAxis]:
    """Find the spatial axes of A along which a patch is smaller than im2col, in the order of m."""
    axes = match_conv_axes(spec.lhs, spec.m, spec.k)
    return [axis for axis in axes if axis.measure_patch_ratio(axis.row.extent) < 1]


def match_conv_axes(operand: Scalar, rows: Sequence[Var], taps: Sequence[Var]) -> list[ConvAxis]:
    """Pair rows with taps wherever a patch is no larger than im2col, in the order of the rows."""
    indices = [index for node in scalar.walk([operand]) for index in node.indices]
    indices += [division.of for index in indices for division in index.find_divisions()]
    sums = [dict(index.terms) for index in indices]
    found = [axis for row in rows for tap in taps if (axis := _match_axis(row, tap, sums))]

    def measure_ratio(axis: ConvAxis) -> float:
        return axis.measure_patch_ratio(axis.row.extent)

    chosen: list[ConvAxis] = []
    for axis in sorted(found, key=lambda axis: (measure_ratio(axis), abs(axis.dilation))):
        is_taken = any(other.row == axis.row or other.tap == axis.tap for other in chosen)
        if measure_ratio(axis) <= 1 and not is_taken:
            chosen.append(axis)
    return sorted(chosen, key=lambda axis: rows.index(axis.row))


def _match_axis(row: Var, tap: Var, sums: Sequence[dict[Atom, int]]) -> ConvAxis | None:
    """Return the spatial axis, if the coefficients of `row` and `tap` have one ratio in every sum."""
    pairs = [(each.get(row, 0), each.get(tap, 0)) for each in sums if row in each or tap in each]
    if not pairs or 0 in pairs[0] or sizes.is_symbolic(tap.extent):
        return None
    per_row, per_tap = pairs[0]
    if sizes.measure_magnitude(per_row) < 0:
        per_row, per_tap = -per_row, -per_tap
    common = sizes.gcd(per_row, per_tap)
    stride, dilation = per_row // common, per_tap // common
    if sizes.is_symbolic(stride, dilation) or any(a * dilation != b * stride for a, b in pairs):
        return None
    return ConvAxis(row, tap, stride, dilation)


def view_as_image(lhs: Scalar, conv_axes: Sequence[ConvAxis]) -> Scalar:
    """Rewrite A in terms of each spatial axis's `pixel`, which undoes the implicit im2col."""
    for axis in conv_axes:
        # Any row and tap with the right sum will do. This pair has the sum 1, so multiples serve.
        tap = pow(axis.dilation, -1, axis.stride) or 1
        row = (1 - tap * axis.dilation) // axis.stride
        position = axis.pixel.expr + min(axis.dilation, 0) * (axis.tap.extent - 1)
        lhs = scalar.substitute(lhs, {axis.row: position * row, axis.tap: position * tap})
    return lhs

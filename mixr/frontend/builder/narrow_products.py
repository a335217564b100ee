"""Build dots and convolutions of 8-bit levels, with their zero points taken out of the sum.

    Σ (a - za)(b - zb) = Σ ab - za Σ b - zb (Σ a - za n)

So the product itself reads bare levels, as matrix instructions need. The other sums are built
first, so that all the corrections join its epilogue. Integers may wrap on the way, and end exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mixr.dtypes import f32, i8, i32
from mixr.frontend.builder.lengths import broadcast_shapes
from mixr.frontend.builder.tensors import Tensor

SIGN_BIT = 128


@dataclass(frozen=True)
class Levels:
    """These are signed integers or floats of 8 bits. A zero point has 32 bits, and broadcasts to them."""

    values: Tensor
    zero_point: Tensor | None = None

    @staticmethod
    def of(values: Tensor, zero_point: Tensor | None) -> "Levels":
        """Take levels of any sign. Unsigned ones move down by 128, and their zero point with them."""
        if values.dtype.is_unsigned:
            return Levels(to_signed(values), shift_zero_point(values, zero_point))
        if values.dtype.is_float:
            return Levels(values, _drop_if_zero(zero_point and zero_point.to(f32)))
        return Levels(values, _drop_if_zero(zero_point and zero_point.to(i32)))


def to_signed(values: Tensor) -> Tensor:
    """Return unsigned bytes less 128."""
    return (values ^ SIGN_BIT).to(i8)


def shift_zero_point(values: Tensor, zero_point: Tensor | None) -> Tensor | None:
    """Return the zero point that some unsigned levels have after `to_signed`."""
    zero_point = zero_point.to(i32) if zero_point else values.builder.constant(0, i32)
    return _drop_if_zero(zero_point - SIGN_BIT)


def _drop_if_zero(x: Tensor | None) -> Tensor | None:
    return None if x is None or (x.data is not None and not x.data.any()) else x


def multiply_levels(a: Levels, b: Levels) -> Tensor:
    """Multiply matrices by NumPy's rules. A zero point has length 1 along the sum."""
    x, y = a.values, b.values
    left = x.reshape(1, *x.shape) if x.rank == 1 else x
    right = y.reshape(*y.shape, 1) if y.rank == 1 else y
    corrections: list[Tensor] = []
    if a.zero_point:
        corrections.append(a.zero_point * right.to(i32).reduce("sum", [-2]))
    if b.zero_point:
        centred = left.to(i32) - a.zero_point if a.zero_point else left.to(i32)
        corrections.append(b.zero_point * centred.reduce("sum", [-1]))
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if any(n != 1 for n in right.shape[:-2]):
        right = right.broadcast((*batch, *right.shape[-2:]))
    left = left.broadcast((*batch, *left.shape[-2:]))
    total = left.op("quant_dot", right, dtype=f32 if x.dtype.is_float else i32)
    for correction in corrections:
        total -= correction
    return total.reshape(*batch, *x.shape[-2:-1], *(y.shape[-1:] if y.rank > 1 else ()))


def convolve_levels(image: Levels, filters: Levels, settings: Mapping[str, Any]) -> Tensor:
    """Convolve by a `convolution`'s attributes. A zero point may differ between images, or filters.

    Padding stands for the image's zero point, so near a border the corrections have fewer terms.
    """
    x, w, groups = image.values, filters.values, settings["group"]
    is_padded = any(n != 0 for n in settings["padding"])

    def convolve(x: Tensor, w: Tensor) -> Tensor:
        return x.op("quant_convolution", w, dtype=f32 if x.dtype.is_float else i32, **settings)

    def make_ones(*shape: int) -> Tensor:
        return x.builder.constant(1, i8).broadcast(shape)

    def sum_taps(w: Tensor) -> Tensor:
        if is_padded:
            return convolve(make_ones(1, *x.shape[1:]), w)
        return align_with_channels(w.to(i32).reduce("sum", range(1, w.rank)), x.rank)

    corrections = [image.zero_point * sum_taps(w)] if image.zero_point else []
    if filters.zero_point:
        sums = convolve(x, ones := make_ones(groups, *w.shape[1:]))
        if image.zero_point:
            sums -= image.zero_point * sum_taps(ones)
        if groups > 1:
            batch, _, *sides = sums.shape
            sums = sums.reshape(batch, groups, 1, *sides)
            sums = sums.broadcast((batch, groups, w.shape[0] // groups, *sides))
            sums = sums.reshape(batch, w.shape[0], *sides)
        corrections.append(align_with_channels(filters.zero_point, x.rank) * sums)
    total = convolve(x, w)
    for correction in corrections:
        total -= correction
    return total


def align_with_channels(by_filter: Tensor, rank: int) -> Tensor:
    """Shape one value for each filter, or one for all, so that it broadcasts to a convolution's result."""
    return by_filter.reshape(1, by_filter.count, *[1] * (rank - 2))

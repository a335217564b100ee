"""A pool is a view of its windows, and then a reduction over their taps."""

import math
from collections.abc import Sequence

import numpy as np

from mixr.algebra import sizes
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, i64
from mixr.frontend.builder.convolutions import WindowGeometry
from mixr.frontend.builder.tensors import Tensor, arange, check_table_size


class PoolWindows:
    """These are the windows over the spatial axes of some images. A pool reduces `tap_axes`."""

    def __init__(self, x: Tensor, taps: Sequence[int], geometry: WindowGeometry, rounds_up: bool):
        self.builder, self.lengths, self.taps = x.builder, x.shape[2:], taps
        self.geometry, self.rounds_up = geometry, rounds_up
        self.tap_axes = range(3, 3 + 2 * len(taps), 2)
        self.counts = [self._count_windows(i) for i in range(len(self.taps))]

    def _count_windows(self, i: int) -> int:
        """With ceil_mode a last window hangs over, unless it would start past the input."""
        geometry, stride = self.geometry, self.geometry.strides[i]
        beyond = geometry.high_pads[i] - geometry.dilated_sizes[i] + stride
        if self.rounds_up:
            beyond = max(beyond, min(beyond, 0) + stride - 1)
        count = (geometry.low_pads[i] + self.lengths[i] + beyond) // stride
        if sizes.is_symbolic(count):
            return sizes.as_length(count)
        check_table_size(max(count, 1), self.taps[i])
        return max(count, 0)

    def _find_overhang(self, i: int) -> int:
        """Return how far the last window reaches past the input, or a bound if that varies."""
        geometry, stride = self.geometry, self.geometry.strides[i]
        reach = (self.counts[i] - 1) * stride + geometry.dilated_sizes[i]
        overhang = sizes.drop_assumptions(reach - geometry.low_pads[i] - self.lengths[i])
        if sizes.is_symbolic(overhang):
            return geometry.high_pads[i] + (stride - 1 if self.rounds_up else 0)
        return 0 if self.counts[i] == 0 else max(overhang, 0)

    def gather_windows(self, x: Tensor, fill: float) -> Tensor:
        """Pad `x` with `fill`, and follow each of its spatial axes with an axis of taps."""
        geometry, high_pads = self.geometry, [*map(self._find_overhang, range(len(self.taps)))]
        if any(pad != 0 for pad in geometry.low_pads + high_pads):
            x = x.op("pad", fill, pads=[0, 0, *geometry.low_pads, 0, 0, *high_pads])
        for i, axis in enumerate(self.tap_axes):
            steps = geometry.strides[i], geometry.dilations[i]
            x = x.take_evenly(axis - 1, 0, steps, (self.counts[i], self.taps[i]))
        return x

    def take_maxima(self, x: Tensor) -> Tensor:
        return self._gather_above_least(x).reduce("max", self.tap_axes, keep=False)

    def mark_maxima(self, x: Tensor) -> Tensor:
        """Return which taps of each window have its maximum. A NaN counts as one."""
        windows = self._gather_above_least(x)
        return windows.equals(windows.reduce("max", self.tap_axes)) | windows.is_nan()

    def _gather_above_least(self, x: Tensor) -> Tensor:
        return self.gather_windows(x, -math.inf if x.dtype.is_float else x.dtype.limits[0])

    def count_taps(self, with_padding: bool, dtype: DType) -> Tensor:
        """Return each window's divisor in an average. Taps that ceil_mode adds never count."""
        check_table_size(*(n for n in self.counts if not sizes.is_symbolic(n)))
        geometry, table, computed = self.geometry, np.ones(()), list[Tensor]()
        for i, (low, length) in enumerate(zip(geometry.low_pads, self.lengths)):
            start, end = (
                (0, low + length + geometry.high_pads[i]) if with_padding else (low, low + length)
            )
            inside: Array = np.ones(1)
            if not sizes.is_symbolic(length):
                at = arange(self.counts[i])[:, None] * geometry.strides[i]
                at = at + arange(self.taps[i]) * geometry.dilations[i]
                inside = ((at >= start) & (at < end)).sum(1)
            elif start == 0 and sizes.is_at_most(low + length + self._find_overhang(i), end):
                inside *= self.taps[i]
            else:
                computed.append(self._count_taps_within(i, start, end))
            table = table[..., None] * inside
        counts = self.builder.constant(
            table.flat[0] if len(np.unique(table)) == 1 else table, dtype
        )
        return math.prod((x.to(dtype) for x in computed), start=counts)

    def _count_taps_within(self, i: int, start: int, end: int) -> Tensor:
        """Count each window's taps from `start` to `end`, along a symbolic axis."""
        first = self.builder.iota(self.counts, i, i64) * self.geometry.strides[i]
        dilation = self.geometry.dilations[i]

        def count_before(position: int) -> Tensor:
            distance = (first.like(position + dilation - 1) - first).op("max", 0)
            return (distance if dilation == 1 else distance / dilation).op("min", self.taps[i])

        return count_before(end) - count_before(start)


def list_offsets(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Return the offset of each element of `x` in a layout with these strides."""
    if x.is_symbolic:
        terms = [x.iota(axis) * stride for axis, stride in enumerate(strides)]
        return sum(terms[1:], terms[0])
    check_table_size(x.count)
    grids = np.indices(x.shape, np.int64, sparse=True)
    return x.builder.constant(sum(stride * grid for stride, grid in zip(strides, grids)), i64)

"""Read images at positions that come from data, as a warp, a crop or a deformed window does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.dtypes import DType, i32, i64
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, widen_to_f32

CUBIC_A = -0.75
FAR = float(1 << 29)
"""A coordinate is clamped to this distance, so that its taps and their reflections fit 32 bits."""


class Taps(NamedTuple):
    """A point's taps along one axis of an image lie on the last axis of these tensors."""

    position: Tensor
    weight: Tensor | None = None
    inside: Tensor | None = None
    """If this is given, a tap counts only where it holds."""


@dataclass(frozen=True)
class Pixels:
    """These are the pixels of a batch of images, as the rows of one table with a column for each channel."""

    table: Tensor
    sides: tuple[int, ...]

    @staticmethod
    def of(images: Tensor) -> "Pixels":
        batch, channels, *sides = images.shape
        table = images.move_axis(1, -1).reshape(batch * math.prod(sides), channels)
        return Pixels(table, tuple(sides))

    @property
    def index_type(self) -> DType:
        return i32 if sizes.is_below(self.table.shape[0], int(FAR)) else i64

    def read_terms(self, image: Tensor, along: Sequence[Taps]) -> Tensor:
        """Return weighted pixels, with the points' axes, then the taps of each side, then the channels."""
        rank = len(self.sides)

        def spread(x: Tensor, axis: int, *channels: int) -> Tensor:
            taps = (x.shape[-1] if i == axis else 1 for i in range(rank))
            return x.reshape(*x.shape[:-1], *taps, *channels)

        row = spread(image, 0).to(self.index_type)
        for axis, (side, taps) in enumerate(zip(self.sides, along, strict=True)):
            row = row * side + spread(taps.position, axis).to(self.index_type)
        terms = widen_to_f32(self.table.op("gather", row, axis=0))
        if weights := [spread(x.weight, axis, 1) for axis, x in enumerate(along) if x.weight]:
            terms = terms.to(weights[0].dtype) * math.prod(weights[1:], start=weights[0])
        for axis, taps in enumerate(along):
            terms = spread(taps.inside, axis, 1).select(terms, 0) if taps.inside else terms
        return terms

    def interpolate(self, image: Tensor, along: Sequence[Taps]) -> Tensor:
        return self.read_terms(image, along).reduce("sum", range(-1 - len(along), -1), keep=False)


def _append_axis(x: Tensor) -> Tensor:
    return x.reshape(*x.shape, 1)


def _to_index(position: Tensor) -> Tensor:
    return position.op("max", -FAR).op("min", FAR).to(i32)


def find_taps(point: Tensor, mode: str) -> Taps:
    """Return the taps of a "nearest", "linear" or "cubic" filter. They may lie outside the image."""
    if mode == "nearest":
        return Taps(_to_index(point.op("nearbyint")))
    floor = point.op("floor")
    steps = point.builder.iota([2], 0) if mode == "linear" else point.builder.iota([4], 0) - 1
    d = (point - floor - steps.to(point.dtype)).op("abs")
    if mode == "linear":
        return Taps(_to_index(floor) + steps, 1 - d)
    near = ((CUBIC_A + 2) * d - (CUBIC_A + 3)) * d * d + 1
    far = ((CUBIC_A * d - 5 * CUBIC_A) * d + 8 * CUBIC_A) * d - 4 * CUBIC_A
    return Taps(_to_index(floor) + steps, (d <= 1).select(near, far))


def pad_taps(taps: Taps, side: int, padding: str, align_corners: bool = False) -> Taps:
    """Bring taps into an axis, by the padding "zeros", "border" or "reflection"."""
    index = taps.position
    if padding == "reflection":
        # The mirrors stand on the outer pixels if the corners are aligned, and else beside them.
        gap, period = (0, sizes.maximum(2 * side - 2, 1)) if align_corners else (1, 2 * side)
        index = (index < 0).select(-gap - index, index).op("fmod", period)
        return taps._replace(
            position=(index < side).select(index, index.like(period - gap) - index)
        )
    clamped = index.op("max", 0).op("min", side - 1)
    return Taps(clamped, taps.weight, clamped.equals(index) if padding == "zeros" else None)


def make_affine_grid(matrices: Tensor, sides: Sequence[int], align_corners: bool) -> Tensor:
    """Return the grid of an image's own points, each moved by its image's matrix."""
    (batch, rank, _), wide = matrices.shape, widen_to_f32(matrices)
    columns = [wide.take_run(2, i, 1).reshape(batch, *[1] * rank, rank) for i in range(rank + 1)]
    grid = columns[-1]
    for axis, side in enumerate(sides):
        steps = wide.builder.iota((*sides, 1), axis).to(wide.dtype) * 2
        point = (steps / sizes.maximum(side - 1, 1) if align_corners else (steps + 1) / side) - 1
        grid += point * columns[rank - 1 - axis]
    return grid.to(matrices.dtype)


def sample_grid(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """Read images at a grid's points. Its last axis has their coordinates, from -1 to 1, x first."""
    pixels, taps = Pixels.of(x), list[Taps]()
    for axis, side in enumerate(pixels.sides):
        column = grid.take_run(grid.rank - 1, len(pixels.sides) - 1 - axis, 1)
        shifted = widen_to_f32(column) + 1
        position = shifted / 2 * (side - 1) if align_corners else (shifted * side - 1) / 2
        taps.append(pad_taps(find_taps(position, mode), side, padding, align_corners))
    image = x.builder.iota(grid.shape, 0, pixels.index_type)
    return pixels.interpolate(image, taps).to(x.dtype).move_axis(-1, 1)


def convolve_deformed(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    strides: Sequence[int],
    dilations: Sequence[int],
    low_pads: Sequence[int],
) -> Tensor:
    """Convolve with windows whose taps each move by an offset, and are scaled by a mask.

    `offsets` has the axes (batch, group of channels, tap, spatial axis, *outputs), and `mask` lacks
    the fourth. The result is in f32 at least.
    """
    (batch, channels, *sides), (count, depth, *window) = x.shape, filters.shape
    _, offset_groups, taps, rank, *outputs = offsets.shape
    pixels = Pixels.of(x.reshape(batch * offset_groups, channels // offset_groups, *sides))
    shape, iota = (batch, offset_groups, taps, *outputs, 1), x.builder.iota
    along: list[Taps] = []
    for axis, side in enumerate(sides):
        tap = (iota(shape, 2) / math.prod(window[axis + 1 :])).op("fmod", window[axis])
        usual = iota(shape, 3 + axis) * strides[axis] + tap * dilations[axis] - low_pads[axis]
        offset = widen_to_f32(offsets.take_run(3, axis, 1).reshape(*shape))
        position = usual.to(offset.dtype) + offset
        along.append(pad_taps(find_taps(position, "linear"), side, "zeros"))
    samples = pixels.interpolate(iota(shape, 0) * offset_groups + iota(shape, 1), along)
    if mask:
        samples *= _append_axis(widen_to_f32(mask))

    groups, points = channels // depth, batch * math.prod(outputs)
    by_point = samples.to(x.dtype).transpose(0, *range(3, 3 + rank), 2, 1, 3 + rank)
    columns = by_point.reshape(points, taps, groups, depth).transpose(2, 0, 1, 3)
    weights = filters.reshape(groups, count // groups, depth, taps).transpose(0, 3, 2, 1)
    product = matmul(
        columns.reshape(groups, points, taps * depth),
        weights.reshape(groups, taps * depth, count // groups),
        x.dtype.computed,
    )
    return product.transpose(1, 0, 2).reshape(batch, *outputs, count).move_axis(-1, 1)


class Span(NamedTuple):
    """Each region starts here along one axis, and is cut into so many bins of this size."""

    start: Tensor
    bin_size: Tensor
    bins: int

    def place_samples(self, numbers: Tensor, count: Tensor | int) -> Tensor:
        """Return the positions of some of each bin's `count` samples, by (region, bin, sample)."""
        return self.find_bin_starts() + (numbers + 0.5) * self.spread_bin_size() / count

    def spread_bin_size(self) -> Tensor:
        return self.bin_size.reshape(self.bin_size.count, 1, 1)

    def find_bin_starts(self) -> Tensor:
        bins = self.start.builder.iota((1, self.bins, 1), 1).to(self.start.dtype)
        return self.start.reshape(self.start.count, 1, 1) + bins * self.spread_bin_size()


def _find_region_taps(position: Tensor, side: int) -> Taps:
    """A sample within a pixel of the image reads its border, and one beyond that is zero."""
    inside = (position >= -1) & (position <= side)
    taps = find_taps(position.op("max", 0).op("min", side - 1), "linear")
    return pad_taps(taps, side, "border")._replace(inside=inside)


def pool_regions(
    x: Tensor, images: Tensor, spans: Sequence[Span], samples: int, takes_maximum: bool
) -> Tensor:
    """Pool each bin of each region over a square of bilinear samples, as RoIAlign does.

    As ONNX defines it, the maximum is that of the weighted pixels, and not of the samples.
    """
    pixels, taps = Pixels.of(x), list[Taps]()
    for axis, (span, side) in enumerate(zip(spans, pixels.sides, strict=True)):
        numbers = x.builder.iota((1, 1, samples), 2).to(span.start.dtype)
        shape = [images.count, 1, 1, 1, 1, 1]
        shape[1 + axis], shape[3 + axis] = span.bins, samples
        taps.append(_find_region_taps(span.place_samples(numbers, samples).reshape(*shape), side))
    terms = pixels.read_terms(images.reshape(images.count, 1, 1, 1, 1, 1), taps)
    pooled = terms.reduce("max" if takes_maximum else "sum", [3, 4, 5, 6], keep=False)
    pooled = pooled if takes_maximum else pooled / samples**2
    return pooled.to(x.dtype).move_axis(-1, 1)


def average_regions(x: Tensor, images: Tensor, spans: Sequence[Span]) -> Tensor:
    """Do as `pool_regions`, with a sample for each pixel of a bin.

    That count comes from data. So each bin gets a weight for every row and column of the image.
    """
    rows, columns = (_weigh_whole_axis(*each) for each in zip(spans, x.shape[2:], strict=True))
    rows, columns = (w.reshape(images.count, 1, *w.shape[1:]) for w in (rows, columns))
    own = widen_to_f32(x.op("gather", images, axis=0))
    return matmul(rows, matmul(own, columns.move_axis(-1, -2))).to(x.dtype)


def _weigh_whole_axis(span: Span, side: int) -> Tensor:
    """Return the share of each position of an axis in each bin, by (region, bin, position)."""
    size, iota, dtype = span.spread_bin_size(), span.start.builder.iota, span.start.dtype
    count = size.op("ceil")
    # Several samples are over half a pixel apart, so only this many of them can touch the image.
    skipped = ((-1 - span.find_bin_starts()) * count / size - 1).op("floor")
    numbers = (skipped > 0).select(skipped, 0) + iota((1, 1, 2 * side + 5), 2).to(dtype)
    position = span.place_samples(numbers, count)
    counts = (numbers < count) & (position >= -1) & (position <= side)
    clamped = _append_axis(position.op("max", 0).op("min", side - 1))
    nearness = (1 - (clamped - iota((side,), 0).to(dtype)).op("abs")).op("max", 0)
    total = _append_axis(counts).select(nearness, 0).reduce("sum", [2], keep=False)
    return total / count.op("max", 1)

"""These importers read or write images at computed positions."""

import math

from mixr.algebra import sizes
from mixr.frontend.builder import sampling
from mixr.frontend.builder.convolutions import WindowGeometry, add_bias
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.overlap_add import fold_windows
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.convolutions import read_window
from mixr.frontend.onnx.nodes import Node, imports
from mixr.support.errors import Error

MAX_SAMPLED_AXES = 3


def _check_images(x: Tensor) -> None:
    if not 0 < x.rank - 2 <= MAX_SAMPLED_AXES or 0 in x.shape[2:]:
        raise Error(f"it needs images of 1 to {MAX_SAMPLED_AXES} axes, but has the shape {x.shape}")


@imports("GridSample")
def _grid_sample(node: Node) -> Tensor:
    _check_images(x := node[0])
    grid = node.get_shaped(1, "grid", x.shape[0], *[None] * (x.rank - 2), x.rank - 2)
    mode = node.choose("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = node.choose("padding_mode", "zeros", "border", "reflection")
    if not grid.dtype.is_float:
        raise Error(f"its grid must be floats, but is {grid.dtype.numpy}")
    aligns = bool(node.get("align_corners"))
    return sampling.sample_grid(x, grid, mode.removeprefix("bi"), padding, aligns)


@imports("AffineGrid")
def _affine_grid(node: Node) -> Tensor:
    """ONNX's function for it fails on a batch of 1."""
    if len(size := node.get_sizes("size", 1)) not in (4, 5):
        raise Error(f"its size must have 4 or 5 lengths, but has {len(size)}")
    batch, _, *sides = map(sizes.as_length, size)
    matrices = node.get_shaped(0, "matrices", batch, len(sides), len(sides) + 1)
    return sampling.make_affine_grid(matrices, sides, bool(node.get("align_corners")))


@imports("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    _check_images(x := node.get_shaped(0, "input", None, None, None, None))
    boxes = widen_to_f32(node.get_shaped(1, "boxes", None, 4)) * node.get("spatial_scale", 1.0)
    images = node.get_shaped(2, "batch indices", boxes.shape[0])
    transform = node.choose("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    is_centred = transform == "half_pixel" and node.opset >= 16
    spans: list[sampling.Span] = []
    for column, name in (1, "output_height"), (0, "output_width"):
        start, end = (boxes.take_run(1, column + i, 1) - 0.5 * is_centred for i in (0, 2))
        length, bins = (
            end - start if is_centred else (end - start).op("max", 1),
            node.count(name, 1),
        )
        spans.append(sampling.Span(start, length / bins, bins))
    takes_maximum = node.choose("mode", "avg", "max") == "max"
    if node.get("sampling_ratio"):
        return sampling.pool_regions(x, images, spans, node.count("sampling_ratio"), takes_maximum)
    if takes_maximum:
        raise Error("the mode 'max' is supported only with a sampling_ratio")
    return sampling.average_regions(x, images, spans)


def _count_windows(geometry: WindowGeometry, sides: list[int]) -> list[int]:
    ends = zip(sides, geometry.low_pads, geometry.high_pads, geometry.dilated_sizes)
    rooms = (side + low + high - size for side, low, high, size in ends)
    return [sizes.as_length(room // step + 1) for room, step in zip(rooms, geometry.strides)]


@imports("DeformConv")
def _deformable_convolution(node: Node) -> Tensor:
    _check_images(x := node[0])
    batch, channels, *sides = x.shape
    groups, offset_groups = node.count("group", 1), node.count("offset_group", 1)
    filters = node.get_shaped(1, "filter", None, channels // groups, *[None] * len(sides))
    if channels % groups or channels % offset_groups or filters.shape[0] % groups:
        raise Error("its channels and filters do not divide into its groups")
    window = read_window(node, sides, filters.shape[2:])
    taps, outputs = math.prod(filters.shape[2:]), _count_windows(window, sides)
    offsets = node.get_shaped(2, "offsets", batch, offset_groups * taps * len(sides), *outputs)
    offsets = offsets.reshape(batch, offset_groups, taps, len(sides), *outputs)
    if mask := node.optional(4):
        mask = node.get_shaped(4, "mask", batch, offset_groups * taps, *outputs)
        mask = mask.reshape(batch, offset_groups, taps, *outputs)
    steps = window.strides, window.dilations, window.low_pads
    y = sampling.convolve_deformed(x, filters, offsets, mask, *steps)
    return add_bias(y, node.optional(3)).to(x.dtype)


@imports("Col2Im")
def _columns_to_image(node: Node) -> Tensor:
    columns = node.get_shaped(0, "input", None, None, None)
    sides, taps = (
        [*map(sizes.as_length, node.get_sizes("image shape", 1))],
        node.get_sizes("block", 2),
    )
    window = read_window(node, sides, taps)
    counts = _count_windows(window, sides)
    batch, channels = columns.shape[0], columns.shape[1] // math.prod(taps)
    if columns.shape[1] % math.prod(taps) or not match_lengths(columns.shape[2], math.prod(counts)):
        raise Error(f"its input of shape {columns.shape} is not {counts} blocks of {taps}")
    return fold_windows(columns.reshape(batch, channels, *taps, *counts), sides, window)


@imports("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, indices = node[0], node.get_shaped(1, "indices", *node[0].shape)
    window = read_window(node, x.shape[2:], node.require("kernel_shape"))
    ends = zip(x.shape[2:], window.strides, window.dilated_sizes, window.low_pads, window.high_pads)
    sides = ((n - 1) * stride + size - low - high for n, stride, size, low, high in ends)
    shape = [*map(sizes.as_length, node.get_sizes("output_shape", 2) or (*x.shape[:2], *sides))]
    zeros = x.like(0).broadcast([math.prod(shape)])
    flat = zeros.op("scatter_none", indices.reshape(x.count), x.reshape(x.count), axis=0)
    return flat.reshape(*shape)

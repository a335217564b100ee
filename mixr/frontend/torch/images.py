"""These importers handle pools, resizes and the sampling of images."""

import math
import re
from fractions import Fraction

from xdsl.dialects.builtin import FloatAttr
from xdsl.dialects.builtin import f64 as double

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.dtypes import f32, i64
from mixr.frontend.builder.convolutions import WindowGeometry
from mixr.frontend.builder.pools import PoolWindows, list_offsets
from mixr.frontend.builder.sampling import sample_grid
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.support.errors import Error

RESIZES = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)


def read_images(node: Node, name: str = "self") -> tuple[Tensor, int]:
    """Return a node's images, with a batch axis if they have none, and their count of spatial axes."""
    x, rank = node.get(name, node[0]), int(re.findall(r"(\d)d", node.name)[0])
    return x.reshape(*[1] * (rank + 2 - x.rank), *x.shape), rank


def _fit_images(node: Node, y: Tensor) -> Tensor:
    return y.reshape(*y.shape[y.rank - node[0].rank :])


def read_windows(node: Node) -> tuple[Tensor, PoolWindows]:
    x, rank = read_images(node)
    taps, pads = node.get_list("kernel_size", rank), node.get_list("padding", rank)
    dilations = node.get_list("dilation", rank) if node.get("dilation") else [1] * rank
    geometry = WindowGeometry.of(taps, node.get_list("stride", rank) or taps, dilations, pads * 2)
    return x, PoolWindows(x, taps, geometry, node["ceil_mode"])


def list_plane_offsets(x: Tensor) -> Tensor:
    plane = x.take_run(0, 0, 1).take_run(1, 0, 1)
    return list_offsets(plane, packed_strides(plane.shape))


def _locate_maxima(
    is_maximum: Tensor, is_nan: Tensor, offsets: Tensor, beyond: int, taps: range
) -> Tensor:
    """Return the offset of each window's last NaN, or else of its first maximum."""
    key = is_nan.select(~offsets, is_maximum.select(offsets, beyond)).reduce("min", taps)
    return (key < 0).select(~key, key)


@imports("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(node: Node) -> list[Tensor | None]:
    x, pool = read_windows(node)
    if x.is_empty:
        return [node.builder.make_empty(node.shape, dtype) for dtype in (x.dtype, i64)]
    maxima = _fit_images(node, pool.take_maxima(x))
    if not node.uses_result(1):
        return [maxima, None]
    offsets = pool.gather_windows(list_plane_offsets(x), beyond := math.prod(x.shape[2:]))
    is_nan = pool.gather_windows(x, 0).is_nan()
    positions = _locate_maxima(pool.mark_maxima(x), is_nan, offsets, beyond, pool.tap_axes)
    return [maxima, node.fit(positions)]


@imports("avg_pool2d avg_pool3d")
def _average_pool(node: Node) -> Tensor:
    x, pool = read_windows(node)
    total = pool.gather_windows(x := widen_to_f32(x), 0).reduce("sum", pool.tap_axes, keep=False)
    divisor = node["divisor_override"] or pool.count_taps(node["count_include_pad"], x.dtype)
    return _fit_images(node, total / divisor)


def gather_adaptive_windows(x: Tensor, axis: int, count: int, fill: float) -> tuple[Tensor, Tensor]:
    """Replace an axis by so many windows that cover it, and their taps. Also return their lengths."""
    length, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if sizes.divides(count, length):
        return x.reshape(*before, count, length // count, *after), x.builder.list_sizes(
            length // count
        )
    shape = count, length // count + 2, *[1] * len(after)
    window, tap = (x.builder.iota(shape, i, i64) for i in range(2))
    start, end = window * length / count, (window * length + (length + count - 1)) / count
    at = (start + tap).op("min", length - 1).reshape(*shape[:2])
    return (start + tap < end).select(x.op("gather", at, axis=axis), fill), end - start


@imports("adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(node: Node) -> Tensor:
    x, rank = read_images(node)
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    if all(n == 1 for n in node.shape[-rank:]):
        return _fit_images(node, x.reduce("mean", range(2, x.rank)))
    x, divisor = widen_to_f32(x), node.builder.constant(1, i64)
    for i, count in reversed([*enumerate(node.shape[-rank:])]):
        x, lengths = gather_adaptive_windows(x, 2 + i, count, 0)
        divisor *= lengths
    return node.fit(x.reduce("sum", range(3, x.rank, 2)) / divisor.to(x.dtype))


@imports("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(node: Node) -> list[Tensor | None]:
    x, rank = read_images(node)
    if 0 in node.shape:
        return [node.builder.make_empty(node.shape, dtype) for dtype in (x.dtype, i64)]
    offsets, beyond = list_plane_offsets(x), math.prod(x.shape[2:])
    for i, count in reversed([*enumerate(node.shape[-rank:])]):
        x, _ = gather_adaptive_windows(x, 2 + i, count, -math.inf)
        offsets, _ = gather_adaptive_windows(offsets, 2 + i, count, beyond)
    maxima = x.reduce("max", taps := range(3, x.rank, 2))
    if not node.uses_result(1):
        return [node.fit(maxima), None]
    positions = _locate_maxima(x.equals(maxima), x.is_nan(), offsets, beyond, taps)
    return [node.fit(maxima), node.fit(positions)]


def _read_scales(node: Node, rank: int) -> list[float | None]:
    """Return the scale that places each axis's samples, or None where its lengths do."""
    if node.get("align_corners"):
        return [None] * rank
    given = [node[name] for name in node.arguments if name.startswith("scales")]
    scales = node.get("scale_factors", given or [None] * rank)
    if any(isinstance(scale, Tensor) for scale in scales):
        raise sizes.refuse("a resize's scale varies", *node.shape)
    return scales


def _take_nearest(x: Tensor, axis: int, count: int, scale: float | None, is_exact: bool) -> Tensor:
    """Resize one axis by positions that are rounded in f32, as PyTorch's are."""
    builder, length = x.builder, x.shape[axis]
    if not is_exact and count == length:
        return x
    if not is_exact and count == 2 * length:
        scale = 2.0
    ratio = builder.list_sizes(length).to(f32) / builder.list_sizes(count).to(f32)
    at = builder.iota([count], 0, i64).to(f32) + (0.5 if is_exact else 0)
    positions = (at * (1 / scale if scale else ratio)).op("floor").to(i64).op("min", length - 1)
    return x.op("gather", positions, axis=axis)


@imports(RESIZES + "".join(f" {name}.vec" for name in RESIZES.split()))
def _resize(node: Node) -> Tensor:
    x, rank = read_images(node)
    counts, scales = node.shape[2:], _read_scales(node, rank)
    if 0 in node.shape:
        return node.builder.make_empty(node.shape, node.dtype)
    if "nearest" not in node.name:
        return _interpolate(node, x, counts, scales)
    is_whole = all(
        sizes.divides(n, count)
        and not sizes.is_symbolic(k := count // n)
        and k & (k - 1) == 0
        and scale in (None, k)
        for n, count, scale in zip(x.shape[2:], counts, scales)
    )
    if is_whole:  # A power of two is exact in f32.
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x.op("resize", shape=(), sizes=[*x.shape[:2], *counts], **settings)
    for axis, (count, scale) in enumerate(zip(counts, scales), 2):
        x = _take_nearest(x, axis, count, scale, "exact" in node.name)
    return x


def _interpolate(
    node: Node, x: Tensor, counts: tuple[int, ...], scales: list[float | None]
) -> Tensor:
    if not x.dtype.is_float:
        raise Error("PyTorch interpolates integers in fixed point")
    mode = "align_corners" if node["align_corners"] else "half_pixel"
    settings = {
        "mode": "cubic" if "cubic" in node.name else "linear",
        "coordinate_transformation_mode": mode,
    }
    if node.name.endswith("_aa"):
        if node["align_corners"]:
            raise Error("antialiasing with aligned corners is not supported")
        settings |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": FloatAttr(-0.5, double)}
    sides = [*zip(x.shape[2:], counts, scales)]
    if all(not scale or _scales_exactly(n, count, scale) for n, count, scale in sides):
        return x.op("resize", shape=(), sizes=[*x.shape[:2], *counts], **settings)
    if not all(scales):
        raise Error("only some of its axes have scales")
    # PyTorch copies an axis whose length stays, whatever its scale is, unless it is cubic.
    is_plain = "linear" in node.name and not node.name.endswith("_aa")
    factors = [1.0 if is_plain and n == count else scale or 1.0 for n, count, scale in sides]
    return x.op(
        "resize", shape=(), scales=[FloatAttr(k, double) for k in (1.0, 1.0, *factors)], **settings
    )


def _scales_exactly(length: int, count: int, scale: float) -> bool:
    up, down = Fraction(scale).as_integer_ratio()
    return sizes.drop_assumptions(length * up - count * down) == 0


@imports("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _sample_grid(node: Node) -> Tensor:
    mode = ("linear", "nearest", "cubic")[node.get("interpolation_mode", 0)]
    padding = ("zeros", "border", "reflection")[node.get("padding_mode", 0)]
    return sample_grid(node[0], node["grid"], mode, padding, node.get("align_corners", True))

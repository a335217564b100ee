"""These importers handle the backward operators of Core ATen that PyTorch does not decompose."""

import math

from mixr.algebra import sizes
from mixr.frontend.builder.convolutions import WindowGeometry, convolve, convolve_transposed
from mixr.frontend.builder.indexing import scatter_along
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.torch.images import (
    gather_adaptive_windows,
    list_plane_offsets,
    read_images,
    read_windows,
)
from mixr.frontend.torch.nodes import Node, imports


def _spread(node: Node, x: Tensor, gradient: Tensor, offsets: Tensor) -> Tensor:
    """Add gradients to the pixels of images like `x`, at offsets in each plane, or just past it."""
    if x.is_empty or gradient.is_empty:
        return node.make(0).broadcast(node.shape)
    planes, pixels, count = (
        math.prod(x.shape[:2]),
        math.prod(x.shape[2:]),
        math.prod(offsets.shape[2:]),
    )
    updates = gradient.broadcast([*x.shape[:2], *offsets.shape[2:]]).reshape(planes, count)
    at = offsets.reshape(math.prod(offsets.shape[:2]), count)
    sums = scatter_along(updates.like(0).broadcast([planes, pixels + 1]), at, updates, 1, "add")
    return node.fit(sums.take_run(1, 0, pixels))


def _add_tap_axes(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], *(n for count in x.shape[2:] for n in (count, 1)))


@imports("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
@imports("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _spread_maxima(node: Node) -> Tensor:
    x, gradient, offsets = (
        read_images(node, name)[0] for name in ("self", "grad_output", "indices")
    )
    return _spread(node, x, widen_to_f32(gradient), offsets)


@imports("avg_pool2d_backward avg_pool3d_backward")
def _spread_averages(node: Node) -> Tensor:
    (x, pool), gradient = read_windows(node), widen_to_f32(read_images(node, "grad_output")[0])
    if x.is_empty:
        return node[1]
    divisor = node["divisor_override"] or pool.count_taps(node["count_include_pad"], gradient.dtype)
    offsets = pool.gather_windows(list_plane_offsets(x), math.prod(x.shape[2:]))
    return _spread(node, x, _add_tap_axes(gradient / divisor), offsets)


@imports("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _spread_adaptive_averages(node: Node) -> Tensor:
    x, gradient = read_images(node)[0], widen_to_f32(read_images(node, "grad_output")[0])
    if x.is_empty or gradient.is_empty:
        return node.make(0).broadcast(node.shape)
    offsets, shares = list_plane_offsets(x), _add_tap_axes(gradient)
    for axis in reversed(range(2, x.rank)):
        count, beyond = gradient.shape[axis], math.prod(x.shape[2:])
        offsets, lengths = gather_adaptive_windows(offsets, axis, count, beyond)
        shares /= lengths.to(shares.dtype)
    return _spread(node, x, shares, offsets)


def _find_filter_gradient(
    wide: Tensor, narrow: Tensor, taps: tuple[int, ...], windows: WindowGeometry, groups: int
) -> Tensor:
    """Convolve a convolution's input with its result's gradient. Their batch is the summed axis."""
    batch, channels, *lengths = wide.shape
    grouped = wide.reshape(batch, groups, channels // groups, *lengths)
    swapped = grouped.transpose(2, 1, 0, *range(3, grouped.rank))
    images = swapped.reshape(channels // groups, groups * batch, *lengths)
    pads = windows.low_pads + windows.high_pads
    across = WindowGeometry.of(narrow.shape[2:], windows.dilations, windows.strides, pads)
    result = convolve(images, narrow.move_axis(0, 1), None, across, groups, wide.dtype)
    for axis, count in enumerate(taps, 2):
        result = result.take_run(axis, 0, count)
    return result.move_axis(0, 1)


@imports("convolution_backward")
def _differentiate_convolution(node: Node) -> list[Tensor | None]:
    node.require_numbers("stride", "dilation", "groups")
    gradient, x, w, groups = node["grad_output"], node["input"], node["weight"], node["groups"]
    strides, dilations, pads = (
        node.get_list(name, x.rank - 2) for name in ("stride", "dilation", "padding")
    )
    windows = WindowGeometry.of(w.shape[2:], strides, dilations, pads * 2)

    def find_input_gradient() -> Tensor:
        if node["transposed"]:
            result = convolve(gradient, w, None, windows, groups, x.dtype)
            for axis in range(2, x.rank):
                result = result.take_run(axis, 0, x.shape[axis])
            return result
        sides = zip(x.shape[2:], gradient.shape[2:], strides, pads, windows.dilated_sizes)
        unread = [n + 2 * pad - span - (count - 1) * step for n, count, step, pad, span in sides]
        if sizes.is_symbolic(*unread):
            raise sizes.refuse("the pixels that no window reads vary", *unread)
        return convolve_transposed(gradient, w, None, windows, unread, groups, x.dtype)

    results: list[Tensor | None] = [None, None, None]
    wanted, is_empty = node["output_mask"], x.is_empty or gradient.is_empty
    if wanted[0]:
        results[0] = x.like(0).broadcast(x.shape) if is_empty else find_input_gradient()
    if wanted[1] and is_empty:
        results[1] = w.like(0).broadcast(w.shape)
    elif wanted[1]:
        wide, narrow = (gradient, x) if node["transposed"] else (x, gradient)
        results[1] = _find_filter_gradient(wide, narrow, w.shape[2:], windows, groups)
    if wanted[2]:
        results[2] = gradient.reduce("sum", [0, *range(2, x.rank)], keep=False)
    return results

"""These importers handle convolutions, transposed convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixr.algebra.index import packed_strides
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, i64
from mixr.frontend.onnx.nodes import Node, find_accumulator_type, imports, require_constant
from mixr.frontend.onnx.tensors import Tensor, arange, check_table_size, widen_to_f32
from mixr.support.errors import Error


@dataclass(frozen=True)
class _WindowGeometry:
    """The geometry of a sliding window has one entry in each list for each spatial axis."""

    strides: list[int]
    dilations: list[int]
    dilated_sizes: list[int]
    """A dilated window spans this many input elements, from its first tap to its last."""
    low_pads: list[int]
    high_pads: list[int]

    @staticmethod
    def from_node(node: Node, lengths: Sequence[int], taps: Sequence[int]) -> "_WindowGeometry":
        """Read a node's attributes, for an input of these `lengths` and a kernel of these `taps`."""
        rank, mode = len(taps), node.get("auto_pad", "NOTSET")
        strides = node.get("strides") or [1] * rank
        dilations = node.get("dilations") or [1] * rank
        pads = [0] * (2 * rank)
        if mode == "NOTSET" and node.get("pads"):
            pads = node.get("pads")
        ranks = {len(lengths), len(strides), len(dilations), len(pads) / 2}
        if ranks != {rank} or min(strides) < 1:
            raise Error(f"its strides, dilations and pads do not fit {rank} spatial axes")
        dilated_sizes = [d * (t - 1) + 1 for d, t in zip(dilations, taps)]
        if mode.startswith("SAME"):
            totals = [
                max(0, (length - 1) // stride * stride + size - length)
                for length, stride, size in zip(lengths, strides, dilated_sizes)
            ]
            pads = _split_padding(totals, mode)
        return _WindowGeometry(strides, dilations, dilated_sizes, pads[:rank], pads[rank:])


def _split_padding(totals: Sequence[int], mode: str) -> list[int]:
    """Divide each axis's padding between its two sides. Return the low pads, then the high ones."""
    low_pads = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return low_pads + [total - low for total, low in zip(totals, low_pads)]


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    bias = bias if bias.dtype is y.dtype else widen_to_f32(bias)
    return y + bias.reshape(bias.count, *[1] * (y.rank - 2))


def convolution(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None, dtype: DType | None = None
) -> Tensor:
    """Convolve `x` with `w` by the node's attributes, into `dtype`, and add the bias."""
    windows = _WindowGeometry.from_node(node, x.shape[2:], w.shape[2:])
    if w.data is not None:
        # A constant filter is laid out as the images are, with the channels innermost.
        channels_last = np.moveaxis(require_constant(w), 1, -1).copy()
        w = node.builder.constant(np.moveaxis(channels_last, -1, 1))
    y = x.op(
        "convolution",
        w,
        dtype=dtype,
        padding=windows.low_pads + windows.high_pads,
        stride=windows.strides,
        dilation=windows.dilations,
        group=node.get("group", 1),
    )
    return _add_bias(y, bias)


@imports("Conv")
def _convolution(node: Node) -> Tensor:
    x, w, bias = node[0], node[1], node.optional(2)
    return convolution(node, x, w, bias, find_accumulator_type(node)).to(x.dtype)


@imports("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, w, mode = node[0], node[1], node.get("auto_pad", "NOTSET")
    lengths, rank = x.shape[2:], x.rank - 2
    windows = _WindowGeometry.from_node(node, lengths, w.shape[2:])
    pads = windows.low_pads + windows.high_pads
    output_pads = node.get("output_padding") or [0] * rank
    output_shape = node.get("output_shape")
    if not output_shape and mode.startswith("SAME"):
        output_shape = [n * stride for n, stride in zip(lengths, windows.strides)]
    if output_shape:
        unpadded = [
            (n - 1) * stride + size
            for n, stride, size in zip(lengths, windows.strides, windows.dilated_sizes)
        ]
        totals = [
            n + extra - wanted
            for n, extra, wanted in zip(unpadded, output_pads, output_shape[-rank:])
        ]
        pads = _split_padding([max(total, 0) for total in totals], mode)
        output_pads = [extra - min(total, 0) for extra, total in zip(output_pads, totals)]
    high_pads = [high - extra for high, extra in zip(pads[rank:], output_pads)]
    y = x.op(
        "backwards_data_convolution",
        w,
        shape=(),
        dtype=find_accumulator_type(node),
        padding=pads[:rank] + [max(high, 0) for high in high_pads],
        stride=windows.strides,
        dilation=windows.dilations,
        group=node.get("group", 1),
    )
    if min(high_pads) < 0:
        y = y.op("pad", 0, pads=[0] * (x.rank + 2) + [max(-high, 0) for high in high_pads])
    return _add_bias(y, node.optional(2)).to(x.dtype)


class _PoolWindows:
    """A pool is imported as a view of its windows, and then a reduction over `tap_axes`."""

    def __init__(self, node: Node):
        self.lengths, taps = node[0].shape[2:], node.require("kernel_shape")
        self.geometry = geometry = _WindowGeometry.from_node(node, self.lengths, taps)
        self.tap_axes = range(3, 3 + 2 * len(taps), 2)
        self.positions: list[Array] = []
        """For each spatial axis, this gives the padded input position of each window and tap."""
        for i, length in enumerate(self.lengths):
            stride, end_of_input = geometry.strides[i], geometry.low_pads[i] + length
            slack = end_of_input + geometry.high_pads[i] - geometry.dilated_sizes[i]
            count = slack // stride + 1
            check_table_size(max(count, 1), taps[i])
            # With ceil_mode a last window hangs over, unless it would start past the input.
            if node.get("ceil_mode") and slack % stride and count * stride < end_of_input:
                count += 1
            starts = arange(max(count, 0)) * stride
            self.positions.append(starts[:, None] + arange(taps[i]) * geometry.dilations[i])

    def gather_windows(self, x: Tensor, fill: float) -> Tensor:
        """Pad `x` with `fill`, and follow each of its spatial axes with an axis of taps."""
        low_pads = self.geometry.low_pads
        high_pads = [
            max(int(positions.max(initial=0)) + 1 - low - length, 0)
            for positions, low, length in zip(self.positions, low_pads, self.lengths)
        ]
        if any(low_pads + high_pads):
            x = x.op("pad", fill, pads=[0, 0, *low_pads, 0, 0, *high_pads])
        steps = zip(self.geometry.strides, self.geometry.dilations)
        for axis, positions, (stride, dilation) in zip(self.tap_axes, self.positions, steps):
            x = x.take_evenly(axis - 1, 0, [stride, dilation], positions.shape)
        return x

    def count_taps(self, with_padding: bool) -> Array:
        """Return each window's divisor in an average. Taps that ceil_mode adds never count."""
        check_table_size(*map(len, self.positions))
        counts, geometry = np.ones(()), self.geometry
        for positions, low, length, high in zip(
            self.positions, geometry.low_pads, self.lengths, geometry.high_pads
        ):
            if with_padding:
                inside = positions < low + length + high
            else:
                inside = (positions >= low) & (positions < low + length)
            counts = counts[..., None] * inside.sum(1)
        return counts


@imports("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, pool = node[0], _PoolWindows(node)
    windows = pool.gather_windows(x, -math.inf if x.dtype.is_float else x.dtype.limits[0])
    results = [windows.reduce("max", pool.tap_axes, keep=False)]
    if node.has_output(1):
        flat_indices = node.builder.constant(arange(x.count).reshape(x.shape), i64)
        is_max = windows.equals(windows.reduce("max", pool.tap_axes)) | windows.is_nan()
        candidates = is_max.select(pool.gather_windows(flat_indices, x.count), x.count)
        argmax = candidates.reduce("min", pool.tap_axes, keep=False)
        if node.get("storage_order"):
            strides = [*packed_strides(x.shape)[:2], *packed_strides(x.shape[:1:-1])[::-1]]
            column_major = np.tensordot(strides, np.indices(x.shape), 1).reshape(-1)
            argmax = node.builder.constant(column_major, i64).op("gather", argmax, axis=0)
        results.append(argmax)
    return results


@imports("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, pool = widen_to_f32(node[0]), _PoolWindows(node)
    counts = pool.count_taps(bool(node.get("count_include_pad")))
    divisor = x.like(counts.flat[0] if len(np.unique(counts)) == 1 else counts)
    total = pool.gather_windows(x, 0).reduce("sum", pool.tap_axes, keep=False)
    return (total / divisor).to(node[0].dtype)


@imports("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Tensor:
    p = node.get("p", 2)
    powers = widen_to_f32(node[0]).op("abs").op("pow", p)
    if node.op_type == "LpPool":
        pool = _PoolWindows(node)
        total = pool.gather_windows(powers, 0).reduce("sum", pool.tap_axes, keep=False)
    else:
        total = powers.reduce("sum", range(2, powers.rank))
    return total.op("pow", 1 / p).to(node[0].dtype)


imports("GlobalAveragePool")(lambda node: node[0].reduce("mean", range(2, node[0].rank)))
imports("GlobalMaxPool")(lambda node: node[0].reduce("max", range(2, node[0].rank)))

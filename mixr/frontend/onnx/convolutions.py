"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixr.algebra.index import packed_strides
from mixr.dtypes import DType, i64
from mixr.frontend.onnx.nodes import Node, find_biased_type, imports, known
from mixr.frontend.onnx.tensors import Tensor, counting, table_of, widened
from mixr.reference.arrays import Array
from mixr.support.errors import Error


@dataclass(frozen=True)
class _Windows:
    strides: list[int]
    dilations: list[int]
    reaches: list[int]
    lows: list[int]
    highs: list[int]

    @staticmethod
    def of(node: Node, lengths: Sequence[int], taps: Sequence[int]) -> "_Windows":
        rank, mode = len(taps), node.get("auto_pad", "NOTSET")
        strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads = (mode == "NOTSET" and node.get("pads")) or [0] * (2 * rank)
        if {len(lengths), len(strides), len(dilations), len(pads) / 2} != {rank} or min(
            strides
        ) < 1:
            raise Error(f"its strides, dilations and pads do not fit {rank} spatial axes")
        reaches = [d * (t - 1) + 1 for d, t in zip(dilations, taps)]
        if mode.startswith("SAME"):
            totals = [
                max(0, (n - 1) // s * s + r - n) for n, s, r in zip(lengths, strides, reaches)
            ]
            pads = _shared_out(totals, mode)
        return _Windows(strides, dilations, reaches, pads[:rank], pads[rank:])


def _shared_out(totals: Sequence[int], mode: str) -> list[int]:
    lows = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return lows + [total - low for total, low in zip(totals, lows)]


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    bias = bias if bias.dtype is y.dtype else widened(bias)
    return y + bias.reshape(bias.count, *[1] * (y.rank - 2))


def convolution(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None, dtype: DType | None = None
) -> Tensor:
    windows = _Windows.of(node, x.shape[2:], w.shape[2:])
    if w.data is not None:  # Laid out as the images are, with the channels innermost.
        w = node.builder.constant(np.moveaxis(np.moveaxis(known(w), 1, -1).copy(), -1, 1))
    settings = {
        "stride": windows.strides,
        "dilation": windows.dilations,
        "group": node.get("group", 1),
    }
    return _with_bias(
        x.op("convolution", w, dtype=dtype, padding=windows.lows + windows.highs, **settings), bias
    )


@imports("Conv")
def _convolution(node: Node) -> Tensor:
    x, w, bias = node[0], node[1], node.optional(2)
    return convolution(node, x, w, bias, find_biased_type(node)).to(x.dtype)


@imports("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, w, mode = node[0], node[1], node.get("auto_pad", "NOTSET")
    windows, rank = _Windows.of(node, x.shape[2:], w.shape[2:]), x.rank - 2
    full = [(n - 1) * s + r for n, s, r in zip(x.shape[2:], windows.strides, windows.reaches)]
    extras, pads = node.get("output_padding") or [0] * rank, windows.lows + windows.highs
    wanted = node.get("output_shape") or (
        mode.startswith("SAME") and [n * s for n, s in zip(x.shape[2:], windows.strides)]
    )
    if wanted:
        totals = [n + extra - length for n, extra, length in zip(full, extras, wanted[-rank:])]
        pads = _shared_out([max(total, 0) for total in totals], mode)
        extras = [extra - min(total, 0) for extra, total in zip(extras, totals)]
    highs = [high - extra for high, extra in zip(pads[rank:], extras)]
    settings = {
        "stride": windows.strides,
        "dilation": windows.dilations,
        "group": node.get("group", 1),
    }
    y = x.op(
        "backwards_data_convolution",
        w,
        shape=(),
        dtype=find_biased_type(node),
        padding=pads[:rank] + [max(h, 0) for h in highs],
        **settings,
    )
    if min(highs) < 0:
        y = y.op("pad", 0, pads=[0] * (x.rank + 2) + [max(-high, 0) for high in highs])
    return _with_bias(y, node.optional(2)).to(x.dtype)


class _Pool:
    """A pool's windows. In `gathered`, each spatial axis is followed by one for its taps."""

    def __init__(self, node: Node):
        self.lengths, taps = node[0].shape[2:], node.require("kernel_shape")
        self.windows = w = _Windows.of(node, self.lengths, taps)
        self.tap_axes = range(3, 3 + 2 * len(taps), 2)
        self.positions: list[Array] = []
        for i, n in enumerate(self.lengths):
            slack = n + w.lows[i] + w.highs[i] - w.reaches[i]
            count = slack // w.strides[i] + 1
            # With ceil_mode a last window hangs over, unless it would start past the input.
            hangs = (
                node.get("ceil_mode")
                and slack % w.strides[i]
                and count * w.strides[i] < n + w.lows[i]
            )
            table_of(max(count, 1), taps[i])
            starts = counting(max(count + bool(hangs), 0)) * w.strides[i]
            self.positions.append(starts[:, None] + counting(taps[i]) * w.dilations[i])

    def gathered(self, x: Tensor, fill: float) -> Tensor:
        lows = self.windows.lows
        highs = [
            max(int(p.max(initial=0)) + 1 - low - n, 0)
            for p, low, n in zip(self.positions, lows, self.lengths)
        ]
        if any(lows + highs):
            x = x.op("pad", fill, pads=[0, 0, *lows, 0, 0, *highs])
        for axis, positions in zip(self.tap_axes, self.positions):
            x = x.take(axis - 1, positions)
        return x

    def counts(self, with_padding: bool) -> Array:
        """The taps of each window that count. What ceil_mode adds never does."""
        counts, w = np.ones(()), self.windows
        table_of(*map(len, self.positions))
        for p, low, n, high in zip(self.positions, w.lows, self.lengths, w.highs):
            inside = p < low + n + high if with_padding else (p >= low) & (p < low + n)
            counts = counts[..., None] * inside.sum(1)
        return counts


@imports("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, pool = node[0], _Pool(node)
    windows = pool.gathered(x, -math.inf if x.dtype.is_float else x.dtype.limits[0])
    results = [windows.reduce("max", pool.tap_axes, keep=False)]
    if node.has_output(1):
        order = node.builder.constant(counting(x.count).reshape(x.shape), i64)
        best = windows.equals(windows.reduce("max", pool.tap_axes)) | windows.is_nan()
        first = best.select(pool.gathered(order, x.count), x.count).reduce(
            "min", pool.tap_axes, keep=False
        )
        if node.get("storage_order"):
            strides = [*packed_strides(x.shape)[:2], *packed_strides(x.shape[:1:-1])[::-1]]
            by_columns = np.tensordot(strides, np.indices(x.shape), 1).reshape(-1)
            first = node.builder.constant(by_columns, i64).op("gather", first, axis=0)
        results.append(first)
    return results


@imports("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, pool = widened(node[0]), _Pool(node)
    counts = pool.counts(bool(node.get("count_include_pad")))
    divisor = x.like(counts.flat[0] if len(np.unique(counts)) == 1 else counts)
    return (pool.gathered(x, 0).reduce("sum", pool.tap_axes, keep=False) / divisor).to(
        node[0].dtype
    )


@imports("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Tensor:
    p = node.get("p", 2)
    powers = widened(node[0]).op("abs").op("pow", p)
    if node.op_type == "LpPool":
        total = (pool := _Pool(node)).gathered(powers, 0).reduce("sum", pool.tap_axes, keep=False)
    else:
        total = powers.reduce("sum", range(2, powers.rank))
    return total.op("pow", 1 / p).to(node[0].dtype)


imports("GlobalAveragePool")(lambda node: node[0].reduce("mean", range(2, node[0].rank)))
imports("GlobalMaxPool")(lambda node: node[0].reduce("max", range(2, node[0].rank)))

"""These importers handle convolutions and transposed convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixr.algebra import sizes
from mixr.dtypes import DType
from mixr.frontend.builder.tensors import Tensor, widen_to_f32
from mixr.frontend.onnx.nodes import Node, find_accumulator_type, imports, require_constant
from mixr.support.errors import Error


@dataclass(frozen=True)
class WindowGeometry:
    """The geometry of a sliding window has one entry in each list for each spatial axis."""

    strides: list[int]
    dilations: list[int]
    dilated_sizes: list[int]
    """A dilated window spans this many input elements, from its first tap to its last."""
    low_pads: list[int]
    high_pads: list[int]

    @staticmethod
    def from_node(node: Node, lengths: Sequence[int], taps: Sequence[int]) -> "WindowGeometry":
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
                sizes.maximum(0, (length - 1) // stride * stride + size - length)
                for length, stride, size in zip(lengths, strides, dilated_sizes)
            ]
            pads = _split_padding(totals, mode)
        return WindowGeometry(strides, dilations, dilated_sizes, pads[:rank], pads[rank:])


def _split_padding(totals: Sequence[int], mode: str) -> list[int]:
    """Divide each axis's padding between its two sides. Return the low pads, then the high ones."""
    low_pads = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return low_pads + [total - low for total, low in zip(totals, low_pads)]


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    bias = bias if bias.dtype is y.dtype else widen_to_f32(bias)
    return y + bias.reshape(bias.count, *[1] * (y.rank - 2))


def convolution(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None, dtype: DType | None = None
) -> Tensor:
    """Convolve `x` with `w` by the node's attributes, into `dtype`, and add the bias."""
    windows = WindowGeometry.from_node(node, x.shape[2:], w.shape[2:])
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
    return add_bias(y, bias)


@imports("Conv")
def _convolution(node: Node) -> Tensor:
    x, w, bias = node[0], node[1], node.optional(2)
    return convolution(node, x, w, bias, find_accumulator_type(node)).to(x.dtype)


@imports("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, w, mode = node[0], node[1], node.get("auto_pad", "NOTSET")
    lengths, rank = x.shape[2:], x.rank - 2
    windows = WindowGeometry.from_node(node, lengths, w.shape[2:])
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
    return add_bias(y, node.optional(2)).to(x.dtype)

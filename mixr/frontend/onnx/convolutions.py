"""These importers handle convolutions and transposed convolutions."""

from collections.abc import Sequence

from mixr.algebra import sizes
from mixr.dtypes import DType
from mixr.frontend.builder.convolutions import WindowGeometry, convolve, convolve_transposed
from mixr.frontend.builder.tensors import Tensor
from mixr.frontend.onnx.nodes import Node, find_accumulator_type, imports
from mixr.support.errors import Error


def read_window(node: Node, lengths: Sequence[int], taps: Sequence[int]) -> WindowGeometry:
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
    if any(sizes.is_below(n, 1) for n in (*taps, *dilations)):
        raise Error(f"its window {list(taps)} and its dilations {dilations} must be positive")
    if mode.startswith("SAME"):
        spans = WindowGeometry.of(taps, strides, dilations, pads).dilated_sizes
        totals = [
            sizes.maximum(0, (length - 1) // stride * stride + size - length)
            for length, stride, size in zip(lengths, strides, spans)
        ]
        pads = _split_padding(totals, mode)
    return WindowGeometry.of(taps, strides, dilations, pads)


def _split_padding(totals: Sequence[int], mode: str) -> list[int]:
    """Divide each axis's padding between its two sides. Return the low pads, then the high ones."""
    low_pads = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return low_pads + [total - low for total, low in zip(totals, low_pads)]


def convolution(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None, dtype: DType | None = None
) -> Tensor:
    """Convolve `x` with `w` by the node's attributes, into `dtype`, and add the bias."""
    windows = read_window(node, x.shape[2:], w.shape[2:])
    return convolve(x, w, bias, windows, node.get("group", 1), dtype)


@imports("Conv")
def _convolution(node: Node) -> Tensor:
    x, w, bias = node[0], node[1], node.optional(2)
    return convolution(node, x, w, bias, find_accumulator_type(node)).to(x.dtype)


@imports("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, w, mode = node[0], node[1], node.get("auto_pad", "NOTSET")
    lengths, rank = x.shape[2:], x.rank - 2
    windows = read_window(node, lengths, w.shape[2:])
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
    windows = WindowGeometry.of(w.shape[2:], windows.strides, windows.dilations, pads)
    settings = windows, output_pads, node.get("group", 1), find_accumulator_type(node)
    return convolve_transposed(x, w, node.optional(2), *settings).to(x.dtype)

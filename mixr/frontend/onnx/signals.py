"""These importers handle Fourier transforms, and the matrix that maps a spectrum to the mel scale."""

import math

import numpy as np

from mixr.algebra import sizes
from mixr.frontend.builder import fourier
from mixr.frontend.builder.tensors import Tensor, arange, check_table_size, widen_to_f32
from mixr.frontend.onnx.model import dtype_for
from mixr.frontend.onnx.nodes import Node, imports, require_constant
from mixr.support.errors import Error


def _read_signal(node: Node) -> Tensor:
    x = node[0]
    if x.rank < 2 or x.shape[-1] not in (1, 2) or not x.dtype.is_float:
        raise Error(
            f"it needs floats whose last axis has 1 or 2 parts, but has the shape {x.shape}"
        )
    return widen_to_f32(x)


def _read_length(node: Node, name: str, position: int, default: int) -> int:
    (length,) = node.get_sizes(name, position) or [default]
    if int(length) < 1:
        raise Error(f"its {name} must be positive, but is {length}")
    check_table_size(length)
    return length


@imports("DFT")
def _dft(node: Node) -> Tensor:
    x, is_inverse, is_half = _read_signal(node), node.get("inverse"), node.get("onesided")
    (axis,) = node.get_list("axis", 2) or [-2] if node.opset >= 20 else [node.get("axis", 1)]
    if (axis := x.normalize_axis(axis)) == x.rank - 1:
        raise Error("its axis is that of the real and imaginary parts")
    *outer, given, parts = (x := x.move_axis(axis, -2)).shape
    n = _read_length(node, "dft_length", 1, 2 * (given - 1) if is_inverse and is_half else given)
    x = x.reshape(math.prod(outer), given, parts)
    if is_inverse and is_half:
        y = fourier.invert_half_spectrum(x, n)
    elif is_inverse:
        y = fourier.transform(fourier.resize_signal(x, n), 1, n) / n
    else:
        y = fourier.transform(fourier.resize_signal(x, n), -1, n // 2 + 1 if is_half else n)
    return y.reshape(*outer, *y.shape[1:]).move_axis(-2, axis).to(node[0].dtype)


@imports("STFT")
def _stft(node: Node) -> Tensor:
    x, window = node[0], node.optional(2)
    x = widen_to_f32(x).reshape(*x.shape, 1) if x.rank == 2 else _read_signal(node)
    batch, samples, parts = x.shape
    step = _read_length(node, "frame_step", 1, 0)
    n = _read_length(node, "frame_length", 3, window.count if window else samples)
    if sizes.is_below(samples, n):
        raise Error(f"its frames have {n} samples, but its signal has only {samples}")
    count = sizes.as_length((samples - n) // step + 1)
    frames = x.take_evenly(1, 0, [step, 1], [count, n])
    if window:
        frames *= widen_to_f32(node.get_shaped(2, "window", n)).reshape(n, 1)
    kept = n // 2 + 1 if node.get("onesided", 1) else n
    spectra = fourier.transform(frames.reshape(batch * count, n, parts), -1, kept)
    return spectra.reshape(batch, count, kept, 2).to(node[0].dtype)


@imports("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Tensor:
    """Each column is a triangle between the bins that its neighbours' peaks fall in."""
    bands, length = _read_length(node, "num_mel_bins", 0, 0), _read_length(node, "dft_length", 1, 0)
    rate, *hertz = (require_constant(node[i]).astype(np.float64).item() for i in (2, 3, 4))
    if not (0 < rate < math.inf and 0 <= hertz[0] <= hertz[1] < math.inf):
        raise Error(f"it cannot span {hertz[0]:g} to {hertz[1]:g} Hz at a rate of {rate:g}")
    check_table_size(length // 2 + 1, bands)
    low, high = np.log1p(np.array(hertz) / 700)
    edges = (
        (length + 1) * 700 * np.expm1(low + arange(bands + 2) * (high - low) / (bands + 2)) // rate
    )
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.minimum(rising, falling).clip(0))
    return node.builder.constant(weights, dtype_for(node.get("output_datatype", 1)))

"""Describe sliding windows, and build convolutions and transposed ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixr.dtypes import DType
from mixr.frontend.builder.tensors import Tensor, widen_to_f32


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
    def of(
        taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
    ) -> "WindowGeometry":
        """Return the geometry of a window. `pads` has the low sides, and then the high ones."""
        spans, rank = [d * (t - 1) + 1 for d, t in zip(dilations, taps)], len(taps)
        return WindowGeometry([*strides], [*dilations], spans, [*pads[:rank]], [*pads[rank:]])

    def describe(self, groups: int) -> dict[str, Any]:
        """Return the attributes of a forward convolution by this window."""
        padding = self.low_pads + self.high_pads
        return {
            "padding": padding,
            "stride": self.strides,
            "dilation": self.dilations,
            "group": groups,
        }


def put_channels_last(w: Tensor) -> Tensor:
    """Lay a constant filter out as the images are, with the channels innermost."""
    if w.data is None:
        return w
    return w.builder.constant(np.moveaxis(np.moveaxis(w.data, 1, -1).copy(), -1, 1))


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    bias = bias if bias.dtype is y.dtype else widen_to_f32(bias)
    return y + bias.reshape(bias.count, *[1] * (y.rank - 2))


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    windows: WindowGeometry,
    groups: int,
    dtype: DType | None,
) -> Tensor:
    """Convolve `x` with `w` into `dtype`, and add the bias."""
    y = x.op("convolution", put_channels_last(w), dtype=dtype, **windows.describe(groups))
    return add_bias(y, bias)


def convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    windows: WindowGeometry,
    output_pads: Sequence[int],
    groups: int,
    dtype: DType | None,
) -> Tensor:
    """Do as `convolve`, transposed. `output_pads` lengthens each axis of the result at its end."""
    high_pads = [high - extra for high, extra in zip(windows.high_pads, output_pads)]
    y = x.op(
        "backwards_data_convolution",
        w,
        shape=(),
        dtype=dtype,
        padding=windows.low_pads + [max(high, 0) for high in high_pads],
        stride=windows.strides,
        dilation=windows.dilations,
        group=groups,
    )
    if min(high_pads) < 0:
        y = y.op("pad", 0, pads=[0] * (x.rank + 2) + [max(-high, 0) for high in high_pads])
    return add_bias(y, bias)

"""`migraphx.resize`, with the attributes and the meaning of ONNX's Resize."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, StringAttr, f64
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def

from mixr.dialects.migraphx.base import Ints, TensorOp, axis_of, require
from mixr.dialects.migraphx.shaped import Shaped

# The first of each is the default.
CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "half_pixel_symmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}
Numbers = ArrayAttr[FloatAttr | IntegerAttr]


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. `region` is the share of it that tf_crop_and_resize reads."""

    old: int
    new: int
    scale: Fraction
    region: tuple[Fraction, Fraction]


def _exact(numbers: Any) -> list[Fraction]:
    """An f64 counts as the decimal that was written."""
    return [Fraction(repr(n.value.data) if n.type == f64 else n.value.data) for n in numbers]


@irdl_op_definition
class ResizeOp(TensorOp):
    """Resample each axis on its own. Taps clamp to the edge; integers round and saturate."""

    name = "migraphx.resize"
    input = operand_def(Shaped)
    scales = opt_prop_def(Numbers)
    sizes = opt_prop_def(Ints)
    axes = opt_prop_def(Ints)
    roi = opt_prop_def(Numbers)
    mode = opt_prop_def(StringAttr)
    coordinate_transformation_mode = opt_prop_def(StringAttr)
    nearest_mode = opt_prop_def(StringAttr)
    keep_aspect_ratio_policy = opt_prop_def(StringAttr)
    cubic_coeff_a = opt_prop_def(FloatAttr | IntegerAttr)
    extrapolation_value = opt_prop_def(FloatAttr | IntegerAttr)
    antialias = opt_prop_def(IntegerAttr)
    exclude_outside = opt_prop_def(IntegerAttr)

    def choice(self, name: str) -> str:
        return CHOICES[name][0] if self[name] is None else self[name]

    @property
    def coefficient(self) -> float:
        return -0.75 if self.cubic_coeff_a is None else float(self["cubic_coeff_a"])

    @property
    def stretches(self) -> dict[int, Stretch]:
        """By axis, for those that `axes` names."""
        (x,) = self.inputs
        axes = [axis_of(axis, x) for axis in (range(x.rank) if self.axes is None else self["axes"])]
        require(len(set(axes)) == len(axes), f"names an axis twice in {axes}")
        require((self.scales is None) != (self.sizes is None), "needs either scales or sizes")
        name, old = "sizes" if self.scales is None else "scales", [x.shape[axis] for axis in axes]
        require(
            len(self[name]) == len(axes) and all(0 < n < math.inf for n in self[name]),
            f"needs {len(axes)} positive {name} for {x.brief}, but has {list(self[name])}",
        )
        if self.scales is not None:
            scales = _exact(self.scales)
            new = [self._scaled(*each) for each in zip(axes, old, scales)]
        else:
            require(all(old), f"cannot fill its result from the empty {x.brief}")
            new, scales = self["sizes"], list(map(Fraction, self["sizes"], old))
            if (policy := self.choice("keep_aspect_ratio_policy")) != "stretch" and axes:
                scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
                new = [math.floor(n * scales[0] + Fraction(1, 2)) for n in old]

        ends = [Fraction(0)] * len(axes) + [Fraction(1)] * len(axes)
        if self.roi and self.choice("coordinate_transformation_mode") == "tf_crop_and_resize":
            finite = all(map(math.isfinite, self["roi"]))
            require(finite and len(self.roi) == len(ends), f"needs {len(ends)} numbers for its roi")
            ends = _exact(self.roi)
        return dict(zip(axes, map(Stretch, old, new, scales, zip(ends, ends[len(axes) :]))))

    def _scaled(self, axis: int, old: int, scale: Fraction) -> int:
        """Tools disagree on 10 * 0.7: it is 7 in f32, and under 7 with an exact f32 scale."""
        import numpy as np

        single = np.float32(min(scale, 1e18))
        declared = self.type.shape[axis] if axis < self.type.rank else None
        others = int(old * float(single)), int(np.float32(old) * single)
        return declared if declared is not None and declared in others else math.floor(old * scale)

    def infer(self) -> Shaped:
        for name, known in CHOICES.items():
            given = self.choice(name)
            require(given in known, f"has the unknown {name} '{given}'; use {', '.join(known)}")
        (x,), stretches = self.inputs, self.stretches
        shape = [stretches[i].new if i in stretches else n for i, n in enumerate(x.shape)]
        return Shaped.of(shape, x.dtype)

"""`migraphx.resize`, with the attributes and the meaning of ONNX's Resize."""

import math
from fractions import Fraction

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, StringAttr, f64
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def

from mixr.dialects.migraphx.base import Ints, TensorOp, require
from mixr.dialects.migraphx.shaped import Shaped

# The first of each is the default.
CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}
# ONNX attributes that would change the result, with the value at which they do not.
UNSUPPORTED = {
    "antialias": 0,
    "exclude_outside": 0,
    "axes": None,
    "keep_aspect_ratio_policy": "stretch",
}


@irdl_op_definition
class ResizeOp(TensorOp):
    """Resample each axis on its own. Taps clamp to the edge; integers round and saturate."""

    name = "migraphx.resize"
    input = operand_def(Shaped)
    scales = opt_prop_def(ArrayAttr[FloatAttr | IntegerAttr])
    sizes = opt_prop_def(Ints)
    mode = opt_prop_def(StringAttr)
    coordinate_transformation_mode = opt_prop_def(StringAttr)
    nearest_mode = opt_prop_def(StringAttr)
    cubic_coeff_a = opt_prop_def(FloatAttr | IntegerAttr)

    def choice(self, name: str) -> str:
        return CHOICES[name][0] if self[name] is None else self[name]

    @property
    def coefficient(self) -> float:
        return -0.75 if self.cubic_coeff_a is None else float(self["cubic_coeff_a"])

    @property
    def factors(self) -> list[Fraction]:
        """The exact scale of each axis. An f64 scale counts as the decimal that was written."""
        if self.scales is None:
            return [Fraction(n, max(old, 1)) for n, old in zip(self["sizes"], self.inputs[0].shape)]
        return [
            Fraction(repr(scale.value.data)) if scale.type == f64 else Fraction(scale.value.data)
            for scale in self.scales
        ]

    def infer(self) -> Shaped:
        (x,) = self.inputs
        for name, known in CHOICES.items():
            given = self.choice(name)
            require(given in known, f"has the unknown {name} '{given}'; use {', '.join(known)}")
        for name, harmless in UNSUPPORTED.items():
            require(self[name] in (None, harmless), f"does not support '{name}'")
        require((self.scales is None) != (self.sizes is None), "needs either scales or sizes")
        name = "sizes" if self.scales is None else "scales"
        require(
            len(self[name]) == x.rank and all(0 < n < math.inf for n in self[name]),
            f"needs positive {name} for each axis of {x.brief}, but has {list(self[name])}",
        )
        if self.scales is None:
            require(x.count, f"cannot fill its result from the empty {x.brief}")
            return Shaped.of(self["sizes"], x.dtype)
        lengths = [math.floor(n * scale) for n, scale in zip(x.shape, self.factors)]
        # Tools disagree on 10 * 0.7: it is 7 in f32 arithmetic, and under 7 with an exact f32 scale.
        for i, (n, scale, declared) in enumerate(zip(x.shape, self["scales"], self.type.shape)):
            single = np.float32(min(scale, 1e18))
            if declared in (int(n * float(single)), int(np.float32(n) * single)):
                lengths[i] = declared
        return Shaped.of(lengths, x.dtype)

"""A resize as a resample kernel, with each axis's taps and weights worked out in advance."""

from fractions import Fraction

import numpy as np

from mixr.algebra.forms import Resample, Taps
from mixr.algebra.index import Var
from mixr.algebra.scalar import Scalar, apply, cast
from mixr.dialects import migraphx as mx
from mixr.dtypes import DType, f64, i32
from mixr.transforms.fuse import arithmetic
from mixr.transforms.fuse.buffers import Buffer
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph


def resample(graph: Graph, op: mx.ResizeOp) -> Anchor:
    dtype, mixes = op.type.dtype, op.choice("mode") != "nearest"
    # Integers round at a half, where f32 would often come down on the other side.
    working = f64 if mixes and not dtype.is_float else dtype.computed
    outputs, sources = axes_of(op.type.shape), axes_of(op.inputs[0].shape, "s")
    every = [_taps(op, s, o, scale, working) for s, o, scale in zip(sources, outputs, op.factors)]
    moved = [(s, o, taps) for s, o, taps in zip(sources, outputs, every) if taps]
    at = coordinates(tuple(s if taps else o for s, o, taps in zip(sources, outputs, every)))
    form = Resample(
        (),
        kept=tuple(o for o, taps in zip(outputs, every) if not taps),
        outputs=tuple(o for _, o, _ in moved),
        sources=tuple(s for s, _, _ in moved),
        source=cast(Elements(graph).of(op.input, at), working, dtype.is_unsigned),
        taps=tuple(taps for _, _, taps in moved),
    )
    result: Scalar = form.total
    if working is not dtype.computed:
        result = arithmetic.convert(apply("math.roundeven", result), working, dtype)
    return Anchor(op, form, {op.result: (result, coordinates(outputs), ())})


def _taps(op: mx.ResizeOp, source: Var, output: Var, scale: Fraction, dtype: DType) -> Taps | None:
    """None if the axis stays as it is."""
    slope, start = _line(op.choice("coordinate_transformation_mode"), source, output, scale)
    # Positions are numerator / denominator, in Python's unbounded integers, so ties are exact.
    denominator = 2 * slope.denominator * start.denominator
    steps = np.arange(output.extent).astype(object)
    numerators = steps * int(slope * denominator) + int(start * denominator)
    if source.extent == output.extent and (numerators == steps * denominator).all():
        return None

    mode = op.choice("mode")
    if mode == "nearest":
        half = denominator // 2
        bias = {"floor": 0, "ceil": denominator - 1, "round_prefer_ceil": half}
        picked = (numerators + bias.get(op.choice("nearest_mode"), half - 1)) // denominator
        return Taps(1, Buffer.table(np.clip(picked, 0, source.extent - 1), i32), None)

    below = numerators // denominator
    t = (numerators % denominator / denominator).astype(np.float64)
    s, a = 1 - t, op.coefficient
    if mode == "linear":
        weights = [s, t]
    else:
        inner = [((a + 2) * u - (a + 3)) * u * u + 1 for u in (t, s)]
        weights = [a * t * s * s, *inner, a * s * t * t]
    first = below - (len(weights) // 2 - 1)
    return Taps(len(weights), Buffer.table(first, i32), Buffer.table(np.stack(weights), dtype))


def _line(mode: str, source: Var, output: Var, scale: Fraction) -> tuple[Fraction, Fraction]:
    """Output i reads position slope * i + start."""
    if mode == "align_corners":
        return Fraction(source.extent - 1, max(output.extent - 1, 1)), Fraction(0)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and output.extent == 1):
        return 1 / scale, Fraction(0)
    return 1 / scale, (1 / scale - 1) / 2

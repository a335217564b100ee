"""How bounds pass through each kind of operator. The numbers all come from ONNX's reference.

A rule takes an operator, the bounds of its operands and the types of its results, and gives the
bounds of the results. It evaluates floats in f64, and adds the error that a good kernel may make.
An intermediate may be rounded to its type or stay wider, but an operator that is discontinuous
must see it rounded.
"""

import itertools

import ml_dtypes
import numpy as np

from random_onnx.bounds import Bounds, computed, epsilon
from random_onnx.peers import F32, F64, FLOATS

RULES = {}
SIGNED_ZEROS = {
    "Abs", "Add", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Div", "Erf", "Exp", "Floor",
    "Identity", "LeakyRelu", "Mod", "Mul", "Neg", "PRelu", "Reciprocal", "Round", "Sigmoid", "Sign",
    "Sin", "Sinh", "Softsign", "Sqrt", "Sub", "Tan", "Tanh",
}  # fmt: skip
"""The arithmetic whose zeros have a sure sign."""
WAVY = {"Sin", "Cos", "Tan", "Gelu", "Mish", "Swish", "HardSwish"}
FUNCTION_EPSILONS, SUM_EPSILONS = 8, 16


def rule(names):
    def register(function):
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _any_unknown(operands):
    return any(x.unknown.any() for x in operands)


def _is_unbounded(operands):
    """An element that may or may not have overflowed is as good as unknown in a sum."""
    return _any_unknown(operands) or any(np.isinf(x.radius).any() for x in operands if x.is_float)


def _size(samples):
    return np.abs(np.stack(samples).astype(F64)).max(0)


def _function_error(size, dtype):
    """A 16-bit function may use a chip's approximations, and any may flush a subnormal f32."""
    wide = computed(dtype)
    relative = FUNCTION_EPSILONS * epsilon(wide) if dtype == wide else epsilon(dtype)
    return size * relative + float(np.finfo(wide).smallest_normal)


def _corners(x):
    """A function that is monotonic on each side of 0 has its extremes among these."""
    if not x.is_float or x.low.tobytes() == x.high.tobytes():
        return [x.low]
    nearest_zero = np.where((x.low < 0) & (x.high > 0), 0.0, x.low)
    return [x.low, x.high, nearest_zero, x.stored.astype(F64)]


def _sample(op, operands, in_own_types=False):
    """The results at the corners of the operands, and where an operand is unknown."""
    samples = []
    for corner in itertools.product(*map(_corners, operands)):
        own = [np.asarray(c).astype(x.dtype) for c, x in zip(corner, operands)]
        samples.append(op.evaluate(own if in_own_types else corner)[0])
    return samples, np.any(np.broadcast_arrays(*(x.unknown for x in operands)), 0)


@rule("""Abs Neg Identity Relu Max Min Clip Add Sub Mul PRelu Div Sqrt Reciprocal Sum Mean
    And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift""")
def _arithmetic(op, operands, types):
    """Correctly rounded, but that a 16-bit quotient may be approximate, and an FMA may be used."""
    (dtype,), (samples, unknown), error = types, _sample(op, operands), 0.0
    if dtype in FLOATS:
        unit, most = epsilon(computed(dtype)), np.finfo(computed(dtype)).max
        if op.type in ("Div", "Sqrt", "Reciprocal") and dtype.itemsize == 2:
            error = 4 * unit * _size(samples)
        elif op.type in ("Mul", "PRelu") and dtype == F64:
            error = unit * _size(samples)
        elif op.type in ("Sum", "Mean"):
            total = sum(np.nan_to_num(_size([x.low, x.high]), posinf=0) for x in operands)
            error, unknown = 2 * unit * total, unknown | (total > most)
    return [Bounds.spanning(dtype, samples, unknown, error)]


@rule("""Exp Log Tanh Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Pow Elu Selu
    Celu LeakyRelu HardSigmoid HardSwish Softplus Softsign Mish Gelu Swish""")
def _function(op, operands, types):
    (dtype,), (samples, unknown), x = types, _sample(op, operands), operands[0]
    size, reach = _size(samples), _size([x.low, x.high])
    error = _function_error(size, dtype)
    # These add 1 or 1/2 to a term that can cancel it, or have an exponent that is itself rounded.
    unit = FUNCTION_EPSILONS * epsilon(computed(dtype))
    if op.type == "Gelu":
        # The reference computes its erf in f32, even for an f64.
        error += reach * max(unit, epsilon(dtype) / 4, 2.0**-23)
    elif op.type in ("HardSwish", "HardSigmoid"):
        error += unit * (reach if op.type == "HardSwish" else 1 + op.attributes.get("beta", 0))
    elif op.type in ("Swish", "Celu") or (op.type == "Pow" and dtype == F64):
        error += unit * size * np.abs(np.log(size + 1e-320))
    if op.type == "HardSwish":  # Both judges take its 1/6 as an f32.
        error += 2.0**-26 * np.minimum(reach, 3) ** 2
    if op.type in WAVY:
        error += 4 * x.radius**2
        unknown |= x.radius * (size + 1 if op.type == "Tan" else 1) > 0.05
    if op.type == "Erf" and dtype == F64:  # The reference computes it in f32.
        error += size * 2.0**-23 + 2.0**-149
    error = np.where((size == 0) & (reach == 0), 0, error)
    return [Bounds.spanning(dtype, samples, unknown, error)]


@rule("""Equal Less Greater LessOrEqual GreaterOrEqual Floor Ceil Round Sign IsInf IsNaN Mod
    ThresholdedRelu Shrink QuantizeLinear""")
def _step(op, operands, types):
    operands = [x.round() for x in operands]
    samples, unknown = _sample(op, operands, in_own_types=op.type in ("QuantizeLinear", "Cast"))
    first, last = operands[0], operands[-1]
    if op.type == "Equal":
        overlap = (first.low <= last.high) & (last.low <= first.high)
        unknown |= overlap & (first.is_open | last.is_open)
    elif op.type in ("Mod", "Shrink"):
        unknown |= first.is_open | last.is_open
    if op.type == "Shrink" and not first.is_float:  # Both judges take an integer to a float.
        unknown |= np.abs(first.low.astype(F64)) >= 2**52
    for sample in samples:
        unknown |= (sample != samples[0]) & (sample == sample)
    if types[0] not in FLOATS and types[0].kind != "b" and op.type in ("Cast", "QuantizeLinear"):
        info = np.iinfo(types[0] if op.type == "Cast" else np.int32)
        if first.is_float:  # ONNX does not say what a number out of range becomes.
            unknown |= ~((first.low > info.min - 1.0) & (first.high < info.max + 1.0))
    return [Bounds.spanning(types[0], samples, unknown)]


@rule("Cast")
def _cast(op, operands, types):
    (x,), (dtype,) = operands, types
    if not x.is_float or dtype not in FLOATS:
        return _step(op, operands, types)
    ends = [Bounds.spanning(dtype, [end]) for end in (x.low, x.high)]
    result = Bounds(dtype, ends[0].low, ends[1].high, x.unknown)
    return [result.round() if dtype.itemsize <= x.dtype.itemsize else result]


@rule("DequantizeLinear")
def _dequantize(op, operands, types):
    samples, unknown = _sample(op, operands, in_own_types=True)
    return [Bounds.spanning(types[0], samples, unknown, epsilon(types[0]) * _size(samples))]


DATA = {
    "Where": (1, 2),
    "OneHot": (2,),
    "Concat": (0, 1),
    "Pad": (0, 2),
    "ScatterElements": (0, 2),
    "ScatterND": (0, 2),
}
"""The operands whose elements an operator picks from, if not just its first."""


@rule("""Transpose Reshape Flatten Squeeze Unsqueeze Slice Split Expand Tile Concat Trilu Pad Gather
    GatherElements GatherND ScatterElements ScatterND OneHot Where""")
def _move(op, operands, types):
    if op.attributes.get("reduction") in (b"add", b"mul"):
        return [bounds.free_zeros() for bounds in _sum_of_products(op, operands, types)]
    data = DATA.get(op.type, (0,))

    def moved(part):
        return op.evaluate([part(x) if i in data else x.low for i, x in enumerate(operands)])

    # NaN marks what is unknown, since it is no fill value.
    marks = moved(lambda x: np.where(x.unknown, np.nan, 0.0))
    indices = [x for i, x in enumerate(operands) if i not in data]
    unsure = indices[0].unknown if op.type == "Where" else _any_unknown(indices)
    results = [
        Bounds(dtype, low, high, np.isnan(mark) | unsure)
        for dtype, low, high, mark in zip(
            types, moved(lambda x: x.low), moved(lambda x: x.high), marks
        )
    ]
    if op.type == "OneHot":  # The reference makes it by arithmetic on the two values.
        return [results[0].free_zeros().forget(not np.isfinite(operands[2].low).all())]
    if op.attributes.get("reduction") in (b"max", b"min"):
        return [results[0].free_zeros().forget(_any_unknown(operands) or _has_nan(operands))]
    return results


def _has_nan(operands):
    return any(np.isnan(x.low).any() for x in operands if x.is_float)


@rule("ReduceMax ReduceMin MaxPool GlobalMaxPool")
def _extreme(op, operands, types):
    x, rest = operands[0], [y.low for y in operands[1:]]
    low, high = (op.evaluate([end, *rest])[0] for end in (x.low, x.high))
    mark = -1.0 if op.type == "ReduceMin" else 1.0
    # A pool's NaN is kept or lost by its place in the window, in both judges.
    unsure = x.unknown | (np.isnan(x.low) if "Pool" in op.type else False)
    unknown = op.evaluate([np.where(unsure, mark, 0.0), *rest])[0] != 0
    return [Bounds(x.dtype, low, high, unknown)]


@rule("ArgMax ArgMin TopK Hardmax")
def _rank(op, operands, types):
    """A row is ranked for sure if no two of its elements can change places."""
    x, rest = operands[0].round(), [y.low for y in operands[1:]]
    axis = op.attributes["axis"]
    low, high, is_open = (np.moveaxis(part, axis, -1) for part in (x.low, x.high, x.is_open))
    clashes = (low[..., None] <= high[..., None, :]) & (low[..., None, :] <= high[..., None])
    clashes &= is_open[..., None] & ~np.eye(low.shape[-1], dtype=bool)
    unsure = np.expand_dims(clashes.any((-1, -2)) | x.unknown.any(axis), axis)
    unsure = unsure if op.attributes.get("keepdims", 1) else unsure.squeeze(axis)
    lows, highs = (op.evaluate([end, *rest]) for end in (x.low, x.high))
    results = [Bounds.spanning(dtype, ends, unsure) for dtype, *ends in zip(types, lows, highs)]
    if op.type == "TopK" and x.is_float:  # Its values are picked from an operand that may be wide.
        low, high = (op.evaluate([end, *rest])[0] for end in (operands[0].low, operands[0].high))
        results[0] = Bounds(x.dtype, low, high, results[1].unknown)
    return results


@rule("""MatMul Gemm Einsum Conv ConvTranspose MatMulInteger ReduceSum ReduceMean ReduceL1 ReduceProd
    ReduceSumSquare CumSum AveragePool GlobalAveragePool Resize""")
def _sum_of_products(op, operands, types):
    """Its error is bounded by the same sum over the sizes of its terms."""
    (dtype,) = types
    (result,) = op.evaluate([_middle(op, operands, i) for i in range(len(operands))])
    unknown = _is_unbounded(operands)
    if dtype not in FLOATS:
        return [Bounds.exactly(result.astype(dtype), unknown)]
    terms = [i for i, x in enumerate(operands) if x.is_float and (op.type != "Resize" or not i)]

    def total(part):
        given = [_middle(op, operands, i) for i in range(len(operands))]
        for i in terms:
            given[i] = part(np.nan_to_num(np.abs(given[i]), posinf=0), operands[i].radius)
        return op.evaluate(given)[0]

    info = np.finfo(computed(dtype))
    least, most = total(lambda size, _: size), total(lambda size, radius: size + radius)
    error = most - least + SUM_EPSILONS * (info.eps * most + float(info.smallest_normal))
    unknown |= ~(most < info.max / 64)
    if op.type in ("Conv", "Gemm") and len(operands) == 3:  # It may round before it adds the bias.
        unbiased = op.evaluate([operands[0].middle, operands[1].middle, 0 * operands[2].radius])[0]
        error += epsilon(dtype) * (np.abs(unbiased) + float(ml_dtypes.finfo(dtype).smallest_normal))
        unknown |= np.isfinite(unbiased) & np.isinf(unbiased.astype(dtype))
    if op.type == "Resize" and op.attributes["mode"] == b"linear":
        # A weight is the fraction of a coordinate, which the reference has rounded in f64.
        pixels = np.nan_to_num(np.abs(operands[0].middle), posinf=0)
        error += epsilon(F64) * max(pixels.shape) * pixels.max((2, 3), keepdims=True)
    if op.type == "ReduceProd" or op.attributes.get("reduction") == b"mul":
        # A partial product may leave the range.
        unknown |= total(lambda size, _: np.maximum(size, 1)) > info.max / 64
        unknown |= total(lambda size, _: np.where(size > 0, np.minimum(size, 1), 1)) < info.tiny
    may_be_zero = any(((x.low <= 0) & (x.high >= 0) & x.is_open).any() for x in operands)
    if may_be_zero:  # Times an infinity, that may be anything.
        unknown |= ~np.isfinite(result)
    if op.type == "Resize" or (op.type == "Conv" and any(op.attributes["pads"])):
        # Both judges multiply an infinity by a tap that does not exist.
        unknown |= np.isnan(result)
    if op.type == "AveragePool":  # The reference takes NaN for padding.
        unknown |= _has_nan(operands)
    return [Bounds.spanning(dtype, [result], unknown, error)]


def _middle(op, operands, position):
    x = operands[position]
    return x.stored if op.type == "Resize" and position else x.middle


@rule("""Softmax LogSoftmax LayerNormalization RMSNormalization InstanceNormalization LpNormalization
    GroupNormalization BatchNormalization MeanVarianceNormalization ReduceL2 ReduceLogSum LpPool
    ReduceLogSumExp Attention""")
def _smooth(op, operands, types):
    """Its error is measured, by shaking each operand within its bounds and a few units of f32."""
    (dtype,), random = types, np.random.default_rng(0)
    # Both judges run GroupNormalization's function, which takes the statistics of an f64 in f32.
    wide = F32 if op.type == "GroupNormalization" else computed(dtype)
    middles = [x.middle for x in operands]
    sizes = [np.nan_to_num(np.abs(x.astype(F64)), posinf=0) for x in middles]
    shakes = [x.is_float and x.radius + 2 * epsilon(wide) * s for x, s in zip(operands, sizes)]
    unknown = _is_unbounded(operands)
    if op.type == "Attention":
        # Its weights are rounded, which does as much as rounding the values.
        shakes[2] = shakes[2] + epsilon(dtype) / 2 * sizes[2]
        spread = shakes[0].max() * sizes[1].max() + shakes[1].max() * sizes[0].max()
        unknown |= spread * sizes[0].shape[-1] > 0.2 or not all(
            np.isfinite(x).all() for x in middles[:3]
        )
    elif "Softmax" in op.type or op.type == "ReduceLogSumExp":  # A large step would not be linear.
        unknown |= ((operands[0].radius > 0.1) & (operands[0].high > -1000)).any()
    else:  # Squares may leave the range.
        reach = np.finfo(wide).max ** 0.5 / 64
        unknown |= any((size > reach).any() for size in sizes)
        unknown |= op.type.startswith(("Lp", "ReduceL2")) and bool(
            ((sizes[0] > 0) & (sizes[0] < 1 / reach)).any()
        )

    def shaken():
        return [
            middle + shake * random.standard_normal(middle.shape) if x.is_float else middle
            for x, middle, shake in zip(operands, middles, shakes)
        ]

    result = op.evaluate(middles)[0]
    others = np.stack([op.evaluate(shaken())[0] for _ in range(8)])
    unknown |= (np.isfinite(others) != np.isfinite(result)).any(0)
    error = 6 * np.abs(others - result).max(0) + 2 * _function_error(np.abs(result), dtype)
    if op.type == "Attention":  # A weight may be too small for its type.
        error += float(ml_dtypes.finfo(dtype).smallest_subnormal) * sizes[2].sum(-2, keepdims=True)
    elif "Log" in op.type:  # The logarithm of a rounded sum near 1.
        error += SUM_EPSILONS * epsilon(wide)
    return [Bounds.spanning(dtype, [result], unknown, error)]


def apply_rule(op, operands, types):
    results = RULES[op.type](op, operands, types)
    keeps_signs = op.type in SIGNED_ZEROS or RULES[op.type] is _move
    return results if keeps_signs else [bounds.free_zeros() for bounds in results]

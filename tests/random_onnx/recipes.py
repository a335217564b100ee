"""What a random graph is made of. Each recipe adds a node, or a few that are often seen together."""

import numpy as np

from random_onnx.graphs import BOOL, INTEGERS, Graph, Unsuitable
from random_onnx.peers import F16, F32, FLOATS

NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, BOOL)
COMPARISONS = "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"
RECIPES = []


def make_graph(seed):
    g = Graph(seed)
    size = g.between(3, 12)
    while len(g.nodes) < size:
        g.attempt(g.pick(*RECIPES))
    g.choose_outputs()
    return g


def recipe(weight):
    def register(function):
        RECIPES.extend([function] * weight)
        return function

    return register


def one_of(g, names):
    return getattr(g, g.pick(*names.split()))


def real(g):
    return g.pick(0.1, 0.3, 0.5, 1.0, 1.5, 1.702, 3.0)


def shaped(g, rank):
    """A float of this rank, reshaped if need be."""
    x = g.some()
    if x.ndim == rank:
        return x
    if x.ndim < rank and g.chance(0.5):
        return g.fresh(g.shape(rank), x.dtype)
    lengths = [1] * (rank - x.ndim) + list(x.shape)
    return g.Reshape(x, shape=[-1, *lengths[len(lengths) - rank + 1 :]])


@recipe(10)
def arithmetic(g):
    x = g.some()
    operands = [x, g.beside(x)][:: g.pick(1, -1)]
    return one_of(g, "Add Add Sub Sub Mul Mul Mul Div Div Max Min")(*operands)


@recipe(8)
def function(g):
    names = "Abs Neg Exp Log Sqrt Reciprocal Tanh Erf Sigmoid Relu Sin Cos Tan Asin Acos Atan"
    return one_of(g, names + " Sinh Cosh Asinh Acosh Atanh Identity")(g.some())


@recipe(6)
def activation(g):
    names = "Elu Selu Celu LeakyRelu HardSigmoid HardSwish ThresholdedRelu Softplus Softsign Mish"
    settings = {name: real(g) for name in ("alpha", "beta", "gamma") if g.chance(0.6)}
    return one_of(g, names + " Gelu Gelu Swish")(
        g.some(), approximate=g.pick("none", "tanh"), **settings
    )


@recipe(3)
def other_elementwise(g):
    x = g.some()
    bounds = {"min": g.pick(None, -1.0, 0.0, -0.3), "max": g.pick(None, 0.3, 6.0)}
    return g.pick(
        lambda: g.Clip(x, **bounds),
        lambda: g.Clip(x, **bounds),
        lambda: g.Pow(x, g.constant(g.pick(2, 3, 0.5, -1, 1.5, 0), x.dtype)),
        lambda: g.Pow(x, g.beside(x)),
        lambda: g.Mod(x, g.beside(x), fmod=1),
        lambda: g.PRelu(x, g.beside(x)),
        lambda: one_of(g, "Sum Mean Max Min")(x, x, g.fresh(x.shape, x.dtype)),
    )()


@recipe(2)
def shrink(g):
    return g.Shrink(g.some(g.pick(FLOATS, INTEGERS)), lambd=real(g), bias=real(g))


def step(g, x):
    """Something that is discontinuous in `x`."""
    return g.pick(
        lambda: one_of(g, "Floor Ceil Round Sign")(x),
        lambda: one_of(g, "Floor Ceil")(x),
        lambda: one_of(g, "IsInf IsNaN")(x),
        lambda: g.cast(x, g.pick(*INTEGERS[:4], BOOL)),
        lambda: g.node(g.pick(*COMPARISONS), x, g.beside(x)),
    )()


@recipe(5)
def discontinuity(g):
    return step(g, g.some())


@recipe(3)
def exact_quotient(g):
    divisor, shape = g.divisor(), g.shape()
    x = g.source(g.random.integers(-6, 7, shape) * divisor)
    return step(g, g.Div(x, g.source(divisor, constant=0.7)))


@recipe(2)
def overflow(g):
    x = g.some()
    return g.IsInf(g.Mul(x, g.pick(x, g.constant(30000, x.dtype))))


@recipe(5)
def against_own_extreme(g):
    x = arithmetic(g) if g.chance(0.6) else g.some()
    if not x.ndim:
        raise Unsuitable
    kind = g.pick("ReduceMax", "ReduceMin")
    extreme = g.node(kind, x, axes=[g.axis(x)])
    if g.chance(0.5):
        return g.node(g.pick(*COMPARISONS), x, extreme)
    return g.Sqrt(g.Sub(extreme, x) if kind == "ReduceMax" else g.Sub(x, extreme))


@recipe(4)
def cast(g):
    x = g.some(ANY)
    return g.cast(x, g.pick(g.float, g.float, *FLOATS, g.pick(*INTEGERS), BOOL))


@recipe(4)
def where(g):
    x = g.some(NUMBERS)
    flags = g.node(g.pick(*COMPARISONS), x, g.beside(x)) if g.chance(0.5) else g.beside(x, BOOL)
    return g.Where(flags, *[x, g.beside(x)][:: g.pick(1, -1)])


@recipe(4)
def integer_arithmetic(g):
    """A divisor is never 0 or -1, on which onnxruntime can trap."""
    x = g.some(INTEGERS)
    divisor = g.pick(2, 3, 7) * (g.pick(1, -1) if x.dtype.kind == "i" else 1)
    return g.pick(
        lambda: one_of(g, "Add Sub Mul Max Min BitwiseAnd BitwiseOr BitwiseXor")(x, g.beside(x)),
        lambda: one_of(g, "Abs Neg Sign BitwiseNot Relu")(x),
        lambda: one_of(g, "Div Mod")(x, g.source(divisor, x.dtype), fmod=g.between(0, 1)),
        lambda: g.BitShift(x, g.source(abs(divisor), x.dtype), direction=g.pick("LEFT", "RIGHT")),
        lambda: g.node(g.pick(*COMPARISONS), x, g.beside(x)),
    )()


@recipe(1)
def logic(g):
    x = g.some([BOOL])
    return g.Not(x) if g.chance(0.3) else one_of(g, "And Or Xor")(x, g.beside(x))


@recipe(6)
def reduction(g):
    x = g.some(g.pick(FLOATS, FLOATS, FLOATS, INTEGERS[:4]))
    kinds = ["Sum", "Sum", "Max", "Min", "L1", "SumSquare", "Prod"]
    kinds += ["Mean", "Mean", "L2", "LogSum", "LogSumExp"] if x.dtype in FLOATS else []
    axes = sorted({g.between(0, x.ndim - 1) for _ in range(g.between(1, 2))})
    if g.chance(0.15):
        flags = {"exclusive": g.between(0, 1), "reverse": g.between(0, 1)}
        return g.CumSum(x, axis=g.axis(x), **flags)
    return g.node(f"Reduce{g.pick(*kinds)}", x, axes=axes, keepdims=g.pick(1, 1, 0))


@recipe(5)
def ranking(g):
    x = g.some(g.pick(FLOATS, FLOATS, FLOATS, INTEGERS))
    axis, flags = g.axis(x), {"select_last_index": g.between(0, 1), "keepdims": g.between(0, 1)}
    if g.chance(0.6):
        last = g.opset < 13 and x.dtype in FLOATS and g.chance(0.2)
        return (
            g.Hardmax(x, axis=x.ndim - 1)
            if last
            else one_of(g, "ArgMax ArgMin")(x, axis=axis, **flags)
        )
    k = g.between(1, x.shape[axis])
    return g.TopK(x, k=k if g.opset < 10 else [k], axis=axis, largest=g.between(0, 1), outputs=2)


@recipe(7)
def view(g):
    x = g.some(ANY if g.chance(0.3) else FLOATS)
    axis = g.between(0, x.ndim - 1)
    length, stride = x.shape[axis], g.pick(1, 1, 2, -1) if g.opset >= 10 else 1
    start, end = (g.between(0, length - 1), length) if stride > 0 else (length - 1, -length - 1)
    return g.pick(
        lambda: g.Transpose(x, perm=g.random.permutation(x.ndim).tolist()),
        lambda: g.Transpose(x),
        lambda: g.Reshape(x, shape=g.random.permutation(x.shape).tolist()),
        lambda: g.Flatten(x, axis=axis),
        lambda: g.Unsqueeze(x, axes=[axis]),
        lambda: g.Squeeze(x),
        lambda: g.Slice(x, starts=[start], ends=[end], axes=[axis], steps=[stride]),
        lambda: g.Split(x, axis=axis, split=[length // 2, length - length // 2], outputs=2),
        lambda: g.Expand(x, shape=[2, *x.shape]),
        lambda: g.Tile(x, repeats=[g.between(1, 2) for _ in x.shape]),
        lambda: g.Concat(x, g.pick(x, g.fresh(x.shape, x.dtype)), axis=axis),
        lambda: g.Trilu(x, k=g.between(-1, 1), upper=g.between(0, 1)) if x.ndim > 1 else None,
    )()


@recipe(2)
def pad(g):
    x, fill = g.some(), g.pick(None, 1.5, -np.inf)
    pads = [g.between(0, min(n - 1, 2)) for n in x.shape * 2]
    mode = g.pick("constant", "constant", "edge", "reflect")
    return g.Pad(x, pads=pads, mode=mode, value=fill, constant_value=fill)


@recipe(3)
def indexing(g):
    x = g.some(NUMBERS)
    axis = g.between(0, x.ndim - 1)
    length = x.shape[axis]

    def indices(shape):
        least = -length if g.opset >= 11 else 0
        return g.source(g.random.integers(least, length, shape), np.int64, constant=0.5)

    def best():
        return g.ArgMax(x, axis=axis)

    def scatter():
        """Many updates name one element, and some are enough for a GPU to sort them."""
        reduction = g.pick("none", "add", "mul", *(["max", "min"] if g.opset >= 18 else []))
        count = g.pick(1, 3, 17, 40)
        if g.chance(0.4):
            depth = g.between(1, x.ndim)
            tuples = g.random.integers(
                np.negative(x.shape[:depth]), x.shape[:depth], (count, depth)
            )
            at, updates = g.source(tuples, np.int64), g.fresh((count, *x.shape[depth:]), x.dtype)
            return g.ScatterND(x, at, updates, reduction=reduction)
        at = best() if g.chance(0.3) else indices((*x.shape[:axis], count, *x.shape[axis + 1 :]))
        return g.ScatterElements(x, at, g.fresh(at.shape, x.dtype), axis=axis, reduction=reduction)

    return g.pick(
        lambda: g.Gather(x, indices(g.pick([], [3], [2, 2])), axis=axis),
        lambda: g.GatherElements(x, g.pick(best, lambda: indices(x.shape))(), axis=axis),
        lambda: g.GatherND(x, g.source(g.random.integers(0, x.shape[0], (3, 1)), np.int64)),
        lambda: g.OneHot(best(), g.constant(length, np.int64), g.fresh([2], x.dtype)),
        scatter,
        scatter,
        scatter,
    )()


def weights(g, shape, dtype):
    if g.chance(0.3):
        return g.fresh(shape, dtype, constant=0.7)
    return g.source(g.random.standard_normal(shape) * g.pick(1, 0.3, 0.001), dtype, constant=0.7)


@recipe(5)
def product(g):
    x = shaped(g, g.pick(2, 2, 3))
    depth, width = x.shape[-1], g.pick(1, 3, 8, 17, 64)
    if x.ndim == 2 and g.chance(0.5):
        swapped = g.between(0, 1)
        w = weights(g, (width, depth) if swapped else (depth, width), x.dtype)
        scales = {name: g.pick(None, real(g), 1e-6) for name in ("alpha", "beta")}
        return g.Gemm(x, w, g.fresh([width], x.dtype, constant=0.7), transB=swapped, **scales)
    if g.chance(0.25):
        return g.Einsum(x, x, equation=g.pick("...ij,...kj->...ik", "...ij,...ij->...i"))
    return g.MatMul(x, weights(g, (depth, width), x.dtype))


def window(g, x):
    taps = [g.between(1, min(n, 3)) for n in x.shape[2:]]
    pads = [g.between(0, n // 2) for n in taps * 2]
    return {"kernel_shape": taps, "pads": pads, "strides": [g.pick(1, 1, 2) for _ in taps]}


def batch_norm(g, x):
    """Its parameters reach over many powers of ten, as those of a dead channel do."""
    spatial = g.opset >= 9 or g.chance(0.6)
    shape = x.shape[1:2] if spatial else x.shape[1:]
    dtype = g.pick(x.dtype, F32) if g.opset >= 15 and x.dtype.itemsize == 2 else x.dtype
    scale, bias, mean = (g.random.standard_normal(shape) * g.pick(1, 1, 0.02, 0) for _ in "sbm")
    variance = g.random.uniform(0.5, 2, shape) * g.pick(1, 1, 1e-3, 3e4)
    parameters = (g.source(p, dtype, constant=0.95) for p in (scale + 0.01, bias, mean, variance))
    return g.BatchNormalization(x, *parameters, spatial=int(spatial), epsilon=g.pick(None, 1e-3))


@recipe(5)
def convolution(g):
    x = shaped(g, g.pick(3, 4, 4))
    channels, settings = x.shape[1], window(g, x)
    if g.chance(0.25):
        w = weights(g, (channels, 2, *settings["kernel_shape"]), x.dtype)
        return g.ConvTranspose(x, w, **settings)
    group = g.pick(1, 1, channels)
    filters = group if group > 1 else g.pick(1, 3, 8)
    w = weights(g, (filters, channels // group, *settings["kernel_shape"]), x.dtype)
    bias = [g.fresh([filters], x.dtype, constant=0.9)] if g.chance(0.4) else []
    y = g.Conv(x, w, *bias, group=group, **settings)
    return batch_norm(g, y) if g.chance(0.5) else y


@recipe(3)
def pool(g):
    x = shaped(g, g.pick(3, 4))
    if g.chance(0.3):
        return one_of(g, "GlobalAveragePool GlobalMaxPool")(x)
    kind = one_of(g, "MaxPool MaxPool AveragePool AveragePool LpPool")
    counts_padding, settings = g.between(0, 1), window(g, x)
    y = kind(x, count_include_pad=counts_padding, **settings)
    padded = np.add(x.shape[2:], np.reshape(settings["pads"], (2, -1)).sum(0))
    if y.shape[2:] != tuple((padded - settings["kernel_shape"]) // settings["strides"] + 1):
        raise Unsuitable  # The reference's MaxPool misreads some uneven pads.
    return y


@recipe(1)
def resize(g):
    x = shaped(g, 4)
    if g.opset < 13:
        raise Unsuitable
    scales = g.constant([1, 1, g.pick(1, 2), g.pick(2, 3)], F32)
    return g.Resize(
        x, None, scales, mode=g.pick("nearest", "linear") if x.size < 200 else "nearest"
    )


@recipe(4)
def softmax(g):
    x = g.some()
    axis = g.axis(x) if g.opset >= 13 else x.ndim - 1
    return one_of(g, "Softmax Softmax LogSoftmax")(x, axis=axis)


@recipe(5)
def norm(g):
    x = shaped(g, g.pick(2, 3, 4))

    def gains(axis, count=2):
        return [g.fresh([x.shape[axis]], x.dtype, constant=0.7) for _ in range(count)]

    def spelled():
        centred = g.Sub(x, g.ReduceMean(x, axes=[x.ndim - 1]))
        variance = g.ReduceMean(g.Mul(centred, centred), axes=[x.ndim - 1])
        return g.Div(centred, g.Sqrt(g.Add(variance, g.constant(1e-3, x.dtype))))

    groups = g.pick(1, x.shape[1])
    choices = [
        lambda: g.LayerNormalization(x, *gains(-1)),
        lambda: g.RMSNormalization(x, *gains(-1, 1)),
        lambda: g.MeanVarianceNormalization(x, axes=[0, 2, 3] if x.ndim == 4 else [x.ndim - 1]),
        lambda: g.LpNormalization(x, axis=g.axis(x), p=g.between(1, 2)),
        lambda: batch_norm(g, x),
        spelled,
    ]
    if x.ndim > 2:
        choices.append(lambda: g.InstanceNormalization(x, *gains(1)))
    if x.ndim > 2 and g.opset >= 21:
        choices.append(lambda: g.GroupNormalization(x, *gains(1), num_groups=groups))
    return g.pick(*choices)()


@recipe(3)
def attention(g):
    q = shaped(g, 4)
    (batch, heads, rows, depth), keys = q.shape, g.pick(1, 3, 8, 19, 130)
    k, v = (weights(g, (batch, heads, keys, depth), q.dtype) for _ in "kv")
    visible = g.random.random((rows, keys)) < 0.7
    mask = g.source(np.where(visible, 0, g.pick(-np.inf, -1e4)), q.dtype)
    if g.opset >= 23:
        masks = g.pick([], [mask], [g.source(visible, BOOL)])
        settings = {"is_causal": g.between(0, 1), "scale": g.pick(None, 0.3)}
        return g.Attention(q, k, v, *masks, softcap=g.pick(None, None, 2.0), **settings)
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.constant(0.25, q.dtype))
    return g.MatMul(g.Softmax(g.Add(scores, mask) if g.chance(0.5) else scores, axis=3), v)


@recipe(2)
def quantization(g):
    x, dtype = g.some([F32, F16]), g.pick(np.int8, np.uint8)
    scale, zero = g.constant(g.pick(0.05, 0.5, 3), x.dtype), g.constant(g.pick(0, 3), dtype)
    whole = g.QuantizeLinear(x, scale, zero)
    if x.ndim > 1 and g.chance(0.3):
        w = g.source(g.random.integers(0, 60, (x.shape[-1], 5)), dtype)
        return g.MatMulInteger(whole, w, zero)
    return g.DequantizeLinear(whole, scale, zero)

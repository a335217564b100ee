"""These are the ways in which exporters write a mask of positions.

Each function takes a `Net` and a length, and returns a matrix of booleans that is true where a key
is visible.
"""

import numpy as np
from onnx import TensorProto, numpy_helper


def count(net, length, dtype=np.int64):
    steps = net.Range(*(dtype(n) for n in (0, length, 1)))
    return net.Unsqueeze(steps, [1]), net.Unsqueeze(steps, [0])


def ranges(net, length):
    row, column = count(net, length)
    return net.LessOrEqual(column, row)


def float_ranges(net, length):
    return net.Not(net.Less(*count(net, length, np.float32)))


def trilu(net, length):
    ones = net.ConstantOfShape([length, length], value=numpy_helper.from_array(np.float32([1])))
    return net.Not(net.Equal(net.Trilu(ones, upper=0), 0.0))


def window(net, length):
    row, column = count(net, length)
    return net.And(net.LessOrEqual(column, row), net.Greater(column, net.Sub(row, length // 8)))


def two_sided_window(net, length):
    return net.LessOrEqual(net.Abs(net.Sub(*count(net, length))), length // 8)


def chunks(net, length):
    return net.Equal(*(net.Div(x, length // 4) for x in count(net, length)))


def prefix(net, length):
    row, column = count(net, length)
    return net.Or(net.LessOrEqual(column, row), net.Less(column, length // 8))


def packed_sequences(net, length):
    """transformers compares tables of positions, and of the sequence that each token is in."""
    steps, sequences = np.tile(np.arange(length), (2, 1)), np.zeros((2, length), np.int64)
    causal = net.LessOrEqual(steps[:, None, None, :], steps[:, None, :, None])
    same = net.Equal(sequences[:, None, :, None], sequences[:, None, None, :])
    return net.And(net.And(True, causal), same)


def folded_triangle(net, length):
    return net.Identity(np.tri(length, dtype=np.bool_)[None, None])


def folded_band(net, length):
    band = np.tri(length, dtype=np.bool_) & ~np.tri(length, k=-length // 8, dtype=np.bool_)
    return net.Identity(band)


COMPUTED = ranges, float_ranges, trilu, window, two_sided_window, chunks, prefix, packed_sequences
FOLDED = folded_triangle, folded_band


def attend(net, visible, length, way, dtype=np.float16):
    """Return a model of an attention that applies its mask in this way."""
    q, k, v = (net.input(name, (2, 2, length, 16), dtype) for name in "qkv")
    if way == "operator":
        return net.model(net.Attention(q, k, v, visible))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), dtype(0.25))
    fill = dtype(-np.inf if "inf" in way else np.finfo(dtype).min)
    if way.startswith("where"):
        scores = net.Where(visible, scores, fill)
    elif way.startswith("add"):
        scores = net.Add(scores, net.Where(visible, dtype(0), fill))
    else:
        to = TensorProto.FLOAT16 if dtype is np.float16 else TensorProto.FLOAT
        scores = net.Add(scores, net.Mul(net.Sub(dtype(1), net.Cast(visible, to=to)), fill))
    return net.model(net.MatMul(net.Softmax(scores), v))


WAYS = "where inf", "where least", "add inf", "add least", "scaled least"

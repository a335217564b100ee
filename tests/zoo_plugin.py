"""A plug-in with ops of every kind. Those in WRONG have a decomposition that must fail."""

import math

import numpy as np
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, var_operand_def

from mixr.extend import PluginOp, Shaped

erf = np.vectorize(math.erf)
WEIGHTS = np.random.default_rng(0).normal(size=(40, 40)) / 6


def gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def silu(x):
    return x * np.exp(-np.logaddexp(0, -x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-3)


def widen(decomposition):
    """Make a decomposition compute in f32 at least, for steps that could overflow f16."""

    def decompose(*operands):
        dtype = operands[0].dtype
        wide = (x.convert("f32") if dtype.bits < 32 else x for x in operands)
        return decomposition(*wide).convert(dtype)

    return decompose


def decompose_argmax(x):
    positions = x.constant(np.arange(x.shape[-1]), "si32")
    return (x == x.reduce_max(axes=[-1])).where(positions, x.shape[-1]).reduce_min(axes=[-1])


def decompose_rotary(x, angle):
    half = x.shape[-1] // 2
    low, high = (x.slice(axes=[1], starts=[i], ends=[i + half]) for i in (0, half))
    return x * angle.cos() + (-high).concat(low, axis=1) * angle.sin()


# Each op has its meaning and its decomposition. Both take operands of the shape 24x40.
RIGHT = {
    "gelu": (gelu, lambda x: 0.5 * x * (1 + (x / math.sqrt(2)).erf())),
    "mish": (
        lambda x: x * np.tanh(np.logaddexp(0, x)),
        lambda x: x * (x.relu() + (-abs(x)).exp().log1p()).tanh(),
    ),
    "silu": (silu, lambda x: x * x.sigmoid()),
    "tanhshrink": (lambda x: x - np.tanh(x), lambda x: x - x.tanh()),
    "leaky": (lambda x: np.where(x < 0, 0.1 * x, x), lambda x: (x < 0).where(0.1 * x, x)),
    "hardswish": (lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x: x * (x + 3).clip(0, 6) / 6),
    "step": (lambda x: x > 0.1, lambda x: x > 0.1),
    "sawtooth": (lambda x: 3 * x - np.floor(3 * x), widen(lambda x: 3 * x - (3 * x).floor())),
    "lerp": (lambda a, b, t: a + t * (b - a), lambda a, b, t: (1 - t) * a + t * b),
    "hypot": (lambda a, b: np.hypot(a, b), widen(lambda a, b: (a * a + b * b).sqrt())),
    "identity": (lambda x: x, lambda x: x),
    "flip": (lambda x: x[::-1, ::-1], lambda x: x.reindex(x.shape, lambda i, j: (23 - i, 39 - j))),
    "diagonal": (lambda x: x.diagonal(), lambda x: x.reindex([24], lambda i: (i, i))),
    "upsample": (
        lambda x: x.repeat(3, 1)[::2],
        lambda x: x.reindex([12, 120], lambda i, j: (2 * i, j // 3)),
    ),
    "shuffle": (
        lambda x: x.reshape(24, 4, 10).swapaxes(1, 2).reshape(24, 40),
        lambda x: x.reshape(24, 4, 10).transpose(0, 2, 1).reshape(24, 40),
    ),
    "rotary": (
        lambda x, a: x * np.cos(a) + np.hstack([-x[:, 20:], x[:, :20]]) * np.sin(a),
        decompose_rotary,
    ),
    "rms_norm": (rms_norm, widen(lambda x: x * ((x * x).reduce_mean(axes=[-1]) + 1e-3).rsqrt())),
    "variance": (
        lambda x: np.asarray(x.var()),
        widen(lambda x: ((x - x.reduce_mean(axes=[0, 1])) ** 2).reduce_mean(axes=[0, 1]).reshape()),
    ),
    "argmax": (lambda x: x.argmax(-1, keepdims=True), decompose_argmax),
    "cumsum": (lambda x: x.cumsum(-1), lambda x: x @ np.triu(np.ones((40, 40)))),
    "project": (lambda x: x @ WEIGHTS, lambda x: x @ WEIGHTS),
    "attention": (
        lambda q, k, v: softmax(q @ k.T / 8) @ v,
        lambda q, k, v: (q @ k.transpose(1, 0) / 8).softmax(axis=1) @ v,
    ),
    "nested": (lambda x: 2 * gelu(x), lambda x: 2 * x.apply(CLASSES["gelu"])),
}
WRONG = {
    "slope": (lambda x: np.where(x < 0, 0.1 * x, x), lambda x: (x < 0).where(0.1001 * x, x)),
    "tie": (lambda x: x > 0.5, lambda x: x >= 0.5),
    "far_branch": (lambda x: np.minimum(x, 50), lambda x: x + 0),
    "overflow": (lambda x: np.logaddexp(0, x), lambda x: x.exp().log1p()),
    "negative": (lambda x: np.sqrt(np.abs(x)), lambda x: x.sqrt()),
    "tanh_gelu": (
        gelu,
        lambda x: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    ),
    "steep_silu": (silu, lambda x: x * (1.0625 * x).sigmoid()),
    "cancels": (lambda x: x, lambda x: (x + 1e4) - 1e4),
    "by_half": (lambda x: 3 * x, lambda x: (3 * x).convert("f16").convert(x.dtype)),
    "unbounded": (lambda x: x, lambda x: x + (x.exp() - (x * 0.5).exp() ** 2) / (x * 1e-30)),
    "swapped": (lambda a, b: a - b, lambda a, b: b - a),
    "mirror": (lambda x: x[:, ::-1], lambda x: x.reindex(x.shape, lambda i, j: (23 - i, j))),
    "lost_term": (
        lambda x: x.sum(-1, keepdims=True),
        lambda x: x.slice(axes=[1], starts=[0], ends=[39]).reduce_sum(axes=[1]),
    ),
    "no_epsilon": (rms_norm, lambda x: x * (x * x).reduce_mean(axes=[-1]).rsqrt()),
    "argmin": (lambda x: x.argmin(-1, keepdims=True), decompose_argmax),
}
RIGHT_BUT_FOR_F16 = {"norm": (lambda a, b: np.hypot(a, b), lambda a, b: (a * a + b * b).sqrt())}
CASES = RIGHT | WRONG | RIGHT_BUT_FOR_F16


def define(kind, meaning, decomposition):
    @irdl_op_definition
    class Op(PluginOp):
        name = f"zoo.{kind}"
        arguments = var_operand_def(Shaped)

        def infer(self):
            shape = meaning(*(np.ones(x.shape) for x in self.inputs)).shape
            return Shaped.of(shape, "si32" if kind.startswith("arg") else self.inputs[0].dtype)

        def evaluate(self, *operands):
            return meaning(*operands)

        def decompose(self, *operands):
            return decomposition(*operands)

    return Op


CLASSES = {kind: define(kind, *pair) for kind, pair in CASES.items()}
Zoo = Dialect("zoo", list(CLASSES.values()))

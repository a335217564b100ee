"""Random graphs of views, contractions, reductions and elementwise ops match the reference."""

import math
import random

import pytest
from programs import Graph, check

from mixr.dialects.migraphx import shaped
from mixr.dtypes import i32

LENGTHS = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 40, 64, 72]
MOST_ELEMENTS = 40_000


class RandomGraph:
    """Each step keeps values near 1 in size, so that rounding errors do not pile up."""

    def __init__(self, seed):
        self.random, self.g = random.Random(seed), Graph()
        self.dtype = self.random.choice(["f32", "f32", "f16"])
        self.values = [self.argument(self.shape())]

    def shape(self):
        while (
            math.prod(shape := self.random.choices(LENGTHS, k=self.random.randint(1, 4)))
            > MOST_ELEMENTS // 4
        ):
            pass
        return shape

    def argument(self, shape):
        strides, reach = [0] * len(shape), 1
        order = list(reversed(range(len(shape))))
        if self.random.random() < 0.4:
            self.random.shuffle(order)
        for axis in order:
            if self.random.random() < 0.92:
                strides[axis], reach = (
                    reach,
                    reach * (shape[axis] + self.random.choice([0, 0, 0, 1, 8])),
                )
        return self.g.argument(shape, self.dtype, strides)

    def transpose(self, x, shape):
        return self.g.transpose(x, *self.random.sample(range(len(shape)), len(shape)))

    def reshape(self, x, shape):
        dims, left = [], math.prod(shape)
        for _ in range(self.random.randint(0, 3)):
            dims.append(
                self.random.choice([n for n in range(1, min(left, 80) + 1) if left % n == 0])
            )
            left //= dims[-1]
        return self.g.reshape(x, *dims, left)

    def slice(self, x, shape):
        axis = self.random.randrange(len(shape))
        start, end = sorted(self.random.sample(range(shape[axis] + 1), 2))
        return self.g.slice(x, axes=[axis], starts=[start], ends=[end])

    def repeat(self, x, shape):
        axis = self.random.randint(0, len(shape))
        before, after = shape[:axis], shape[axis:]
        return self.g.broadcast(self.g.reshape(x, *before, 1, *after), (*before, 3, *after))

    def unary(self, x, shape):
        return self.g.op(self.random.choice(["tanh", "abs", "neg", "sigmoid", "erf"]), x)

    def binary(self, x, shape):
        like = [v for v in self.values if v is not x and shaped(v).count == math.prod(shape)]
        if like and self.random.random() < 0.6:
            return self.g.max(x, self.g.reshape(self.random.choice(like), *shape))
        other = self.argument([n if self.random.random() < 0.7 else 1 for n in shape])
        return self.g.op(self.random.choice(["add", "sub", "mul"]), x, other)

    def reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        reduced = self.g.op(
            self.random.choice(["reduce_mean", "reduce_max"]), self.g.abs(x), axes=axes
        )
        return self.random.choice([reduced, self.g.add(x, reduced)])

    def softmax(self, x, shape):
        return self.g.softmax(self.g.tanh(x), axis=self.random.randrange(len(shape)))

    def dot(self, x, shape):
        g, n = self.g, self.random.choice(LENGTHS)
        x = x if len(shape) > 1 else g.reshape(x, 1, -1)
        *batch, rows, depth = shaped(x).shape
        if self.random.random() < 0.3:
            y, depth = g.dot(self.argument((*batch, n, rows)), x), rows
        else:
            y = g.dot(x, self.argument((*self.random.choice([batch, []]), depth, n)))
        return g.mul(y, g.full(depth**-0.5, y))

    def attention(self, x, shape):
        scores = self.dot(x, shape)
        return self.dot(self.g.softmax(scores, axis=-1), shaped(scores).shape)

    def convolution(self, x, shape):
        if len(shape) < 3 or len(shape) > 5:
            return x
        rank, pick = len(shape) - 2, self.random.choices
        groups = self.random.choice([n for n in (1, 2, 3) if shape[1] % n == 0])
        w = self.argument(
            (groups * self.random.choice([1, 4, 9]), shape[1] // groups, *pick([1, 2], k=rank))
        )
        settings = dict(
            stride=pick([1, 2], k=rank),
            dilation=pick([1, 2], k=rank),
            padding=pick([1, 2], k=2 * rank),
        )
        y = self.g.convolution(x, w, group=groups, **settings)
        return self.g.mul(y, self.g.full(shape[1] ** -0.5, y))

    def resize(self, x, shape):
        moved = self.random.sample(range(len(shape)), min(2, len(shape)))
        sizes = [self.random.randint(1, 2 * n) if i in moved else n for i, n in enumerate(shape)]
        return self.g.resize(
            x, sizes=sizes, mode=self.random.choice(["nearest", "linear", "cubic"])
        )

    def gather(self, x, shape):
        axis, count = self.random.randrange(len(shape)), self.random.randint(1, 6)
        positions = self.random.choices(range(-shape[axis], shape[axis]), k=count)
        counting, listed = (self.g.literal(p, i32) for p in (range(shape[axis])[::-2], positions))
        return self.g.gather(
            x, self.random.choice([counting, listed, self.g.argument((2, count), i32)]), axis=axis
        )

    def concat(self, x, shape):
        parts = [x, self.random.choice([self.unary(x, shape), self.argument(shape)])]
        return self.g.concat(*parts, axis=self.random.randrange(len(shape)))

    def pad(self, x, shape):
        fill = self.g.literal(0.5, shaped(x).dtype)
        return self.g.pad(x, fill, pads=self.random.choices([0, 0, 1, 3], k=2 * len(shape)))

    def text(self):
        steps = [self.transpose, self.reshape, self.binary, self.dot] * 2 + [
            self.slice,
            self.repeat,
            self.unary,
        ]
        steps += [self.reduce, self.softmax, self.attention, self.convolution, self.resize]
        steps += [self.gather, self.concat, self.pad]
        for _ in range(self.random.randint(2, 9)):
            x = self.values[-1] if self.random.random() < 0.85 else self.random.choice(self.values)
            if shaped(y := self.random.choice(steps)(x, shaped(x).shape)).count <= MOST_ELEMENTS:
                self.values.append(y)
        return self.g.text(
            self.values[-1], *self.random.choices(self.values, k=self.random.choice([0, 0, 1, 2]))
        )


@pytest.mark.quick(4)
@pytest.mark.seeds(50, 600)
def test_random_graph(seed, device):
    check(RandomGraph(seed).text(), device, seed=seed)

"""Random graphs with symbolic axes match the reference at random sizes, compiled once or specialized."""

import math
import random

import pytest
from open_sizes import PAST, B, S, T
from programs import Graph, check
from test_random_graphs import LENGTHS, MOST_ELEMENTS, RandomGraph

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.dialects import dims, functions
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.resize import CHOICES
from mixr.dtypes import i8, i32, i64
from mixr.frontend import mlir
from mixr.reference.inputs import draw_arguments
from mixr.runtime.symbolic import bind_sizes, ranges_of
from mixr.transforms.graph.specialize import specialize_module
from mixr.verification.reference_run import ReferenceRun

TILE_EDGES = [15, 16, 31, 33, 63, 64, 65, 127, 128, 129, 200, 257]


class RandomOpenGraph(RandomGraph):
    """Each step is valid at every size, and the graph stays small at those in `samples`."""

    def __init__(self, seed):
        self.random, self.g = random.Random(seed), Graph()
        self.dtype = self.random.choice(["f32", "f32", "f16"])
        names, pick = ["B", "S", "T", "past"], self.random.choice
        self.samples = [
            {"B": 1, "S": 1, "T": 1, "past": 0},
            {name: self.random.randint(2, 9) for name in names},
            {name: pick([1, 1, 2, 3, 8, 17]) for name in names} | {pick("SSTB"): pick(TILE_EDGES)},
        ]
        while self.measure(shape := self.shape()) > MOST_ELEMENTS // 4:
            pass
        self.values = [self.argument(shape)]

    def measure(self, shape):
        return max(sizes.substitute(math.prod(shape), values) for values in self.samples)

    def shape(self):
        open_axes = self.random.choice([[S], [B, S], [B, S], [B, S, T], [S, S], [B, 2 * S]])
        shape = [
            *open_axes,
            *self.random.choices(LENGTHS, k=self.random.randint(0, 4 - len(open_axes))),
        ]
        if self.random.random() < 0.5:
            self.random.shuffle(shape)
        return shape

    def length(self):
        return self.random.choice([S, T] if self.random.random() < 0.3 else LENGTHS)

    def argument(self, shape):
        """A symbol that is new gets an argument of its own, since no product of lengths gives it."""
        known = {n for value in self.g.block.args for n in shaped(value).shape}
        for symbol in sizes.find_symbols(*shape).values():
            if symbol not in known and symbol not in shape:
                self.g.argument([symbol], self.dtype)
        return super().argument(shape)

    def reshape(self, x, shape):
        axis = self.random.randrange(len(shape))
        factors = [n for n in (2, 3, 4, 8, B, S, T) if sizes.divides(n, shape[axis])]
        if factors and len(shape) < 5 and self.random.random() < 0.5:
            parts = [factor := self.random.choice(factors), shape[axis] // factor]
            return self.g.reshape(
                x, *shape[:axis], *self.random.sample(parts, 2), *shape[axis + 1 :]
            )
        if self.random.random() < 0.2:
            return self.g.reshape(x, *self.random.sample(shape, len(shape)))
        return self.g.reshape(
            x, *shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]
        )

    def slice(self, x, shape):
        axis = self.random.randrange(len(shape))
        if not sizes.is_symbolic(n := shape[axis]):
            start, end = sorted(self.random.sample(range(n + 1), 2))
        else:
            spans = [(0, 1), (n - 1, n), (0, (n + 1) // 2), (n // 2, n), (0, sizes.minimum(n, 20))]
            start, end = self.random.choice(spans)
        return self.g.slice(x, axes=[axis], starts=[start], ends=[end])

    def repeat(self, x, shape):
        axis = self.random.randint(0, len(shape))
        before, after, count = shape[:axis], shape[axis:], self.random.choice([3, shape[0]])
        return self.g.broadcast(self.g.reshape(x, *before, 1, *after), (*before, count, *after))

    def dot(self, x, shape):
        g, n = self.g, self.length()
        x = x if len(shape) > 1 else g.reshape(x, 1, -1)
        *batch, rows, depth = shaped(x).shape
        if self.random.random() < 0.3:
            y, depth = g.dot(self.argument((*batch, n, rows)), x), rows
        else:
            y = g.dot(x, self.argument((*self.random.choice([batch, []]), depth, n)))
        scale = g.rsqrt(g.convert(g.dim(shape=[1], dtype=i32, size=depth), "f32"))
        return g.mul(y, g.convert(scale, self.dtype))

    def attention(self, x, shape):
        g, scores = self.g, self.dot(x, shape)
        shape = shaped(scores).shape
        if self.random.random() < 0.5:
            row, key = (g.iota(shape=shape, dtype=i32, axis=axis) for axis in (-2, -1))
            past = g.dim(shape=[1], dtype=i32, size=sizes.maximum(shape[-1] - shape[-2], 0))
            is_later = g.convert(g.greater(key, g.add(row, past)), i8)
            scores = g.where(is_later, g.full(-math.inf, scores), scores)
        return self.dot(g.softmax(scores, axis=-1), shape)

    def convolution(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return x
        if sizes.is_symbolic(shape[1]):
            channels = [axis for axis, n in enumerate(shape) if not sizes.is_symbolic(n)]
            if not channels:
                return x
            others = [axis for axis in range(len(shape)) if axis != channels[-1]]
            x = self.g.transpose(x, others[0], channels[-1], *others[1:])
        (_, channels, *sides), pick = shaped(x).shape, self.random.choices
        groups = self.random.choice([n for n in (1, 1, 2, 3, channels) if channels % n == 0])
        width, taps = self.random.choice([1, 4, 9, 16]), pick([1, 2, 3, 3], k=len(sides))
        settings = dict(
            group=groups, stride=pick([1, 1, 2], k=len(sides)), dilation=[1] * len(sides)
        )
        low = [(n - 1) // 2 for n in taps]
        if self.random.random() < 0.25:
            w = self.argument((channels, width, *taps))
            y = self.g.backwards_data_convolution(x, w, shape=(), padding=low + low, **settings)
        else:
            w = self.argument((groups * width, channels // groups, *taps))
            y = self.g.convolution(x, w, padding=low + [n // 2 for n in taps], **settings)
        return self.g.mul(y, self.g.full((channels * math.prod(taps) / groups) ** -0.5, y))

    def resize(self, x, shape):
        pick = self.random.choice
        axes = self.random.sample(range(len(shape)), min(2, len(shape)))
        settings = {name: pick(CHOICES[name]) for name in ("mode", "nearest_mode")}
        settings["coordinate_transformation_mode"] = pick(CHOICES["coordinate_transformation_mode"])
        settings["roi"] = [pick([0.0, 0.25, 1.0]) for _ in axes] + [pick([0.5, 1.25]) for _ in axes]
        if self.random.random() < 0.5:
            settings["scales"] = [pick([1.5, 2.0, 2.0, 3.0]) for _ in axes]
        else:
            lengths = (shape[axis] for axis in axes)
            settings["sizes"] = [
                pick([1, 7, 2 * n, 2 * n - 1, (n + 1) // 2, shape[0]]) for n in lengths
            ]
        return self.g.resize(x, axes=axes, antialias=pick([0, 0, 1]), **settings)

    def gather(self, x, shape):
        g, axis = self.g, self.random.randrange(len(shape))
        last = g.dim(shape=[1], dtype=i64, size=shape[axis] - 1)
        flipped = g.sub(last, g.iota(shape=[shape[axis]], dtype=i64, axis=0))
        given = g.argument((self.random.choice([2, shape[0]]),), i32)
        indices = self.random.choice([flipped, last, given, g.literal([0, -1, 5], i32)])
        return g.gather(x, indices, axis=axis)

    def cache(self, x, shape):
        axis = self.random.randrange(len(shape))
        past = self.argument([PAST if i == axis else n for i, n in enumerate(shape)])
        return self.g.concat(
            self.random.choice([past, past, self.unary(past, shape)]), x, axis=axis
        )

    def pad(self, x, shape):
        pads = self.random.choices([0, 0, 0, 1, 3, -shape[-1] % 4], k=2 * len(shape))
        return self.g.pad(x, self.g.literal(0.5, shaped(x).dtype), pads=pads)

    def scan(self, x, shape):
        g, axis, flip = self.g, self.random.randrange(len(shape)), self.random.getrandbits
        y = g.prefix_scan_sum(x, axis=axis, reverse=flip(1), exclusive=flip(1))
        return g.div(y, g.convert(g.dim(shape=[1], dtype=i32, size=shape[axis]), self.dtype))

    def topk(self, x, shape):
        n = shape[axis := self.random.randrange(len(shape))]
        return self.g.topk(x, axis=axis, k=self.random.choice([1, sizes.minimum(n, 5)]))

    def scatter(self, x, shape):
        axis, count = self.random.randrange(len(shape)), self.length()
        updates = self.argument([count if i == axis else n for i, n in enumerate(shape)])
        indices = self.g.argument([count if i == axis else 1 for i in range(len(shape))], i32)
        kind = self.random.choice(["scatter_none", "scatter_add", "scatter_max"])
        return self.g.op(kind, x, indices, updates, axis=axis)

    def take_step(self, step, x):
        """Add a step, and take it out again if its result is too large."""
        block = self.g.block
        last, count = block.last_op, len(block.args)
        y = step(x, shaped(x).shape)
        if self.measure(shaped(y).shape) <= MOST_ELEMENTS and shaped(y).rank <= 6:
            self.values.append(y)
            return
        while block.last_op is not last:
            block.erase_op(block.last_op)
        for argument in reversed(block.args[count:]):
            block.erase_arg(argument)

    def draw_range(self, name):
        values = [each[name] for each in self.samples]
        typical, high = self.random.choice([1, 8, 8, 40]), self.random.choice([None, max(values)])
        return SizeRange(min(values), min(typical, high or typical), high)

    def text(self):
        steps = [self.transpose, self.reshape, self.binary, self.dot, self.convolution] * 2
        steps += [self.slice, self.repeat, self.unary, self.reduce, self.reduce, self.softmax]
        steps += [self.attention, self.attention, self.resize, self.gather, self.concat, self.cache]
        steps += [self.pad, self.scan, self.topk, self.scatter]
        for _ in range(self.random.randint(2, 6)):
            x = self.values[-1] if self.random.random() < 0.85 else self.random.choice(self.values)
            self.take_step(self.random.choice(steps), x)
        others = self.random.choices(self.values, k=self.random.choice([0, 0, 0, 1]))
        function = functions.select(module := self.g.module("test", [self.values[-1], *others]))
        named = (name for name in dims.find_symbols(function) if self.random.random() < 0.8)
        dims.write_ranges(function, {name: self.draw_range(name) for name in named})
        return mlir.text_of(module)


def specialize(text, values):
    specialize_module(module := mlir.parse(text), values)
    return mlir.text_of(module)


@pytest.mark.quick(3)
@pytest.mark.seeds(6, 300)
def test_random_graph_with_open_axes(seed, device):
    """`bind_sizes` runs the kernels of the one compile, and raises where those would not do."""
    graph = RandomOpenGraph(seed)
    program = device.compile(text := graph.text())
    ranges = dims.read_ranges(functions.select(mlir.parse(text)))
    assert ranges_of(program) == ranges, f"a symbol needs a compile for each value\n{text[:6000]}"
    for values in graph.samples:
        (function,) = functions.entry_points(mlir.parse(specialize(text, values)))
        bound, inputs = bind_sizes(program, values), draw_arguments(function, seed)
        for verdict in ReferenceRun.for_program(bound, function, inputs).check(bound):
            assert verdict.passed, f"at {values}: {verdict}\n{text[:6000]}"
    check(specialize(text, graph.samples[seed % 3]), device, seed=seed)

"""Import an ONNX model once with its axes open, and evaluate it at any shapes with the reference."""

import math

import numpy as np

from mixr.algebra import sizes
from mixr.dialects import dims, functions, signature
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import get_attr
from mixr.frontend.onnx import Model, NeedsValues, find_open_shapes, import_model
from mixr.reference.arrays import view
from mixr.reference.evaluate import evaluate
from mixr.transforms.graph.specialize import specialize_function

MOST_ELEMENTS = 20000


class OpenImport:
    def __init__(self, source, ranges=None, shapes=None, values=None):
        model = Model(source)
        shapes = shapes or find_open_shapes(model, {})
        self.function, self.weights = import_model(model, shapes, values or {}, (), ranges)
        self.shapes = {x.name: shaped(v).shape for x, v in zip(model.inputs, self.function.args)}
        self.ranges = dims.read_ranges(self.function)
        self.requirements = dims.read_requirements(self.function)
        self.kinds = {op.name.removeprefix("migraphx.") for op in self.function.body.ops}

    def solve(self, inputs):
        """Return the symbols' values in a call, or None if the import's assumptions exclude it."""
        axes = [
            pair for name, shape in self.shapes.items() for pair in zip(shape, inputs[name].shape)
        ]
        values = {}
        for size, length in axes:
            for name, symbol in sizes.find_symbols(size).items():
                factor, rest = sizes.divide_terms(size, symbol)
                if factor != 0 and not sizes.is_symbolic(factor, rest):
                    values.setdefault(name, (length - rest) // factor)
        try:
            holds = all(sizes.substitute(size, values) == length for size, length in axes)
            holds &= all(sizes.substitute(size, values) >= 0 for size in self.requirements)
        except sizes.Unfit:
            return None
        return values if holds and all(values[n] >= x.low for n, x in self.ranges.items()) else None

    def count_elements(self, values):
        """Return the size of the largest tensor at these values."""
        results = (x for op in self.function.body.ops for x in op.results)
        return max((sizes.substitute(shaped(x).count, values) for x in results), default=0)

    def specialize(self, values):
        if not values:
            return self.function
        module = functions.top_module(self.function).clone()
        specialize_function(function := functions.select(module), values)
        module.verify()
        return function

    def run(self, inputs):
        values = self.solve(inputs)
        assert values is not None, f"{self.shapes} and {self.requirements} exclude this call"
        function = self.specialize(values)
        arrays = [inputs[name] for name in self.shapes]
        arrays = [x.view(np.uint8) if x.dtype == bool else x for x in arrays]
        arrays += [view(x, shaped(v)) for x, v in zip(self.weights, function.args[len(arrays) :])]
        with np.errstate(all="ignore"):
            results = evaluate(function, arrays)
        booleans = get_attr(function, signature.BOOLEANS)
        return [
            x.astype(bool) if i in booleans else x for i, x in enumerate(results, len(self.shapes))
        ]


def import_where_possible(proto, shapes, inputs):
    """Import with these shapes, but with the inputs' own lengths and values where those are needed."""
    values = {}
    while True:
        try:
            return OpenImport(proto, shapes=shapes, values=values), values
        except NeedsValues as need:
            values |= {name: inputs[name] for name in need.names}
        except sizes.NeedsStatic as need:
            axes = (pair for name in shapes for pair in zip(shapes[name], inputs[name].shape))
            fixed = {size: n for size, n in axes if need.symbols & sizes.find_symbols(size).keys()}
            assert fixed, need
            shapes = {name: [fixed.get(n, n) for n in shape] for name, shape in shapes.items()}


def compare_with_static(proto, inputs, random, trials=3):
    """Open random axes of a model, and compare it with static imports at several sizes.

    Return the import, and how many calls met its assumptions. Most axes of one length share a symbol.
    """
    lengths = sorted({n for x in inputs.values() for n in x.shape if n > 1})
    opened = [n for n in lengths if random.random() < 0.7]

    def name_axis(n):
        return sizes.symbol(f"n{n}" + "b" * (random.random() < 0.2)) if n in opened else n

    shapes = {name: [*map(name_axis, x.shape)] for name, x in inputs.items()}
    imported, values = import_where_possible(proto, shapes, inputs)
    compared = 0
    for trial in range(trials):
        chosen = {name: int(random.choice([1, 2, 3, 5, 8, 12])) for name in imported.ranges}
        try:
            wanted = {
                name: [sizes.substitute(n, chosen) for n in shape] if trial else inputs[name].shape
                for name, shape in imported.shapes.items()
            }
        except sizes.Unfit:
            continue
        if max(map(math.prod, wanted.values()), default=0) > MOST_ELEMENTS:
            continue
        resized = {name: np.resize(x, wanted[name]) for name, x in inputs.items()}
        found = imported.solve(resized)
        if found is None or imported.count_elements(found) > MOST_ELEMENTS:
            continue
        static = OpenImport(proto, shapes=wanted, values=values)
        for actual, expected in zip(imported.run(resized), static.run(resized), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-6)
        compared += 1
    return imported, compared

"""Build a graph node by node. Each node is evaluated as it is added, which gives its shape."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from random_onnx.peers import BF16, F16, F32, F64, FLOATS, Operator, make_model

INTEGERS = tuple(map(np.dtype, ("i8", "i8", "i4", "i4", "i2", "i1", "u1", "u4", "u8")))
BOOL = np.dtype(bool)
OPSETS = 7, 9, 10, 11, 12, 13, 14, 17, 18, 19, 20, 21, 22, 23, 23, 23, 24
LENGTHS = 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 16, 33
LONG_LENGTHS = 64, 64, 128, 129, 300, 1030
"""These reach whole vectors and tiles, and rows that several warps share."""
MOST_ELEMENTS = 2500


class Unsuitable(Exception):
    """A recipe does not fit the graph's opset, types or shapes."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    array: np.ndarray

    def __getattr__(self, attribute):
        return getattr(self.array, attribute)


class Graph:
    """`g.Add(a, b)` adds that node. A setting becomes an attribute or an input, as the opset has it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick(*OPSETS)
        self.float = self.pick(F16, F16, F16, F32, F32, F32, F64, BF16 if self.opset > 12 else F16)
        self.is_wild = self.chance(0.5)
        """Whether it has infinities, NaN and extremes."""
        self.nodes, self.outputs, self.values, self.kinds = [], [], {}, {}

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def shape(self, rank=None):
        shape = [self.pick(*LENGTHS) for _ in range(rank or self.pick(1, 2, 2, 2, 3, 3, 4))]
        if is_long := self.chance(0.25):
            shape[self.pick(0, -1, -1)] = self.pick(*LONG_LENGTHS)
        return shape if np.prod(shape) <= (MOST_ELEMENTS if is_long else 600) else self.shape(rank)

    def _floats(self, shape, dtype):
        random, info = self.random, ml_dtypes.finfo(dtype)
        whole = random.integers(-8, 9, shape)
        styles = [random.standard_normal(shape)] * 4 + [whole, whole / 2, whole * self.divisor()]
        styles += [random.uniform(0.1, 4, shape), random.standard_normal(shape) * 100]
        styles += [whole + min(30000, 1 / float(info.eps))]
        numbers = np.array(self.pick(*styles), np.float64)
        specials = [0.0, -0.0, 1, -1, 3, -3, 0.1, 0.3]
        if self.is_wild and self.chance(0.6):
            most, least = float(info.max), float(info.smallest_normal)
            specials = [0.0, -0.0, np.inf, -np.inf, np.nan, most, -most, most / 2, least, least / 4]
            specials += [most**0.5 * 1.2, -(least**0.5)]
        share = self.pick(0, 0.03, 0.15, 0.4)
        return np.where(random.random(shape) < share, random.choice(specials, shape), numbers)

    def divisor(self):
        """The reciprocals of these round badly."""
        return self.pick(3, 7, 41, 41, 49)

    def numbers(self, shape, dtype):
        if dtype in FLOATS:
            return self._floats(shape, dtype).astype(dtype)
        if dtype == BOOL:
            return np.asarray(self.random.random(shape) < 0.5)
        info = np.iinfo(dtype)
        reach = self.pick(3, 10, 100)
        small = self.random.integers(max(info.min, -reach), reach, shape, dtype)
        ends = self.random.choice(np.array([info.min, info.max, info.max // 3], dtype), shape)
        return np.where(self.random.random(shape) < 0.1 * self.is_wild, ends, small)

    def _add(self, array, kind):
        name = f"{kind[0]}{len(self.values)}"
        self.values[name], self.kinds[name] = Value(name, array), kind
        return self.values[name]

    def constant(self, numbers, dtype=None):
        with np.errstate(all="ignore"):
            return self._add(np.asarray(numbers).astype(dtype or self.float), "constant")

    def source(self, numbers, dtype=None, constant=0.25):
        """An input, or by chance an initializer."""
        value = self.constant(numbers, dtype)
        self.kinds[value.name] = "constant" if self.chance(constant) else "input"
        return value

    def fresh(self, shape=None, dtype=None, constant=0.25):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.float
        return self.source(self.numbers(shape, dtype), dtype, constant)

    def some(self, dtypes=FLOATS, ranks=range(1, 6), suits=lambda value: True):
        """Most often a recent result."""
        found = [
            value
            for name, value in self.values.items()
            if self.kinds[name] != "constant" and value.dtype in dtypes and value.ndim in ranks
            if suits(value)
        ]
        if found and self.chance(0.93):
            return found[max(len(found) - int(self.random.geometric(0.5)), 0)]
        dtype = self.float if self.float in dtypes and self.chance(0.7) else self.pick(*dtypes)
        return self.fresh(self.shape(self.pick(*(rank for rank in ranks if 0 < rank < 5))), dtype)

    def beside(self, x, dtype=None):
        """A value that broadcasts to the shape of `x`, and may be `x`."""
        dtype = dtype or x.dtype

        def fits(y):
            return y.ndim <= x.ndim and all(
                m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1])
            )

        known = [y for y in self.values.values() if y.dtype == dtype and fits(y)]
        if known and self.chance(0.5):
            return self.pick(*known)
        shape = [n if self.chance(0.7) else 1 for n in x.shape[self.between(0, x.ndim) :]]
        return self.fresh(shape, dtype, constant=0.5)

    def axis(self, x):
        return self.between(-x.ndim if self.opset >= 11 else 0, x.ndim - 1)

    def __getattr__(self, op_type):
        return lambda *inputs, **settings: self.node(op_type, *inputs, **settings)

    def node(self, op_type, *inputs, outputs=1, **settings):
        if not onnx.defs.has(op_type, self.opset):
            raise Unsuitable
        schema = onnx.defs.get_schema(op_type, self.opset)
        if schema.deprecated:
            raise Unsuitable
        inputs, attributes = list(inputs), {}
        formals = [formal.name.lower() for formal in schema.inputs]
        for name, setting in settings.items():
            if name in schema.attributes and setting is not None:
                attributes[name] = setting
            elif name in formals and setting is not None:
                inputs += [None] * (formals.index(name) + 1 - len(inputs))
                dtype = inputs[0].dtype if isinstance(setting, float) else np.int64
                inputs[formals.index(name)] = self.constant(setting, dtype)
        for position, x in enumerate(inputs):
            if (
                x
                and _type_name(x.dtype) not in schema.inputs[min(position, len(formals) - 1)].types
            ):
                raise Unsuitable
        names = [f"r{len(self.values) + i}" for i in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        try:
            arrays = Operator(node, self.opset).evaluate([x.array for x in inputs if x])
        except Exception:  # The reference raises whatever NumPy does.
            raise Unsuitable from None
        # The reference lets some results take the type that NumPy promotes them to.
        types = {formal.type_str: x.dtype for formal, x in zip(schema.inputs, inputs) if x}
        results = []
        for position, array in enumerate(arrays):
            formal = schema.outputs[min(position, len(schema.outputs) - 1)]
            with np.errstate(all="ignore"):
                array = array.astype(types.get(formal.type_str, array.dtype))
            if not 0 < array.size <= MOST_ELEMENTS or _type_name(array.dtype) not in formal.types:
                raise Unsuitable
            results.append(self._add(array, "result"))
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def cast(self, x, dtype):
        return x if x.dtype == dtype else self.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def attempt(self, recipe):
        """Add a recipe's nodes, all or none."""
        before = list(self.nodes), dict(self.values)
        try:
            recipe(self)
        except Unsuitable:
            self.nodes, self.values = before

    def choose_outputs(self):
        """Every result that nothing reads, and some that are read."""
        read = {name for node in self.nodes for name in node.input}
        share = self.pick(0, 0.2, 0.5)
        made = [name for node in self.nodes for name in node.output]
        self.outputs = [name for name in made if name not in read or self.chance(share)]

    def sources(self, kind):
        read = {name for node in self.nodes for name in node.input}
        return {n: v.array for n, v in self.values.items() if self.kinds[n] == kind and n in read}

    def model(self):
        constants = [numpy_helper.from_array(x, n) for n, x in self.sources("constant").items()]
        return make_model(self.nodes, self.sources("input"), self.outputs, self.opset, constants)


def _type_name(dtype):
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"

"""Build sizes and indices as tensors, where some symbols have their values only on the device."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import Expr, Quotient, Var
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dtypes import DTYPES, DType, i32
from mixr.frontend.graph_builder import GraphBuilder


class PositionBuilder(GraphBuilder):
    """This builder makes each integer tensor once, since every layer of a model asks for the same."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols: dict[str, SSAValue] = {}
        """Each of these symbols is the one element of an i32 tensor."""
        self.location: LocationAttr | None = None
        self._known: dict[Hashable, SSAValue] = {}

    def append(self, op: mx.TensorOp) -> SSAValue:
        if not op.type.dtype.is_float or not op.operands:
            key = op.name, op.type, *op.operands, *op.properties.items(), *op.attributes.items()
            if (known := self._known.setdefault(key, op.result)) is not op.result:
                op.drop_all_references()
                return known
        op.location = self.location or op.location
        return super().append(op)

    def convert(self, x: SSAValue, dtype: DType) -> SSAValue:
        return x if shaped(x).dtype is dtype else self.op("convert", x, dtype=dtype)

    def expand(self, x: SSAValue, shape: Sequence[int]) -> SSAValue:
        """Repeat a value to a shape. Its axes are the last ones."""
        own = shaped(x).shape
        if len(own) != len(shape):
            x = self.reshape(x, *([1] * len(shape) + list(own))[len(own) :])
        return x if shaped(x).shape == tuple(shape) else self.broadcast(x, shape)

    def select(
        self, condition: SSAValue, a: SSAValue, b: SSAValue, shape: Sequence[int]
    ) -> SSAValue:
        operands = self.convert(condition, DTYPES["ui8"]), a, b
        return self.op("where", *(self.expand(x, shape) for x in operands), dtype=shaped(a).dtype)

    def count(self, shape: Sequence[int], axis: int, dtype: DType = i32) -> SSAValue:
        """Return the positions along one axis of a shape, with length 1 on the other axes."""
        lengths = [n if i == axis else 1 for i, n in enumerate(shape)]
        return self.op("iota", shape=lengths, dtype=dtype, axis=axis)

    def is_on_device(self, *lengths: int) -> bool:
        """Tell whether any of some sizes has a symbol that only the device knows."""
        return sizes.is_symbolic(*lengths) and not self.symbols.keys().isdisjoint(
            sizes.find_symbols(*lengths)
        )

    def size(self, size: int, dtype: DType = i32) -> SSAValue:
        """Return a size as a tensor of one element."""
        if not isinstance(size, sizes.Size):
            return self.literal(size, dtype)
        if not self.is_on_device(size):
            return self.op("dim", shape=[1], dtype=dtype, size=size)
        terms: list[SSAValue] = []
        for atoms, k in size.terms:
            factors = [self._build_atom(atom, dtype) for atom in atoms]
            if k != 1 or not factors:
                factors.append(self.literal(k, dtype))
            terms.append(self._fold("mul", factors))
        return self._fold("add", terms)

    def index(self, index: Expr, axes: Mapping[Var, SSAValue], dtype: DType) -> SSAValue:
        """Return an index as a tensor, given one for each of its variables."""
        terms = [self.size(index.constant, dtype)]
        for atom, k in index.terms:
            if isinstance(atom, Var):
                value = axes[atom]
            else:
                both = self._divide(self.index(atom.of, axes, dtype), self.size(atom.by, dtype))
                value = both[0] if isinstance(atom, Quotient) else both[1]
            terms.append(value if k == 1 else self.op("mul", value, self.size(k, dtype)))
        return self._fold("add", terms)

    def _fold(self, kind: str, values: Sequence[SSAValue]) -> SSAValue:
        return reduce(lambda a, b: self.op(kind, a, b), values)

    def _build_atom(self, atom: sizes.Atom, dtype: DType) -> SSAValue:
        if isinstance(atom, sizes.Symbol):
            if atom.name in self.symbols:
                return self.convert(self.symbols[atom.name], dtype)
            return self.size(sizes.symbol(atom.name, not atom.least), dtype)
        args = [self.size(arg, dtype) for arg in atom.args]
        if isinstance(atom, sizes.Floor):
            return self._divide(*args)[0]
        return self._fold("min" if isinstance(atom, sizes.Minimum) else "max", args)

    def _divide(self, a: SSAValue, b: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Return the quotient, rounded down, and the remainder. The ops themselves truncate."""
        remainder = self.op("fmod", self.op("add", self.op("fmod", a, b), b), b)
        return self.op("div", self.op("sub", a, remainder), b), remainder

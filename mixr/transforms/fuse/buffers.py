"""The memory that kernels read and write, before it is IR."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, Predicate, RangeCheck, linearize, simplify_predicate
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import Index, Load, Scalar, cast, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import Shaped
from mixr.dialects.migraphx.scalars import from_stored, to_stored
from mixr.dtypes import DType, i32


@dataclass(frozen=True, eq=False)
class Buffer:
    """Holds `value` laid out as `type`, or else the constant `data`."""

    type: Shaped
    value: SSAValue | None = None
    data: NDArray[Any] | None = None

    @staticmethod
    def table(data: NDArray[Any], dtype: DType) -> "Buffer":
        return Buffer(Shaped.of(data.shape, dtype), data=data.astype(dtype.numpy, order="C"))

    def load(self, at: Coordinates, when: Predicate) -> Scalar:
        dtype = self.type.dtype
        stored = Load(dtype.stored, self, linearize(at, self.type.strides), when)
        return from_stored(stored, dtype)

    def store(self, element: Scalar, at: Coordinates, when: Predicate) -> Store:
        """Along a stride of 0, only the first element is written."""
        first = (RangeCheck(c, 1) for c, stride in zip(at, self.type.strides) if stride == 0)
        value = to_stored(element, self.type.dtype)
        return Store(
            value, self, linearize(at, self.type.strides), simplify_predicate([*when, *first])
        )


@dataclass(frozen=True, eq=False)
class Partials(Buffer):
    """Holds `value` with each `run` elements along `axis` combined into one."""

    axis: int = 0
    run: int = 1
    combiner: str = ""

    def store(self, element: Scalar, at: Coordinates, when: Predicate) -> Store:
        at = tuple(c // self.run if i == self.axis else c for i, c in enumerate(at))
        return Store(element, self, linearize(at, self.type.strides), when, self.combiner)


class Literal:
    """A literal's elements. One that is constant or counts evenly needs no memory."""

    def __init__(self, op: mx.LiteralOp):
        self.dtype, array = op.type.dtype, op.array
        self.buffer: Buffer | None = None
        self.steps: list[int] = []
        first = np.asarray(array.flat[0])
        self.first = float(first) if self.dtype.is_float else int(first)
        if any(array.strides) and not self._counts_evenly(array):
            self.buffer = Buffer.table(array, self.dtype)

    def _counts_evenly(self, array: NDArray[Any]) -> bool:
        with np.errstate(invalid="ignore"):
            values = array.astype(np.float64)
        if not (np.abs(values) < 2**24).all() or np.signbit(values[values == 0]).any():
            return False
        counted = np.full(array.shape, int(self.first))
        for axis, position in enumerate(np.indices(array.shape, sparse=True)):
            self.steps.append(int(values.take(1, axis, mode="clip").flat[0] - self.first))
            counted += position * self.steps[-1]
        return bool((counted == values).all())

    def element(self, at: Coordinates, when: Predicate) -> Scalar:
        if self.buffer:
            return self.buffer.load(at, when)
        if not any(self.steps):
            return constant(self.dtype.computed, self.first)
        return cast(Index(i32, self.counted(at)), self.dtype.computed)

    def counted(self, at: Coordinates) -> Expr:
        """The element of a literal that needs no memory, as an index."""
        return linearize(at, self.steps) + int(self.first)

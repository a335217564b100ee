"""These classes stand for the memory that kernels read and write, before it is IR."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, Predicate, RangeCheck, linearize, reshape, simplify_predicate
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import Index, Load, Scalar, cast, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import Shaped
from mixr.dialects.migraphx.scalars import from_stored, to_stored
from mixr.dtypes import DType, i32


@dataclass(frozen=True, eq=False)
class Buffer:
    """A buffer holds `value` laid out as `type`, or the constant `data`, or a step within one op."""

    type: Shaped
    value: SSAValue | None = None
    data: NDArray[Any] | None = None

    @classmethod
    def from_array(cls, data: NDArray[Any], dtype: DType) -> Self:
        return cls(Shaped.of(data.shape, dtype), data=data.astype(dtype.numpy, order="C"))

    @property
    def whole(self) -> "Buffer":
        """This buffer owns the memory, which is this one unless it is a window."""
        return self

    @property
    def start(self) -> int:
        """The first element is this far into the memory of `whole`."""
        return 0

    def load(self, at: Coordinates, predicate: Predicate) -> Scalar:
        dtype = self.type.dtype
        stored = Load(dtype.stored, self, linearize(at, self.type.strides), predicate)
        return from_stored(stored, dtype)

    def store(self, element: Scalar, at: Coordinates, predicate: Predicate) -> Store:
        """Along a stride of 0, only the first element is written."""
        first = (RangeCheck(c, 1) for c, stride in zip(at, self.type.strides) if stride == 0)
        value = to_stored(element, self.type.dtype)
        return Store(
            value, self, linearize(at, self.type.strides), simplify_predicate([*predicate, *first])
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class BufferWindow(Buffer):
    """A window holds a part of a concat inside the buffer of the whole, from `origin` on."""

    around: Buffer
    origin: tuple[int, ...]

    @property
    def whole(self) -> Buffer:
        return self.around

    @property
    def start(self) -> int:
        return sum(i * stride for i, stride in zip(self.origin, self.type.strides))

    def load(self, at: Coordinates, predicate: Predicate) -> Scalar:
        return super().load(self._move(at), predicate)

    def store(self, element: Scalar, at: Coordinates, predicate: Predicate) -> Store:
        return super().store(element, self._move(at), predicate)

    def _move(self, at: Coordinates) -> Coordinates:
        return tuple(c + i for c, i in zip(at, self.origin))


@dataclass(frozen=True, eq=False, kw_only=True)
class Version(Buffer):
    """A version holds a value for a time, in the memory of a result that overwrites an argument.

    If the value merges axes that lie apart there, `type` has them unmerged.
    """

    around: Buffer
    first: int = 0
    history: tuple["Version", ...] = ()
    """These versions are made before it. Any other write to its elements ends it."""
    updates: SSAValue | None = None
    """If the value is a scatter or a concat that changes this earlier one, it is not written whole."""
    is_written: bool = False
    """A kernel writes it. Otherwise it is the argument, or a concat of other versions."""

    @property
    def whole(self) -> Buffer:
        return self.around

    @property
    def start(self) -> int:
        return self.first

    def load(self, at: Coordinates, predicate: Predicate) -> Scalar:
        dtype, offset = self.type.dtype, linearize(self._split(at), self.type.strides) + self.first
        return from_stored(Load(dtype.stored, self, offset, predicate), dtype)

    def store(self, element: Scalar, at: Coordinates, predicate: Predicate) -> Store:
        store = super().store(element, self._split(at), predicate)
        return replace(store, offset=store.offset + self.first)

    def _split(self, at: Coordinates) -> Coordinates:
        shape = mx.shaped(self.value).shape if self.value else self.type.shape
        return at if shape == self.type.shape else reshape(at, shape, self.type.shape)


@dataclass(frozen=True, eq=False)
class StagingBuffer(Buffer):
    """This buffer holds a value until the memory that it is meant for may be overwritten."""


@dataclass(frozen=True, eq=False)
class TapTable(Buffer):
    """This buffer holds a resize's first taps or its weights. The IR lists constant ones as numbers."""

    name: str = ""

    @classmethod
    def build(cls, name: str, data: NDArray[Any], dtype: DType) -> Self:
        return replace(cls.from_array(data, dtype), name=name)


@dataclass(frozen=True, eq=False)
class PartialReductionBuffer(Buffer):
    """This buffer holds `value` with each `run` elements along `axis` combined into one."""

    axis: int = 0
    run: int = 1
    combiner: str = ""

    def store(self, element: Scalar, at: Coordinates, predicate: Predicate) -> Store:
        at = tuple(c // self.run if i == self.axis else c for i, c in enumerate(at))
        return Store(element, self, linearize(at, self.type.strides), predicate, self.combiner)


class LiteralReader:
    """This class reads a literal. One that is an affine function of its position needs no memory."""

    def __init__(self, op: mx.LiteralOp):
        self.dtype, array = op.type.dtype, op.array
        self.buffer: Buffer | None = None
        self.steps: list[int] = []
        first = np.asarray(array.flat[0])
        self.first = float(first) if self.dtype.is_float else int(first)
        if any(array.strides) and not self._find_steps(array):
            self.buffer = Buffer.from_array(array, self.dtype)

    def _find_steps(self, array: NDArray[Any]) -> bool:
        """Set `steps` to the change along each axis, and tell whether that gives every element."""
        with np.errstate(invalid="ignore"):
            values = array.astype(np.float64)
        if not (np.abs(values) < 2**24).all() or np.signbit(values[values == 0]).any():
            return False
        counted = np.full(array.shape, int(self.first))
        for axis, position in enumerate(np.indices(array.shape, sparse=True)):
            self.steps.append(int(values.take(1, axis, mode="clip").flat[0] - self.first))
            counted += position * self.steps[-1]
        return bool((counted == values).all())

    def read(self, at: Coordinates, predicate: Predicate) -> Scalar:
        if self.buffer:
            return self.buffer.load(at, predicate)
        if not any(self.steps):
            return constant(self.dtype.computed, self.first)
        return cast(Index(i32, self.to_index(at)), self.dtype.computed)

    def to_index(self, at: Coordinates) -> Expr:
        """Return the element of a literal that needs no memory, as an index."""
        return linearize(at, self.steps) + int(self.first)

"""A problem is a few rows, their products with weights, and the stores that follow from those."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mixr.algebra import scalar
from mixr.algebra.index import (
    Var,
)
from mixr.algebra.kernel_spec import (
    MapReduce,
    Store,
)
from mixr.algebra.scalar import Input, Scalar
from mixr.dtypes import f32
from mixr.schedules.gpu.packing import OperandCopy

MAX_NORMED_ELEMENTS = 1 << 14
"""Each block repeats a norm, which pays only while its threads keep that in their registers."""
VECTOR = 8
SUMS = Input(f32, "first_sum"), Input(f32, "second_sum")


class Output(NamedTuple):
    """An output is a store at one column of a pair. A scatter's has its `position` along `target`."""

    store: Store
    column: Var
    target: Var | None = None
    position: Scalar | None = None


@dataclass(frozen=True)
class Section:
    """A section is one product, or two of equal width. Each of its `pairs` has two rows of weights."""

    pairs: int
    distance: int
    """The columns of a pair are this far apart. With 0 they belong to two products."""
    columns: tuple[Var, Var]
    weights: tuple[Scalar, Scalar]
    outputs: tuple[Output, ...] = ()

    def locate(self, pair: Any) -> tuple[Any, Any]:
        """Return the columns of a pair, which is an index expression or an array."""
        if not self.distance:
            return pair, pair
        first = pair // self.distance * 2 * self.distance + pair % self.distance
        return first, first + self.distance


@dataclass(frozen=True)
class SkinnyProducts:
    row: Var
    k: Var
    prologue: MapReduce
    """Its first store is the rows, at `row * K + k`. Any others go to memory."""
    sections: tuple[Section, ...]
    copies: tuple[OperandCopy, ...]

    @property
    def weight_buffers(self) -> set[Any]:
        weights = (each for section in self.sections for each in section.weights)
        return {load.buffer for load in scalar.find_loads(weights)}


class Misfit(Exception):
    """The kernels cannot be one launch."""


@dataclass
class Product:
    """This is a product over the problem's axes, with the stores of the kernels that have joined it."""

    column: Var
    weights: Scalar
    acc: Scalar
    outputs: list[Output]


def require_fit(condition: object) -> None:
    if not condition:
        raise Misfit

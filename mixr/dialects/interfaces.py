"""Op interfaces: the questions that the compiler and the reference ask of a graph op.

An op answers them in its own class, so one file has its shape rule, its meaning and its lowering.
Every op is `Evaluable`, and has one of the five lowerings:

| Interface         | The op gives                                       | Example   |
|-------------------|----------------------------------------------------|-----------|
| `ScalarLowering`  | An element, from the same element of each operand  | add       |
| `IndexMapping`    | The position in its operand of each element        | transpose |
| `ElementLowering` | An element, from any elements of its operands      | softmax   |
| `OwnKernel`       | Its attributes, from which fusion builds a kernel  | topk      |
| `Decomposable`    | Other ops that compute the same                    | plug-ins  |

The reference judges the lowering, so `evaluate` and a lowering must share no code but the op's
shape rule and the accessors of its attributes.

A method that takes `*operands: Any, **_: Any` is overridden with one parameter for each operand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp
    from xdsl.ir import SSAValue

    from mixr.algebra.index import Expr, Predicate, Var
    from mixr.algebra.scalar import Scalar
    from mixr.dialects.migraphx import GatherOp, LiteralOp, TensorOp
    from mixr.dialects.migraphx.error_bounds import Estimate
    from mixr.dialects.migraphx.values import Array

Coordinates = tuple["Expr", ...]
"""The position of an element: one index expression for each axis."""
DECOMPOSED = "mixr.decomposed"
"""This attribute of a function lists the ops that have been decomposed in it."""


class Evaluable:
    """An op that states its meaning in NumPy, and what it makes of its operands' errors."""

    def evaluate(self, *operands: Any, **_: Any) -> Array:
        """Return the result. Floats arrive as float64, and the caller wraps an integer result."""
        raise NotImplementedError

    def propagate_error(self, operands: Sequence[Estimate], result: Array, related: bool) -> Array:
        """Return the error that each element of the result inherits from the operands.

        If the operands are `related`, they may hold the very same elements, whose errors cancel.
        """
        raise NotImplementedError

    def add_step_error(self, operands: Sequence[Array], result: Array, error: Array) -> Array:
        """Return the error after the op's own steps, such as a floor's. Most ops have none."""
        return error


class Accumulating:
    """An op whose elements are sums or products of unequal numbers of terms."""

    def find_own_error(self, operands: Sequence[Array], result: Array) -> Array:
        """Return the error that a right kernel's arithmetic adds to each element."""
        raise NotImplementedError


class Branching:
    """An op that takes one of a few branches for each element. `verify` tries to reach them all."""

    @property
    def branches(self) -> tuple[str, ...]:
        """This says what the op does in each branch, in words that follow "never"."""
        raise NotImplementedError

    def find_taken_branches(self, operands: Sequence[Array], result: Array) -> list[Array]:
        """Return, for each of `branches`, the elements that take it."""
        raise NotImplementedError


class ScalarLowering:
    """An op whose every element is a function of the same element of its operands.

    An element is held in its type's `computed` form: f32 for narrower floats, and a signless
    integer of at least eight bits.
    """

    def lower_scalar(self, *args: Any, **_: Any) -> Scalar:
        """Return one element, by any shortcut that changes at most its last bits."""
        raise NotImplementedError

    def lower_exactly(self, *args: Any, **_: Any) -> Scalar:
        """Return one element with no such shortcut, because some use could tell."""
        return self.lower_scalar(*args)


class IndexMapping:
    """An op whose every element is one element of its only operand."""

    def to_operand(self, at: Coordinates) -> Coordinates:
        """Return where the result's element `at` is in the operand."""
        raise NotImplementedError


class ElementLowering:
    """An op that reads its operands at positions of its own choice."""

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        """Return the element `at`. Where `when` fails, `at` may be out of range."""
        raise NotImplementedError


class OwnKernel:
    """An op that is always the core of a kernel, since its elements share their work."""


class ElementSource(Protocol):
    """Fusion offers this to an `ElementLowering`: the elements of other values, in one kernel."""

    def of(self, value: SSAValue, at: Coordinates, when: Predicate = ()) -> Scalar:
        """Return a value's element. Where `when` fails, nothing is read."""
        ...

    def bind_axes(self, op: TensorOp, extents: Sequence[int]) -> tuple[Var, ...]:
        """Return the axes that an op sums, reduces or gathers over."""
        ...

    def read_literal(self, op: LiteralOp, at: Coordinates, when: Predicate) -> Scalar:
        """Return a literal's element: a constant, a position, or a load from a table."""
        ...

    def read_factor(self, value: SSAValue, at: Coordinates, when: Predicate) -> Scalar:
        """Return an element of a contraction's operand."""
        ...

    def read_gathered(self, value: SSAValue, at: Coordinates, when: Predicate) -> Scalar:
        """Return an element whose position depends on data, so that no anchor can supply it."""
        ...

    def read_terms(
        self, op: TensorOp, along: Sequence[int], at: Coordinates, when: Predicate
    ) -> tuple[tuple[Var, ...], Scalar]:
        """Return the axes of a reduction, and the term of its operand at each of their points."""
        ...

    def find_counted_position(self, op: GatherOp, at: Coordinates) -> Expr | None:
        """Return a gather's index as an expression, if its indices count evenly."""
        ...


@dataclass(frozen=True)
class Decomposition:
    """A function, in no module, that computes one op from its operands."""

    function: FuncOp
    constant_errors: Mapping[SSAValue, Array]
    """How far each literal is from the number that was asked for, where its type rounded it."""


class Decomposable:
    """A plug-in's op, which is lowered by putting other ops in its place."""

    def evaluate_checked(self, operands: Sequence[Array]) -> Array:
        """Return the op's meaning, or raise an Error at the op if its author's code is at fault."""
        raise NotImplementedError

    def build_decomposition(self) -> Decomposition:
        raise NotImplementedError

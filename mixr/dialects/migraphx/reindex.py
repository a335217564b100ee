"""`migraphx.reindex`: any index map of sums, multiples, quotients and remainders, such as a flip."""

from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, traits_def

from mixr.algebra.index import ZERO, Expr, Quotient, Var
from mixr.algebra.sizes import is_nonnegative, is_symbolic
from mixr.dialects.interfaces import Coordinates, IndexMapping
from mixr.dialects.migraphx.base import Sizes, is_negative, read_ints, require
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import CarriesRole, KeepsSign
from mixr.dialects.migraphx.values import Array
from mixr.dialects.migraphx.views import MoveOp
from mixr.dialects.syntax import to_attr
from mixr.support.lazy_numpy import np


@irdl_op_definition
class ReindexOp(MoveOp, IndexMapping):
    """The result's element at some coordinates is the input's at `map` of them.

    The declared result gives the shape. Unlike a view's, the map need not have an inverse. `symbols`
    has the size that each of the map's symbols stands for.
    """

    name = "migraphx.reindex"
    input = operand_def(Shaped)
    map = prop_def(AffineMapAttr)
    symbols = opt_prop_def(Sizes)
    traits = traits_def(KeepsSign(), CarriesRole())

    @staticmethod
    def describe(axes: Sequence[Var], indices: Iterable[Expr]) -> dict[str, Any]:
        """Return the attributes of the op that reads its input at `indices` of the result's axes."""
        symbols: list[int] = []
        results = tuple(_to_affine(index, axes, symbols) for index in indices)
        affine = AffineMapAttr(AffineMap(len(axes), len(symbols), results))
        return {"map": affine, "symbols": to_attr(symbols)} if symbols else {"map": affine}

    @property
    def symbol_values(self) -> tuple[int, ...]:
        return () if self.symbols is None else read_ints(self.symbols)

    def infer(self) -> Shaped:
        (x,), affine, shape = self.inputs, self.map.data, self.type.shape
        require(
            (affine.num_dims, affine.num_symbols, len(affine.results))
            == (len(shape), len(self.symbol_values), x.rank),
            f"needs a map from the {len(shape)} axes of its result to the {x.rank} of {x.brief}"
            + (", and a size for each symbol" if affine.num_symbols or self.symbol_values else ""),
        )
        for axis, ((low, high), length) in enumerate(zip(self._bound_indices(), x.shape)):
            require(
                self.type.count == 0 or not is_negative(low, length - 1 - high),
                f"may read positions {low} to {high} of axis {axis} of {x.brief}",
            )
        return Shaped.of(shape, x.dtype)

    def list_requirements(self) -> Iterable[int]:
        if self.type.count != 0:
            for (low, high), length in zip(self._bound_indices(), self.inputs[0].shape):
                yield from (low, length - 1 - high)

    def _bound_indices(self) -> list[tuple[int, int]]:
        at = tuple(Var(f"d{axis}", n).expr for axis, n in enumerate(self.type.shape))
        return [index.bounds for index in self.to_operand(at)]

    def evaluate(self, x: Array) -> Array:
        if not self.type.count:
            return np.zeros(self.type.shape, x.dtype)
        positions, symbols = np.indices(self.type.shape, sparse=True), self.symbol_values
        index = tuple(_evaluate_index(each, positions, symbols) for each in self.map.data.results)
        return np.broadcast_to(x[index], self.type.shape)

    def to_operand(self, at: Coordinates) -> Coordinates:
        return tuple(_lower_index(each, at, self.symbol_values) for each in self.map.data.results)


def _evaluate_index(index: AffineExpr, positions: Sequence[Array], symbols: Sequence[int]) -> Any:
    if isinstance(index, AffineDimExpr):
        return positions[index.position]
    if isinstance(index, AffineSymExpr):
        return symbols[index.position]
    if isinstance(index, AffineConstantExpr):
        return index.value
    assert isinstance(index, AffineBinaryOpExpr)
    a, b = (_evaluate_index(side, positions, symbols) for side in (index.lhs, index.rhs))
    match index.kind:
        case AffineBinaryOpKind.Add:
            return a + b
        case AffineBinaryOpKind.Mul:
            return a * b
        case AffineBinaryOpKind.Mod:
            return a % b
        case AffineBinaryOpKind.FloorDiv:
            return a // b
        case AffineBinaryOpKind.CeilDiv:
            return -(-a // b)


def _lower_index(index: AffineExpr, at: Coordinates, symbols: Sequence[int]) -> Expr:
    if isinstance(index, AffineDimExpr):
        return at[index.position]
    if isinstance(index, AffineSymExpr):
        return ZERO + symbols[index.position]
    if isinstance(index, AffineConstantExpr):
        return ZERO + index.value
    assert isinstance(index, AffineBinaryOpExpr)
    a, b = (_lower_index(side, at, symbols) for side in (index.lhs, index.rhs))
    if index.kind is AffineBinaryOpKind.Add:
        return a + b
    if index.kind is AffineBinaryOpKind.Mul:
        require(not (index.lhs.used_dims() and index.rhs.used_dims()), "multiplies two coordinates")
        return a * b.constant if a.terms else b * a.constant
    require(
        not index.rhs.used_dims() and b.constant != 0 and is_nonnegative(b.constant),
        f"needs a positive number to divide by, but has {index.rhs}",
    )
    if index.kind is AffineBinaryOpKind.Mod:
        return a % b.constant
    return (a + b.constant - 1 if index.kind is AffineBinaryOpKind.CeilDiv else a) // b.constant


def _to_affine(index: Expr, axes: Sequence[Var], symbols: list[int]) -> AffineExpr:
    """Build the expression node by node, since xDSL's operators mistake n - d for d - n.

    Each symbolic size that it uses is added to `symbols`.
    """

    def write(size: int) -> AffineExpr:
        if not is_symbolic(size):
            return AffineExpr.constant(size)
        if size not in symbols:
            symbols.append(size)
        return AffineExpr.symbol(symbols.index(size))

    def join(kind: AffineBinaryOpKind, lhs: AffineExpr, size: int) -> AffineExpr:
        return AffineBinaryOpExpr(kind, lhs, write(size))

    total: AffineExpr | None = None
    for atom, factor in index.terms:
        if isinstance(atom, Var):
            term = AffineExpr.dimension(axes.index(atom))
        else:
            is_quotient = isinstance(atom, Quotient)
            kind = AffineBinaryOpKind.FloorDiv if is_quotient else AffineBinaryOpKind.Mod
            term = join(kind, _to_affine(atom.of, axes, symbols), atom.by)
        if factor != 1:
            term = join(AffineBinaryOpKind.Mul, term, factor)
        total = term if total is None else AffineBinaryOpExpr(AffineBinaryOpKind.Add, total, term)
    if total is None:
        return write(index.constant)
    return join(AffineBinaryOpKind.Add, total, index.constant) if index.constant != 0 else total

"""`migraphx.reindex`: any index map of sums, multiples, quotients and remainders, such as a flip."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
)
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def

from mixr.algebra.index import ZERO, Expr, Var
from mixr.dialects.interfaces import Coordinates, IndexMapping
from mixr.dialects.migraphx.base import require
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import CarriesRole, KeepsSign
from mixr.dialects.migraphx.values import Array
from mixr.dialects.migraphx.views import MoveOp
from mixr.support.lazy_numpy import np


@irdl_op_definition
class ReindexOp(MoveOp, IndexMapping):
    """The result's element at some coordinates is the input's at `map` of them.

    The declared result gives the shape. Unlike a view's, the map need not have an inverse.
    """

    name = "migraphx.reindex"
    input = operand_def(Shaped)
    map = prop_def(AffineMapAttr)
    traits = traits_def(KeepsSign(), CarriesRole())

    def infer(self) -> Shaped:
        (x,), affine, shape = self.inputs, self.map.data, self.type.shape
        require(
            (affine.num_dims, affine.num_symbols, len(affine.results)) == (len(shape), 0, x.rank),
            f"needs a map from the {len(shape)} axes of its result to the {x.rank} of {x.brief}",
        )
        at = tuple(Var(f"d{axis}", n).expr for axis, n in enumerate(shape))
        for axis, (index, length) in enumerate(zip(self.to_operand(at), x.shape)):
            low, high = index.bounds
            require(
                not self.type.count or 0 <= low <= high < length,
                f"may read positions {low} to {high} of axis {axis} of {x.brief}",
            )
        return Shaped.of(shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        if not self.type.count:
            return np.zeros(self.type.shape, x.dtype)
        positions = np.indices(self.type.shape, sparse=True)
        index = tuple(_evaluate_index(each, positions) for each in self.map.data.results)
        return np.broadcast_to(x[index], self.type.shape)

    def to_operand(self, at: Coordinates) -> Coordinates:
        return tuple(_lower_index(each, at) for each in self.map.data.results)


def _evaluate_index(index: AffineExpr, positions: Sequence[Array]) -> Any:
    if isinstance(index, AffineDimExpr):
        return positions[index.position]
    if isinstance(index, AffineConstantExpr):
        return index.value
    assert isinstance(index, AffineBinaryOpExpr)
    a, b = _evaluate_index(index.lhs, positions), _evaluate_index(index.rhs, positions)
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


def _lower_index(index: AffineExpr, at: Coordinates) -> Expr:
    if isinstance(index, AffineDimExpr):
        return at[index.position]
    if isinstance(index, AffineConstantExpr):
        return ZERO + index.value
    assert isinstance(index, AffineBinaryOpExpr)
    a, b = _lower_index(index.lhs, at), _lower_index(index.rhs, at)
    if index.kind is AffineBinaryOpKind.Add:
        return a + b
    if index.kind is AffineBinaryOpKind.Mul:
        require(not (index.lhs.used_dims() and index.rhs.used_dims()), "multiplies two coordinates")
        return a * b.constant if a.terms else b * a.constant
    require(
        not index.rhs.used_dims() and b.constant > 0,
        f"needs a positive number to divide by, but has {index.rhs}",
    )
    if index.kind is AffineBinaryOpKind.Mod:
        return a % b.constant
    return (a + b.constant - 1 if index.kind is AffineBinaryOpKind.CeilDiv else a) // b.constant

"""Make two products of one whose halves a gated unit combines, so that the unit joins their epilogues.

    y = x W + b;  silu(y[:, :h]) * y[:, h:]  ->  silu(x W[:, :h] + b[:h]) * (x W[:, h:] + b[h:])

No tile of the one product holds both halves, so all of its result would pass through memory twice.
"""

from typing import TypeGuard

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from mixr.algebra import hints, sizes
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.transforms.fuse import costs

MAX_STEPS = 16
"""The halves meet within so many ops."""


class SplitGatedProducts(RewritePattern):
    """The two halves of a large product's columns become two products."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: mx.SliceOp, rewriter: PatternRewriter, /) -> None:
        halves = [use.operation for use in op.input.uses]
        if len(halves) != 2 or not (slices := [x for x in halves if _is_half(x)])[1:]:
            return
        with hints.expecting(costs.enlarge(hints.get_scenario())):
            is_large = costs.is_large(op.source)
        if not is_large or slices[0].spans == slices[1].spans or not _meet(*slices):
            return
        if not (chain := _trace_product(op.input)):
            return
        for half in slices:
            rewriter.replace(half, _narrow(chain, *half.spans[-1]))


def _is_half(op: Operation) -> TypeGuard[mx.SliceOp]:
    if not isinstance(op, mx.SliceOp) or sizes.is_symbolic(width := op.type.shape[-1]):
        return False
    is_aligned = op.spans[-1].start in (0, width)
    return is_aligned and op.source.shape == (*op.type.shape[:-1], 2 * width)


def _meet(first: mx.SliceOp, second: mx.SliceOp) -> bool:
    """Tell whether elementwise ops alone lead from two values to one op."""

    def follow(op: Operation) -> set[Operation]:
        reached = frontier = {op}
        for _ in range(MAX_STEPS):
            users = (use.operation for each in frontier for use in each.results[0].uses)
            frontier = {user for user in users if isinstance(user, mx.ElementwiseOp)} - reached
            reached = reached | frontier
        return reached

    return not follow(first).isdisjoint(follow(second))


def _trace_product(value: SSAValue) -> list[mx.TensorOp]:
    """Return a dot and the ops that lead from it to a value, if nothing else uses any of them."""
    chain: list[mx.TensorOp] = []
    while isinstance(op := value.owner, mx.DotOp | mx.ReshapeOp | mx.ElementwiseOp):
        chain.insert(0, op)
        if isinstance(op, mx.DotOp):
            return [] if functions.PERF_CONFIG in op.attributes else chain
        full = [x for x in op.operands if shaped(x).size == op.type.count]
        if len(full) != 1 or not full[0].has_one_use():
            break
        if shaped(value := full[0]).shape[-1:] != op.type.shape[-1:]:
            break
    return []


def _narrow(chain: list[mx.TensorOp], start: int, stop: int) -> list[Operation]:
    """Return the ops that compute some columns of a chain's result."""
    ops: list[mx.TensorOp] = []
    narrowed: dict[SSAValue, SSAValue] = {}

    def take_columns(value: SSAValue) -> SSAValue:
        if value in narrowed or (type := shaped(value)).shape[-1:] != chain[0].type.shape[-1:]:
            return narrowed.get(value, value)
        span = {"axes": [type.rank - 1], "starts": [start], "ends": [stop]}
        ops.append(mx.SliceOp.build_inferred([value], type, **span))
        return ops[-1].result

    for op in chain:
        shape, kept = (*op.type.shape[:-1], stop - start), 1 if isinstance(op, mx.DotOp) else 0
        operands = [*op.operands[:kept], *map(take_columns, op.operands[kept:])]
        settings = {"dims": shape} if isinstance(op, mx.ReshapeOp) else op.properties
        ops.append(op.build_inferred(operands, Shaped.of(shape, op.type.dtype), **settings))
        ops[-1].attributes, narrowed[op.result] = dict(op.attributes), ops[-1].result
    for op in ops:
        op.location = chain[0].location
    return [*ops]

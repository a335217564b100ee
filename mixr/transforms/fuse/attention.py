"""Find a dot whose left operand comes from another contraction, with or without a softmax between.

The match is made on scalar expressions, where views have vanished. So it does not matter how
the graph reshapes the scores, or whether it spells the softmax out.
"""

from dataclasses import dataclass
from itertools import permutations

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import (
    Expr,
    RangeCheck,
    Var,
    delinearize_onto,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Apply, Constant, Contraction, Input, Reduce, Scalar, apply, cast
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.scalars import round_to_tf32
from mixr.dtypes import DType
from mixr.schedules.common.fills import normalize_mask
from mixr.transforms.fuse.complexity import MAX_DEPTH
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates, is_anchor
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.pages import find_paged_values
from mixr.transforms.fuse.spread import find_spread_values
from mixr.transforms.fuse.structure import LEAST_MOVED_SCALE, reaches_softmax, skip_views
from mixr.transforms.kernel.axes import normalize_axes

MAX_CANDIDATES = 4
MAX_CHAINED_COLUMNS = 256
"""Without a softmax, fusing stops where a block would have to make the first product again."""


@dataclass(frozen=True)
class _Softmax:
    score: Scalar
    maximum: Reduce
    sum: Reduce


def match_attention(graph: Graph, op: mx.ContractionOp) -> Anchor | None:
    if not isinstance(op, mx.DotOp) or not op.type.dtype.is_float:
        return None
    upstream = _find_upstream(op.lhs)
    contractions = [v for v in upstream if isinstance(v.owner, mx.ContractionOp)]
    contractions.sort(key=graph.position.__getitem__, reverse=True)
    for first in contractions[:MAX_CANDIDATES]:
        own = graph.fused[first].anchor.spec if first in graph.fused else None
        if isinstance(own, Attention) and own.softmax:
            continue  # Without this dot, that attention would have to store its weights.
        between = _find_downstream(graph, first, upstream)
        if not _may_match(op, first, between):
            continue
        scores = graph.ops[graph.position[first]]
        paged = find_paged_values(graph, scores.operands[1]) | find_paged_values(graph, op.rhs)
        anchor = _match(graph, op, first, between, paged)
        if paged and not anchor:
            anchor = _match(graph, op, first, between, set())
        if anchor:
            anchor.absorbed = (scores,)
            return anchor
    return None


def _find_upstream(value: SSAValue) -> set[SSAValue]:
    """Return the nearby values that `value` is made from, as far back as the anchors."""
    found, frontier = set[SSAValue](), [value]
    for _ in range(MAX_DEPTH):
        ops = [v.owner for v in frontier if v not in found and isinstance(v.owner, mx.TensorOp)]
        found.update(op.result for op in ops)
        frontier = list({v: None for op in ops if not is_anchor(op) for v in op.operands})
    return found


def _find_downstream(graph: Graph, source: SSAValue, among: set[SSAValue]) -> set[SSAValue]:
    found = {source}
    for value in sorted(among, key=graph.position.__getitem__):
        op = graph.ops[graph.position[value]]
        if not is_anchor(op) and not found.isdisjoint(op.operands):
            found.add(value)
    return found


def _may_match(op: mx.DotOp, first: SSAValue, between: set[SSAValue]) -> bool:
    """Take a quick look at the ops between two dots, before they are expanded."""
    ops = [value.owner for value in between]
    if any(isinstance(each, mx.GatherOp | mx.ConcatOp | mx.PadOp | mx.ReindexOp) for each in ops):
        return False
    reductions = sorted(each.name for each in ops if isinstance(each, mx.ReduceOp | mx.SoftmaxOp))
    if reductions:
        return reductions in ([mx.SoftmaxOp.name], [mx.ReduceMaxOp.name, mx.ReduceSumOp.name])
    if _begins_attention(op):
        return False
    private = {use.operation for value in between for use in value.uses} <= {op, *ops}
    repeats = hint(shaped(first).count) < hint(op.inputs[0].count)
    return private and not repeats and hint(op.type.shape[-1]) <= MAX_CHAINED_COLUMNS


def _begins_attention(op: mx.DotOp) -> bool:
    """Tell whether a dot makes the scores of keys that are computed, and not a classifier's logits."""
    return reaches_softmax(op.result) and not _is_given(op.rhs)


def _is_given(value: SSAValue) -> bool:
    source = skip_views(value).owner
    return not isinstance(source, mx.TensorOp) or isinstance(source, mx.LiteralOp)


def _match(
    graph: Graph, op: mx.DotOp, first: SSAValue, between: set[SSAValue], paged: set[SSAValue]
) -> Anchor | None:
    axes = axes_of(op.type.shape)
    inline = between | find_spread_values(graph, between - {first}, _find_upstream(op.lhs))
    elements = Elements(graph, inline=inline | paged, always_contracts=True)
    second = op.lower_sum(elements, coordinates(axes))
    (key_axis,), accumulator = second.axes, second.type
    weight, zeroed = _strip_row_guard(second.lhs, key_axis, accumulator)
    softmax = _match_softmax(weight, key_axis, second.lhs.type)
    if softmax and zeroed:
        zeroed = scalar.substitute(zeroed, {}, {softmax.maximum: Input(accumulator, "row_max")})
        if any(node.bound_axes for node in scalar.walk([zeroed])):
            return None
    score = softmax.score if softmax else second.lhs
    products = [node for node in scalar.walk([score]) if isinstance(node, Contraction)]
    inner = scalar.walk([second.rhs, *(arg for node in products for arg in node.args)])
    if (
        len(products) != 1
        or scalar.find_reductions([score])
        or any(isinstance(node, Contraction | Reduce) for node in inner)
    ):
        return None
    (product,) = products
    (query, key), factors = product.args, graph.ops[graph.position[first]].operands[:2]
    if key_axis in query.vars:
        query, key, factors = key, query, factors[::-1]
    if key_axis in query.vars or any(node.bound_axes for node in scalar.walk([query])):
        return None

    by_query = by_key = 1.0
    if _may_move_scales(graph, first):
        (query, by_query), (key, by_key) = _strip_scale(query), _strip_scale(key)
    given: Scalar = Input(product.type, "qk")
    if by_query * by_key != 1:
        given = apply("arith.mulf", given, scalar.constant(product.type, by_query * by_key))
    score = scalar.substitute(score, {}, {product: given})
    score = cast(score if softmax else _strip_rounding(score, second.lhs.type), accumulator)
    spec = Attention(
        (), axes, (), (), second.axes, product.axes,
        query, key, second.rhs, score, product.type, accumulator, softmax is not None,
        predicate=product.predicate,
    )  # fmt: skip
    if axes[-2].extent > 1 and not normalize_axes(spec).seq_q:
        return None
    spec = normalize_mask(spec)

    total: Scalar = spec.acc
    if softmax:
        if op.result in graph.numerics.decisive or op.result in graph.numerics.near_edges:
            total = apply("arith.divf", total, spec.row_sum)
        else:
            inverse = apply("arith.divf", scalar.constant(accumulator, 1), spec.row_sum)
            total = apply("arith.mulf", total, inverse)
        if zeroed:
            total = apply("arith.select", zeroed, scalar.constant(accumulator, 0), total)
    result = op.finish_sum(total), coordinates(axes), ()
    anchor = Anchor(op, spec, {op.result: result}, (*factors, op.rhs))
    if softmax and not _shares_scores(graph, op, first, between):
        statistics = {softmax.maximum: spec.row_max, softmax.sum: spec.row_sum}
        _provide_statistics(graph, anchor, elements, between, statistics)
    return anchor


def _strip_rounding(weight: Scalar, operand_type: DType) -> Scalar:
    """Return a weight before it is rounded to the second dot's operand type, which the kernel does."""
    if _match_op(weight, "arith.select") and weight is round_to_tf32(weight.args[2]):
        return weight.args[2]
    while isinstance(weight, Apply) and (
        weight.op == "arith.extf" or (weight.op == "arith.truncf" and weight.type is operand_type)
    ):
        weight = weight.args[0]
    return weight


def _strip_row_guard(
    rounded: Scalar, keys: Var, accumulator: DType
) -> tuple[Scalar, Scalar | None]:
    """Return a weight without the guard that zeroes whole rows, and when a row is zeroed.

    PyTorch tests a row's maximum for -inf. Exporters test a row's mask, or each weight for NaN. One
    NaN in a softmax makes its row NaN.
    """
    weight = _strip_rounding(rounded, rounded.type)
    match _match_op(weight, "arith.select"):
        case (condition, Constant(value=0.0), kept):
            kept, total = _strip_rounding(kept, rounded.type), Input(accumulator, "row_sum")
            tested = {
                _strip_rounding(side, rounded.type) for side in _match_op(condition, "arith.cmpf")
            }
            if tested == {kept} and isinstance(condition, Apply) and condition.flag == "une":
                return kept, apply("arith.cmpf", total, total, flag="une")
            if keys not in condition.vars:
                return kept, condition
    return weight, None


def _may_move_scales(graph: Graph, first: SSAValue) -> bool:
    """Tell whether nothing could tell if the first dot took its operands before they are scaled."""
    values = [first, *map(skip_views, graph.ops[graph.position[first]].operands)]
    numerics = graph.numerics
    return first not in numerics.decisive and numerics.required.isdisjoint(values)


def _shares_scores(graph: Graph, op: mx.DotOp, first: SSAValue, between: set[SSAValue]) -> bool:
    """Tell whether other kernels need the scores or the weights.

    They then make their own, which may differ in the last bit, and need statistics of those.
    """
    scores = {first}
    for value in sorted(between, key=graph.position.__getitem__):
        step = graph.ops[graph.position[value]]
        if not isinstance(step, mx.ReduceOp) and not scores.isdisjoint(step.operands):
            scores.add(value)
    inside = {op, *(value.owner for value in between)}
    return any(use.operation not in inside for value in scores for use in value.uses)


def _strip_scale(factor: Scalar) -> tuple[Scalar, float]:
    """Return a loaded operand without a constant scale, which costs nothing on the product."""
    match _match_op(_strip_rounding(factor, factor.type), "arith.mulf"):
        case (x, Constant(value=scale)) | (Constant(value=scale), x):
            loaded = cast(x, factor.type)
            if isinstance(loaded, scalar.Load) and LEAST_MOVED_SCALE <= abs(scale) <= 1:
                return loaded, scale
    return factor, 1.0


def _match_op(node: Scalar, op: str) -> tuple[Scalar, ...]:
    """Return the operands of a node that applies this op, and nothing for any other node."""
    return node.args if isinstance(node, Apply) and node.op == op else ()


def _match_softmax(weight: Scalar, keys: Var, operand_type: DType) -> _Softmax | None:
    """Match exp(score - max(score)) / sum(exp(score - max(score))), both over `keys`."""
    fractions = [_match_op(weight, "arith.divf")]
    for numerator, inverse in permutations(_match_op(weight, "arith.mulf"), 2):
        match _match_op(inverse, "arith.divf"):
            case (Constant(value=1.0), denominator):
                fractions.append((numerator, denominator))
    for numerator, denominator in filter(None, fractions):
        total = _strip_rounding(denominator, operand_type)  # The kernel keeps its own sum wide.
        match [_match_op(shifted, "arith.subf") for shifted in _match_op(numerator, "math.exp")]:
            case [(score, Reduce(combiner="arith.maximumf") as top)]:
                if not isinstance(total, Reduce) or total.combiner != "arith.addf":
                    continue
                if _flatten_body(top, keys) is score and _flatten_body(total, keys) is numerator:
                    return _Softmax(score, top, total)
    return None


def _flatten_body(reduction: Reduce, keys: Var) -> Scalar | None:
    """Return the reduction's body with `keys` counting through its axes."""
    if num_points(reduction.axes) != keys.extent or keys in reduction.vars:
        return None
    return scalar.substitute(reduction.body, delinearize_onto(keys.expr, reduction.axes))


def _provide_statistics(
    graph: Graph,
    anchor: Anchor,
    elements: Elements,
    between: set[SSAValue],
    inputs: dict[Reduce, Input],
) -> None:
    """Let the kernel supply a spelled-out softmax's maximum and sum, as a log-sum-exp needs."""
    own = anchor.spec.groups["batch"]
    found: dict[SSAValue, tuple[Scalar, tuple[Expr, ...]]] = {}
    for (value, at, _), element in elements.known.items():
        node = _strip_rounding(element, shaped(value).dtype)
        if isinstance(value.owner, mx.ReduceOp) and isinstance(node, Reduce) and node in inputs:
            found[value] = cast(inputs[node], node.type), at
    # The kernel must make each statistic whole, and need nothing that is made from one.
    after, end = set(found), graph.position[anchor.op.result]
    for op in graph.ops[min(map(graph.position.__getitem__, found), default=end) : end]:
        if not after.isdisjoint(op.operands):
            after.add(op.result)
            if is_anchor(op):
                return
    read = (load.buffer.value for load in scalar.find_loads(anchor.spec.roots))
    if not after.isdisjoint(read) or any(isinstance(v.owner, mx.SliceOp) for v in between):
        return
    for value, (node, at) in found.items():
        used = {axis for c in at for axis in c.vars}
        if used <= set(own) and num_points(used) == shaped(value).count:
            once = simplify_predicate(RangeCheck(axis.expr, 1) for axis in own if axis not in used)
            anchor.provides[value] = node, at, once

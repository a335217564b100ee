"""Find the values that a plan computes where they are used, but that are cheaper to store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec
from mixr.algebra.scalar import Constant, Load, Reduce, Scalar
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.elementary import FunctionOp
from mixr.dialects.migraphx.views import find_users_through_views
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.graph import Graph
from mixr.transforms.fuse.parameters import PREPARED, pays_to_prepare
from mixr.transforms.fuse.structure import find_scaled_operand, skip_views

FUNCTION_OPERATIONS, PERIODIC_OPERATIONS = 10, 40
"""A function expands to about this many operations, and a sine with its range reduction to more."""
MANY_USERS = 4
"""A sine that so many ops use is stored however small it is, since each of them would wait for it."""
FEW_ROWS = 32
"""A product of so few rows is one launch with the elementwise kernels that follow it, on some GPUs."""
MAX_GROWTH = 1.5
"""A value that is this many times as large as its sources, as decoded weights are, stays fused."""

MAX_REREAD_LARGE, MAX_REREAD_SMALL = 1, 3
"""A later layer may compute a value again from so many tensors of its size."""
SHORT_REDUCTION, MIN_SPREAD = 64, 64
"""A reduction counts as at least the first many terms. It gets a kernel of its own if its result is
broadcast over the second times as many elements."""
MIN_GATHERED_ROW, MIN_REUSE, MIN_GATHERED = 8, 2, 1 << 20
"""A table is transposed if its rows are this long, it is read so often, and that is so many elements."""

Expansion = Mapping[SSAValue, Scalar]
"""An expansion has an element of each value that one kernel computes."""
Product = tuple[KernelSpec, tuple[SSAValue, ...]]
"""A product is a planned kernel, and the value that each of its operands stands for."""


def find_costly_values(graph: Graph, products: Iterable[Product]) -> dict[SSAValue, str]:
    """Return the values that should get a kernel of their own, each with the reason."""
    found = dict.fromkeys(
        _find_costly_broadcasts(graph),
        "it takes functions that a broadcast would compute again for each copy",
    )
    found |= dict.fromkeys(_find_costly_parameters(graph), PREPARED)
    found |= dict.fromkeys(
        _find_carried_reductions(graph),
        "each later layer would read its sources and take their reductions again",
    )
    found |= dict.fromkeys(
        _find_shared_zero_points(graph), "each of its users would take its reductions again"
    )
    found |= dict.fromkeys(
        _find_strided_tables(graph),
        "a gather then moves whole rows, where it would read each element from another line",
    )
    for computed in graph.expansions.values():
        found |= dict.fromkeys(
            _find_spread_reductions(graph, computed),
            "its reduction is short, and the rows that it would tie together are very long",
        )
        found |= dict.fromkeys(
            _find_costly_windows(computed), "each window that has it would compute it again"
        )
    for spec, factors in products:
        if not isinstance(spec, Contract | Attention):
            continue
        for name, factor in zip(spec.OPERANDS, factors):
            source = _find_costly_source(graph, spec, name, factor)
            if isinstance(spec, Contract) and _is_regrouped(graph, factor, source):
                found[factor] = "its product reads it in this order, and then stores whole rows"
            elif source is not None:
                found[source] = "each tile of its product would compute it again, and without TMA"
    return found


def _find_costly_broadcasts(graph: Graph) -> Iterator[SSAValue]:
    repeats, users = Counter[SSAValue](), Counter[SSAValue]()
    for op in graph.ops:
        if isinstance(op, mx.ElementwiseOp):
            for source in map(skip_views, op.operands):
                repeats[source] += max(0, hint(op.type.count) - hint(shaped(source).count))
                users[source] += 1
    for source, count in repeats.items():
        if count and graph.is_free(source):
            operations = _measure_work(graph, source).function_operations
            is_slow = operations >= PERIODIC_OPERATIONS and users[source] >= MANY_USERS
            seconds = costs.estimate_repeats(operations, count)
            if is_slow or seconds > costs.estimate_pass(shaped(source)):
                yield source


def _find_costly_parameters(graph: Graph) -> Iterator[SSAValue]:
    for op in graph.ops:
        if isinstance(op, mx.ElementwiseOp) and op.result in graph.fused:
            for source in filter(graph.is_free, map(skip_views, op.operands)):
                repeats = hint(op.type.count) - hint(shaped(source).count)
                operations = repeats > 0 and _measure_work(graph, source).function_operations
                if operations and pays_to_prepare(graph, source, operations, repeats):
                    yield source


def _find_carried_reductions(graph: Graph) -> Iterator[SSAValue]:
    """Yield the sums of norms that are needed again after a later product, as residuals are."""
    for op in graph.ops:
        if not isinstance(op, mx.ElementwiseOp) or op.result not in graph.reduced:
            continue
        for source in map(skip_views, op.operands):
            if source not in graph.reduced or not graph.precedes_anchor(source, op.result):
                continue
            type = shaped(source)
            sources = sum(
                hint(shaped(x).count) >= hint(type.count) for x in graph.list_loaded(source)
            )
            most = MAX_REREAD_LARGE if costs.is_large(type) else MAX_REREAD_SMALL
            if sources > most and len(set(find_users_through_views(source))) > 1:
                yield source


def _find_shared_zero_points(graph: Graph) -> Iterator[SSAValue]:
    """Yield the lone integers that are rounded from a reduction and used twice, as zero points can be."""
    for op in graph.ops:
        if isinstance(op, mx.ConvertOp) and op.result in graph.reduced and op.type.count == 1:
            source = op.input.owner
            is_rounded = isinstance(source, mx.ElementwiseOp) and source.kind == "nearbyint"
            if is_rounded and len(set(find_users_through_views(op.result))) > 1:
                yield op.result


def _find_strided_tables(graph: Graph) -> Iterator[SSAValue]:
    """Yield the transposed tables whose rows are gathered often, as the pixels of a warped image are.

    What is made of those rows is stored too, if it is then transposed back.
    """
    for op in graph.ops:
        if not isinstance(op, mx.GatherOp) or op.result not in graph.reduced:
            continue
        table, turns = op.inputs[0], 0
        source = op.input
        while isinstance(view := source.owner, mx.ViewOp) and source not in graph.stored:
            turns, source = turns + _moves_last_axis(view), view.input
        is_wide = op.along < table.rank - 1 and hint(table.shape[-1]) >= MIN_GATHERED_ROW
        is_reused = hint(op.type.count) >= max(MIN_REUSE * hint(table.count), MIN_GATHERED)
        if turns != 1 or source in graph.images or not is_wide or not is_reused:
            continue
        yield op.input
        value = op.result
        while isinstance(user := value.get_user_of_unique_use(), mx.TensorOp):
            if _moves_last_axis(user) and value not in graph.stored:
                yield value
            if not isinstance(user, mx.ElementwiseOp | mx.ReduceOp | mx.ReshapeOp):
                break
            value = user.result


def _moves_last_axis(op: mx.TensorOp) -> bool:
    return isinstance(op, mx.TransposeOp) and not _keeps_rows(op)


def _find_spread_reductions(graph: Graph, computed: Expansion) -> Iterator[SSAValue]:
    """Yield the values that take a short reduction, and are broadcast over far longer rows."""
    for value in computed:
        op = value.owner
        if not isinstance(op, mx.ElementwiseOp) or not costs.is_large(op.type):
            continue
        for source in map(skip_views, op.operands):
            if source not in computed or source not in graph.reduced:
                continue
            reductions = scalar.find_reductions([computed[source]])
            lengths = [max(hint(num_points(x.axes)), SHORT_REDUCTION) for x in reductions]
            sizes = [hint(shaped(source).count)]
            sizes += [hint(num_points(x.vars)) * n for x, n in zip(reductions, lengths)]
            if reductions and MIN_SPREAD * max(sizes) <= hint(op.type.count):
                yield source


def _find_costly_windows(computed: Expansion) -> Iterator[SSAValue]:
    """Yield the values that a pool's overlapping windows would each compute."""
    for value in computed:
        if not isinstance(op := value.owner, mx.ReduceOp):
            continue
        source = op.input
        while _only_moves(step := source.owner):
            source = step.operands[0]
        if source not in computed or not isinstance(source.owner, mx.ElementwiseOp):
            continue
        nodes = scalar.walk([computed[source]], stop=lambda node: isinstance(node, Reduce))
        operations = sum(not isinstance(node, Constant) for node in nodes)
        type = shaped(source)
        repeated = operations * (hint(op.inputs[0].count) / max(1, hint(type.count)) - 1)
        if costs.estimate_repeats(repeated, hint(type.count)) > costs.estimate_pass(type):
            yield source


def _only_moves(op: object) -> TypeGuard[mx.TensorOp]:
    """Tell whether an op only moves or widens its first operand, as those that make windows do."""
    if isinstance(op, mx.ConvertOp):
        return op.type.dtype.bits > op.inputs[0].dtype.bits
    return isinstance(op, mx.ViewOp | mx.PadOp | mx.GatherOp | mx.ReindexOp)


def _find_costly_source(
    graph: Graph, spec: Contract | Attention, name: str, factor: SSAValue
) -> SSAValue | None:
    """Return the value to store, so that a product only loads an operand. It is None if none pays.

    It is the one before the operand's views, which may repeat it. An attention also takes a
    constant scale off its queries and keys, so the value before that is tried first.
    """
    source = skip_views(factor, graph.stored)
    unscaled = find_scaled_operand(source) if name in ("query", "key") else None
    inner = source if unscaled is None else skip_views(unscaled, graph.stored)
    is_repeated = hint(shaped(inner).count) < hint(shaped(source).count)
    if is_repeated and {source, inner} <= graph.reduced and inner not in graph.stored:
        return inner  # Keys that take a norm are stored in any case.
    if not graph.is_free(source) or isinstance(getattr(spec, name), Load):
        return None
    if graph.is_free(inner):
        source = inner
    work, type = _measure_work(graph, source), shaped(source)
    if _grows(work, type):
        return None
    if name == "query" and any(_has_few_rows(graph, x) for x in graph.list_loaded(source)):
        return source
    # A pass reads the sources once, which a fused product would do as it multiplies.
    stored = costs.estimate_pass(type) + costs.estimate_move(type)
    return source if costs.estimate_operand(spec, name, work) > stored else None


def _has_few_rows(graph: Graph, value: SSAValue) -> bool:
    """Tell whether a value comes from a dot of 16 bits, as small as those of a decoder's step."""
    fused = graph.fused.get(value)
    if not fused or not isinstance(dot := fused.anchor.op, mx.DotOp) or dot.type.is_symbolic:
        return False
    return dot.type.dtype.bits == 16 and dot.type.count <= FEW_ROWS * dot.type.shape[-1]


def _grows(work: costs.Work, type: Shaped) -> bool:
    """Tell whether a value takes much more memory than what it is made from."""
    if not work.loads:
        return True
    main = max(work.loads, key=lambda load: hint(load.count))
    source_bytes = sum(map(costs.count_bytes, work.loads))
    is_decoded = main.dtype.bits < type.dtype.bits
    return is_decoded or costs.count_bytes(type) > MAX_GROWTH * source_bytes


def _is_regrouped(graph: Graph, factor: SSAValue, costly: SSAValue | None) -> bool:
    """Tell whether a dot's rows are shuffled out of a value that a kernel stores for it alone.

    That kernel can shuffle whole rows at no cost, as for the windows of a Swin transformer. The
    dot would instead follow its operand's order, and scatter its result.
    """
    views, value = list[mx.ViewOp](), factor
    while isinstance(op := value.owner, mx.ViewOp) and value not in graph.stored:
        views.append(op)
        value = op.input
        if not value.has_one_use() or not _keeps_rows(op):
            return False
    is_stored_anyway = value is costly or (value in graph.reduced and value not in graph.compared)
    shuffles = len(views) > 1 and any(isinstance(op, mx.TransposeOp) for op in views)
    return shuffles and is_stored_anyway and graph.images.keys().isdisjoint([value, factor])


def _keeps_rows(op: mx.ViewOp) -> bool:
    if isinstance(op, mx.TransposeOp):
        return op.order[-1:] == (op.type.rank - 1,)
    return isinstance(op, mx.ReshapeOp) and op.source.shape[-1:] == op.type.shape[-1:]


def _measure_work(graph: Graph, value: SSAValue) -> costs.Work:
    """Add up what a kernel does for one element of a free value."""
    operations = function_operations = 0
    loads: list[Shaped] = []
    # A gather reads its operand at positions of its own, so two gathers share nothing.
    seen: set[tuple[SSAValue, mx.GatherOp | None]] = set()
    stack: list[tuple[SSAValue, int, mx.GatherOp | None]] = [
        (value, hint(shaped(value).count), None)
    ]
    while stack:
        value, used, gather = stack.pop()
        if (value, gather) in seen:
            continue
        seen.add((value, gather))
        used = min(used, hint(shaped(value).count))
        value = skip_views(value, graph.stored)  # Each view of a buffer is a load of its own.
        op, type = value.owner, shaped(value)
        if isinstance(op, mx.LiteralOp) and op.is_splat:
            continue
        if isinstance(op, mx.LiteralOp) or not graph.is_free(value):
            loads.append(Shaped.of([min(used, hint(type.size))], type.dtype))
            continue
        assert isinstance(op, mx.TensorOp)
        gather = op if isinstance(op, mx.GatherOp) else gather
        stack += [(operand, used, gather) for operand in op.operands]
        if isinstance(op, mx.PeriodicOp):
            function_operations += PERIODIC_OPERATIONS
        elif isinstance(op, FunctionOp | mx.PowOp):
            function_operations += FUNCTION_OPERATIONS
        else:
            operations += 1
    return costs.Work(operations + function_operations, function_operations, tuple(loads))

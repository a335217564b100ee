"""Find the values that a plan computes where they are used, but that are cheaper to store."""

from collections import Counter
from collections.abc import Iterable, Iterator

from xdsl.ir import SSAValue

from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec
from mixr.algebra.scalar import Load
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.elementary import FunctionOp
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.graph import Graph
from mixr.transforms.fuse.structure import find_scaled_operand, skip_views

FUNCTION_OPERATIONS, PERIODIC_OPERATIONS = 10, 40
"""A function expands to about this many operations, and a sine with its range reduction to more."""
MAX_GROWTH = 1.5
"""A value that is this many times as large as its sources, as decoded weights are, stays fused."""

Product = tuple[KernelSpec, tuple[SSAValue, ...]]
"""A product is a planned kernel, and the value that each of its operands stands for."""


def find_costly_values(graph: Graph, products: Iterable[Product]) -> dict[SSAValue, str]:
    """Return the values that should get a kernel of their own, each with the reason."""
    found = dict.fromkeys(
        _find_costly_broadcasts(graph),
        "it takes functions that a broadcast would compute again for each copy",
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
    repeats = Counter[SSAValue]()
    for op in graph.ops:
        if isinstance(op, mx.ElementwiseOp):
            for source in map(skip_views, op.operands):
                repeats[source] += max(0, op.type.count - shaped(source).count)
    for source, count in repeats.items():
        if count and graph.is_free(source):
            seconds = costs.estimate_repeats(_measure_work(graph, source), count)
            if seconds > costs.estimate_pass(shaped(source)):
                yield source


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
    is_repeated = shaped(inner).count < shaped(source).count
    if is_repeated and {source, inner} <= graph.reduced and inner not in graph.stored:
        return inner  # Keys that take a norm are stored in any case.
    if not graph.is_free(source) or isinstance(getattr(spec, name), Load):
        return None
    if graph.is_free(inner):
        source = inner
    work, type = _measure_work(graph, source), shaped(source)
    if _grows(work, type):
        return None
    # A pass reads the sources once, which a fused product would do as it multiplies.
    stored = costs.estimate_pass(type) + costs.count_bytes(type) * costs.BYTE_SECONDS
    return source if costs.estimate_operand(spec, name, work) > stored else None


def _grows(work: costs.Work, type: Shaped) -> bool:
    """Tell whether a value takes much more memory than what it is made from."""
    if not work.loads:
        return True
    main = max(work.loads, key=lambda load: load.count)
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
    return shuffles and is_stored_anyway and graph.images.isdisjoint([value, factor])


def _keeps_rows(op: mx.ViewOp) -> bool:
    if isinstance(op, mx.TransposeOp):
        return op.order[-1:] == (op.type.rank - 1,)
    return isinstance(op, mx.ReshapeOp) and op.source.shape[-1:] == op.type.shape[-1:]


def _measure_work(graph: Graph, value: SSAValue) -> costs.Work:
    """Add up what a kernel does for one element of a free value."""
    operations = function_operations = 0
    loads: list[Shaped] = []
    seen, stack = set[SSAValue](), [(value, shaped(value).count)]
    while stack:
        value, used = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        used = min(used, shaped(value).count)
        value = skip_views(value, graph.stored)  # Each view of a buffer is a load of its own.
        op, type = value.owner, shaped(value)
        if isinstance(op, mx.LiteralOp) and op.is_splat:
            continue
        if isinstance(op, mx.LiteralOp) or not graph.is_free(value):
            loads.append(Shaped.of([min(used, type.size)], type.dtype))
            continue
        assert isinstance(op, mx.TensorOp)
        stack += [(operand, used) for operand in op.operands]
        if isinstance(op, mx.PeriodicOp):
            function_operations += PERIODIC_OPERATIONS
        elif isinstance(op, FunctionOp | mx.PowOp):
            function_operations += FUNCTION_OPERATIONS
        else:
            operations += 1
    return costs.Work(operations + function_operations, function_operations, tuple(loads))

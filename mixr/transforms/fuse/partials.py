"""Begin a trailing reduction in the contraction that feeds it.

The epilogue combines short runs of its result, at full width. A small kernel finishes from
those, in a fixed order, so results are the same from run to run.
"""

from collections.abc import Iterable
from dataclasses import replace

from xdsl.ir import SSAValue

from mixr.algebra.hints import hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import COMBINED_RUNS, Contract, KernelSpec, Store
from mixr.algebra.sizes import measure_magnitude
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.transforms.fuse.buffers import PartialReductionBuffer
from mixr.transforms.fuse.complexity import MAX_DEPTH
from mixr.transforms.fuse.graph import Graph
from mixr.transforms.kernel.axes import normalize_axes


def plan_partial_reduction(graph: Graph, op: mx.ReduceOp) -> PartialReductionBuffer | None:
    """Return the buffer into which a contraction can begin this reduction, if there is one."""
    fused, (x,) = graph.fused.get(op.input), op.inputs
    exact = x.dtype.is_float or not isinstance(op, mx.ReduceMeanOp)
    if not fused or fused.predicate or fused.copies or not exact or not _is_trailing(op.result):
        return None
    if not isinstance(spec := fused.anchor.spec, Contract):
        return None
    combiner = op.combiner
    for run in COMBINED_RUNS:
        for axis in (axis for axis in reversed(op.along) if x.shape[axis] % run == 0):
            shape = [n // run if i == axis else n for i, n in enumerate(x.shape)]
            type = Shaped.of(shape, x.dtype.computed)
            buffer = PartialReductionBuffer(type, op.input, None, axis, run, combiner)
            trial = normalize_axes(replace(spec, stores=(buffer.store(spec.acc, fused.at, ()),)))
            is_tiled = min(hint(num_points(trial.m)), hint(num_points(trial.n))) >= COMBINED_RUNS[0]
            if is_tiled and _is_whole(trial, trial.stores[0]):
                return buffer
    return None


def find_broken_partials(graph: Graph, specs: Iterable[KernelSpec]) -> set[mx.TensorOp]:
    """Find the reductions that a finished kernel cannot begin after all.

    Each was planned as its kernel's only store. Other stores may split the axes across its runs, or
    need other axes to come last.
    """
    broken = {
        store.buffer
        for spec in specs
        for store in spec.stores
        if store.combiner and isinstance(spec, Contract) and not _is_whole(spec, store)
    }
    return {op for op, buffer in graph.partials.items() if buffer in broken}


def _is_whole(spec: Contract, store: Store) -> bool:
    is_exact = num_points(spec.find_combined_axes(store)) == store.buffer.run
    return is_exact and spec.can_combine(store)


def _is_larger(a: Shaped, b: Shaped) -> bool:
    return measure_magnitude(a.count) > measure_magnitude(b.count)


def _is_trailing(result: SSAValue) -> bool:
    """Tell whether nothing nearby spreads it out again, as a norm does. That needs the whole input."""
    frontier = {result}
    for _ in range(MAX_DEPTH):
        users = {use.operation for value in frontier for use in value.uses}
        frontier = {op.result for op in users if isinstance(op, mx.ViewOp | mx.ElementwiseOp)}
        if any(_is_larger(shaped(value), shaped(result)) for value in frontier):
            return False
    return True

"""Count the least that a kernel must do, which a roofline is drawn from. Sizes may be symbolic."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from mixr.algebra import scalar
from mixr.algebra.hints import hint
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import Expr, Predicate, RangeCheck, Var, flatten, num_points
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, Resample, Scan, Scatter, TopK
from mixr.algebra.scalar import Apply, At, Reduce
from mixr.algebra.sizes import maximum, measure_magnitude, minimum


def count_operations(spec: KernelSpec) -> int:
    """Count two for each multiply-add of a product or a filter. Elsewhere, one for each op."""
    match spec:
        case Contract():
            return 2 * num_points(spec.axes)
        case Attention():
            scores = num_points(spec.batch + spec.seq_q + spec.seq_kv)
            return 2 * scores * (num_points(spec.head_dim) + num_points(spec.head_dim_v))
        case Resample():
            taps = sum(taps.count for taps in spec.taps if taps.count > 1)
            return 2 * taps * num_points(spec.kept + spec.outputs)
        case TopK():
            comparisons = spec.length + spec.count * (hint(spec.count) - 1).bit_length()
            return _count_scalar_operations(spec) + num_points(spec.rows) * comparisons
        case Scan():
            return _count_scalar_operations(spec) + num_points(spec.axes)
        case Scatter():
            updates = num_points(spec.batch + spec.updates + spec.columns)
            return _count_scalar_operations(spec) + updates
        case _:
            return _count_scalar_operations(spec)


def _count_scalar_operations(spec: KernelSpec) -> int:
    nodes = scalar.walk(spec.roots)
    computed = (
        node for node in nodes if isinstance(node, Apply) and node.type is node.args[0].type
    )
    reduced = (
        num_points(node.vars) * num_points(node.axes) for node in nodes if isinstance(node, Reduce)
    )
    points = _count_points(spec)
    counts = Counter(num_points(node.vars) for node in computed)
    return sum(k * minimum(count, points) for count, k in counts.items()) + sum(reduced)


def count_bytes(spec: KernelSpec, length_of: Callable[[Any], int]) -> int:
    """Count the bytes moved, if each element is read once or written once."""
    if isinstance(spec, Scatter) and updates_in_place(spec):  # It moves only its updates.
        offset = flatten(spec.batch + spec.updates + spec.columns)
        stores = tuple(replace(store, offset=offset) for store in spec.stores)
        spec = replace(spec, stores=stores, targets=(), initial=spec.update)
    gathers = {node.axis: node for node in scalar.walk(spec.roots) if isinstance(node, At)}
    accesses = [(x, x.type) for x in scalar.find_loads(spec.roots)]
    accesses += [(store, store.value.type) for store in spec.stores]
    points, reached = _count_points(spec), dict[tuple[Any, int], list[tuple[Expr, int]]]()
    for x, dtype in accesses:
        count = minimum(points, _count_reached(x.offset.vars, x.predicate, gathers))
        reached.setdefault((x.buffer, dtype.bytes), []).append((x.offset, count))
    return sum(
        size * minimum(_count_distinct(each), length_of(buffer))
        for (buffer, size), each in reached.items()
    )


def _count_reached(axes: frozenset[Var], predicate: Predicate, gathers: Mapping[Var, At]) -> int:
    """Count the positions at which an access is made, of the axes that its offset depends on.

    A gather reaches one row for each of its indices, or else its whole table. A check leaves only
    a share, as it does for each part of a concat.
    """
    shares = [_measure_passing_share(check) for check in predicate if check.index.vars <= axes]
    passing, whole = (math.prod(share[i] for share in shares) for i in range(2))
    count = -(-num_points(axes) * passing // whole)
    if not (gathered := axes & gathers.keys()):
        return count
    indexed = (axes - gathered).union(*(gathers[axis].position.vars for axis in gathered))
    others = {axis: node for axis, node in gathers.items() if axis not in gathered}
    return minimum(count, _count_reached(indexed, predicate, others))


def _measure_passing_share(check: RangeCheck) -> tuple[int, int]:
    """Return how many values of its index's range a check lets through, and how many there are."""
    low, high = check.index.bounds
    return maximum(0, minimum(high + 1, check.limit) - maximum(low, 0)), high + 1 - low


def _count_distinct(reached: list[tuple[Expr, int]]) -> int:
    """Accesses with the same steps from the same start, as a softmax has, count once."""
    by_count = sorted(reached, key=lambda pair: measure_magnitude(pair[1]))
    patterns = {
        (x.constant, *sorted((k for _, k in x.terms), key=measure_magnitude)): count
        for x, count in by_count
    }
    lows, highs = zip(*(x.bounds for x, _ in reached))
    span = reduce(maximum, highs) - maximum(reduce(minimum, lows), 0) + 1
    return minimum(sum(patterns.values()), span)


def _count_points(spec: KernelSpec) -> int:
    """Return the most elements that one access can reach."""
    if isinstance(spec, Resample):
        return num_points(spec.kept + spec.outputs) * math.prod(taps.count for taps in spec.taps)
    axes = set(spec.axes)
    reductions = scalar.find_reductions(spec.roots)
    counts = (num_points(r.vars & axes) * num_points(r.axes) for r in reductions)
    return reduce(maximum, counts, num_points(axes))

"""The least that a kernel must do: what a roofline is drawn from."""

import math
from collections.abc import Callable
from typing import Any

from mixr.algebra import scalar
from mixr.algebra.forms import Attention, Contract, Form, Resample
from mixr.algebra.index import Expr, volume
from mixr.algebra.scalar import Apply, Reduce


def operations(form: Form) -> int:
    """Two for each multiply-add of a product or a filter. Elsewhere, one for each op."""
    match form:
        case Contract():
            return 2 * volume(form.axes)
        case Attention():
            scores = volume(form.batch + form.rows + form.keys)
            return 2 * scores * (volume(form.depth) + volume(form.columns))
        case Resample():
            taps = sum(taps.count for taps in form.taps if taps.count > 1)
            return 2 * taps * volume(form.kept + form.outputs)
    nodes = scalar.walk(form.roots)
    computed = (
        node for node in nodes if isinstance(node, Apply) and node.type is node.args[0].type
    )
    reduced = (volume(node.vars) * volume(node.axes) for node in nodes if isinstance(node, Reduce))
    return sum(min(volume(node.vars), _points(form)) for node in computed) + sum(reduced)


def bytes_moved(form: Form, length_of: Callable[[Any], int]) -> int:
    """With each element that it uses read once, and each that it makes written once."""
    accesses = [(x.buffer, x.offset, x.type) for x in scalar.loads(form.roots)]
    accesses += [(s.buffer, s.offset, s.value.type) for s in form.stores]
    offsets: dict[tuple[Any, int], list[Expr]] = {}
    for buffer, offset, dtype in accesses:
        offsets.setdefault((buffer, dtype.bytes), []).append(offset)
    return sum(
        size * min(_elements(each, _points(form)), length_of(buffer))
        for (buffer, size), each in offsets.items()
    )


def _elements(offsets: list[Expr], points: int) -> int:
    """Accesses with the same steps from the same start, as a softmax has, count once."""
    patterns = {
        (x.constant, *(k for _, k in x.terms)): min(volume(x.vars), points) for x in offsets
    }
    low, high = min(x.bounds[0] for x in offsets), max(x.bounds[1] for x in offsets)
    return min(sum(patterns.values()), high - max(low, 0) + 1)


def _points(form: Form) -> int:
    """The most elements that one access can reach. A gather reaches one for each, not its table."""
    if isinstance(form, Resample):
        return volume(form.kept + form.outputs) * math.prod(taps.count for taps in form.taps)
    axes = set(form.axes)
    reductions = scalar.reductions(form.roots)
    return max([volume(axes), *(volume(r.vars & axes) * volume(r.axes) for r in reductions)])

"""This module emits the loops over a box, and deals with their remainders.

A loop that ends at the edge of a matrix has a trip count that is known only at run time. Where the
last vector would overhang, it is shifted back if the work may be repeated, and else it is masked. So
13 elements in vectors of 8 are elements 0 to 7, and then 5 to 12. A symbolic length may be less than
one vector, so its accesses keep their bounds checks, and branch to a mask only in that case.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mixr.algebra import scalar, sizes
from mixr.algebra.hints import find_upper_bound, hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var
from mixr.algebra.scalar import Apply, Scalar
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.blocking import AxisGroup, BoxPosition, Span

MAX_SERIAL_SUM = 128
"""A float sum of more terms than this is made from partial sums, for accuracy."""
LONGEST_CASCADE = 1 << 19
"""A sum of any length has enough levels of partial sums for so many iterations."""
SHORT_VECTOR = 4
"""A run of symbolic length that is shorter than its usual vector tries vectors of this length."""
LONG_LATENCY_OPS = {"math.exp", "math.log", "math.tanh", "math.erf", "math.roundeven"}


def choose_interleave(roots: Sequence[Scalar]) -> int:
    """Choose how many vectors to compute side by side. A long chain of arithmetic waits on itself."""
    ops = (node.op for node in scalar.walk(roots) if isinstance(node, Apply))
    return 2 if LONG_LATENCY_OPS.isdisjoint(ops) else 4


def assume_below(b: Builder, position: Expr, limit: int) -> Expr:
    """Tell the simplifier that a scalar is below a limit, which the loops around it guarantee."""
    if RangeCheck(position, limit).always:
        return position
    return b.bind_variable(b.index(position), limit)


def clamp_below(b: Builder, position: Expr, limit: int) -> Expr:
    """Return min(position, limit - 1), so that a row that overhangs repeats the last real one."""
    if not position.terms:
        return ZERO + sizes.minimum(position.constant, limit - 1)
    if RangeCheck(position, limit).always:
        return position
    return b.bind_variable(b.index(position).min(limit - 1), limit)


def clamp_to_count(b: Builder, position: Expr, count: Value | int, max_count: int) -> Expr:
    """Do as `clamp_below`, with a limit from 1 to `max_count` that may be known only at run time."""
    if not isinstance(count, Value):
        return clamp_below(b, position, count)
    return b.bind_variable(b.index(position).min(count - 1), max_count)


def divide_rounding_up(b: Builder, count: Value, divisor: int) -> Value:
    return b.apply("arith.divui", count + (divisor - 1), divisor)


@contextmanager
def loop_in_steps(
    b: Builder, count: Value | int, max_count: int, step: int = 1, state: Sequence[IterArg] = ()
) -> Iterator[Expr]:
    """Loop over as many steps as cover `count`, which is from 1 to `max_count`. Yield their numbers."""
    if isinstance(count, Value) and sizes.is_at_most(max_count, step):
        count = max_count
    if not isinstance(count, Value):
        with b.loop(ceil_div(count, step), state) as i:
            yield i
        return
    steps = count if step == 1 else divide_rounding_up(b, count, step)
    with b.for_range(b.index(ZERO), steps, 1, state) as i:
        yield b.bind_variable(i, ceil_div(max_count, step))


@contextmanager
def loop_over_span(
    b: Builder, span: Span, step: int = 1, state: Sequence[IterArg] = ()
) -> Iterator[Expr]:
    """Loop over as many steps as cover the part of a span that is in bounds. Yield their numbers."""
    count = span.count_in_bounds(b)
    if isinstance(count, Value) and span.unused.terms and sizes.is_at_most(span.size, step):
        with b.if_then(count > 0, state):
            yield ZERO
        return
    with loop_in_steps(b, count, span.size, step, state) as i:
        yield i


def cover_with_vectors(
    b: Builder, positions: range, lane: Var, emit: Callable[[Expr], None], unit: int = 1
) -> None:
    """Call `emit` in a loop of vectors over a range, and once more for a last one that is shifted back.

    A vector is like `lane`, or shorter. Its length is `unit` times a power of two, so each lane's
    position modulo `unit` is known at compile time.
    """
    length, width = len(positions), 1
    if length >= unit and lane.extent > 1:
        width = unit * previous_power_of_two(min(ceil_div(lane.extent, unit), length // unit))
    if length:
        with b.loop(length // width) as i:
            emit(i * width + RegisterAxis(lane.name, width).expr + positions.start)
    if length % width:
        last = unit * next_power_of_two(ceil_div(length % width, unit))
        emit(RegisterAxis(lane.name, last).expr + (positions.stop - last))


def cover_symbolic_run(
    b: Builder, run: Span, lane: Var, emit: Callable[[Expr], None], unit: int = 1
) -> None:
    """Do as `cover_with_vectors`, for a span of units whose count is not static, and may be 0 or less.

    It emits a loop for each of a few widths, and the widest that fits is the one that runs. `emit` is
    given positions in the span's group, which are then known to be in bounds.
    """
    widest = 1
    if lane.extent > 1:
        typical = max(hint(run.size), 2 * SHORT_VECTOR)
        widest = previous_power_of_two(min(ceil_div(lane.extent, unit), typical))
    widths = list(dict.fromkeys([widest, min(widest, SHORT_VECTOR), 1]))
    length = run.count or b.index(ZERO + run.size)
    for wider, width in zip([None, *widths], widths):
        steps = (length >= width).select(divide_rounding_up(b, length, width), 0)
        if wider:
            steps = (length < wider).select(steps, 0)
        with b.for_range(b.index(ZERO), steps) as i:
            first = b.index(run.start) + (i if width == 1 else (i * width).min(length - width))
            start = b.bind_variable(first, run.extent - width + 1) * unit
            emit(start + RegisterAxis(lane.name, width * unit).expr)


def _has_one_short_span(span: Span, width: int) -> bool:
    """Tell whether whole vectors cover each span of a group but the last, which is not the first."""
    is_plain = not span.is_symbolic and span.unused == ZERO and bool(span.start.terms)
    return is_plain and span.size % width == 0 and span.size < span.extent


@contextmanager
def loop_over_box(
    b: Builder,
    box: Sequence[Span],
    vector_widths: Mapping[AxisGroup, int],
    point: Point,
    may_overlap: Collection[AxisGroup] = (),
    may_leave_box: bool = False,
) -> Iterator[tuple[BoxPosition, Point]]:
    """Emit a loop nest over the part of a box that is in bounds, with vectors along some groups.

    It yields the position in the box, and the point. In a group that `may_overlap`, the last vector
    is shifted back to end where the span does, so it needs no mask. With `may_leave_box`, that vector
    may start before the box does.
    """
    at: dict[AxisGroup, Expr] = {}
    with ExitStack() as loops:
        for number, span in enumerate(box):
            width, count = vector_widths.get(span.group, 1), span.count_in_bounds(b)
            lane = RegisterAxis(f"z{number}", width).expr
            # The vector begins at `first` in the span, which is `start` in the group.
            first = loops.enter_context(loop_in_steps(b, count, span.size, width)) * width
            shifts_last = span.has_remainder(width) and span.group in may_overlap
            if shifts_last and may_leave_box and _has_one_short_span(span, width):
                # That span is shifted back as a whole, so that each trip of the loop is the same.
                origin = b.index(span.start) - ((count * -1) & (width - 1))
                start = b.bind_variable(origin + b.index(first), span.extent - width + 1)
                first = start - span.start
            elif shifts_last and may_leave_box and sizes.is_at_most(width, span.extent):
                shifted = b.index(span.start) + b.index(first).min(count - width)
                start = b.bind_variable(shifted.max(0), span.extent - width + 1)
                first = start - span.start
            elif shifts_last and span.min_count >= width:
                first = b.bind_variable(b.index(first).min(count - width), span.size - width + 1)
                start = assume_below(b, span.start + first, span.extent - width + 1)
            elif shifts_last and may_leave_box and span.is_symbolic:
                shifted = b.index(span.start) + b.index(first).min(count - width)
                start = b.bind_variable(shifted.max(0), span.extent)
                first = start - span.start
            else:
                if shifts_last and span.is_symbolic:
                    shifted = b.index(first).min(count - width).max(0)
                    first = b.bind_variable(shifted, sizes.maximum(span.size - width, 0) + 1)
                start = span.start + first
                if width == 1:
                    start = assume_below(b, start, span.extent)
                if in_span := _check_span_end(b, span, first + lane, width):
                    point = replace(point, limits=(*point.limits, (span.group, in_span)))
            at[span.group] = first + lane
            point = point.along(span.group, start + lane)
        yield at, point


def _check_span_end(b: Builder, span: Span, position: Expr, width: int) -> RangeCheck | None:
    """Return the check that keeps a vector out of the next span of its group, if it needs one."""
    if span.count is not None:
        if span.start.alignment % width == 0:
            return None
        return RangeCheck(b.bind_variable(span.count - 1, span.size) - position, span.size)
    if width == 1 and span.is_symbolic:
        return None
    return None if sizes.is_at_most(span.extent, span.size) else RangeCheck(position, span.size)


@contextmanager
def loop_to_reduce(
    b: Builder,
    count: int,
    combiner: str,
    accs: Sequence[IterArg],
    terms_per_iteration: int = 1,
    max_count: int | None = None,
) -> Iterator[Expr]:
    """Loop over [0, count), to combine terms into accumulators.

    A long float sum becomes a cascade of short ones, so that its rounding error grows slowly. Its
    depth suits `max_count`, which by default is the most that `count` can be.
    """
    max_count = max_count or find_upper_bound(count) or (LONGEST_CASCADE if count != 0 else 0)
    terms_per_iteration = find_upper_bound(terms_per_iteration) or MAX_SERIAL_SUM
    if combiner != "arith.addf" or max_count * terms_per_iteration <= MAX_SERIAL_SUM:
        with b.loop(count, accs) as i:
            yield i
        return
    chunk_size = max(1, MAX_SERIAL_SUM // 2 // terms_per_iteration)
    chunks, max_chunks = ceil_div(count, chunk_size), ceil_div(max_count, chunk_size)
    with loop_to_reduce(b, chunks, combiner, accs, 1, max_chunks) as chunk:
        earlier_sums = [acc.value for acc in accs]
        for acc in accs:
            acc.value = b.constant(acc.value.dtype, 0, acc.value.axes)
        span = Span((Var("i", count),), chunk_size, chunk * chunk_size)
        with loop_over_span(b, span, 1, accs) as i:
            yield assume_below(b, span.start + i, count)
        for acc, earlier in zip(accs, earlier_sums):
            acc.value += earlier

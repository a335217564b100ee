"""Launches merge a symbolic number of sorted runs, by finding the rank of each key.

Merges in pairs would take a number of launches that depends on the length. Here a key counts the keys
before it in each other run, by binary search, and so one launch merges any number of runs. Its work
grows with that number, so an earlier launch merges them in groups.
"""

from mixr.algebra import sizes
from mixr.algebra.hints import find_upper_bound
from mixr.algebra.index import ZERO, Expr, num_points
from mixr.dtypes import f64, i64
from mixr.schedules.builder import Builder, IterArg, Value
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.merge_path import MapLauncher, SortedRuns
from mixr.schedules.common.sort_keys import KeyFormat, Keys, key_axis

RUNS_IN_GROUP = 16


def count_bits(b: Builder, size: int) -> Expr:
    """Return the bit length of a size, which is not negative. That of a symbolic one is its exponent."""
    if not sizes.is_symbolic(size):
        return ZERO + size.bit_length()
    exponent = b.constant(i64, size).to(f64).bitcast(i64) >> 52
    return b.bind_variable((exponent - 1022).max(0).to(b.index_type), 64)


def merge_by_rank(
    launches: Launches, launch_map: MapLauncher, format: KeyFormat, runs: SortedRuns, at_once: int
) -> None:
    """Add the launches, the last of which runs the epilogue. A thread searches `at_once` runs."""
    spec, span = format.spec, RUNS_IN_GROUP * runs.run
    shape, most = (num_points(spec.rows), spec.length), find_upper_bound(spec.length)
    if most is None or most > span:
        merged = SortedRuns.allocate(launches, format, span, runs.total)
        with launch_map(shape) as (evaluator, (row, place)):
            start = place // span * span
            stop = evaluator.b.index(start + span).min(spec.length)
            key, rank = _find_rank(evaluator, runs, row, place, start, stop, at_once)
            rank = evaluator.b.bind_variable(rank, span)
            merged.bind(evaluator).store(key, row * runs.total + start + rank)
        runs = merged
    with launch_map(shape) as (evaluator, (row, place)):
        stop = evaluator.b.index(ZERO + spec.length)
        key, rank = _find_rank(evaluator, runs, row, place, ZERO, stop, at_once)
        rank = evaluator.b.bind_variable(rank, spec.length)
        format.store_results(evaluator, Point().along(spec.rows, row), rank, key)


def _find_rank(
    evaluator: Evaluator,
    runs: SortedRuns,
    row: Expr,
    place: Expr,
    start: Expr,
    stop: Value,
    at_once: int,
) -> tuple[Keys, Value]:
    """Return the key at a place, and how many come before it in the runs from `start` to `stop`."""
    b, array, dtype, own = evaluator.b, runs.bind(evaluator), stop.dtype, key_axis(at_once)
    b.require_room(dtype, runs.total + at_once * runs.run)
    key = array.load(row * runs.total + place)
    own_start, rank = (
        b.index(place // runs.run * runs.run, dtype),
        IterArg(b.index(place % runs.run, dtype)),
    )
    with b.for_range(b.index(start, dtype), stop, at_once * runs.run, [rank]) as first:
        begin = first + b.index(own.expr * runs.run, dtype)
        length = begin.equals(own_start).select(0, (stop - begin).max(0).min(runs.run))
        with b.if_then((length > 0).reduce("arith.ori", [own]), [rank]):
            found, steps = IterArg(b.constant(dtype, 0, [own])), runs.run.bit_length()
            with b.loop(steps, [found]) as step:
                probe = (
                    found.value + (b.constant(dtype, 1 << steps - 1) >> b.index(step, dtype))
                ).min(length)
                position = b.bind_variable((begin + probe - 1).min(stop - 1).max(0), runs.total)
                is_before = array.load(row * runs.total + position, at_once) < key
                found.value = is_before.select(probe, found.value)
            rank.value += found.value.reduce("arith.addi", [own])
    return key, rank.value

"""Launches merge the sorted runs of a top-k in pairs, by merge path, until each row has one.

A thread makes a few adjacent keys of a merged run. A binary search finds how many of the keys
before those come from each of the two runs. The thread reads on from there in both, and keeps the
lesser half. So threads share nothing, and a merge stops at the k keys that are wanted.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, num_points
from mixr.schedules.builder import IterArg, Value, ceil_div, round_up
from mixr.schedules.common.bitonic import BitonicNetwork
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.sort_keys import KeyArray, KeyFormat, Keys, bound_count, key_axis

MapLauncher = Callable[
    [tuple[int, ...]], AbstractContextManager[tuple[Evaluator, tuple[Expr, ...]]]
]
"""It adds a launch whose body runs once for each position in a shape, in any order."""


@dataclass(frozen=True)
class SortedRuns:
    """Each row has `total` keys in the workspace, in sorted runs of `run`. The last may be short."""

    buffers: tuple[SSAValue, ...]
    run: int
    total: int

    @staticmethod
    def allocate(
        launches: Launches, format: KeyFormat, run: int, total: int, spare: int = 0
    ) -> SortedRuns:
        """A merge of `spare` keys at a time may read so many past the last row."""
        count = num_points(format.spec.rows) * total + spare
        return SortedRuns(tuple(launches.allocate(x, count) for x in format.types), run, total)

    def bind(self, evaluator: Evaluator) -> KeyArray:
        return KeyArray(evaluator.memory, tuple(map(evaluator.b.argument, self.buffers)))


def merge_runs(
    launches: Launches, launch_map: MapLauncher, format: KeyFormat, runs: SortedRuns, size: int
) -> None:
    """Add the launches, the last of which runs the epilogue. A thread makes `size` keys."""
    spec, own = format.spec, key_axis(size).expr
    rows, wanted = num_points(spec.rows), round_up(bound_count(spec) or spec.count, size)
    while runs.total > 2 * runs.run:
        run, (pairs, rest) = min(2 * runs.run, wanted), divmod(runs.total, 2 * runs.run)
        merged = SortedRuns.allocate(launches, format, run, pairs * run + min(rest, run), size)
        with launch_map((rows, merged.total // size)) as (evaluator, (row, piece)):
            pair, before = piece // (run // size), piece % (run // size) * size
            keys = _merge_piece(evaluator, format, runs, row, pair, before, size)
            merged.bind(evaluator).store(keys, row * merged.total + piece * size + own)
        runs = merged
    with launch_map((rows, ceil_div(spec.count, size))) as (evaluator, (row, piece)):
        keys = _merge_piece(evaluator, format, runs, row, Expr(), piece * size, size)
        format.store_results(evaluator, Point().along(spec.rows, row), piece * size + own, keys)


def _merge_piece(
    evaluator: Evaluator,
    format: KeyFormat,
    runs: SortedRuns,
    row: Expr,
    pair: Expr,
    before: Expr,
    size: int,
) -> Keys:
    """Return `size` keys of the merge of a pair of runs, which come after `before` others."""
    b, array, own = evaluator.b, runs.bind(evaluator), key_axis(size).expr
    dtype, start = b.type_for(2 * runs.total), pair * (2 * runs.run)

    def load(position: Value, count: int = 1) -> Keys:
        first = row * runs.total + start + b.bind_variable(position, 2 * runs.run + 1)
        return array.load(first + key_axis(count).expr, count)

    # Positions count from the start of the pair. The second run is from `middle` to `end`.
    end = b.index(runs.total - start, dtype).min(2 * runs.run)
    middle, diagonal = end.min(runs.run), b.index(before, dtype)
    low, high = IterArg((diagonal - (end - middle)).max(0)), IterArg(diagonal.min(middle))
    with b.loop(runs.run.bit_length(), [low, high]):
        probe = (low.value + high.value) >> 1
        is_taken = (low.value < high.value) & (load(probe) < load(middle + diagonal - probe - 1))
        low.value, high.value = (
            is_taken.select(probe + 1, low.value),
            is_taken.select(high.value, probe),
        )

    def read_run(first: Value, stop: Value) -> Keys:
        is_past = b.index(own, dtype) >= stop - first
        return load(first, size).replace_if(is_past, format.make_padding(b, size))

    left, right = read_run(low.value, middle), read_run(middle + diagonal - low.value, end)
    return BitonicNetwork(b).keep_least(left, right, size)

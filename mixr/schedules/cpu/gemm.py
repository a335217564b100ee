"""A contraction on a CPU. A task makes one block of the result, a block of depth at a time.

The block of the right operand stays in the second cache, and a tile's rows of the left one in the
first. So the tiles go along the columns, and each strip of them is stored as soon as it is whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra.index import ZERO, Expr, RangeCheck, delinearize, num_points, simplify_predicate
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type, dtype_of, length_of
from mixr.schedules.builder import Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.cpu.access import LINE_BYTES, Core
from mixr.schedules.cpu.boxes import Blocks, Span, clamped, known_below, point_in, steps
from mixr.schedules.cpu.problem import Problem
from mixr.schedules.cpu.repair import Rows, repair_rows
from mixr.schedules.cpu.staging import (
    Local,
    Panels,
    Patch,
    Right,
    Totals,
    in_memory_order,
    in_place,
)
from mixr.schedules.cpu.tiles import Tile
from mixr.schedules.cpu.windows import image_of


@dataclass(frozen=True)
class Blocking:
    problem: Problem
    tile: Tile
    rows: Blocks
    columns: Blocks
    depth: Blocks

    @property
    def tasks(self) -> int:
        return num_points(self.problem.spec.batch) * self.rows.count * self.columns.count

    def task(self, number: Expr) -> tuple[Expr, Expr, Expr]:
        """Its batch, and its blocks of rows and columns. Neighbours share the larger operand."""
        spec, counts = self.problem.spec, [self.rows.count, self.columns.count]
        order = 1 if num_points(spec.m) >= num_points(spec.n) else -1
        batch, *blocks = delinearize(number, [num_points(spec.batch), *counts[::order]])
        return batch, *blocks[::order]  # pyright: ignore[reportReturnType]


def prefetcher(
    panels: Panels, tile: Tile, following: Expr, strips: int, count: int, strip: Expr, panel: Expr
) -> Callable[[Local, int], None]:
    """Fetch the `following` block of `count` panels, a little in each trip of each strip's tiles."""
    length, share = math.prod(span.size for span in panels.depth), ceil_div(tile.width, strips)
    size = dtype_of(panels.memory.type).bytes

    def ahead(at: Local, steps: int) -> None:
        first = following + ((strip * count + panel) * length + panels.position(at)) * share
        for offset in range(0, steps * share, LINE_BYTES // size):
            panels.core.memory.prefetch(panels.memory, first + offset)

    return ahead


def contract(blocking: Blocking) -> Scheduled:
    kernel = _Kernel(blocking)
    with kernel.b.parallel(blocking.tasks) as task:
        kernel.task(task)
    if kernel.weights is None:
        return Scheduled(kernel.b, blocking.tasks)
    preparations = [_packing(blocking, kernel.weights.result)]
    return Scheduled(kernel.b, blocking.tasks, 1, [kernel.weights], preparations=preparations)


def _rounded(blocking: Blocking, depth: Sequence[Span]) -> list[Span]:
    """With room for whole steps of a dot instruction."""
    size = round_up(depth[-1].size, blocking.tile.factors.together)
    return [*depth[:-1], replace(depth[-1], size=size)]


def _panels(
    core: Core, blocking: Blocking, memory: SSAValue, block: Expr, depth: Sequence[Span]
) -> Panels:
    problem, tile, depth = blocking.problem, blocking.tile, _rounded(blocking, depth)
    if not problem.is_prepared and tile.factors.together == 1:
        depth = in_memory_order(depth, problem.right)
    start, width = block * _block_elements(blocking), tile.width
    if problem.has_few_rows:  # Memory gives several streams faster than it gives one.
        width = math.gcd(width, max(tile.lanes, LINE_BYTES // 4))
    return Panels(core, memory, start, depth, width, tile.factors.together)


def _block_elements(blocking: Blocking) -> int:
    depth = _rounded(blocking, blocking.depth.box(ZERO))
    return math.prod(span.size for span in depth) * blocking.columns.size


def _packing(blocking: Blocking, weights: SSAValue) -> Scheduled:
    spec, core = blocking.problem.spec, Core(blocking.problem.cpu)
    shape = [num_points(spec.batch), blocking.columns.count, blocking.depth.count]
    with core.b.parallel(math.prod(shape)) as block:
        batch, j, k = delinearize(block, shape)
        panels = _panels(core, blocking, core.b.argument(weights), block, blocking.depth.box(k))
        point = Point().along(spec.batch, batch)
        panels.pack(blocking.problem.right, point, *blocking.columns.box(j))
    return Scheduled(core.b, math.prod(shape))


class _Kernel:
    def __init__(self, blocking: Blocking):
        problem = self.problem = blocking.problem
        self.blocking, self.spec, self.tile = blocking, problem.spec, blocking.tile
        self.core = Core(problem.cpu)
        self.b, self.weights = self.core.b, None
        if problem.is_prepared:
            blocks = num_points(self.spec.batch) * blocking.columns.count * blocking.depth.count
            type = buffer_type(problem.right.type, blocks * _block_elements(blocking))
            self.weights = host.AllocOp(type, constant=True)

    def task(self, number: Expr) -> None:
        b, blocking, tile, epilogue = self.b, self.blocking, self.tile, self.problem.epilogue
        batch, i, j = blocking.task(number)
        point = Point().along(self.spec.batch, batch)
        rows, (columns,) = blocking.rows.box(i), blocking.columns.box(j)
        sizes, size = blocking.rows.sizes, blocking.rows.size
        # Of the rows that overhang, only those at the end of the block can be skipped.
        outermost = next((n for n, span in enumerate(rows) if span.size > 1), 0)
        used = rows[outermost].count(b) * math.prod(sizes[outermost + 1 :])
        keeps_block = blocking.depth.count > 1 or not epilogue.goes_by_row
        totals = Totals(
            self.core, self.spec.accumulator, size if keeps_block else tile.rows, columns.size
        )

        row_point = partial(point_in, point, rows)
        repair = partial(repair_rows, self.core, self.spec.terms, totals, columns, tile.lanes)

        with b.loop(blocking.depth.count) as k:
            depth = blocking.depth.box(k)
            is_last = b.test_predicate(
                simplify_predicate([RangeCheck(blocking.depth.count - 1 - k, 1)])
            )
            left = self._left(point, rows, depth, columns)
            right, ahead = self._right(number, k, point, depth, columns)
            surplus = self._surplus(depth, columns, right)
            with steps(b, used, size, tile.rows) as strip:
                held = [clamped(b, strip * tile.rows + r, size) for r in range(tile.rows)]
                first = strip * tile.rows if keeps_block else ZERO
                readers = [left(delinearize(row, sizes)) for row in held]
                with steps(b, columns.count(b), columns.size, tile.width) as panel:
                    if epilogue.goes_by_row and not self.problem.has_few_rows:
                        with b.if_then(is_last):
                            for row in held:
                                start = columns.start + panel * tile.width
                                epilogue.prefetch(self.core, row_point(row), start, tile.width)
                    sums = tile.multiply(
                        b,
                        depth,
                        panel,
                        lambda r, at, z: readers[r](at, z),
                        right,
                        ahead(strip, panel),
                    )
                    if surplus:
                        extras = [surplus.load(ZERO, column) for column in tile.columns(panel)]
                        sums = [[x - extra for x, extra in zip(row, extras)] for row in sums]
                    totals.add(first, tile.columns(panel), sums, k)
                if epilogue.goes_by_row:
                    left_over = (b.index(strip * -tile.rows) + used).min(tile.rows)

                    def place(r: Expr) -> Point:
                        return row_point(known_below(b, strip * tile.rows + r, size))

                    with b.if_then(is_last):
                        repair(Rows(self.spec.m, first, left_over, tile.rows, place))
                        with steps(b, left_over, tile.rows) as r:
                            epilogue.row(self.core, place(r), columns, first + r, totals.load)
        if not epilogue.goes_by_row:
            repair(Rows(self.spec.m, ZERO, used, size, row_point))
            epilogue.block(self.core, point, rows, columns, totals.load)

    def _left(
        self, point: Point, rows: list[Span], depth: list[Span], columns: Span
    ) -> Callable[[Sequence[Expr]], Callable[[Local, Expr], Value]]:
        """For a row of the block, what reads its factors by depth and column."""
        b, core, problem = self.b, self.core, self.problem

        def unstaged(row: Sequence[Expr]) -> Callable[[Local, Expr], Value]:
            here = point
            for span, local in zip(rows, row):
                here = here.along(span.group, clamped(b, span.start + local, span.extent))

            def read(at: Local, _: Expr) -> Value:
                deep = here
                for span in depth:
                    deep = deep.along(span.group, span.start + at[span.group])
                return core.value(self.spec.lhs, Point(deep.at))

            return read

        if problem.reads_left_in_place:
            return unstaged
        spans = {span.group: span for span in rows + _rounded(self.blocking, depth) if span.group}
        tap_counts = {w: spans[w.tap,].size for w in problem.windows}
        for window in problem.windows:
            spans[window.pixel,] = window.patch(spans.pop((window.row,)), spans.pop((window.tap,)))
        image, box = image_of(self.spec.lhs, problem.windows), list(spans.values())
        if problem.windows:
            box = in_memory_order(box, image)
        if self.tile.factors.together > 1:
            box.sort(key=lambda span: span.group == depth[-1].group)
        box += [columns] * problem.is_depthwise
        patch = Patch.of(core, self.tile.factors.left(image), point, box)

        def staged(row: Sequence[Expr]) -> Callable[[Local, Expr], Value]:
            def read(deep: Local, column: Expr) -> Value:
                at = {**dict(zip(self.blocking.rows.groups, row)), **deep, columns.group: column}
                for w, taps in tap_counts.items():
                    at[w.pixel,] = w.position(at[w.row,], at[w.tap,], taps)
                key = patch.memory, *(at[group] for group in patch.groups)
                return b.memoize(key, lambda: patch[at])

            return read

        return staged

    def _right(
        self, task: Expr, k: Expr, point: Point, depth: list[Span], columns: Span
    ) -> tuple[Right, Callable[[Expr, Expr], Callable[[Local, int], None]]]:
        """What reads its factors, and for a strip and a panel, what fetches later ones."""
        b, core, blocking, problem = self.b, self.core, self.blocking, self.problem

        def nothing(strip: Expr, panel: Expr) -> Callable[[Local, int], None]:
            return lambda at, count: None

        if problem.reads_right_in_place:
            return in_place(core, problem.right, point, depth, columns), nothing
        if self.weights is None:
            scratch = b.allocate_scratch(problem.right.type, _block_elements(blocking))
            panels = _panels(core, blocking, scratch, ZERO, depth)
            panels.pack(problem.right, point, columns)
            return panels.load, nothing

        def first_block(task: Expr) -> Expr:
            batch, _, j = blocking.task(task)
            return (batch * blocking.columns.count + j) * blocking.depth.count

        memory, block = b.argument(self.weights.result), first_block(task) + k
        panels = _panels(core, blocking, memory, block, depth)
        stays = length_of(memory.type) * problem.right.type.bytes <= problem.cpu.cache_bytes // 4
        if stays or problem.has_few_rows:
            return panels.load, nothing
        within = b.index(k) < blocking.depth.count - 1
        following = within.select(b.index(block + 1), b.index(first_block(task + 1)))
        start = b.bind_variable(following, length_of(memory.type)) * _block_elements(blocking)
        strips, count = (
            ceil_div(blocking.rows.size, self.tile.rows),
            columns.size // self.tile.width,
        )
        return panels.load, partial(prefetcher, panels, self.tile, start, strips, count)

    def _surplus(self, depth: list[Span], columns: Span, right: Right) -> Totals | None:
        b, tile = self.b, self.tile
        if not tile.factors.shifted:
            return None
        surplus = Totals(self.core, self.spec.accumulator, 1, columns.size)
        with steps(b, columns.count(b), columns.size, tile.width) as panel:
            surplus.add(ZERO, tile.columns(panel), [tile.surplus(b, depth, panel, right)], ZERO)
        return surplus

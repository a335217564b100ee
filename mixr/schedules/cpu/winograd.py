"""A 3x3 convolution by constant weights with fewer multiplications: Winograd's F(m x m, 3 x 3).

Each tile of m x m results is a product of polynomials, evaluated at 0, at infinity and at some
pairs of points. That is (m + 2)^2 small matrix products over the channels, in place of 9 m^2. The
transforms add rounding errors of about 1e-6.

They would also spread an infinity or a NaN over its tile. So a task that meets one is done again
as a plain sum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from mixr.algebra.index import ZERO, Expr, delinearize, num_points
from mixr.algebra.scalar import cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import f32, f64
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.space import Candidate
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Blocks, Span, block_size, flat, point_in, steps
from mixr.schedules.cpu.gemm import Blocking, prefetcher
from mixr.schedules.cpu.gemm_space import COPY, Estimate, column_blocks, makespan
from mixr.schedules.cpu.problem import Problem
from mixr.schedules.cpu.repair import Rows, repair_rows
from mixr.schedules.cpu.staging import Panels, Patch, Totals
from mixr.schedules.cpu.tiles import Tile
from mixr.schedules.cpu.windows import image_of
from mixr.schedules.cpu.winograd_transforms import from_pixels, from_taps, to_results, transform

POINTS = {2: (1.0,), 4: (0.625, 1.5)}
"""By m, each with its negative. Those for 4 give a third of the error that 1 and 2 do."""
LEAST_CHANNELS = 16
MEMORY_CYCLES = 0.9
"""For a weight from main memory."""


def estimates(problem: Problem, across: int) -> Iterator[Estimate]:
    spec, cpu, windows = problem.spec, problem.cpu, problem.windows
    if (
        [(w.tap.extent, w.stride, w.dilation) for w in windows] != [(3, 1, 1)] * 2
        or problem.rows[-2:] != [(w.row,) for w in windows]
        or len(problem.depth) != 3
        or spec.accumulator is not f32
        or not problem.is_prepared
        or problem.is_depthwise
        or problem.spec.count_combined(spec.m) > 1
        or min(channels := num_points(spec.k) // 9, num_points(spec.n)) < LEAST_CHANNELS
    ):
        return
    depth, lanes = Blocks.fit(problem.depth, 9 * channels), cpu.vector_bytes // 4
    for m in POINTS:
        area, width = (m + 2) ** 2, num_points(spec.n)
        for rows in dict.fromkeys(_boxes(problem, m, n) for n in (6, 8, 12, 16, 24, 32, 48, 64)):
            count = rows.size // m**2
            tile = Tile.choices(cpu, problem.factors, count, width)[0]
            for columns in column_blocks(problem, tile, [32, 64, 128, 256]):
                blocking = Blocking(problem, tile, rows, columns, depth)
                visits = ceil_div(count, tile.rows) * (columns.size // tile.width)
                product = tile.cycles(count, columns.size) * channels + visits * 35
                weights = area * channels * width * f32.bytes
                fetch = MEMORY_CYCLES if weights > 2 * cpu.cache_bytes else COPY
                less, more = sorted((product, fetch * channels * columns.size))
                task = area * (more + 0.3 * less)
                task += count * (channels + columns.size) * (4.5 * area / lanes + 2 * COPY * m * m)
                held = f32.bytes * (count * area + rows.size) * (channels + columns.size)
                task *= 1 + 0.1 * max(0, held / cpu.cache_bytes - 0.6)
                task *= max(1, 4 * f32.bytes * channels * columns.size / cpu.cache_bytes) ** 0.5
                knobs = {"block_m": rows.size, "block_n": columns.size, "block_k": depth.size}
                knobs |= {"mr": tile.rows, "nr": tile.width, "vectorize_m": across, "winograd": m}
                cycles = makespan(task * blocking.tasks, blocking.tasks, cpu.threads)
                yield cycles, Candidate(knobs, partial(_winograd, blocking, m))


def _boxes(problem: Problem, m: int, tiles: int) -> Blocks:
    """Of about so many whole tiles."""
    sizes: list[int] = []
    for group in reversed(problem.rows):
        unit = m if len(sizes) < 2 else 1
        length = ceil_div(num_points(group), unit)
        sizes.insert(0, unit * block_size(length, max(tiles, 1)))
        tiles //= length
    return Blocks(tuple(problem.rows), tuple(sizes))


def _winograd(blocking: Blocking, m: int) -> Scheduled:
    kernel = _Kernel(blocking, m)
    with kernel.b.parallel(blocking.tasks) as task:
        kernel.task(task)
    preparations = [kernel.transforming()]
    return Scheduled(kernel.b, blocking.tasks, 1, [kernel.weights], preparations=preparations)


class _Kernel:
    def __init__(self, blocking: Blocking, m: int):
        problem = self.problem = blocking.problem
        self.blocking, self.spec, self.m, self.points = blocking, problem.spec, m, POINTS[m]
        self.core = Core(problem.cpu)
        self.b, self.side, self.area = self.core.b, m + 2, (m + 2) ** 2
        (group,) = (group for group in problem.depth if group not in problem.taps)
        self.channels = Span(group, num_points(group))
        self.block_elements = self.channels.size * blocking.columns.size
        self.blocks = num_points(self.spec.batch) * blocking.columns.count * self.area
        type = buffer_type(f32, self.blocks * self.block_elements)
        self.weights = host.AllocOp(type, constant=True)
        self.grid = [*blocking.rows.sizes[:-2], *(n // m for n in blocking.rows.sizes[-2:])]
        self.lane = RegisterAxis("z", problem.cpu.vector_bytes // 4)

    def _panels(self, core: Core, block: Expr) -> Panels:
        memory, start = core.b.argument(self.weights.result), block * self.block_elements
        return Panels(core, memory, start, [self.channels], self.blocking.tile.width)

    def _weight(self, core: Core, point: Point, taps: Sequence[Expr]) -> Value:
        for window, tap in zip(self.problem.windows, taps):
            point = point.along([window.tap], tap)
        return core.padded(cast(self.spec.rhs, f32), point, point.inside)

    def transforming(self) -> Scheduled:
        """The weights' transform, which is made in f64."""
        core, blocks = Core(self.problem.cpu), self.blocking.columns
        b, lane = core.b, RegisterAxis("z", min(4, self.blocking.tile.lanes))
        shape = [num_points(self.spec.batch), blocks.count, self.channels.size]
        with b.parallel(math.prod(shape)) as task, b.loop(blocks.size // lane.extent) as chunk:
            (batch, j, channel), column = delinearize(task, shape), chunk * lane.extent + lane.expr
            point = Point().along(self.spec.batch, batch).along(self.channels.group, channel)
            point = point.along(self.spec.n, j * blocks.size + column)

            def write(y: Expr, x: Expr, value: Value) -> None:
                block = (batch * blocks.count + j) * self.area + y * self.side + x
                self._panels(core, block).store(channel, column, value.to(f32))

            def read(y: Expr, x: Expr) -> Value:
                return self._weight(core, point, (y, x)).to(f64).broadcast([lane])

            transform(core, partial(from_taps, self.points), 3, self.side, read, write)
        return Scheduled(b, math.prod(shape))

    def task(self, number: Expr) -> None:
        b, core, blocking, problem = self.b, self.core, self.blocking, self.problem
        batch, i, j = blocking.task(number)
        point = Point().along(self.spec.batch, batch)
        rows, (columns,) = blocking.rows.box(i), blocking.columns.box(j)
        pixels = [w.patch(span, Span((w.tap,), 3)) for w, span in zip(problem.windows, rows[-2:])]
        channels = replace(self.channels, size=round_up(self.channels.size, self.lane.extent))
        image = cast(image_of(self.spec.lhs, problem.windows), f32)
        patch = Patch.of(core, image, point, [*rows[:-2], *pixels, channels])

        count = math.prod(self.grid)
        outermost = next((n for n, size in enumerate(self.grid) if size > 1), 0)
        used, unit = rows[outermost].count(b), rows[outermost].size // self.grid[outermost]
        used = (
            ceil_div(used, unit)
            if isinstance(used, int)
            else b.apply("arith.divui", used + (unit - 1), unit)
        )
        used *= math.prod(self.grid[outermost + 1 :])
        inputs = Totals(core, f32, count * self.area, channels.size)
        products = Totals(core, f32, (count + blocking.tile.rows) * self.area, columns.size)
        totals = Totals(core, f32, blocking.rows.size, columns.size)

        def places(tile: Expr, y: Expr, x: Expr) -> list[Expr]:
            *outer, down, across = delinearize(tile, self.grid)
            return [*outer, down * self.m + y, across * self.m + x]

        with steps(b, used, count) as tile, b.loop(channels.size // self.lane.extent) as chunk:
            channel = chunk * self.lane.extent + self.lane.expr
            transform(
                core,
                partial(from_pixels, self.points),
                self.side,
                self.side,
                lambda y, x: patch[dict(zip(patch.groups, [*places(tile, y, x), channel]))],
                lambda y, x, value: inputs.store(
                    tile * self.area + y * self.side + x, channel, value
                ),
            )
        self._multiply(number, inputs, products, used, columns)

        # Zero times anything that is not finite is NaN.
        probe = IterArg(b.constant(f32, 0, [self.lane]))
        with (
            steps(b, used, count, 1, [probe]) as tile,
            steps(b, columns.count(b), columns.size, self.lane.extent, [probe]) as chunk,
        ):
            column = chunk * self.lane.extent + self.lane.expr
            probe.value += transform(
                core,
                partial(to_results, self.points),
                self.side,
                self.m,
                lambda y, x: products.load(tile * self.area + y * self.side + x, column),
                lambda y, x, value: totals.store(flat(rows, places(tile, y, x)), column, value),
            )
        with b.if_then(probe.value.reduce("arith.addf", [self.lane]).equals(0) ^ 1):
            self._plain(point, patch, totals, columns)
            size = blocking.rows.size
            block = Rows(self.spec.m, ZERO, size, size, partial(point_in, point, rows))
            repair_rows(core, self.spec.terms, totals, columns, self.lane.extent, block)
        problem.epilogue.block(core, point, rows, columns, totals.load)

    def _multiply(
        self, task: Expr, inputs: Totals, products: Totals, used: Value | int, columns: Span
    ) -> None:
        b, blocking, tile, count = self.b, self.blocking, self.blocking.tile, math.prod(self.grid)

        def first_block(task: Expr) -> Expr:
            batch, _, j = blocking.task(task)
            return (batch * blocking.columns.count + j) * self.area

        with b.loop(self.area) as place, steps(b, used, count, tile.rows) as strip:
            block, last = first_block(task) + place, b.index(ZERO) + used - 1
            panels, within = self._panels(self.core, block), b.index(place) < self.area - 1
            following = within.select(b.index(block + 1), b.index(first_block(task + 1)))
            start = b.bind_variable(following, 2 * self.blocks) * self.block_elements
            first = b.index(strip * tile.rows)
            held = [b.bind_variable((first + r).min(last), count) for r in range(tile.rows)]
            with steps(b, columns.count(b), columns.size, tile.width) as panel:
                share = ceil_div(count, tile.rows), columns.size // tile.width, strip, panel
                sums = tile.multiply(
                    b,
                    [self.channels],
                    panel,
                    lambda r, at, _: inputs.load(
                        held[r] * self.area + place, at[self.channels.group]
                    ),
                    panels.load,
                    prefetcher(panels, tile, start, *share),
                )
                for r, row in enumerate(sums):
                    for column, value in zip(tile.columns(panel), row):
                        products.store((strip * tile.rows + r) * self.area + place, column, value)

    def _plain(self, point: Point, patch: Patch, totals: Totals, columns: Span) -> None:
        b, lane, rows = self.b, self.lane, self.blocking.rows
        with steps(b, columns.count(b), columns.size, lane.extent) as chunk:
            column = chunk * lane.extent + lane.expr
            point = point.along(columns.group, columns.start + column)
            with b.loop(rows.size) as row:
                totals.store(row, column, b.constant(f32, 0))
            with b.loop(9 * self.channels.size) as k:
                channel, y, x = delinearize(k, [self.channels.size, 3, 3])
                weight = self._weight(self.core, point.along(self.channels.group, channel), (y, x))
                with b.loop(rows.size) as row:
                    *outer, down, across = delinearize(row, rows.sizes)
                    pixel = patch[dict(zip(patch.groups, [*outer, down + y, across + x, channel]))]
                    totals.store(row, column, pixel.fma(weight, totals.load(row, column)))

"""Attention on a CPU. A task makes one block of the result, a block of keys at a time.

The block's keys and values stay in the second cache. Scores are made, weighed and used for one
register tile of rows at a time, so they never leave the first.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.ir import Operation

from mixr.algebra.index import ZERO, Expr, Var, delinearize, linearize, num_points, packed_strides
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar, cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import i32, i64
from mixr.schedules.builder import (
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
    round_up,
)
from mixr.schedules.common import elementary, softmax
from mixr.schedules.common.evaluate import Point, Scheduled
from mixr.schedules.common.masks import visible_blocks
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.cpu.access import Core
from mixr.schedules.cpu.boxes import Span, block_size, clamped, is_even, steps, sweep
from mixr.schedules.cpu.factors import Factors
from mixr.schedules.cpu.gemm_space import COPY, DEPTHS, TRANSPOSE, makespan, part_sizes
from mixr.schedules.cpu.repair import Rows, repair_rows
from mixr.schedules.cpu.staging import (
    Local,
    Panels,
    Patch,
    Right,
    Totals,
    distance,
    in_place,
    is_constant,
)
from mixr.schedules.cpu.tiles import UNROLL, Tile
from mixr.targets import Cpu

MOST_COLUMNS = 512


def attention(spec: Attention, cpu: Cpu) -> Iterator[Candidate]:
    # Boxes tell groups apart by their axes, so an empty one gets an axis of its own.
    spec = replace(spec, **{g: (Var(g, 1),) for g in spec.GROUPS if not getattr(spec, g)})
    rows, keys, columns = (
        num_points(spec.seq_q),
        num_points(spec.seq_kv),
        num_points(spec.head_dim_v),
    )
    depth, wide = num_points(spec.head_dim), Factors(spec.accumulator, spec.accumulator)
    factors = Factors.of(cpu, spec.qk_type, spec.query, spec.key)
    firsts, seconds = Tile.choices(cpu, factors, rows, keys), Tile.choices(cpu, wide, rows, columns)
    first, second = min(
        ((a, b) for a in firsts for b in seconds if a.rows % b.rows == 0 or a is firsts[0]),
        key=lambda pair: (
            pair[0].cycles(rows, keys) * depth
            + pair[1].cycles(pair[0].rows, columns) * ceil_div(rows, pair[0].rows) * keys
        ),
    )
    others = num_points(spec.batch) * ceil_div(columns, MOST_COLUMNS)

    def cycles(height: int) -> float:
        tasks = others * ceil_div(rows, height)
        each = (
            height * (depth + columns) * 2 / cpu.vector_bytes + TRANSPOSE * depth + COPY * columns
        )
        return makespan(tasks * each * keys, tasks, cpu.threads)

    most = max(first.rows, cpu.cache_bytes // depth)  # A task holds all of its queries.
    sizes = part_sizes(rows, [min(n, most) for n in (24, 48, 96, 192, 384)], cpu.threads)
    fitting = cpu.cache_bytes // (10 * (depth + min(columns, MOST_COLUMNS)))
    return enumerate_candidates(
        partial(_attention, spec, cpu, first, second),
        block_m=sorted((block_size(rows, n, first.rows) for n in sizes), key=cycles),
        block_n=(
            block_size(keys, max(n, 1), first.width) for n in (min(fitting, 512), 128, 64, 256)
        ),
    )


def _attention(
    spec: Attention, cpu: Cpu, first: Tile, second: Tile, block_m: int, block_n: int
) -> Scheduled:
    kernel = _Kernel(spec, Core(cpu), first, second, block_m, block_n)
    shape = [
        num_points(spec.batch),
        ceil_div(num_points(spec.seq_q), block_m),
        kernel.column_blocks,
    ]
    with kernel.b.parallel(math.prod(shape)) as task:
        kernel.task(*delinearize(task, shape))
    return Scheduled(
        kernel.b, math.prod(shape), 1, kernel.host_ops, preparations=kernel.preparations
    )


class _Kernel:
    def __init__(
        self, spec: Attention, core: Core, first: Tile, second: Tile, rows: int, keys: int
    ):
        self.spec, self.core, self.b, self.first, self.second = spec, core, core.b, first, second
        self.height, self.block, wide = rows, keys, spec.accumulator
        self.width = block_size(num_points(spec.head_dim_v), MOST_COLUMNS, second.width)
        self.column_blocks = ceil_div(num_points(spec.head_dim_v), self.width)
        lanes = core.cpu.vector_bytes // wide.bytes
        self.run = RegisterAxis("z", min(4 * lanes, max(2, next_power_of_two(keys))))
        self.products = Totals(core, spec.qk_type, first.rows, keys + self.run.extent)
        self.weights = Totals(core, wide, first.rows, keys + self.run.extent)
        self.totals = Totals(core, wide, rows, self.width)
        self.maxima, self.sums = (Totals(core, wide, 0, rows) for _ in range(2))
        self.rescales = Totals(core, wide, 0, first.rows)
        self.host_ops: list[Operation] = []
        self.preparations: list[Scheduled] = []

    def task(self, batch: Expr, i: Expr, j: Expr) -> None:
        b, core, spec, first, second = self.b, self.core, self.spec, self.first, self.second
        point, wide = Point().along(spec.batch, batch), spec.accumulator
        rows = Span(spec.seq_q, self.height, i * self.height)
        columns = Span(spec.head_dim_v, self.width, j * self.width)
        depth = Span(spec.head_dim, round_up(num_points(spec.head_dim), first.factors.together))
        queries = Patch.of(core, first.factors.left(spec.query), point, [rows, depth])
        with b.loop(rows.size) as row:
            self.maxima.store(ZERO, row, b.constant(wide, -math.inf if spec.softmax else 0))
            self.sums.store(ZERO, row, b.constant(wide, 0))
            with b.loop(self.width // second.width) as panel:
                for column in second.columns(panel):
                    self.totals.store(row, column, b.constant(wide, 0))

        with self._key_blocks(i) as k:
            keys = Span(spec.seq_kv, self.block, k * self.block)
            key = self._right(spec.key, first, batch, (depth, ZERO), (keys, k))
            value = self._right(spec.value, second, batch, (keys, k), (columns, j))
            with steps(b, rows.count(b), rows.size, first.rows) as strip:
                top = strip * first.rows
                self._score(lambda r, at: queries[{rows.group: top + r, **at}], key, depth, keys)
                self._repair(point, rows, top, keys)
                self._weigh(point, rows, top, keys)
                self._accumulate(value, top, keys, columns)
        self._store(point, rows, columns)

    def _right(self, operand: Scalar, tile: Tile, batch: Expr, *sides: tuple[Span, Expr]) -> Right:
        """`sides` has the span of the depth and of the columns, each with its block's number."""
        (depth, _), (columns, _) = sides
        operand, point = cast(operand, tile.factors.dtype), Point().along(self.spec.batch, batch)
        size, layout = depth.size * columns.size, (tile.width, tile.factors.together)
        if is_constant(operand):
            shape = [1 if operand.vars.isdisjoint(self.spec.batch) else num_points(self.spec.batch)]
            shape += [ceil_div(span.extent, span.size) for span, _ in sides]
            type = buffer_type(operand.type, math.prod(shape) * size)
            self.host_ops.append(weights := host.AllocOp(type, constant=True))
            core = Core(self.core.cpu)
            with core.b.parallel(math.prod(shape)) as block:
                its_batch, *numbers = delinearize(block, shape)
                deep, wide = (replace(s, start=n * s.size) for (s, _), n in zip(sides, numbers))
                panels = Panels(
                    core, core.b.argument(weights.result), block * size, [deep], *layout
                )
                panels.pack(operand, Point().along(self.spec.batch, its_batch), wide)
            self.preparations.append(Scheduled(core.b, math.prod(shape)))
            block = linearize([batch % shape[0], *(n for _, n in sides)], packed_strides(shape))
            memory = self.b.argument(weights.result)
            return Panels(self.core, memory, block * size, [depth], *layout).load
        if self.height <= tile.rows and distance(operand, columns.group) == 1:
            return in_place(self.core, operand, point, [depth], columns)
        panels = Panels(
            self.core, self.b.allocate_scratch(operand.type, size), ZERO, [depth], *layout
        )
        panels.pack(operand, point, columns)
        return panels.load

    @contextmanager
    def _key_blocks(self, i: Expr) -> Iterator[Expr]:
        """Those that no mask hides from a block of rows."""
        b, count = self.b, ceil_div(num_points(self.spec.seq_kv), self.block)
        if (visible := visible_blocks(self.spec, self.height, self.block)) is None:
            with b.loop(count) as k:
                yield k
            return
        last, trips = visible.spans[:, 0], visible.spans[:, 3]
        table = host.ConstantOp.of(np.stack([last + 1 - trips, last + 1], 1).astype(np.int64), i64)
        self.host_ops.append(table)
        start, stop = (self.core.memory.load(b.argument(table.result), i * 2 + n) for n in (0, 1))
        with b.for_range(start, stop) as k:
            yield b.bind_variable(k, count)

    def _score(
        self, query: Callable[[int, Local], Value], packed: Right, depth: Span, keys: Span
    ) -> None:
        b, tile = self.b, self.first
        size = block_size(
            depth.size, DEPTHS[0] * tile.factors.together, UNROLL * tile.factors.together
        )
        with (
            b.loop(ceil_div(depth.size, size)) as k,
            steps(b, keys.count(b), keys.size, tile.width) as panel,
        ):
            part = replace(depth, size=min(size, depth.size), start=k * size)

            def whole(at: Local) -> Local:
                return {depth.group: part.start + at[depth.group]}

            def key(at: Local, column: Expr) -> Value:
                return packed(whole(at), column)

            sums = tile.multiply(b, [part], panel, lambda r, at, _: query(r, whole(at)), key)
            if tile.factors.shifted:
                surplus = tile.surplus(b, [part], panel, key)
                sums = [[value - extra for value, extra in zip(row, surplus)] for row in sums]
            self.products.add(ZERO, tile.columns(panel), sums, k)

    def _repair(self, point: Point, rows: Span, top: Expr, keys: Span) -> None:
        def place(r: Expr) -> Point:
            return point.along(rows.group, rows.start + top + r)

        strip = Rows(rows.group, ZERO, self.first.rows, self.first.rows, place)
        repair_rows(self.core, self.spec.terms, self.products, keys, self.first.lanes, strip)

    def _weigh(self, point: Point, rows: Span, top: Expr, keys: Span) -> None:
        """Turn a strip's products into weights, and find how to rescale what earlier keys gave."""
        b, spec, run, count = self.b, self.spec, self.run, keys.count(self.b)
        wide, hidden = spec.accumulator, -math.inf if spec.softmax else 0
        lane = RegisterAxis("z", min(run.extent, self.core.cpu.vector_bytes // wide.bytes))
        parts = RegisterAxis("y", run.extent // lane.extent)
        run_at = parts.expr * lane.extent + lane.expr
        shifts = Totals(self.core, wide, 0, self.first.rows)

        with b.loop(self.first.rows) as r:
            here = point.along(spec.seq_q, clamped(b, rows.start + top + r, rows.extent))
            greatest = IterArg(b.constant(wide, hidden, [parts, lane]))
            with steps(b, count, keys.size, run.extent, [greatest]) as chunk:
                key, first_key = chunk * run.extent + run_at, chunk * run.extent
                given: dict[Scalar, Value] = {spec.qk: self.products.load(r, key)}
                score = self.core.value(
                    spec.score, here.along(spec.seq_kv, keys.start + key), given
                )
                score = IterArg(score.broadcast([parts, lane]))
                if keys.size % run.extent or keys.least % run.extent:
                    left = (b.index(first_key * -1) + count).to(i32)
                    with b.if_then(left < run.extent, [score]):
                        score.value = (b.index(run_at, i32) < left).select(score.value, hidden)
                self.weights.store(r, key, score.value)
                greatest.value = _greater(score.value, greatest.value)
            if not spec.softmax:
                return
            before = self.maxima.load(ZERO, top + r)
            maximum = _greater(greatest.value.reduce(_greater, [parts, lane]), before)
            self.maxima.store(ZERO, top + r, maximum)
            shifts.store(ZERO, r, shift := softmax.shift_for(maximum))
            self.rescales.store(ZERO, r, before - shift)

        exp = partial(elementary.exp_to_one, flush=True)
        strip = RegisterAxis("z", next_power_of_two(self.first.rows))
        self.rescales.store(ZERO, strip.expr, exp(self.rescales.load(ZERO, strip.expr)))
        with b.loop(self.first.rows) as r:
            shift, added = shifts.load(ZERO, r), IterArg(b.constant(wide, 0, [lane]))
            with steps(b, count, keys.size, run.extent, [added]) as chunk:
                key = chunk * run.extent + run_at
                self.weights.store(r, key, weight := exp(self.weights.load(r, key) - shift))
                added.value += weight.reduce("arith.addf", [parts])
            earlier, rescale = self.sums.load(ZERO, top + r), self.rescales.load(ZERO, r)
            self.sums.store(
                ZERO, top + r, earlier.fma(rescale, added.value.reduce("arith.addf", [lane]))
            )

    def _accumulate(self, values: Right, top: Expr, keys: Span, columns: Span) -> None:
        b, tile, height = self.b, self.second, self.first.rows
        with (
            b.loop(ceil_div(height, tile.rows)) as part,
            steps(b, columns.count(b), columns.size, tile.width) as panel,
        ):
            held = [clamped(b, part * tile.rows + r, height) for r in range(tile.rows)]
            sums = tile.multiply(
                b,
                [keys],
                panel,
                lambda r, at, _: self.weights.load(held[r], at[keys.group]),
                values,
            )
            made = []  # A row that is held twice must not be added twice.
            for r, row in zip(held, sums):
                for column, value in zip(tile.columns(panel), row):
                    earlier = self.totals.load(top + r, column)
                    rescale = self.rescales.load(ZERO, r) if self.spec.softmax else 1
                    made.append((top + r, column, earlier.fma(rescale, value)))
            for each in made:
                self.totals.store(*each)

    def _store(self, point: Point, rows: Span, columns: Span) -> None:
        b, spec = self.b, self.spec
        width = min(2 * self.second.lanes, self.width & -self.width)
        even = [spec.head_dim_v] * is_even(spec.head_dim_v, spec.indices)
        with sweep(b, [rows, columns], {spec.head_dim_v: width}, point, even) as (at, here):
            row = at[spec.seq_q]
            maximum, total = self.maxima.load(ZERO, row), self.sums.load(ZERO, row)
            given: dict[Scalar, Value] = {spec.acc: self.totals.load(row, at[spec.head_dim_v])}
            if spec.softmax:
                given[spec.row_sum] = softmax.final_sum(total, maximum)
                is_number = total.equals(total) | maximum.equals(math.inf)
                given[spec.row_max] = is_number.select(maximum, math.nan)
            self.core.store(spec.stores, here, given)


def _greater(a: Value, b: Value) -> Value:
    """One instruction. It passes over a NaN in `a`, which the weights then carry into the sum."""
    return (a > b).select(a, b)

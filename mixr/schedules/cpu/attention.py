"""Attention on a CPU. A task makes one block of the result, a block of keys at a time."""

import math
from collections.abc import Iterator
from functools import partial

from mixr.algebra.forms import Attention
from mixr.algebra.index import ZERO, Bound, Expr, delinearize, guards, volume
from mixr.algebra.scalar import Scalar
from mixr.dtypes import i64
from mixr.schedules import softmax
from mixr.schedules.builder import Builder, Cell, Element, Value, ceil_div
from mixr.schedules.cpu.blocks import PACK, Matrix, RegisterTile, block_size, multiply_blocks
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.space import Candidate, varied
from mixr.targets import Cpu


def attention(form: Attention, cpu: Cpu) -> Iterator[Candidate]:
    rows, keys = volume(form.rows), volume(form.keys)
    tile = RegisterTile.of(cpu, form.product_type, rows, keys)
    return varied(
        partial(_attention, form, cpu, tile),
        rows=(block_size(rows, n, PACK) for n in (128, 64, 32, 256)),
        keys=(block_size(keys, n, tile.columns) for n in (128, 64, 256, 512)),
    )


def _attention(
    form: Attention, cpu: Cpu, first_tile: RegisterTile, rows: int, keys: int
) -> Scheduled:
    b, wide, height, block = Builder(i64), form.accumulator, rows, keys
    evaluator = Evaluator(b, cpu.vector_bytes)
    rows, keys, columns = volume(form.rows), volume(form.keys), volume(form.columns)
    second_tile = RegisterTile.of(cpu, wide, rows, columns)
    width = block_size(columns, 512, second_tile.columns)
    shape = [volume(form.batch), ceil_div(rows, height), ceil_div(columns, width)]
    tasks, used_rows = math.prod(shape), min(height, rows)

    products = Matrix.new(evaluator, form.product_type, height, block)
    weights = Matrix.new(evaluator, wide, height, block)
    values = Matrix.new(evaluator, wide, block, width, second_tile.columns)
    total = Matrix.new(evaluator, wide, height, width)
    maxima, sums = (Matrix.new(evaluator, wide, height, 1) for _ in range(2))
    along_keys = Element("z", min(first_tile.columns, 2 * PACK))
    along_columns = Element("z", min(second_tile.columns, 2 * PACK))
    exp = softmax.exponential(narrow=form.value.type.bits < 32)

    def weigh(row: Expr, point: Point, first_key: Expr) -> None:
        """Turn one row of products into weights, and rescale what earlier keys gave."""
        top = Cell(b.constant(wide, -math.inf, [along_keys]))
        with b.loop(block // along_keys.extent, [top]) as chunk:
            key = chunk * along_keys.extent + along_keys.expr
            given: dict[Scalar, Value] = {form.product: products[row, key]}
            score = evaluator.value(form.score, point.along(form.keys, first_key + key), given)
            if overhang := guards([Bound(first_key + key, keys)]):
                score = b.holds(overhang).choose(score, -math.inf if form.softmax else 0)
            weights[row, key] = score
            top.value = top.value.at_least(score)
        if not form.softmax:
            return

        before = maxima[row, ZERO]
        maximum = maxima[row, ZERO] = top.value.fold("arith.maximumf", [along_keys]).at_least(
            before
        )
        shift, added = softmax.shift_for(maximum), Cell(b.constant(wide, 0, [along_keys]))
        with b.loop(block // along_keys.extent, [added]) as chunk:
            key = chunk * along_keys.extent + along_keys.expr
            weight = weights[row, key] = exp(weights[row, key] - shift)
            added.value += weight
        rescale = exp(before - shift)
        sums[row, ZERO] = sums[row, ZERO].fma(rescale, added.value.fold("arith.addf", [along_keys]))
        with b.loop(width // along_columns.extent) as chunk:
            total[row, chunk * along_columns.extent + along_columns.expr] *= rescale

    with b.parallel(tasks) as task:
        batch, i, j = delinearize(task, shape)
        point = Point().along(form.batch, batch)
        for matrix, start in (total, 0), (weights, 0), (sums, 0), (maxima, -math.inf):
            matrix.fill(start)

        with b.loop(ceil_div(keys, block)) as k:
            starts = (form.rows, i * height), (form.keys, k * block)
            multiply_blocks(
                products, first_tile, (form.query, form.key), point, *starts, form.depth
            )
            with b.loop(used_rows) as row:
                weigh(row, point.along(form.rows, i * height + row), k * block)
            values.pack(form.value, point, (form.keys, k * block), (form.columns, j * width))
            second_tile.multiply(weights, values, total, used_rows)

        with b.loop(used_rows) as row:
            maximum = maxima[row, ZERO]
            given: dict[Scalar, Value] = {form.maximum: maximum}
            given[form.sum] = softmax.final_sum(sums[row, ZERO], maximum)
            with b.loop(width // along_columns.extent) as chunk:
                column = chunk * along_columns.extent + along_columns.expr
                here = point.along(form.rows, i * height + row).along(
                    form.columns, j * width + column
                )
                evaluator.store(form.stores, here, given | {form.total: total[row, column]})
    return Scheduled(b, tasks)

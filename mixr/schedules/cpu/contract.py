"""A contraction on a CPU. A task makes one block of the result."""

from collections.abc import Iterator
from functools import partial

from mixr.algebra.forms import Contract, Store, step
from mixr.algebra.index import Bound, delinearize, volume
from mixr.dtypes import i64
from mixr.schedules.builder import Builder, Element, Value, ceil_div
from mixr.schedules.cpu.blocks import DEPTH, PACK, Matrix, RegisterTile, block_size, multiply_blocks
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.space import Candidate, varied
from mixr.targets import Cpu


def contract(form: Contract, cpu: Cpu) -> Iterator[Candidate]:
    # Vectors run along the columns, so those should be the result's inner axis.
    if step(form.stores[0].offset, form.rows[-1]) == 1:
        form = form.transposed()
    rows, columns = volume(form.rows), volume(form.columns)
    tile = RegisterTile.of(cpu, form.accumulator, rows, columns)
    tall, wide = _folded_runs(form)
    return varied(
        partial(_contract, form, cpu, tile),
        rows=(block_size(rows, n, max(PACK, tall)) for n in (192, 96, 48, 384)),
        columns=(block_size(columns, n, max(tile.columns, wide)) for n in (256, 128, 64, 512)),
        depth=(block_size(volume(form.depth), n, PACK) for n in (DEPTH, 128, 512)),
    )


def _folded_runs(form: Contract) -> list[int]:
    """The most rows, and the most columns, that a store combines."""
    return [
        max(volume(set(form.folded(store)) & set(side)) for store in form.stores)
        for side in (form.rows, form.columns)
    ]


def _contract(
    form: Contract, cpu: Cpu, tile: RegisterTile, rows: int, columns: int, depth: int
) -> Scheduled:
    b, height, width, (tall, wide) = Builder(i64), rows, columns, _folded_runs(form)
    evaluator = Evaluator(b, cpu.vector_bytes)
    rows, columns = volume(form.rows), volume(form.columns)
    shape = [volume(form.batch), ceil_div(rows, height), ceil_div(columns, width)]
    tasks = shape[0] * shape[1] * shape[2]

    total = Matrix.new(evaluator, form.accumulator, height, width)
    with b.parallel(tasks) as task:
        batch, i, j = delinearize(task, shape)
        point = Point().along(form.batch, batch)
        starts = (form.rows, i * height), (form.columns, j * width)
        multiply_blocks(total, tile, (form.lhs, form.rhs), point, *starts, form.depth, depth)

        down, run = Element("y", tall), Element("z", max(wide, min(tile.columns, 2 * PACK)))
        with b.loop(min(height, rows) // tall) as line, b.loop(width // run.extent) as chunk:
            row, column = line * tall + down.expr, chunk * run.extent + run.expr

            def combine(store: Store, value: Value) -> tuple[Value, Bound]:
                folded = form.folded(store)
                position = down.expr if folded[-1] in form.rows else run.expr
                value, undo = value.fold_runs(store.combiner or "", position, volume(folded))
                return value.take(undo), Bound(position % volume(folded), 1)

            here = point.along(form.rows, i * height + row)
            here = here.along(form.columns, j * width + column)
            evaluator.store(form.stores, here, {form.total: total[row, column]}, combine)
    return Scheduled(b, tasks)

"""A contraction on a CPU. A task makes one block of the result."""

from mixr.algebra.forms import Contract, Store, step
from mixr.algebra.index import Bound, delinearize, volume
from mixr.dtypes import i64
from mixr.schedules.builder import Builder, Element, Value, ceil_div
from mixr.schedules.cpu.blocks import PACK, Matrix, RegisterTile, block_size, multiply_blocks
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.targets import Cpu


def contract(form: Contract, cpu: Cpu) -> Scheduled:
    # Vectors run along the columns, so those should be the result's inner axis.
    if step(form.stores[0].offset, form.rows[-1]) == 1:
        form = form.transposed()
    b = Builder(i64)
    evaluator = Evaluator(b, cpu.vector_bytes)
    rows, columns = volume(form.rows), volume(form.columns)
    tile = RegisterTile.of(cpu, form.accumulator, rows, columns)
    tall, wide = (
        max(volume(set(form.folded(store)) & set(side)) for store in form.stores)
        for side in (form.rows, form.columns)
    )
    height = block_size(rows, 192, max(PACK, tall))
    width = block_size(columns, 256, max(tile.columns, wide))
    shape = [volume(form.batch), ceil_div(rows, height), ceil_div(columns, width)]
    tasks = shape[0] * shape[1] * shape[2]

    total = Matrix.new(evaluator, form.accumulator, height, width)
    with b.parallel(tasks) as task:
        batch, i, j = delinearize(task, shape)
        point = Point().along(form.batch, batch)
        starts = (form.rows, i * height), (form.columns, j * width)
        multiply_blocks(total, tile, (form.lhs, form.rhs), point, *starts, form.depth)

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

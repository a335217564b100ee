"""A contraction on a CPU. A task makes one block of the result."""

from mixr.algebra.forms import Contract, step
from mixr.algebra.index import delinearize, volume
from mixr.dtypes import i64
from mixr.schedules.builder import Builder, Element, ceil_div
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
    height, width = block_size(rows, 192, PACK), block_size(columns, 256, tile.columns)
    shape = [volume(form.batch), ceil_div(rows, height), ceil_div(columns, width)]
    tasks = shape[0] * shape[1] * shape[2]

    total = Matrix.new(evaluator, form.accumulator, height, width)
    with b.parallel(tasks) as task:
        batch, i, j = delinearize(task, shape)
        point = Point().along(form.batch, batch)
        starts = (form.rows, i * height), (form.columns, j * width)
        multiply_blocks(total, tile, (form.lhs, form.rhs), point, *starts, form.depth)

        run = Element("z", min(tile.columns, 2 * PACK))
        with b.loop(min(height, rows)) as row, b.loop(width // run.extent) as chunk:
            column = chunk * run.extent + run.expr
            here = point.along(form.rows, i * height + row).along(form.columns, j * width + column)
            evaluator.store(form.stores, here, {form.total: total[row, column]})
    return Scheduled(b, tasks)

"""Cache-sized blocks of a matrix product: packed operands, and a register-tiled inner loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra.forms import is_inner
from mixr.algebra.index import Bound, Expr, Var, guards, volume
from mixr.algebra.scalar import Scalar, cast
from mixr.dtypes import DType
from mixr.schedules.builder import Cell, Element, Value, ceil_div, power_of_two, round_up
from mixr.schedules.evaluate import Evaluator, Point
from mixr.targets import Cpu

PACK = 8
"""Packing moves tiles with sides of this many elements, so block sizes are multiples of it."""
DEPTH = 256


def block_size(length: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks that cover a length."""
    return round_up(ceil_div(length, ceil_div(length, round_up(most, multiple))), multiple)


@dataclass(frozen=True)
class Matrix:
    """A block in scratch memory, in panels that are `panel` columns wide."""

    evaluator: Evaluator
    memory: SSAValue
    dtype: DType
    rows: int
    columns: int
    panel: int

    @staticmethod
    def new(
        evaluator: Evaluator, dtype: DType, rows: int, columns: int, panel: int = 0
    ) -> "Matrix":
        memory = evaluator.b.scratch(dtype, rows * columns)
        return Matrix(evaluator, memory, dtype, rows, columns, panel or columns)

    def _offset(self, row: Expr, column: Expr) -> Expr:
        return (column // self.panel * self.rows + row) * self.panel + column % self.panel

    def __getitem__(self, at: tuple[Expr, Expr]) -> Value:
        return self.evaluator.memory.load(self.memory, self._offset(*at))

    def __setitem__(self, at: tuple[Expr, Expr], value: Value) -> None:
        self.evaluator.memory.store(value, self.memory, self._offset(*at))

    def fill(self, value: float) -> None:
        b, run = self.evaluator.b, Element("z", PACK)
        with b.loop(self.rows * self.columns // PACK) as chunk:
            offset = chunk * PACK + run.expr
            self.evaluator.memory.store(b.constant(self.dtype, value), self.memory, offset)

    def pack(
        self,
        operand: Scalar,
        point: Point,
        rows: tuple[Sequence[Var], Expr],
        columns: tuple[Sequence[Var], Expr],
    ) -> None:
        """Copy in the block of an operand from these positions on, with zeros past its ends."""
        b, (row_axes, first_row), (column_axes, first_column) = self.evaluator.b, rows, columns
        transposes = is_inner(operand, row_axes) and not is_inner(operand, column_axes)
        down = Element("y", PACK if transposes else 1)
        run = Element("z", PACK if transposes or self.panel % (2 * PACK) else 2 * PACK)
        with b.loop(self.rows // down.extent) as i, b.loop(self.columns // run.extent) as j:
            row, column = i * down.extent + down.expr, j * run.extent + run.expr
            here = point.along(row_axes, first_row + row).along(column_axes, first_column + column)
            ends = (
                Bound(first_row + row, volume(row_axes)),
                Bound(first_column + column, volume(column_axes)),
            )
            self[row, column] = self.evaluator.padded(cast(operand, self.dtype), here, guards(ends))


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    columns: int

    @staticmethod
    def of(cpu: Cpu, dtype: DType, rows: int, columns: int) -> "RegisterTile":
        """Two vectors wide, and as tall as half the registers allow."""
        wide = max(PACK, min(2 * cpu.vector_bytes // dtype.bytes, power_of_two(columns)))
        return RegisterTile(min(cpu.vector_registers // 4, power_of_two(rows)), wide)

    def multiply(self, a: Matrix, b_block: Matrix, into: Matrix, rows: int) -> None:
        """into += a * b, for the first `rows` rows."""
        b, run = a.evaluator.b, Element("z", self.columns)
        with b.loop(into.columns // self.columns) as j, b.loop(ceil_div(rows, self.rows)) as i:
            column = j * self.columns + run.expr
            held = [i * self.rows + r for r in range(self.rows)]
            sums = [Cell(b.constant(into.dtype, 0, [run])) for _ in held]
            with b.loop(a.columns, sums) as k:
                line = b_block[k, column]
                for row, cell in zip(held, sums):
                    cell.value = a[row, k].fma(line, cell.value)
            for row, cell in zip(held, sums):
                into[row, column] = into[row, column] + cell.value


def multiply_blocks(
    into: Matrix,
    tile: RegisterTile,
    operands: tuple[Scalar, Scalar],
    point: Point,
    rows: tuple[Sequence[Var], Expr],
    columns: tuple[Sequence[Var], Expr],
    depth: Sequence[Var],
    most_depth: int = DEPTH,
) -> None:
    """Set a block to the whole sum over `depth` of lhs * rhs."""
    evaluator, step = into.evaluator, block_size(volume(depth), most_depth, PACK)
    lhs = Matrix.new(evaluator, into.dtype, into.rows, step)
    rhs = Matrix.new(evaluator, into.dtype, step, into.columns, tile.columns)
    into.fill(0)
    with evaluator.b.loop(ceil_div(volume(depth), step)) as k:
        lhs.pack(operands[0], point, rows, (depth, k * step))
        rhs.pack(operands[1], point, (depth, k * step), columns)
        tile.multiply(lhs, rhs, into, min(into.rows, volume(rows[0])))

"""This module has the matrices and vectors that a task keeps in its thread's scratch memory."""

from collections.abc import Sequence

from mixr.algebra.index import ZERO, Expr
from mixr.dtypes import DType
from mixr.schedules.builder import IterArg, Value, round_up
from mixr.schedules.cpu.access import TRANSPOSE_TILE, CpuEvaluator


class ScratchMatrix:
    """This row-major matrix holds, for example, a block of C. It has room for vectors that overhang.

    Its sides are static. They are the most that a task may use.
    """

    def __init__(self, evaluator: CpuEvaluator, dtype: DType, rows: int, columns: int):
        self.b, self.memory = evaluator.b, evaluator.memory
        rows, columns = int(rows), int(columns)
        # With an odd number of cache lines to a row, a column does not crowd one set of the cache.
        self.stride = round_up(columns, 32) + 16
        self.buffer = self.b.allocate_scratch(dtype, (rows + 2 * TRANSPOSE_TILE) * self.stride)

    def load(self, row: Expr, column: Expr) -> Value:
        return self.memory.load(self.buffer, row * self.stride + column)

    def store(self, row: Expr, column: Expr, value: Value) -> None:
        self.memory.store(value, self.buffer, row * self.stride + column)

    def accumulate_tile(
        self, first_row: Expr, columns: Sequence[Expr], tile: list[list[Value]], k_block: Expr
    ) -> None:
        """Store a register tile for the first block of k, and add it for each later one.

        Summing each block of k apart keeps long sums accurate.
        """
        accs = {
            (first_row + r, column): IterArg(value)
            for r, row in enumerate(tile)
            for column, value in zip(columns, row)
        }
        if k_block.terms:
            with self.b.if_then(self.b.index(k_block) > 0, list(accs.values())):
                for (row, column), acc in accs.items():
                    acc.value += self.load(row, column)
        for (row, column), acc in accs.items():
            self.store(row, column, acc.value)


class ScratchVector:
    """This vector holds, for example, one number for each row. It has room for vectors that overhang."""

    def __init__(self, evaluator: CpuEvaluator, dtype: DType, length: int):
        self._matrix = ScratchMatrix(evaluator, dtype, 0, length)  # Its spare rows are enough.

    def load(self, position: Expr) -> Value:
        return self._matrix.load(ZERO, position)

    def store(self, position: Expr, value: Value) -> None:
        self._matrix.store(ZERO, position, value)

"""The micro-kernel: a tile of sums in registers. Left factors are broadcast, and right ones vectors."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from mixr.algebra.index import ZERO, Expr
from mixr.dtypes import i8
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
)
from mixr.schedules.cpu.boxes import Group, Span, steps
from mixr.schedules.cpu.factors import Factors
from mixr.schedules.cpu.staging import Local, Right
from mixr.targets import Cpu

UNROLL = 4
MOST_ROWS = 8
"""Each row's address takes an integer register."""


@dataclass(frozen=True)
class Tile:
    factors: Factors
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def choices(cpu: Cpu, factors: Factors, rows: int, columns: int) -> list["Tile"]:
        """Those that fit in registers, the quickest for a matrix of this size first."""
        lanes = min(
            cpu.vector_bytes // factors.accumulator.bytes, max(2, next_power_of_two(columns))
        )
        spare = 1 + (not factors.accumulator.is_float)  # For a left factor, and for a product.
        tiles = [Tile(factors, 1, 8, lanes)] * (rows == 1)
        for vectors in range(1, 5):
            most = min((cpu.vector_registers - vectors - spare) // vectors, MOST_ROWS, rows)
            tiles += [Tile(factors, n, vectors, lanes) for n in range(max(1, most - 2), most + 1)]
        return sorted(tiles, key=lambda tile: tile.cycles(rows, columns))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of depth. A core starts two loads and two multiply-adds a cycle.

        A sum takes five cycles, and the right factors stream from the second cache.
        """
        bound = max(self.rows * self.vectors / 2, (self.rows + self.vectors) / 2, 5)
        step = bound + 0.15 + 0.3 * self.vectors + 0.06 * self.rows
        return (
            ceil_div(rows, self.rows) * ceil_div(columns, self.width) * step / self.factors.together
        )

    def columns(self, panel: Expr) -> list[Expr]:
        lane = RegisterAxis("z", self.lanes).expr
        return [panel * self.width + i * self.lanes + lane for i in range(self.vectors)]

    def multiply(
        self,
        b: Builder,
        depth: Sequence[Span],
        panel: Expr,
        lhs: Callable[[int, Local, Expr], Value],
        rhs: Right,
        ahead: Callable[[Local, int], None] = lambda at, count: None,
    ) -> list[list[Value]]:
        """By row and vector, the sums over the inside of a box.

        `ahead` is called before each trip of the inner loop, with where it starts and its length.
        """
        factors, columns, (*outer, inner) = self.factors, self.columns(panel), depth
        zero = b.constant(factors.accumulator, 0, [RegisterAxis("z", self.lanes)])
        sums = [[IterArg(zero) for _ in columns] for _ in range(self.rows)]
        state, at, together = (
            [cell for row in sums for cell in row],
            dict[Group, Expr](),
            factors.together,
        )

        def trip(first: Expr, count: int) -> None:
            ahead(at | {inner.group: first}, count)
            for k in range(0, count, together):
                here = at | {inner.group: first + k + factors.step.expr}
                line = [rhs(here, column) for column in columns]
                for row, cells in enumerate(sums):
                    for cell, column, right in zip(cells, columns, line):
                        cell.value = factors.add(cell.value, lhs(row, here, column), right)

        with ExitStack() as loops:
            for span in outer:
                at[span.group] = loops.enter_context(steps(b, span.count(b), span.size, 1, state))
            _trips(b, inner, factors, state, trip)
        return [[cell.value for cell in row] for row in sums]

    def surplus(self, b: Builder, depth: Sequence[Span], panel: Expr, rhs: Right) -> list[Value]:
        """What shifting the left factors adds to each column's sum."""
        shift = b.constant(i8, -128)
        return replace(self, rows=1).multiply(b, depth, panel, lambda *_: shift, rhs)[0]


def _trips(
    b: Builder,
    span: Span,
    factors: Factors,
    state: Sequence[IterArg],
    trip: Callable[[Expr, int], None],
) -> None:
    """Cover the inside of a span with unrolled trips, each given by its start and its length."""
    # LLVM would regroup unrolled integer additions, and then run out of registers.
    unroll = UNROLL if factors.accumulator.is_float or factors.dtype is i8 else 1
    count, together, run = span.count(b), factors.together, unroll * factors.together
    if isinstance(count, int):
        looped = count // run if count >= 2 * run else 0
        if looped:
            with b.loop(looped, state) as i:
                trip(i * run, run)
        if count > looped * run:
            trip(ZERO + looped * run, count - looped * run)
        return
    looped = b.apply("arith.divui", count, run)
    if span.size >= run:
        with b.for_range(b.index(ZERO), looped, 1, state) as i:
            trip(b.bind_variable(i, span.size // run) * run, run)
    if span.size % run or span.least % run:
        last = b.apply("arith.divui", count + (together - 1), together)
        with b.for_range(looped * unroll, last, 1, state) as i:
            trip(b.bind_variable(i, ceil_div(span.size, together)) * together, together)

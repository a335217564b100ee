"""This module says which blocks of a GEMM each task takes, and where their prepacked weights lie.

A symbolic m or n is cut into even blocks at run time (`even_blocks.py`), and a symbolic k ends with a
short block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mixr.algebra.hints import hint
from mixr.algebra.index import (
    ZERO,
    Expr,
    num_points,
)
from mixr.dtypes import f32
from mixr.schedules.builder import Builder, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import CACHE_LINE_BYTES
from mixr.schedules.cpu.blocking import (
    BlockGrid,
    Span,
)
from mixr.schedules.cpu.even_blocks import (
    BoxNumbering,
    EvenGrid,
    Grid,
    find_typical_grid,
    locate_box,
    split_number,
)
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.loops import (
    assume_below,
    clamp_to_count,
    divide_rounding_up,
)
from mixr.schedules.cpu.microkernel import MicroKernel, Strip
from mixr.schedules.cpu.packing import (
    PackedPanels,
    PanelPrefetcher,
)
from mixr.support.lazy_fields import cached_property

MIN_GAPPED_K = 128
"""A gap would add too much to a shorter panel."""


@dataclass(frozen=True)
class CacheBlocking:
    """This is one choice of a GEMM's micro-kernel and of its cache blocks along m, n and k."""

    problem: CpuGemmProblem
    microkernel: MicroKernel
    m: Grid
    n: Grid
    k: BlockGrid

    def spread(self) -> "CacheBlocking":
        """Return the blocking with enough blocks of a symbolic side for all threads."""
        threads, batches = self.problem.cpu.threads, num_points(self.problem.spec.batch)
        if isinstance(self.m, EvenGrid):
            return replace(self, m=self.m.spread(threads, batches * self.n.count))
        if isinstance(self.n, EvenGrid):
            return replace(self, n=self.n.spread(threads, batches * self.m.count))
        return self

    @cached_property
    def typical(self) -> "CacheBlocking":
        """This has the static grids at the typical sizes. It serves only estimates."""
        return CacheBlocking(
            self.problem, self.microkernel, *map(find_typical_grid, (self.m, self.n, self.k))
        )

    @property
    def tasks(self) -> int:
        return num_points(self.problem.spec.batch) * self.m.count * self.n.count

    @property
    def keeps_whole_block(self) -> bool:
        """This holds if scratch memory must keep a whole block of C, and not just one strip."""
        return self.k.count != 1 or not self.problem.epilogue.goes_by_row

    @property
    def padded_block_k(self) -> int:
        return (
            math.prod(span.size for span in self.pad_k_box(self.k.locate_box(ZERO)))
            + self.panel_gap
        )

    @property
    def panel_gap(self) -> int:
        """Panels that a few rows stream side by side are kept apart by so many steps of k.

        Streams that lie a whole number of pages apart come from memory 7% slower.
        """
        problem = self.problem
        is_streamed = problem.has_few_rows or problem.shared_width
        has_gap = is_streamed and problem.prepacks_rhs and not problem.quantized
        return self.microkernel.instruction.k_pack if has_gap and self.k.size >= MIN_GAPPED_K else 0

    @property
    def panel_width(self) -> int:
        """B is packed in panels of so many columns."""
        nr, lanes = self.microkernel.nr, self.microkernel.lanes
        if self.problem.has_few_rows:  # Memory gives several streams faster than it gives one.
            nr = math.gcd(nr, max(lanes, CACHE_LINE_BYTES // f32.bytes))
        return self.problem.shared_width or nr

    @property
    def prepacked_n(self) -> tuple[int, int]:
        """Prepacked weights go by so many runs of so many columns."""
        if width := self.problem.shared_width:
            return self.problem.shared_columns // width, width
        return self.n.count, self.n.size

    def number_prepacked_run(self, batch: Expr, run: Expr, step: Expr, steps: int) -> Expr:
        """Return the number of a run of columns in one of some steps through k.

        A task's blocks follow each other. In the shared layout all runs of a step do, so that a block of
        any width is contiguous.
        """
        runs, _ = self.prepacked_n
        if self.problem.shared_width:
            return (batch * steps + step) * runs + run
        return (batch * runs + run) * steps + step

    def locate_task(self, b: Builder, task: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a task's batch and its blocks of m and n. Neighbours share the larger operand."""
        spec = self.problem.spec
        batches = num_points(spec.batch)
        if hint(num_points(spec.m)) >= hint(num_points(spec.n)):
            batch, m_block, n_block = split_number(b, task, [batches, self.m.count, self.n.count])
        else:
            batch, n_block, m_block = split_number(b, task, [batches, self.n.count, self.m.count])
        return batch, m_block, n_block

    def pad_k_box(self, k_box: Sequence[Span], unit: int = 0) -> list[Span]:
        """Round a block of k up to whole steps of a dot instruction, or whole units of levels."""
        size = round_up(k_box[-1].size, unit or self.problem.k_unit)
        return [*k_box[:-1], replace(k_box[-1], size=size)]

    def number_rhs_block(self, b: Builder, task: Expr, step: Expr, steps: int) -> Expr:
        """Return the first prepacked run of the block of B that a task reads in one of its `steps`."""
        batch, _, n_block = self.locate_task(b, task)
        run = n_block * (self.n.size // self.prepacked_n[1])
        return self.number_prepacked_run(batch, run, step, steps)

    def number_next_rhs_block(self, b: Builder, task: Expr, step: Expr, steps: int) -> Value:
        """Compute the number of the block to prefetch. After the last step, it is the next task's."""
        has_more_steps = b.index(step) < steps - 1
        in_this_task = b.index(self.number_rhs_block(b, task, step + 1, steps))
        in_next_task = b.index(self.number_rhs_block(b, task + 1, ZERO, steps))
        return has_more_steps.select(in_this_task, in_next_task)

    def make_prefetcher(
        self, panels: PackedPanels, next_block: Expr, rows: Value | int
    ) -> PanelPrefetcher:
        """Spread the prefetches of the next block of B over a macro-kernel of so many rows."""
        mr, nr = self.microkernel.mr, self.microkernel.nr
        strips = (
            ceil_div(rows, mr) if isinstance(rows, int) else divide_rounding_up(rows.b, rows, mr)
        )
        return PanelPrefetcher(panels, next_block, strips, self.n.size // nr, nr)

    def count_patch_pixels(self, taps: Sequence[int]) -> int:
        """Return the most pixels that a block of m reads, with so many taps along each convolved axis."""
        pixels = self.m.size
        for axis, count in zip(self.problem.conv_axes, taps):
            group = self.m.groups.index((axis.row,))
            unit = self.m.units[group] if isinstance(self.m, EvenGrid) else 1
            pixels = ceil_div(
                pixels * max(axis.count_pixels(unit, count), axis.stride * unit), unit
            )
        return pixels


class BlockRows:
    """These are the rows of one task's block of m, numbered so that strips of mr cover them."""

    def __init__(self, b: Builder, blocking: CacheBlocking, m_block: Expr):
        self.b, self.max_count, self._mr = b, blocking.m.size, blocking.microkernel.mr
        *outer, line = locate_box(b, blocking.m, m_block)
        self._unit = self._mr if blocking.problem.keeps_strips_in_lines and line.count else 1
        self.box = [*outer, line.round_count(b, self._unit) if line.count else line]
        self._numbering = BoxNumbering(b, self.box, [*(1 for _ in outer), self._unit])
        outermost = next((i for i, span in enumerate(self.box) if span.size > 1), 0)
        inner_rows = BoxNumbering(b, self.box).count_from(outermost + 1)
        self.count = self.box[outermost].count_in_bounds(b) * inner_rows
        """Rows that overhang a static span are skipped only at the end of the block."""
        self.is_even = any(span.count for span in self.box)
        self._is_packed_whole = not self.is_even or blocking.problem.keeps_strips_in_lines

    def list_strip(self, strip: Strip) -> list[Expr]:
        """List a strip's rows. Those past the end repeat one that has been packed."""
        limit = self.max_count if self._is_packed_whole else self.count
        rows = (strip.first + r for r in range(self._mr))
        return [clamp_to_count(self.b, row, limit, self.max_count) for row in rows]

    def locate(self, row: Expr) -> Sequence[Expr]:
        """Return a row's position along each span."""
        if self._unit == 1:
            return self._numbering.locate(row)
        *outer, strip = self._numbering.locate(row // self._unit)
        return [*outer, strip * self._unit + row % self._unit]

    def place(self, point: Point, row: Expr) -> Point:
        """Move a point to a row."""
        if not self.is_even:
            return self._numbering.place(point, self.locate(row))
        for span, position in zip(self.box, self.locate(row)):
            position += span.start
            if span.count and not self._is_packed_whole:
                position = assume_below(self.b, position, span.extent)
            point = point.along(span.group, position)
        return point

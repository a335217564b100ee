"""Packing copies a block of an operand to where the micro-kernel reads it at full speed.

The copy also runs the operand's fused arithmetic, converts it, and pads it with zeros. B is packed in
panels of nr columns, as in BLIS: with nr = 16, a 256x64 block is four panels of 256x16, each of which
the micro-kernel reads straight through. A is packed as a plain row-major box.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, RangeCheck, Var, linearize, simplify_predicate
from mixr.algebra.scalar import Scalar
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import (
    Builder,
    RegisterAxis,
    Value,
    ceil_div,
    previous_power_of_two,
    round_up,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, TRANSPOSE_TILE, CpuEvaluator, count_lanes
from mixr.schedules.cpu.blocking import (
    AxisGroup,
    BoxPosition,
    Span,
    linearize_in_box,
    list_indices,
    measure_stride,
    merge_spans,
    scale_position,
    sort_by_stride,
)
from mixr.schedules.cpu.loops import loop_in_steps
from mixr.schedules.cpu.microkernel import OperandReader, Prefetch

CRITICAL_STRIDE_BYTES = 2048
"""Rows that are a multiple of this apart would crowd a few sets of the cache."""
MIN_PREFETCHING_STRIPS = 2
"""Where the count of strips is not static, so many are enough to prefetch a whole block."""
_DENSE = (Var("dense", 1),)


def _copy_box(
    evaluator: CpuEvaluator,
    operand: Scalar,
    point: Point,
    box: Sequence[Span],
    write: Callable[[BoxPosition, Value], None],
    max_width: int,
    k_pack: tuple[AxisGroup, int] | None = None,
) -> None:
    """Read a box of an operand in the order of its memory, with zeros past its ends, and write it.

    The destination is contiguous along the last span, where vectors have at most `max_width` lanes.
    `k_pack` names a group along which so many aligned elements must move as one. A span with a `count`
    is copied only as far as the vectors that cover that.
    """
    b, loop_order, written = evaluator.b, sort_by_stride(box, operand), box[-1]
    read = next((span for span in reversed(loop_order) if span.size > 1), written)
    if read is not written and measure_stride(operand, read.group) <= 2:
        max_widths = {read.group: TRANSPOSE_TILE, written.group: min(TRANSPOSE_TILE, max_width)}
    else:
        max_widths = {written.group: max_width}

    at: dict[AxisGroup, Expr] = {}
    in_bounds: list[RangeCheck] = []
    with ExitStack() as loops:
        for number, span in enumerate(loop_order):
            width = min(max_widths.get(span.group, 1), previous_power_of_two(span.size))
            if k_pack and span.group == k_pack[0]:
                width = max(math.gcd(width, span.size), k_pack[1])
            count = span.count or span.size
            first = loops.enter_context(loop_in_steps(b, count, span.size, width)) * width
            if span.size % width:  # The last vector is shifted back, to end with the span.
                last = span.size - width
                first = b.bind_variable(b.index(first).min(last), last + 1)
            at[span.group] = first + RegisterAxis(f"z{number}", width).expr
            point = point.along(span.group, span.start + at[span.group])
            in_bounds.append(RangeCheck(span.start + at[span.group], span.extent))
        write(at, evaluator.evaluate_padded(operand, point, simplify_predicate(in_bounds)))


def count_k_box(b: Builder, k_box: Sequence[Span], k_pack: int) -> list[Span]:
    """End each symbolic span of a block of k where the micro-kernel's loop over it does."""
    return [*(span.round_count(b, 1) for span in k_box[:-1]), k_box[-1].round_count(b, k_pack)]


def read_rhs_in_place(
    evaluator: CpuEvaluator,
    rhs: Scalar,
    point: Point,
    k_box: Sequence[Span],
    n_span: Span,
    checks_columns: bool = True,
) -> OperandReader:
    """Return a reader of B with no packing, which suits it when each element is used just once."""

    def read(k: BoxPosition, column: Expr) -> Value:
        here = point.along(n_span.group, n_span.start + column)
        if not checks_columns:
            here = replace(here, limits=point.limits)
        for span in k_box:
            moved = here.along(span.group, span.start + k[span.group])
            # The loops over k stay in bounds. Only the few steps of a dot instruction may not.
            needs_check = bool(evaluator.b.axes_of(k[span.group]))
            here = moved if needs_check else replace(moved, limits=here.limits)
        return evaluator.evaluate_padded(rhs, here, here.in_bounds)

    return read


class PackedBox:
    """This is a row-major copy of a box in scratch memory: a block of A, or a patch of an image.

    The `dense` spans have counts, whose product is at most `capacity`. They are laid out as one span,
    in place of the last of them.
    """

    def __init__(
        self,
        evaluator: CpuEvaluator,
        dtype: DType,
        box: Sequence[Span],
        dense: Sequence[Span] = (),
        capacity: int = 0,
    ):
        self.memory, self.groups = evaluator.memory, [span.group for span in box]
        self._dense = dense
        lanes, strides = count_lanes(evaluator.cpu, dtype), [1]
        if dense:
            *others, last = (span for span in box if span in dense)
            merged = Span(_DENSE, capacity + 2 * count_lanes(evaluator.cpu))
            box = [merged if span is last else span for span in box if span not in others]
        self._laid_out = [span.group for span in box]
        for span in reversed(box):
            stride = strides[0] * span.size
            if span.size > 1 and stride > lanes:
                stride = round_up(stride, lanes)
            if stride * dtype.bytes % CRITICAL_STRIDE_BYTES == 0:
                stride += CACHE_LINE_BYTES // dtype.bytes
            strides.insert(0, stride)
        self.size, *self.strides = strides
        self.buffer = evaluator.b.allocate_scratch(dtype, self.size)

    @staticmethod
    def pack(
        evaluator: CpuEvaluator,
        operand: Scalar,
        point: Point,
        box: Sequence[Span],
        rows: Collection[Span] = (),
        capacity: int = 0,
    ) -> "PackedBox":
        """Allocate room for a box of an operand, and copy it there.

        The counts of the spans in `rows`, which may vary, have a product of at most `capacity`.
        """
        # In the order of the copy, a vector that overhangs a row spills into one that is still to come.
        dense = [span for span in sort_by_stride(box, operand) if span.count and span in rows]
        packed = PackedBox(evaluator, operand.type, box, dense if dense[1:] else (), capacity)
        _copy_box(evaluator, operand, point, box, packed.store, 2 * count_lanes(evaluator.cpu))
        return packed

    def load(self, at: BoxPosition) -> Value:
        return self.memory.load(self.buffer, self.compute_offset(at))

    def store(self, at: BoxPosition, value: Value) -> None:
        self.memory.store(value, self.buffer, self.compute_offset(at))

    def compute_offset(self, at: BoxPosition) -> Expr:
        if self._dense:
            at = {**at, _DENSE: linearize_in_box(self._dense, at)}
        return linearize([at[group] for group in self._laid_out], self.strides)


@dataclass(frozen=True)
class PackedLhs:
    """This is a packed block of A, whose `box` may be a patch of an image."""

    packed: PackedBox
    box: Sequence[Span]
    locate: Callable[[Sequence[Expr], BoxPosition, Expr], BoxPosition]
    """This places in the box the element for a row, a position in the block of k, and a column."""

    def read_row(self, row: Sequence[Expr]) -> OperandReader:
        def read(k: BoxPosition, column: Expr) -> Value:
            packed, at = self.packed, self.locate(row, k, column)
            key = packed.buffer, *(at[group] for group in packed.groups)
            return packed.memory.b.memoize(key, lambda: packed.load(at))

        return read

    def allocate_alike(self, dtype: DType) -> "PackedLhs":
        """Allocate room for another block with the same layout."""
        packed = copy(self.packed)
        packed.buffer = packed.memory.b.allocate_scratch(dtype, packed.size)
        return replace(self, packed=packed)


@dataclass(frozen=True)
class PackedPanels:
    """This is a block of B in panels of `width` columns, from offset `start` of a buffer on.

    Its layout is [panel][k / k_pack][column][k % k_pack], so the steps of k that a dot instruction
    takes at once lie side by side.
    """

    evaluator: CpuEvaluator
    buffer: SSAValue
    start: Expr
    k_box: Sequence[Span]
    width: int
    k_pack: int = 1
    gap: int = 0
    """Each panel ends with so many steps of k that hold zeros, and that no product reads."""

    @property
    def block_k(self) -> int:
        return math.prod(span.size for span in self.k_box) + self.gap

    def load(self, k: BoxPosition, column: Expr) -> Value:
        return self.load_step(linearize_in_box(self.k_box, k), column)

    def load_step(self, k: Expr, column: Expr) -> Value:
        return self.evaluator.memory.load(self.buffer, self._compute_offset(k, column))

    def store(self, k: Expr, column: Expr, value: Value) -> None:
        self.evaluator.memory.store(value, self.buffer, self._compute_offset(k, column))

    def pack(self, rhs: Scalar, point: Point, n_span: Span) -> None:
        """Fill the panels from these columns of B."""
        k_box = merge_spans(self.k_box, list_indices(rhs))
        k_pack = (k_box[-1].group, self.k_pack) if self.k_pack > 1 else None

        def write(at: BoxPosition, value: Value) -> None:
            self.store(linearize_in_box(k_box, at), at[n_span.group], value)

        max_width = math.gcd(self.width, 2 * count_lanes(self.evaluator.cpu))
        copied = [*count_k_box(self.evaluator.b, k_box, self.k_pack), n_span]
        _copy_box(self.evaluator, rhs, point, copied, write, max_width, k_pack)
        if self.gap:
            b, length = self.evaluator.b, self.gap * self.width
            zero, lane = b.constant(rhs.type, 0), RegisterAxis("z", length).expr
            with b.loop(n_span.size // self.width) as panel:
                end = self.start + (panel + 1) * self.block_k * self.width
                self.evaluator.memory.store(zero, self.buffer, end - length + lane)

    def _compute_offset(self, k: Expr, column: Expr) -> Expr:
        width, k_pack = self.width, self.k_pack
        row = column // width * (self.block_k // k_pack) + k // k_pack
        return self.start + (row * width + column % width) * k_pack + k % k_pack


@dataclass(frozen=True)
class PanelPrefetcher:
    """This prefetches the next block of prepacked weights while the current one is multiplied.

    Each call of the micro-kernel fetches an equal share, a little in each iteration over k. There is
    one call for each of `strips` strips of mr rows and each of `panel_count` panels of nr columns.
    """

    panels: PackedPanels
    next_block: Expr
    """The next block starts at this offset, which may be out of bounds."""
    strips: Value | int
    panel_count: int
    nr: int

    def make_prefetch(self, strip: Expr, panel: Expr) -> Prefetch:
        """Return what fetches the share of one call of the micro-kernel."""
        panels, b, strips = self.panels, self.panels.evaluator.b, self.strips
        per_step = ceil_div(self.nr, strips if isinstance(strips, int) else MIN_PREFETCHING_STRIPS)
        share = None
        if isinstance(strips, Value):
            share = b.apply("arith.divui", strips + (self.nr - 1), strips).min(per_step)
        line_elements = CACHE_LINE_BYTES // dtype_of(panels.buffer.type).bytes
        call = strip * self.panel_count + panel

        def prefetch(k: BoxPosition, count: int) -> None:
            step = call * panels.block_k + linearize_in_box(panels.k_box, k)
            if share is None:
                first = self.next_block + step * per_step
            else:
                first = self.next_block + scale_position(step, share, per_step)
            for offset in range(0, count * per_step, line_elements):
                b.prefetch(panels.buffer, first + offset)

        return prefetch

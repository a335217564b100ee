"""Products by a matrix instruction that a warp runs from registers: mma.sync, MFMA or WMMA.

All is derived from the instruction's lane layouts, by three freedoms. Its A may be either of our
operands, and the one is chosen that gives a thread a run of columns. Its columns may stand for any
of ours, so that run is 8 long. And its depth may be in any order that both operands share, so a
thread reads 16 bytes at a time, and the result of one product is an operand of the next.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.scalar import Scalar
from mixr.dtypes import DType, f32
from mixr.schedules.builder import (
    Address,
    RegisterAxis,
    Value,
    enumerate_coordinates,
    flatten_coordinates,
    round_up,
    sort_axes,
)
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import Block
from mixr.schedules.gpu.common.layout import PART, Layout
from mixr.schedules.gpu.common.mma import Mma, widened
from mixr.schedules.gpu.common.operands import Operand, Staged
from mixr.targets import Gpu
from mixr.targets.instructions import BitStep, Instruction

LINES = 16
"""Rows of one instruction, and lines of one read by ldmatrix."""
FRAGMENT_WORDS = 16


def _packed(number: Any, steps: tuple[BitStep, ...], axis: str) -> Any:
    """The bits of a lane's or an element's number that move along an axis, side by side."""
    bits = [bit for bit, step in enumerate(steps) if step.axis == axis]
    return sum((number // (1 << bit) % 2 * (1 << i) for i, bit in enumerate(bits)), number * 0)


def _count(steps: tuple[BitStep, ...], axis: str) -> int:
    return 1 << sum(step.axis == axis for step in steps)


class WarpMma(Mma):
    """A fragment is an array over a thread's lines and its share of one slice of the depth."""

    def __init__(self, gpu: Gpu, instruction: Instruction):
        super().__init__(instruction.inputs, instruction.accumulator)
        self.gpu, self.instruction, d = gpu, instruction, instruction.d
        self.swapped = d.element[0].axis == "m"
        self.down, self.across = "nm" if self.swapped else "mn"
        self.lanes, self.held = (_count(steps, self.across) for steps in (d.lane, d.element))
        self.run = self.held if gpu.has_ldmatrix else 8
        """A thread's neighbouring columns. ldmatrix fixes them when it transposes."""
        self.groups = _count(instruction.a.lane, "k")
        self.each = _count(instruction.a.element, "k")
        """A thread's share of the depth of one instruction."""
        self.chunk = (4 if gpu.has_ldmatrix else 16) // self.inputs.bytes
        self.sums_apart = self.inputs is f32 and not instruction.tf32
        """The f32 instruction rounds at each term. Summing each slice apart keeps that error small."""

    @property
    def unit(self) -> str:
        return "tf32" if self.instruction.tf32 else self.inputs.name

    @property
    def depth_granule(self) -> int:
        return self.groups * max(self.chunk, self.each)

    def granule_for(self, b_operand: Operand) -> int:
        return max(LINES, self.lanes * self.run)

    def operand(self, value: Scalar, across: tuple[Var, ...], depth: tuple[Var, ...]) -> Operand:
        transposes = self.gpu.has_ldmatrix and self.inputs.bytes == 2
        return replace(super().operand(value, across, depth), may_transpose=transposes)

    def layout(self, block: Block, b_operand: Operand, warp: Expr) -> Layout:
        apart = 1 << [step.axis for step in self.instruction.d.lane].index(self.across)
        return Layout(block, b_operand.width, self.lanes, self.run, warp, apart=apart)

    def fragment_words(self, rows: int, columns: int) -> int:
        """Registers for one slice of both operands of a warp's product."""
        elements = (rows + columns) * self.depth_granule * self.lanes // self.groups
        return elements * self.inputs.bytes // 4 // self.gpu.warp_size

    # ---- Fragments

    def _depth(self, block: Block, chunk: int, share: int) -> tuple[Expr, dict[Var, Expr]]:
        """Where a thread's `share` elements are in the depth, and how to make them one axis."""
        which, within, flat = (
            RegisterAxis("e3", share // chunk),
            RegisterAxis("e4", chunk),
            RegisterAxis("e5", share),
        )
        group = _packed(block.lane, self.instruction.a.lane, "k")
        depth = (which.expr * self.groups + group) * chunk + within.expr
        return depth, {which: flat.expr // chunk, within: flat.expr % chunk}

    def _lines(self, layout: Layout, left: bool) -> tuple[Var, Expr]:
        """The axis of a thread's lines of an operand, and where those are in its tile."""
        if left:
            return layout.row_axis, layout.row
        d, tiles = self.instruction.d, RegisterAxis("e0", layout.width // (self.lanes * self.held))
        in_element, in_lane = d.steps(self.across)
        ours = {by: 1 << i for i, by in enumerate(in_element)}
        ours |= {by: self.run << i for i, by in enumerate(in_lane)}
        steps = (self.instruction.a if self.swapped else self.instruction.b).lane
        bits = [(bit, step.by) for bit, step in enumerate(steps) if step.axis == self.across]
        own = sum(layout.block.lane // (1 << bit) % 2 * ours[by] for bit, by in bits)
        together = self.run // self.held
        group, part = tiles.expr // together, tiles.expr % together
        return tiles, layout.left + group * self.lanes * self.run + part * self.held + own

    def read(self, layout: Layout, staged: Staged, left: bool, first: int, chunk: int = 0) -> Value:
        """The fragment of the slice that starts at `first`, in chunks of so many elements."""
        block, tile, chunk = layout.block, staged.tile, chunk or self.chunk
        (lines, at), share = self._lines(layout, left), max(chunk, self.each)
        if not self.gpu.has_ldmatrix:
            depth, flat = self._depth(block, min(chunk, share), share)
            offset = tile.offset(block.b, at, depth + first)
            return block.evaluator.memory.load(tile.memory, offset).take(flat)
        # Each read is of four matrices, in the order of the instruction's registers.
        lane, pieces, halves = block.lane % 8, [], (block.lane // 8 % 2, block.lane // 16)
        lower, deeper = halves if left else halves[::-1]
        for line in range(0, layout.height if left else layout.width, LINES):
            start = (layout.warp * layout.height if left else layout.left) + line
            if transposed := staged.operand.transposed:
                where = first + deeper * 8 + lane, start + lower * 8
            else:
                where = start + lower * 8 + lane, first + deeper * 4 * chunk
            row, piece = (
                Address(tile.memory, tile.offset(block.b, *where)),
                RegisterAxis("e", 4 * chunk),
            )
            pieces.append(block.b.load_matrix(row, (piece,), transposed=transposed))
        axes = sort_axes([lines, flat := RegisterAxis("e5", share)])
        line, k = (enumerate_coordinates(axes)[axis] for axis in (lines, flat))
        matrix = k // chunk * 2 + line % 2 if left else line % 2 * 2 + k // chunk
        elements = (line // 2 * 4 + matrix) * chunk + k % chunk
        return block.b.concat(pieces, axes, elements.tolist())

    def computed(self, layout: Layout, operand: Operand, point: Point, row: Expr) -> list[Value]:
        """Each slice of a left operand, straight from its expression."""
        depth, flat = self._depth(layout.block, self.chunk, max(self.chunk, self.each))
        point, slices = point.along(operand.across, row + layout.row), []
        for first in range(0, operand.step, self.depth_granule):
            inside = simplify_predicate([RangeCheck(depth + first, num_points(operand.depth))])
            here = point.along(operand.depth, depth + first)
            value = layout.block.evaluator.padded(operand.value, here, inside)
            slices.append(value.broadcast([layout.row_axis, *flat]).take(flat))
        return slices

    def _as_operand(self, layout: Layout, value: Value) -> list[Value]:
        """Each slice of a result, as a left operand whose chunks are its runs."""
        (group, within), b = layout.column_axes, layout.block.b
        flat = RegisterAxis("e5", max(self.run, self.each))
        if self.groups == self.lanes:
            starts = range(0, group.extent, flat.extent // self.run)
            at = flat.expr // self.run, flat.expr % self.run
            return [value.take({group: at[0] + start, within: at[1]}) for start in starts]
        # Both lanes of a row need all of its depth.
        assert (self.groups, self.lanes) == (1, 2)
        other = b.shuffle_xor(value, layout.apart)
        whose = RegisterAxis("e6", 2)
        both = b.index(layout.column_lane).equals(b.index(whose.expr)).select(value, other)
        at = {whose: flat.expr // self.run, within: flat.expr % self.run}
        return [both.take(at | {group: ZERO + i}) for i in range(group.extent)]

    # ---- Products

    @cached_property
    def _rows_a_thread(self) -> int:
        return _count(self.instruction.d.element, self.down)

    def multiply(self, layout: Layout, a: Value, b: Value, total: Value) -> Value:
        """Adds the product of one slice."""
        i, builder, flat = self.instruction, layout.block.b, a.axes[-1]
        tall = RegisterAxis("m0", layout.height // LINES)
        wide = RegisterAxis(
            "m1" if not self.swapped else "m", layout.width // (self.lanes * self.held)
        )
        tiles, (group, within) = RegisterAxis("e0", wide.extent), layout.column_axes

        element = RegisterAxis("m2", i.d.elements)
        order = sort_axes([tall, wide, element])
        row = tall.expr * self._rows_a_thread + _packed(element.expr, i.d.element, self.down)
        column = wide.expr * self.held + _packed(element.expr, i.d.element, self.across)
        at = {group: column // self.run, layout.row_axis: row, within: column % self.run}
        before, where = total.take(at, order), enumerate_coordinates(order)
        sums = builder.constant(total.dtype, 0, order) if self.sums_apart else before
        for first in range(0, flat.extent, self.each):
            operands = []
            for value, fragment in (
                (a, i.b if self.swapped else i.a),
                (b, i.a if self.swapped else i.b),
            ):
                own = RegisterAxis("m2", fragment.elements)
                row = tall.expr * self._rows_a_thread + _packed(
                    own.expr, fragment.element, self.down
                )
                k = _packed(own.expr, fragment.element, "k") + first
                operands.append(value.take({layout.row_axis: row, tiles: wide.expr, flat: k}))
            lhs, rhs = operands[::-1] if self.swapped else operands
            sums = builder.mma(lhs, rhs, sums, instruction=i.name)
        sums = before + sums if self.sums_apart else sums
        places = {axis: at[axis].evaluate(where) for axis in total.axes}
        return sums.shuffle(
            np.argsort(flatten_coordinates(total.axes, places, num_points(order))), total.axes
        )

    def start(
        self, layout: Layout, a: Staged | tuple[Layout, Value], b: Staged, total: Value | None
    ) -> Value:
        if isinstance(a, tuple):
            return self.start_from(layout, self._as_operand(*a), b, total, self.run)
        firsts = range(0, b.operand.step, self.depth_granule)
        return self.start_from(layout, (self.read(layout, a, True, k) for k in firsts), b, total)

    def start_from(
        self,
        layout: Layout,
        slices: Iterable[Value],
        b: Staged,
        total: Value | None = None,
        chunk: int = 0,
    ) -> Value:
        """With the left operand given slice by slice."""
        total = total or layout.block.b.constant(self.accumulator, 0, layout.axes)
        # A few columns at a time, which bounds the registers that fragments take.
        width = round_up(
            PART * FRAGMENT_WORDS // self.fragment_words(0, PART), self.granule_for(b.operand)
        )
        starts = range(0, layout.width, width)
        parts = [layout.part(total, start, min(width, layout.width - start)) for start in starts]
        layouts = [
            replace(part, left=layout.left + start) for (part, _), start in zip(parts, starts)
        ]
        sums = [value for _, value in parts]
        for i, a in enumerate(slices):
            first = i * self.groups * a.axes[-1].extent
            sums = [
                self.multiply(part, a, self.read(part, b, False, first, chunk), value)
                for part, value in zip(layouts, sums)
            ]
        return layout.block.b.concat(sums, layout.axes)


def matrix_unit(
    gpu: Gpu,
    operands: Sequence[Scalar],
    accumulator: DType,
    tf32: bool = False,
    least_bits: int = 8,
) -> WarpMma | None:
    """The chip's instruction that multiplies these operands with no loss, or as `tf32`."""
    able = {
        each.inputs: each
        for each in sorted(gpu.instructions, key=lambda each: each.tf32)
        if each.accumulator is accumulator and each.tf32 <= tf32 and each.inputs.bits >= least_bits
    }
    types = {operand.type for operand in operands}
    if not (len(types) == 1 and types <= able.keys()):
        flushes = any(each.flushes for each in able.values())
        types = widened(types, subnormals=not flushes)
    return WarpMma(gpu, able[types.pop()]) if len(types) == 1 and types <= able.keys() else None

"""`WarpMma` multiplies by an instruction that one warp runs from registers: mma.sync, MFMA or WMMA.

A tile's k is cut into slices, and a fragment is a thread's part of one slice of an operand. All is
derived from the instruction's lane layouts, with three freedoms:

- The instruction's A may be either of our operands. The choice gives a thread adjacent columns.
- Its columns may stand for any of ours, so that a thread has 8 adjacent ones.
- Its k may be in any order that both operands share. So a thread reads 16 bytes at a time, and the
  result of one product is an operand of the next, as attention needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Scalar
from mixr.dialects.simt import TRANSPOSED_RUN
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
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import EPILOGUE_N, AccumulatorLayout
from mixr.schedules.gpu.common.mma import Mma, RegisterOperand, widen_small_floats
from mixr.schedules.gpu.common.operands import SharedOperand, TiledOperand
from mixr.targets import Gpu
from mixr.targets.instructions import BitStep, Fragment, MmaInstruction, extract_bits

LDMATRIX_LINES = 16
"""One ldmatrix reads four 8 x 8 matrices, which cover this many rows of A or columns of B."""
MAX_B_REGISTERS = 16
"""A product takes so few columns at a time that a fragment of B fits in about this many."""


def _count_along(steps: tuple[BitStep, ...], axis: str) -> int:
    """Return how many positions of an axis the lanes reach, or a thread's elements."""
    return 1 << sum(step.axis == axis for step in steps)


class WarpMma(Mma):
    """A fragment is an array over a thread's rows of A, or columns of B, and its share of k."""

    def __init__(self, gpu: Gpu, instruction: MmaInstruction):
        super().__init__(instruction.inputs, instruction.accumulator)
        self.gpu, self.instruction = gpu, instruction
        a, d = instruction.a, instruction.d
        self.is_swapped = d.element[0].axis == "m"
        """If a thread's results are adjacent along the instruction's m, it computes B^T A^T."""
        self.row_name, self.column_name = ("n", "m") if self.is_swapped else ("m", "n")
        """These are the instruction's names for our m and n."""
        self.lhs_fragment = instruction.b if self.is_swapped else instruction.a
        self.rhs_fragment = instruction.a if self.is_swapped else instruction.b

        # These counts are for one instruction.
        self.lanes_per_row = _count_along(d.lane, self.column_name)
        self.columns_per_thread = _count_along(d.element, self.column_name)
        self.rows_per_thread = _count_along(d.element, self.row_name)
        self.instruction_n = self.lanes_per_row * self.columns_per_thread
        self.lanes_along_k = _count_along(a.lane, "k")
        self.k_per_thread = _count_along(a.element, "k")
        self.least_k_share = 8 // self.inputs.bytes if gpu.has_ldmatrix else self.k_per_thread
        """A thread has at least this many elements of a slice. One ldmatrix reads two words of it."""

        self.vector_width = self.columns_per_thread if gpu.has_ldmatrix else 8
        """A thread has this many adjacent columns. ldmatrix fixes them when it transposes."""
        self.k_chunk = (4 if gpu.has_ldmatrix else 16) // self.inputs.bytes
        """A thread reads this many adjacent elements along k."""
        self.sums_slices_apart = self.inputs is f32 and not instruction.tf32
        """The f32 instruction rounds at each term. Summing each slice apart keeps that error small."""

    @property
    def unit(self) -> str:
        return "tf32" if self.instruction.tf32 else self.inputs.name

    @property
    def k_granule(self) -> int:
        """This is the k of one slice."""
        return self.lanes_along_k * max(self.k_chunk, self.least_k_share)

    def find_n_granule(self, b: TiledOperand) -> int:
        return max(LDMATRIX_LINES, self.lanes_per_row * self.vector_width)

    def make_operand(self, value: Scalar, mn_axes: Axes, k_axes: Axes) -> TiledOperand:
        operand = super().make_operand(value, mn_axes, k_axes)
        can_transpose = self.gpu.has_ldmatrix or self.gpu.has_transposed_loads
        return replace(operand, may_transpose=can_transpose and self.inputs.bytes == 2)

    def make_layout(self, block: ThreadBlock, b: TiledOperand, warp_row: Expr) -> AccumulatorLayout:
        first_bit = [step.axis for step in self.instruction.d.lane].index(self.column_name)
        return AccumulatorLayout(
            block,
            b.block_mn,
            self.lanes_per_row,
            self.columns_per_thread if b.transposed else self.vector_width,
            warp_row,
            lane_stride=1 << first_bit,
        )

    def count_fragment_registers(self, m: int, n: int) -> int:
        """Return a thread's registers for one slice of both operands, for a warp tile of m x n."""
        elements = (m + n) * self.k_granule * self.lanes_per_row // self.lanes_along_k
        return elements * self.inputs.bytes // 4 // self.gpu.warp_size

    def choose_phase_width(self, width: int, b: TiledOperand) -> int:
        """Return how many of a warp's columns to multiply at a time. The result divides `width`."""
        granule = self.find_n_granule(b)
        most = max(
            granule, EPILOGUE_N * MAX_B_REGISTERS // self.count_fragment_registers(0, EPILOGUE_N)
        )
        return max(n for n in range(granule, most + 1, granule) if width % n == 0)

    # ---- Fragments

    def read_a_fragment(self, layout: AccumulatorLayout, a: SharedOperand, k: int) -> Value:
        """Read the slice of A that starts at `k`."""
        if self.gpu.has_ldmatrix:
            return self._read_by_ldmatrix(layout, a, k, self.k_chunk, is_a=True)
        return self._read_by_vectors(layout.block, a, layout.row, k, self.k_chunk)

    def read_b_fragment(
        self, layout: AccumulatorLayout, b: SharedOperand, k: int, k_chunk: int | None = None
    ) -> Value:
        """Read the slice of B that starts at `k`. Its `k_chunk` must be that of A's fragment."""
        k_chunk = k_chunk or self.k_chunk
        if self.gpu.has_ldmatrix:
            return self._read_by_ldmatrix(layout, b, k, k_chunk, is_a=False)
        return self._read_by_vectors(layout.block, b, self.locate_b_columns(layout), k, k_chunk)

    def _make_n_axis(self, layout: AccumulatorLayout) -> Var:
        """Return the axis of a fragment of B, which counts the instructions along n."""
        return RegisterAxis("e0", layout.width // self.instruction_n)

    def _make_k_axis(self, k_chunk: int) -> Var:
        """Return the last axis of a fragment, which counts a thread's share of a slice."""
        return RegisterAxis("e5", max(k_chunk, self.least_k_share))

    def _locate_k(self, block: ThreadBlock, k_chunk: int) -> tuple[Expr, dict[Var, Expr]]:
        """Return the k of a thread's elements in a slice, and the `take` that merges its two axes."""
        k_axis = self._make_k_axis(k_chunk)
        chunk, element = RegisterAxis("e3", k_axis.extent // k_chunk), RegisterAxis("e4", k_chunk)
        lane = extract_bits(block.lane, self.instruction.a.lane, "k")
        k = (chunk.expr * self.lanes_along_k + lane) * k_chunk + element.expr
        if self.instruction.is_scaled:
            k = self.locate_scaled_block(block) + chunk.expr * k_chunk + element.expr
        return k, {chunk: k_axis.expr // k_chunk, element: k_axis.expr % k_chunk}

    def locate_scaled_block(self, block: ThreadBlock) -> Expr:
        """Return the k in a slice from which a lane's elements start, which share one scale."""
        return extract_bits(block.lane, self.instruction.a.lane, "k") * self.k_per_thread

    def locate_b_columns(self, layout: AccumulatorLayout) -> Expr:
        """Return the column of B that a lane gives to each instruction.

        The columns are permuted, so that the results of a few instructions are adjacent in a thread.
        """
        element_steps, lane_steps = self.instruction.d.steps(self.column_name)
        our_step = {by: 1 << i for i, by in enumerate(element_steps)}
        our_step |= {by: layout.vector_width << i for i, by in enumerate(lane_steps)}
        lane_offset = sum(
            layout.block.lane // (1 << bit) % 2 * our_step[step.by]
            for bit, step in enumerate(self.rhs_fragment.lane)
            if step.axis == self.column_name
        )
        instruction = self._make_n_axis(layout).expr
        per_vector = layout.vector_width // self.columns_per_thread
        vector_start = instruction // per_vector * self.lanes_per_row * layout.vector_width
        in_vector = instruction % per_vector * self.columns_per_thread
        return layout.first_column + vector_start + in_vector + lane_offset

    def _read_by_vectors(
        self, block: ThreadBlock, shared: SharedOperand, mn: Expr, first_k: int, k_chunk: int
    ) -> Value:
        k, merge_k = self._locate_k(block, k_chunk)
        tile, memory = shared.tile, block.evaluator.memory
        if not shared.operand.transposed:
            return memory.load(tile.memory, tile.swizzle(block.b, mn, k + first_k)).take(merge_k)
        # Of 16 lanes, lane 4r + c points to the r-th of 4 lines of k, at the mn of lanes 4c to 4c + 3.
        (thread,), (_, element), run = block.thread.vars, merge_k, TRANSPOSED_RUN
        load, within = RegisterAxis("e4", k_chunk // run), RegisterAxis("e6", run)
        line = k.substitute({element: load.expr * run + block.lane % 16 // run}) + first_k
        first = mn.substitute({thread: block.lane % run * run})
        offset = tile.swizzle(block.b, line, first + within.expr)
        value = memory.load_vectors(tile.memory, offset, transposed=True).arrange()
        position = merge_k[element]
        return value.take(merge_k | {load: position // run, within: position % run})

    def _read_by_ldmatrix(
        self, layout: AccumulatorLayout, shared: SharedOperand, k: int, k_chunk: int, is_a: bool
    ) -> Value:
        """Each ldmatrix reads 2 x 2 matrices, in the order of the instruction's registers."""
        block, tile, transposed = layout.block, shared.tile, shared.operand.transposed
        line, low_bit, high_bit = block.lane % 8, block.lane // 8 % 2, block.lane // 16
        if is_a:
            mn_axis, mn_half, k_half = layout.row_axis, low_bit, high_bit
            first, count = layout.warp_row * layout.height, layout.height
        else:
            mn_axis, mn_half, k_half = self._make_n_axis(layout), high_bit, low_bit
            first, count = layout.first_column, layout.width

        parts = []
        for start in range(0, count, LDMATRIX_LINES):
            mn = first + start + mn_half * 8
            if transposed:
                offset = tile.swizzle(block.b, k + k_half * 8 + line, mn)
            else:
                offset = tile.swizzle(block.b, mn + line, k + k_half * 4 * k_chunk)
            address, registers = Address(tile.memory, offset), RegisterAxis("e", 4 * k_chunk)
            parts.append(block.b.load_matrix(address, (registers,), transposed=transposed))

        k_axis = self._make_k_axis(k_chunk)
        axes = sort_axes([mn_axis, k_axis])
        coordinates = enumerate_coordinates(axes)
        i, j = coordinates[mn_axis], coordinates[k_axis]
        matrix = j // k_chunk * 2 + i % 2 if is_a else i % 2 * 2 + j // k_chunk
        elements = (i // 2 * 4 + matrix) * k_chunk + j % k_chunk
        return block.b.concat(parts, axes, elements.tolist())

    def compute_a_fragments(
        self, layout: AccumulatorLayout, a: TiledOperand, point: Point, m: Expr
    ) -> list[Value]:
        """Compute every slice of a tile of A from its expression, with no shared memory."""
        k_in_slice, merge_k = self._locate_k(layout.block, self.k_chunk)
        rows, fragments = point.along(a.mn_axes, m + layout.row), []
        for first_k in range(0, a.block_k, self.k_granule):
            k = k_in_slice + first_k
            in_bounds = simplify_predicate([RangeCheck(k, num_points(a.k_axes))])
            value = layout.block.evaluator.evaluate_padded(
                a.value, rows.along(a.k_axes, k), in_bounds
            )
            fragments.append(value.broadcast([layout.row_axis, *merge_k]).take(merge_k))
        return fragments

    def _convert_to_a_fragments(self, layout: AccumulatorLayout, value: Value) -> list[Value]:
        """Cut an accumulator into slices of A, in which its vectors are the chunks of k."""
        (vector, element), b = layout.column_axes, layout.block.b
        k_axis = self._make_k_axis(layout.vector_width)
        chunk, in_chunk = k_axis.expr // layout.vector_width, k_axis.expr % layout.vector_width
        if self.lanes_along_k == self.lanes_per_row:
            starts = range(0, vector.extent, k_axis.extent // layout.vector_width)
            return [value.take({vector: chunk + start, element: in_chunk}) for start in starts]
        # On RDNA 3, two lanes share a row of the accumulator, and each needs all of it as A.
        assert (self.lanes_along_k, self.lanes_per_row) == (1, 2)
        other = b.shuffle_xor(value, layout.lane_stride)
        owner = RegisterAxis("e6", 2)
        both = b.index(layout.lane_in_row).equals(b.index(owner.expr)).select(value, other)
        return [
            both.take({owner: chunk, element: in_chunk, vector: ZERO + i})
            for i in range(vector.extent)
        ]

    # ---- Products

    def issue(
        self,
        layout: AccumulatorLayout,
        a: SharedOperand | RegisterOperand,
        b: SharedOperand,
        acc: Value | None,
    ) -> Value:
        if isinstance(a, RegisterOperand):
            converted = self._convert_to_a_fragments(a.layout, a.value)
            return self.multiply_fragments(layout, converted, b, acc, k_chunk=a.layout.vector_width)
        # This is a generator, so that each slice is read just before its product.
        starts = range(0, b.operand.block_k, self.k_granule)
        fragments = (self.read_a_fragment(layout, a, k) for k in starts)
        return self.multiply_fragments(layout, fragments, b, acc)

    def multiply_fragments(
        self,
        layout: AccumulatorLayout,
        a_fragments: Iterable[Value],
        b: SharedOperand,
        acc: Value | None = None,
        k_chunk: int | None = None,
    ) -> Value:
        """Return acc + A B, where A is given slice by slice."""
        builder = layout.block.b
        if acc is None:
            acc = builder.constant(self.accumulator, 0, layout.axes)
        columns = EPILOGUE_N * MAX_B_REGISTERS // self.count_fragment_registers(0, EPILOGUE_N)
        if self.gpu.pins_order and self.lanes_along_k == 1:  # It holds two of these wide fragments.
            columns //= 2
        columns = round_up(columns, self.find_n_granule(b.operand))
        layouts, accs = [], []
        for start in range(0, layout.width, columns):
            width = min(columns, layout.width - start)
            layouts.append(replace(layout, width=width, first_column=layout.first_column + start))
            accs.append(layout.slice_columns(acc, start, width))

        def read_phases() -> Iterator[tuple[int, Value, Value]]:
            for number, a_fragment in enumerate(a_fragments):
                k = number * self.lanes_along_k * a_fragment.axes[-1].extent
                for i, part in enumerate(layouts):
                    yield i, a_fragment, self.read_b_fragment(part, b, k, k_chunk)

        def multiply(i: int, a_fragment: Value, b_fragment: Value) -> None:
            accs[i] = self.multiply_slice(layouts[i], a_fragment, b_fragment, accs[i])

        phases = read_phases()
        if self.gpu.pins_order:  # Each phase reads the next one's fragments among its products.
            phase = next(phases)
            builder.sched_barrier()
            while phase:
                following = next(phases, None)
                multiply(*phase)
                builder.sched_barrier(interleave=True)
                phase = following
        for phase in phases:
            multiply(*phase)
        return builder.concat(accs, layout.axes)

    def multiply_slice(
        self,
        layout: AccumulatorLayout,
        a: Value,
        b: Value,
        acc: Value,
        scales: Sequence[Value] = (),
    ) -> Value:
        """Return acc plus the product of two fragments, which a scaled instruction has `scales` for.

        One `simt.mma` stands for a grid of instructions, and takes its registers in their order. So
        the operands are shuffled into that order and the result back, which costs nothing at run time.
        """
        builder, d = layout.block.b, self.instruction.d
        k_axis, n_axis = a.axes[-1], self._make_n_axis(layout)
        # Axes sort by name. These names put the instruction's m first, then its n, then a register.
        along_m = RegisterAxis("m0", layout.height // d.extent(self.row_name))
        along_n = RegisterAxis("m" if self.is_swapped else "m1", n_axis.extent)

        def locate_row(register: Var, fragment: Fragment) -> Expr:
            in_instruction = extract_bits(register.expr, fragment.element, self.row_name)
            return along_m.expr * self.rows_per_thread + in_instruction

        def order_operand(value: Value, fragment: Fragment, first_k: int) -> Value:
            register = RegisterAxis("m2", fragment.elements)
            row = locate_row(register, fragment)
            k = extract_bits(register.expr, fragment.element, "k") + first_k
            return value.take({layout.row_axis: row, n_axis: along_n.expr, k_axis: k})

        register = RegisterAxis("m2", d.elements)
        mma_axes = sort_axes([along_m, along_n, register])
        column = along_n.expr * self.columns_per_thread
        column += extract_bits(register.expr, d.element, self.column_name)
        vector, element = layout.column_axes
        positions = {
            vector: column // layout.vector_width,
            layout.row_axis: locate_row(register, d),
            element: column % layout.vector_width,
        }

        before = acc.take(positions, mma_axes)
        result = builder.constant(acc.dtype, 0, mma_axes) if self.sums_slices_apart else before
        for first_k in range(0, k_axis.extent, self.k_per_thread):
            lhs = order_operand(a, self.lhs_fragment, first_k)
            rhs = order_operand(b, self.rhs_fragment, first_k)
            order, name = -1 if self.is_swapped else 1, self.instruction.name
            operands = *(lhs, rhs)[::order], result, *scales[::order]
            multiply = builder.scaled_mma if scales else builder.mma
            result = multiply(*operands, instruction=name)
        if self.sums_slices_apart:
            result = before + result

        coordinates = enumerate_coordinates(mma_axes)
        in_acc = {axis: positions[axis].evaluate(coordinates) for axis in acc.axes}
        sources = flatten_coordinates(acc.axes, in_acc, num_points(mma_axes))
        return result.shuffle(np.argsort(sources), acc.axes)


def select_warp_mma(
    gpu: Gpu, operands: Sequence[Scalar], accumulator: DType, tf32: bool = False, min_bits: int = 8
) -> WarpMma | None:
    """Return the chip's instruction that multiplies these operands with no loss, or as `tf32`."""
    by_type: dict[DType, MmaInstruction] = {}
    for instruction in sorted(gpu.instructions, key=lambda x: x.tf32):  # tf32 wins where allowed.
        is_allowed = instruction.inputs.bits >= min_bits and (tf32 or not instruction.tf32)
        if is_allowed and instruction.accumulator is accumulator and not instruction.is_scaled:
            by_type[instruction.inputs] = instruction
    types = {operand.type for operand in operands}
    flushes = any(instruction.flushes for instruction in by_type.values())
    for choice in types, widen_small_floats(types, keeps_subnormals=not flushes):
        if len(choice) == 1 and choice <= by_type.keys():
            return WarpMma(gpu, by_type[choice.pop()])
    return None

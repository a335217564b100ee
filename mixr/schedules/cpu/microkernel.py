"""The GEMM micro-kernel keeps a register tile of mr x nr accumulators, and loops over k.

Each step loads a few vectors from a row of B, broadcasts one element of A for each of its rows, and
adds their outer product. With AVX2's 16 registers, a 6x16 tile of f32 has 12 for accumulators, 2 for
B and 1 for A.

Where the count of rows is not static, the last few strips may be two rows shorter, so that at most one
row is computed in vain. 20 rows are then 6 + 6 + 4 + 4.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from mixr.algebra import hints
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import i8
from mixr.schedules.builder import (
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    ceil_div,
    next_power_of_two,
)
from mixr.schedules.cpu.access import count_lanes
from mixr.schedules.cpu.blocking import AxisGroup, BoxPosition, Span
from mixr.schedules.cpu.costs import COSTS
from mixr.schedules.cpu.loops import divide_rounding_up, loop_over_span
from mixr.schedules.cpu.multiply_add import SIGN_SHIFT, MultiplyAdd
from mixr.targets import Cpu

K_UNROLL, COMPACT_K_UNROLL = 4, 2
MAX_MR = 8
"""A tile has at most so many rows, since each row's address takes an integer register."""
MAX_VECTORS = 4
"""A row of a tile has at most so many vectors, unless it is the only row."""
GEMV_VECTORS = 8
SHORTENING = 2
"""A short strip has so many rows fewer than the others."""
MIN_SHORT_STRIP = 3
"""With fewer rows, a tile would only wait for its accumulators."""
K_BLOCK_STEPS = 256, 128, 512
"""A block of k may have so many instructions to an accumulator. The first is the default, since
longer sums in one register lose accuracy."""

OperandReader = Callable[[BoxPosition, Expr], Value]
"""This reads B, or one row of A, at a position in the block of k and at some columns."""
Prefetch = Callable[[BoxPosition, int], None]
"""This is called before each iteration of the inner loop, with its first k and its length."""


@dataclass(frozen=True)
class MicroKernel:
    """A micro-kernel has a register tile of `mr` rows, each with `vectors` vectors of `lanes`."""

    instruction: MultiplyAdd
    mr: int
    vectors: int
    lanes: int
    has_short_strips: bool = False
    streams: tuple[int, Expr] | None = None
    """If this is set, a tile is made of runs of so many columns, which start so many runs apart."""

    @property
    def nr(self) -> int:
        """The register tile has so many columns."""
        return self.vectors * self.lanes

    def estimate_cycles(self, m: int, n: int) -> float:
        """Estimate the cycles that one step of k takes, for all the tiles of an m x n result."""
        if self.has_short_strips:
            strips = ceil_div(m, self.mr)
            short = min(-m % self.mr // SHORTENING, strips)
            heights = {self.mr: strips - short, self.mr - SHORTENING: short}
            tiles = (replace(self, mr=mr, has_short_strips=False) for mr in heights)
            return sum(tile.estimate_cycles(1, n) * heights[tile.mr] for tile in tiles)
        fma_cycles = self.mr * self.vectors / COSTS.fmas_per_cycle
        if self.instruction.has_short_pairs:
            fma_cycles *= COSTS.short_pair_factor
        elif self.instruction.adds_apart:
            fma_cycles *= COSTS.separate_add_factor
        load_cycles = (self.mr + self.vectors) / COSTS.loads_per_cycle
        step = max(fma_cycles, load_cycles, COSTS.fma_latency) + COSTS.k_step
        step += COSTS.k_step_per_vector * self.vectors
        step += COSTS.k_step_per_row * self.mr
        return ceil_div(m, self.mr) * ceil_div(n, self.nr) * step / self.instruction.k_pack

    def allow_short_strips(self) -> "MicroKernel":
        is_allowed = self.mr - SHORTENING >= MIN_SHORT_STRIP and not hints.get_scenario().is_compact
        return replace(self, has_short_strips=is_allowed)

    def list_columns(self, panel: Expr) -> list[Expr]:
        """List the columns of each vector of the tile, in the panel of B that has this number."""
        lane = RegisterAxis("z", self.lanes).expr
        width, distance = self.streams or (self.nr, ZERO)
        places = (divmod(i * self.lanes, width) for i in range(self.vectors))
        return [(distance * run + panel) * width + first + lane for run, first in places]

    def spread_streams(self, b: Builder, n_span: Span, width: int) -> "MicroKernel":
        """Take each run of a tile from its own part of a block, so that each part is one long stream.

        Memory gives a few long streams a tenth faster than it gives many short ones.
        """
        count = n_span.count_in_bounds(b)
        if isinstance(count, int):
            return replace(self, streams=(width, ZERO + ceil_div(count, self.nr)))
        tiles = divide_rounding_up(b, count, self.nr)
        return replace(self, streams=(width, b.bind_variable(tiles, n_span.size // self.nr + 1)))

    def multiply(
        self,
        b: Builder,
        k_box: Sequence[Span],
        panel: Expr,
        lhs_rows: Sequence[OperandReader],
        rhs: OperandReader,
        prefetch: Prefetch | None = None,
    ) -> list[list[Value]]:
        """Sum A * B over a block of k, from zero. Return the accumulators by row and by vector."""
        instruction, columns = self.instruction, self.list_columns(panel)
        *outer_spans, inner_span = k_box
        zero = b.constant(instruction.accumulator, 0, [RegisterAxis("z", self.lanes)])
        tile = [[IterArg(zero) for _ in columns] for _ in lhs_rows]
        accs = [acc for row in tile for acc in row]
        outer_k: dict[AxisGroup, Expr] = {}

        def emit_steps(first: Expr, count: int) -> None:
            if prefetch:
                prefetch(outer_k | {inner_span.group: first}, count)
            for step in range(0, count, instruction.k_pack):
                k = outer_k | {inner_span.group: first + step + instruction.k_axis.expr}
                rhs_vectors = [rhs(k, column) for column in columns]
                for lhs, row in zip(lhs_rows, tile):
                    for acc, column, rhs_vector in zip(row, columns, rhs_vectors):
                        acc.value = instruction.accumulate(acc.value, lhs(k, column), rhs_vector)

        with ExitStack() as loops:
            for span in outer_spans:
                outer_k[span.group] = loops.enter_context(loop_over_span(b, span, 1, accs))
            self._unroll_k_loop(b, inner_span, accs, emit_steps)
        return [[acc.value for acc in row] for row in tile]

    def compute_compensation(
        self, b: Builder, k_box: Sequence[Span], panel: Expr, rhs: OperandReader
    ) -> list[Value]:
        """Compute what shifting A by 128 adds to each column's sum. See `MultiplyAdd`."""
        shift = b.constant(i8, -SIGN_SHIFT)
        (row,) = replace(self, mr=1).multiply(b, k_box, panel, [lambda k, column: shift], rhs)
        return row

    def _unroll_k_loop(
        self,
        b: Builder,
        span: Span,
        accs: Sequence[IterArg],
        emit_steps: Callable[[Expr, int], None],
    ) -> None:
        """Emit an unrolled loop over a span, and its remainder. `emit_steps` takes a start and a count."""
        instruction, k_pack = self.instruction, self.instruction.k_pack
        unroll = COMPACT_K_UNROLL if hints.get_scenario().is_compact else K_UNROLL
        if instruction.adds_apart:
            unroll = 1  # LLVM would regroup unrolled integer additions, and run out of registers.
        count, stride = span.count_in_bounds(b), unroll * k_pack

        if isinstance(count, int):
            done = 0
            if count >= 2 * stride:
                done = count // stride * stride
                with b.loop(count // stride, accs) as i:
                    emit_steps(i * stride, stride)
            if count > done:
                emit_steps(ZERO + done, count - done)
            return

        iterations = b.apply("arith.divui", count, stride)
        if span.size >= stride:
            with b.for_range(b.index(ZERO), iterations, 1, accs) as i:
                emit_steps(b.bind_variable(i, span.size // stride) * stride, stride)
        if span.has_remainder(stride):
            stop = divide_rounding_up(b, count, k_pack)
            with b.for_range(iterations * unroll, stop, 1, accs) as i:
                emit_steps(b.bind_variable(i, ceil_div(span.size, k_pack)) * k_pack, k_pack)


class Strip:
    """This is the strip with some number, of those that cover `count` rows, at most `max_count`."""

    def __init__(
        self, b: Builder, microkernel: MicroKernel, number: Expr, count: Value | int, max_count: int
    ):
        self.b, self._mr, self.number, self._count = b, microkernel.mr, number, count
        self.first = number * self._mr
        self.height: Value | int = self._mr
        self._is_short: Value | None = None
        if microkernel.has_short_strips and isinstance(count, Value):
            strips = divide_rounding_up(b, count, self._mr)
            short = b.apply("arith.divui", strips * self._mr - count, SHORTENING).min(strips)
            short_before = b.index(number) + short - strips
            first = b.index(self.first) - short_before.max(0) * SHORTENING
            self.first, self._is_short = b.bind_variable(first, max_count), short_before >= 0
            self.height = self._is_short.select(b.index(ZERO + self._mr) - SHORTENING, self._mr)

    def count_rows(self) -> Value:
        """Count those of its rows that exist."""
        return (self.b.index(self.first * -1) + self._count).min(self.height)

    def branch_on_height(self) -> Iterator[int]:
        """Yield each height that the strip may have, within the branch in which it has that."""
        if self._is_short is None:
            yield self._mr
            return
        with self.b.if_then(self._is_short):
            yield self._mr - SHORTENING
        with self.b.or_else():
            yield self._mr


def list_microkernels(
    cpu: Cpu, instruction: MultiplyAdd, m: int, n: int, with_slow: bool = False
) -> list[MicroKernel]:
    """List the register tiles that fit in a CPU's registers, the quickest for an m x n result first."""
    lanes = count_lanes(cpu, instruction.accumulator)
    m, n = max(hint(m), 1), max(hint(n), lanes) if is_symbolic(n) else n
    lanes = min(lanes, max(2, next_power_of_two(n)))
    # One register holds an element of A. Without an FMA, integers need another for a product.
    reserved = 1 if instruction.accumulator.is_float else 2
    reserved += instruction.has_short_pairs  # The pairs are added by a product with ones.
    kernels = []
    if m == 1:
        kernels.append(MicroKernel(instruction, 1, GEMV_VECTORS, lanes))
    # Loads take a share of the vector units from products of integers, so each broadcast must serve twice.
    fewest = 2 if instruction.k_pack > 1 and instruction.adds_apart and n > lanes else 1
    for vectors in range(1 if with_slow else fewest, MAX_VECTORS + 1):
        max_mr = min((cpu.vector_registers - vectors - reserved) // vectors, MAX_MR, m)
        for mr in range(max(1, max_mr - 2), max_mr + 1):
            kernels.append(MicroKernel(instruction, mr, vectors, lanes))
    return sorted(kernels, key=lambda kernel: kernel.estimate_cycles(m, n))


def subtract_compensation(
    tile: list[list[Value]], compensation: Sequence[Value]
) -> list[list[Value]]:
    return [[acc - excess for acc, excess in zip(row, compensation)] for row in tile]

"""This module prepacks quantized weights as they are, and decodes them as a GEMM needs them.

The levels and each parameter have a table, whose layout is [batch][vector of columns][k][lane]. An
entry for the levels is a word with 8 or 4 steps of k, and one for a parameter serves its whole period.
No block size enters, so all variants of a kernel share the tables.

With few rows, each weight is decoded in registers, and a scale multiplies the sum of a unit of k. With
more, a task decodes each block of B once, into the panels that the micro-kernel reads from its cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from mixr.algebra.index import Expr, delinearize, linearize, num_points, packed_strides
from mixr.algebra.scalar import Scalar, cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import DType, f32, i32
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, CpuEvaluator
from mixr.schedules.cpu.blocking import BoxPosition, Span, linearize_in_box, measure_stride
from mixr.schedules.cpu.gemm_problem import CpuGemmProblem
from mixr.schedules.cpu.loops import loop_over_span
from mixr.schedules.cpu.microkernel import MAX_VECTORS, MicroKernel, OperandReader
from mixr.schedules.cpu.packing import PackedPanels

FRACTION_BITS, EXPONENT_BIAS = 23, 127
EXPONENT_MASK = 0xFF << FRACTION_BITS
HALF_WORD_BITS = 16

EntryMaker = Callable[[CpuEvaluator, Point, Expr], Value]
"""This computes a table's entry, from its first step along the innermost group of k."""


class _Table:
    """A table has an entry for each column, and each `period` steps of the k on which `node` depends."""

    def __init__(
        self, problem: CpuGemmProblem, lanes: int, node: Scalar, dtype: DType, period: int
    ):
        assert problem.quantized
        self.problem, self.lanes, self.node = problem, lanes, node
        self.dtype, self.period = dtype, period
        *outer, self.inner = problem.k_groups
        self.outer = [group for group in outer if not node.vars.isdisjoint(group)]
        entries = ceil_div(round_up(num_points(self.inner), problem.quantized.unit), period)
        vectors = ceil_div(num_points(problem.spec.n), lanes)
        self.shape = [
            num_points(problem.spec.batch),
            vectors,
            *map(num_points, self.outer),
            entries,
        ]
        self.strides = packed_strides([*self.shape, lanes])
        overhang = (MAX_VECTORS - 1) * self.strides[1]  # The last tile may read so far.
        length = math.prod(self.shape) * lanes + overhang
        self.alloc = host.AllocOp(buffer_type(dtype, length), constant=True)

    def build_prepack(self, make_entry: EntryMaker) -> ScheduledKernel:
        """Build the kernel that fills the table, one vector of columns to a task."""
        spec, evaluator = self.problem.spec, CpuEvaluator(self.problem.cpu)
        b, (batches, vectors, *k_shape) = evaluator.b, self.shape
        width = self.lanes if measure_stride(self.node, spec.n) <= 1 else 1
        with (
            b.parallel(batches * vectors) as task,
            b.loop(math.prod(k_shape)) as entry,
            b.loop(self.lanes // width) as part,
        ):
            batch, vector = delinearize(task, [batches, vectors])
            lane = part * width + RegisterAxis("z", width).expr
            *outer, inner = delinearize(entry, k_shape)
            point = Point().along(spec.batch, batch).along(spec.n, vector * self.lanes + lane)
            for group, position in zip(self.outer, outer):
                point = point.along(group, position)
            value = make_entry(evaluator, point, inner * self.period)
            offset = task * self.strides[1] + entry * self.lanes + lane
            evaluator.memory.store(value, b.argument(self.alloc.result), offset)
        return ScheduledKernel(b, batches * vectors)

    def locate(self, batch: Expr, vector: Expr, k: BoxPosition) -> Expr:
        """Return the offset of the first lane of an entry. `k` counts from the start of each group."""
        position = [
            batch,
            vector,
            *(k[group] for group in self.outer),
            k[self.inner] // self.period,
        ]
        return linearize(position, self.strides[:-1])


class QuantizedTables:
    """These are the tables of one GEMM's weights."""

    def __init__(self, problem: CpuGemmProblem, lanes: int):
        assert problem.quantized
        self.weights = weights = problem.quantized
        self.levels = _Table(problem, lanes, weights.level, i32, i32.bits // weights.bits)
        self.parameters = [
            _Table(problem, lanes, node, node.type, period)
            for node, period in weights.parameters.items()
        ]
        self.allocs = [table.alloc for table in (self.levels, *self.parameters)]

    def build_prepacks(self) -> list[ScheduledKernel]:
        """Build the kernel that fills each table."""
        parameters = (x.build_prepack(partial(self._read_parameter, x)) for x in self.parameters)
        return [self.levels.build_prepack(self._pack_word), *parameters]

    def _read_parameter(
        self, table: _Table, evaluator: CpuEvaluator, point: Point, k: Expr
    ) -> Value:
        return evaluator.evaluate(table.node, point.along(table.inner, k))

    def _pack_word(self, evaluator: CpuEvaluator, point: Point, k: Expr) -> Value:
        weights, b, field = self.weights, evaluator.b, RegisterAxis("field", self.levels.period)
        point = point.along(self.levels.inner, k + field.expr)
        (integer,), is_unsigned = weights.level.args, weights.lowest >= 0
        level = evaluator.evaluate(cast(integer, i32, is_unsigned), point)
        shifted = (level - weights.lowest) << b.index(field.expr * weights.bits, i32)
        return shifted.reduce("arith.ori", [field])


class BlockDecoder:
    """This class decodes one block of B, in one batch."""

    def __init__(
        self,
        evaluator: CpuEvaluator,
        tables: QuantizedTables,
        microkernel: MicroKernel,
        batch: Expr,
        k_box: Sequence[Span],
        n_span: Span,
    ):
        self.evaluator, self.b, self.tables = evaluator, evaluator.b, tables
        self.microkernel, self.batch, self.k_box, self.n_span = microkernel, batch, k_box, n_span
        self.weights, self.lane = tables.weights, RegisterAxis("z", microkernel.lanes)
        self.inner = k_box[-1].group

    def fill(self, panels: PackedPanels) -> None:
        """Decode the block into panels of floats, and meanwhile prefetch the next along k."""
        b, lanes, vectors = self.b, self.lane.extent, self.microkernel.vectors
        with (
            loop_over_span(b, self.n_span, self.microkernel.nr) as panel,
            b.loop(vectors) as number,
            self._loop_over_units([]) as unit,
        ):
            vector = panel * vectors + number
            self._prefetch(vector, self._advance(unit, self.k_box[-1].size))
            parameters = self._load_parameters(vector, unit)
            with self._loop_over_words(unit, []) as k:
                for step, weight in enumerate(
                    self._decode(self.weights.value, vector, k, parameters)
                ):
                    row = linearize_in_box(panels.k_box, self._advance(k, step))
                    panels.store(row, vector * lanes + self.lane.expr, weight)

    def multiply(self, panel: Expr, lhs_rows: Sequence[OperandReader]) -> list[list[Value]]:
        """Do as the micro-kernel does, with each weight decoded in registers."""
        b, count = self.b, self.microkernel.vectors
        vectors = [panel * count + i for i in range(count)]
        scaled, scale = self.weights.split_scale()
        zero = b.constant(f32, 0, [self.lane])
        totals = [IterArg(zero) for _ in vectors for _ in lhs_rows]
        with self._loop_over_units(totals) as unit:
            sums = [IterArg(zero) for _ in totals]
            parameters = [self._load_parameters(vector, unit) for vector in vectors]
            for vector in vectors:
                self._prefetch(vector + count, unit)
            with self._loop_over_words(unit, sums) as k:
                columns = [
                    self._decode(scaled, v, k, given) for v, given in zip(vectors, parameters)
                ]
                for step in range(self.tables.levels.period):
                    factors = [lhs(self._advance(k, step), panel).to(f32) for lhs in lhs_rows]
                    for i, weight in enumerate(map(next, columns)):
                        for factor, acc in zip(factors, sums[i::count]):
                            acc.value = factor.fma(weight, acc.value)
            for i, given in enumerate(parameters):
                factor = self.evaluator.evaluate(scale, Point(), given) if scale else None
                for total, acc in zip(totals[i::count], sums[i::count]):
                    total.value = (
                        acc.value.fma(factor, total.value) if factor else acc.value + total.value
                    )
        return [[x.value for x in totals[i : i + count]] for i in range(0, len(totals), count)]

    @contextmanager
    def _loop_over_units(self, state: Sequence[IterArg]) -> Iterator[BoxPosition]:
        with ExitStack() as loops:
            steps = [*(1 for _ in self.k_box[:-1]), self.weights.unit]
            yield {
                span.group: loops.enter_context(loop_over_span(self.b, span, step, state)) * step
                for span, step in zip(self.k_box, steps)
            }

    @contextmanager
    def _loop_over_words(
        self, unit: BoxPosition, state: Sequence[IterArg]
    ) -> Iterator[BoxPosition]:
        steps = self.tables.levels.period
        with self.b.loop(self.weights.unit // steps, state) as word:
            yield self._advance(unit, word * steps)

    def _advance(self, k: BoxPosition, steps: Expr | int) -> BoxPosition:
        return {**k, self.inner: k[self.inner] + steps}

    def _locate(self, table: _Table, vector: Expr, k: BoxPosition) -> Expr:
        in_groups = {span.group: span.start + k[span.group] for span in self.k_box}
        return table.locate(self.batch, self.n_span.start // table.lanes + vector, in_groups)

    def _load(self, table: _Table, vector: Expr, k: BoxPosition) -> Value:
        offset = self._locate(table, vector, k) + self.lane.expr
        return self.evaluator.memory.load(self.b.argument(table.alloc.result), offset)

    def _load_parameters(self, vector: Expr, unit: BoxPosition) -> dict[Scalar, Value]:
        return {table.node: self._load(table, vector, unit) for table in self.tables.parameters}

    def _prefetch(self, vector: Expr, unit: BoxPosition) -> None:
        for table in self.tables.levels, *self.tables.parameters:
            if table.shape[-1] > 1:
                first, length = self._locate(table, vector, unit), self.weights.unit * table.lanes
                line = CACHE_LINE_BYTES // table.dtype.bytes
                for offset in range(0, ceil_div(length, table.period), line):
                    self.b.prefetch(self.b.argument(table.alloc.result), first + offset)

    def _decode(
        self, formula: Scalar, vector: Expr, k: BoxPosition, parameters: dict[Scalar, Value]
    ) -> Iterator[Value]:
        """Yield a formula's value for each level in a word.

        A level needs no shift and no conversion. It stays where it is in the fraction of a float, whose
        exponent makes its lowest bit worth 1. One mask picks both the level and, from a field of ones,
        that exponent. One exact subtraction then removes both the leading 1 and the zero point.
        """
        b, weights, evaluate = self.b, self.weights, self.evaluator.evaluate
        word, centering = self._load(self.tables.levels, vector, k), weights.find_centering()
        zero = evaluate(centering.args[1], Point(), parameters) if centering else b.constant(f32, 0)
        for position in range(0, i32.bits, weights.bits):
            shift = position % HALF_WORD_BITS
            half = word if position == shift else b.apply("arith.shrui", word, HALF_WORD_BITS)
            exponent = FRACTION_BITS - shift
            mask = (EXPONENT_BIAS + exponent) << FRACTION_BITS | ((1 << weights.bits) - 1) << shift
            biased = ((half | EXPONENT_MASK) & mask).bitcast(f32)
            level = biased - (zero + (2**exponent - weights.lowest))
            given = parameters | {centering or weights.level: level}
            yield evaluate(formula, Point(), given).to(f32)

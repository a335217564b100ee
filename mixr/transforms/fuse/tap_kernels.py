"""Build the kernels that fill a resize's tables in each call, where an axis has a symbolic length.

They follow `SamplingLine.tabulate_taps` step by step: positions in exact integers, weights in f64.
"""

from collections.abc import Mapping
from functools import partial, reduce

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, Predicate, RangeCheck, Var, simplify_predicate
from mixr.algebra.kernel_spec import MapReduce, Store, Taps
from mixr.algebra.scalar import Index, Reduce, Scalar, apply, cast, constant
from mixr.dialects.migraphx import Shaped
from mixr.dialects.migraphx.resize import SamplingLine
from mixr.dialects.migraphx.scalars import clamp, compare, compare_floats, select
from mixr.dtypes import DType, f64, i64
from mixr.transforms.fuse.buffers import TapTable

MAX_UNROLLED_TAPS = 4
"""One point of a kernel computes all of an output's weights if they are at most so many."""


def allocate_taps(line: SamplingLine, dtype: DType) -> Taps:
    """Return the empty tables of an axis, with weights of this type."""
    length = line.stretch.new
    first = TapTable(Shaped.of([length], line.position_type), name="first")
    if line.count == 1:
        return Taps(1, first, None)
    return Taps(line.count, first, TapTable(Shaped.of([line.count, length], dtype), name="weights"))


def build_tap_kernels(tables: Mapping[Taps, SamplingLine]) -> list[MapReduce]:
    """Return the kernels that fill some tables. The axes that have few taps share one."""
    short = [taps for taps in tables if sizes.is_at_most(taps.count, MAX_UNROLLED_TAPS)]
    kernels = [_fill_by_rows(taps, line) for taps, line in tables.items() if taps not in short]
    if short:
        length = reduce(sizes.maximum, (tables[taps].stretch.new for taps in short))
        output = Var("output", length)
        stores = (store for taps in short for store in _fill_unrolled(taps, tables[taps], output))
        kernels.append(MapReduce(tuple(stores), (output,), ()))
    return kernels


def test_inside(line: SamplingLine, output: Expr) -> Scalar:
    """Return whether an output's position is within the source."""
    last = constant(i64, (line.stretch.old - 1) * line.denominator)
    return apply("arith.cmpi", _Position(line, output).numerator, last, flag="ule")


def _fill_unrolled(taps: Taps, line: SamplingLine, output: Var) -> list[Store]:
    at, position = output.expr, _Position(line, output.expr)
    exists = simplify_predicate([RangeCheck(at, line.stretch.new)])
    stores = [taps.first.store(position.find_first_tap(), (at,), exists)]
    if taps.weights is not None:
        weights = [position.weigh(ZERO + tap) for tap in range(taps.count)]
        total = reduce(partial(apply, "arith.addf"), weights)
        for tap, weight in enumerate(weights):
            stores.append(_store_weight(taps, line, weight, total, (ZERO + tap, at), exists))
    return stores


def _fill_by_rows(taps: Taps, line: SamplingLine) -> MapReduce:
    output, tap, term = (
        Var("output", line.stretch.new),
        Var("tap", taps.count),
        Var("term", taps.count),
    )
    position = _Position(line, output.expr)
    total = Reduce(f64, "arith.addf", (term,), position.weigh(term.expr))
    stores = (
        _store_weight(taps, line, position.weigh(tap.expr), total, (tap.expr, output.expr), ()),
        taps.first.store(position.find_first_tap(), (output.expr,), (RangeCheck(tap.expr, 1),)),
    )
    return MapReduce(stores, (output,), (tap,))


def _store_weight(
    taps: Taps,
    line: SamplingLine,
    weight: Scalar,
    total: Scalar,
    at: tuple[Expr, Expr],
    when: Predicate,
) -> Store:
    if line.op.excludes_outside or _may_widen(line):
        weight = apply("arith.divf", weight, total)
    return taps.weights.store(weight, at, when)


def _may_widen(line: SamplingLine) -> bool:
    up, down = line.stretch.ratio
    return line.op.antialiases and not sizes.is_at_most(down, up)


def _apply(name: str, a: Scalar, b: Scalar | float) -> Scalar:
    """Apply an `arith` op to two integers or two floats, of which the second may be a number."""
    other = b if isinstance(b, Scalar) else constant(a.type, b)
    return apply(f"arith.{name}{'f' if a.type.is_float else 'i'}", a, other)


_add, _subtract, _multiply = (partial(_apply, name) for name in ("add", "sub", "mul"))


class _Position:
    """This is where one output lies in the source."""

    def __init__(self, line: SamplingLine, output: Expr):
        self.line = line
        self.numerator = _add(_multiply(Index(i64, output), line.slope), line.start)

    def find_first_tap(self) -> Scalar:
        line, old = self.line, self.line.stretch.old
        if line.op.is_nearest:
            first = self._divide(_add(self.numerator, line.bias))
        else:
            first = _add(self._divide(self.numerator), 1 - line.reach)
        if line.backwards:
            first = _subtract(constant(i64, old - line.count), first)
        first = clamp(first, constant(i64, 1 - line.count), constant(i64, old - 1), i64)
        return cast(first, line.position_type)

    def weigh(self, tap: Expr) -> Scalar:
        """Return a tap's weight, before it is divided by the sum of them all."""
        line, below = self.line, self._divide(self.numerator)
        offset = Index(i64, (line.count - 1 - tap if line.backwards else tap) + 1 - line.reach)
        rest = _subtract(self.numerator, _multiply(below, line.denominator))
        beyond = _apply("div", cast(rest, f64), line.denominator)
        distance = apply("math.absf", _subtract(cast(offset, f64), beyond))
        if _may_widen(line):
            up, down = line.stretch.ratio
            narrowing = _apply("div", constant(f64, sizes.minimum(up, down)), down)
            distance = _multiply(distance, narrowing)
        weight = self._filter(distance)
        if not line.op.excludes_outside:
            return weight
        old = constant(i64, line.stretch.old)
        is_inside = apply("arith.cmpi", _add(below, offset), old, flag="ult")
        return select(is_inside, weight, constant(f64, 0))

    def _filter(self, d: Scalar) -> Scalar:
        op, a = self.line.op, self.line.op.coefficient

        def measure_lack(limit: int) -> Scalar:
            return apply("arith.maximumf", _subtract(constant(f64, limit), d), constant(f64, 0))

        if op.choice("mode") == "linear":
            return measure_lack(1)
        outer = _multiply(_multiply(_subtract(d, 1), a), _multiply(*[measure_lack(2)] * 2))
        if op.type.dtype is f64:
            rest = _subtract(_subtract(_multiply(_multiply(d, d), a + 2), d), 1)
            inner = _multiply(_subtract(d, 1), rest)
        else:
            inner = _add(_multiply(_multiply(_subtract(_multiply(d, a + 2), a + 3), d), d), 1)
        return select(compare_floats("ole", d, 1), inner, outer)

    def _divide(self, numerator: Scalar) -> Scalar:
        """Divide by the line's denominator, and round down."""
        divisor = self.line.denominator
        is_negative = compare("lt", numerator, constant(i64, 0), i64)
        lowered = select(is_negative, _subtract(numerator, divisor - 1), numerator)
        return apply("arith.divsi", lowered, constant(i64, divisor))

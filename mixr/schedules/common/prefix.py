"""The scan schedules of all targets share the scan of a thread's registers, and a long row's parts."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import (
    ZERO,
    Expr,
    RangeCheck,
    Var,
    delinearize_onto,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import MapReduce, Scan, Store
from mixr.schedules.builder import Axes, Builder, Value
from mixr.schedules.common.launches import Launches


@dataclass(frozen=True)
class RegisterScan:
    """This class scans arrays of registers by a kernel's combiner."""

    b: Builder
    spec: Scan

    def make_identity(self, axes: Axes = ()) -> Value:
        dtype = self.spec.source.type
        return self.b.constant(dtype, scalar.identity(self.spec.combiner, dtype), axes)

    def combine(self, earlier: Value, later: Value) -> Value:
        return self.b.apply(self.spec.combiner, earlier, later)

    def scan(self, value: Value, axis: Var, exclusive: bool) -> tuple[Value, Value]:
        """Return the scan along an axis, and the total.

        This is Sklansky's network: in each step, the last element of a block joins all of the next.
        """
        value, half, i = value.broadcast([axis]), 1, axis.expr
        while half < axis.extent:
            last = value.take(
                {axis: (i // (2 * half) * (2 * half) + half - 1) % axis.extent}, [axis]
            )
            is_first_block = self.b.test_predicate((RangeCheck(i // half % 2, 1),))
            value, half = is_first_block.select(value, self.combine(last, value)), 2 * half
        total = value.take({axis: ZERO + (axis.extent - 1)})
        if exclusive:
            is_first = self.b.test_predicate((RangeCheck(i, 1),))
            value = is_first.select(self.make_identity(), value.take({axis: (i - 1) % axis.extent}))
        return value, total


@dataclass(frozen=True)
class PartTotals:
    """A row is cut into `count` parts of `length`. An earlier launch totals each but the last."""

    spec: Scan
    count: int
    length: int
    buffer: SSAValue

    @staticmethod
    def allocate(launches: Launches, spec: Scan, count: int, length: int) -> "PartTotals":
        buffer = launches.allocate(spec.source.type, (count - 1) * num_points(spec.rows))
        return PartTotals(spec, count, length, buffer)

    def locate(self, row: Expr, part: Expr) -> Expr:
        return part * num_points(self.spec.rows) + row

    def to_map_reduce(self) -> MapReduce:
        """Return the kernel that fills the buffer."""
        spec, part, inner = self.spec, Var("part", self.count - 1), Var("inner", self.length)
        position = part.expr * self.length + inner.expr
        at = delinearize_onto(position, spec.scanned)
        term = scalar.substitute(spec.source, at)
        # A part may pass the end of a symbolic row. Its total then reaches nothing that is stored.
        if inside := simplify_predicate([RangeCheck(position, num_points(spec.scanned))]):
            loads = (x for x in scalar.find_loads([term]) if not x.vars.isdisjoint(position.vars))
            masked: dict[scalar.Scalar, scalar.Scalar] = {
                x: scalar.Load(x.type, x.buffer, x.offset, (*x.predicate, *inside)) for x in loads
            }
            term = scalar.substitute(term, {}, masked)
        total = scalar.Reduce(term.type, spec.combiner, (inner,), term)
        store = Store(total, self.buffer, self.locate(flatten(spec.rows), part.expr))
        return MapReduce((store,), tuple(x for x in (part, *spec.rows) if x.extent > 1), ())

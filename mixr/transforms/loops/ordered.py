"""These patterns write a top-k, a scan and a scatter as the loops of a textbook."""

from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Scan, Scatter, TopK
from mixr.dialects import kernel
from mixr.dtypes import i64
from mixr.transforms.loops.builder import INDEX, Carried
from mixr.transforms.loops.kernels import LowerKernel
from mixr.transforms.loops.nest import NestBuilder


class LowerScan(LowerKernel[Scan]):
    """A scan keeps a running total: out[i, j] = x[i, 0] + ... + x[i, j]."""

    OP = kernel.ScanOp

    def build(self, spec: Scan, nest: NestBuilder) -> None:
        with nest.loops(spec.rows):
            total = nest.accumulator("acc", spec.combiner, spec.source.type, spec.scanned)
            with nest.loops(spec.scanned, total):
                term = nest.value(spec.source)
                if not spec.exclusive:
                    total.add(term)
                nest.define(spec.acc, total.result)
                nest.write(spec.stores)
                if spec.exclusive:
                    total.add(term)


class LowerScatter(LowerKernel[Scatter]):
    """A scatter copies one line of its targets, applies each update in turn, and stores the line."""

    OP = kernel.ScatterOp

    def build(self, spec: Scatter, nest: NestBuilder) -> None:
        target = Var("t", num_points(spec.targets))
        spec = spec.substitute(delinearize_onto(target.expr, spec.targets))
        with (
            nest.scratch("line", spec.initial.type, [target]) as line,
            nest.loops(spec.batch + spec.columns),
        ):
            with nest.loops([target]):
                nest.store(nest.value(spec.initial), line, nest.positions([target]))
            with nest.loops(spec.updates):
                at = [_to_index(nest, nest.value(spec.position), "target")]
                update = nest.value(spec.update)
                if spec.combiner:
                    earlier = nest.load(line, at, "earlier")
                    update = nest.apply(spec.combiner, earlier, update, name="combined")
                nest.store(update, line, at)
            with nest.loops([target]):
                nest.define(spec.acc, nest.load(line, nest.positions([target]), "acc"))
                nest.write(spec.stores)


class LowerTopK(LowerKernel[TopK]):
    """A top-k sorts the positions of each row by a bottom-up merge sort, and stores the first few.

    Each pass merges pairs of sorted runs from one row of `order` into the other.
    """

    OP = kernel.TopKOp

    def build(self, spec: TopK, nest: NestBuilder) -> None:
        candidate, rank = Var("c", spec.length), Var("k", spec.count)
        flat = delinearize_onto(candidate.expr, spec.candidates)
        spec = spec.substitute(flat | delinearize_onto(rank.expr, spec.ranks))
        key = scalar.cast(spec.source, spec.source.type.computed)
        passes = Var("pass", (spec.length - 1).bit_length())
        with (
            nest.scratch("keys", key.type, [candidate]) as keys,
            nest.scratch("order", i64, [Var("side", 2), candidate]) as order,
            nest.loops(spec.rows),
        ):
            with nest.loops([candidate]):
                at, position = nest.positions([candidate]), scalar.Index(i64, candidate.expr)
                nest.store(nest.value(key), keys, at)
                nest.store(nest.value(position), order, [nest.constant(INDEX, 0), *at])
            if passes.extent:
                with nest.loops([passes]):
                    self._merge_runs(spec, nest, keys, order, passes)
            with nest.loops([rank]):
                side = nest.constant(INDEX, passes.extent % 2)
                best = nest.load(order, [side, *nest.positions([rank])], "best")
                with nest.bind(candidate, _to_index(nest, best, "position")):
                    nest.define(spec.value, nest.value(spec.source))
                    position = scalar.Index(spec.position.type, candidate.expr)
                    nest.define(spec.position, nest.value(position))
                nest.write(spec.stores)

    def _merge_runs(
        self, spec: TopK, nest: NestBuilder, keys: SSAValue, order: SSAValue, passes: Var
    ) -> None:
        zero, length = nest.constant(INDEX, 0), spec.length
        source, destination = nest.index(passes.expr % 2), nest.index((passes.expr + 1) % 2)
        width = nest.apply("arith.shli", 1, nest.index(passes.expr), name="width")
        pair = nest.apply("arith.muli", width, 2, name="pair")
        left, right = Carried("left", zero), Carried("right", zero)

        def step_past(start: SSAValue, name: str) -> SSAValue:
            beyond = nest.apply("arith.addi", start, width, name="beyond")
            return nest.apply("arith.minui", beyond, length, name=name)

        def read_head(head: Carried) -> tuple[SSAValue, SSAValue]:
            inside = nest.apply("arith.minui", head.value, length - 1, name="inside")
            position = nest.load(order, [source, inside], f"{head.name}_position")
            at = _to_index(nest, position, f"{head.name}_index")
            return position, nest.load(keys, [at], f"{head.name}_key")

        with nest.loop("out", length, left, right) as out:
            offset = nest.apply("arith.remui", out, pair, name="offset")
            start = nest.apply("arith.subi", out, offset, name="start")
            middle = step_past(start, "middle")
            end, begins = step_past(middle, "end"), nest.compare("eq", offset, 0, "begins")
            for head, first in (left, start), (right, middle):
                head.value = nest.apply("arith.select", begins, first, head.value, name=head.name)
            (left_position, left_key), (right_position, right_key) = map(read_head, (left, right))
            has_right = nest.compare("ult", right.value, end, "has_right")
            is_better = self._precedes(spec, nest, right_key, left_key)
            takes_right = nest.apply(
                "arith.ori",
                nest.compare("uge", left.value, middle, "left_is_done"),
                nest.apply("arith.andi", has_right, is_better, name="right_wins"),
                name="takes_right",
            )
            taken = nest.apply(
                "arith.select", takes_right, right_position, left_position, name="taken"
            )
            nest.store(taken, order, [destination, out])
            for head, steps in (left, (0, 1)), (right, (1, 0)):
                choices = (nest.constant(INDEX, step) for step in steps)
                step = nest.apply("arith.select", takes_right, *choices, name="step")
                head.value = nest.apply("arith.addi", head.value, step, name=f"{head.name}_next")

    def _precedes(self, spec: TopK, nest: NestBuilder, a: SSAValue, b: SSAValue) -> SSAValue:
        """Return whether `a` is strictly better than `b`. A NaN is greater than any number."""
        greater, lesser = (a, b) if spec.descending else (b, a)
        if not spec.source.type.is_float:
            return nest.compare("ugt" if spec.unsigned else "sgt", greater, lesser, "is_better")
        is_number = nest.compare("ord", lesser, lesser, "is_number")
        is_above = nest.compare("ugt", greater, lesser, "is_above")
        return nest.apply("arith.andi", is_number, is_above, name="is_better")


def _to_index(nest: NestBuilder, position: SSAValue, name: str) -> SSAValue:
    return nest.apply("arith.index_cast", position, to=INDEX, name=name)

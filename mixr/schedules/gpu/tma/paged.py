"""TMA loads a tile of a paged cache in several boxes, each from the page that a table gives."""

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Expr, RangeCheck, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Apply, At, Load, Scalar, cast
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.tma.tiled import TmaTiledView

RUNS = 256, 128, 64, 32, 16, 8
"""A box has one of these counts of lines. The swizzle repeats after the least."""


def find_gathered_load(value: Scalar) -> At | None:
    """Return a value as a gather of a plain load, if it is one but for widening and rounding back."""
    gather = value.args[0] if isinstance(value, Apply) and value.op == "arith.truncf" else value
    if isinstance(gather, At) and isinstance(load := cast(gather.body, value.type), Load):
        return At(load.type, gather.axis, gather.position, load)
    return None


@dataclass(frozen=True)
class TmaPagedView:
    """Each `run` lines lie in one page. `pool` has those lines, in a plane that depends on the page."""

    pool: TmaTiledView
    run: Var
    """This axis counts the runs."""
    page: Var
    position: Scalar

    @staticmethod
    def match(value: Scalar, lines: Axes, elements: Axes) -> "TmaPagedView | None":
        gather, count = find_gathered_load(value), num_points(lines)
        if not gather or not isinstance(load := gather.body, Load) or load.predicate:
            return None
        for length in (n for n in RUNS if sizes.divides(n, count)):
            run, line = Var("run", count // length), Var("line_of_run", length)
            moved = delinearize_onto(run.expr * length + line.expr, lines)
            position = scalar.substitute(gather.position, moved)
            if position.vars.isdisjoint([line, *elements]):
                offset = load.offset.substitute(moved)
                if pool := TmaTiledView.match(load.buffer, offset, (line,), elements):
                    return TmaPagedView(pool, run, gather.axis, position)
        return None

    @property
    def line_stride(self) -> int:
        return self.pool.line_stride

    def count_box_lines(self, tile_lines: int) -> int:
        return math.gcd(self.pool.shape[1], tile_lines)

    def make_tensor_map(self, block: ThreadBlock, lines: int) -> SSAValue:
        return self.pool.make_tensor_map(block, self.count_box_lines(lines))

    def look_up(self, evaluator: Evaluator, point: Point, line: Expr) -> tuple[Point, Expr]:
        """Read the table. Return the point of the box that starts at a line, and its line in the run.

        A box past the end starts past the run, so that TMA fills it with zeros.
        """
        b, length = evaluator.b, self.pool.shape[1]
        point = point.along([self.run], line // length)
        page = b.bind_variable(evaluator.evaluate(self.position, point), self.page.extent)
        exists = b.test_predicate((RangeCheck(line // length, self.run.extent),))
        within = exists.select(b.index(line % length), length)
        return point.along([self.page], page), b.bind_variable(within, length + 1)

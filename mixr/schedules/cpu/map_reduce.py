"""The memory-bound forms on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.forms import MapReduce, Resample
from mixr.algebra.index import Expr, Var, delinearize, spread, volume
from mixr.dtypes import i64
from mixr.schedules.builder import Builder, Element, ceil_div, power_of_two
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.resample import Walk, compute_strip
from mixr.schedules.rows import (
    SHORT_ROW,
    Sweep,
    compute_rows,
    longest_row,
    runs_along_rows,
    transposition,
)
from mixr.schedules.space import Candidate, varied
from mixr.targets import Cpu

TASK_ELEMENTS = 1 << 14
"""Work in one task: enough to pay for handing it to a thread."""


class _Steps:
    """A kernel of equal steps, some to each task."""

    def __init__(self, cpu: Cpu, shape: Sequence[int], elements_a_step: int):
        self.b, self.shape = Builder(i64), shape
        self.evaluator = Evaluator(self.b, cpu.vector_bytes)
        self.count = volume(Var("", n) for n in shape)
        self.share = min(self.count, ceil_div(TASK_ELEMENTS, elements_a_step))
        self.tasks = ceil_div(self.count, self.share)

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, ...]]:
        b = self.b
        with b.parallel(self.tasks) as task:
            start = b.index(task * self.share)
            with b.between(start, (start + self.share).at_most(self.count)) as step:
                yield delinearize(b.variable(step, self.count), self.shape)

    @property
    def scheduled(self) -> Scheduled:
        return Scheduled(self.b, self.tasks)


def _merged_inner(form: MapReduce) -> tuple[Var, ...]:
    """The innermost rows that every index walks through evenly, so that a vector can span them."""
    for first in range(len(form.rows) - 1):
        axes = form.rows[first:]
        flat = Var("flat", volume(axes))
        merged = spread(flat.expr, axes)
        if all(index.substitute(merged).stride(flat) is not None for index in form.indices):
            return axes
    return form.rows[-1:]


def map_reduce(form: MapReduce, cpu: Cpu) -> Iterator[Candidate]:
    lanes = cpu.vector_bytes // 4
    return varied(partial(_map_reduce, form, cpu), lanes=(lanes, 2 * lanes, lanes // 2))


def _map_reduce(form: MapReduce, cpu: Cpu, lanes: int) -> Scheduled:
    row = longest_row(form)
    reduces = bool(scalar.reductions(form.roots))
    groups: list[tuple[Sequence[Var], int]] = []
    if row > SHORT_ROW and not (reduces and runs_along_rows(form)):
        sweep = Sweep(run=lanes, unroll=2)
    else:
        sweep = Sweep(run=row) if row <= SHORT_ROW // 4 else Sweep(unroll=2)
        if not reduces and (crossing := transposition(form)):
            groups = [(axes, min(8, lanes)) for axes in crossing]
        else:
            groups = [(_merged_inner(form), lanes)]

    vectors = [
        Element(f"e{i}", min(width, power_of_two(volume(axes))))
        for i, (axes, width) in enumerate(groups)
    ]
    outer = [axis for axis in form.rows if not any(axis in axes for axes, _ in groups)]
    counts = [ceil_div(volume(axes), vector.extent) for (axes, _), vector in zip(groups, vectors)]
    steps = _Steps(cpu, [volume(outer), *counts], row * volume(vectors))
    with steps.each() as (rest, *chunks):
        point = Point().along(outer, rest)
        for (axes, _), vector, chunk in zip(groups, vectors, chunks):
            point = point.along(axes, chunk * vector.extent + vector.expr)
        compute_rows(steps.evaluator, form, point, sweep)
    return steps.scheduled


def resample(form: Resample, cpu: Cpu) -> Iterator[Candidate]:
    walk = Walk.of(form)
    most = min(power_of_two(volume(walk.inner[-1:])), max(1, 256 // walk.loads))
    return varied(
        partial(_resample, walk, cpu),
        lanes=(min(most, cpu.vector_bytes // n) for n in (4, 2, 8)),
        strip=(walk.strip_length(1, wanted=1, longest=n) for n in (32, 8, 128)),
    )


def _resample(walk: Walk, cpu: Cpu, lanes: int, strip: int) -> Scheduled:
    middle, last = walk.inner[:-1], walk.inner[-1:]
    vector, chunks = Element("z", lanes), ceil_div(volume(last), lanes)
    shape = [volume(walk.outer), ceil_div(walk.length, strip), volume(middle), chunks]
    steps = _Steps(cpu, shape, strip * lanes)
    with steps.each() as (outer, part, between, chunk):
        point = Point().along(walk.outer, outer).along(middle, between)
        point = point.along(last, chunk * lanes + vector.expr)
        compute_strip(steps.evaluator, walk, point, part * strip, strip)
    return steps.scheduled

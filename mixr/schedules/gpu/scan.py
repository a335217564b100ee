"""This GPU schedule scans each row in chunks, and carries the total from one to the next.

In a chunk, each thread scans its own vectors, and the threads of the row scan their totals. If the
rows are too few to fill the chip, each is cut into parts: one launch totals them, and in the next
each part begins from the totals before it. No block waits for another, and the order is fixed.
"""

import math
from collections.abc import Iterator
from functools import partial

from mixr.algebra.hints import hint
from mixr.algebra.index import RangeCheck, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Scan
from mixr.algebra.sizes import find_multiple, is_symbolic
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, next_power_of_two
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.launches import Launches
from mixr.schedules.common.prefix import PartTotals, RegisterScan
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import is_strided
from mixr.schedules.gpu import map_reduce
from mixr.schedules.gpu.common.row_threads import THREADS_TO_FILL, RowThreads
from mixr.schedules.gpu.common.streaming import VECTOR_BYTES, list_pdl_choices
from mixr.targets import Gpu

THREADS = 256
ELEMENTS_PER_THREAD = 16
MIN_PARTS, MAX_PARTS_PER_THREAD = 3, 16
"""Fewer parts do not pay for reading the source twice. A thread adds up at most so many totals."""


def list_candidates(spec: Scan, gpu: Gpu) -> Iterator[Candidate]:
    rows, length = hint(num_points(spec.rows)), hint(num_points(spec.scanned))
    dtype = spec.source.type
    if is_strided(spec.source, spec.rows, spec.scanned):
        lanes = math.gcd(find_multiple(spec.rows[-1].extent), VECTOR_BYTES // max(4, dtype.bytes))
        stride, fewest = min(32, next_power_of_two(rows // lanes)), 1
        width, unroll = min(8 if lanes == 1 else 4, next_power_of_two(length)), 1
    else:
        lanes, stride, fewest = 1, 1, gpu.warp_size
        width = math.gcd(
            find_multiple(num_points(spec.scanned)), 2 * VECTOR_BYTES // max(4, dtype.bytes)
        )
        unroll = min(ELEMENTS_PER_THREAD // max(2, width), next_power_of_two(length // width))

    to_fill = ceil_div(gpu.multiprocessors * THREADS_TO_FILL * lanes, rows)
    most = min(THREADS // stride, next_power_of_two(ceil_div(length, width * unroll)))
    threads = min(most, next_power_of_two(max(to_fill, fewest)))
    chunks = ceil_div(length, threads * width * unroll)
    parts = min(ceil_div(to_fill, threads), chunks, MAX_PARTS_PER_THREAD * threads)
    if parts < MIN_PARTS or chunks <= 4:
        parts = 1
    return enumerate_candidates(
        partial(_build, spec, gpu, lanes, stride, width),
        threads_per_row=(threads, *(n for n in (1, 32, 128, 256) if n <= most)),
        unroll=(unroll, max(1, unroll // 2), 2 * unroll),
        row_parts=(parts, 1, min(chunks, 2 * parts)),
        pdl=list_pdl_choices(gpu),
    )


def _build(
    spec: Scan,
    gpu: Gpu,
    lanes: int,
    stride: int,
    vector_width: int,
    threads_per_row: int,
    unroll: int,
    row_parts: int,
    pdl: int,
) -> ScheduledKernel:
    """A thread has `unroll` runs of `vector_width` elements, in each of `lanes` adjacent rows."""
    lane, run, within = (
        RegisterAxis("z", lanes),
        RegisterAxis("u", unroll),
        RegisterAxis("v", vector_width),
    )
    chunk, length = threads_per_row * unroll * vector_width, num_points(spec.scanned)
    chunks = ceil_div(length, row_parts * chunk)
    parts = row_parts if is_symbolic(length) else ceil_div(length, chunks * chunk)
    launches = Launches()
    vectors = num_points(spec.rows) // lanes
    threads = RowThreads(gpu, pdl, vectors, parts, threads_per_row, stride, unroll * lanes)
    b, evaluator, registers = threads.b, threads.evaluator, RegisterScan(threads.b, spec)
    row = threads.row * lanes + lane.expr
    point = Point().along(spec.rows, row)

    carry = IterArg(registers.make_identity((lane,)))
    if parts > 1:
        totals = PartTotals.allocate(launches, spec, parts, chunks * chunk)
        launches.add(next(map_reduce.list_candidates(totals.to_map_reduce(), gpu)).build())
        with b.loop(ceil_div(parts - 1, threads.size), [carry]) as i:
            part = i * threads.size + threads.member
            is_earlier = RangeCheck(threads.part - 1 - part, parts)
            exists = simplify_predicate([is_earlier, *point.in_bounds])
            total = evaluator.memory.load(
                b.argument(totals.buffer), totals.locate(row, part), exists
            )
            total = b.test_predicate(exists).select(total, registers.make_identity())
            carry.value = registers.combine(carry.value, total)
        _, carry.value = _scan_threads(threads, registers, carry.value)

    with b.loop(chunks, [carry]) as i:
        vector = ((threads.part * chunks + i) * unroll + run.expr) * threads.size + threads.member
        here = point.along(spec.scanned, vector * vector_width + within.expr)
        # What is read past the end of the row comes after every element that is stored.
        source = evaluator.evaluate(spec.source, here).broadcast([run, lane])
        own, vector_total = registers.scan(source, within, spec.exclusive)
        before_thread, run_total = _scan_threads(threads, registers, vector_total)
        before_run, chunk_total = registers.scan(run_total, run, exclusive=True)
        before = registers.combine(carry.value, registers.combine(before_run, before_thread))
        evaluator.store(spec.stores, here, {spec.acc: registers.combine(before, own)})
        carry.value = registers.combine(carry.value, chunk_total)
    launches.add(threads.finish())
    return launches.finish_with_last_as_main()


def _scan_threads(
    threads: RowThreads, registers: RegisterScan, value: Value
) -> tuple[Value, Value]:
    """Return the combination of the values of the row's earlier threads, and that of all of them."""
    b, before, span = threads.b, registers.make_identity(), 1
    while span < threads.size and span * threads.stride < threads.gpu.warp_size:
        (other,) = threads.exchange([value], span)
        is_upper = (b.index(threads.member) & span) > 0
        before = is_upper.select(registers.combine(other, before), before)
        value, span = registers.combine(value, other), 2 * span
    if span == threads.size:
        return before, value
    warp, own_warp = RegisterAxis("w", threads.size // span), threads.member // span
    distance = (warp.expr - own_warp) * (span * threads.stride)
    (totals,) = threads.read_from([value], threads.thread + distance)
    earlier = (b.index(warp.expr) < b.index(own_warp)).select(totals, registers.make_identity())
    before = registers.combine(earlier.reduce(registers.combine, [warp]), before)
    return before, totals.reduce(registers.combine, [warp])

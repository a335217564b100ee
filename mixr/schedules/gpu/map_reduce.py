"""Elementwise work, copies and reductions on a GPU. The aim is one pass in 16-byte accesses."""

import math
from collections.abc import Sequence
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.forms import MapReduce, main_load
from mixr.algebra.index import Bound, Expr, Var, delinearize, spread, volume
from mixr.dialects import simt
from mixr.dialects.simt import WARP
from mixr.schedules.builder import Builder, Element, Value, ceil_div, power_of_two
from mixr.schedules.evaluate import Evaluator, Point, Scheduled
from mixr.schedules.rows import (
    SHORT_ROW,
    Sweep,
    compute_rows,
    longest_row,
    runs_along_rows,
    transposition,
)
from mixr.targets import Gpu

THREADS = 256
MAX_THREADS = 1024
PREFETCH_BYTES = 64


def map_reduce(form: MapReduce, gpu: Gpu) -> Scheduled:
    reduces = bool(scalar.reductions(form.roots))
    if reduces and longest_row(form) > SHORT_ROW:
        return _shared_rows(form, gpu)
    if not reduces and (crossing := transposition(form)):
        return _transposing(form, *crossing)
    return _whole_rows(form, gpu)


def _full_run(form: MapReduce) -> int:
    """Elements in 16 bytes of the narrowest type among the kernel's large accesses."""
    loads = scalar.loads(form.roots)
    most = max([volume(load.vars) for load in loads], default=0)
    types = [load.type for load in loads if volume(load.vars) == most]
    return 16 // min(dtype.bytes for dtype in (*types, *(s.value.type for s in form.stores)))


def _run_along(form: MapReduce, axes: Sequence[Var], most: int) -> int:
    """The longest run along some axes whose elements are a fixed distance apart in each access."""
    run = math.gcd(most, volume(axes))
    while run > 1:
        chunk, element = Var("chunk", volume(axes) // run), Var("element", run)
        placed = spread(chunk.expr * run + element.expr, axes)
        atoms = (atom for index in form.indices for atom, _ in index.substitute(placed).terms)
        if not any(element in atom.vars and len(atom.vars) > 1 for atom in atoms):
            break
        run //= 2
    return run


def _whole_rows(form: MapReduce, gpu: Gpu) -> Scheduled:
    """Each thread computes a few whole rows, which are short or single elements."""
    b, rows, length = Builder(), volume(form.rows), longest_row(form)
    run = Element(
        "e1", _run_along(form, form.rows, min(_full_run(form), power_of_two(SHORT_ROW // length)))
    )
    plenty = rows >= 16 * THREADS * run.extent * gpu.multiprocessors
    repeat = Element("e0", max(1, min(4, 16 // (run.extent * length))) if plenty else 1)
    threads = min(THREADS, max(WARP, power_of_two(rows // run.extent)))
    blocks = ceil_div(rows, threads * run.extent * repeat.extent)
    chunk = (b.block_id(blocks) * repeat.extent + repeat.expr) * threads + b.thread(threads)
    point = Point().along(form.rows, chunk * run.extent + run.expr)
    compute_rows(Evaluator(b), form, point, Sweep(run=length))
    return Scheduled(b, blocks, threads)


def _transposing(form: MapReduce, read: list[Var], written: list[Var]) -> Scheduled:
    """Each thread transposes a small tile in registers. A warp spans whole sectors both ways."""
    b, most = Builder(), min(8, _full_run(form))
    down = Element("e0", _run_along(form, read, most))
    across = Element("e1", _run_along(form, written, most))
    others = [axis for axis in form.rows if axis not in read + written]
    lanes = min(max(8, 16 // down.extent), power_of_two(volume(read) // down.extent))
    shape = [volume(others), ceil_div(volume(read), lanes * down.extent)]
    shape += [volume(written) // across.extent, lanes]
    count = math.prod(shape)
    blocks = ceil_div(count, THREADS)
    flat = b.block_id(blocks) * THREADS + b.thread(THREADS)
    with b.when(b.holds((Bound(flat, count),))):
        rest, group, chunk, lane = delinearize(b.variable(b.index(flat), count), shape)
        point = Point().along(others, rest).along(written, chunk * across.extent + across.expr)
        point = point.along(read, (group * lanes + lane) * down.extent + down.expr)
        compute_rows(Evaluator(b), form, point, Sweep())
    return Scheduled(b, blocks, THREADS)


def _shared_rows(form: MapReduce, gpu: Gpu) -> Scheduled:
    """Several threads share each row. Neighbouring threads go the way that memory runs."""
    b, rows, length = Builder(), volume(form.rows), longest_row(form)
    evaluator, full = Evaluator(b), min(8, _full_run(form))
    idle = ceil_div(gpu.multiprocessors * 512, rows)  # Threads a row that would fill the chip.
    start, unroll, reread = None, 4, False
    if runs_along_rows(form):
        run, held = 1, Element("e0", _run_along(form, form.rows, full) if idle == 1 else 1)
        row_lanes = min(WARP, power_of_two(rows // held.extent))
        lanes = min(MAX_THREADS // row_lanes, power_of_two(min(idle, length // 8)))
        row_lanes = max(row_lanes, 128 // lanes)
        thread, stride = b.thread(lanes * row_lanes), row_lanes
        lane, row_lane = thread // row_lanes, thread % row_lanes
    else:
        lengths = [volume(r.axes) for r in scalar.reductions(form.roots)]
        run, held = math.gcd(full, *lengths), Element("e0", 1)
        if run * 4 <= full and (start := _row_start(form)) is not None:
            run = full
        runs = ceil_div(length, run)
        lanes = power_of_two(max(ceil_div(runs, unroll), min(idle, runs, MAX_THREADS // 2)))
        if lanes > MAX_THREADS:
            # Each pass reads the row again. If L2 holds two rows a multiprocessor, with room to
            # spare, few registers let two blocks overlap their passes.
            held_twice = 2 * gpu.multiprocessors * runs * 16 <= 0.6 * gpu.cache_bytes
            lanes, reread = MAX_THREADS, held_twice and run == full and idle <= MAX_THREADS
            unroll = 1 if reread else unroll
        row_lanes = max(1, 128 // lanes)
        thread, stride = b.thread(lanes * row_lanes), 1
        lane, row_lane = thread % lanes, thread // lanes

    blocks = ceil_div(rows, row_lanes * held.extent)
    row = (b.block_id(blocks) * row_lanes + row_lane) * held.extent + held.expr
    across = partial(_across_lanes, evaluator, thread, lanes * row_lanes, lanes, stride)
    point = Point().along(form.rows, row)
    sweep = Sweep(run, unroll, lanes, lane, start and start.substitute(point.at))
    if reread:
        evaluator.memory.streaming = True
        _prefetch_row(b, form, point, sweep)
    compute_rows(evaluator, form, point, sweep, across)
    return Scheduled(b, blocks, lanes * row_lanes)


def _prefetch_row(b: Builder, form: MapReduce, point: Point, sweep: Sweep) -> None:
    first = scalar.reductions(form.roots)[0]
    load, start = main_load(first.body), _row_start(form)
    if load is None or start is None or load.guards:
        return
    length, apart = volume(first.axes), PREFETCH_BYTES // load.type.bytes
    with b.loop(ceil_div(length, apart * sweep.lanes)) as trip:
        position = (trip * sweep.lanes + sweep.lane) * apart
        with b.when(b.holds((Bound(position, length),))):
            offset = b.index(start.substitute(point.at) + position)
            b.effect(simt.PrefetchOp, b.argument(load.buffer), offset)


def _row_start(form: MapReduce) -> Expr | None:
    """Where a row begins in memory, if every reduction goes along one axis of adjacent elements."""
    first, *_ = reductions = scalar.reductions(form.roots)
    load = main_load(first.body)
    simple = all(len(axes) <= 1 for axes in (form.columns, *(r.axes for r in reductions)))
    if not load or not simple or not first.axes or load.offset.stride(first.axes[0]) != 1:
        return None
    start = load.offset - first.axes[0].expr
    return start if start.vars <= set(form.rows) else None


def _across_lanes(
    evaluator: Evaluator,
    thread: Expr,
    threads: int,
    lanes: int,
    stride: int,
    value: Value,
    combiner: str,
) -> Value:
    """Combine over `lanes` threads that are `stride` apart: by shuffles, then through scratch."""
    b = evaluator.b
    while lanes > 1 and stride < WARP:
        other = b.result(simt.ShuffleXorOp, value.dtype, value.axes, value, lanes=stride)
        value, lanes, stride = b.apply(combiner, value, other), lanes // 2, stride * 2
    if lanes == 1:
        return value
    partials = b.scratch(value.dtype, threads * volume(value.axes))
    slot = value.axes[0].expr * threads if value.axes else 0
    evaluator.memory.store(value, partials, thread + slot)
    b.effect(simt.BarrierOp, 0, threads=threads)
    warp, span = Element("w", lanes), stride * lanes
    peers = thread // span * span + warp.expr * stride + thread % stride
    return evaluator.memory.load(partials, peers + slot).fold(combiner, [warp])

"""This is the schedule of a depthwise convolution, and of others with too few channels for a GEMM.

A thread holds a vector of channels for a small tile of outputs. It goes down the rows of the image
that the tile reads, loads and widens each pixel once, and adds it to every output that it reaches.
A 4x4 tile of a 3x3 window thus makes 36 loads for 144 multiply-adds of each channel. Neighbouring
tiles share their halos through the L1 cache, so there is no shared memory and no barrier.

A large window would unroll into too much code. The thread then loops over the window's rows.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from mixr.algebra import scalar
from mixr.algebra.convolution import ConvAxis
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Var, num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.builder import IterArg, RegisterAxis, Value, ceil_div, sort_axes
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.repair import repair_accumulators
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate
from mixr.schedules.common.traits import is_constant
from mixr.schedules.gpu.common.streaming import begin_kernel, list_pdl_choices, map_to_threads
from mixr.schedules.gpu.convolution.direct_cost import DirectCosts, estimate_cycles
from mixr.schedules.gpu.convolution.direct_tiling import (
    DirectConvolution,
    DirectTiling,
    count_line_pixels,
    list_tilings,
)
from mixr.schedules.gpu.packing import OperandCopy, add_copies, may_copy
from mixr.targets import Gpu
from mixr.targets.costs import load_costs

THREADS = 128, 256, 64
EPILOGUE_ELEMENTS = 16
"""An epilogue computes this many results at a time, which bounds the registers in use."""
MIN_TERMS_TO_PACK_EACH_CALL = 1 << 27
"""A convolution of this many multiply-adds pays for a launch that packs weights that may change."""
MAX_THREADS_FOR_PDL = 1024
"""A launch with up to this many threads for each multiprocessor is short, and starts early.
A longer one leaves its loads free to use the read-only path, and waits for all of the L1 cache."""


def list_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    """Yield each tiling in the order of its estimate, and then each again with other launches."""
    conv = DirectConvolution.from_spec(spec)
    costs = load_costs(DirectCosts, gpu.name)
    size = conv.depth.extent * spec.lhs.type.bytes
    # Vectors of less than a word come last, since they keep too few bytes in flight.
    estimates = {
        t: CycleEstimate(
            costs, partial(estimate_cycles, t, THREADS[0], gpu), int(t.vector_width * size < 4)
        )
        for t in list_tilings(conv)
    }
    tilings = sorted(estimates, key=lambda t: (estimates[t].tier, estimates[t].cycles))
    packs = [False]
    if conv.spec.rhs.vars and may_copy(conv.spec.rhs):
        pays = is_constant(spec.rhs) or hint(num_points(spec.axes)) >= MIN_TERMS_TO_PACK_EACH_CALL
        packs = [pays, not pays]
    is_short = tilings[0].typical_threads <= MAX_THREADS_FOR_PDL * gpu.multiprocessors
    pdl_choices = list_pdl_choices(gpu, preferred=is_short)
    for packing, threads, pdl, t in itertools.product(packs, THREADS, pdl_choices, tilings):
        knobs = {
            "vector_width": t.vector_width,
            "tile_height": t.tile_height,
            "tile_width": t.tile_width,
            "unrolled": int(t.conv is conv),
            "threads": threads,
            "pdl": int(pdl),
            "packing": int(packing),
        }
        estimate = None
        if (packing, threads) == (packs[0], THREADS[0]):
            estimate = replace(estimates[t], tier=estimates[t].tier + 2 * pdl_choices.index(pdl))
        yield Candidate(knobs, partial(_build, t, gpu, threads, pdl, packing), estimate)


def _build(t: DirectTiling, gpu: Gpu, threads: int, pdl: bool, packing: bool) -> ScheduledKernel:
    spec, copies = t.conv.spec, []
    if packing:
        copies = [OperandCopy(scalar.cast(spec.rhs, spec.accumulator), t.conv.weight_axes)]
        spec = replace(spec, rhs=copies[0].load)
    b = begin_kernel(pdl)
    with map_to_threads(b, [count for _, count in t.thread_order], threads) as numbers:
        tile = dict.fromkeys(t.grid, ZERO)
        for (axis, count), number in zip(t.thread_order, numbers):
            tile[axis] = tile[axis] * count + number
        _ThreadTile(Evaluator(b), spec, t, tile).compute()
    scheduled = ScheduledKernel(b, ceil_div(t.total_threads, threads), threads)
    return add_copies(scheduled, copies, gpu)


class _ThreadTile:
    """This emits the work of one thread, whose `tile` has a number along each axis of the result."""

    def __init__(
        self, evaluator: Evaluator, spec: Contract, t: DirectTiling, tile: Mapping[Var, Expr]
    ):
        self.evaluator, self.b, self.spec, self.conv = evaluator, evaluator.b, spec, t.conv
        conv = t.conv
        # Arrays are row-major over their axes by name, and these names follow a channels-last image.
        self.row, self.column = RegisterAxis("a", t.tile_height), RegisterAxis("b", t.tile_width)
        self.channel, self.depth = (
            RegisterAxis("c", t.vector_width),
            RegisterAxis("d", conv.depth.extent),
        )
        self.filter = RegisterAxis("e", t.filters)
        self.pixel = RegisterAxis("b", count_line_pixels(conv.width, t.tile_width))
        self.tap = RegisterAxis("b", conv.width.tap.extent)

        self.first_row = _locate_first_output(conv.height, self.row, tile)
        self.first_column = _locate_first_output(conv.width, self.column, tile)
        self.point = Point()
        """This places every axis of the result but its rows and its columns."""
        vectors = {conv.channel: self.channel, conv.filter: self.filter}
        for axis, number in tile.items():
            if axis in vectors:
                number = number * vectors[axis].extent + vectors[axis].expr
            if axis not in (conv.height.row, conv.width.row):
                self.point = self.point.along([axis], number)

    def compute(self) -> None:
        b, spec, conv = self.b, self.spec, self.conv
        axes = sort_axes([self.row, self.column, self.channel, self.filter])
        acc = IterArg(b.constant(spec.accumulator, 0, axes))
        with b.loop(num_points(conv.looped_taps), [acc]) as step:
            point = self.point.along(conv.looped_taps, step).along([conv.depth], self.depth.expr)
            sums = self._add_window(point, acc.value)
            acc.value = b.concat(sums, axes) if len(sums) > 1 else sums[0]

        rows = self.first_row + self.row.expr * conv.height.dilation
        columns = self.first_column + self.column.expr * conv.width.dilation
        outputs = self.point.along([conv.height.row], rows).along([conv.width.row], columns)
        # Threads past the end of the grid have left, so the rest of a warp cannot vote.
        result = repair_accumulators(self.evaluator, spec, acc.value, outputs, vote=lambda x: x)
        self._store_results(outputs, result)

    def _store_results(self, outputs: Point, acc: Value) -> None:
        """Make all the epilogue's loads, and then compute and store a few pixels at a time."""
        values = [store.value for store in self.spec.stores]
        given: dict[Scalar, Value] = {self.spec.acc: acc}
        for node in scalar.walk(values, stop=lambda node: bool(node.bound_axes)):
            if isinstance(node, Load):
                given[node] = self.evaluator.evaluate(node, outputs)

        width = self.column.extent
        most = max(1, EPILOGUE_ELEMENTS // (self.channel.extent * self.filter.extent))
        part = RegisterAxis(self.column.name, max(n for n in range(1, most + 1) if width % n == 0))
        for row, first in itertools.product(range(self.row.extent), range(0, width, part.extent)):
            at: dict[Var, Expr] = {self.row: ZERO + row, self.column: part.expr + first}
            own = {node: value.take(at) for node, value in given.items()}
            self.evaluator.store(self.spec.stores, outputs.substitute(at), own)

    def _add_window(self, point: Point, acc: Value) -> list[Value]:
        """Return each row of the tile's sums, with the terms of the unrolled taps added."""
        height = self.conv.height
        sums = [acc.take({self.row: ZERO + i}) for i in range(self.row.extent)]
        for line in range(count_line_pixels(height, self.row.extent)):
            position = self.first_row * height.stride + line * height.dilation
            pixels = self._load_line(point.along([height.pixel], position))
            for i in range(self.row.extent):
                if 0 <= (tap := line - i * height.stride) < height.tap.extent:
                    sums[i] = self._add_line(point.along([height.tap], ZERO + tap), pixels, sums[i])
        return sums

    def _add_line(self, point: Point, pixels: Value, sums: Value) -> Value:
        """Add to one row of sums a line of pixels, times the row of the window that `point` gives."""
        width = self.conv.width
        wide_weights = scalar.cast(self.spec.rhs, self.spec.accumulator)
        weights = self.evaluator.evaluate(wide_weights, point.along([width.tap], self.tap.expr))
        for tap, depth in itertools.product(range(self.tap.extent), range(self.depth.extent)):
            met = self.column.expr * width.stride + tap
            pixel = pixels.take({self.pixel: met, self.depth: ZERO + depth})
            sums = pixel.fma(weights.take({self.tap: ZERO + tap, self.depth: ZERO + depth}), sums)
        return sums

    def _load_line(self, point: Point) -> Value:
        """Load and widen the pixels that the tile reads from one row of the image.

        Pixels that can be padding are loaded apart from those that cannot, which need fewer masks.
        In an NCHW image, that also leaves the tile's own pixels in aligned vectors.
        """
        conv, width = self.conv, self.conv.width
        image, loads = (
            scalar.cast(conv.image, self.spec.accumulator),
            scalar.find_loads([conv.image]),
        )

        def locate(pixel: Expr) -> Point:
            position = self.first_column * width.stride + pixel * width.dilation
            return point.along([width.pixel], position)

        def count_checks(pixel: int) -> int:
            here = locate(ZERO + pixel)
            return sum(len(here.find_predicate(load)) for load in loads)

        parts: list[Value] = []
        for _, group in itertools.groupby(range(self.pixel.extent), count_checks):
            first, *rest = group
            run = RegisterAxis(self.pixel.name, 1 + len(rest))
            part = self.evaluator.evaluate(image, locate(run.expr + first))
            parts.append(part.broadcast([run, self.channel, self.depth]))
        if len(parts) == 1:
            return parts[0]
        return self.b.concat(parts, sort_axes([self.pixel, self.channel, self.depth]))


def _locate_first_output(axis: ConvAxis, outputs: Var, tile: Mapping[Var, Expr]) -> Expr:
    """Return where a tile starts. Its outputs are a dilation apart, so that they share pixels."""
    number, spacing = tile.get(axis.row, ZERO), axis.dilation
    return number // spacing * (spacing * outputs.extent) + number % spacing

"""This is the CPU's direct convolution with vectors along the pixels, for results in NCHW order.

    parallel for each group, block of pixels and block of output channels:
        for each block of input channels:
            stage the planes that the block reads
            for each tile of nr pixels, each phase, and each strip of mr output channels:
                sums[strip, phase, tile] += micro-kernel(weights[strip, phase], planes[tile])
        store the sums

The micro-kernel broadcasts a weight, and reads its vectors from the planes at a tap's offset. So it
fills its vectors however few channels there are, as in a depthwise convolution. Each phase of a
transposed convolution takes only the taps that meet a pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from mixr.algebra.index import (
    ZERO,
    Expr,
    Var,
    delinearize,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
)
from mixr.algebra.scalar import Scalar, cast
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.schedules.builder import IterArg, Value, ceil_div
from mixr.schedules.common.evaluate import Point
from mixr.schedules.common.repair import is_any_not_finite, repair_sum
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.cpu.access import CpuEvaluator
from mixr.schedules.cpu.blocking import BlockGrid, BoxPosition, Span
from mixr.schedules.cpu.even_blocks import split_number
from mixr.schedules.cpu.loops import assume_below, clamp_below, loop_over_span
from mixr.schedules.cpu.microkernel import MicroKernel
from mixr.schedules.cpu.planar.convolution_problem import PlanarConvolution
from mixr.schedules.cpu.planar.staging import Planes, stage_patch, store_results, visit_results
from mixr.schedules.cpu.planar.windows import WindowAxis, WindowBlocks
from mixr.targets import Cpu


@dataclass(frozen=True)
class PlanarBlocking:
    """This is one choice of a micro-kernel, and of the blocks that a task takes."""

    problem: PlanarConvolution
    microkernel: MicroKernel
    groups: BlockGrid
    pixels: WindowBlocks
    outputs: BlockGrid
    """A block of output channels has whole strips."""
    inputs: BlockGrid

    @property
    def task_shape(self) -> list[int]:
        return [self.groups.count, self.pixels.count, self.outputs.count]

    @property
    def tiles(self) -> int:
        """So many register tiles cover one plane of sums."""
        return ceil_div(self.pixels.measure_flat_length(self.pixels.sizes), self.microkernel.nr)

    @property
    def weight_shape(self) -> list[int]:
        """Prepacked weights go by group, strip, each axis's tap, input channel, and row of the strip."""
        spec, mr = self.problem.spec, self.microkernel.mr
        taps = [axis.tap.extent for axis in self.pixels.axes]
        strips = ceil_div(num_points(spec.n), mr)
        return [num_points(spec.batch), strips, *taps, num_points(self.problem.channels), mr]


def build_convolution(blocking: PlanarBlocking, cpu: Cpu) -> ScheduledKernel:
    """Build the loop nest, and the kernel that prepacks the weights if they are constant."""
    tasks, spec = math.prod(blocking.task_shape), blocking.problem.spec
    host_ops, init_kernels, weights = [], [], None
    if blocking.problem.prepacks_weights:
        type = buffer_type(spec.accumulator, math.prod(blocking.weight_shape))
        host_ops = [host.AllocOp(type, constant=True)]
        weights = host_ops[0].result
        init_kernels = [_build_prepack(blocking, cpu, weights)]
    task = _PlanarTask(blocking, cpu, weights)
    with task.b.parallel(tasks) as number:
        task.compute(number)
    return ScheduledKernel(task.b, tasks, host_ops=host_ops, init_kernels=init_kernels)


def _build_prepack(blocking: PlanarBlocking, cpu: Cpu, weights: SSAValue) -> ScheduledKernel:
    """Build the kernel that packs constant weights, one strip to a task."""
    problem, spec, evaluator = blocking.problem, blocking.problem.spec, CpuEvaluator(cpu)
    b, (groups, strips, *_, mr) = evaluator.b, blocking.weight_shape
    k_axes = [*(axis.tap for axis in blocking.pixels.axes), *problem.channels]
    with b.parallel(groups * strips) as task, b.loop(num_points(k_axes)) as k, b.loop(mr) as row:
        group, strip = delinearize(task, [groups, strips])
        point = Point().along(spec.batch, group).along(k_axes, k).along(spec.n, strip * mr + row)
        weight = evaluator.evaluate(cast(spec.rhs, spec.accumulator), point)
        offset = (task * num_points(k_axes) + k) * mr + row
        evaluator.memory.store(weight, b.argument(weights), offset)
    return ScheduledKernel(b, groups * strips)


class _PlanarTask:
    """This class emits one task of a convolution."""

    def __init__(self, blocking: PlanarBlocking, cpu: Cpu, weights: SSAValue | None):
        self.blocking, self.problem, self.spec = blocking, blocking.problem, blocking.problem.spec
        self.evaluator, self.weights = CpuEvaluator(cpu), weights
        self.b, self.axes = self.evaluator.b, blocking.pixels.axes
        lengths, nr = blocking.pixels.lengths, blocking.microkernel.nr
        allocate = partial(Planes, self.evaluator, self.spec.accumulator, lengths)
        strides = [axis.stride for axis in self.axes]
        largest = replace(blocking, pixels=blocking.pixels.largest)
        self.patch = allocate(
            strides, math.prod(largest.pixels.lengths), blocking.inputs.size, slack=nr
        )
        upsamplings = [axis.upsampling for axis in self.axes]
        self.sums = allocate(upsamplings, largest.tiles * nr, blocking.outputs.size)

    def compute(self, task: Expr) -> None:
        """Emit the loop nest in the module's docstring."""
        b, evaluator, blocking, spec = self.b, self.evaluator, self.blocking, self.spec
        group_block, pixel_block, output_block = split_number(b, task, blocking.task_shape)
        (groups,) = blocking.groups.locate_box(group_block)
        (outputs,) = blocking.outputs.locate_box(output_block)
        starts = blocking.pixels.locate(b, split_number(b, pixel_block, blocking.pixels.shape))
        window = self.problem.window
        self.patch.fill(b.constant(spec.accumulator, window.padding[1]))

        with loop_over_span(b, groups) as i:
            group = assume_below(b, groups.start + i, groups.extent)
            point = Point().along(spec.batch, group)
            with b.loop(blocking.inputs.count) as input_block:
                (inputs,) = blocking.inputs.locate_box(input_block)
                widen = partial(Value.to, dtype=spec.accumulator)
                stage_patch(
                    evaluator, self.patch, window, blocking.pixels, starts, point, widen, inputs
                )
                with (
                    b.loop(blocking.tiles) as tile,
                    b.loop(self.problem.phases) as phase,
                    loop_over_span(b, outputs, blocking.microkernel.mr) as strip,
                ):
                    first = strip * blocking.microkernel.mr
                    products = self._multiply(group, outputs.start + first, inputs, phase, tile)
                    self._accumulate(products, first, phase, tile, input_block)

            with loop_over_span(b, outputs) as channel:
                here = point.along(spec.n, assume_below(b, outputs.start + channel, outputs.extent))
                self._repair(channel, starts, here)

                def load_sums(positions: Sequence[Expr]) -> dict[Scalar, Value]:
                    return {spec.acc: self.sums.load(self.sums.locate(channel, positions))}

                store_results(evaluator, spec.stores, blocking.pixels, starts, here, load_sums)

    def _multiply(
        self, group: Expr, first_output: Expr, inputs: Span, phase: Expr, tile: Expr
    ) -> list[list[Value]]:
        """Run the micro-kernel over a block of input channels, and the taps of one phase."""
        phases = delinearize(phase, self.sums.factors)
        first_taps = [axis.find_first_tap(each) for axis, each in zip(self.axes, phases)]
        steps: list[Span] = []
        for axis, first in zip(self.axes, first_taps):
            step = Var(f"{axis.row}_step", ceil_div(axis.tap.extent, axis.upsampling))
            missing = (first + (step.extent - 1) * axis.upsampling) // axis.tap.extent
            steps.append(Span((step,), step.extent, unused=missing))

        def find_taps(k: BoxPosition) -> list[Expr]:
            return [
                first + k[step.group] * axis.upsampling
                for axis, first, step in zip(self.axes, first_taps, steps)
            ]

        def read_pixels(k: BoxPosition, column: Expr) -> Value:
            pixels = map(WindowAxis.locate_tap, self.axes, phases, find_taps(k))
            return self.patch.load(self.patch.locate(k[inputs.group], list(pixels)) + column)

        def read_weight(row: int, k: BoxPosition, column: Expr) -> Value:
            channel = inputs.start + k[inputs.group]
            return self._load_weight(group, first_output, row, find_taps(k), channel)

        # The innermost loop is unrolled, so it should be a long one.
        k_box = sorted([*steps, inputs], key=lambda span: span.size > 1)
        microkernel = self.blocking.microkernel
        rows = [partial(read_weight, row) for row in range(microkernel.mr)]
        return microkernel.multiply(self.b, k_box, tile, rows, read_pixels)

    def _load_weight(
        self, group: Expr, first_output: Expr, row: int, taps: Sequence[Expr], channel: Expr
    ) -> Value:
        """Load the weight for one row of a strip. The loops keep the taps and the channel in bounds."""
        b, spec, shape = self.b, self.spec, self.blocking.weight_shape
        if self.weights is not None:
            strip = first_output // self.blocking.microkernel.mr
            offset = linearize([group, strip, *taps, channel, ZERO + row], packed_strides(shape))
            buffer = b.argument(self.weights)
            return b.memoize((buffer, offset), lambda: self.evaluator.memory.load(buffer, offset))
        output = clamp_below(b, first_output + row, num_points(spec.n))
        at = {axis.tap: tap for axis, tap in zip(self.axes, taps)}
        for axes, position in (
            (spec.batch, group),
            (spec.n, output),
            (self.problem.channels, channel),
        ):
            at |= delinearize_onto(position, axes)
        return self.evaluator.evaluate(spec.rhs, Point(at))

    def _accumulate(
        self, products: list[list[Value]], first: Expr, phase: Expr, tile: Expr, input_block: Expr
    ) -> None:
        """Store a register tile for the first block of input channels, and add it for each later one."""
        b, columns = self.b, self.blocking.microkernel.list_columns(tile)
        accs = {
            self.sums.locate_plane(first + row, phase) + column: IterArg(value)
            for row, values in enumerate(products)
            for column, value in zip(columns, values)
        }
        if input_block.terms:
            with b.if_then(b.index(input_block) > 0, list(accs.values())):
                for offset, acc in accs.items():
                    acc.value += self.sums.load(offset)
        for offset, acc in accs.items():
            self.sums.store(offset, acc.value)

    def _repair(self, channel: Expr, starts: Sequence[Expr], point: Point) -> None:
        """Repair one channel's sums, as `common/repair.py` says. Each phase has weights of its own."""
        b, sums, spec = self.b, self.sums, self.spec
        if not spec.predicate:
            return
        checksum = IterArg(b.constant(spec.accumulator, 0))
        with b.loop(sums.phases, [checksum]) as phase:
            checksum.value += sums.load(sums.locate_plane(channel, phase))

        def repair(positions: Sequence[Expr], here: Point) -> None:
            offset = sums.locate(channel, positions)
            sums.store(offset, repair_sum(self.evaluator, spec.terms, sums.load(offset), here))

        with b.if_then(is_any_not_finite(checksum.value)):
            visit_results(b, self.blocking.pixels, starts, point, 1, repair)

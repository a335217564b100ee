"""An operand that the main loop would load slowly is first copied to a layout that it loads fast.

TMA and cp.async need rows that start at multiples of 16 bytes, which 50,257 columns or 20 channels
do not give. A convolution also needs its channels innermost. The copy is K-major, with its rows
padded. Constant weights are packed once, by an `init` launch. Any other operand is packed in each
call, by a launch before the GEMM's own.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mixr.algebra import sizes
from mixr.algebra.convolution import find_conv_axes, view_as_image
from mixr.algebra.guards import substitute_guarded, zero_unless
from mixr.algebra.hints import hint
from mixr.algebra.index import (
    RangeCheck,
    Var,
    delinearize_onto,
    linearize,
    num_points,
    packed_strides,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import (
    Axes,
    Contract,
    MapReduce,
    Store,
    find_main_load,
    measure_step,
    order_by_stride,
)
from mixr.algebra.scalar import Load, Scalar, find_loads, substitute, walk
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type, length_of
from mixr.schedules.builder import round_up
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.positions import has_symbolic_positions
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, CycleEstimate, Knobs
from mixr.schedules.common.traits import is_constant
from mixr.schedules.gpu import map_reduce
from mixr.schedules.gpu.common.grid import fit_grid_to_launch
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.convolution.axes import flip_reversed_taps
from mixr.support.lazy_fields import cached_property
from mixr.targets import Gpu
from mixr.targets.costs import CostModel, load_costs

MAX_GROWTH = 16
"""Padding and phases may give a copy this many times the elements of the buffer that it reads."""


@dataclass(frozen=True)
class CopyCosts(CostModel):
    NAME = "operand_copy"

    launch: float
    """One more launch costs this many cycles, beside the time of its bytes."""
    bandwidth_share: float
    """A copy that transposes or pads reaches this much of the peak bandwidth."""


def is_packed_once(value: Scalar) -> bool:
    """Tell whether an expression is the same in every call: it reads only weights, and no size."""
    reads_size = any(index.is_symbolic for node in walk([value]) for index in node.indices)
    limits = [check.limit for load in find_loads([value]) for check in load.predicate]
    is_static = not (reads_size or sizes.is_symbolic(*limits) or has_symbolic_positions([value]))
    return is_static and is_constant(value)


class OperandCopy:
    """This is a row-major copy of an expression over `axes`. Each row of `row_axes` is aligned."""

    def __init__(self, value: Scalar, axes: Axes, row_axes: Axes = ()):
        self.value, self.axes = value, axes + row_axes
        vector = GPU_VECTOR_BYTES // value.type.bytes if row_axes else 1
        row_length = round_up(num_points(row_axes), vector)
        strides = [stride * row_length for stride in packed_strides([x.extent for x in axes])]
        strides += packed_strides([axis.extent for axis in row_axes])
        self.offset = linearize([axis.expr for axis in self.axes], strides)
        type = buffer_type(value.type, num_points(axes) * row_length)
        constant = is_packed_once(value) and not sizes.is_symbolic(num_points(self.axes))
        self.alloc = host.AllocOp(type, constant=constant, internal=not constant)

    @cached_property
    def load(self) -> Load:
        """This reads the expression's value from the copy."""
        return Load(self.value.type, self.alloc.result, self.offset, ())

    def estimate_cycles(self, gpu: Gpu, costs: CopyCosts) -> float:
        moved = 2 * hint(host.buffer_bytes(self.alloc.result))
        return costs.launch + moved / (costs.bandwidth_share * gpu.bytes_per_cycle)

    def build_kernel(self, gpu: Gpu) -> ScheduledKernel:
        spec = MapReduce((Store(self.value, self.alloc.result, self.offset),), self.axes, ())
        return fit_grid_to_launch(next(map_reduce.list_candidates(spec, gpu)).build(), gpu)


def add_copies(
    scheduled: ScheduledKernel, copies: Sequence[OperandCopy], gpu: Gpu
) -> ScheduledKernel:
    """Return a kernel with the buffers of the copies that it reads, and the kernels that fill them."""
    return replace(
        scheduled,
        host_ops=[*(copy.alloc for copy in copies), *scheduled.host_ops],
        init_kernels=[copy.build_kernel(gpu) for copy in copies if copy.alloc.constant],
        earlier_kernels=[copy.build_kernel(gpu) for copy in copies if not copy.alloc.constant],
    )


def list_with_copies(
    candidates: Iterable[Candidate], copies: Sequence[OperandCopy], knobs: Knobs, gpu: Gpu
) -> Iterator[Candidate]:
    """Yield each candidate with the launches of some copies, their time, and some further knobs."""
    costs = load_costs(CopyCosts, gpu.name)
    in_each_call = (copy for copy in copies if not copy.alloc.constant)
    further = tuple(CycleEstimate(costs, partial(x.estimate_cycles, gpu)) for x in in_each_call)

    def build(candidate: Candidate) -> ScheduledKernel:
        return add_copies(candidate.build(), copies, gpu)

    for each in candidates:
        estimate = each.estimate and replace(each.estimate, further=further)
        yield Candidate({**each.knobs, **knobs}, partial(build, each), estimate)


def may_copy(operand: Scalar, axes: Axes = ()) -> bool:
    """Tell whether a copy would be about as small as the operand's source.

    It would not be for quantized weights, whose elements widen, or repeat along one of `axes`.
    """
    load = find_main_load(operand)
    if load is None or operand.type.bytes > load.type.bytes:
        return False
    return all(measure_step(load.offset, axis) for axis in axes if axis in operand.vars)


def pack_rhs(spec: Contract, by_tap: bool) -> tuple[Contract, OperandCopy]:
    """Return the GEMM with B read from a copy, and that copy. `by_tap` aligns each tap's channels."""
    outer = tuple(axis for axis in spec.batch if axis in spec.rhs.vars)
    taps = spec.k[:-1] if by_tap else ()
    copy = OperandCopy(spec.rhs, outer + spec.n + taps, spec.k[len(taps) :])
    return replace(spec, rhs=copy.load), copy


def pack_lhs(spec: Contract) -> tuple[Contract, OperandCopy] | None:
    """Return the GEMM with A read from a copy, and that copy, unless that would be far larger.

    For a convolution, the copy is the channels-last image with its padding, and not the im2col
    matrix. The order of k may change, and k may grow, so B may then need a copy too.
    """
    spec, source = flip_reversed_taps(spec), find_main_load(spec.lhs)
    taps = tuple(axis.tap for axis in find_conv_axes(spec))
    if source is None:
        return None
    if count_typical(spec.k) // count_typical(taps) * spec.lhs.type.bytes <= GPU_VECTOR_BYTES // 2:
        # So few channels would be mostly padding, so a row of the window joins them.
        taps = taps[:-1]
    spec = _align_channels(spec, taps)
    sliding = [axis for axis in find_conv_axes(spec) if axis.tap in taps]
    image, pixels = view_as_image(spec.lhs, sliding), {axis.row: axis.pixel for axis in sliding}
    axes = [pixels.get(axis, axis) for axis in spec.batch + spec.m + spec.k]
    axes = tuple(axis for axis in axes if axis in image.vars)
    if count_typical(axes) > MAX_GROWTH * hint(length_of(source.buffer.type)):
        return None
    copy = OperandCopy(image, axes)
    windows = {x.pixel: x.locate_pixel(x.row.expr, x.tap.expr, x.tap.extent) for x in sliding}
    return replace(spec, lhs=substitute(copy.load, windows)), copy


def _align_channels(spec: Contract, taps: Axes) -> Contract:
    """Order k as the taps and then the channels, whose last axis is a whole number of vectors.

    If no axis is, the channels become one axis, and both operands are padded with zeros along it.
    """
    vector = GPU_VECTOR_BYTES // min(spec.lhs.type.bytes, spec.rhs.type.bytes)
    channels = order_by_stride([axis for axis in spec.k if axis not in taps], spec.rhs)
    longest = max(reversed(channels), key=lambda axis: sizes.measure_magnitude(axis.extent))
    if longest.extent % vector == 0:
        return replace(spec, k=(*taps, *(x for x in channels if x != longest), longest))

    merged = Var("channels", num_points(channels))
    padded = Var("padded_channels", round_up(merged.extent, vector))
    exists = simplify_predicate([RangeCheck(padded.expr, merged.extent)])

    def pad(operand: Scalar) -> Scalar:
        return zero_unless(substitute_guarded(operand, {merged: padded.expr}), exists)

    spec = spec.substitute(delinearize_onto(merged.expr, channels))
    predicate = simplify_predicate(spec.predicate, {merged: padded.expr})
    return replace(
        spec, k=(*taps, padded), lhs=pad(spec.lhs), rhs=pad(spec.rhs), predicate=predicate
    )

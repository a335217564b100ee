"""This module decides whether a GEMM is a convolution that can run on planes, and describes it."""

import math
from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.convolution import ConvAxis, find_conv_axes, match_conv_axes
from mixr.algebra.index import ZERO, Remainder, Var, num_points
from mixr.algebra.kernel_spec import Contract, find_weights, measure_step, order_by_stride
from mixr.algebra.scalar import InRange
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import i1
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.traits import is_constant
from mixr.schedules.cpu.blocking import AxisGroup, find_padding, has_symbolic_index, measure_stride
from mixr.schedules.cpu.microkernel import K_BLOCK_STEPS
from mixr.schedules.cpu.planar.windows import Window
from mixr.support.lazy_fields import cached_property


@dataclass(frozen=True)
class PlanarConvolution:
    """In this convolution, m has the pixels, n the output channels, and batch the groups."""

    spec: Contract
    window: Window

    @staticmethod
    def match(spec: Contract) -> "PlanarConvolution | None":
        """Match a convolution whose result is contiguous along its pixels, as NCHW is."""
        if any(store.combiner for store in spec.stores):
            return None
        for side in spec, spec.transpose():
            if is_symbolic(num_points(side.n + side.k)):
                continue
            side = _merge_phases(side)
            offset = side.stores[0].offset
            side = replace(side, m=order_by_stride(side.m, offset))
            if not side.m or measure_step(offset, side.m[-1]) != 1:
                continue
            if side.predicate and side.lhs in find_weights(side.terms):
                continue
            if conv_axes := _find_window_axes(side):
                window = Window.from_operand(side.lhs, side.m, conv_axes, has_holes=True)
                found = PlanarConvolution(side, window)
                return found if found._is_stageable else None
        return None

    @property
    def _is_stageable(self) -> bool:
        is_contiguous = self.window.contiguous_axis or self.has_contiguous_channels
        has_short_sums = self.taps_per_phase <= K_BLOCK_STEPS[0]
        has_holes = any(isinstance(check.index.atom, Remainder) for check in self.window.padding[0])
        return self.window.is_stageable and not has_holes and bool(is_contiguous) and has_short_sums

    @cached_property
    def channels(self) -> AxisGroup:
        """These axes of k are not taps of the window."""
        taps = {axis.tap for axis in self.window.axes}
        return order_by_stride([axis for axis in self.spec.k if axis not in taps], self.spec.lhs)

    @property
    def has_contiguous_channels(self) -> bool:
        return measure_stride(self.window.image, self.channels) == 1

    @property
    def phases(self) -> int:
        """A line has so many results in all."""
        return math.prod(axis.upsampling for axis in self.window.axes)

    @property
    def taps_per_phase(self) -> int:
        """At most so many taps meet a pixel, for any one result."""
        return math.prod(ceil_div(axis.tap.extent, axis.upsampling) for axis in self.window.axes)

    @property
    def prepacks_weights(self) -> bool:
        """With one output channel to a group, the weights are read where they are."""
        spec = self.spec
        is_static = not is_symbolic(num_points(spec.batch)) and not has_symbolic_index(spec.rhs)
        return num_points(spec.n) > 1 and is_constant(spec.rhs) and is_static


def _find_window_axes(spec: Contract) -> list[ConvAxis]:
    """Find the axes along which windows overlap, or else several along which they only adjoin."""
    if overlapping := find_conv_axes(spec):
        return overlapping
    adjoining = [axis for axis in match_conv_axes(spec.lhs, spec.m, spec.k) if axis.dilation == 1]
    return adjoining if len(adjoining) > 1 else []


def _merge_phases(spec: Contract) -> Contract:
    """Make one axis of each line and phase into which fusion has split a transposed convolution."""
    offset = spec.stores[0].offset
    for check in find_padding(spec.lhs)[0]:
        if not isinstance(remainder := check.index.atom, Remainder):
            continue
        for phase in remainder.vars.intersection(spec.m):
            line_step = measure_step(offset, phase) * phase.extent
            lines = [axis for axis in spec.m if measure_step(offset, axis) == line_step]
            is_pair = phase.extent == remainder.by and len(lines) == 1
            if is_pair and (merged := _merge_axes(spec, lines[0], phase)):
                return _merge_phases(merged)
    return spec


def _merge_axes(spec: Contract, line: Var, phase: Var) -> Contract | None:
    """Return the GEMM with two axes of m made one, if A depends only on their row-major position."""
    row = Var(f"{line}{phase}", line.extent * phase.extent)
    as_row = {line: ZERO, phase: row.expr}
    as_pair = {row: line.expr * phase.extent + phase.expr}
    for node in spec.lhs, InRange(i1, spec.predicate):
        if scalar.substitute(scalar.substitute(node, as_row), as_pair) is not node:
            return None
    split = {line: row.expr // phase.extent, phase: row.expr % phase.extent}
    return replace(
        spec.substitute(as_row),
        stores=tuple(store.substitute(split) for store in spec.stores),
        m=tuple(row if axis == line else axis for axis in spec.m if axis != phase),
    )

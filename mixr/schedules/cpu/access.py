"""This module loads and stores SIMD vectors. Masks and gathers are slow, so most accesses avoid both.

A predicated access branches on its first and last lanes. So a vector of an image's row is one plain
load in the interior, a masked load where it crosses into the padding, and no load beyond that.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import gcd

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Expr, Predicate, RangeCheck, num_points, simplify_predicate
from mixr.algebra.scalar import Scalar
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import DType, f32, i64
from mixr.schedules.builder import (
    Axes,
    Builder,
    IterArg,
    RegisterAxis,
    Value,
    enumerate_coordinates,
    previous_power_of_two,
    sort_axes,
    split_static,
)
from mixr.schedules.common.access import Memory, _VectorAccess
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.cpu import elementary
from mixr.schedules.cpu.quantizers import Quantizer
from mixr.targets import Cpu

CACHE_LINE_BYTES = 64
MAX_SHUFFLED_STRIDE = 4
"""Elements that are at most so far apart are loaded as whole vectors, and picked out by a shuffle."""
TRANSPOSE_TILE = 8
"""A transpose goes by square tiles with this side, each of which is transposed in registers."""


def count_lanes(cpu: Cpu, dtype: DType = f32) -> int:
    """Return the vector width: how many elements of a type one SIMD register holds."""
    return cpu.vector_bytes // dtype.bytes


class SimdMemory(Memory):
    """This class emits a CPU's accesses. It masks one only where just some lanes are in bounds."""

    def load(self, buffer: SSAValue, offset: Expr, predicate: Predicate = ()) -> Value:
        if not predicate:
            return self._try_load_and_shuffle(buffer, offset) or super().load(buffer, offset)
        axes = self._find_axes(offset, predicate)
        result = IterArg(self.b.constant(dtype_of(buffer.type), 0, axes))
        load_masked = super().load

        def load_lanes(mask: Predicate) -> None:
            static, dynamic = split_static(offset)
            low, high = static.bounds
            count = num_points(axes)
            has_small_gaps = count <= high - low < MAX_SHUFFLED_STRIDE * count
            if not mask:
                result.value = self.load(buffer, offset)
            elif self.b.axes_of(dynamic) or not has_small_gaps:
                result.value = load_masked(buffer, offset, mask)
            else:
                # It would be a gather. What the mask hides may be read, if it is in the buffer.
                room = sizes.maximum(0, length_of(buffer.type) - (high - low))
                is_in_buffer = self.b.test_predicate((RangeCheck(dynamic + low, room),))
                with self.b.if_then(is_in_buffer, [result]):
                    is_wanted = self.b.test_predicate(mask)
                    result.value = is_wanted.select(self.load(buffer, offset), result.value)
                with self.b.if_then(is_in_buffer ^ 1, [result]):
                    result.value = load_masked(buffer, offset, mask)

        self._branch_on_predicate(predicate, load_lanes, [result])
        return result.value.broadcast(axes)

    def store(
        self, value: Value, buffer: SSAValue, offset: Expr, predicate: Predicate = ()
    ) -> None:
        store_masked = super().store
        self._branch_on_predicate(
            predicate, lambda mask: store_masked(value, buffer, offset, mask), []
        )

    def _branch_on_predicate(
        self, predicate: Predicate, access: Callable[[Predicate], None], state: Sequence[IterArg]
    ) -> None:
        """Emit an access once for when all lanes are in bounds, and once for when only some are.

        `access` is given the checks that it must still apply as a mask.
        """
        b = self.b
        all_lanes: list[RangeCheck] = []
        any_lane: list[RangeCheck] = []
        masked_at_edges: list[RangeCheck] = []
        always_masked: list[RangeCheck] = []
        for check in predicate:
            static, dynamic = split_static(check.index)
            low, high = static.bounds
            is_fixed = not dynamic.terms and not sizes.is_symbolic(dynamic.constant, check.limit)
            if b.axes_of(dynamic) or is_fixed or sizes.is_at_most(check.limit, high - low):
                always_masked.append(check)
                continue
            room = sizes.maximum(check.limit - (high - low), 0)
            all_lanes.append(RangeCheck(dynamic + low, room))
            alignment = gcd(dynamic.alignment, sizes.find_multiple(check.limit))
            if low // alignment == high // alignment:  # The vector never straddles an edge.
                any_lane.append(all_lanes[-1])
            else:
                any_lane.append(RangeCheck(dynamic + high, check.limit + (high - low)))
                masked_at_edges.append(check)
        if not all_lanes:
            access(predicate)
            return
        is_interior = b.test_predicate(simplify_predicate(all_lanes))
        with b.if_then(is_interior, state):
            access(tuple(always_masked))
        if masked_at_edges:
            is_edge = b.test_predicate(simplify_predicate(any_lane)) & (is_interior ^ 1)
            with b.if_then(is_edge, state):
                access((*always_masked, *masked_at_edges))

    def _vectorize(
        self, dtype: DType, offset: Expr, predicate: Predicate, axes: Axes, drop_dead: bool = False
    ) -> _VectorAccess | None:
        """Address vectors that lie a symbolic distance apart by scalars, and not by a vector's lanes."""
        access = super()._vectorize(dtype, offset, predicate, axes, drop_dead)
        if not access or not offset.is_symbolic or not access.index.axes:
            return access
        b, (_, dynamic) = self.b, split_static(offset)
        pitches = {axis: k for axis, k in dynamic.terms if isinstance(axis, RegisterAxis)}
        base = dynamic - Expr(tuple(pitches.items()))
        width = len(access.elements) // len(access.offsets)
        if width == 1 or b.axes_of(base):
            return access
        coordinates, starts = enumerate_coordinates(axes), list[Value]()
        for leader in access.elements[::width]:
            steps = (b.constant(i64, k) * int(coordinates[x][leader]) for x, k in pitches.items())
            starts.append(sum(steps, b.index(base, i64)))
        return replace(access, index=b.concat(starts, access.index.axes))

    def _try_load_and_shuffle(self, buffer: SSAValue, offset: Expr) -> Value | None:
        """Load elements with small gaps between them, or an odd number of them, by whole vectors."""
        static, dynamic = split_static(offset)
        axes = sort_axes(static.vars)
        if self.b.axes_of(dynamic) or not axes:
            return None
        wanted = static.evaluate(enumerate_coordinates(axes))
        distinct = np.unique(wanted)
        clusters = np.split(distinct, np.flatnonzero(np.diff(distinct) > MAX_SHUFFLED_STRIDE) + 1)
        extents = [(int(cluster[0]), int(cluster[-1]) + 1) for cluster in clusters]
        shortest = min(end - begin for begin, end in extents)
        lanes = self.vector_bytes // dtype_of(buffer.type).bytes
        width = min(lanes, previous_power_of_two(shortest))
        if width == 1:
            return None
        # A cluster's last vector is shifted back, so that nothing past the cluster is read.
        starts = [min(at, end - width) for begin, end in extents for at in range(begin, end, width)]
        moved = RegisterAxis("moved", width * len(starts))
        loaded = self.b.load(buffer, self.b.index(dynamic), starts, (moved,))
        vector = np.searchsorted(np.array(starts) + width, wanted, side="right")
        return loaded.shuffle(vector * width + wanted - np.array(starts)[vector], axes)


class CpuEvaluator(Evaluator):
    """This evaluator begins one CPU kernel. It has a new builder, whose indices are i64."""

    def __init__(self, cpu: Cpu):
        super().__init__(Builder(i64))
        self.cpu = cpu
        self.memory = SimdMemory(self.b, cpu.vector_bytes)

    def evaluate(
        self, root: Scalar, point: Point, given: Mapping[Scalar, Value] | None = None
    ) -> Value:
        """Emit an expression, with each sigmoid and each quantizer in it as one function."""
        values = dict(given or {})
        for node in scalar.walk([root], stop=lambda n: n in values or bool(n.bound_axes)):
            if node in values:
                continue
            if x := elementary.match_sigmoid(node):
                values[node] = elementary.sigmoid(super().evaluate(x, point, values))
            elif quantizer := Quantizer.match(node):
                values[node] = quantizer.emit(super().evaluate(quantizer.source, point, values))
        return super().evaluate(root, point, values)

"""This module analyzes a GEMM for the CPU, before any block size is chosen.

It groups the axes of m and k into loops, and decides for each operand whether it is read in place,
packed by each task, or prepacked once for all calls. A is the spec's `lhs`, and B its `rhs`.
"""

from dataclasses import dataclass, replace

from mixr.algebra import scalar
from mixr.algebra.convolution import ConvAxis, find_conv_axes
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, num_points
from mixr.algebra.kernel_spec import Contract, find_main_load
from mixr.algebra.scalar import Load, Scalar, apply, cast, constant
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import f32, i8, i16, i32
from mixr.schedules.builder import round_up
from mixr.schedules.common.traits import is_constant
from mixr.schedules.cpu.access import CACHE_LINE_BYTES, count_lanes
from mixr.schedules.cpu.blocking import (
    AxisGroup,
    has_symbolic_index,
    has_uniform_stride,
    list_indices,
    measure_stride,
    merge_axes,
)
from mixr.schedules.cpu.epilogue import CpuEpilogue
from mixr.schedules.cpu.integer_ranges import fits
from mixr.schedules.cpu.microkernel import GEMV_VECTORS, K_BLOCK_STEPS, MAX_MR, MAX_VECTORS
from mixr.schedules.cpu.multiply_add import QUAD, SIGN_SHIFT, MultiplyAdd
from mixr.schedules.cpu.quantized_weights import QuantizedWeights
from mixr.support.lazy_fields import cached_property
from mixr.targets import Cpu

MIN_DEPTHWISE_CHANNELS = 4
MAX_SHALLOW_K = 160
"""In a convolution with so few terms, finding each row's pixel would take much of the time."""
MIN_SHORT_PAIR_K, MIN_SHORT_PAIR_USES = 128, 64
"""Short pairs need so many terms in each sum, and so many products of each element of A."""
MIN_NARROW_WEIGHTS = 1 << 14
"""Fewer weights may be prepacked as floats, if their levels and scales cannot be packed apart."""
MIN_SHARED_COLUMNS = 64
MAX_SHARED_PADDING = 1 / 16
"""Weights take the shared layout only if its panels add at most this fraction to their columns."""


@dataclass(frozen=True)
class CpuGemmProblem:
    """This is a GEMM whose vectors run along n. In a depthwise convolution, A depends on n too."""

    spec: Contract
    cpu: Cpu
    is_swapped: bool = False
    """This holds if `spec` is the kernel's GEMM transposed, so that vectors run along its m."""
    keeps_weights_narrow: bool = True
    """Without this, quantized weights are prepacked as floats, which only stored pins ask for."""
    allows_short_pairs: bool = True
    has_every_tile: bool = False
    """Stored pins of integer products may name register tiles that are not among the quickest."""

    @staticmethod
    def create(spec: Contract, cpu: Cpu, is_swapped: bool = False) -> "CpuGemmProblem":
        """Make batch axes of those outer axes of n for which each lane would divide by a symbol."""
        n = spec.n
        if is_symbolic(num_points(n[1:])):
            indices = [*list_indices(spec.rhs), *CpuEpilogue(spec).indices]
            while is_symbolic(num_points(n[1:])) and not has_uniform_stride(n, indices):
                n = n[1:]
            spec = replace(spec, batch=spec.batch + spec.n[: -len(n)], n=n)
        return CpuGemmProblem(spec, cpu, is_swapped)

    @staticmethod
    def match_depthwise(spec: Contract, cpu: Cpu) -> "CpuGemmProblem | None":
        """Match a convolution with one filter for each channel, and make its channels n."""
        for side in spec, spec.transpose():
            if not side.n and side.batch and find_conv_axes(side):
                *batch, channel = sorted(side.batch, key=lambda axis: hint(axis.extent))
                if hint(channel.extent) >= MIN_DEPTHWISE_CHANNELS:
                    return CpuGemmProblem(replace(side, batch=tuple(batch), n=(channel,)), cpu)
        return None

    @cached_property
    def is_depthwise(self) -> bool:
        return not self.spec.lhs.vars.isdisjoint(self.spec.n)

    @cached_property
    def instruction(self) -> MultiplyAdd:
        spec = self.spec
        if self.is_depthwise:
            return MultiplyAdd(spec.accumulator, spec.accumulator)
        instruction = MultiplyAdd.choose(self.cpu, spec.accumulator, spec.lhs, spec.rhs)
        if instruction.operand_type is i16 and self._suits_short_pairs():
            return MultiplyAdd(i32, i8, k_pack=QUAD, has_short_pairs=True)
        return instruction

    def _suits_short_pairs(self) -> bool:
        """Tell whether signed bytes meet constant ones, in enough work to repay centering A."""
        spec, cpu = self.spec, self.cpu
        if not (cpu.has_short_pair_dot and self.allows_short_pairs and self._has_static_weights):
            return False
        k, taps = num_points(spec.k), num_points(axis.tap for axis in find_conv_axes(spec))
        is_large = k >= MIN_SHORT_PAIR_K and num_points(spec.n) * taps >= MIN_SHORT_PAIR_USES
        fills_vectors = k // taps >= cpu.vector_bytes and num_points(spec.n) >= count_lanes(cpu)
        if taps * cpu.vector_bytes > QUAD * max(
            K_BLOCK_STEPS
        ):  # No block of k could hold the taps.
            return False
        return is_large and fills_vectors and fits(spec.lhs, i8) and fits(spec.rhs, i8)

    @cached_property
    def epilogue(self) -> CpuEpilogue:
        return CpuEpilogue(self.spec)

    @cached_property
    def conv_axes(self) -> list[ConvAxis]:
        """Along these axes, A is packed as a patch of an image. Any others go by im2col."""
        spec, axes = self.spec, find_conv_axes(self.spec)
        combined = {axis for store in spec.stores for axis in spec.find_combined_axes(store)}
        if len(combined) > 1:  # The axes that a store reduces must end up in one group.
            axes = [axis for axis in axes if axis.row not in combined]
        if self.instruction.k_pack > 1 and len(axes) == len(spec.k):
            return axes[1:]  # A dot instruction needs one axis of k to be contiguous in the patch.
        return axes

    @cached_property
    def tap_groups(self) -> list[AxisGroup]:
        return [(axis.tap,) for axis in self.conv_axes]

    @cached_property
    def m_groups(self) -> list[AxisGroup]:
        """These are the loops over m. The last holds whole segments of a store's reduction."""
        spec, spatial = self.spec, [axis.row for axis in self.conv_axes]
        indices, combined = list_indices(spec.lhs), spec.count_combined(spec.m)
        if is_symbolic(num_points(spec.m[1:])) and self.epilogue.transposes and combined == 1:
            indices += self.epilogue.indices  # Its vectors run along m, and must not divide.
        groups = merge_axes(spec.m, indices, keep_apart=spatial)
        while num_points(groups[-1]) % combined != 0:
            groups[-2:] = [groups[-2] + groups[-1]]
        return groups

    @cached_property
    def k_groups(self) -> list[AxisGroup]:
        """These are the loops over k, with a convolution's taps outermost."""
        spec, indices = self.spec, list_indices(self.spec.lhs)
        if not self.prepacks_rhs:
            indices += list_indices(spec.rhs)
        return self._group_k(indices)

    def _group_k(self, indices: list[Expr]) -> list[AxisGroup]:
        spec = self.spec
        groups = merge_axes(spec.k, indices, keep_apart=[axis.tap for axis in self.conv_axes])
        # With the taps innermost, LLVM would keep the pixels that rows share, and run out of registers.
        return sorted(groups, key=lambda group: group not in self.tap_groups)

    @cached_property
    def keeps_strips_in_lines(self) -> bool:
        """This holds if no strip of rows may cross from one line of the image to the next."""
        if self.is_depthwise:
            return True
        line = self.m_groups[-1]
        if not is_symbolic(num_points(line)) or line not in [(x.row,) for x in self.conv_axes[1:]]:
            return False
        return self.epilogue.goes_by_row and hint(num_points(self.spec.k)) <= MAX_SHALLOW_K

    @cached_property
    def has_few_rows(self) -> bool:
        """This holds for a GEMV or nearly so. B's elements are used once, so its bytes set the time."""
        return hint(num_points(self.spec.m)) <= MAX_MR

    @cached_property
    def prepacks_rhs(self) -> bool:
        """This holds if B is packed once, ahead of all calls."""
        rhs = self.spec.rhs
        if self.quantized:
            return True
        if self.dequantizes_weights:
            return False  # Each task dequantizes its blocks from the source.
        is_widened = any(load.type.bits < rhs.type.bits for load in scalar.find_loads([rhs]))
        if self.has_few_rows and is_widened and rhs.type.is_float:
            return False  # The packed copy would have more bytes to read than the source.
        return self._has_static_weights

    @cached_property
    def _has_static_weights(self) -> bool:
        spec = self.spec
        has_static_shape = not is_symbolic(num_points(spec.batch + spec.n + spec.k))
        return is_constant(spec.rhs) and has_static_shape and not has_symbolic_index(spec.rhs)

    @cached_property
    def quantized(self) -> QuantizedWeights | None:
        """If this is set, B is prepacked as levels and parameters, which each call decodes."""
        spec = self.spec
        if not self.keeps_weights_narrow or self.is_depthwise or spec.accumulator is not f32:
            return None
        inner = self._group_k(list_indices(spec.lhs))[-1]
        if not self._has_static_weights or inner in self.tap_groups:  # Taps cannot be padded.
            return None
        return QuantizedWeights.match(spec.rhs, inner)

    @cached_property
    def dequantizes_weights(self) -> bool:
        """This holds if B is floats made from constant bytes, which must stay narrow in memory."""
        spec, load = self.spec, find_main_load(self.spec.rhs)
        if self.quantized:
            return True
        if not (self.keeps_weights_narrow and self._has_static_weights and spec.rhs.type.is_float):
            return False
        if load is None or load.type is not i8 or self.is_depthwise:
            return False
        return num_points(load.vars) >= MIN_NARROW_WEIGHTS

    @property
    def decodes_in_registers(self) -> bool:
        return self.has_few_rows and self.quantized is not None

    @property
    def lhs_unit(self) -> int:
        """A is padded further than B is, if whole vectors of it are centered."""
        return self.cpu.vector_bytes if self.instruction.has_short_pairs else self.k_unit

    @property
    def k_unit(self) -> int:
        """Along the innermost group of k, a block is padded with zeros to a multiple of this."""
        return self.quantized.unit if self.quantized else self.instruction.k_pack

    @cached_property
    def shared_width(self) -> int | None:
        """If this is set, B is prepacked in panels of so many columns whatever the blocks of m and n.

        So the variants of a kernel with a symbolic m share one copy of their weights.
        """
        spec = self.spec
        if not is_symbolic(num_points(spec.m)) or not self.prepacks_rhs or self.is_depthwise:
            return None
        lanes, n = count_lanes(self.cpu, spec.accumulator), num_points(spec.n)
        width = max(lanes, min(2 * lanes, CACHE_LINE_BYTES // spec.accumulator.bytes))
        return width if n >= MIN_SHARED_COLUMNS and -n % width <= MAX_SHARED_PADDING * n else None

    @property
    def shared_columns(self) -> int:
        """The shared layout has so many columns, which hold the last tile of any micro-kernel."""
        assert self.shared_width
        lanes = count_lanes(self.cpu, self.spec.accumulator)
        widths = (vectors * lanes for vectors in (*range(1, MAX_VECTORS + 1), GEMV_VECTORS))
        n = num_points(self.spec.n)
        return max(round_up(n, nr) for nr in widths if nr % self.shared_width == 0)

    @cached_property
    def packed_rhs(self) -> Scalar:
        """This is B in the type in which it is packed. With few rows, 16-bit floats stay narrow."""
        rhs = self.spec.rhs
        if self.has_few_rows and rhs.type.is_float and rhs.type.bits == 16:
            return rhs
        if self.instruction.has_short_pairs:
            return apply("arith.xori", cast(rhs, i8), constant(i8, SIGN_SHIFT))
        return cast(rhs, i8 if self.widens_bytes else self.instruction.operand_type)

    @cached_property
    def widens_bytes(self) -> bool:
        """This holds if B is prepacked as bytes, for an instruction that takes i16."""
        rhs = self.spec.rhs
        if self.instruction.operand_type is not i16 or not self.prepacks_rhs:
            return False
        return fits(rhs, i8) or fits(rhs, i8, SIGN_SHIFT)

    @cached_property
    def reads_rhs_in_place(self) -> bool:
        is_contiguous = measure_stride(self.spec.rhs, self.spec.n) == 1
        return self.has_few_rows and is_contiguous and not self.prepacks_rhs

    @cached_property
    def reads_lhs_in_place(self) -> bool:
        """This holds if A needs no conversion or padding, and its rows are contiguous along k."""
        lhs, instruction = self.spec.lhs, self.instruction
        if self.is_depthwise or instruction.k_pack > 1:
            return False
        if not isinstance(lhs, Load) or lhs.predicate or lhs.type is not instruction.accumulator:
            return False
        if self.decodes_in_registers and num_points(self.k_groups[-1]) % self.k_unit:
            return False
        return measure_stride(lhs, self.k_groups[-1]) == 1

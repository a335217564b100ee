"""Small groups of a convolution share the tiles of one GEMM, whose weights are block-diagonal.

With 4 channels a group, a tile of one group would load 8 bytes of each pixel, and leave most of a
matrix instruction empty. A pack of 16 groups is an ordinary convolution of 64 channels, in which
the weights between different groups are zero. The tensor cores have time to spare for those.
"""

import math
from dataclasses import dataclass, replace

from mixr.algebra import scalar, sizes
from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.guards import zero_unless
from mixr.algebra.index import RangeCheck, Var, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Contract, find_main_load
from mixr.schedules.builder import ceil_div
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.repair import pad_with_zero_weights
from mixr.schedules.gpu.common.lengths import count_typical

MAX_GROUP_CHANNELS = 32
MIN_ROWS = 64
"""With fewer rows the weights are the larger operand, and their zeros would cost time."""


@dataclass(frozen=True)
class SmallGroups:
    """In this GEMM, `group` is a batch axis, and each group's `channel`s follow the last group's."""

    spec: Contract
    group: Var
    channel: Var

    @staticmethod
    def match(spec: Contract) -> "SmallGroups | None":
        image = find_main_load(spec.lhs)
        if image is None or count_typical(spec.m) < MIN_ROWS:
            return None
        if not sizes.is_at_most(num_points(spec.n), MAX_GROUP_CHANNELS):
            return None
        taps = [axis.tap for axis in find_conv_axes(spec)]
        for channel in spec.k:
            step = image.offset.stride(channel)
            is_small = sizes.is_at_most(channel.extent, MAX_GROUP_CHANNELS)
            if step is None or step == 0 or channel in taps or not is_small:
                continue
            for group in spec.batch:
                if image.offset.stride(group) == step * channel.extent and not group.is_symbolic:
                    return SmallGroups(spec, group, channel)
        return None

    @property
    def _granule(self) -> int:
        """A pack that starts at a multiple of this many groups is aligned, if each pixel is."""
        vector = GPU_VECTOR_BYTES // self.spec.lhs.type.bytes
        return math.gcd(vector // math.gcd(vector, self.channel.extent), self.group.extent)

    def choose_pack_size(self, max_channels: int) -> int:
        """Return how many groups to pack, so that few packs hold them all, and are about equal."""
        widest = max(self.channel.extent, num_points(self.spec.n))
        most = max(1, max_channels // (widest * self._granule))
        granules = self.group.extent // self._granule
        fewest_packs = ceil_div(granules, most)
        exact = max(n for n in range(1, most + 1) if granules % n == 0)
        if 2 * (granules // exact) <= 3 * fewest_packs:  # Whole packs need no masked stores.
            return exact * self._granule
        return ceil_div(granules, fewest_packs) * self._granule

    def pack(self, size: int) -> Contract:
        """Return the GEMM with `size` groups in each position of its batch.

        If the size does not divide the groups, neighbouring packs overlap, and the later one stores
        the groups that both hold.
        """
        spec, granule, depth = self.spec, self._granule, self.channel.extent
        packs = Var(f"{self.group}p", ceil_div(self.group.extent, size))
        output_group = Var(f"{self.group}n", size)
        channel = Var(f"{self.channel}p", size * depth)
        first, following = (
            (packs.expr + i) * (self.group.extent // granule) // packs.extent * granule
            for i in (0, 1)
        )
        as_input = {self.group: first + channel.expr // depth, self.channel: channel.expr % depth}
        as_output = {self.group: first + output_group.expr}
        on_diagonal = RangeCheck(channel.expr - output_group.expr * depth, depth)
        weights = scalar.substitute(spec.rhs, as_input | as_output)
        is_own = RangeCheck(output_group.expr + size - (following - first), size)

        moved = spec.substitute(as_output)
        stores = tuple(
            replace(store, predicate=simplify_predicate([*store.predicate, is_own]))
            for store in moved.stores
        )
        batch = [packs if axis == self.group else axis for axis in spec.batch]
        packed = replace(
            moved,
            stores=stores,
            batch=tuple(axis for axis in batch if axis.extent > 1),
            n=(output_group, *spec.n),
            k=(*(axis for axis in spec.k if axis != self.channel), channel),
            lhs=scalar.substitute(spec.lhs, as_input),
            rhs=zero_unless(weights, (on_diagonal,)),
        )
        return pad_with_zero_weights(packed, moved.terms)

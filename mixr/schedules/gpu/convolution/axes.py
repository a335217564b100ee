"""These rewrites give a convolution's spatial axes the one form that the GPU's schedules expect."""

from dataclasses import replace
from itertools import pairwise

from mixr.algebra import scalar
from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Scalar


def flip_reversed_taps(spec: Contract) -> Contract:
    """Count each tap in the direction of the image. A transposed convolution's run against it."""
    reversed_taps = [axis.tap for axis in find_conv_axes(spec) if axis.dilation < 0]
    return spec.substitute({tap: tap.extent - 1 - tap.expr for tap in reversed_taps})


def merge_split_rows(spec: Contract) -> Contract:
    """Join the axes of m that only the epilogue tells apart, as a partition into windows does."""
    for outer, inner in pairwise(spec.m):
        whole = Var(f"{outer}_{inner}", num_points([outer, inner]))
        moved = delinearize_onto(whole.expr, [outer, inner])
        if _count_divisions(scalar.substitute(spec.lhs, moved)) <= _count_divisions(spec.lhs):
            m = tuple(whole if axis == outer else axis for axis in spec.m if axis != inner)
            return merge_split_rows(replace(spec.substitute(moved), m=m))
    return spec


def _count_divisions(operand: Scalar) -> int:
    indices = (index for node in scalar.walk([operand]) for index in node.indices)
    return sum(1 for index in indices for _ in index.find_divisions())

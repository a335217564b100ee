"""Each phase of a transposed convolution becomes a convolution that TMA or cp.async can load."""

from dataclasses import replace

from mixr.algebra import sizes
from mixr.algebra.accesses import bound_under_predicate
from mixr.algebra.guards import zero_unless
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.phases import split_phases
from mixr.algebra.scalar import Load
from mixr.dialects.syntax import length_of
from mixr.schedules.common.repair import pad_with_zero_weights
from mixr.schedules.gpu.convolution.axes import flip_reversed_taps


def arrange_phases(spec: Contract) -> Contract:
    """Return the GEMM with its phases split, or the same object if it has none.

    Phases that read the same pixels, as when the window equals the stride, become further columns.
    """
    split = split_phases(spec)
    if split is spec:
        return spec
    split = flip_reversed_taps(_load_whole_windows(split))
    columns = tuple(axis for axis in split.batch if axis not in split.lhs.vars)
    batch = tuple(axis for axis in split.batch if axis not in columns)
    return replace(split, batch=batch, n=columns + split.n)


def _load_whole_windows(spec: Contract) -> Contract:
    """Leave the image only the checks of its own edges, if it then stays within its buffer.

    Three taps at stride 2 give one phase two taps, and the other one. The second is then given a
    weight of zero for the tap that it lacks. Rows past the end of the result are not stored.
    """
    image = spec.lhs
    if not isinstance(image, Load):
        return spec
    absent_taps = tuple(
        check
        for check in image.predicate
        if check.index.vars.isdisjoint(spec.m)
        and (check in spec.predicate or not spec.accumulator.is_float)
    )
    edges = tuple(
        check
        for check in image.predicate
        if check not in absent_taps and not all(check in x.predicate for x in spec.stores)
    )
    low, high = bound_under_predicate(image.offset, edges)
    if not sizes.is_nonnegative(low) or not sizes.is_below(high, length_of(image.buffer.type)):
        return spec
    whole = replace(spec, lhs=Load(image.type, image.buffer, image.offset, edges))
    if not absent_taps:
        return whole
    return pad_with_zero_weights(replace(whole, rhs=zero_unless(spec.rhs, absent_taps)), spec.terms)

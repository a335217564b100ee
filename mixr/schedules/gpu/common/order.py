"""Which way round a contraction is computed, and the order of its tiles."""

from mixr.algebra.index import Expr
from mixr.algebra.kernel_spec import Contract, measure_step
from mixr.schedules.builder import Builder


def with_inner_columns(spec: Contract) -> Contract:
    """A thread holds runs of columns, so those should be the result's inner axis."""
    return spec.transpose() if measure_step(spec.stores[0].offset, spec.m[-1]) == 1 else spec


def in_bands(b: Builder, flat: Expr, near: int, far: int, band: int) -> tuple[Expr, Expr]:
    """Counts through `band` of the near positions for each far one. The last band may be narrower."""
    whole, rest = divmod(near, band)
    number, within = flat // (band * far), flat % (band * far)
    if not rest:
        return number * band + within % band, within // band
    last, dtype = b.index(number).equals(whole), b.type_for(number * band + within)
    step = last.select(b.index(within // rest, dtype), b.index(within // band, dtype))
    position = b.index(number * band + within) - step * last.select(b.constant(dtype, rest), band)
    return b.bind_variable(position, near), b.bind_variable(step, far)

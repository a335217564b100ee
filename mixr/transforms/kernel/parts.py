"""A split cuts a reduction's terms into equal parts, whose results pass through a workspace.

With 4 parts, an axis r of 1,003 becomes 250*part + r, and a remainder of 3 terms. Equal parts need no
bounds checks, so they keep their vectors and their TMA loads. A symbolic axis is cut only at one of
its factors, so that no part and no remainder is ever empty.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, Predicate, Var, flatten, num_points
from mixr.algebra.kernel_spec import Axes, KernelSpec, Store, drop_unit_axes
from mixr.algebra.scalar import Load, Reduce, Scalar
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type, dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import round_up

VECTOR_BYTES = 16
"""A part of a contiguous axis is a multiple of this, so that each part is aligned as the first is."""
MAX_TRIED_LENGTHS = 1024


@dataclass(frozen=True)
class Cut:
    """A cut divides the points of some axes into equal parts, and perhaps a remainder."""

    parts: Axes
    """These axes number the parts."""
    within: Axes
    """These axes count through one part."""
    in_part: Mapping[Var, Expr]
    """This gives the axis that was cut, in terms of those."""
    remainder: Axes = ()
    in_remainder: Mapping[Var, Expr] | None = None
    """This gives it in terms of the axes of the `remainder`, or is None if the parts leave nothing."""


def cut_axis(axes: Axes, axis: Var, length: int, whole: Axes = (), interleave: int = 1) -> Cut:
    """Cut one of some axes into runs of `length`. Each point of the axes in `whole` is a part too.

    With `interleave`, so many parts share each run of `length * interleave`, and take its points in turn.
    """
    count, left = divmod(axis.extent, length * interleave)
    if sizes.is_symbolic(left):
        raise sizes.refuse(f"{axis.extent} has no equal parts of {length * interleave}", left)
    part, lane = Var(f"{axis}part", count), Var(f"{axis}lane", interleave)
    inner, rest = Var(f"{axis}in", length), Var(f"{axis}rest", left)

    def replace_axis(new: Var) -> Axes:
        return drop_unit_axes(new if each == axis else each for each in axes)

    parts = drop_unit_axes((*whole, part, lane))
    within = tuple(each for each in replace_axis(inner) if each not in whole)
    in_part = {axis: (part.expr * length + inner.expr) * interleave + lane.expr}
    if not left:
        return Cut(parts, within, in_part)
    return Cut(parts, within, in_part, replace_axis(rest), {axis: rest.expr + (axis.extent - left)})


def choose_part_length(extent: int, parts: int, granule: int) -> int:
    """Return the multiple of `granule` that leaves the least over, for 1 to 2 times as many parts."""
    if sizes.is_symbolic(extent):
        wanted = hint(extent) / parts
        if not (lengths := [n for n in _list_divisors(extent) if n not in (1, extent)]):
            raise sizes.refuse(f"{extent} has no equal parts", extent)
        return min(lengths, key=lambda length: abs(math.log(hint(length) / wanted)))
    longest = extent // parts // granule * granule
    if not longest:
        return min(granule, extent)
    lengths = range(longest, longest // 2, -granule)[:MAX_TRIED_LENGTHS]
    return min(lengths, key=lambda length: extent % length)


def _list_divisors(size: int) -> list[int]:
    """Return sizes that divide a symbolic one, such as an image's width for its count of pixels."""
    multiple = sizes.find_multiple(size)
    divisors = [n for n in range(1, min(multiple, MAX_TRIED_LENGTHS) + 1) if multiple % n == 0]
    for atom in dict.fromkeys(sizes.walk_atoms(size)):
        is_symbol = isinstance(atom, sizes.Symbol)
        factor = sizes.symbol(atom.name, not atom.least) if is_symbol else atom.rebuild(*atom.args)
        divisors += [n * factor for n in divisors if sizes.divides(n * factor, size)]
    return [*divisors, size // multiple]


def reduce_over(combiner: str, axes: Axes, term: Scalar) -> Scalar:
    return Reduce(term.type, combiner, axes, term) if axes else term


@dataclass(frozen=True)
class Workspace:
    """A workspace is a new buffer, with one element for each point of some axes."""

    buffer: SSAValue
    offset: Expr

    @staticmethod
    def allocate(dtype: DType, axes: Sequence[Var], aligned: Axes = ()) -> "Workspace":
        """Return a row-major workspace. Its `host.alloc` is in no block yet.

        At each point of `axes` it has a row over the `aligned` axes, which starts a new vector.
        """
        row = round_up(num_points(aligned), VECTOR_BYTES // dtype.bytes) if aligned else 1
        buffer = host.AllocOp(buffer_type(dtype, num_points(axes) * row), internal=True).result
        buffer.name_hint = "workspace"
        return Workspace(buffer, flatten(axes) * row + flatten(aligned))

    def store(self, value: Scalar, predicate: Predicate = ()) -> Store:
        return Store(value, self.buffer, self.offset, predicate)

    def load(self) -> Load:
        return Load(dtype_of(self.buffer.type), self.buffer, self.offset, ())


def list_new_allocs(spec: KernelSpec) -> list[host.AllocOp]:
    """Return the ops of the workspaces that a kernel fills, which must be inserted before it."""
    owners = dict.fromkeys(store.buffer.owner for store in spec.stores)
    return [op for op in owners if isinstance(op, host.AllocOp) and op.parent is None]

"""A kernel spec says what one launch computes, with no word of tiles or threads.

It is the analysis behind a `kernel` op: `dialects.kernel.spec` reads one from the op, and writes it back.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from mixr.algebra import sizes
from mixr.algebra.index import ZERO, Expr, Predicate, Var, num_points, simplify_predicate
from mixr.algebra.scalar import (
    Contraction,
    Input,
    InRange,
    Load,
    Reduce,
    Scalar,
    apply,
    cast,
    constant,
    find_loads,
    substitute,
    walk,
)
from mixr.dtypes import DType, i1, i32, i64

Axes = tuple[Var, ...]

MAX_BUFFERS = 100
"""Fusion gives a kernel no more buffers to read. A GPU kernel takes about 500 arguments."""
COMBINED_RUNS = (16, 8, 4)
"""A store may combine this many elements. A GPU warp holds 16 rows, and combines them with no barrier."""


@dataclass(frozen=True)
class Store:
    """A store writes `value` to a buffer wherever its predicate is true.

    With a `combiner`, a contraction first combines the value over the axes that the offset lacks.
    Those are the last of m or of n, with 4, 8 or 16 positions in all.
    """

    value: Scalar
    buffer: Any
    offset: Expr
    predicate: Predicate = ()
    combiner: str | None = None

    def substitute(
        self, values: Mapping[Var, Expr], nodes: Mapping[Scalar, Scalar] | None = None
    ) -> Store:
        value = substitute(self.value, values, nodes)
        offset, when = self.offset.substitute(values), simplify_predicate(self.predicate, values)
        return Store(value, self.buffer, offset, when, self.combiner)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return (self.offset, *(check.index for check in self.predicate))


@dataclass(frozen=True)
class KernelSpec:
    """A spec has axes in named groups, scalar expressions over them, and the stores that end the kernel."""

    GROUPS: ClassVar[tuple[str, ...]]
    OPERANDS: ClassVar[tuple[str, ...]] = ()

    stores: tuple[Store, ...]

    @property
    def groups(self) -> dict[str, Axes]:
        return {group: getattr(self, group) for group in self.GROUPS}

    @property
    def axes(self) -> Axes:
        return tuple(axis for group in self.GROUPS for axis in getattr(self, group))

    @property
    def roots(self) -> list[Scalar]:
        return [*(getattr(self, name) for name in self.OPERANDS), *(s.value for s in self.stores)]

    @property
    def indices(self) -> list[Expr]:
        inner = [index for node in walk(self.roots) for index in node.indices]
        return inner + [index for store in self.stores for index in store.indices]

    def substitute(self, values: Mapping[Var, Expr]) -> Self:
        """Return the spec with its expressions rewritten. The groups stay as they are."""
        operands = {name: substitute(getattr(self, name), values) for name in self.OPERANDS}
        return replace(self, stores=tuple(s.substitute(values) for s in self.stores), **operands)

    def split(self, axis: Var, inner: int) -> Self:
        """Return the spec with one axis made two, the second of extent `inner`."""
        high, low = Var(f"{axis}h", axis.extent // inner), Var(f"{axis}l", inner)
        groups = {
            name: tuple(
                p for a in getattr(self, name) for p in ((high, low) if a == axis else (a,))
            )
            for name in self.GROUPS
        }
        return replace(self.substitute({axis: high.expr * inner + low.expr}), **groups)

    def split_divided_axes(self) -> Self:
        """Return the spec with axes split where that removes a division: d // 4 becomes an axis."""
        spec = self
        while split := _find_useful_split(spec.indices, spec.axes):
            spec = spec.split(*split)
        return spec


def _find_useful_split(indices: Iterable[Expr], axes: Axes) -> tuple[Var, int] | None:
    for index in indices:
        for division in index.find_divisions():
            for axis, k in division.of.terms:
                if not isinstance(axis, Var) or axis not in axes or not sizes.is_nonnegative(k):
                    continue
                if sizes.divides(k, division.by):
                    inner = division.by // k
                    if inner not in (1, axis.extent) and sizes.divides(inner, axis.extent):
                        return axis, inner
    return None


@dataclass(frozen=True)
class MapReduce(KernelSpec):
    """This kernel stores at each point of `rows` and `columns`. A `Reduce` inside depends on rows alone."""

    GROUPS = ("rows", "columns")

    rows: Axes
    columns: Axes


@dataclass(frozen=True)
class ContractionSpec(KernelSpec):
    """A contraction has a sum of products, whose terms exist only where `predicate` is true.

    One factor has that predicate too and is zero elsewhere, as a convolution's padding is. So it
    matters only where the other factor is not finite.
    """

    predicate: Predicate = field(default=(), kw_only=True)

    def substitute(self, values: Mapping[Var, Expr]) -> Self:
        return replace(
            super().substitute(values), predicate=simplify_predicate(self.predicate, values)
        )


@dataclass(frozen=True)
class Contract(ContractionSpec):
    """A GEMM is the sum over `k` of lhs * rhs, which the stores see as `acc`.

    lhs does not depend on `n`, nor rhs on `m`. With `tf32`, a target may drop all but 10
    bits of each factor's fraction.
    """

    GROUPS = ("batch", "m", "n", "k")
    OPERANDS = ("lhs", "rhs")

    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    lhs: Scalar
    rhs: Scalar
    accumulator: DType
    tf32: bool = False

    @property
    def acc(self) -> Input:
        return Input(self.accumulator, "acc")

    @property
    def terms(self) -> Contraction:
        return Contraction(self.accumulator, self.k, self.lhs, self.rhs, self.predicate)

    def find_combined_axes(self, store: Store) -> Axes:
        """Return the axes over which a store combines its value."""
        axes = self.batch + self.m + self.n if store.combiner else ()
        return tuple(axis for axis in axes if axis not in store.offset.vars and axis.extent > 1)

    def can_combine(self, store: Store) -> bool:
        """Tell whether a tile holds whole each run of elements that a store combines."""
        return is_combinable(self.find_combined_axes(store), self.m, self.n)

    def count_combined(self, side: Axes) -> int:
        """Return the most points of m, or of n, that a store combines. No tile may cut such a run."""
        combining = [store for store in self.stores if store.combiner]
        runs = [num_points(set(self.find_combined_axes(x)) & set(side)) for x in combining]
        return max(runs, default=1)

    def transpose(self) -> Contract:
        """Return the GEMM with its operands swapped. It stores the same values."""
        return replace(self, m=self.n, n=self.m, lhs=self.rhs, rhs=self.lhs)

    def to_map_reduce(self) -> MapReduce:
        """Return the GEMM as one reduction for each element of its result."""
        kind = "f" if self.accumulator.is_float else "i"
        weights = find_weights(self.terms) if self.predicate else ()

        def widen(operand: Scalar) -> Scalar:
            wide, exists = cast(operand, self.accumulator), InRange(i1, self.predicate)
            if operand in weights:
                return apply("arith.select", exists, wide, constant(wide.type, 0))
            return wide

        term = apply(f"arith.mul{kind}", widen(self.lhs), widen(self.rhs))
        summed = Reduce(self.accumulator, f"arith.add{kind}", self.k, term)
        stores = tuple(store.substitute({}, {self.acc: summed}) for store in self.stores)
        return MapReduce(stores, self.batch + self.m + self.n, ())


@dataclass(frozen=True)
class Attention(ContractionSpec):
    """An attention is two GEMMs, with the matrix between them never in memory.

    `score` sees the sum over `head_dim` of query * key as `qk`. With `softmax`, a key's weight is
    exp(score - row_max), and `row_sum` is the sum of a row's weights. Without, the weight is the
    score. `acc` is the sum over `seq_kv` of weight * value, not yet divided by `row_sum`.
    """

    GROUPS = ("batch", "seq_q", "head_dim_v", "seq_kv", "head_dim")
    OPERANDS = ("query", "key", "value", "score")

    batch: Axes
    seq_q: Axes
    head_dim_v: Axes
    seq_kv: Axes
    head_dim: Axes
    query: Scalar
    key: Scalar
    value: Scalar
    score: Scalar
    qk_type: DType
    accumulator: DType
    softmax: bool

    @property
    def m(self) -> Axes:
        """The result has these rows, as a GEMM's epilogue sees it."""
        return self.seq_q

    @property
    def n(self) -> Axes:
        """The result has these columns, as a GEMM's epilogue sees it."""
        return self.head_dim_v

    @property
    def qk(self) -> Input:
        return Input(self.qk_type, "qk")

    @property
    def terms(self) -> Contraction:
        return Contraction(self.qk_type, self.head_dim, self.query, self.key, self.predicate)

    @property
    def acc(self) -> Input:
        return Input(self.accumulator, "acc")

    @property
    def row_max(self) -> Input:
        return Input(self.accumulator, "row_max")

    @property
    def row_sum(self) -> Input:
        return Input(self.accumulator, "row_sum")


@dataclass(frozen=True)
class Taps:
    """Taps say how one axis is resampled: output i mixes `count` source positions from first[i] on.

    Positions past either end clamp to it. `weights` holds count rows of one weight an output,
    and is None for a single tap. A tap whose weight is smaller than `ZERO` does not exist.
    """

    ZERO: ClassVar[float] = 2.0**-48
    """Rounding misses a zero of the filter by less than this."""

    count: int
    first: Any
    weights: Any


@dataclass(frozen=True)
class Resample(KernelSpec):
    """This kernel is a separable filter. `source` depends on `kept` and `sources`; stores see `acc`.

    Axis `outputs[i]` is made from axis `sources[i]` by `taps[i]`.
    """

    GROUPS = ("kept", "outputs", "sources")
    OPERANDS = ("source",)

    kept: Axes
    outputs: Axes
    sources: Axes
    source: Scalar
    taps: tuple[Taps, ...]

    @property
    def acc(self) -> Input:
        return Input(self.source.type, "acc")


@dataclass(frozen=True)
class TopK(KernelSpec):
    """This kernel sorts `source` along `candidates`, and the stores see the first of each row.

    At each of `ranks` they see an element as `value`, and its place among the candidates as
    `position`. Of equal elements the earlier comes first. -0 equals 0, and a NaN is the greatest.
    """

    GROUPS = ("rows", "ranks", "candidates")
    OPERANDS = ("source",)
    MAX_NARROW_LENGTH: ClassVar[int] = 2**30
    """Positions in a row of at most so many candidates are i32. A symbolic row is taken to be one."""

    rows: Axes
    ranks: Axes
    candidates: Axes
    source: Scalar
    descending: bool = False
    unsigned: bool = False

    @staticmethod
    def choose_position_type(length: int) -> DType:
        return i64 if sizes.is_below(TopK.MAX_NARROW_LENGTH, length) else i32

    @property
    def length(self) -> int:
        return num_points(self.candidates)

    @property
    def count(self) -> int:
        """This is k."""
        return num_points(self.ranks)

    @property
    def value(self) -> Input:
        return Input(self.source.type, "value")

    @property
    def position(self) -> Input:
        return Input(self.choose_position_type(self.length), "position")


@dataclass(frozen=True)
class Scan(KernelSpec):
    """The stores see as `acc` the combination of `source` from the start of `scanned` up to there.

    The terms may be grouped in any way. If the scan is `exclusive`, the last is left out.
    """

    GROUPS = ("rows", "scanned")
    OPERANDS = ("source",)

    rows: Axes
    scanned: Axes
    source: Scalar
    combiner: str
    exclusive: bool = False

    @property
    def acc(self) -> Input:
        return Input(self.source.type, "acc")


@dataclass(frozen=True)
class Scatter(KernelSpec):
    """The stores see as `acc` each element of `initial`, combined with the updates that name it.

    At each of `updates`, `update` goes to the place among `targets` that `position` gives. That
    does not depend on `columns`. Without a `combiner`, the last update replaces the element.
    """

    GROUPS = ("batch", "targets", "updates", "columns")
    OPERANDS = ("initial", "position", "update")

    batch: Axes
    targets: Axes
    updates: Axes
    columns: Axes
    initial: Scalar
    position: Scalar
    update: Scalar
    combiner: str | None = None

    @property
    def acc(self) -> Input:
        return Input(self.initial.type, "acc")


def is_combinable(axes: Axes, m: Axes, n: Axes) -> bool:
    """Tell whether a GEMM's epilogue can combine over some axes: a short run at the end of m or n."""
    is_last = any(side[-len(axes) :] == axes for side in (m, n))
    is_tiled = not any(sizes.is_below(num_points(side), max(COMBINED_RUNS)) for side in (m, n))
    return num_points(axes) in COMBINED_RUNS and is_last and is_tiled


def find_weights(product: Contraction) -> Sequence[Scalar]:
    """Return the factor that a product's predicate does not zero, or both if their axes cannot tell."""
    pixels = {axis for check in product.predicate for axis in check.index.vars} - set(product.axes)
    return [factor for factor in product.args if not pixels <= factor.vars] or product.args


@lru_cache(maxsize=1 << 12)
def measure_step(offset: Expr, axis: Var) -> int:
    """Return how far an offset moves when an axis goes from 0 to 1, with the others at 0.

    A symbolic step counts as a large number, so the result only tells inner axes from outer ones.
    """
    origin = dict.fromkeys(offset.vars, 0)
    step = offset.evaluate(origin | {axis: 1}) - offset.evaluate(origin)
    return abs(sizes.measure_magnitude(step))


def list_read_buffers(spec: KernelSpec) -> list[Any]:
    """Return the buffers that a kernel needs filled: those that it loads, and the tables of its taps."""
    taps = spec.taps if isinstance(spec, Resample) else ()
    tables = (table for each in taps for table in (each.first, each.weights) if table is not None)
    own = spec.stores[0].buffer if isinstance(spec, Contract) and spec.stores else None
    loaded = (load.buffer for load in find_loads(spec.roots) if load.buffer is not own)
    return [*dict.fromkeys([*loaded, *tables])]


def find_main_load(value: Scalar) -> Load | None:
    """Return the load that reaches the most memory: the one whose layout matters."""

    def measure_reach(load: Load) -> int:
        return sizes.measure_magnitude(num_points(load.offset.vars))

    return max(find_loads([value]), key=measure_reach, default=None)


def order_by_stride(axes: Iterable[Var], by: Scalar | Expr) -> Axes:
    """Return the axes from outermost to innermost in the memory of an operand, or of an offset."""
    if isinstance(by, Scalar):
        load = find_main_load(by)
        return order_by_stride(axes, load.offset if load else ZERO)
    real = (axis for axis in axes if axis.extent > 1)
    return tuple(sorted(real, key=lambda axis: -(measure_step(by, axis) or math.inf)))


def is_inner(operand: Scalar, axes: Sequence[Var]) -> bool:
    """Tell whether an operand's memory runs along the last of some axes."""
    load = find_main_load(operand)
    return (
        load is not None
        and bool(axes)
        and measure_step(load.offset, axes[-1]) <= 1
        and axes[-1] in load.offset.vars
    )


def drop_unit_axes(axes: Iterable[Var]) -> Axes:
    return tuple(axis for axis in axes if axis.extent > 1)

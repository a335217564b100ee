"""This module finds the `kernel.contract` ops that multiply rows of 16 bits by narrow weights."""

from dataclasses import dataclass, replace
from typing import ClassVar

from mixr.algebra import scalar
from mixr.algebra.convolution import find_conv_axes
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Contract, order_by_stride
from mixr.dtypes import f32
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.narrow.weights import NarrowWeights, align_weights
from mixr.schedules.gpu.packing import OperandCopy
from mixr.targets.costs import CostModel

NARROW = "narrow"
"""This knob is 1 where a warp's matrix instructions multiply narrow weights, and 2 where wgmma does."""
MIN_COLUMNS, MIN_DEPTH = 32, 64
MIN_ROWS_TO_COPY = 64
"""Weights that are no constants must be packed in each call, which pays only for so many rows."""


@dataclass(frozen=True)
class NarrowCosts(CostModel):
    """These are cycles, unless they are shares."""

    NAME: ClassVar[str] = "narrow_gemm"

    bandwidth_share: float
    streaming_start: float
    streaming_block: float
    streaming_word: float
    """A warp's scheduler decodes a word of each lane in this time."""
    streaming_mma: float
    streaming_row_byte: float
    """A multiprocessor loads a byte of the rows from L2 in this time."""
    wgmma_start: float
    wgmma_decode: float
    """A consumer decodes the operand of one wgmma in this time."""
    wgmma_latency: float
    wgmma_row: float
    """A consumer stores a row of its tile in this time."""
    wgmma_split: float


@dataclass(frozen=True)
class NarrowProduct:
    """The weights are the spec's rhs, over `n` and `k`, which count through its groups of those names."""

    spec: Contract
    n: Var
    weights: NarrowWeights
    copies: list[OperandCopy]

    @property
    def k(self) -> Var:
        return self.weights.k


def match_product(spec: Contract) -> NarrowProduct | None:
    """Return a product with its narrow weights as rhs, whichever operand they are."""
    if spec.accumulator is not f32 or spec.lhs.type is not spec.rhs.type or spec.predicate:
        return None
    if spec.lhs.type.bits != 16 or not (spec.lhs.args or spec.rhs.args) or find_conv_axes(spec):
        return None
    forms = (form for side in (spec, spec.transpose()) for form in _list_orders(side))
    return min(filter(None, map(_match_rhs, forms)), key=lambda x: len(x.copies), default=None)


def _list_orders(spec: Contract) -> list[Contract]:
    """Return the spec with n and k in the orders that the result and the rows have, and then as it is."""
    n, k = order_by_stride(spec.n, spec.stores[0].offset), order_by_stride(spec.k, spec.lhs)
    if any(store.combiner for store in spec.stores):  # Its runs must stay at the end of n.
        n = spec.n
    orders = dict.fromkeys([(n, k), (n, spec.k), (spec.n, spec.k)])
    return [replace(spec, n=n, k=k) for n, k in orders]


def _match_rhs(spec: Contract) -> NarrowProduct | None:
    if count_typical(spec.n) < MIN_COLUMNS or count_typical(spec.k) < MIN_DEPTH:
        return None
    n, k = Var("column", num_points(spec.n)), Var("depth", num_points(spec.k))
    moved = delinearize_onto(n.expr, spec.n) | delinearize_onto(k.expr, spec.k)
    if not (aligned := align_weights(scalar.substitute(spec.rhs, moved), (*spec.batch, n), k)):
        return None
    value, weights, copies = aligned
    if any(not x.alloc.constant for x in copies) and count_typical(spec.m) < MIN_ROWS_TO_COPY:
        return None
    return NarrowProduct(replace(spec, rhs=value), n, weights, copies)

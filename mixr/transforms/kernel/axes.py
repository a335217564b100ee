"""Rewrite a kernel's axes: split them to remove divisions, and sort them into a GEMM's groups."""

from dataclasses import dataclass, replace
from typing import TypeVar

from mixr.algebra.kernel_spec import (
    Attention,
    Axes,
    Contract,
    KernelSpec,
    Resample,
    order_by_stride,
)
from mixr.transforms.kernel.patterns import KernelPass, SpecPattern

Spec = TypeVar("Spec", bound=KernelSpec)


class SplitDividedAxes(SpecPattern):
    """An axis i of 64 that an index divides by 16 becomes two: i floordiv 16 and i mod 16."""

    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        if isinstance(spec, Resample):
            return spec  # Its tables pair each output axis with one source axis.
        return spec.split_divided_axes()


class ClassifyAxes(SpecPattern):
    """A result axis that only one operand depends on leaves the batch, so tiles reuse the other."""

    def rewrite_spec(self, spec: KernelSpec) -> KernelSpec:
        classified = classify_axes(spec)
        if isinstance(classified, Contract):
            combining = [store for store in classified.stores if store.combiner]
            if not all(classified.can_combine(store) for store in combining):
                return spec
        return classified


def classify_axes(spec: Spec) -> Spec:
    """Sort a contraction's result axes into groups, and each group by its stride in memory."""
    if isinstance(spec, Contract):
        return replace(spec, **_classify_gemm_axes(spec))
    if isinstance(spec, Attention):
        return replace(spec, **_classify_attention_axes(spec))
    return spec


def normalize_axes(spec: Spec) -> Spec:
    """Apply both rewrites, as fusion does to each contraction."""
    return classify_axes(spec.split_divided_axes())


def _classify_gemm_axes(spec: Contract) -> dict[str, Axes]:
    """An axis along which rhs is broadcast belongs to m, and one along which lhs is to n."""
    axes = spec.batch + spec.m + spec.n
    m = [axis for axis in axes if axis not in spec.rhs.vars]
    n = [axis for axis in axes if axis not in spec.lhs.vars and axis not in m]
    combined = [axis for store in spec.stores for axis in spec.find_combined_axes(store)]
    # The axes that a store combines over go last, so that a tile holds them whole.
    return {
        "batch": tuple(axis for axis in axes if axis not in m + n),
        "m": tuple(sorted(order_by_stride(m, spec.lhs), key=combined.count)),
        "n": tuple(sorted(order_by_stride(n, spec.rhs), key=combined.count)),
        "k": order_by_stride(spec.k, spec.lhs),
    }


def _classify_attention_axes(spec: Attention) -> dict[str, Axes]:
    """Heads that share their keys and values, as in grouped-query attention, belong to seq_q."""
    axes = spec.batch + spec.seq_q + spec.head_dim_v
    of_scores = spec.query.vars | spec.key.vars | spec.score.vars
    seq_q = [axis for axis in axes if axis not in spec.key.vars | spec.value.vars]
    head_dim_v = [axis for axis in axes if axis not in of_scores and axis not in seq_q]
    return {
        "batch": tuple(axis for axis in axes if axis not in seq_q + head_dim_v),
        "seq_q": order_by_stride(seq_q, spec.query),
        "head_dim_v": order_by_stride(head_dim_v, spec.value),
        "seq_kv": order_by_stride(spec.seq_kv, spec.key),
        "head_dim": order_by_stride(spec.head_dim, spec.key),
    }


@dataclass(frozen=True)
class SplitDividedAxesPass(KernelPass):
    """Split a kernel's axes wherever that removes a division from its indices."""

    name = "split-divided-axes"

    def make_pattern(self) -> SpecPattern:
        return SplitDividedAxes()


@dataclass(frozen=True)
class ClassifyAxesPass(KernelPass):
    """Sort a contraction's axes into batch, m and n, by the operands that depend on them."""

    name = "classify-axes"

    def make_pattern(self) -> SpecPattern:
        return ClassifyAxes()

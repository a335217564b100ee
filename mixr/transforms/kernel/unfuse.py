"""Take an attention apart: its scores pass through a workspace, and each product is a GEMM.

A fused kernel makes the scores again for each tile of the result's columns, and has no more tiles
than the result. That loses where the scores are few and the sums long, as in attention over channels.
"""

import math
from typing import TypeGuard

from mixr.algebra import scalar
from mixr.algebra.index import RangeCheck, Var, delinearize_onto, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce
from mixr.algebra.scalar import APPROXIMATE, Input, Scalar, apply, cast, constant
from mixr.dtypes import bf16, f16
from mixr.transforms.kernel.axes import classify_axes
from mixr.transforms.kernel.parts import Workspace, reduce_over

F16_GAIN = 2.0**15
"""Weights in f16 are scaled up by this, so that small ones still count where subnormals are flushed."""


def can_unfuse(spec: KernelSpec) -> TypeGuard[Attention]:
    """Tell whether a kernel is an attention whose weights are multiplied in the type of its values."""
    return isinstance(spec, Attention) and spec.value.type in (f16, bf16, spec.accumulator)


def unfuse(spec: Attention) -> list[KernelSpec]:
    """Return the GEMM of the scores, their softmax if there is one, and the GEMM of the result."""
    rows, qk = spec.batch + spec.seq_q, Input(spec.qk_type, "acc")
    score = scalar.substitute(spec.score, {}, {spec.qk: qk})
    weights = Workspace.allocate(spec.value.type, rows, aligned=spec.seq_kv)
    softmax: list[KernelSpec] = []
    statistics: dict[Scalar, Scalar] = {}
    if spec.softmax:
        scores = Workspace.allocate(spec.accumulator, rows, aligned=spec.seq_kv)
        store = scores.store(score)
        kernel, statistics = _build_softmax(spec, scores, weights)
        softmax.append(kernel)
    else:
        store = weights.store(cast(score, spec.value.type))
    first = Contract(
        (store,), rows + spec.seq_kv, (), (), spec.head_dim, spec.query, spec.key, spec.qk_type,
        predicate=spec.predicate,
    )  # fmt: skip
    stores = tuple(each.substitute({}, statistics) for each in spec.stores)
    second = Contract(
        stores, rows + spec.head_dim_v, (), (), spec.seq_kv, weights.load(), spec.value,
        spec.accumulator,
    )  # fmt: skip
    return [classify_axes(first), *softmax, classify_axes(second)]


def _build_softmax(
    spec: Attention, scores: Workspace, weights: Workspace
) -> tuple[MapReduce, dict[Scalar, Scalar]]:
    """Return the kernel that stores the weights, not yet divided by their sum.

    The second result says what the last GEMM's epilogue has for the accumulator and the statistics.
    """
    dtype, rows, key = (
        spec.accumulator,
        spec.batch + spec.seq_q,
        Var("key", num_points(spec.seq_kv)),
    )
    term = scalar.substitute(scores.load(), delinearize_onto(key.expr, spec.seq_kv))
    keys = (key,) if key.extent > 1 else ()
    row_max = reduce_over("arith.maximumf", keys, term)
    # As in online softmax, a row that is wholly masked has weights of 0, and a sum of NaN.
    is_masked = apply("arith.cmpf", row_max, constant(dtype, -math.inf), flag="oeq")
    shift = apply("arith.select", is_masked, constant(dtype, 0), row_max)

    def weigh(score: Scalar) -> Scalar:
        flag = APPROXIMATE if spec.value.type.bits < 32 else ""
        return apply("math.exp", apply("arith.subf", score, shift), flag=flag)

    total = reduce_over("arith.addf", keys, weigh(term))
    row_sum = apply("arith.select", is_masked, constant(dtype, math.nan), total)
    is_first_key = simplify_predicate(RangeCheck(axis.expr, 1) for axis in spec.seq_kv)
    weight, statistics = weigh(scores.load()), dict[Scalar, Scalar]()
    if spec.value.type is f16:
        weight = apply("arith.mulf", weight, constant(dtype, F16_GAIN))
        statistics[spec.acc] = apply("arith.mulf", spec.acc, constant(dtype, 1 / F16_GAIN))
    stores = [weights.store(cast(weight, spec.value.type))]
    for statistic, value in (spec.row_max, row_max), (spec.row_sum, row_sum):
        workspace = Workspace.allocate(dtype, rows)
        stores.append(workspace.store(value, is_first_key))
        statistics[statistic] = workspace.load()
    return MapReduce(tuple(stores), rows, spec.seq_kv), statistics

"""One pattern for each `kernel` op, which writes it as the loops of its definition."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from mixr.algebra import scalar
from mixr.algebra.index import ZERO, Var
from mixr.algebra.kernel_spec import (
    Attention,
    Contract,
    KernelSpec,
    MapReduce,
    Store,
    order_by_stride,
)
from mixr.algebra.read_backs import list_later_stores
from mixr.dialects import kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.transforms.loops.axis_names import choose_names
from mixr.transforms.loops.buffers import memref_of
from mixr.transforms.loops.nest import NestBuilder
from mixr.transforms.loops.symbols import ModuleSymbols

Spec = TypeVar("Spec", bound=KernelSpec)


@dataclass
class LoweringState:
    """The patterns share these while they lower one function."""

    symbols: ModuleSymbols
    constants: dict[Hashable, SSAValue] = field(default_factory=dict)


@dataclass
class LowerKernel(RewritePattern, Generic[Spec]):
    """Replaces each op of type `OP` by the nest that `build` makes from its spec."""

    OP: ClassVar[type[kernel.KernelOp]]
    state: LoweringState

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, self.OP):
            return
        spec = kernel_spec.read(op)
        nest = NestBuilder(op, self.state.symbols, self.state.constants, choose_names(op, spec))
        self.build(spec, nest)  # pyright: ignore[reportArgumentType]
        rewriter.replace(op, nest.finish(op), [])

    def build(self, spec: Spec, nest: NestBuilder) -> None:
        raise NotImplementedError


class LowerMapReduce(LowerKernel[MapReduce]):
    """Elementwise work, views, gathers and reductions: out[i, j] = f(x[i, j], reduce(x[i, :])).

    A reduction depends on the rows alone, so its loop lands before those over the columns.
    """

    OP = kernel.MapReduceOp

    def build(self, spec: MapReduce, nest: NestBuilder) -> None:
        with nest.loops(spec.rows + spec.columns):
            nest.write(spec.stores)


class LowerContract(LowerKernel[Contract]):
    """A dot or a convolution: out[b, m, n] = epilogue(sum over k of lhs[b, m, k] * rhs[b, k, n])."""

    OP = kernel.ContractOp

    def build(self, spec: Contract, nest: NestBuilder) -> None:
        for store in spec.stores:
            if store.combiner:
                _fill_with_identity(store, store.combiner, nest)
        axes, later = in_result_order(spec.batch + spec.m + spec.n, spec), list_later_stores(spec)
        with nest.loops(axes):
            nest.define(spec.acc, nest.contract(spec.terms, "acc"))
            nest.write([store for store in spec.stores if store not in later])
        if later:
            with nest.loops(axes):
                nest.write(later)


class LowerAttention(LowerKernel[Attention]):
    """Attention, one query at a time: out = softmax(score(q k^T)) v, or score(q k^T) v.

    Only one row of weights is ever in memory. It stays in the accumulator's type.
    """

    OP = kernel.AttentionOp

    def build(self, spec: Attention, nest: NestBuilder) -> None:
        keys, dtype = spec.seq_kv, spec.accumulator
        with nest.scratch("weights", dtype, keys) as weights, nest.loops(spec.batch + spec.seq_q):
            if spec.softmax:
                self._find_softmax_weights(spec, nest, weights)
            else:
                with nest.loops(keys):
                    nest.store(self._find_score(spec, nest), weights, nest.positions(keys))

            with nest.loops(spec.head_dim_v):
                total = nest.accumulator("acc", "arith.addf", dtype, keys)
                with nest.loops(keys, total):
                    weight = nest.load(weights, nest.positions(keys), "weight")
                    total.add(
                        nest.multiply(weight, nest.value(scalar.cast(spec.value, dtype)), dtype)
                    )
                nest.define(spec.acc, total.result)
                nest.write(spec.stores)

    def _find_score(self, spec: Attention, nest: NestBuilder) -> SSAValue:
        nest.define(spec.qk, nest.contract(spec.terms, "qk"))
        return nest.name(nest.value(spec.score), "score")

    def _find_softmax_weights(self, spec: Attention, nest: NestBuilder, weights: SSAValue) -> None:
        """Store exp(score - max) for each key. The kernel's epilogue divides by their sum."""
        keys, dtype = spec.seq_kv, spec.accumulator
        row_max = nest.accumulator("row_max", "arith.maximumf", dtype, keys)
        with nest.loops(keys, row_max):
            score = self._find_score(spec, nest)
            nest.store(score, weights, nest.positions(keys))
            row_max.add(score)
        nest.define(spec.row_max, row_max.result)

        row_sum = nest.accumulator("row_sum", "arith.addf", dtype, keys)
        with nest.loops(keys, row_sum):
            score = nest.load(weights, nest.positions(keys), "score")
            shifted = nest.apply("arith.subf", score, row_max.result, name="shifted")
            weight = nest.apply("math.exp", shifted, name="weight")
            nest.store(weight, weights, nest.positions(keys))
            row_sum.add(weight)
        nest.define(spec.row_sum, row_sum.result)


def in_result_order(axes: Sequence[Var], spec: KernelSpec) -> tuple[Var, ...]:
    """Order some axes so that their loops write the kernel's first result from its start to its end."""
    offset = spec.stores[0].offset if spec.stores else ZERO
    return tuple(sorted(order_by_stride(axes, offset), key=lambda axis: axis not in offset.vars))


def _fill_with_identity(store: Store, combiner: str, nest: NestBuilder) -> None:
    """Prepare the buffer of a store that combines several of a contraction's results in each element."""
    buffer, dtype = memref_of(store.buffer), store.value.type
    identity = nest.value(scalar.constant(dtype, scalar.identity(combiner, dtype)))
    axes = [Var(f"i{i}", extent) for i, extent in enumerate(buffer.type.get_shape())]
    with nest.loops(axes):
        nest.store(identity, buffer, nest.positions(axes))

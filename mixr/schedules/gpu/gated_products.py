"""This GPU schedule takes several small products whose results meet elementwise, as an LSTM's gates do.

Such a kernel is bound by latency, so a block takes a tile as small as one matrix instruction, and each
of its warps takes a slice of k. A warp loads its fragments straight from global memory, all at once.
The partial sums meet in shared memory, and then one thread finishes each element of the tile.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mixr.algebra import scalar
from mixr.algebra.guards import substitute_guarded, zero_unless
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, RangeCheck, Var, simplify_predicate
from mixr.algebra.kernel_spec import MapReduce, is_inner
from mixr.algebra.scalar import Apply, Reduce, Scalar
from mixr.algebra.sizes import is_symbolic
from mixr.dtypes import f32
from mixr.schedules.builder import Builder, IterArg, RegisterAxis, Value, ceil_div, round_up
from mixr.schedules.common.evaluate import Evaluator, Point
from mixr.schedules.common.row_passes import RowPartition, load_for_stores
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import Candidate, enumerate_candidates
from mixr.schedules.common.traits import SHORT_ROW
from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.common.streaming import (
    LARGE_BLOCK,
    UNROLL,
    VECTOR_BYTES,
    list_pdl_choices,
)
from mixr.schedules.gpu.packing import OperandCopy, add_copies, is_packed_once, may_copy
from mixr.targets import Gpu
from mixr.targets.instructions import Fragment, MmaInstruction, extract_bits

MAX_PRODUCTS = 4
"""With more, a thread's fragments would not fit its registers."""
MAX_UNTILED_RESULTS = 64
"""So few results make too few tiles. Each then gets a group of threads, as any row does."""
FMA_HEIGHTS, FMA_N = (4, 8), 8
"""Without a matrix instruction, a tile has such a shape. A thread then has one column of it."""
MAX_LOADED_ELEMENTS = 192
"""A thread loads up to so many elements of its factors at once."""


class Factor(NamedTuple):
    """A factor is as it was before it was widened. It is zero past the end of its own `k`."""

    value: Scalar
    k: Var


@dataclass(frozen=True)
class GatedProducts:
    """Each reduction of this kernel is the sum over k of lhs(m, k) * rhs(n, k)."""

    spec: MapReduce
    m: Var
    n: Var
    factors: dict[Reduce, tuple[Factor, Factor]]

    @property
    def depth(self) -> int:
        return next(iter(self.factors)).axes[0].extent


def match(spec: MapReduce) -> GatedProducts | None:
    """Return a kernel's products, if those are all of its reductions."""
    reductions = scalar.find_reductions(spec.roots)
    if spec.columns or len(spec.rows) != 2 or not 0 < len(reductions) <= MAX_PRODUCTS:
        return None
    (m, n), depth = spec.rows, reductions[0].axes[0].extent if reductions[0].axes else 0
    has_reuse = hint(m.extent) > 1 and hint(n.extent) >= FMA_N
    if is_symbolic(depth) or depth <= SHORT_ROW or not has_reuse:
        return None
    if hint(m.extent * n.extent) <= MAX_UNTILED_RESULTS:
        return None
    factors: dict[Reduce, tuple[Factor, Factor]] = {}
    for node in reductions:
        pair = _find_factors(node, m, n)
        if pair is None or [axis.extent for axis in node.axes] != [depth]:
            return None
        factors[node] = Factor(pair[0], *node.axes), Factor(pair[1], *node.axes)
    return GatedProducts(spec, m, n, factors)


def _find_factors(node: Reduce, m: Var, n: Var) -> tuple[Scalar, Scalar] | None:
    body = node.body
    is_sum = node.combiner == "arith.addf" and node.type is f32
    if not is_sum or not isinstance(body, Apply) or body.op != "arith.mulf":
        return None
    lhs, rhs = sorted(map(_skip_widening, body.operands), key=lambda x: n in x.vars)
    if n in lhs.vars or m in rhs.vars or scalar.find_reductions([body]):
        return None
    return (lhs, rhs) if is_inner(lhs, node.axes) and n in rhs.vars else None


def _skip_widening(value: Scalar) -> Scalar:
    return value.operands[0] if isinstance(value, Apply) and value.op == "arith.extf" else value


def _pack_weights(products: GatedProducts) -> tuple[GatedProducts, list[OperandCopy]]:
    """Return the products with aligned copies of the weights that allow no vector loads, and those."""
    factors, copies = dict(products.factors), list[OperandCopy]()
    for node, (lhs, (value, k)) in products.factors.items():
        has_vectors = (
            is_inner(value, [k]) and TiledOperand(value, (products.n,), (k,)).has_vector_loads
        )
        if not has_vectors and is_packed_once(value) and may_copy(value, (products.n, k)):
            padded = Var("padded_k", round_up(k.extent, VECTOR_BYTES // value.type.bytes))
            exists = simplify_predicate([RangeCheck(padded.expr, k.extent)])
            value = zero_unless(substitute_guarded(value, {k: padded.expr}), exists)
            copies.append(OperandCopy(value, (products.n, padded)))
            factors[node] = lhs, Factor(copies[-1].load, padded)
    return replace(products, factors=factors), copies


def _select_instruction(products: GatedProducts, gpu: Gpu) -> MmaInstruction | None:
    """Return the instruction that multiplies the factors exactly, if they have 16 bits."""
    types = {factor.value.type for pair in products.factors.values() for factor in pair}
    exact = (x for x in gpu.instructions if x.inputs.bits == 16 and not x.flushes)
    return next((x for x in exact if types == {x.inputs}), None)


class _FmaTile:
    """A warp multiplies a tile by multiply-adds. Its lanes are spread along n and k."""

    unit = ""

    def __init__(self, gpu: Gpu, m: int):
        self.m, self.n, self.lanes_along_k = m, FMA_N, gpu.warp_size // FMA_N
        self.vector = RegisterAxis("z", VECTOR_BYTES // f32.bytes)
        """A thread has these adjacent elements of each slice of k."""
        self.row_axis = self.acc_axis = RegisterAxis("e", self.m)

    def locate_operands(self, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a lane's rows of lhs, its columns of rhs, and its number along k."""
        return self.acc_axis.expr, lane // self.lanes_along_k, lane % self.lanes_along_k

    def multiply(self, lhs: Value, rhs: Value, acc: Value) -> Value:
        for i in range(self.vector.extent):
            a, b = (x.to(f32).take({self.vector: ZERO + i}) for x in (lhs, rhs))
            acc = a.fma(b, acc)
        return acc

    def finish(self, acc: Value, lane: Expr) -> tuple[Value, Expr]:
        """Return a lane's sums over the warp's k, and their places in the tile.

        Each exchange halves the sums that a lane keeps, as in a reduce-scatter.
        """
        b, axis, row, mask = acc.b, self.acc_axis, ZERO, 1
        while mask < self.lanes_along_k:
            if axis.extent == 1:
                acc += b.shuffle_xor(acc, mask)
            else:
                half, bit = RegisterAxis(axis.name, axis.extent // 2), lane // mask % 2
                low, high = (acc.take({axis: half.expr + first}) for first in (0, half.extent))
                is_low = b.index(bit).equals(0)
                acc = is_low.select(low, high) + b.shuffle_xor(is_low.select(high, low), mask)
                axis, row = half, row + bit * half.extent
            mask *= 2
        return acc, (row + axis.expr) * self.n + lane // self.lanes_along_k


class MmaTile:
    """A warp multiplies a tile by a matrix instruction, whose k may be in any order that both share."""

    def __init__(self, instruction: MmaInstruction):
        self.instruction, self.unit = instruction, instruction.inputs.name
        self.m, self.n, _ = instruction.shape
        elements, lanes = instruction.a.steps("k")
        self.lanes_along_k, self.k_per_instruction = 1 << len(lanes), 1 << len(elements)
        width = max(VECTOR_BYTES // instruction.inputs.bytes, self.k_per_instruction)
        self.vector = RegisterAxis("z", width)
        self.acc_axis = RegisterAxis("e", instruction.d.elements)
        self.row_axis = RegisterAxis("e0", 1 << len(instruction.a.steps("m")[0]))

    def locate_operands(self, lane: Expr) -> tuple[Expr, Expr, Expr]:
        a, b = self.instruction.a, self.instruction.b
        row = a.locate("m", lane, 0) + self.row_axis.expr * (self.m // self.row_axis.extent)
        return row, b.locate("n", lane, 0), extract_bits(lane, a.lane, "k")

    def multiply(self, lhs: Value, rhs: Value, acc: Value) -> Value:
        def arrange(value: Value, fragment: Fragment, first_k: int) -> Value:
            register = RegisterAxis("m2", fragment.elements)
            row, k = (extract_bits(register.expr, fragment.element, axis) for axis in "mk")
            return value.take({self.row_axis: row, self.vector: k + first_k}, [register])

        for k in range(0, self.vector.extent, self.k_per_instruction):
            a, b = arrange(lhs, self.instruction.a, k), arrange(rhs, self.instruction.b, k)
            acc = acc.b.mma(a, b, acc, instruction=self.instruction.name)
        return acc

    def finish(self, acc: Value, lane: Expr) -> tuple[Value, Expr]:
        row, column = (self.instruction.d.locate(x, lane, self.acc_axis.expr) for x in "mn")
        return acc, row * self.n + column


@dataclass(frozen=True)
class _Tiling:
    products: GatedProducts
    gpu: Gpu
    tile: _FmaTile | MmaTile
    k_warps: int

    @property
    def threads(self) -> int:
        return self.k_warps * self.gpu.warp_size

    @property
    def slices(self) -> int:
        """One slice of k has a vector for each lane."""
        return ceil_div(self.products.depth, self.tile.lanes_along_k * self.tile.vector.extent)


def _choose_tile(products: GatedProducts, gpu: Gpu) -> _FmaTile | MmaTile:
    if instruction := _select_instruction(products, gpu):
        return MmaTile(instruction)
    (low, high), m = FMA_HEIGHTS, hint(products.m.extent)
    blocks = ceil_div(m, low) * ceil_div(hint(products.n.extent), FMA_N)
    return _FmaTile(gpu, high if m > low and blocks > gpu.multiprocessors else low)


def list_candidates(spec: MapReduce, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the schedules of a kernel whose reductions are products. Any other has none."""
    if (products := match(spec)) is None:
        return iter(())
    tile, (products, copies) = _choose_tile(products, gpu), _pack_weights(products)
    least = _Tiling(products, gpu, tile, ceil_div(tile.m * tile.n, gpu.warp_size))

    def share_evenly(threads: int) -> int:
        slices_per_warp = ceil_div(least.slices, threads // gpu.warp_size)
        return max(least.k_warps, ceil_div(least.slices, slices_per_warp))

    return enumerate_candidates(
        lambda k_warps, pdl: add_copies(_build(replace(least, k_warps=k_warps), pdl), copies, gpu),
        k_warps=[share_evenly(LARGE_BLOCK // n) for n in (2, 1, 4)],
        pdl=list_pdl_choices(gpu),
    )


def _build(t: _Tiling, pdl: int) -> ScheduledKernel:
    b, spec, tile, m, n = Builder(), t.products.spec, t.tile, t.products.m, t.products.n
    if pdl:
        # If all later steps waited on the chip, a step's blocks would crowd onto the few free places.
        b.grid_dependency_wait(holds_next=True)
    tiles_along_n, size = ceil_div(n.extent, tile.n), tile.m * tile.n
    blocks = ceil_div(m.extent, tile.m) * tiles_along_n
    evaluator, thread, block = Evaluator(b), b.thread_id(t.threads), b.block_id(blocks)

    def locate(row: Expr, column: Expr) -> Point:
        rows = Point().along([m], block // tiles_along_n * tile.m + row)
        return rows.along([n], block % tiles_along_n * tile.n + column)

    place, warp, lane = thread % size, thread // t.gpu.warp_size, thread % t.gpu.warp_size
    own = locate(place // tile.n, place % tile.n)
    load_for_stores(evaluator, spec, own, RowPartition())
    row, column, lane_along_k = tile.locate_operands(lane)
    sums = _multiply_slices(t, evaluator, locate(row, column), warp, lane_along_k)

    partials = [b.allocate_scratch(f32, t.k_warps * size) for _ in sums]
    for acc, buffer in zip(sums, partials):
        value, where = tile.finish(acc, lane)
        evaluator.memory.store(value, buffer, warp * size + where)
    b.barrier(t.threads)
    with b.if_then(b.test_predicate(simplify_predicate([RangeCheck(thread, size)]))):
        part = RegisterAxis("w", t.k_warps)
        loaded = (evaluator.memory.load(buffer, part.expr * size + place) for buffer in partials)
        totals = (value.reduce("arith.addf", [part]) for value in loaded)
        evaluator.store(spec.stores, own, dict(zip(t.products.factors, totals)))
    # To fit more blocks, ptxas would save registers by starting half of the loads late.
    return ScheduledKernel(b, blocks, t.threads, unit=tile.unit, min_blocks=1)


def _multiply_slices(
    t: _Tiling, evaluator: Evaluator, point: Point, warp: Expr, lane_along_k: Expr
) -> list[Value]:
    """Return each product's sum over a warp's slices. All loads of an iteration precede its sums."""
    b, tile, factors = evaluator.b, t.tile, t.products.factors
    per_warp = ceil_div(t.slices, t.k_warps)
    per_slice = (tile.row_axis.extent + len(factors)) * tile.vector.extent
    iterations = ceil_div(per_warp, min(UNROLL, MAX_LOADED_ELEMENTS // per_slice))
    unroll = RegisterAxis("y", ceil_div(per_warp, iterations))
    sums = [IterArg(b.constant(f32, 0, [tile.acc_axis])) for _ in factors]

    def load(factor: Factor, k: Expr) -> Value:
        inside = simplify_predicate([RangeCheck(k, factor.k.extent)])
        return evaluator.evaluate_padded(factor.value, point.along([factor.k], k), inside)

    with b.loop(iterations, sums) as iteration:
        number = (iteration * unroll.extent + unroll.expr) * t.k_warps + warp
        k = (number * tile.lanes_along_k + lane_along_k) * tile.vector.extent + tile.vector.expr
        fragments = [[load(factor, k) for factor in pair] for pair in factors.values()]
        for i in range(unroll.extent):
            for acc, pair in zip(sums, fragments):
                lhs, rhs = (x.take({unroll: ZERO + i}) for x in pair)
                acc.value = tile.multiply(lhs, rhs, acc.value)
    return [acc.value for acc in sums]

"""These functions arrange a GEMM's axes, and choose the order of its tiles (rasterization)."""

from collections.abc import Sequence

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import Expr, Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Contract, measure_step
from mixr.schedules.builder import Builder, round_up
from mixr.schedules.gpu.common.lengths import count_typical

MAX_OVERHANG = 1.35
"""Moving axes to the batch may make the tiles cover at most this multiple of the rows."""
MAX_THIN_N = 8


def make_n_contiguous(spec: Contract) -> Contract:
    """Transpose the GEMM if its result is contiguous along m, since a thread holds vectors along n.

    A convolution to very few channels stays as it is, since its stores cost less than empty rows.
    """
    if len(spec.k) > 1 and count_typical(spec.n) <= MAX_THIN_N < count_typical(spec.m):
        return spec
    if measure_step(spec.stores[0].offset, spec.m[-1]) == 1:
        return spec.transpose()
    return spec


def count_axes_to_batch(axes: Sequence[Var], offsets: Sequence[Expr], block_size: int) -> int:
    """Return how many outer axes to treat as batch, so that the rest has one stride in each offset.

    TMA needs that. The result is 0 where tiles of `block_size` would then overhang by much.
    """
    for outer in range(len(axes)):
        flat = Var("flat", num_points(axes[outer:]))
        if outer and round_up(hint(flat.extent), block_size) > MAX_OVERHANG * hint(flat.extent):
            break
        positions = delinearize_onto(flat.expr, axes[outer:])
        if all(offset.substitute(positions).stride(flat) is not None for offset in offsets):
            return outer
    return 0


def rasterize(b: Builder, tile: Expr, fast: int, slow: int, group: int) -> tuple[Expr, Expr]:
    """Return the position of a numbered tile in a grid of `fast` by `slow` tiles.

    This is CUTLASS's threadblock swizzle, and Triton's grouped order. Tiles go `group` steps along
    the fast axis for each step along the slow one, so the tiles of one wave share operands in L2.
    With a group of 2, the order is (0, 0), (1, 0), (0, 1), (1, 1), and so on. The last group may
    be narrower.
    """
    number, within = tile // (group * slow), tile % (group * slow)
    if sizes.divides(group, fast):
        return number * group + within % group, within // group
    whole_groups = (fast - 1) // group
    last_size = sizes.maximum(fast - whole_groups * group, 1)
    is_last, dtype = b.index(number).equals(whole_groups), b.type_for(number * group + within)
    along_slow = is_last.select(
        b.index(within // last_size, dtype), b.index(within // group, dtype)
    )
    unwrapped = b.index(number * group + within)
    size = is_last.select(b.constant(dtype, last_size), group)
    return b.bind_variable(unwrapped - along_slow * size, fast), b.bind_variable(along_slow, slow)


def renumber_for_chiplets(b: Builder, block: Expr, blocks: int, chiplets: int, run: int) -> Expr:
    """Return a block's tile, such that each chiplet takes a `run` of neighbouring tiles at a time.

    The hardware deals blocks to the chiplets in turn, which would part the tiles that share an
    operand among their L2 caches. With 2 chiplets and runs of 3, the blocks take the tiles 0, 3, 1,
    4, 2 and 5. Those after the last whole round keep their numbers.
    """
    per_round = chiplets * run
    if chiplets == 1 or run <= 1 or hint(blocks) < per_round:
        return block
    first = block // per_round * per_round
    dtype = b.type_for(block + per_round)
    tile = b.index(first + block % chiplets * run + block % per_round // chiplets, dtype)
    if not sizes.divides(per_round, blocks):
        is_whole = b.index(first + (per_round - 1), dtype) < blocks
        tile = is_whole.select(tile, b.index(block, dtype))
    return b.bind_variable(tile, blocks)

"""A staged store passes a panel of results through shared memory, so that it is coalesced.

In an accumulator's layout, one store of a warp reaches 8 or 16 rows, and only a few bytes of each.
Read back from a panel, its lanes run along a row. Each then takes the widest vector that the rows'
alignment allows, and the store fills whole sectors whatever that is.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import RangeCheck, Var, delinearize_onto, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Contract, Store
from mixr.schedules.builder import RegisterAxis, next_power_of_two
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import WARP_M
from mixr.schedules.gpu.common.lengths import count_typical
from mixr.schedules.gpu.common.tiles import SharedTile, TileOrigin

ELEMENT_BYTES = 2
"""A line of a panel holds 64 elements of this size. Wider ones fill sectors from registers."""
MIN_COLUMNS = 32
"""With fewer columns, a store from registers writes about as few cache lines as a staged one."""


class StagedStore(NamedTuple):
    """This store can be staged. Each lane then writes `vector_width` elements at once."""

    spec: Contract
    store: Store
    vector_width: int

    def write(self, block: ThreadBlock, panel: SharedTile, corner: TileOrigin, width: int) -> None:
        """Store the first `width` columns of a warp's panel, which starts at `corner` of the result."""
        spec, evaluator, warp_size = self.spec, block.evaluator, block.gpu.warp_size
        vectors_per_row = next_power_of_two(max(width, MIN_COLUMNS)) // self.vector_width
        own_vector = RegisterAxis("e0", WARP_M * vectors_per_row // warp_size)
        element = RegisterAxis("e1", self.vector_width)
        vector = own_vector.expr * warp_size + block.lane
        row = vector // vectors_per_row
        column = vector % vectors_per_row * element.extent + element.expr

        in_panel = RangeCheck(column, width)
        offset = panel.swizzle(block.b, row, column)
        value = evaluator.memory.load(panel.memory, offset, simplify_predicate([in_panel]))
        point = corner.point.along(spec.m, corner.m + row).along(spec.n, corner.n + column)
        point = replace(point, limits=(*point.limits, (spec.n, in_panel)))
        evaluator.store([self.store], point, {self.store.value: value})


def list_stageable_stores(spec: Contract, warp_n: int) -> list[StagedStore]:
    """Return the stores that run along n, if a warp has enough rows and columns to stage."""
    n = num_points(spec.n)
    if min(hint(n), warp_n) < MIN_COLUMNS or count_typical(spec.m) < WARP_M:
        return []
    found = []
    for store in spec.stores:
        if store.combiner or store.value.type.bytes != ELEMENT_BYTES:
            continue
        if store.offset.stride(spec.n[-1]) != 1:
            continue
        # Short runs of columns that follow each other, as packed groups do, share vectors.
        run = Var("column", n)
        offset = store.offset.substitute(delinearize_onto(run.expr, spec.n))
        if offset.stride(run) != 1:
            run, offset = spec.n[-1], store.offset
        alignment = math.gcd(sizes.find_multiple(run.extent), (offset - run.expr).alignment)
        found.append(
            StagedStore(spec, store, math.gcd(GPU_VECTOR_BYTES // ELEMENT_BYTES, alignment))
        )
    return found

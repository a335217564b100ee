"""An epilogue's stores that read back its first one take those values from registers.

A lane holds two adjacent columns of every eight. So it has the column that is 1, or 8, 16, 32 and so
on away from one of its own, provided that the same tile has it.
"""

from collections.abc import Mapping

import numpy as np

from mixr.algebra import scalar
from mixr.algebra.index import RangeCheck, num_points, simplify_predicate
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.read_backs import NOT_READ, find_read_backs, list_later_stores, trace_columns
from mixr.algebra.scalar import Load, Scalar
from mixr.schedules.builder import Value
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.schedules.common.evaluate import Point
from mixr.schedules.gpu.common.block import ThreadBlock
from mixr.schedules.gpu.common.layout import EPILOGUE_N, AccumulatorLayout

LANES_PER_ROW, VECTOR_WIDTH = 4, 2
GROUP = LANES_PER_ROW * VECTOR_WIDTH
MAX_TABLE_BYTES = 256
"""So many bytes for each row of a tile take 32 of a thread's registers."""

Sources = Mapping[Load, tuple[int, ...]]
"""For each load, this has the register that each register of a row reads."""


@cache_while_scheduling
def reads_back(spec: Contract) -> bool:
    return bool(find_read_backs(spec))


@cache_while_scheduling
def find_source_registers(spec: Contract, block_n: int, shifts_last: bool) -> Sources | None:
    """Return what each load reads, if that is one register of its own in every lane and every tile."""
    count = num_points(spec.n)
    starts = np.arange(0, count, block_n)[:, None]
    starts = np.minimum(starts, max(count - block_n, 0)) if shifts_last else starts
    columns = np.broadcast_to(np.arange(block_n), (len(starts), block_n))

    def find_register(column: np.ndarray) -> np.ndarray:
        return column // GROUP * VECTOR_WIDTH + column % VECTOR_WIDTH

    found: dict[Load, tuple[int, ...]] = {}
    for load in find_read_backs(spec):
        if (traced := trace_columns(spec, load)) is None:
            return None
        traced = np.pad(traced, (0, block_n), constant_values=NOT_READ)[starts + columns]
        own, source = columns[traced != NOT_READ], (traced - starts)[traced != NOT_READ]
        is_same_lane = own % GROUP // VECTOR_WIDTH == source % GROUP // VECTOR_WIDTH
        if not (is_same_lane & (source >= 0) & (source < block_n)).all():
            return None
        registers = np.arange(block_n // LANES_PER_ROW)
        registers[find_register(own)] = find_register(source)
        if (registers[find_register(own)] != find_register(source)).any():
            return None
        found[load] = tuple(registers.tolist())
    return found


class ReadBacks:
    """This gives a panel's later stores their values, from the first store's of the whole tile."""

    def __init__(self, block: ThreadBlock, spec: Contract, sources: Sources, m_repeats: int):
        self.block, self.spec, self.sources = block, spec, sources
        loads = scalar.find_loads(store.value for store in list_later_stores(spec))
        tables = [load for load in loads if load not in sources and not load.predicate]
        row_bytes = sum(num_points(x.vars & {*spec.n}) * x.type.bytes for x in tables)
        self.shared_tables = tables if m_repeats * row_bytes <= MAX_TABLE_BYTES else []
        """All panels share one load of these, such as of the sines that each head has."""

    def read(
        self,
        layout: AccumulatorLayout,
        stored: Value,
        start: int,
        point: Point,
        given: Mapping[Scalar, Value],
    ) -> dict[Scalar, Value]:
        """Return the loads of the later stores, in the panel from column `start` of the tile."""
        b, stored = self.block.b, stored.broadcast(layout.axes)
        values = {self.spec.stores[0].value: layout.slice_columns(stored, start, EPILOGUE_N)}
        values |= {x: self.block.evaluator.evaluate(x, point, given) for x in self.shared_tables}
        for load, registers in self.sources.items():
            moved = stored.shuffle(_order_elements(layout, registers), layout.axes)
            value = layout.slice_columns(moved, start, EPILOGUE_N)
            own = simplify_predicate(_list_own_checks(self.spec, load), point.at)
            values[load] = b.test_predicate(own).select(value, 0) if own else value
        return values


def _order_elements(layout: AccumulatorLayout, registers: tuple[int, ...]) -> list[int]:
    """Return the element of a thread's array that each one reads, given that for one row."""
    rows = layout.row_axis.extent
    vector, element = np.divmod(np.reshape(registers, (-1, 1, VECTOR_WIDTH)), VECTOR_WIDTH)
    return ((vector * rows + np.arange(rows)[:, None]) * VECTOR_WIDTH + element).ravel().tolist()


def _list_own_checks(spec: Contract, load: Load) -> list[RangeCheck]:
    """Return the checks of a load that may fail where its value is stored."""
    stores = [x for x in spec.stores if load in find_read_backs(spec, [x])]
    return [check for check in load.predicate if any(check not in x.predicate for x in stores)]

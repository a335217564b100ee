"""An estimate of a tiling's time, which ranks the candidates of a contraction.

The figures are cycles. They are a least-squares fit to the times of some thousands of tilings of
over a hundred products and convolutions on an H100, so they are only roughly what they are named.
"""

import math

from mixr.algebra import scalar, work
from mixr.algebra.forms import Contract
from mixr.algebra.index import volume
from mixr.algebra.scalar import Apply
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import length_of
from mixr.schedules.gpu.hopper.contract_tiles import Tiling
from mixr.schedules.gpu.hopper.epilogue import boxes
from mixr.schedules.gpu.hopper.team import ROWS
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.operands import Operand
from mixr.schedules.gpu.windows import Window

LINE = {128: 3.07, 64: 3.82, 32: 3.82, 16: 5.58}
"""To copy one line of 128 bytes, by the alignment of lines."""
WINDOW_LINE, ABSENT_LINE = 3.25, 6.88
MULTICAST, NEIGHBOURS, BOTH = 0.55, 0.62, 0.47
"""The share of a copy's cost that is left when a pair makes it, or neighbouring blocks want the
same lines at once, which L2 then serves together."""
CONTENTION = 0.68
"""The share of a copy's cost that comes from the other multiprocessors' copies."""
COLUMN, SLAB = 2.14, 10.0
"""For a product of 64 rows and 128 bytes of depth."""
SHARED_READ, SHARED_WRITE = 0.71, 0.7
STEP, MEMORY_LATENCY, TURN, RAMP = 168.0, 1630.0, 206.0, 1.8
STORE, FUNCTION, DIRECT_STORE = 8.94, 14.8, 44.8
"""For a column of 64 rows of the result."""
THREE_CONSUMERS, PAIRED = 1.06, 1.05
PAIR, JOIN, PEER = 2025.0, 3190.0, 323.0
BANDWIDTH = 0.89


class Estimate:
    def __init__(self, form: Contract):
        self.bytes = work.bytes_moved(form, lambda buffer: length_of(buffer.type))
        nodes = scalar.walk(store.value for store in form.stores)
        self.functions = sum(isinstance(x, Apply) and x.op.startswith("math.") for x in nodes)

    def __call__(self, t: Tiling) -> float:
        step, stores = self._step(t), self._stores(t)
        products = t.steps * step
        if t.alternate:
            own = t.waves * _longest(products + TURN, (products + stores) / 2) + stores
        else:
            own = t.waves * (products + stores)
        own *= (THREE_CONSUMERS if t.consumers == 3 else 1) * (PAIRED if t.paired else 1)
        memory = self.bytes / (BANDWIDTH * t.gpu.bytes_per_cycle)
        join = (t.split > 1) * JOIN + (t.split - 1) * PEER * t.rhs.width / ROWS
        return _longest(own, memory, sharpness=4) + RAMP * step + PAIR * t.paired + join

    def _step(self, t: Tiling) -> float:
        """It is bound by arithmetic, by shared memory, by its loads or by their latency."""
        slabs, columns = t.lhs.width // ROWS, t.rhs.width
        loads = sum(_load(t, operand) for operand in t.streamed)
        if t.patch:
            loads += t.patch.lines * WINDOW_LINE / volume(t.patch.taps)
        if not isinstance(t.mma, Wgmma):
            return max((t.lhs.width + 32) * (columns + 32) * t.lhs.step / 128, loads, 400 / slabs)
        products = slabs * t.lhs.step * t.mma.inputs.bytes / SWIZZLE_BYTES
        written = sum(operand.bytes for operand in t.streamed) / SWIZZLE_BYTES
        shared = SHARED_READ * products * columns + SHARED_WRITE * written
        latency = MEMORY_LATENCY / max(t.stages - 1, 1) * (t.steps > t.stages)
        return _longest(products * (COLUMN * columns + SLAB), shared, loads, STEP, latency)

    def _stores(self, t: Tiling) -> float:
        direct = not any(boxes(t.form, t.mma, t.piece))
        column = STORE + FUNCTION * self.functions + direct * DIRECT_STORE * min(t.rows / ROWS, 1)
        return t.slabs * t.piece * column * (1 if t.alternate else math.sqrt(t.consumers / 2))


def _load(t: Tiling, operand: Operand) -> float:
    if not (box := operand.box):
        return operand.cycles
    line = LINE[math.gcd(box.pitch * operand.value.type.bytes, SWIZZLE_BYTES)]
    line = max(line, WINDOW_LINE) if isinstance(box, Window) else line
    absent = max(0, operand.width - volume(operand.across))
    cycles = operand.bytes / SWIZZLE_BYTES * line + absent * ABSENT_LINE
    shared = t.across == (operand is t.lhs)
    cycles *= (BOTH if shared else MULTICAST) if operand.multicast else NEIGHBOURS if shared else 1
    busy = min(1, math.prod(t.shape) * (1 + t.paired) * t.split / t.gpu.multiprocessors)
    return cycles * (1 - CONTENTION + CONTENTION * busy)


def _longest(*times: float, sharpness: int = 6) -> float:
    """A smooth maximum: work that could overlap never does so fully."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)

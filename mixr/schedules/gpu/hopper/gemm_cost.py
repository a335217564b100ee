"""An estimate of a tiling's time, which ranks the candidates of a contraction.

The figures are cycles. They are a least-squares fit to the times of some thousands of tilings of
over a hundred products and convolutions on an H100, so they are only roughly what they are named.
"""

import math

from mixr.algebra import scalar, work
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Contract
from mixr.algebra.scalar import Apply
from mixr.dialects.simt import SWIZZLE_BYTES
from mixr.dialects.syntax import length_of
from mixr.schedules.gpu.common.operands import Operand
from mixr.schedules.gpu.hopper.epilogue import boxes
from mixr.schedules.gpu.hopper.gemm_tiles import Tiling
from mixr.schedules.gpu.hopper.patches import Patch
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.schedules.gpu.tma.im2col import Window
from mixr.schedules.gpu.tma.warp_specialization import ROWS

LINE = {128: 3.07, 64: 3.82, 32: 3.82, 16: 5.58}
"""To copy one line of 128 bytes, by the alignment of lines."""
WINDOW_LINE, ABSENT_LINE = 3.25, 6.88
MULTICAST, NEIGHBOURS, BOTH = 0.55, 0.62, 0.47
"""The share of a copy's cost that is left when a pair makes it, or neighbouring blocks want the
same lines at once, which L2 then serves together."""
SPLIT, SPLIT_NEIGHBOURS, UNALIGNED_NEIGHBOURS = 1.25, 0.75, 0.89
"""The same where L2 does that less: between clusters, and for lines that straddle its sectors."""
CONTENTION = 0.68
"""The share of a copy's cost that comes from the other multiprocessors' copies."""
COLUMN, SLAB = 2.14, 10.0
"""For a product of 64 rows and 128 bytes of depth."""
SHARED_READ, SHARED_WRITE = 0.71, 0.7
STEP, MEMORY_LATENCY, TURN, RAMP = 168.0, 1630.0, 206.0, 1.8
STORE, FUNCTION, DIRECT_STORE = 8.94, 14.8, 44.8
"""For a column of 64 rows of the result."""
THREE_CONSUMERS, PAIRED = 1.06, 1.05
PAIR, JOIN, PEER, PARTIAL_COLUMN = 2025.0, 735.0, 317.0, 10.8
BANDWIDTH = 0.89

PATCH_COLUMN, PATCH_READ, PATCH_SHARED = 1.8, 84.7, 1.41
"""As COLUMN, for rows that go through registers: in the tensor cores, and in shared memory."""
OWN_SHARE, TAP, PATCH_END = 0.64, 44.6, 282.0
"""What one warp group waits for, while others can multiply."""
OVERLAPPING, ONE_SLAB = 0.72, 1.45
"""Its factor where consumers that alternate need no turns, and where a tile has only 64 rows."""
PATCH_LINE, PATCH_LATENCY, PATCH_START, SHORT_LINE = 4.42, 1770.0, 483.0, 2.0


class Estimate:
    def __init__(self, spec: Contract):
        self.bytes = work.count_bytes(spec, lambda buffer: length_of(buffer.type))
        nodes = scalar.walk(store.value for store in spec.stores)
        self.functions = sum(isinstance(x, Apply) and x.op.startswith("math.") for x in nodes)

    def __call__(self, t: Tiling) -> float:
        step = _step_in_patch(t, t.patch) if t.patch else _step(t)
        products, stores = t.steps * step, self._stores(t)
        if t.alternate:
            own = t.waves * _longest(products + TURN, (products + stores) / 2) + stores
        else:
            own = t.waves * (products + stores)
        own *= THREE_CONSUMERS if t.consumers == 3 and not t.patch else 1
        own *= PAIRED if t.paired else 1
        memory = self.bytes / (BANDWIDTH * t.gpu.bytes_per_cycle)
        return _longest(own, memory, sharpness=4) + RAMP * step + _once(t)

    def _stores(self, t: Tiling) -> float:
        direct = not any(boxes(t.spec, t.mma, t.piece))
        column = STORE + FUNCTION * self.functions + direct * DIRECT_STORE * min(t.rows / ROWS, 1)
        return t.slabs * t.piece * column * (1 if t.alternate else math.sqrt(t.consumers / 2))


def _once(t: Tiling) -> float:
    """What a block does before its first tile, or after its last."""
    cycles = PAIR * t.paired
    if t.split > 1:
        cycles += JOIN + PEER * t.split + PARTIAL_COLUMN * t.rhs.width * t.rows / ROWS
    if t.patch:
        cycles += PATCH_START + t.resident * t.steps * _load(t, t.rhs)
    return cycles


def _step(t: Tiling) -> float:
    """It is bound by arithmetic, by shared memory, by its loads or by their latency."""
    slabs, columns = t.lhs.width // ROWS, t.rhs.width
    loads = sum(_load(t, operand) for operand in t.streamed)
    if not isinstance(t.mma, Wgmma):
        return max((t.lhs.width + 32) * (columns + 32) * t.lhs.step / 128, loads, 400 / slabs)
    products = slabs * t.lhs.step * t.mma.inputs.bytes / SWIZZLE_BYTES
    written = sum(operand.bytes for operand in t.streamed) / SWIZZLE_BYTES - t.absent
    shared = SHARED_READ * products * columns + SHARED_WRITE * written
    latency = MEMORY_LATENCY / max(t.stages - 1, 1) * (t.steps > t.stages)
    return _longest(products * (COLUMN * columns + SLAB), shared, loads, STEP, latency)


def _step_in_patch(t: Tiling, patch: Patch) -> float:
    """The same, or else it is bound by one warp group's waits for its own reads and products."""
    taps, columns, slabs = num_points(patch.taps), t.rhs.width, t.lhs.width // ROWS
    product = _longest(PATCH_COLUMN * columns, PATCH_READ + PATCH_SHARED * columns)
    product *= t.lhs.step * t.mma.inputs.bytes / SWIZZLE_BYTES
    own = t.slabs * (OWN_SHARE * product + TAP) + PATCH_END / taps
    own *= (OVERLAPPING if t.alternate and t.resident else 1) * (ONE_SLAB if slabs == 1 else 1)
    loads = sum(_load(t, operand) for operand in t.streamed) + PATCH_LINE * patch.lines / taps
    latency = PATCH_LATENCY / max(t.stages - 1, 1) / (taps if t.resident else 1)
    return _longest(slabs * product, own, loads, latency, sharpness=4)


def _load(t: Tiling, operand: Operand) -> float:
    if not (box := operand.box):
        return operand.cycles
    alignment = math.gcd(box.pitch * operand.value.type.bytes, SWIZZLE_BYTES)
    line = max(LINE[alignment], WINDOW_LINE) if isinstance(box, Window) else LINE[alignment]
    if t.patch and num_points(operand.depth) * operand.value.type.bytes < SWIZZLE_BYTES:
        line *= SHORT_LINE
    left_out = t.absent if operand is t.lhs else 0
    absent = max(0, operand.width - num_points(operand.across)) - left_out
    cycles = (operand.bytes / SWIZZLE_BYTES - left_out) * line + absent * ABSENT_LINE
    shared = t.across == (operand is t.lhs)
    if operand.multicast:
        cycles *= BOTH if shared else MULTICAST
    elif t.split > 1:
        cycles *= SPLIT_NEIGHBOURS if shared else SPLIT
    elif shared:
        cycles *= NEIGHBOURS if alignment >= 32 else UNALIGNED_NEIGHBOURS
    busy = min(1, math.prod(t.shape) * (1 + t.paired) * t.split / t.gpu.multiprocessors)
    return cycles * (1 - CONTENTION + CONTENTION * busy)


def _longest(*times: float, sharpness: int = 6) -> float:
    """A smooth maximum: work that could overlap never does so fully."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)

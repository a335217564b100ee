"""This module estimates the work that a mask leaves to flash attention, for its cost models."""

import math
from typing import NamedTuple

from mixr.algebra.hints import at_hints
from mixr.algebra.kernel_spec import Attention
from mixr.algebra.scalar import Scalar
from mixr.schedules.common.data_masks import DataMask
from mixr.schedules.gpu.common.estimates import ElementWork, measure_element
from mixr.schedules.gpu.common.kv_blocks import (
    choose_data_skipping,
    find_per_key_loads,
    measure_mask,
)
from mixr.schedules.gpu.common.lengths import count_typical

MAX_ESTIMATED_BLOCKS = 32
"""An estimate looks at a long mask in about this many tiles each way."""
TYPICAL_VISIBLE_SHARE, TYPICAL_MASKED_SHARE = 0.5, 0.25
"""An estimate takes a mask of data to show this share of the blocks, and to cut this share of those."""


class Visits(NamedTuple):
    share: float
    """The tiles that set the kernel's time visit this share of the blocks of keys."""
    score: ElementWork
    """One score takes this on average, apart from its softmax."""


def estimate_visits(
    spec: Attention, block_m: int, block_n: int, waves: int, loaded: tuple[Scalar, ...] = ()
) -> Visits:
    """Estimate what a mask leaves to do. The biases that are `loaded` ahead take no access."""
    if skipping := choose_data_skipping(spec):
        mask = skipping if isinstance(skipping, DataMask) else skipping.mask
        return _estimate_data_visits(mask, block_m, block_n, loaded)
    block_m = max(block_m, count_typical(spec.seq_q) // MAX_ESTIMATED_BLOCKS)
    block_n = max(block_n, count_typical(spec.seq_kv) // MAX_ESTIMATED_BLOCKS)
    mean, most, masked = measure_mask(at_hints(spec), block_m, block_n)
    work = measure_element((spec.score,), spec.seq_q, spec.seq_kv, held=2)
    spared = measure_element(loaded, spec.seq_q, spec.seq_kv, held=2).accesses
    operations = work.operations if find_per_key_loads(spec) else work.operations * masked
    score = ElementWork(work.accesses - spared, operations, work.functions)
    return Visits(max(mean, most / waves), score)


def _estimate_data_visits(
    mask: DataMask, block_m: int, block_n: int, loaded: tuple[Scalar, ...]
) -> Visits:
    spec, (cell_m, cell_n) = mask.spec, mask.cell
    whole, visible, spared = (
        measure_element(roots, spec.seq_q, spec.seq_kv, held=2)
        for roots in ((spec.score,), (mask.visible_score,), loaded)
    )
    masked_accesses = whole.accesses - visible.accesses
    if mask.is_coarse:  # Where a block and a cell nest, a thread reads the table just once.
        masked_accesses = float(math.gcd(block_n, cell_n) != min(block_n, cell_n))
    accesses = max(visible.accesses + masked_accesses * TYPICAL_MASKED_SHARE - spared.accesses, 0)
    operations = visible.operations + (whole.operations - visible.operations) * TYPICAL_MASKED_SHARE
    # A tile that does not lie within one cell visits the keys of its neighbours too.
    block_m = min(block_m, count_typical(spec.seq_q))
    waste = sum(n - math.gcd(n, cell) for n, cell in ((block_m, cell_m), (block_n, cell_n)))
    share = min(TYPICAL_VISIBLE_SHARE + waste / count_typical(spec.seq_kv), 1)
    return Visits(share, ElementWork(accesses, operations, visible.functions))

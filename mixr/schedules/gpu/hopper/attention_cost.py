"""An estimate of a tiling's time, which ranks the candidates of an attention kernel."""

import math

from mixr.algebra.index import num_points
from mixr.schedules.builder import ceil_div
from mixr.schedules.gpu.common.layout import PART
from mixr.schedules.gpu.hopper.attention_tiles import Tiling
from mixr.schedules.gpu.hopper.wgmma import Wgmma
from mixr.targets import Gpu


def estimate(t: Tiling, gpu: Gpu) -> float:
    """Cycles of one multiprocessor. Consumers hide each other's softmax behind products."""
    keys, depth = t.key.width, t.key.step * t.depth_steps
    rate = 32 if isinstance(t.first, Wgmma) else 32 / 24
    products = keys * (depth + t.value.width) / rate
    softmax = 5 * keys + 2 * t.value.width
    streamed = [t.key] * t.depth_steps + [t.value, *t.biases]
    streamed += [t.query] * t.depth_steps * (t.depth_steps > 1)
    loads = sum(o.cycles for o in streamed)
    turn = max(products, 0.56 * softmax) + 100
    block = max(t.consumers * turn, products + softmax + 150, loads)
    tile = ceil_div(t.key_blocks, t.split) * block + t.query.cycles + 1000
    tile += 4 * t.value.width + 600 * (t.value.width < min(PART, num_points(t.spec.head_dim_v)))
    staggered = 2 * (t.consumers - 1) * products  # Each starts after the one before.
    own = ceil_div(math.prod(t.shape), gpu.multiprocessors) * tile + staggered
    own *= 1.06 if keys > 128 else 1  # Measured: they leave few registers and few stages.
    key_bytes, value_bytes = (
        num_points(o.value.vars) * o.value.type.bytes for o in (t.key, t.value)
    )
    # Each further tile of columns reads the keys again, and L2 is slow to share between clusters.
    read = key_bytes * (1 + 0.3 * (t.shape[2] - 1) * (t.split > 1)) + value_bytes
    join = 1000 + 200 * t.split + t.partial_bytes / 24
    return 0.9 * max(own, read / gpu.bytes_per_cycle) + 0.1 * own + join * (t.split > 1)

"""Estimate whether work is cheaper inside the kernel that uses it, or in a pass of its own.

A pass costs a launch and a trip through memory. Fused work costs nothing of that, but it is done
again by each tile that needs it, and an operand that is computed cannot be loaded by TMA or cp.async.

A plan serves every target, so the figures are round ones for a large GPU. They need only tell a
small problem, which is bound by its launches, from a large one.
"""

import math
from dataclasses import dataclass, replace

from mixr.algebra.hints import Scenario, at_hints, hint
from mixr.algebra.index import num_points
from mixr.algebra.kernel_spec import Attention, Contract
from mixr.dialects.migraphx import Shaped
from mixr.schedules.common.traits import has_little_reuse
from mixr.targets.costs import CostModel, load_costs

MULTIPROCESSORS = 128
TILE, LEAST_TILE = 128, 64
GROWTH = 8
"""Costs are compared where each symbol has this many times its typical value."""
SPLIT_TERMS, MAX_SPLITS = 256, 8
"""A sum is shared among blocks that each take this many terms, up to so many blocks."""


@dataclass(frozen=True)
class FusionCosts(CostModel):
    """A time is in seconds of the whole chip."""

    NAME = "fusion"

    launch: float
    byte: float
    operation: float
    """This is one scalar operation, or one multiply-add in f32."""
    staging: float
    """One element of a tile takes this long to move through registers."""
    staged_load: float
    """Each load of such an element adds this, since few can be in flight at once."""
    free_operations: float
    """A kernel that streams memory does this many operations on an element while it waits."""
    gather_operations: float
    """A gather takes this many operations for each element, to check and to apply its index."""


def load_fusion_costs() -> FusionCosts:
    return load_costs(FusionCosts, "generic")


@dataclass(frozen=True)
class Work:
    """A kernel does this much for one element of a value that it computes."""

    operations: int
    """A function counts as the operations that it expands to."""
    function_operations: int
    """This many of those are inside functions, such as a sine."""
    loads: tuple[Shaped, ...]
    """These are the tensors that it reads, each cut to as many elements as it uses."""


def enlarge(typical: Scenario) -> Scenario:
    """Return the sizes at which to decide what a graph with symbols stores.

    A needless pass costs small calls one launch, but needless fusion costs large ones without bound.
    """
    ranges = {
        name: replace(x, typical=min(GROWTH * x.typical, x.high or GROWTH * x.typical))
        for name, x in typical.ranges.items()
    }
    return Scenario(ranges)


def count_bytes(type: Shaped) -> int:
    return hint(type.count) * type.dtype.bytes


def estimate_launches(count: int) -> float:
    return count * load_fusion_costs().launch


def estimate_move(type: Shaped) -> float:
    """Return the seconds of one read of a tensor, or of one write."""
    return count_bytes(type) * load_fusion_costs().byte


def is_large(type: Shaped) -> bool:
    """Tell whether a write and a read of a tensor take longer than a launch."""
    return 2 * estimate_move(type) > estimate_launches(1)


def estimate_pass(stored: Shaped) -> float:
    """Return the seconds that it adds to store a value first: a launch, a write and a read."""
    return estimate_launches(1) + 2 * estimate_move(stored)


def estimate_repeats(operations: float, repeats: int) -> float:
    """Return the seconds that a streaming kernel loses if it repeats some operations so often."""
    costs = load_fusion_costs()
    return repeats * max(0, operations - costs.free_operations) * costs.operation


def estimate_gathers(count: int, elements: int) -> float:
    """Return the seconds that a kernel loses if each of its elements makes so many gathers."""
    return estimate_repeats(count * load_fusion_costs().gather_operations, elements)


def estimate_operand(spec: Contract | Attention, name: str, work: Work) -> float:
    """Return the seconds that a product loses if it computes the operand of this name itself."""
    spec = at_hints(spec)
    operand, costs = getattr(spec, name), load_fusion_costs()
    if isinstance(spec, Contract) and has_little_reuse(spec, LEAST_TILE):
        operations = max(0, work.operations + len(work.loads) - costs.free_operations / 2)
        return num_points(spec.axes) * operations * costs.operation

    element = costs.staging + len(work.loads) * costs.staged_load
    element += work.operations * costs.operation
    seconds = _count_evaluations(spec, name) * element
    if operand.type.bytes >= 4 and not (isinstance(spec, Contract) and spec.tf32):
        # Such a product has no matrix instruction, and its multiply-adds hide that much.
        terms = spec.k if isinstance(spec, Contract) else spec.seq_kv
        seconds -= num_points(spec.batch + spec.m + spec.n + terms) * costs.operation
    return seconds * MULTIPROCESSORS / min(MULTIPROCESSORS, _count_blocks(spec))


def _count_evaluations(spec: Contract | Attention, name: str) -> int:
    """Count the elements of an operand that all the tiles of a product load between them."""
    batch, m, n = (num_points(axes) for axes in (spec.batch, spec.m, spec.n))
    m_tiles, n_tiles = math.ceil(m / TILE), math.ceil(n / TILE)
    if isinstance(spec, Contract):
        return batch * num_points(spec.k) * (m * n_tiles if name == "lhs" else n * m_tiles)
    keys, head_dim = num_points(spec.seq_kv), num_points(spec.head_dim)
    if name == "query":
        return batch * m * head_dim * n_tiles
    return batch * keys * m_tiles * (head_dim * n_tiles if name == "key" else n)


def _count_blocks(spec: Contract | Attention) -> int:
    """Count the blocks that a product can keep busy, with its smallest tiles and a split sum."""
    terms = num_points(spec.k if isinstance(spec, Contract) else spec.seq_kv)
    tiles = math.ceil(num_points(spec.m) / LEAST_TILE) * math.ceil(num_points(spec.n) / TILE)
    return num_points(spec.batch) * tiles * max(1, min(MAX_SPLITS, terms // SPLIT_TERMS))

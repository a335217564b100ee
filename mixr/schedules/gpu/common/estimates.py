"""The GPU's cost models share these counts of work, and these ways to combine times."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mixr.algebra import scalar, sizes
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.kernel_spec import Axes
from mixr.algebra.scalar import Apply, Load, Scalar
from mixr.schedules.common.access import GPU_VECTOR_BYTES
from mixr.schedules.common.caches import cache_while_scheduling
from mixr.targets import Gpu

MAX_RESIDENT_THREADS = 2048
SLOW_OPS = "math.exp", "math.erf", "math.tanh", "math.log", "math.powf", "math.sin", "math.cos"


@dataclass(frozen=True)
class ElementWork:
    """A thread does this much for each element of a matrix that it computes."""

    accesses: float
    """This counts the loads of matrices, of which a vector serves several elements."""
    operations: float
    functions: int
    """So many of the operations are functions, such as exp or erf."""


@cache_while_scheduling
def measure_element(roots: tuple[Scalar, ...], rows: Axes, columns: Axes, held: int) -> ElementWork:
    """Count the work of some expressions, if a thread holds so many neighbouring columns."""
    nodes = scalar.walk(roots)
    loads = [x for x in nodes if isinstance(x, Load)]
    matrices = [x for x in loads if not (x.vars.isdisjoint(rows) or x.vars.isdisjoint(columns))]
    ops = [x.op for x in nodes if isinstance(x, Apply)]
    accesses = sum(1 / _measure_vector(load, columns, held) for load in matrices)
    return ElementWork(accesses, len(ops), sum(op in SLOW_OPS for op in ops))


def _measure_vector(load: Load, columns: Axes, held: int) -> int:
    """Return the elements that one access loads."""
    run = Var("column", num_points(columns))
    offset = load.offset.substitute(delinearize_onto(run.expr, columns))
    if offset.stride(run) != 1:
        run, offset = columns[-1], load.offset
    if offset.stride(run) != 1:
        return 1
    widest = min(held, GPU_VECTOR_BYTES // load.type.bytes)
    return math.gcd(widest, sizes.find_multiple(run.extent), (offset - run.expr).alignment)


def smooth_max(*times: float, sharpness: int = 6) -> float:
    """Return a p-norm, which is a little over the maximum: work that can overlap never does fully."""
    return sum([time**sharpness for time in times]) ** (1 / sharpness)


class BlockUsage(NamedTuple):
    threads: int
    registers: int
    """Each thread takes this many."""
    shared_bytes: int


def estimate_blocks(gpu: Gpu, blocks: int, usage: BlockUsage, work: float, latency: float) -> float:
    """Return the time of a grid whose blocks each keep a multiprocessor busy for `work`.

    A block also waits for `latency`, which only other blocks on its multiprocessor can fill.
    """
    resident = min(
        gpu.shared_bytes_per_block // max(1, usage.shared_bytes),
        gpu.registers_per_block // (usage.registers * usage.threads),
        MAX_RESIDENT_THREADS // usage.threads,
    )
    busiest = math.ceil(blocks / gpu.multiprocessors)
    waves = max(1, busiest / max(1, resident))
    return smooth_max(busiest * work, waves * (work + latency), sharpness=3)

"""The GPU's memory-bound kernels share these helpers for their launch and their vector widths."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mixr.algebra import scalar
from mixr.algebra.index import Expr, RangeCheck, Var, delinearize, delinearize_onto, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.algebra.sizes import find_multiple, measure_magnitude
from mixr.schedules.builder import Builder, ceil_div
from mixr.targets import Gpu

VECTOR_BYTES = 16
"""A thread's widest load or store moves this many bytes."""
SECTOR_BYTES = 32
"""The caches move no fewer bytes at a time."""
MIN_THREADS, USUAL_THREADS, MAX_THREADS = 128, 256, 1024
LARGE_BLOCK = 512
"""A multiprocessor holds too few larger blocks to overlap one's loads with another's arithmetic."""
THREADS_PER_MULTIPROCESSOR = 512
"""With this many, a grid fills the chip."""
UNROLL = 4
"""A thread of a reduction has this many loads in flight."""


def list_pdl_choices(gpu: Gpu, preferred: bool = True) -> tuple[bool, ...]:
    """Return the values of the knob `pdl`, with its default first."""
    return (preferred, not preferred) if gpu.has_pdl else (False,)


def begin_kernel(pdl: int) -> Builder:
    """Return the builder of a new kernel.

    With programmatic dependent launch (PDL), the kernel is launched while the one before it still
    runs, so it must wait for that one before it touches memory.
    """
    b = Builder()
    if pdl:
        b.grid_dependency_wait()
    return b


@contextmanager
def map_to_threads(b: Builder, shape: Sequence[int], threads: int) -> Iterator[tuple[Expr, ...]]:
    """Give each thread of the grid one position in `shape`. Surplus threads skip the body."""
    count = math.prod(shape)
    global_id = b.block_id(ceil_div(count, threads)) * threads + b.thread_id(threads)
    with b.if_then(b.test_predicate((RangeCheck(global_id, count),))):
        yield delinearize(b.bind_variable(b.index(global_id), count), shape)


def find_full_vector_width(spec: MapReduce) -> int:
    """Return how many elements fill a vector, for the narrowest type among the large accesses."""
    loads = scalar.find_loads(spec.roots)
    reaches = [measure_magnitude(num_points(load.vars)) for load in loads]
    largest = max(reaches, default=0)
    types = [load.type for load, reach in zip(loads, reaches) if reach == largest]
    types += [store.value.type for store in spec.stores]
    return VECTOR_BYTES // min(dtype.bytes for dtype in types)


def find_vector_width(spec: MapReduce, axes: Sequence[Var], limit: int) -> int:
    """Return the widest vector along `axes` whose elements are evenly spaced in every access."""
    width = math.gcd(limit, find_multiple(num_points(axes)))
    while width > 1:
        chunk, element = Var("chunk", num_points(axes) // width), Var("element", width)
        positions = delinearize_onto(chunk.expr * width + element.expr, axes)
        atoms = (atom for index in spec.indices for atom, _ in index.substitute(positions).terms)
        if not any(element in atom.vars and len(atom.vars) > 1 for atom in atoms):
            break
        width //= 2
    return width

"""What the GPU's memory-bound kernels share: how they start, and how wide their accesses can be."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mixr.algebra import scalar
from mixr.algebra.index import Expr, RangeCheck, Var, delinearize, delinearize_onto, num_points
from mixr.algebra.kernel_spec import MapReduce
from mixr.schedules.builder import Builder, ceil_div
from mixr.targets import Gpu


def early_starts(gpu: Gpu, preferred: bool = True) -> tuple[bool, ...]:
    """The values of the knob `early`."""
    return (preferred, not preferred) if gpu.starts_early else (False,)


def starting(early: int) -> Builder:
    """A new kernel. An `early` one is launched while the one before it still runs."""
    b = Builder()
    if early:
        b.grid_dependency_wait()
    return b


@contextmanager
def one_each(b: Builder, shape: Sequence[int], threads: int) -> Iterator[tuple[Expr, ...]]:
    """Gives each thread a position in the shape. Those left over in the last block do nothing."""
    count = math.prod(shape)
    flat = b.block_id(ceil_div(count, threads)) * threads + b.thread_id(threads)
    with b.if_then(b.test_predicate((RangeCheck(flat, count),))):
        yield delinearize(b.bind_variable(b.index(flat), count), shape)


def full_run(spec: MapReduce) -> int:
    """Elements in 16 bytes of the narrowest type among the kernel's large accesses."""
    loads = scalar.find_loads(spec.roots)
    most = max([num_points(load.vars) for load in loads], default=0)
    types = [load.type for load in loads if num_points(load.vars) == most]
    return 16 // min(dtype.bytes for dtype in (*types, *(s.value.type for s in spec.stores)))


def run_along(spec: MapReduce, axes: Sequence[Var], most: int) -> int:
    """The longest run along some axes whose elements are a fixed distance apart in each access."""
    run = math.gcd(most, num_points(axes))
    while run > 1:
        chunk, element = Var("chunk", num_points(axes) // run), Var("element", run)
        placed = delinearize_onto(chunk.expr * run + element.expr, axes)
        atoms = (atom for index in spec.indices for atom, _ in index.substitute(placed).terms)
        if not any(element in atom.vars and len(atom.vars) > 1 for atom in atoms):
            break
        run //= 2
    return run

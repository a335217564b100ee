"""This package schedules each kind of kernel for a GPU.

Most kinds have one schedule for all chips. GEMMs and attention have two families of main loop,
which share the parts in `common/`:

- `hopper/` is warp-specialized, with TMA loads (`tma/`) and wgmma, like CUTLASS's SM90 kernels and
  FlashAttention-3.
- `multistage/` serves every other chip. All warps both load and multiply, as in CUTLASS's SM80
  kernels and FlashAttention-2. Hopper takes it for small tiles and for operands that TMA cannot load,
  since several of its blocks share a multiprocessor and hide each other's waits.

`contract.py` and `attention.py` give a kernel to a family, after any rewrite from `convolution/` or
`packing.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from mixr.algebra.kernel_spec import (
    Attention,
    Contract,
    KernelSpec,
    MapReduce,
    Resample,
    Scan,
    Scatter,
    TopK,
)
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import has_little_reuse
from mixr.schedules.gpu import (
    attention,
    contract,
    gated_products,
    map_reduce,
    resample,
    scan,
    scatter,
    topk,
)
from mixr.schedules.gpu.common.grid import fit_grid_to_launch
from mixr.schedules.gpu.hopper import gemm as hopper_gemm
from mixr.schedules.gpu.narrow import space as narrow
from mixr.targets import Gpu
from mixr.targets.instructions import E4M3, E5M2


def candidates(spec: KernelSpec, gpu: Gpu) -> Iterator[Candidate]:
    """Yield a kernel's schedules, with the default first."""
    return _fit_grids(_list_by_kind(spec, gpu), gpu)


def list_unranked_candidates(spec: KernelSpec, gpu: Gpu) -> Iterator[Candidate]:
    """Yield further schedules that stored pins and winners may name. The tuner does not try them."""
    if isinstance(spec, Contract) and has_little_reuse(spec, contract.SMALL_TILE):
        spec = spec.to_map_reduce()
    if isinstance(spec, MapReduce):
        yield from _fit_grids(map_reduce.list_reductions_as_written(spec, gpu), gpu)
    elif isinstance(spec, Contract):
        yield from _fit_grids(contract.list_basic_gemms(spec, gpu), gpu)
    if isinstance(spec, Contract | Attention):
        # OCP f8 may also be widened to 16 bits, which has other tilings.
        dtype = spec.lhs.type if isinstance(spec, Contract) else spec.query.type
        others = tuple(each for each in gpu.instructions if each.inputs is not dtype)
        if dtype in (E4M3, E5M2) and others != gpu.instructions:
            widening = replace(gpu, instructions=others)
            yield from chain(candidates(spec, widening), list_unranked_candidates(spec, widening))


def list_joined_candidates(spec: Contract, gpu: Gpu) -> Iterator[Candidate]:
    """Yield the schedules whose epilogue makes the stores that read back. Only Hopper's GEMM has any."""
    return _fit_grids(hopper_gemm.list_candidates(spec, gpu), gpu)


def _fit_grids(found: Iterator[Candidate], gpu: Gpu) -> Iterator[Candidate]:
    for each in found:
        yield replace(each, build=lambda build=each.build: fit_grid_to_launch(build(), gpu))


def _list_by_kind(spec: KernelSpec, gpu: Gpu) -> Iterator[Candidate]:
    match spec:
        case Contract():
            return chain(narrow.list_candidates(spec, gpu), contract.list_candidates(spec, gpu))
        case Attention():
            return attention.list_candidates(spec, gpu)
        case Resample():
            return resample.list_candidates(spec, gpu)
        case TopK():
            return topk.list_candidates(spec, gpu)
        case Scan():
            return scan.list_candidates(spec, gpu)
        case Scatter():
            return scatter.list_candidates(spec, gpu)
    assert isinstance(spec, MapReduce)
    return chain(gated_products.list_candidates(spec, gpu), map_reduce.list_candidates(spec, gpu))

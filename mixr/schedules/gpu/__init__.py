"""GPU schedules. Products have two main loops, `hopper` and `lockstep`, over the parts in here."""

from collections.abc import Iterator

from mixr.algebra.kernel_spec import Attention, Contract, KernelSpec, MapReduce, Resample
from mixr.schedules.common.space import Candidate
from mixr.schedules.common.traits import has_little_reuse
from mixr.schedules.gpu import map_reduce, resample
from mixr.schedules.gpu.common.grid import launchable
from mixr.schedules.gpu.hopper.attention import attention as hopper_attention
from mixr.schedules.gpu.hopper.gemm import contract as hopper_contract
from mixr.schedules.gpu.multistage.attention import attention
from mixr.schedules.gpu.multistage.gemm import contract
from mixr.targets import Gpu


def candidates(spec: KernelSpec, gpu: Gpu) -> Iterator[Candidate]:
    for each in _of_any_size(spec, gpu):
        yield Candidate(each.knobs, lambda build=each.build: launchable(build(), gpu))


def _of_any_size(spec: KernelSpec, gpu: Gpu) -> Iterator[Candidate]:
    match spec:
        case Contract() if has_little_reuse(spec, tile=64):
            return map_reduce.list_candidates(spec.to_map_reduce(), gpu)
        case Contract():
            return (hopper_contract if gpu.wgmma_inputs else contract)(spec, gpu)
        case Attention():
            return (hopper_attention if gpu.wgmma_inputs else attention)(spec, gpu)
        case Resample():
            return resample.list_candidates(spec, gpu)
    assert isinstance(spec, MapReduce)
    return map_reduce.list_candidates(spec, gpu)

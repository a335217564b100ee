"""GPU schedules, built from parts: a team of warp groups, rings of stages, movers and an Mma."""

from collections.abc import Iterator

from mixr.algebra.forms import Attention, Contract, Form, MapReduce, Resample
from mixr.schedules.gpu.attention import attention
from mixr.schedules.gpu.contract import contract
from mixr.schedules.gpu.map_reduce import map_reduce
from mixr.schedules.gpu.resample import resample
from mixr.schedules.rows import has_little_reuse
from mixr.schedules.space import Candidate
from mixr.targets import Gpu


def candidates(form: Form, gpu: Gpu) -> Iterator[Candidate]:
    match form:
        case Contract() if has_little_reuse(form, tile=64):
            return map_reduce(form.as_map_reduce(), gpu)
        case Contract():
            return contract(form, gpu)
        case Attention():
            return attention(form, gpu)
        case Resample():
            return resample(form, gpu)
    assert isinstance(form, MapReduce)
    return map_reduce(form, gpu)

"""CPU schedules: a parallel loop over tasks, each a nest of loops over SIMD vectors."""

from collections.abc import Iterator

from mixr.algebra.forms import Attention, Contract, Form, MapReduce, Resample
from mixr.schedules.cpu.attention import attention
from mixr.schedules.cpu.contract import contract
from mixr.schedules.cpu.map_reduce import map_reduce, resample
from mixr.schedules.rows import has_little_reuse
from mixr.schedules.space import Candidate
from mixr.targets import Cpu


def candidates(form: Form, cpu: Cpu) -> Iterator[Candidate]:
    match form:
        case Contract() if has_little_reuse(form, tile=16):
            return map_reduce(form.as_map_reduce(), cpu)
        case Contract():
            return contract(form, cpu)
        case Attention():
            return attention(form, cpu)
        case Resample():
            return resample(form, cpu)
    assert isinstance(form, MapReduce)
    return map_reduce(form, cpu)

"""Each chip as data. A schedule asks what a target can do, never what it is called."""

import platform
from dataclasses import dataclass
from functools import cache

from mixr.dtypes import DType, bf16, f16, i8
from mixr.errors import Error

KiB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    native_floats: tuple[DType, ...]
    """The floats under 32 bits that it converts in hardware."""


@dataclass(frozen=True)
class Cpu(Target):
    vector_bytes: int
    vector_registers: int


@dataclass(frozen=True)
class Gpu(Target):
    capability: tuple[int, int]
    groups: tuple[int, ...]
    """The multiprocessors in each of its groups. A cluster of blocks stays within one."""
    shared_bytes_per_block: int
    registers_per_block: int
    cache_bytes: int
    bytes_per_cycle: int
    """Of device memory, for the whole chip."""
    matrix_inputs: tuple[DType, ...]
    rates: tuple[tuple[str, int], ...]
    """Operations a cycle of one multiprocessor, by the type multiplied. A multiply-add is two."""

    @property
    def multiprocessors(self) -> int:
        return sum(self.groups)


# CUDA C++ Programming Guide, compute capability 9.0. The SXM part has 132 multiprocessors.
# Cards differ in which are fused off; these groups hold as few clusters as any card measured.
SM90 = Gpu(
    name="sm_90a",
    native_floats=(f16, bf16),
    capability=(9, 0),
    groups=(18,) * 7 + (6,),
    shared_bytes_per_block=227 * KiB,
    registers_per_block=64 * KiB,
    cache_bytes=50 * KiB * KiB,
    bytes_per_cycle=1700,
    matrix_inputs=(f16, bf16, i8),
    rates=(("i8", 8192), ("f16", 4096), ("bf16", 4096), ("tf32", 2048), ("f32", 256), ("f64", 128)),
)

GPUS = {gpu.name: gpu for gpu in (SM90,)}
ALIASES = {"sm_90": "sm_90a"}


@cache
def host() -> Cpu:
    import llvmlite.binding as llvm

    if platform.machine().lower() in ("arm64", "aarch64"):
        return Cpu("cpu", (f16,), vector_bytes=16, vector_registers=32)
    features = llvm.get_host_cpu_features()
    floats = (f16,) if features.get("f16c") else ()
    if features.get("avx512f"):
        return Cpu("cpu", floats, vector_bytes=64, vector_registers=32)
    return Cpu("cpu", floats, vector_bytes=32 if features.get("avx") else 16, vector_registers=16)


@cache
def processor() -> list[str]:
    """What code for this host may rely on: its architecture, its system and its features."""
    import llvmlite.binding as llvm

    features = sorted(name for name, present in llvm.get_host_cpu_features().items() if present)
    return [platform.machine(), platform.system(), *features]


def named(name: str, place: str | None = None) -> Target:
    """`cpu` or a chip. rocMLIR's full names, with a triple before and features after, are read too."""
    parts = [part for part in name.split(":") if part.count("-") < 2 and part[-1:] not in "+-"]
    chip = ALIASES.get(parts[0], parts[0]) if len(parts) == 1 else name
    if chip == "cpu":
        return host()
    if chip not in GPUS:
        known = ", ".join(["auto", "cpu", "cuda", *GPUS])
        raise Error(f"there is no back end for the target '{name}'; use one of {known}", place)
    return GPUS[chip]

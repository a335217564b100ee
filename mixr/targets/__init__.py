"""The targets by name, and what the host is."""

import platform
from functools import cache

from mixr.dtypes import f16
from mixr.errors import Error
from mixr.targets.chips import ALIASES, GPUS, SM80, SM90, Cpu, Gpu, Target

__all__ = ["GPUS", "SM80", "SM90", "Cpu", "Gpu", "Target", "host", "named", "processor"]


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
        known = ", ".join(["auto", "cpu", "cuda", "hip", *GPUS])
        raise Error(f"there is no back end for the target '{name}'; use one of {known}", place)
    return GPUS[chip]

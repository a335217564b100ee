"""Processors as data: the host, and the instruction sets that can be named as targets."""

import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mixr.dtypes import f16
from mixr.targets.chips import KiB, MiB, Target
from mixr.targets.threads import cores, thread_count


@dataclass(frozen=True)
class Machine:
    """What LLVM generates code for."""

    architecture: str
    model: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Cpu(Target):
    machine: Machine
    vector_bytes: int
    vector_registers: int
    cache_bytes: int
    """Of the largest cache that a core has to itself."""
    multiplies_pairs: bool = False
    """Whether an instruction adds two products of i16 into each i32 lane."""
    byte_offset: int | None = None
    """Set if one adds four products of bytes. With 128, one side is unsigned, and is shifted so."""
    threads: int = 8
    """How many threads its tasks are sized for. Any number can run them."""


def described(name: str, machine: Machine, cache_bytes: int) -> Cpu:
    has = set(machine.features).__contains__
    if machine.architecture == "aarch64":
        offset = 0 if has("dotprod") else None
        return Cpu(name, (f16,), machine, 16, 32, cache_bytes, byte_offset=offset)
    width = 64 if has("avx512bw") else 32 if has("avx") else 16
    offset = 128 if has("avx512vnni" if width == 64 else "avxvnni") else None
    floats, registers = (f16,) * has("f16c"), 32 if width == 64 else 16
    return Cpu(name, floats, machine, width, registers, cache_bytes, True, offset)


_AVX2 = "avx", "avx2", "bmi", "bmi2", "f16c", "fma"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
CPUS = {
    name: described(name, Machine(*machine), cache_bytes)
    for name, machine, cache_bytes in [
        ("avx2", ("x86_64", "x86-64-v3", _AVX2), 512 * KiB),
        ("avx512", ("x86_64", "x86-64-v4", _AVX512), MiB),
        ("avx512vnni", ("x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")), MiB),
        ("neon", ("aarch64", "generic", ("neon",)), 512 * KiB),
        ("neondot", ("aarch64", "generic", ("neon", "dotprod")), MiB),
    ]
}


@cache
def host_machine() -> Machine:
    import llvmlite.binding as llvm

    name, features = platform.machine().lower(), []
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
    with suppress(RuntimeError):  # LLVM cannot list them on every system.
        features = [name for name, present in llvm.get_host_cpu_features().items() if present]
    features += ["neon"] * (architecture == "aarch64")
    return Machine(architecture, llvm.get_host_cpu_name(), tuple(sorted(set(features))))


def host() -> Cpu:
    return replace(_host(), threads=max(cores(), thread_count()))


@cache
def _host() -> Cpu:
    size = 512 * KiB
    with suppress(OSError, ValueError):
        listed = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        size = min(max(int(listed.strip().removesuffix("K")) * KiB, 256 * KiB), 2 * MiB)
    return described("cpu", host_machine(), size)


def lacking(cpu: Cpu) -> list[str]:
    """What code for a processor needs, and the host does not have."""
    needs, here = cpu.machine, host_machine()
    if needs.architecture != here.architecture:
        return [needs.architecture]
    return [feature for feature in needs.features if feature not in here.features]

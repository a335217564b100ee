"""Each CPU target is a record of data: the host, and the instruction sets that can be named."""

import ctypes
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mixr.dtypes import f16
from mixr.targets.chips import KiB, MiB, Target
from mixr.targets.threads import choose_thread_count, count_cores

AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20
PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


@dataclass(frozen=True)
class LlvmMachine:
    """LLVM generates code for this architecture, processor model and set of features."""

    architecture: str
    model: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Cpu(Target):
    """This describes a processor's vector unit and cache."""

    machine: LlvmMachine
    vector_bytes: int
    vector_registers: int
    cache_bytes: int
    """This is the size of the largest cache that a core has to itself."""
    has_i16_dot: bool = False
    """Such an instruction, as vpmaddwd, adds two products of i16 into each i32 lane."""
    i8_dot_offset: int | None = None
    """This is set if an instruction adds four products of bytes. It is 0 for sdot, and 128 for
    vpdpbusd, which takes one operand as unsigned, so that one is shifted by so much."""
    threads: int = 8
    """Tasks are sized for this many threads. Any number can run them."""
    has_exact_maximum: bool = False
    """One instruction takes a maximum of floats that keeps a NaN and the sign of a zero."""

    @property
    def has_short_pair_dot(self) -> bool:
        """vpmaddubsw adds pairs of products of bytes in 16 bits, in this processor's vectors."""
        return "avx2" in self.machine.features


def describe_cpu(name: str, machine: LlvmMachine, cache_bytes: int) -> Cpu:
    """Derive what the schedules need to know from LLVM's list of features."""
    features = set(machine.features)
    if machine.architecture == "aarch64":
        offset = 0 if "dotprod" in features else None
        return Cpu(
            name, (f16,), machine, 16, 32, cache_bytes, i8_dot_offset=offset, has_exact_maximum=True
        )
    if "avx512bw" in features:
        vector_bytes, registers, vnni = 64, 32, "avx512vnni"
    elif "avx" in features:
        vector_bytes, registers, vnni = 32, 16, "avxvnni"
    else:
        vector_bytes, registers, vnni = 16, 16, "avxvnni"
    floats = (f16,) if "f16c" in features else ()
    offset = 128 if vnni in features else None
    return Cpu(name, floats, machine, vector_bytes, registers, cache_bytes, True, offset)


_AVX2 = "avx", "avx2", "bmi", "bmi2", "f16c", "fma"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"
CPUS = {
    name: describe_cpu(name, LlvmMachine(*machine), cache_bytes)
    for name, machine, cache_bytes in [
        ("avx2", ("x86_64", "x86-64-v3", _AVX2), 512 * KiB),
        ("avx512", ("x86_64", "x86-64-v4", _AVX512), MiB),
        ("avx512vnni", ("x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")), MiB),
        ("neon", ("aarch64", "generic", ("neon",)), 512 * KiB),
        ("neondot", ("aarch64", "generic", ("neon", "dotprod")), MiB),
    ]
}


@cache
def host_machine() -> LlvmMachine:
    import llvmlite.binding as llvm

    name, features = platform.machine().lower(), []
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
    with suppress(RuntimeError):  # LLVM cannot list them on every system.
        features = [name for name, present in llvm.get_host_cpu_features().items() if present]
    if architecture == "aarch64":
        features += ["neon", "dotprod"] if _has_arm_dot_products() else ["neon"]
    return LlvmMachine(architecture, llvm.get_host_cpu_name(), tuple(sorted(set(features))))


def _has_arm_dot_products() -> bool:
    """Ask the system whether `sdot` runs here, since LLVM's list of features leaves it out."""
    match platform.system():
        case "Linux":
            return bool(_read_hardware_capabilities() & HWCAP_ASIMDDP)
        case "Darwin":  # Every Mac with an Arm processor has it.
            return True
        case "Windows":
            kernel32 = ctypes.CDLL("kernel32")
            return bool(kernel32.IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
        case _:
            return False


def _read_hardware_capabilities() -> int:
    read = ctypes.CDLL(None).getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return read(AT_HWCAP)


def host() -> Cpu:
    return replace(_describe_host(), threads=max(count_cores(), choose_thread_count()))


@cache
def _describe_host() -> Cpu:
    size = 512 * KiB
    with suppress(OSError, ValueError):
        listed = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        size = min(max(int(listed.strip().removesuffix("K")) * KiB, 256 * KiB), 2 * MiB)
    return describe_cpu("cpu", host_machine(), size)


def find_missing_features(cpu: Cpu) -> list[str]:
    """Return the architecture or the features that code for `cpu` needs and the host lacks."""
    needs, here = cpu.machine, host_machine()
    if needs.architecture != here.architecture:
        return [needs.architecture]
    return [feature for feature in needs.features if feature not in here.features]

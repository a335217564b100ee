"""The targets by name, and what the host is."""

import platform

from mixr.support.errors import Error
from mixr.targets.chips import ALIASES, GPUS, SM80, SM90, Gpu, Target
from mixr.targets.processors import CPUS, Cpu, host, host_machine, lacking
from mixr.targets.threads import cores, thread_count

__all__ = [
    "CPUS",
    "GPUS",
    "SM80",
    "SM90",
    "Cpu",
    "Gpu",
    "Target",
    "cores",
    "host",
    "host_machine",
    "lacking",
    "named",
    "processor",
    "thread_count",
]


def processor(target: Target) -> list[str]:
    """What a target's code takes from the host that compiles it."""
    if target.name != "cpu":
        return [platform.system()] if isinstance(target, Cpu) else []
    return [platform.machine(), platform.system(), *host_machine().features]


def named(name: str, place: str | None = None) -> Target:
    """`cpu` or a chip. rocMLIR's full names, with a triple before and features after, are read too."""
    parts = [part for part in name.split(":") if part.count("-") < 2 and part[-1:] not in "+-"]
    chip = ALIASES.get(parts[0], parts[0]) if len(parts) == 1 else name
    if chip == "cpu":
        return host()
    if not (found := GPUS.get(chip) or CPUS.get(chip)):
        known = ", ".join(["auto", "cpu", "cuda", "hip", *GPUS, *CPUS])
        raise Error(f"there is no back end for the target '{name}'; use one of {known}", place)
    return found

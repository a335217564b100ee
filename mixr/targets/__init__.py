"""This package describes each GPU and CPU that mixr compiles for, and finds one by its name."""

import platform

from mixr.support.errors import Error
from mixr.targets.chips import ALIASES, GPUS, SM80, SM90, Gpu, Target
from mixr.targets.processors import CPUS, Cpu, find_missing_features, host, host_machine
from mixr.targets.threads import choose_thread_count, count_cores

__all__ = [
    "CPUS",
    "GPUS",
    "SM80",
    "SM90",
    "Cpu",
    "Gpu",
    "Target",
    "count_cores",
    "host",
    "host_machine",
    "find_missing_features",
    "get_target",
    "list_host_requirements",
    "choose_thread_count",
]


def list_host_requirements(target: Target) -> list[str]:
    """Return the facts about the compiling host on which a target's code depends."""
    if target.name == "cpu":
        return [platform.machine(), platform.system(), *host_machine().features]
    return [platform.system()] if isinstance(target, Cpu) else []


def get_target(name: str, place: str | None = None) -> Target:
    """Return the target of this name. `place` is where an error is reported.

    rocMLIR's full names are read too, as in `amdgcn-amd-amdhsa:gfx90a:sramecc+:xnack-`: they have a
    triple before the chip and features after it.
    """
    parts = [part for part in name.split(":") if part.count("-") < 2 and part[-1:] not in "+-"]
    chip = ALIASES.get(parts[0], parts[0]) if len(parts) == 1 else name
    if chip == "cpu":
        return host()
    if not (found := GPUS.get(chip) or CPUS.get(chip)):
        known = ", ".join(["auto", "cpu", "cuda", "hip", *GPUS, *CPUS])
        raise Error(f"there is no back end for the target '{name}'; use one of {known}", place)
    return found

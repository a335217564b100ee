"""Refuse work that cannot fit in the host's memory, before it is allocated.

Linux grants more than it has, and kills the process that then uses it. So a failed allocation
cannot be relied on.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mixr.support.errors import OutOfMemory

UNCHECKED_BYTES = 1 << 26


def fits(size: int) -> bool:
    """Return whether `size` bytes are available. A small size is assumed to be."""
    return size <= UNCHECKED_BYTES or (free := find_available_bytes()) is None or size <= free


def require(size: int, purpose: str, location: str | None = None) -> None:
    """Raise OutOfMemory unless `size` bytes are available. The message is "<purpose> needs ..."."""
    if not fits(size):
        free = format_bytes(max(find_available_bytes() or 0, 0))
        raise OutOfMemory(
            f"{purpose} needs {format_bytes(size)} of memory, and {free} is available", location
        )


def format_bytes(size: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB":
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def find_available_bytes(root: Path = Path("/")) -> int | None:
    """Return the least free memory that the machine, the process's rlimits and its cgroups leave."""
    free = []
    with suppress(AttributeError, ValueError):
        free.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        meminfo = _read_counters(root / "proc/meminfo")
        free = [1024 * (meminfo["MemAvailable"] + meminfo["SwapFree"])]
    with suppress(OSError, KeyError):
        status = _read_counters(root / "proc/self/status")
        rlimits = (root / "proc/self/limits").read_text()
        for name, used in ("address space", "VmSize"), ("data size", "VmData"):
            free += [int(n) - 1024 * status[used] for n in re.findall(rf"{name} +(\d+)", rlimits)]
    for folder, is_v1 in list_cgroups("memory", root):
        name, used = ("memory.limit_in_bytes", "total_rss") if is_v1 else ("memory.max", "anon")
        with suppress(OSError, ValueError, KeyError):  # "max" is no limit.
            limit = int((folder / name).read_text())
            free.append(limit - _read_counters(folder / "memory.stat")[used])
    return min(free, default=None)


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?\s+(\d+)", path.read_text())}


def list_cgroups(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of each cgroup of the process and of its ancestors, and whether it is v1."""
    try:
        membership = (root / "proc/self/cgroup").read_text()
    except OSError:
        return
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in own, *own.parents:
                yield root / "sys/fs/cgroup" / controllers / folder, bool(controllers)

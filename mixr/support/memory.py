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
    return size <= UNCHECKED_BYTES or (free := find_available_bytes()) is None or size <= free


def require(size: int, purpose: str, place: str | None = None) -> None:
    """`purpose` goes before "needs"."""
    if not fits(size):
        free = format_bytes(max(find_available_bytes() or 0, 0))
        raise OutOfMemory(
            f"{purpose} needs {format_bytes(size)} of memory, and {free} is available", place
        )


def format_bytes(size: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB":
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def find_available_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine, the process's cgroups and its own limits leave."""
    found = []
    with suppress(AttributeError, ValueError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        machine = _figures(root / "proc/meminfo")
        found = [1024 * (machine["MemAvailable"] + machine["SwapFree"])]
    with suppress(OSError, KeyError):
        own, limits = _figures(root / "proc/self/status"), (root / "proc/self/limits").read_text()
        for name, used in ("address space", "VmSize"), ("data size", "VmData"):
            found += [int(n) - 1024 * own[used] for n in re.findall(rf"{name} +(\d+)", limits)]
    for folder, is_first_version in list_cgroups("memory", root):
        name, used = (
            ("memory.limit_in_bytes", "total_rss") if is_first_version else ("memory.max", "anon")
        )
        with suppress(OSError, ValueError, KeyError):  # "max" is no limit.
            found.append(int((folder / name).read_text()) - _figures(folder / "memory.stat")[used])
    return min(found, default=None)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?\s+(\d+)", path.read_text())}


def list_cgroups(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's groups and of those above them, and whether each is of version 1."""
    try:
        membership = (root / "proc/self/cgroup").read_text()
    except OSError:
        return
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            for folder in (own := Path(group.lstrip("/"))), *own.parents:
                yield root / "sys/fs/cgroup" / controllers / folder, bool(controllers)

"""These functions find how many threads this process should use."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from mixr.support.errors import Error
from mixr.support.memory import list_cgroups

MAX_THREADS = 1024


def choose_thread_count() -> int:
    """Return `MIXR_THREADS` if it is set, and else the number of cores."""
    given = os.environ.get("MIXR_THREADS")
    if given and not (given.isdecimal() and 0 < int(given) <= MAX_THREADS):
        raise Error(f"MIXR_THREADS must be an integer from 1 to {MAX_THREADS}, but is '{given}'")
    return int(given) if given else count_cores()


def count_cores() -> int:
    """Count the cores that this process may run on, or fewer if its cgroup has a quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(allowed, read_cpu_quota() or allowed)


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the tightest limit, in whole cores, of the process's cgroups and those above them."""
    limits = []
    for folder, is_first_version in list_cgroups("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_first_version else ["cpu.max"]
        with suppress(OSError, ValueError):  # "max" is no limit.
            share, period = map(
                int, " ".join((folder / name).read_text() for name in names).split()
            )
            if share > 0:
                limits.append(math.ceil(share / period))
    return min(limits, default=None)

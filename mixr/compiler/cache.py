"""The cache keeps compiled code on disk, by graph, target, tuning, compiler and plug-ins.

Weights are arguments and change no code, so entries are small and hold none. The cache only saves
time: a damaged entry is compiled again, and a folder that cannot be written is left alone.
Entries are machine code, so one that another user could have written is never run.
"""

import hashlib
import importlib.metadata
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from mixr import plugins, records, targets
from mixr.runtime import saved
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.support import files
from mixr.support.errors import Error, note_once

MAX_BYTES = 1 << 30
"""The entries that were used longest ago are removed to stay under this size."""


@cache
def _digest_compiler() -> bytes:
    digest = hashlib.sha256(importlib.metadata.version("llvmlite").encode())
    package = Path(__file__).parents[1]
    for source in sorted([*package.rglob("*.py"), *package.glob("targets/costs/*.json")]):
        digest.update(source.read_bytes())
    return digest.digest()


def _find_private_folder() -> Path | None:
    """Return the cache's folder, unless the cache is off or another user could fill it."""
    folder = files.cache_folder()
    with suppress(OSError):  # It is not there yet, or reading it will fail too.
        if folder and (exposure := files.find_exposure(folder.stat())):
            note_once(f"compiled code is not cached in {folder}, since {exposure}")
            return None
    return folder


def find_entry(graph_text: str, weight_count: int, target: targets.Target) -> Path | None:
    """Return the path that this program's entry has or would have, or None without a cache."""
    winners = records.read_winning_configs(target.name)
    extensions = [(plugin.version, plugin.digest) for plugin in plugins.active_plugins()]
    facts = (
        target,
        targets.list_host_requirements(target),
        winners,
        extensions,
        weight_count,
        graph_text,
    )
    key = hashlib.sha256(_digest_compiler() + repr(facts).encode())
    folder = _find_private_folder()
    return folder / f"{key.hexdigest()}.code" if folder else None


def fetch(entry: Path, weights: Sequence[Array]) -> Executable | None:
    try:
        found = saved.read(entry, weights, entry.stem)
    except Error:
        return None
    with suppress(OSError):
        os.utime(entry)
    return found


def store(entry: Path, made: Executable) -> None:
    with suppress(Error, OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if entry.is_symlink() or not entry.is_file():  # Never write through a link or to a pipe.
            entry.unlink(missing_ok=True)
        with files.write_atomically(entry, durable=False, private=True) as stream:
            saved.write(made, stream, entry.stem)
        if entry.name.startswith("0"):  # One write in sixteen pays for a look at the whole folder.
            _prune(entry.parent)


def _prune(folder: Path) -> None:
    """Remove the oldest entries. Other processes may be doing the same."""
    entries, total = [], 0
    for entry in (*folder.glob("*.code"), *folder.glob(f"{files.TEMPORARY_PREFIX}*")):
        with suppress(OSError):
            entries.append(((facts := entry.stat()).st_mtime, facts.st_size, entry))
    for _, size, entry in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            entry.unlink(missing_ok=True)

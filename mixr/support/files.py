"""mixr writes each file atomically, and keeps its cache in a folder that must be private."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mixr.support import limits
from mixr.support.errors import Error, describe_os_error

TEMPORARY_PREFIX = ".mixr-draft-"


def cache_folder() -> Path | None:
    """Return the folder of the compile cache, or None if MIXR_CACHE turns the cache off."""
    given = os.environ.get("MIXR_CACHE")
    if given is not None:
        return Path(given) if given else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mixr")


def find_exposure(status: os.stat_result) -> str | None:
    """Say how a user other than this one and root could have written a file, if one could."""
    if not hasattr(os, "geteuid"):
        return None
    if status.st_uid not in (os.geteuid(), 0):
        return f"it belongs to another user (uid {status.st_uid})"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write it (chmod go-w makes it private)"
    return None


def read_bounded(stream: IO[bytes], name: str | None = None) -> bytearray:
    """Read a whole stream, up to the limit on text, since a pipe or a device may never end."""
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        limits.TEXT.check(len(data), "this file", name)
    return data


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], durable: bool = True, *, private: bool = False
) -> Iterator[IO[bytes]]:
    """Yield a stream whose bytes replace the file only if the block ends without an exception.

    A `durable` file is synced, so it outlasts a power cut. Only its owner can write a `private`
    file, whatever the umask and the old file's mode.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a file to write is given by its path, not as a {type(path).__name__}")
    if "\0" in str(path):
        raise Error("cannot write this file: its name has a null byte", str(path))
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/null.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        temporary = target.parent / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
        try:
            with _open_temporary(temporary, 0o644 if private else 0o666) as stream:
                yield stream
                stream.flush()
                if durable:
                    os.fsync(stream.fileno())
            if not private:
                with suppress(OSError):
                    shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write this file: {describe_os_error(error)}", str(path)) from None


@contextmanager
def _open_temporary(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """Create a file. With O_TMPFILE it gets its name only at the end, so a kill leaves nothing."""
    try:
        open_files = os.open("/proc/self/fd", os.O_RDONLY)
    except OSError:
        open_files = None
    try:
        nameless = None
        if open_files:
            with suppress(AttributeError, OSError):
                nameless = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        opened = nameless or os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        with open(opened, "wb") as stream:
            yield stream
            if nameless:
                os.link(str(nameless), path, src_dir_fd=open_files)
    finally:
        if open_files is not None:
            os.close(open_files)

"""Where mixr keeps its files, and how it writes them: whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mixr.errors import Error


def cache_folder() -> Path | None:
    given = os.environ.get("MIXR_CACHE")
    if given is not None:
        return Path(given) if given else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mixr")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A stream whose bytes replace the file when it ends well."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/null.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mixr-") as folder:
            with (draft := Path(folder, "draft")).open("wb") as stream:
                yield stream
            draft.replace(target)
    except OSError as fault:
        raise Error(f"cannot write this file: {fault.strerror}", str(path)) from None

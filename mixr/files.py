"""Files that are written whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mixr.errors import Error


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

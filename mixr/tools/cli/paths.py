"""This module finds the files that a command line names, and keeps inputs from being overwritten."""

import glob
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from pathlib import Path

from mixr import records
from mixr.frontend import formats
from mixr.support.errors import Error

SUFFIXES = ".mlir", ".onnx", ".pt2", ".mixr"


def list_files(paths: Sequence[str]) -> list[str]:
    """List each file once. A folder stands for the visible modules, models and programs below it."""
    found: dict[str, str] = {}
    for path in paths:
        if not (below := list(_walk_folder(path)) if os.path.isdir(path) else [path]):
            raise Error(f"this folder has no {', '.join(SUFFIXES)} file", path)
        for file in below:
            found.setdefault(os.path.abspath(file), file)
    return list(found.values())


def _walk_folder(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise Error(f"cannot read this folder: {error.strerror}", error.filename)

    seen = set[str]()
    for folder, inner, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if name[0] != ".")
        wanted = (x for x in sorted(names) if x[0] != "." and x.lower().endswith(SUFFIXES))
        yield from (path for x in wanted if not is_stream(path := os.path.join(folder, x)))


def is_stream(path: str) -> bool:
    """Return whether a file can be read only once, or only by this process."""
    own = re.fullmatch(r"-|/dev/stdin|/(dev|proc/self)/fd/\d+", path)
    return bool(own) or (os.path.exists(path) and not os.path.isfile(path))


def is_saved_program(path: str) -> bool:
    """Tell a saved program by its name, or else by the bytes with which a zip archive starts."""
    if path.lower().endswith(".mixr"):
        return True
    try:
        if is_stream(path) or formats.is_exported(path):
            return False
        with open(path, "rb") as stream:
            return stream.read(4) == b"PK\3\4"
    except (OSError, ValueError):  # Whoever reads it next will say why.
        return False


def refuse_overwriting_inputs(given: Namespace, files: Sequence[str]) -> None:
    """Check every output that a flag of `mixr` names against every input."""
    written = [given.html, given.outputs, given.output, given.save_inputs, given.save_reference]
    written.append(given.csv)
    if given.reduce:
        written += given.reduce, str(Path(given.reduce).with_suffix(".npz"))
    _refuse_shared_outputs(given)
    read = [*files, *given.inputs, *given.expected, *given.load, records.default_path()]
    read += given.calibration
    refuse_overwriting(_add_numbered_files(written), _add_numbered_files(read))


def _refuse_shared_outputs(given: Namespace) -> None:
    """Refuse two flags that write one file. Inputs and results may share a folder."""
    arrays = (x for x in (given.save_inputs, given.save_reference, given.outputs) if x)
    written = [x for x in (*(x for x in arrays if Path(x).suffix), given.html, given.csv) if x]
    for first, second in permutations(written, 2):
        a, b = os.path.abspath(first), os.path.abspath(second)
        if b in (a, re.sub(r"(?i)\.\d+(\.bin)$", r"\1", a)):
            raise Error("two flags would write this file; each needs a file of its own", first)


def _add_numbered_files(paths: Iterable[str | Path | None]) -> list[str]:
    """A name such as `x.bin` also stands for `x.0.bin`, `x.1.bin` and so on."""
    names = [str(path) for path in paths if path]
    raw = (name for name in names if name.lower().endswith(".bin"))
    return names + [x for name in raw for x in glob.glob(f"{glob.escape(name[:-4])}.[0-9]*.bin")]


def refuse_overwriting(written: Iterable[str | None], read: Iterable[str | Path | None]) -> None:
    inputs = [path for path in read if path and os.path.isfile(path)]
    for path in written:
        if path and os.path.isfile(path) and any(os.path.samefile(path, x) for x in inputs):
            raise Error("this file is an input, so it cannot be written too", path)

"""A file of timings holds the measured times of schedules on one card. Tabs separate its fields.

    mixr-timings  1  sm_90a  NVIDIA H100 80GB HBM3
    problem  gemm m=512 n=768 k=3072  block_m,block_n,warps,stages
    128,128,4,3  23.41
    256,128,8,2  failed: it did not end within 20 s

The first line has the format's version, the target and the card. Each problem's line names its knobs,
and each row after it has their values and the time in microseconds. A problem that could not run at
all has one failed row with no values.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

from mixr.schedules.common.space import Knobs
from mixr.support.errors import Error

MAGIC, VERSION = "mixr-timings", 1
FAILED = "failed: "


@dataclass
class Timings:
    """`rows` has each problem's knobs and microseconds. A time is None where the schedule failed."""

    target: str
    card: str
    rows: dict[str, list[tuple[Knobs, float | None]]] = field(default_factory=dict)


def read_timings(path: Path) -> Timings:
    """Read a file. A last line that was cut short, when its run was killed, does not count."""
    try:
        header, *lines = path.read_text().split("\n")[:-1]
        magic, version, target, card = header.split("\t")
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}", str(path)) from None
    except ValueError:
        magic = version = ""
    if magic != MAGIC:
        raise Error("this is no file of timings", str(path))
    if version != str(VERSION):
        raise Error(f"this file has version {version}, and this script reads {VERSION}", str(path))

    timings, problem, names = Timings(target, card), None, []
    for number, line in enumerate(lines, 2):
        match line.split("\t"):
            case ["problem", problem, listed]:
                names = listed.split(",")
            case [values, result] if problem is not None and (
                row := _parse_row(names, values, result)
            ):
                timings.rows.setdefault(problem, []).append(row)
            case _:
                raise Error("this line is neither a problem nor a row of one", f"{path}:{number}")
    return timings


def _parse_row(names: list[str], values: str, result: str) -> tuple[Knobs, float | None] | None:
    try:
        knobs = dict(zip(names, map(int, values.split(",")), strict=True)) if values else {}
        if result.startswith(FAILED):
            return knobs, None
        return (knobs, float(result)) if 0 < float(result) < math.inf else None
    except ValueError:
        return None


class TimingsWriter:
    """This appends to a file, and writes each line through at once, so a killed run loses nothing."""

    def __init__(self, path: Path, target: str, card: str):
        self.path, self._last_heading = path, ""
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(MAGIC, str(VERSION), target, card)
        self.earlier = read_timings(path)
        if (self.earlier.target, self.earlier.card) != (target, card):
            theirs = f"{self.earlier.target} on {self.earlier.card}"
            raise Error(f"this file is for {theirs}, and not for {target} on {card}", str(path))
        with path.open("r+b") as file:
            file.truncate(file.read().rindex(b"\n") + 1)

    def add_time(self, problem: str, knobs: Knobs, microseconds: float) -> None:
        self._add_row(problem, knobs, f"{microseconds:.5g}")

    def add_failure(self, problem: str, knobs: Knobs, cause: str) -> None:
        self._add_row(problem, knobs, FAILED + " ".join(cause.split()))

    def _add_row(self, problem: str, knobs: Knobs, result: str) -> None:
        heading = f"problem\t{problem}\t{','.join(knobs)}"
        if heading != self._last_heading:
            self._append(heading)
            self._last_heading = heading
        self._append(",".join(map(str, knobs.values())), result)

    def _append(self, *fields: str) -> None:
        with self.path.open("a") as file:
            file.write("\t".join(fields) + "\n")

"""Measure programs with open axes, each of which comes from one compile.

    python benchmarks/open_shapes.py cpu                  # beside onnxruntime
    python benchmarks/open_shapes.py gpu                  # beside static programs and torch.compile
    python benchmarks/open_shapes.py gpu 'resnet*' --quick --sizes 3

Results are checked before their times count. Nothing is tuned, and every compiler's cache is empty.
"""

import argparse
import fnmatch
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from mixr.targets import count_cores


def parse_flags() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("device", choices=["cpu", "gpu"])
    add("patterns", nargs="*", default=["*"], help="problems by name, such as 'resnet*'")
    add("--sizes", type=int, help="take at most this many of each problem's sizes")
    add("--ranges", action="store_true", help="compile with dims=, from the least size to the most")
    add("--folder", type=Path, help="keep exported models here, and use those that are there")
    add("--json", type=Path, help="also write the figures here")
    add("--threads", type=int, default=count_cores(), help="cpu: threads of each contender")
    add("--turns", type=int, default=3, help="cpu: timed passes over the requests (default 3)")
    add("--quick", action="store_true", help="gpu: leave out torch.compile")
    add("--target", default="cuda", help="gpu: sm_80 runs on a later card too")
    add("--jobs", type=int, help="gpu: programs that are prepared at once (default: all)")
    add("--timeout", type=float, default=400, help="gpu: seconds for each program (default 400)")
    flags = parser.parse_intermixed_args()
    for name, least in {"sizes": 2, "threads": 1, "turns": 1, "jobs": 1}.items():
        if (value := getattr(flags, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}")
    return parser, flags


def main() -> int:
    parser, flags = parse_flags()
    os.environ |= {"MIXR_CACHE": "", "MIXR_TUNING": ""}
    half = importlib.import_module(f"open_shapes_{flags.device}")  # Only one of them needs torch.
    names = [x for x in half.PROBLEMS if any(fnmatch.fnmatch(x, p) for p in flags.patterns)]
    if not names:
        parser.error(f"the problems are {', '.join(half.PROBLEMS)}")
    with tempfile.TemporaryDirectory(prefix="mixr-benchmark-") as scratch:
        flags.scratch, flags.folder = Path(scratch), (flags.folder or Path(scratch)).resolve()
        flags.folder.mkdir(parents=True, exist_ok=True)
        rows = half.run(names, flags)
    if flags.json:
        flags.json.write_text(json.dumps(rows, indent=1))
    return int(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Print a digest of the LLVM text of each benchmark problem on each target.

A change that should not alter any kernel, such as a rename, must leave this output as it was:

    python benchmarks/llvm_digests.py > before.txt
    python benchmarks/llvm_digests.py --against before.txt

LLVM itself does not run, so no card is needed.
"""

import argparse
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import cpu_problems
import nets
import problems

import mixr
from mixr import targets

Case = tuple[str, str, Callable[[], Any]]
"""A case is a problem's name, a target, and a function that makes the source."""


def list_cases() -> Iterator[Case]:
    gpu = {name: lambda make=make: make().text for name, make in problems.PROBLEMS.items()}
    gpu["bert-layer-1"] = lambda: nets.bert_layer(1, 128)
    gpu["bert-layer-64"] = lambda: nets.bert_layer(64, 128)
    gpu["short-resnet-50"] = lambda: nets.short_resnet50(64)
    yield from ((name, chip, make) for name, make in gpu.items() for chip in targets.GPUS)
    for problem in (*cpu_problems.ROUND, *cpu_problems.ODD):
        if not problem.name.startswith("MiniLM"):  # It would need a download.
            name = re.sub(r"\W+", "-", f"cpu {problem.name}")
            yield from ((name, cpu, lambda p=problem: p.make()[0]) for cpu in targets.CPUS)


def compute_digest(source: Any, target: str) -> str:
    kernels = mixr.compile(source, target, simulate=True).kernels
    return hashlib.sha256("".join(kernel._llvm for kernel in kernels).encode()).hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'problem target'")
    parser.add_argument("--against", type=Path, help="print only what differs from this output")
    flags = parser.parse_args()
    os.environ |= {"MIXR_CACHE": "", "MIXR_TUNING": ""}
    lines = flags.against.read_text().splitlines() if flags.against else []
    before = {(name, target): rest for name, target, *rest in map(str.split, lines)}

    changed, seconds, seconds_before = 0, 0.0, 0.0
    for name, target, make in list_cases():
        if not re.search(flags.pattern, f"{name} {target}"):
            continue
        source, start = make(), time.process_time()
        digest = compute_digest(source, target)
        seconds += (took := time.process_time() - start)
        old_digest, old_seconds = before.get((name, target), ("", 0))
        seconds_before += float(old_seconds)
        if digest != old_digest:
            changed += 1
            print(name, target, digest, f"{took:.2f}", flush=True)
    if flags.against:
        print(
            f"{changed} changed. Lowering took {seconds:.1f} s, and {seconds_before:.1f} s before."
        )
    return int(bool(flags.against and changed))


if __name__ == "__main__":
    sys.exit(main())

"""Run PyTorch's OpInfo samples through mixr. The exit status is 1 if one is wrong or crashes."""

import argparse
import json
import math
import sys
from dataclasses import asdict, fields
from pathlib import Path

from opinfo.outcomes import CRASHED, WRONG, Settings, summarize
from opinfo.pool import run_suite


def _parse_arguments():
    parser = argparse.ArgumentParser("python -m opinfo", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help="names of ops, or patterns such as 'nn.functional.conv*'")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", default="float32", help="a type of torch, such as float16, int64 or bool")
    add("--share", type=float, help="the share of each op's samples, from 0 to 1")
    add("--per-op", type=int, default=0, help="take at least so many samples of each op")
    add("--seed", type=int, default=0, help="chooses the samples")
    add("--jobs", type=int, default=1, help="the number of worker processes")
    add("--batch", type=int, default=Settings.batch, help="samples in one compiled graph")
    add("--dynamic", action="store_true", help="compile with symbolic sizes")
    add("--layout", choices=["given", "gaps", "channels-last"], default="given", help="of inputs")
    add("--reference-inputs", action="store_true", help="take OpInfo's larger set, with extremes")
    add("--target", default="auto", help="a chip to simulate, such as sm_90a")
    add("--seconds", type=float, default=math.inf, help="stop then, and report what is done")
    add("--json", type=Path, help="write each sample's outcome to this file")
    arguments = parser.parse_args()
    if arguments.share is None:
        arguments.share = 0 if arguments.per_op else 1
    if not 0 <= arguments.share <= 1 or min(arguments.jobs, arguments.batch) < 1:
        parser.error("--share must be from 0 to 1, and --jobs and --batch at least 1")
    return arguments


def main():
    arguments, outcomes = _parse_arguments(), []
    settings = Settings(**{x.name: getattr(arguments, x.name) for x in fields(Settings)})
    try:
        for outcome in run_suite(settings, arguments.ops, arguments.jobs, arguments.seconds):
            outcomes.append(outcome)
            if len(outcomes) % 500 == 0:
                print(f"{len(outcomes)} samples are done", file=sys.stderr, flush=True)
            if outcome.status in (WRONG, CRASHED):
                print(outcome, file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    if arguments.json:
        document = {"settings": asdict(settings), "outcomes": list(map(asdict, outcomes))}
        arguments.json.write_text(json.dumps(document, indent=1))
    print(summarize(outcomes))
    return not outcomes or any(each.status in (WRONG, CRASHED) for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())

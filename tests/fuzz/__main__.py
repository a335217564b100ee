"""Run the fuzzers in worker processes, so that an abort or a hang is a finding too."""

import argparse
import os
import resource
import sys
import threading
import traceback
from collections import Counter

from fuzz import KINDS, is_accepted
from mixr.support.workers import Worker, serve
from mixr.targets import count_cores

SECONDS = 60
ADDRESS_SPACE = 4 << 30


def answer(kind, seed):
    try:
        return {"outcome": "accepted" if is_accepted(kind, seed) else "refused"}
    except BaseException as fault:
        frames = traceback.extract_tb((fault.__context__ or fault).__traceback__)
        ours = [frame for frame in frames if "/mixr/" in frame.filename] or frames
        place = f"{ours[-1].filename.rpartition('/mixr/')[2]}:{ours[-1].lineno}"
        return {"error": f"{place}: {type(fault).__name__}: {str(fault)[:200]!r}"}


def work(inputs, tally):
    worker = None
    for kind, seed in inputs:
        worker = worker or Worker("fuzz", {"FUZZ_WORKER": "1", "OPENBLAS_NUM_THREADS": "1"})
        reply = worker.request({"kind": kind, "seed": seed}, SECONDS)
        tally.append((kind, reply.get("outcome", "failed")))
        if "error" in reply:
            print(f"--only {kind} --seed {seed}: {reply['error']}", flush=True)
            worker = worker if worker.process.poll() is None else worker.stop()
    if worker:
        worker.stop()


def main():
    flags = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    flags.add_argument("--count", type=int, default=100_000)
    flags.add_argument("--first", type=int, default=0, help="the seed to start from")
    flags.add_argument("--only", choices=KINDS, action="append")
    flags.add_argument("--jobs", type=int, default=count_cores())
    flags.add_argument("--seed", type=int, help="run this one input here, with a traceback")
    given = flags.parse_args()
    os.environ |= {"MIXR_CACHE": "", "MIXR_TRACEBACK": "1"}
    kinds = given.only or list(KINDS)
    if given.seed is not None:
        return print("accepted" if is_accepted(kinds[0], given.seed) else "refused")
    turns = [kind for kind in kinds for _ in range(KINDS[kind][1])]
    inputs = iter(
        [(turns[n % len(turns)], n) for n in range(given.first, given.first + given.count)]
    )
    tally = []
    threads = [
        threading.Thread(target=work, args=(inputs, tally), daemon=True) for _ in range(given.jobs)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    counts, outcomes = Counter(tally), ("accepted", "refused", "failed")
    for kind in kinds:
        print(f"{kind:15}", *(f"{counts[kind, outcome]:7} {outcome}" for outcome in outcomes))
    return any(outcome == "failed" for _, outcome in counts)


if os.environ.pop("FUZZ_WORKER", None):
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    serve(answer)
else:
    sys.exit(main())

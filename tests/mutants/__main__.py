"""Try the mutants, list those that survive, and exit with 1 if there are any."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

from commands import pipe

import mixr
from mutants.graphs import GRAPHS, NUMPY_TYPES
from mutants.sites import list_mutants
from mutants.witnesses import Witnesses

MATERIAL = 10
"""A mutant is wrong if it moves some element by more than this many times its true error."""
SECONDS = 120
FORK = multiprocessing.get_context("fork")
CAUGHT, REFUSED, CRASHED = "caught", "refused by the compiler", "crashed"
HARMLESS, SURVIVED, FALSE_ALARM = "harmless", "SURVIVED", "FALSE ALARM"


def judge_mutant(text, target):
    try:
        return CAUGHT if mixr.verify(text, target=target).verdict == "FAIL" else None
    except mixr.Error:
        return REFUSED


def run_apart(function, *arguments):
    """Call a function in a process of its own, since a mutant may write anywhere."""

    def answer():
        signal.alarm(SECONDS)
        sending.send(function(*arguments))

    receiving, sending = FORK.Pipe(duplex=False)
    (child := FORK.Process(target=answer)).start()
    sending.close()
    try:
        return receiving.recv()
    except EOFError:
        child.join()
        assert child.exitcode not in (1, -signal.SIGALRM), "the check itself failed, or hung"
        return CRASHED
    finally:
        child.join()


def try_graph(options, graph, dtype):
    """Return the fate of each mutant of one graph, with a line on it."""
    case, name, target = graph(dtype), f"{graph.__name__} in {dtype}", options.target
    text = pipe(f"mixr-driver -kernel-pipeline highlevel -arch {target}", case.text)
    if case.passes:
        text = pipe(f"mixr-opt - -p {case.passes}", text)
    if not (report := mixr.verify(text, target=target)).passed:
        return [(FALSE_ALARM, f"{name}: {report}")]
    mutants, fates = list_mutants(text), []
    if options.sample:
        mutants = random.Random(name).sample(mutants, min(options.sample, len(mutants)))
    witnesses = cache(partial(Witnesses, case, text, target))
    for mutant in mutants:
        mutated, line = mutant.apply(text), f"{name}: {mutant.describe(text)}"
        if not (fate := run_apart(judge_mutant, mutated, target)):
            measure = witnesses().measure_change
            change = run_apart(lambda f, x: f(mixr.compile(x, target)), measure, mutated)
            fate = SURVIVED if change == CRASHED or change > MATERIAL else HARMLESS
            line += f"\n    it moves an element by {change:.3} times its true error"
        fates.append((fate, line))
    return fates


def main():
    parser = argparse.ArgumentParser("python -m mutants", description=__doc__)
    parser.add_argument("graphs", nargs="*", help="the names of graphs; all by default")
    parser.add_argument("--types", default=",".join(NUMPY_TYPES))
    parser.add_argument("--sample", type=int, help="try only this many mutants of each graph")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--harmless", action="store_true", help="list the harmless mutants too")
    options = parser.parse_args(namespace=argparse.Namespace(target="cpu"))
    os.environ["MIXR_CACHE"] = ""
    graphs = [x for x in GRAPHS if x.__name__ in options.graphs or not options.graphs]
    work = [(graph, dtype) for dtype in options.types.split(",") for graph in graphs]
    counts = Counter()
    with ProcessPoolExecutor(options.jobs, FORK) as pool:
        for fates in pool.map(partial(try_graph, options), *zip(*work)):
            counts.update(fate for fate, _ in fates)
            for fate, line in fates:
                if fate in (SURVIVED, FALSE_ALARM) or (fate == HARMLESS and options.harmless):
                    print(f"{fate} {line}", flush=True)
    tally = ", ".join(f"{count} {fate}" for fate, count in counts.most_common())
    print(f"{counts.total()} mutants of {len(work)} graphs: {tally}")
    return bool(counts[SURVIVED] or counts[FALSE_ALARM])


if __name__ == "__main__":
    sys.exit(main())

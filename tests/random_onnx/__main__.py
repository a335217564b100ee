"""Run random ONNX graphs in worker processes, so that an abort or a hang is a finding too."""

import argparse
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

import onnx

import mixr
from mixr.runtime.gpu import needs_simulation
from mixr.support.workers import Worker, serve
from mixr.targets import GPUS, count_cores
from random_onnx import LEAST_ELEMENTS, LEAST_GRAPHS, Verdict, check_seed, measure_coverage
from random_onnx.judge import OUTCOMES
from random_onnx.recipes import make_graph

ENVIRONMENT = {"RANDOM_ONNX_WORKER": "1", "OPENBLAS_NUM_THREADS": "1", "MIXR_CACHE": ""}
ENVIRONMENT["MIXR_THREADS"] = os.environ.get("MIXR_THREADS", "2")


def answer(seed, target, simulate):
    try:
        verdict = check_seed(seed, partial(mixr.compile, target=target, simulate=simulate))
    except Exception:
        verdict = Verdict(faults=[traceback.format_exc(-3)])
    return asdict(verdict) | {"operators": list(verdict.operators)}


def show(seed):
    graph = make_graph(seed)
    print(onnx.printer.to_text(graph.model()))
    for name, array in (graph.sources("input") | graph.sources("constant")).items():
        print(name, array.dtype, array.tolist() if array.size <= 64 else array.shape)


def work(seeds, given):
    verdicts, worker = {}, None
    for seed in seeds:
        worker = worker or Worker("random_onnx", ENVIRONMENT)
        request = {"seed": seed, "target": given.target, "simulate": given.simulate}
        reply = worker.request(request, given.timeout)
        if "error" in reply:
            reply, worker = {"faults": [reply["error"]]}, worker.stop()
        verdicts[seed] = verdict = Verdict(**reply)
        for reason in verdict.faults[:1] or filter(None, [verdict.refusal]):
            print(f"seed {seed} is {verdict.outcome}: {reason}", flush=True)
        if worker and not given.simulate and given.target in GPUS and verdict.refusal:
            worker = worker.stop()  # After a fault on a card, every later launch would fail too.
    if worker:
        worker.stop()
    return verdicts


def report(verdicts, shows_failures):
    """Print the counts, and return whether the run passes."""
    seeds = {o: sorted(s for s in verdicts if verdicts[s].outcome == o) for o in OUTCOMES}
    print(", ".join(f"{len(seeds[outcome])} {outcome}" for outcome in OUTCOMES))
    graphs, elements = measure_coverage(verdicts.values())
    compared = sum(verdict.compared for verdict in verdicts.values())
    operators = {name for verdict in verdicts.values() for name in verdict.operators}
    print(f"the judges agree on {compared} elements ({elements:.1%}) of {len(operators)} operators")
    for outcome in "wrong", "refused":
        if seeds[outcome]:
            print(f"{outcome}:", *seeds[outcome])
        for seed in seeds[outcome] if shows_failures else ():
            show(seed)
    if is_thin := graphs < LEAST_GRAPHS or elements < LEAST_ELEMENTS:
        print("too little was compared for this run to pass")
    return not (seeds["wrong"] or seeds["refused"] or is_thin)


def main():
    flags = argparse.ArgumentParser("python -m random_onnx", description=__doc__)
    flags.add_argument("--target", default="cpu", choices=["cpu", *GPUS])
    flags.add_argument("--simulate", action="store_true", help="run a GPU target in the simulator")
    flags.add_argument("--start", type=int, default=0, help="the first seed")
    flags.add_argument("--count", type=int, default=1000)
    flags.add_argument("--jobs", type=int, default=count_cores())
    flags.add_argument("--timeout", type=float, default=60, help="in seconds, for each graph")
    flags.add_argument("--show", action="store_true", help="print each graph that fails")
    given, began = flags.parse_args(), time.monotonic()
    if given.count < 1 or given.jobs < 1:
        flags.error("--count and --jobs must be at least 1")
    if given.target in GPUS and not given.simulate and needs_simulation(GPUS[given.target]):
        flags.error(f"no card here runs {given.target}; use --simulate")
    seeds = iter(range(given.start, given.start + given.count))
    with ThreadPoolExecutor(given.jobs) as threads:
        parts = [threads.submit(work, seeds, given) for _ in range(given.jobs)]
    verdicts = {seed: verdict for part in parts for seed, verdict in part.result().items()}
    place = f"simulated {given.target}" if given.simulate else given.target
    print(f"{len(verdicts)} graphs on {place} in {time.monotonic() - began:.0f} s")
    return 0 if report(verdicts, given.show) else 1


if os.environ.pop("RANDOM_ONNX_WORKER", None):
    serve(answer)
else:
    sys.exit(main())

"""Run `mixr verify`, `tune` or `perf` over many files as jobs, and make one report of the replies."""

import math
import re
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mixr import plugins, targets
from mixr.compiler import api as compiler
from mixr.dialects import functions
from mixr.distributed import dispatch
from mixr.distributed.fleet import Fleet, Job, WorkerNode
from mixr.frontend import formats
from mixr.frontend.mlir.text import read_text
from mixr.runtime import gpu, saved
from mixr.support.errors import Error, escape_unprintable, note
from mixr.support.progress import progress_bar
from mixr.support.workers import Message
from mixr.tools.cli import paths
from mixr.tools.cli.actions import FileReport, state_outcome
from mixr.tools.cli.sources import Source
from mixr.tools.command import as_error, print_error
from mixr.verification.outcomes import FAIL, PASS, find_worst

WORKER = "mixr.tools.cli.job_worker"


@dataclass
class BatchEntry:
    """An entry is one source for one target. Several jobs may share its tuning."""

    source: Source
    target: str
    report: FileReport = field(default_factory=FileReport)
    error: Error | None = None
    workers: list[str] = field(default_factory=list)
    names_target: bool = False
    """Its label has its target if the batch has several."""

    @property
    def label(self) -> str:
        problem = f" ({config.text})" if (config := self.source.config) and config.text else ""
        return self.source.place + problem + (f" for {self.target}" if self.names_target else "")

    @property
    def file(self) -> str:
        return self.source.file

    @property
    def verdict(self) -> str:
        return FAIL if self.error else self.report.verdict

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def as_dict(self, action: str) -> dict[str, Any]:
        return {
            "file": self.file,
            **({"lines": self.source.module.lines} if self.source.module else {}),
            **({"problem": self.source.config.text} if self.source.config else {}),
            "target": self.target,
            **state_outcome(action, self.verdict),
            "error": str(self.error) if self.error else None,
            "workers": self.workers,
            "functions": self.report.functions,
        }


def run_batch(
    given: Namespace, sources: Sequence[Source], show: Callable[[str], None]
) -> list[BatchEntry]:
    if given.save_inputs or given.save_reference:
        raise Error("arrays are saved for one function; give one file or LOG:LINE, and one target")
    for file in (source.file for source in sources if not source.text):
        if paths.is_stream(file):
            raise Error("only a plain file can be a model or a saved program here", file)
    with closing(_open_fleet(given)) as fleet:
        nodes = _wait_for_nodes(fleet)
        names = dict.fromkeys(_resolve_target(name, nodes, given) for name in given.targets)
        entries = [
            BatchEntry(source, target, names_target=len(names) > 1)
            for source in sources
            for target in _find_scheduled_target(source, given)
            or _list_targets(source.file, [*names])
        ]
        runner = _BatchRunner(given, fleet, show)
        for entry in entries:
            if entry.source.module and entry.source.module.error:
                runner.refuse(entry, entry.source.module.error)
        whole = [entry for entry in entries if not entry.error]
        is_serial = all(dispatch.count_job_slots(nodes[0], name, True) == 1 for name in names)
        if given.action != "verify" and is_serial and not given.scheduler:
            runner.run_in_process(whole)
        else:
            runner.run_jobs(_make_jobs(given, whole, nodes))
        failed = (each for each in entries if each.verdict == FAIL and not each.error)
        if given.action == "verify" and given.reduce and (first := next(failed, None)):
            # The first verdict stands, whatever this one is.
            again = replace(first, report=FileReport(), workers=[])
            runner.run_jobs({replace(_make_job(given, first), writes=given.reduce): again})
            for entry, repeated in zip(first.report.functions, again.report.functions):
                entry["reduced"] = repeated.get("reduced")
    for line in _format_summary(entries, given.action):
        show(line)
    return entries


def _open_fleet(given: Namespace) -> Fleet:
    slots = given.jobs if given.action == "verify" else None
    if not given.scheduler:
        return Fleet(WORKER, slots)
    from mixr.distributed.cluster import Cluster

    return Cluster(WORKER, slots, given.scheduler)


def _wait_for_nodes(fleet: Fleet) -> list[WorkerNode]:
    if not fleet.list_nodes():
        note("waiting for the scheduler to have a worker that runs mixr")
    end = time.monotonic() + dispatch.WORKER_WAIT_SECONDS
    while not (nodes := fleet.list_nodes()):
        if time.monotonic() > end:
            raise Error(f"no worker came within {dispatch.WORKER_WAIT_SECONDS} s")
        time.sleep(dispatch.POLL_SECONDS)
    return nodes


def _resolve_target(name: str, nodes: Sequence[WorkerNode], given: Namespace) -> str:
    """Resolve a target's name. On a cluster, `auto`, `cuda` and `hip` mean the commonest chip."""
    if not given.scheduler or name not in ("auto", *gpu.PLATFORMS):
        found = compiler.resolve_target(name).name
    else:
        cards = {card for node in nodes for card in node.machine.cards}
        chips = sorted(card.targets[0] for card in cards)
        counts = Counter(chip for chip in chips if name in ("auto", targets.GPUS[chip].platform))
        if not counts and name != "auto":
            raise Error(f"no worker has a card for the target '{name}'")
        found = counts.most_common(1)[0][0] if counts else "cpu"
        if len(counts) > 1:
            note(f"'{name}' is {found} here; --target {','.join(counts)} takes every chip")
    if not any(node.devices_for(found) for node in nodes) and given.action != "verify":
        lack = f"no worker has {found}" if given.scheduler else f"there is no {found} here"
        raise Error(f"{'tuning' if given.action == 'tune' else 'perf'} times kernels, and {lack}")
    return found


def _find_scheduled_target(source: Source, given: Namespace) -> list[str]:
    """Return the target of IR that is already scheduled, unless a flag names one."""
    file, text = source.file, source.text
    if given.targets != ["auto"] or formats.is_imported(file) or paths.is_saved_program(file):
        return []
    try:
        found = re.search(rf'{functions.TARGET} = "([\w-]+)"', (text or read_text(file))[0])
        return [targets.get_target(found[1]).name] if found else []
    except Error:  # Its job will say why.
        return []


def _list_targets(file: str, named: list[str]) -> list[str]:
    if paths.is_saved_program(file):
        try:
            return [saved.read_target(Path(file))]
        except Error:  # Its job will say why.
            return named[:1]
    return named


def _make_options(given: Namespace, entry: BatchEntry, share: tuple[int, int] = (0, 1)) -> Message:
    own: Message = {"file": entry.file, "text": entry.source.text, "target": entry.target}
    own["problem"] = entry.source.config and entry.source.config.flags
    own["packages"] = plugins.fingerprint_packages() if given.scheduler else {}
    return vars(given) | own | {"files": [], "share": share, "reduce": None}


def _make_job(given: Namespace, entry: BatchEntry, share: tuple[int, int] = (0, 1)) -> Job:
    is_timed = given.action != "verify"
    reads = {
        "file": [] if entry.source.text else [entry.file],
        "inputs": given.inputs,
        "calibration": given.calibration,
        "expected": given.expected,
        "load": given.load,
    }
    options = _make_options(given, entry, share)
    return Job(
        entry.target, options, reads, is_timed=is_timed, timeout=None if is_timed else given.timeout
    )


def _make_jobs(
    given: Namespace, entries: Sequence[BatchEntry], nodes: Sequence[WorkerNode]
) -> dict[Job, BatchEntry]:
    """Make a job for each entry. With more cards than files to tune, a file's kernels are shared out."""
    counts, jobs = Counter(entry.target for entry in entries), {}
    devices = {name: {u for node in nodes for u in node.devices_for(name)} for name in counts}
    for entry in entries:
        shares = 1
        if given.action == "tune":
            shares = max(1, math.ceil(len(devices[entry.target]) / counts[entry.target]))
        jobs |= {_make_job(given, entry, (i, shares)): entry for i in range(shares)}
    return jobs


@dataclass
class _BatchRunner:
    given: Namespace
    fleet: Fleet
    show: Callable[[str], None]
    noted: set[str] = field(default_factory=set)
    is_cut_short: bool = False

    def run_in_process(self, entries: Sequence[BatchEntry]) -> None:
        """Run the entries one at a time, so that each kernel shows as it ends."""
        for entry in entries:
            self.show(f"{entry.label}:")
            given = Namespace(**_make_options(self.given, entry))
            try:
                entry.report.run_action(given, lambda line: self.show(f"  {line}"))
            except (Error, MemoryError) as error:
                self.refuse(entry, as_error(error))

    def run_jobs(self, jobs: dict[Job, BatchEntry]) -> None:
        with progress_bar("Files", len(jobs)) as advance:
            for job, worker, reply in dispatch.dispatch(self.fleet, list(jobs)):
                self._take_reply(jobs[job], worker, reply)
                advance()

    def _take_reply(self, entry: BatchEntry, worker: str, reply: Message) -> None:
        for line in reply.get("notes", ()):
            if line not in self.noted:
                self.noted.add(line)
                print(escape_unprintable(line), file=sys.stderr)
        if worker and worker not in entry.workers:
            entry.workers.append(worker)
        entry.report.merge(reply.get("functions", []), reply.get("sections", []))
        if lines := reply.get("lines"):
            self.show(f"{entry.label}, on {worker}:" if worker else f"{entry.label}:")
            for line in lines:
                self.show(f"  {line}")
        if "refusal" in reply:
            self.refuse(entry, Error(*reply["refusal"]))
        elif "cause" in reply:  # It is the same for every job that was left.
            entry.error = Error(reply["error"], entry.file)
            if not self.is_cut_short:
                print_error("mixr", reply["cause"])
            self.is_cut_short = True
        elif "error" in reply:
            self.refuse(entry, Error(reply["error"], reply.get("location")))

    def refuse(self, entry: BatchEntry, error: Error) -> None:
        if entry.error is None:
            entry.error = error.at(entry.source.place)
            print_error("mixr", entry.error)


def render_sections(entries: Sequence[BatchEntry], action: str) -> Iterator[str]:
    """Yield the sections of a page: the summary, and then each entry's under its label."""
    from mixr.tools import report as page

    summary = map(escape_unprintable, _format_summary(entries, action))
    yield page.render_text("Summary", [*summary], find_worst(x.verdict for x in entries))
    for entry in entries:
        yield page.render_label(escape_unprintable(entry.label))
        if entry.error:
            yield page.render_text("Error", [escape_unprintable(str(entry.error))], FAIL)
        yield from entry.report.sections


def _format_summary(entries: Sequence[BatchEntry], action: str) -> Iterator[str]:
    failed, is_perf = [entry for entry in entries if not entry.passed], action == "perf"
    yield f"{len(entries) - len(failed)} of {len(entries)} {'timed' if is_perf else 'passed'}"
    for entry in failed:
        word = "FAILED" if entry.verdict == FAIL else entry.verdict
        module = entry.source.describe_module()
        lack = "not timed" if is_perf else "no verdict"
        yield f"  {lack if entry.error else word}: {entry.label}{module}"

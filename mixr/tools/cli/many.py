"""`mixr verify` and `mixr tune` over many files: their jobs, and one report from all the replies."""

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

from mixr import targets
from mixr.compiler import api as compiler
from mixr.dialects import functions
from mixr.distributed import dispatch
from mixr.distributed.fleet import Fleet, Job, WorkerNode
from mixr.frontend.mlir.text import read_text
from mixr.runtime import gpu, saved
from mixr.support.errors import Error, escape_unprintable, note
from mixr.support.progress import progress_bar
from mixr.support.workers import Message
from mixr.tools.cli import paths
from mixr.tools.cli.actions import FileReport
from mixr.tools.command import report
from mixr.verification.outcomes import FAIL, PASS

WORKER = "mixr.tools.cli.job_worker"


@dataclass
class Entry:
    """One file for one target. Several jobs may share its tuning."""

    file: str
    target: str
    text: tuple[str, str] | None = None
    """What came through a pipe, and its name for messages."""
    found: FileReport = field(default_factory=FileReport)
    error: Error | None = None
    workers: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return FAIL if self.error else self.found.verdict

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def as_dict(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "target": self.target,
            "passed": self.passed,
            "verdict": self.verdict,
            "error": self.error and str(self.error),
            "workers": self.workers,
            "functions": self.found.functions,
        }


def work(given: Namespace, show: Callable[[str], None]) -> list[Entry]:
    files = paths.files_in(given.files)
    paths.refuse_overwriting(given, files)
    texts = {file: _piped(file) for file in files}
    with closing(_fleet(given)) as fleet:
        sites = _first_sites(fleet)
        names = dict.fromkeys(_resolved(name, sites, given) for name in given.targets)
        entries = [
            Entry(file, target, texts[file])
            for file in files
            for target in _scheduled_for(file, texts[file], given) or _targets_of(file, [*names])
        ]
        run = _Run(given, fleet, show, labelled=len(names) > 1)
        is_serial = all(dispatch.count_job_slots(sites[0], name, True) == 1 for name in names)
        if given.action == "tune" and is_serial and not given.scheduler:
            run.here(entries)
        else:
            run.jobs(_jobs(given, entries, sites))
        failed = (each for each in entries if each.verdict == FAIL and not each.error)
        if given.action == "verify" and given.reduce and (first := next(failed, None)):
            # The first verdict stands, whatever this one is.
            again = Entry(first.file, first.target, first.text)
            run.jobs({replace(_job(given, first), writes=given.reduce): again})
            for entry, repeated in zip(first.found.functions, again.found.functions):
                entry["reduced"] = repeated.get("reduced")
    for line in _summary(entries, run.label):
        show(line)
    return entries


def _piped(file: str) -> tuple[str, str] | None:
    if paths.is_stream(file) and file.lower().endswith((".onnx", ".mixr")):
        raise Error("only a plain file can be a model or a saved program here", file)
    return read_text(file) if paths.is_stream(file) else None


def _fleet(given: Namespace) -> Fleet:
    slots = given.jobs if given.action == "verify" else None
    if not given.scheduler:
        return Fleet(WORKER, slots)
    from mixr.distributed.cluster import Cluster

    return Cluster(WORKER, slots, given.scheduler)


def _first_sites(fleet: Fleet) -> list[WorkerNode]:
    if not fleet.list_nodes():
        note("waiting for the scheduler to have a worker that runs mixr")
    end = time.monotonic() + dispatch.WORKER_WAIT_SECONDS
    while not (sites := fleet.list_nodes()):
        if time.monotonic() > end:
            raise Error(f"no worker came within {dispatch.WORKER_WAIT_SECONDS} s")
        time.sleep(dispatch.POLL_SECONDS)
    return sites


def _resolved(name: str, sites: Sequence[WorkerNode], given: Namespace) -> str:
    """On a cluster, `auto`, `cuda` and `hip` mean the chip that the most cards have."""
    if not given.scheduler or name not in ("auto", *gpu.PLATFORMS):
        found = compiler.resolve_target(name).name
    else:
        cards = {card for site in sites for card in site.machine.cards}
        chips = sorted(card.targets[0] for card in cards)
        counts = Counter(chip for chip in chips if name in ("auto", targets.GPUS[chip].platform))
        if not counts and name != "auto":
            raise Error(f"no worker has a card for the target '{name}'")
        found = counts.most_common(1)[0][0] if counts else "cpu"
        if len(counts) > 1:
            note(f"'{name}' is {found} here; --target {','.join(counts)} takes every chip")
    if not any(site.devices_for(found) for site in sites) and given.action == "tune":
        where = "no worker has" if given.scheduler else "there is no"
        raise Error(f"tuning times kernels, and {where} {found}{' here' * (not given.scheduler)}")
    return found


def _scheduled_for(file: str, text: tuple[str, str] | None, given: Namespace) -> list[str]:
    """Unless a target is named, that of IR which is already scheduled."""
    if given.targets != ["auto"] or compiler.is_model(file) or paths.is_saved_program(file):
        return []
    try:
        found = re.search(rf'{functions.TARGET} = "([\w-]+)"', (text or read_text(file))[0])
        return [targets.named(found[1]).name] if found else []
    except Error:  # Its job will say why.
        return []


def _targets_of(file: str, named: list[str]) -> list[str]:
    if paths.is_saved_program(file):
        try:
            return [saved.read_target(Path(file))]
        except Error:  # Its job will say why.
            return named[:1]
    return named


def _options(given: Namespace, entry: Entry, share: tuple[int, int] = (0, 1)) -> Message:
    own = {"file": entry.file, "text": entry.text, "target": entry.target}
    return vars(given) | own | {"files": [], "share": share, "reduce": None}


def _job(given: Namespace, entry: Entry, share: tuple[int, int] = (0, 1)) -> Job:
    tunes = given.action == "tune"
    reads = {
        "file": [] if entry.text else [entry.file],
        "inputs": given.inputs,
        "expected": given.expected,
        "load": given.load,
    }
    options = _options(given, entry, share)
    return Job(
        entry.target, options, reads, is_timed=tunes, timeout=None if tunes else given.timeout
    )


def _jobs(
    given: Namespace, entries: Sequence[Entry], sites: Sequence[WorkerNode]
) -> dict[Job, Entry]:
    """With more cards than files to tune, each file's kernels are shared out."""
    counts, jobs = Counter(entry.target for entry in entries), {}
    units = {name: {u for site in sites for u in site.devices_for(name)} for name in counts}
    for entry in entries:
        shares = (
            -(-len(units[entry.target]) // counts[entry.target]) * (given.action == "tune") or 1
        )
        jobs |= {_job(given, entry, (i, shares)): entry for i in range(shares)}
    return jobs


@dataclass
class _Run:
    given: Namespace
    fleet: Fleet
    show: Callable[[str], None]
    labelled: bool
    noted: set[str] = field(default_factory=set)
    is_cut_short: bool = False

    def label(self, entry: Entry) -> str:
        return entry.file + f" for {entry.target}" * self.labelled

    def here(self, entries: Sequence[Entry]) -> None:
        """One at a time in this process, where each kernel shows as it ends."""
        for entry in entries:
            self.show(f"{self.label(entry)}:")
            given = Namespace(**_options(self.given, entry))
            try:
                entry.found.work(given, lambda line: self.show(f"  {line}"))
            except Error as fault:
                self._refuse(entry, fault)

    def jobs(self, jobs: dict[Job, Entry]) -> None:
        with progress_bar("Files", len(jobs)) as advance:
            for job, worker, reply in dispatch.dispatch(self.fleet, list(jobs)):
                self._take(jobs[job], worker, reply)
                advance()

    def _take(self, entry: Entry, worker: str, reply: Message) -> None:
        for line in reply.get("notes", ()):
            if line not in self.noted:
                self.noted.add(line)
                print(escape_unprintable(line), file=sys.stderr)
        entry.workers += [worker] * (worker not in ("", *entry.workers))
        entry.found.add(reply.get("functions", []), reply.get("sections", []))
        if lines := reply.get("lines"):
            self.show(self.label(entry) + f", on {worker}" * bool(worker) + ":")
            for line in lines:
                self.show(f"  {line}")
        if "refusal" in reply:
            self._refuse(entry, Error(*reply["refusal"]))
        elif "cause" in reply:  # It is the same for every job that was left.
            entry.error = Error(reply["error"], entry.file)
            if not self.is_cut_short:
                report("mixr", reply["cause"])
            self.is_cut_short = True
        elif "error" in reply:
            self._refuse(entry, Error(reply["error"], reply.get("location")))

    def _refuse(self, entry: Entry, fault: Error) -> None:
        if entry.error is None:
            entry.error = fault.at(entry.file)
            report("mixr", entry.error)


def _summary(entries: Sequence[Entry], label: Callable[[Entry], str]) -> Iterator[str]:
    failed = [entry for entry in entries if not entry.passed]
    yield f"{len(entries) - len(failed)} of {len(entries)} passed"
    for entry in failed:
        word = "FAILED" if entry.verdict == FAIL else entry.verdict
        yield f"  {'no verdict' if entry.error else word}: {label(entry)}"

"""What each action of `mixr` does with one file."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixr import targets
from mixr.dialects import functions
from mixr.runtime import arrays
from mixr.runtime.gpu import find_card
from mixr.runtime.program import device_of, executable_of
from mixr.support.errors import Error, escape_unprintable
from mixr.tools.cli.array_files import write_outputs
from mixr.tools.cli.tasks import Task, tasks
from mixr.verification.outcomes import PASS, find_worst

if TYPE_CHECKING:
    from mixr.verification.findings import Findings


@dataclass(frozen=True)
class Report:
    details: dict[str, Any]
    """What `--json` prints. It is whole only once the lines have been taken."""
    lines: Iterable[str]
    checked: "Findings | None" = None


def _run(task: Task, given: Namespace) -> Report:
    task.subject.require_memory(checked=False)
    outputs = dict(zip(task.program.output_names, task.program(*task.inputs(given, tried=True)[0])))
    if given.outputs:
        write_outputs(given.outputs, outputs)
    entries, lines = [], []
    for name, array in outputs.items():
        with np.errstate(all="ignore"):
            first = array.flat[:8].astype(np.float64).tolist()
        entries.append(
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "first": first}
        )
        listed = ", ".join(f"{value:g}" for value in first) + ", ..." * (array.size > len(first))
        lines.append(f"{name}: {arrays.describe(array.shape, array.dtype)}: [{listed}]")
    return Report({"outputs": entries}, lines)


def _verify(task: Task, given: Namespace) -> Report:
    from mixr.tools.cli import verify

    report, details, lines = verify.verify(task, given)
    return Report(details, lines, report)


def _explain(task: Task, given: Namespace) -> Report:
    from mixr.tools.cli import explain

    details = explain.explain(task.subject)
    on_gpu = isinstance(task.subject.target, targets.Gpu)
    return Report(details, explain.lines(details, on_gpu, given.ir))


def _perf(task: Task, given: Namespace) -> Report:
    from mixr.tools.cli import perf

    task.subject.require_memory(checked=False)
    report = perf.measure(task.program, task.inputs(given)[0], given.repeats)
    return Report(report, perf.table(report))


def _tune(task: Task, given: Namespace) -> Report:
    from mixr.tools.cli import tune

    entries: list[dict[str, Any]] = []
    target = executable_of(task.program).target
    if isinstance(target, targets.Gpu) and find_card(target) is None:
        raise Error(f"tuning times kernels, and there is no {target.name} GPU here", given.file)

    def lines() -> Iterator[str]:
        for entry in tune.tune(task, given):
            entries.append(entry)
            yield from tune.lines(entry)

    return Report({"kernels": entries}, lines())


def _compile(task: Task, given: Namespace) -> Report:
    path = given.output or f"{Path(given.file).stem if given.file != '-' else 'program'}.mixr"
    task.program.save(path)
    return Report({"saved": path}, [f"saved as {path}"])


ACTIONS: dict[str, Callable[[Task, Namespace], Report]] = {
    "run": _run,
    "verify": _verify,
    "explain": _explain,
    "perf": _perf,
    "tune": _tune,
    "compile": _compile,
}


@dataclass
class FileReport:
    """Of one file: an entry for each function, and with `--html` a part of the page."""

    functions: list[dict[str, Any]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return find_worst(entry.get("verdict", PASS) for entry in self.functions)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def work(self, given: Namespace, show: Callable[[str], None]) -> None:
        action, runs = given.action, given.action not in ("compile", "explain")
        for task in tasks(
            given, action in ("verify", "explain", "tune"), runs and action != "tune"
        ):
            program, count, lines = task.program, len(task.program.kernels), []
            report = ACTIONS[action](task, given)
            name = functions.name_of(task.subject.function).removesuffix("_reference")
            device = device_of(program).name if runs else None
            heading = f"@{name}: {count} kernel{'s' * (count != 1)} for {program.target}"
            show(heading := heading + f", on {device}" * runs)
            for line in report.lines:
                lines.append(escape_unprintable(line))
                show(f"  {line}")
            facts = {"function": name, "target": program.target, "device": device}
            self.functions.append(facts | report.details)
            if given.html:
                from mixr.tools import report as page

                section = page.section(heading, task.subject, report.details, lines, report.checked)
                self.sections.append(section)

    def add(self, entries: Sequence[dict[str, Any]], sections: Sequence[str]) -> None:
        """Another job's. Each job that shares in a tuning has every function, and some kernels."""
        for ours, theirs in zip(self.functions, entries):
            ours["kernels"] = sorted(ours["kernels"] + theirs["kernels"], key=lambda k: k["number"])
        self.functions += entries[len(self.functions) :]
        self.sections += sections

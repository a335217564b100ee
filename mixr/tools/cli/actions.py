"""Each action of `mixr` is a function from one compiled task to its report."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixr import targets
from mixr.dialects import functions
from mixr.frontend import formats
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.gpu import find_card
from mixr.runtime.program import Program, device_of, executable_of, plan_of
from mixr.runtime.staged.program import StagedProgram, name_device
from mixr.support.errors import Error, escape_unprintable
from mixr.tools.cli.array_files import write_arrays
from mixr.tools.cli.tasks import StagedTask, Task, compile_tasks, save_inputs
from mixr.tools.command import format_count
from mixr.verification.outcomes import PASS, find_worst
from mixr.verification.size_requests import format_sizes

if TYPE_CHECKING:
    from mixr.verification.findings import Findings


@dataclass(frozen=True)
class ActionReport:
    details: dict[str, Any]
    """`--json` prints this. It is complete only once all the lines have been taken."""
    lines: Iterable[str]
    findings: "Findings | None" = None


def _run(task: Task, given: Namespace) -> ActionReport:
    task.subject.require_memory(checked=False)
    return _report_outputs(task.program, task.make_inputs(given, tried=True)[0], given)


def _report_outputs(program: Program, inputs: Sequence[Array], given: Namespace) -> ActionReport:
    saved = save_inputs(program, inputs, given)
    outputs = dict(zip(program.output_names, program(*inputs)))
    if given.outputs:
        tensors = () if isinstance(program, StagedProgram) else plan_of(program).results
        saved += write_arrays(given.outputs, outputs, "output", tensors)
    entries, lines = [], []
    for name, array in outputs.items():
        with np.errstate(all="ignore"):
            first = array.flat[:8].astype(np.float64).tolist()
        entries.append(
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "first": first}
        )
        listed = ", ".join(f"{value:g}" for value in first)
        if array.size > len(first):
            listed += ", ..."
        lines.append(f"{name}: {arrays.describe(array.shape, array.dtype)}: [{listed}]")
    return ActionReport({"outputs": entries}, lines + saved)


def _verify(task: Task, given: Namespace) -> ActionReport:
    from mixr.tools.cli import verify

    report, details, lines = verify.verify(task, given)
    return ActionReport(details, lines, report)


def _explain(task: Task, given: Namespace) -> ActionReport:
    from mixr.tools.cli import explain, explain_sizes

    details = explain.explain(task.subject)
    if task.subject.origin:
        details |= explain_sizes.explain(
            task.subject, [each.subject for each in task.sample_ranges()]
        )
    on_gpu = isinstance(task.subject.target, targets.Gpu)
    return ActionReport(details, explain.format_lines(details, on_gpu, given.ir))


def _perf(task: Task, given: Namespace) -> ActionReport:
    from mixr.tools.cli import perf

    def measure(sized: Task) -> dict[str, Any]:
        sized.subject.require_memory(checked=False)
        report = perf.measure(sized.program, sized.make_inputs(given)[0], given.repeats)
        if formats.is_exported(given.file):
            from mixr.tools.cli import explain

            for kernel, place in zip(report["kernels"], explain.list_kernel_places(sized.subject)):
                kernel["place"] = place
        return report

    report = measure(task)
    lines = perf.format_table(report)
    if len(tasks := task.sample_ranges()) > 1:
        rows = [{"sizes": _name_sizes(x)} | (report if x is task else measure(x)) for x in tasks]
        report, lines = report | {"by_size": rows}, [*lines, *perf.format_sizes_table(rows)]
    return ActionReport(report, lines)


def _name_sizes(task: Task) -> dict[str, int]:
    origin = task.subject.origin
    return origin.name_sizes(task.subject.sizes) if origin else {}


def _tune(task: Task, given: Namespace) -> ActionReport:
    from mixr.tools.cli import tune

    entries: list[dict[str, Any]] = []
    target = executable_of(task.program).target
    if isinstance(target, targets.Gpu) and find_card(target) is None:
        raise Error(f"tuning times kernels, and there is no {target.name} GPU here", given.file)

    def search() -> Iterator[str]:
        for entry in tune.tune(task, given):
            if entry.get("sizes") and (not entries or entries[-1]["sizes"] != entry["sizes"]):
                yield f"at {format_sizes(entry['sizes'])}:"
            entries.append(entry)
            yield from tune.format_lines(entry)

    return ActionReport({"kernels": entries}, search())


def _choose_output(given: Namespace) -> str:
    return given.output or f"{Path(given.file).stem if given.file != '-' else 'program'}.mixr"


def _save(program: Program, given: Namespace) -> ActionReport:
    program.save(path := _choose_output(given))
    return ActionReport({"saved": path}, [f"saved as {path}"])


def _compile(task: Task, given: Namespace) -> ActionReport:
    if not (origin := task.subject.origin):
        return _save(task.program, given)
    from mixr.tools.cli import explain_sizes

    origin.template.program.save(path := _choose_output(given))
    details = explain_sizes.describe_symbols(origin)
    return ActionReport(
        {"saved": path} | details, [*explain_sizes.format_symbols(details), f"saved as {path}"]
    )


ACTIONS: dict[str, Callable[[Task, Namespace], ActionReport]] = {
    "run": _run,
    "verify": _verify,
    "explain": _explain,
    "perf": _perf,
    "tune": _tune,
    "compile": _compile,
}


def _list_facts(
    name: str, program: Program, device: str | None, sizes: dict[str, int], action: str
) -> dict[str, Any]:
    facts = {"function": name, "target": program.target, "device": device}
    return facts | ({"sizes": sizes} if sizes and action in ("run", "explain", "perf") else {})


def state_outcome(action: str, verdict: str) -> dict[str, Any]:
    """Return how a file or a batch ended, for `--json`. Only a check has a verdict."""
    if action == "verify":
        return {"passed": verdict == PASS, "verdict": verdict}
    return {"timed" if action == "perf" else "passed": verdict == PASS}


@dataclass
class FileReport:
    """A file's report has an entry for each function, and with `--html` a section of the page."""

    functions: list[dict[str, Any]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return find_worst(entry.get("verdict", PASS) for entry in self.functions)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def run_action(self, given: Namespace, show: Callable[[str], None]) -> None:
        action, runs = given.action, given.action not in ("compile", "explain")
        every_function = action in ("verify", "explain", "tune")
        for task in compile_tasks(given, every_function, runs and action != "tune"):
            if isinstance(task, StagedTask):
                self._run_in_stages(task, given, show)
            else:
                self._run_task(task, given, show)

    def _run_task(
        self, task: Task, given: Namespace, show: Callable[[str], None], runs: int | None = None
    ) -> ActionReport:
        """Act on one function. If that is a stage, a call may have run it so often."""
        report = ACTIONS[given.action](task, given)
        name = functions.name_of(task.subject.function).removesuffix("_reference")
        device = None if given.action in ("compile", "explain") else device_of(task.program).name
        facts = _list_facts(name, task.program, device, _name_sizes(task), given.action)
        facts |= {} if runs is None else {"runs": runs}
        heading, lines = self._show(facts, task.program, report, show)
        if given.html:
            from mixr.tools import report as page

            subject = report.findings.subject if report.findings else task.subject
            section = page.render_section(heading, subject, report.details, lines, report.findings)
            self.sections.append(section)
        return report

    def _run_in_stages(
        self, task: StagedTask, given: Namespace, show: Callable[[str], None]
    ) -> None:
        """Act on each stage, and then on the whole, whose entry goes before theirs."""
        from mixr.tools.cli import staged

        action, program, first = given.action, task.program, len(self.functions)
        findings: dict[str, Findings] = {}
        for arguments in (
            () if action in ("run", "compile") else staged.list_stage_tasks(task, given)
        ):
            report = self._run_task(arguments[0], arguments[1], show, arguments[2])
            findings |= {self.functions[-1]["function"]: report.findings} if report.findings else {}
        match action:
            case "run":
                report = _report_outputs(program, task.make_inputs(given), given)
            case "compile":
                report = _save(program, given)
            case "verify":
                report = ActionReport(*staged.verify(task, given, findings))
            case "perf":
                report = ActionReport(*staged.time_calls(task, given))
            case "explain":
                report = ActionReport(*staged.explain(task.subject))
            case _:
                return
        device = None if action in ("compile", "explain") else name_device(program)
        facts = _list_facts(task.subject.name, program, device, task.subject.name_sizes(), action)
        heading, lines = self._show(facts, program, report, show)
        self.functions.insert(first, self.functions.pop())
        if given.html:
            from mixr.tools import report as page

            self.sections.insert(
                first, page.render_text(heading, lines, report.details.get("verdict"))
            )

    def _show(
        self,
        facts: dict[str, Any],
        program: Program,
        report: ActionReport,
        show: Callable[[str], None],
    ) -> tuple[str, list[str]]:
        """Show a function's report, and add its entry. Return its heading and its lines."""
        heading = f"@{facts['function']}: {format_count(len(program.kernels), 'kernel')} for {program.target}"
        heading += f", on {facts['device']}" if facts["device"] else ""
        heading += f", at {format_sizes(facts['sizes'])}" if "sizes" in facts else ""
        heading += (
            f", run {format_count(facts['runs'], 'time')} in a call" if "runs" in facts else ""
        )
        show(heading)
        lines: list[str] = []
        for line in report.lines:
            lines.append(escape_unprintable(line))
            show(f"  {line}")
        self.functions.append(facts | report.details)
        return heading, lines

    def merge(self, entries: Sequence[dict[str, Any]], sections: Sequence[str]) -> None:
        """Add another job's report. Each job of a shared tuning has every function, and some kernels."""
        for ours, theirs in zip(self.functions, entries):
            ours["kernels"] = sorted(ours["kernels"] + theirs["kernels"], key=lambda k: k["number"])
        self.functions += entries[len(self.functions) :]
        self.sections += sections

"""mixr: run, verify, explain, time, tune or compile a file in one step."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixr import records, targets
from mixr.dialects import functions
from mixr.errors import Error, printable
from mixr.runtime import arrays
from mixr.runtime.gpu import card_for
from mixr.tools.array_files import write_outputs
from mixr.tools.command import Flags, bounds, command, input_dim, positive, write_output
from mixr.tools.jobs import Job, jobs
from mixr.transforms.precision import PRECISIONS

if TYPE_CHECKING:
    from mixr.checking.findings import Findings


@dataclass(frozen=True)
class Report:
    details: dict[str, Any]
    """What `--json` prints. It is whole only once the lines have been taken."""
    lines: Iterable[str]
    checked: "Findings | None" = None


def _run(job: Job, given: Namespace) -> Report:
    """Run a function, and print or save its results."""
    job.subject.require_memory(checked=False)
    outputs = dict(zip(job.program.output_names, job.program(*job.inputs(given, tried=True)[0])))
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


def _verify(job: Job, given: Namespace) -> Report:
    """Check each function against the float64 reference, and find what is wrong."""
    from mixr.tools import verify

    report, details, lines = verify.verify(job, given)
    return Report(details, lines, report)


def _explain(job: Job, given: Namespace) -> Report:
    """Show each kernel's ops, tiles and limits, and the IR after each pass."""
    from mixr.tools import explain

    details = explain.explain(job.subject)
    on_gpu = isinstance(job.subject.target, targets.Gpu)
    return Report(details, explain.lines(details, on_gpu, given.ir))


def _perf(job: Job, given: Namespace) -> Report:
    """Time each kernel of a function."""
    from mixr.tools import perf

    job.subject.require_memory(checked=False)
    report = perf.measure(job.program, job.inputs(given)[0], given.repeats)
    return Report(report, perf.table(report))


def _tune(job: Job, given: Namespace) -> Report:
    """Search each kernel's schedules, and keep the winners for later compiles."""
    from mixr.tools import tune

    entries: list[dict[str, Any]] = []
    path, target = records.default_path(), job.program._executable.target
    if isinstance(target, targets.Gpu) and card_for(target) is None:
        raise Error(f"tuning times kernels, and there is no {target.name} GPU here", given.file)

    def lines() -> Iterator[str]:
        for entry in tune.tune(job, given):
            entries.append(entry)
            yield from tune.lines(entry)
        yield f"the winners are in {path}"

    return Report({"tuning": str(path), "kernels": entries}, lines())


def _compile(job: Job, given: Namespace) -> Report:
    """Save a program that later runs without compiling."""
    path = given.output or f"{Path(given.file).stem if given.file != '-' else 'program'}.mixr"
    job.program.save(path)
    return Report({"saved": path}, [f"saved as {path}"])


ACTIONS: dict[str, Callable[[Job, Namespace], Report]] = {
    "run": _run,
    "verify": _verify,
    "explain": _explain,
    "perf": _perf,
    "tune": _tune,
    "compile": _compile,
}


def _flags(action: str) -> Flags:
    flags = Flags(f"mixr {action}", ACTIONS[action].__doc__ or "")
    flags.add_argument(
        "files",
        nargs="+" if action == "tune" else 1,
        metavar="file",
        help="an .mlir, .onnx or saved .mixr file, or - for MLIR on standard input",
    )
    flags.value(
        "target arch",
        f"auto (the default), cpu, cuda, hip, or {', '.join([*targets.GPUS, *targets.CPUS])}",
        dest="target",
    )
    flags.value("function fut", "the function, where the file has several", dest="function")
    flags.value(
        "inputs",
        "an .npz, .npy files in order, or a test_data_set folder; the rest are random",
        action="append",
        default=[],
    )
    for value in 0, 1:
        flags.value(
            f"fill{value}",
            f"set this input to all {value}",
            action="append",
            default=[],
            metavar="NAME",
        )
    flags.value(
        "input-dim", "fix a shape, as in x=1x3x224x224", type=input_dim, action="append", default=[]
    )
    flags.value("precision", "of f32 dots and convolutions", choices=list(PRECISIONS))
    for name in PRECISIONS:
        flags.switch(name, f"the same as --precision {name}")
    flags.value("seed", "of the random inputs (default 0)", type=int, default=0)
    flags.value("perf-config perf_config", "pin a schedule", dest="perf_config", metavar="TEXT")
    flags.value(
        "tuning", "the tuning file (default: $MIXR_TUNING, else in the cache)", metavar="FILE"
    )
    if action == "tune":
        flags.value(
            "candidates", "the most to try for a kernel (default 48)", type=positive, default=48
        )
        flags.value(
            "timeout", "seconds to compile or to run one (default 60)", type=positive, default=60
        )
        flags.value("jobs", "compilers at once (default: the cores, up to 8)", type=positive)
        flags.switch("again", "search even for kernels that have a winner")
    else:
        flags.switch("simulate", "use the simulator even where the GPU is present")
    flags.switch("json", "print only JSON")
    if action in ("verify", "explain", "perf"):
        flags.value(
            "html", "also write a page with the graph, the stages and plots", metavar="PATH"
        )
    if action == "verify":
        _verify_flags(flags)
    if action == "explain":
        flags.switch("ir", "print all of the IR after each pass, not just its start")
    if action == "run":
        flags.value("outputs", "save the results in this .npz, .npy or folder", metavar="PATH")
    if action == "compile":
        flags.value("o output", "the file to write (default: the name with .mixr)", dest="output")
    if action == "perf":
        flags.value(
            "repeats", "timings to take the median of (default 20)", type=positive, default=20
        )
    return flags


def _verify_flags(flags: Flags) -> None:
    for name, meaning in [
        ("atol", "an element may be off by this, plus its part of --rtol"),
        ("rtol", "an element may be off by this share of its reference, plus --atol"),
        ("rms", "the error's RMS may be this share of the reference's"),
    ]:
        help = f"{meaning}; for one chip, as in 1e-3,gfx1100=4e-3 (default: derived)"
        flags.value(name, help, type=bounds, action="append", default=[], metavar="BOUND")
    lists: dict[str, Any] = {"action": "append", "default": []}
    flags.value(
        "expected", "your own results to check too, as --inputs takes them", metavar="PATH", **lists
    )
    flags.value("against", "a second opinion: onnxruntime, or a target", metavar="WHO", **lists)
    flags.value(
        "reduce", "cut a failure to this small module, with an .npz beside it", metavar="OUT.mlir"
    )
    flags.set_defaults(reduced=False)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@command("mixr")
def main(arguments: list[str]) -> int:
    summary = " ".join(f"{name}: {action.__doc__}" for name, action in ACTIONS.items())
    top = Flags("mixr", f"Compile an MLIR file or an ONNX model and use it. {summary}")
    top.add_argument("action", choices=list(ACTIONS), help="each has its own --help")
    action = top.parse(arguments[:1]).action
    given = _flags(action).parse(arguments[1:])
    if given.seed < 0:
        raise Error(f"--seed must not be negative, but is {given.seed}")
    asked = {name for name in PRECISIONS if getattr(given, name) or name == given.precision}
    if len(asked) > 1:
        raise Error(f"give one precision, not {' and '.join(sorted(asked))}")
    given.precision = next(iter(asked), None)

    if action == "verify":
        from mixr.tools.verify import refuse_bad_flags

        refuse_bad_flags(given)
    if given.tuning and action != "tune" and not os.path.isfile(given.tuning):
        raise Error("there is no such tuning file", given.tuning)

    with records.using(given.tuning):
        if action == "tune":  # A file that cannot be used is refused before any work.
            from mixr.tools.tune import tuning_file

            tuning_file()
        files = [_report(action, Namespace(**vars(given), file=file)) for file in given.files]
    if given.json:
        print(json.dumps(_finite({"files": files} if action == "tune" else files[0]), indent=2))
    return 0 if all(file.get("passed", True) for file in files) else 1


def _report(action: str, given: Namespace) -> dict[str, Any]:
    reports, sections, runs = [], [], action not in ("compile", "explain")
    html = getattr(given, "html", None)
    for job in jobs(given, action in ("verify", "explain", "tune"), runs and action != "tune"):
        program, count, shown = job.program, len(job.program.kernels), []
        report = ACTIONS[action](job, given)
        name = functions.name_of(job.subject.function).removesuffix("_reference")
        device = program._device.name if runs else None
        heading = (
            f"@{name}: {count} kernel{'s' * (count != 1)} for {program.target}"
            + f", on {device}" * runs
        )
        for line in chain([heading], (f"  {line}" for line in report.lines)):
            shown.append(printable(line))
            if not given.json:
                print(shown[-1], flush=True)
        reports.append(
            {"function": name, "target": program.target, "device": device} | report.details
        )
        if html:
            from mixr.tools import page

            lines = [line[2:] for line in shown[1:]]
            sections.append(
                page.section(heading, job.subject, report.details, lines, report.checked)
            )
    if html:
        from mixr.tools import page

        write_output(html, page.document(f"mixr {action} {given.file}", sections))
    verdict = {"passed": all(r["passed"] for r in reports)} if action == "verify" else {}
    return {"file": given.file, **verdict, "functions": reports}

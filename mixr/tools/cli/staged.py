"""The actions of `mixr` on a program with control flow: the usual one on each stage, and one on the whole."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import format_size
from mixr.runtime.staged.driver import Body, Branch, Call, Loop, ReadSizes, list_bodies
from mixr.runtime.staged.program import driver_of, list_stages, trace_stages
from mixr.support.errors import Error
from mixr.tools.cli.array_files import read_arrays
from mixr.tools.cli.tasks import StagedTask, Task, save_inputs
from mixr.verification.cross_check import ONNXRUNTIME
from mixr.verification.findings import Findings
from mixr.verification.staged_checks import StagedFindings, check_whole
from mixr.verification.staged_subject import StagedSubject

Report = tuple[dict[str, Any], list[str]]
"""A report has the details for --json, and the lines."""


def list_stage_tasks(
    task: StagedTask, given: Namespace
) -> Iterator[tuple[Task, Namespace, int | None]]:
    """Yield each stage's task, its flags, and how often it ran in a call, if there was one.

    A stage gets the inputs that a call gave it, where the flags give inputs or it is to be timed.
    """
    is_traced = given.action == "perf" or (
        given.action != "explain" and task.collect_given_inputs(given)
    )
    trace = trace_stages(task.program, task.make_inputs(given)) if is_traced else None
    if given.save_reference:
        raise Error("a function with control flow has no one reference to save", given.file)
    flags = Namespace(**vars(given) | {"fill0": [], "fill1": [], "expected": []})
    flags.save_inputs = None
    if given.action == "verify":
        flags.against = [name for name in given.against if name != ONNXRUNTIME]
    for number, stage in enumerate(task.subject.list_stages(trace)):
        inputs = {name: (array, given.file) for name, array in stage.inputs.items()}
        yield Task(stage.subject, inputs, task.number + number), flags, stage.runs
        given.reduced = getattr(flags, "reduced", False)


def verify(task: StagedTask, given: Namespace, stages: dict[str, Findings]) -> Report:
    from mixr.tools.cli.verify import read_tolerances

    subject, findings, expected = task.subject, StagedFindings(stages), dict[str, Array]()
    if given.expected:
        dtypes = {tensor.name: tensor.dtype for tensor in driver_of(task.program).results}
        expected = {
            name: x for name, (x, _) in read_arrays(given.expected, dtypes, "output").items()
        }
    is_given = len(task.collect_given_inputs(given)) == len(subject.arguments)
    peers = expected or None, given.against
    saved = save_inputs(task.program, inputs := task.make_inputs(given), given)
    check_whole(findings, subject, inputs, is_given, read_tolerances(given), *peers)
    return findings.describe_whole(), [*findings.format_whole(), *saved]


def time_calls(task: StagedTask, given: Namespace) -> Report:
    inputs, seconds = task.make_inputs(given), list[float]()
    for _ in range(given.repeats + 1):
        start = time.perf_counter()
        task.program(*inputs)
        seconds.append(time.perf_counter() - start)
    microseconds = 1e6 * statistics.median(seconds[1:])
    line = f"a call takes {microseconds:.1f} us, with the host's work and any copies to and from a card"
    return {"microseconds": microseconds}, [line]


def explain(subject: StagedSubject) -> Report:
    """List the steps of the driver."""
    stages = list_stages(subject.program)

    def format_body(body: Body, indent: str) -> Iterator[str]:
        for step in body.steps:
            match step:
                case Call():
                    yield f"{indent}run @{stages[step.stage].name}"
                case ReadSizes():
                    listed = ", ".join(map(format_size, step.sizes))
                    yield f"{indent}wait, and read {listed} from data: {step.location}"
                case Branch():
                    yield f"{indent}wait, and branch: {step.location}"
                case Loop():
                    ends = [f"{format_size(n)} times" for n in step.limit]
                    ends += ["while its condition holds"] * step.conditional
                    yield f"{indent}repeat {', '.join(ends)}: {step.location}"
            for number, inner in enumerate(list_bodies(step)):
                yield from [f"{indent}else"] * number
                yield from format_body(inner, indent + "  ")

    lines = [*format_body(driver_of(subject.program).body, "")]
    return {"driver": lines}, lines

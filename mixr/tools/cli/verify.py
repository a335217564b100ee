"""`mixr verify` runs the checks that its flags ask for, and can write a reduced failing module."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixr.compiler.api import resolve_target
from mixr.dialects import functions, signature
from mixr.dialects.migraphx import TensorOp
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.program import plan_of
from mixr.support.errors import Error, escape_unprintable
from mixr.tools.cli.array_files import read_arrays, write_arrays
from mixr.tools.cli.tasks import Task, save_inputs
from mixr.tools.command import format_count, write_output
from mixr.verification import reducer
from mixr.verification.checks import run_checks
from mixr.verification.cross_check import ONNXRUNTIME
from mixr.verification.findings import Findings
from mixr.verification.size_sweep import check_sizes
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_tolerances import NAMES, UserTolerances


def read_tolerances(given: Namespace) -> UserTolerances:
    return UserTolerances(
        **{name: dict(pair for pairs in getattr(given, name) for pair in pairs) for name in NAMES}
    )


def refuse_bad_flags(given: Namespace) -> None:
    read_tolerances(given)
    for name in set(given.against) - {ONNXRUNTIME}:
        resolve_target(name)
    if given.reduce and Path(given.reduce).suffix.lower() != ".mlir":
        raise Error("--reduce names an .mlir file to write", given.reduce)


def verify(task: Task, given: Namespace) -> tuple[Findings, dict[str, Any], list[str]]:
    saved: list[str] = []

    def check(subject: ProgramUnderTest, is_first: bool) -> Findings:
        subject.require_memory(checked=True)
        inputs, scaling = task.at(subject).make_inputs(given, tried=True)
        saved.extend(_save_arrays(subject, inputs, given) if is_first else ())
        return _check(task.at(subject), inputs, scaling, given, is_first)

    keeps_sizes = bool(given.expected or given.save_inputs or given.save_reference)
    report = check_sizes(task.subject, check, keeps_sizes)
    details, lines = report.as_dict(), [*report.format_lines(), *saved]
    if given.reduce and not given.reduced:  # The file holds the first failure.
        details["reduced"] = reduced = _reduce(report, given)
        lines += _format_reduction(report, reduced)
        given.reduced = bool(reduced)
    return report, details, lines


def _save_arrays(subject: ProgramUnderTest, inputs: list[Array], given: Namespace) -> list[str]:
    """Write the first inputs and their reference results, and return the lines that describe them."""
    lines, tensors = save_inputs(subject.program, inputs, given), plan_of(subject.program).results
    if given.save_reference:
        pairs = zip(tensors, subject.make_run(inputs).full_references)
        results = {tensor.name: x.view(tensor.dtype.numpy) for tensor, x in pairs}
        lines += write_arrays(given.save_reference, results, "output", tensors)
    return lines


def _check(
    task: Task, inputs: list[Array], scaling: str, given: Namespace, is_first: bool
) -> Findings:
    """Check a task at its sizes. Only the first of them meet your own results and other runtimes."""
    subject = task.subject
    expected, against = None, given.against if is_first else ()
    if given.expected and is_first:
        dtypes = {tensor.name: tensor.dtype for tensor in plan_of(subject.program).results}
        expected = {
            name: x for name, (x, _) in read_arrays(given.expected, dtypes, "output").items()
        }
    draws = subject.make_draws(task.collect_given_inputs(given), given.seed)
    report = run_checks(
        subject, inputs, read_tolerances(given), expected, against, [scaling], draws, not is_first
    )
    random = [name for name in subject.program.input_names if not task.is_given(name, given)]
    if random and report.expected and not report.expected.is_within_bounds and not report.order:
        report.notes.append(
            f"{random[0]} is random here; give the inputs of your results with --inputs"
        )
    return report


def _has_failure(report: Findings) -> bool:
    is_wrong = not report.program_check.is_within_bounds or report.wrong_kernel is not None
    return is_wrong or bool(report.precision_overflows)


def _reduce(report: Findings, given: Namespace) -> dict[str, Any] | None:
    subject, path = report.subject, Path(given.reduce)
    if not _has_failure(report):
        return None
    if report.precision_overflows:
        case = reducer.reduce_overflow(subject, report.run)
    else:
        case = reducer.reduce_failure(subject, report.run, report.wrong_kernel)
    if not case:
        return None
    arrays, function = path.with_suffix(".npz"), functions.outer_functions(case.module)[0]
    command = ["mixr", "verify", str(path), "--inputs", str(arrays)]
    command += "--target", subject.target.name
    if subject.simulates:
        command.append("--simulate")
    if subject.pin:
        command += "--perf-config", subject.pin
    if report.precision_overflows and subject.precision:
        command += "--precision", str(subject.precision)
    if given.tuning:
        command += "--tuning", given.tuning
    for plugin in given.load:
        command += "--load", plugin
    line = shlex.join(command) + case.run.tolerances.format_flags(subject.target.name)
    write_arrays(
        str(arrays), dict(zip(signature.input_names(function), case.run.arguments)), "input"
    )
    write_output(str(path), f"// {escape_unprintable(line)}\n{mlir.text_of(case.module)}")
    count = sum(isinstance(op, TensorOp) for op in case.run.function.body.ops)
    return {"module": str(path), "inputs": str(arrays), "ops": count, "command": line}


def _format_reduction(report: Findings, reduced: dict[str, Any] | None) -> Iterator[str]:
    if reduced:
        count = format_count(reduced["ops"], "op")
        files = f"{reduced['module']}, with its inputs in {reduced['inputs']}"
        yield f"reduced to {count} in {files}. To repeat it:"
        yield f"  {reduced['command']}"
    elif not _has_failure(report):
        yield "nothing was reduced, since mixr's results match the reference"
    elif report.sizes:
        yield "nothing was reduced, since the failure does not come back in kernels for only these sizes"
    else:
        yield "nothing was reduced, since the failure does not come back when a part is compiled anew"

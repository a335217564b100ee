"""This module holds `mixr.verify`, the Python entry to verification."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from mixr import plugins
from mixr.compiler import api as compiler
from mixr.dialects import functions, products
from mixr.frontend import formats
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.gpu import needs_simulation
from mixr.runtime.program import Program, plan_of, specialize
from mixr.runtime.staged.program import driver_of, find_stages, trace_stages
from mixr.support.errors import Error, escape_unprintable, report_resource_errors
from mixr.targets import Target
from mixr.transforms.graph.precision import QUANTIZED, Precision, check_budget, check_request
from mixr.transforms.pipeline_parser import Passes, resolve_passes
from mixr.verification import subjects
from mixr.verification.checks import run_checks
from mixr.verification.compiled_subjects import open_program
from mixr.verification.cross_check import ONNXRUNTIME
from mixr.verification.findings import Findings
from mixr.verification.outcomes import FAIL
from mixr.verification.size_requests import SizeRequest
from mixr.verification.size_sweep import check_sizes
from mixr.verification.staged_checks import StagedFindings, check_whole
from mixr.verification.staged_subject import StagedSubject, Subject
from mixr.verification.subjects import CompileSettings
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_kernel import UserKernel
from mixr.verification.user_tolerances import ToleranceSetting, UserTolerances

Arrays = Mapping[str, Any] | Sequence[Any] | None


class Report:
    """A report has the verdict of `mixr.verify`, and prints as the command does. See docs/verifying.md."""

    def __init__(self, findings: Findings | StagedFindings):
        self._findings, self.passed, self.verdict = findings, findings.passed, findings.verdict

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, self._findings.format_lines()))

    @property
    def inputs(self) -> dict[str, Array]:
        """The report is about these inputs: those that failed, or else the first."""
        found = self._require_one_run()
        pairs = zip(plan_of(found.subject.program).arguments, found.run.arguments)
        return {tensor.name: x.view(tensor.dtype.numpy) for tensor, x in pairs}

    @property
    def reference(self) -> dict[str, Array]:
        """The reference gives these results for `inputs`."""
        found = self._require_one_run()
        pairs = zip(plan_of(found.subject.program).results, found.run.full_references)
        return {tensor.name: x.view(tensor.dtype.numpy) for tensor, x in pairs}

    def _require_one_run(self) -> Findings:
        if isinstance(self._findings, StagedFindings):
            raise Error("a function with control flow is checked in stages, each on its own inputs")
        return self._findings

    def as_dict(self) -> dict[str, Any]:
        """Return what `mixr verify --json` prints for one function."""
        return self._findings.as_dict()


@report_resource_errors()
@plugins.report_errors()
def verify(
    source: Any,
    inputs: Arrays = None,
    *,
    target: str = "auto",
    function: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str | None = None,
    simulate: bool = False,
    seed: int = 0,
    atol: ToleranceSetting = None,
    rtol: ToleranceSetting = None,
    rms: ToleranceSetting = None,
    expected: Arrays = None,
    against: str | Sequence[str] = (),
    keep: Iterable[str] = (),
    passes: Passes = (),
    dims: Mapping[str, int | Sequence[int]] | None = None,
    kernel: Callable[..., Any] | None = None,
    kernel_device: Any = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
) -> Report:
    """Check a source, a compiled program or your own `kernel` against the reference.

    See docs/verifying.md.
    """
    if kernel is None and kernel_device is not None:
        raise Error("kernel_device says where a kernel's tensors are, so it needs kernel=")
    own = None if kernel is None else UserKernel(kernel, kernel_device)
    tolerances = UserTolerances(atol=atol, rtol=rtol, rms=rms)
    keep = check_request(precision, keep)
    check_budget(precision, calibration is not None, max_error)
    if precision in QUANTIZED and formats.is_torch_module(source):
        raise Error(f"to verify a module in {precision}, give torch.export.export(module, inputs)")
    user_passes = resolve_passes(passes)
    if not isinstance(seed, int) or seed < 0:
        raise Error(f"seed must be an integer that is not negative, but is {seed!r}")
    request = _read_request(dims)

    def make_settings(chip: Target, graph: Any = source) -> CompileSettings:
        fitted: Precision | None = precision
        if precision in QUANTIZED:
            from mixr.compiler.quantizing import find_recipe, read_calibration

            compile_with = compiler.defer_compile(graph, keep, user_passes)
            calls = read_calibration(calibration)
            fitted = find_recipe(precision, chip, compile_with, calls, max_error).recipe
        # A user's kernel takes only the numerics of the target, so that chip need not be here.
        is_simulated = simulate or (own is not None and needs_simulation(chip))
        return CompileSettings(chip, is_simulated, fitted, user_passes)

    if isinstance(source, Program):
        if (target, function, shapes, precision, simulate) != ("auto", None, None, None, False):
            raise Error("a program is compiled already, so it takes no target, shapes or precision")
        if user_passes:
            raise Error("a program is compiled already, so no pass can run on it")
        given = _name_arrays(inputs, source.input_names, "input")
        if staged := find_stages(
            specialize(source, [*map(given.get, source.input_names)])
            if len(given) == len(source.input_names)
            else source
        ):
            subject = StagedSubject.of(staged, _add_shapes(request, given))
        else:
            subject = open_program(source, _add_shapes(request, given), given)
    elif formats.is_exported(source) or formats.is_torch_module(source):
        settings = make_settings(compiler.resolve_target(target))
        subject, inputs = _compile_exported(source, inputs, shapes or {}, keep, settings, request)
    elif formats.is_model(source):
        settings = make_settings(compiler.resolve_target(target))
        subject = _compile_model(source, inputs, shapes or {}, keep, settings, request)
    else:
        module = compiler.read_source(source)
        products.keep_in_module(module, keep)
        chosen = functions.select(module, function)
        settings = make_settings(compiler.choose_target(chosen, target), chosen)
        given = _name_arrays(inputs, [*subjects.read_input_shapes(chosen)], "input")
        subject = subjects.compile_graph(
            chosen, settings, _add_shapes(request, given), shapes or {}
        )

    program = subject.program
    given = _name_arrays(inputs, program.input_names, "input")
    results = None if expected is None else _name_arrays(expected, program.output_names, "result")
    others = [against] if isinstance(against, str) else against
    if not isinstance(subject, StagedSubject):
        return Report(_check(subject, given, seed, tolerances, results, others, own))
    values, findings = subject.complete_inputs(given, seed), StagedFindings()
    if own and results is not None:
        raise Error("a function with control flow takes kernel= or expected=, and not both")
    if own:
        flat = [(arrays.to_flat(x, tensor), tensor) for x, tensor in zip(values, subject.arguments)]
        results = own.call(flat, driver_of(subject.program).results)
        stray_writes, findings.notes = own.take_remarks()
        entry = {"name": "its memory", "peer": "what it was given", "verdict": FAIL}
        findings.comparisons += (entry | {"summary": text} for text in stray_writes)
    targets = [name for name in others if name != ONNXRUNTIME]
    for stage in subject.list_stages(trace_stages(program, values) if given else None):
        findings.stages[stage.name] = _check(
            stage.subject, stage.inputs, seed, tolerances, None, targets
        )
    check_whole(findings, subject, values, len(given) == len(values), tolerances, results, others)
    return Report(findings)


def _check(
    subject: ProgramUnderTest,
    given: Mapping[str, Array],
    seed: int,
    tolerances: UserTolerances,
    results: Mapping[str, Array] | None,
    others: Sequence[str],
    kernel: UserKernel | None = None,
) -> Findings:
    for tensor in plan_of(subject.program).arguments:
        if tensor.name in given:
            arrays.to_flat(given[tensor.name], tensor)  # This refuses a wrong shape or type.

    def check(sized: ProgramUnderTest, is_first: bool) -> Findings:
        sized.require_memory(checked=True)
        values, note = sized.complete_inputs(given, seed, tried=True)
        draws = sized.make_draws(given, seed)
        peers = (results, others) if is_first else (None, ())
        return run_checks(sized, values, tolerances, *peers, [note], draws, not is_first, kernel)

    findings = check_sizes(subject, check, keeps_sizes=results is not None)
    if kernel and findings.sizes:
        findings.sizes = replace(findings.sizes, is_foreign=True, variant_count=0, unreached=[])
    return findings


def _read_request(dims: Mapping[str, Any] | None) -> SizeRequest:
    """Tell the axes that have one length from those that have a range."""
    if dims is not None and not isinstance(dims, Mapping):
        raise Error("dims must be a dict of ranges or lengths by the name of an axis")
    lengths = {name: int(n) for name, n in (dims or {}).items() if isinstance(n, Integral)}
    return SizeRequest(
        {name: x for name, x in (dims or {}).items() if name not in lengths}, lengths
    )


def _add_shapes(request: SizeRequest, given: Mapping[str, Array]) -> SizeRequest:
    return replace(request, shapes={name: x.shape for name, x in given.items()})


def _name_arrays(given: Arrays, names: Sequence[str], role: str) -> dict[str, Array]:
    """Return a user's list or dict of arrays as a dict by name, and refuse an unknown name."""
    if isinstance(given, list | tuple) and len(given) == len(names):
        given = dict(zip(names, given))
    if given is not None and not isinstance(given, Mapping):
        raise Error(f"give the {role}s as a dict by name, or as a list of all {len(names)}")
    for name in given or ():
        if name not in names:
            raise Error(
                f"there is no {role} '{name}'; the {role}s are {', '.join(names) or 'none'}"
            )
    return {name: arrays.as_host_array(x, f"{role} '{name}'") for name, x in (given or {}).items()}


def _compile_model(
    source: Any,
    inputs: Arrays,
    shapes: Mapping[str, Sequence[int]],
    keep: Sequence[str],
    settings: CompileSettings,
    request: SizeRequest,
) -> Subject:
    from mixr.frontend.onnx import Model
    from mixr.verification.model_subjects import ModelImporter

    model = Model(source)
    given = _name_arrays(inputs, [each.name for each in model.inputs], "input")
    for each in model.inputs:
        if each.shape is None and each.name not in {*given, *shapes}:
            raise Error(
                f"the shape of '{each.name}' is open: give that input, or shapes=", model.name
            )

    def value_of(name: str, _: Sequence[int]) -> Array:
        if name not in given:
            raise Error(f"the values of '{name}' decide a shape; give them", model.name)
        return given[name]

    return ModelImporter(model, _add_shapes(request, given), shapes, value_of, keep).compile(
        settings
    )


def _compile_exported(
    source: Any,
    inputs: Arrays,
    shapes: Mapping[str, Sequence[int]],
    keep: Sequence[str],
    settings: CompileSettings,
    request: SizeRequest,
) -> tuple[Subject, dict[str, Array]]:
    """Return the subject of a module or an exported program, and the given inputs by name."""
    model = formats.read_exported(source) if formats.is_exported(source) else None
    from mixr.verification.exported_subjects import ExportedImporter, export_module

    if model:
        given = _name_arrays(inputs, [*model.graph.inputs], "input")
    else:
        model, given = export_module(source, inputs)
    return ExportedImporter(model, _add_shapes(request, given), shapes, keep).compile(
        settings
    ), given

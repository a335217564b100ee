"""This module holds `mixr.verify`, the Python entry to verification."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.passes import ModulePass

from mixr import plugins
from mixr.compiler import api as compiler
from mixr.compiler.lowering import apply_user_passes
from mixr.dialects import functions, products
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, latest_specialization, plan_of, specialize
from mixr.support.errors import Error, escape_unprintable, report_resource_errors
from mixr.transforms.graph.precision import check_request
from mixr.transforms.pipeline_parser import Passes, resolve_passes
from mixr.verification.checks import run_checks
from mixr.verification.findings import Findings
from mixr.verification.under_test import ProgramUnderTest
from mixr.verification.user_tolerances import ToleranceSetting, UserTolerances

Arrays = Mapping[str, Any] | Sequence[Any] | None


class Report:
    """A report has the verdict of `mixr.verify`, and prints as the command does. See docs/verifying.md."""

    def __init__(self, findings: Findings):
        self._findings, self.passed, self.verdict = findings, findings.passed, findings.verdict

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, self._findings.format_lines()))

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
) -> Report:
    """Check a source, or a compiled program, against the reference. See docs/verifying.md."""
    tolerances = UserTolerances(atol=atol, rtol=rtol, rms=rms)
    keep = check_request(precision, keep)
    user_passes = resolve_passes(passes)
    if not isinstance(seed, int) or seed < 0:
        raise Error(f"seed must be an integer that is not negative, but is {seed!r}")
    if isinstance(source, Program):
        if (target, function, shapes, precision, simulate) != ("auto", None, None, None, False):
            raise Error("a program is compiled already, so it takes no target, shapes or precision")
        if user_passes:
            raise Error("a program is compiled already, so no pass can run on it")
        given = _name_arrays(inputs, source.input_names, "input")
        if len(given) == len(source.input_names):
            source = specialize(source, [given[name] for name in source.input_names])
        subject = ProgramUnderTest.from_program(latest_specialization(source))
    elif compiler.is_model(source):
        subject = _compile_model(
            source, inputs, shapes or {}, target, simulate, precision, keep, user_passes
        )
    else:
        module = compiler.read_source(source)
        products.keep_in_module(module, keep)
        chosen = functions.select(module, function)
        compiler.check_shapes(chosen, shapes or {})
        chip = compiler.choose_target(chosen, target)
        chosen = apply_user_passes(chosen, user_passes, chip)
        subject = ProgramUnderTest.compile(chosen, chip, simulate, precision=precision)

    program = subject.program
    given = _name_arrays(inputs, program.input_names, "input")
    for tensor in plan_of(program).arguments:
        if tensor.name in given:
            arrays.to_flat(given[tensor.name], tensor)  # This refuses a wrong shape or type.
    subject.require_memory(checked=True)
    values, scaling_note = subject.complete_inputs(given, seed, tried=True)
    results = None if expected is None else _name_arrays(expected, program.output_names, "result")
    others = [against] if isinstance(against, str) else against
    draws = subject.make_draws(given, seed)
    return Report(run_checks(subject, values, tolerances, results, others, [scaling_note], draws))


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
    target: str,
    simulate: bool,
    precision: str | None,
    keep: Sequence[str],
    passes: Sequence[ModulePass],
) -> ProgramUnderTest:
    from mixr.frontend.onnx import Model
    from mixr.frontend.onnx.default_shapes import has_defaults, import_with_default_shapes

    model = Model(source)
    given = _name_arrays(inputs, [each.name for each in model.inputs], "input")
    known = model.resolve({name: x.shape for name, x in given.items()} | dict(shapes))
    missing = [each.name for each in model.inputs if each.name not in known]
    if missing and not has_defaults(model, known):
        raise Error(f"the shape of '{missing[0]}' is open: give that input, or shapes=", model.name)

    def value_of(name: str, _: Sequence[int]) -> Array:
        if name not in given:
            raise Error(f"the values of '{name}' decide a shape; give them", model.name)
        return given[name]

    function, weights = import_with_default_shapes(model, known, value_of, keep)
    chip = compiler.resolve_target(target)
    function = apply_user_passes(function, passes, chip)
    return ProgramUnderTest.compile(function, chip, simulate, weights, model, precision)

"""A cross-check (`--against`) runs the same inputs through onnxruntime, or on another target."""

from collections.abc import Mapping, Sequence
from typing import Any

from mixr import targets
from mixr.compiler.api import resolve_target
from mixr.compiler.lowering import compile_function
from mixr.frontend import formats
from mixr.reference.compare import Verdict
from mixr.runtime.gpu import needs_simulation
from mixr.runtime.program import executable_of, plan_of
from mixr.support.errors import Error
from mixr.verification.reference_run import ReferenceRun, foreign_numerics
from mixr.verification.under_test import ProgramUnderTest

ONNXRUNTIME = "onnxruntime"


def cross_check(
    subject: ProgramUnderTest, run: ReferenceRun, name: str
) -> tuple[str, list[Verdict]]:
    """Judge another runtime against the reference. Return its label, and a verdict on each result."""
    if name == ONNXRUNTIME:
        # It computes in f32, so the bounds of a lower precision would be far too wide for it.
        if subject.unrounded and not run.tolerances.values_for(subject.target.name):
            run = make_full_precision_run(subject, run)
        results = _compute_onnxruntime_results(subject, run)
        numerics = foreign_numerics(ONNXRUNTIME, targets.host())
        return ONNXRUNTIME, run.judge(results, numerics, subject.target.name)
    target = resolve_target(name)
    simulate = needs_simulation(target)
    weights = executable_of(subject.program).weights
    program = compile_function(run.function, target, simulate, weights)
    label = f"{target.name} (simulated)" if simulate else target.name
    return label, run.check(program)


def make_full_precision_run(subject: ProgramUnderTest, run: ReferenceRun) -> ReferenceRun:
    """Return a run of the same inputs on the graph before any lower precision, with derived bounds."""
    if not subject.unrounded:
        return ReferenceRun(run.function, run.flat_arguments)
    function, weights = subject.unrounded
    return ReferenceRun(
        function, [*run.flat_arguments[: len(subject.program.input_names)], *weights]
    )


def _compute_onnxruntime_results(subject: ProgramUnderTest, run: ReferenceRun) -> list[Any]:
    if not formats.is_onnx_model(subject.model):
        raise Error("onnxruntime runs only .onnx files; name a target for a second opinion")
    tensors = plan_of(subject.program).arguments
    inputs = {t.name: x.view(t.dtype.numpy).copy() for t, x in zip(tensors, run.arguments)}
    try:
        results = run_in_onnxruntime(subject.model.serialized, subject.program.output_names, inputs)
    except Error as error:
        raise error.at(subject.model.name) from None
    return [x.view(reference.dtype) for x, reference in zip(results, run.references)]


def run_in_onnxruntime(
    model: str | bytes, outputs: Sequence[str], inputs: Mapping[str, Any]
) -> list[Any]:
    """Run a model in onnxruntime just as it is written."""
    try:
        import onnxruntime
    except ImportError:
        raise Error("a second opinion from onnxruntime needs it: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Its rewrites change results: one quantizes the activations of a dequantized weight's product.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, its quicker products of 8-bit integers saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return list(session.run(outputs, inputs))
    except Exception as error:  # It raises its own kinds from C++.
        raise Error(f"onnxruntime cannot run this model: {str(error)[:300]}") from None

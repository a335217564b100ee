"""A second opinion: the same inputs through onnxruntime, or through another target."""

from collections.abc import Mapping, Sequence
from typing import Any

from mixr import targets
from mixr.compiler.api import resolve_target
from mixr.compiler.lowering import compile_function
from mixr.reference.compare import Verdict
from mixr.runtime.gpu import needs_simulation
from mixr.runtime.program import executable_of, plan_of
from mixr.support.errors import Error
from mixr.verification.reference_run import ReferenceRun, foreign_numerics
from mixr.verification.under_test import ProgramUnderTest

ONNXRUNTIME = "onnxruntime"


def cross_check(
    subject: ProgramUnderTest, trial: ReferenceRun, name: str
) -> tuple[str, list[Verdict]]:
    """Who gave it and where, and its verdicts. It too is judged against the reference."""
    if name == ONNXRUNTIME:
        # It computes in f32, so the bounds of a lower precision would be far too wide for it.
        if subject.unrounded and not trial.tolerances.values_for(subject.target.name):
            trial = make_full_precision_run(subject, trial)
        return ONNXRUNTIME, trial.judge(
            _from_peer(subject, trial),
            foreign_numerics(ONNXRUNTIME, targets.host()),
            subject.target.name,
        )
    target = resolve_target(name)
    absent = needs_simulation(target)
    program = compile_function(
        trial.function, target, absent, executable_of(subject.program).weights
    )
    return target.name + " (simulated)" * absent, trial.check(program)


def make_full_precision_run(subject: ProgramUnderTest, trial: ReferenceRun) -> ReferenceRun:
    """Give the same inputs to the graph as it was before any lower precision, with derived bounds."""
    if not subject.unrounded:
        return ReferenceRun(trial.function, trial.flat_arguments)
    function, weights = subject.unrounded
    return ReferenceRun(
        function, [*trial.flat_arguments[: len(subject.program.input_names)], *weights]
    )


def _from_peer(subject: ProgramUnderTest, trial: ReferenceRun) -> list[Any]:
    if subject.model is None:
        raise Error("onnxruntime runs only .onnx files; name a target for a second opinion")
    tensors = plan_of(subject.program).arguments
    inputs = {t.name: x.view(t.dtype.numpy).copy() for t, x in zip(tensors, trial.arguments)}
    try:
        results = run_in_peer(subject.model.serialized, subject.program.output_names, inputs)
    except Error as fault:
        raise fault.at(subject.model.name) from None
    return [x.view(reference.dtype) for x, reference in zip(results, trial.references)]


def run_in_peer(model: str | bytes, outputs: Sequence[str], inputs: Mapping[str, Any]) -> list[Any]:
    """Run a model in onnxruntime just as it is written."""
    try:
        import onnxruntime
    except ImportError:
        raise Error("a second opinion from onnxruntime needs it: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Its rewrites change results: one quantises the activations of a dequantised weight's product.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, its quicker products of 8-bit integers saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return list(session.run(outputs, inputs))
    except Exception as fault:  # It raises its own kinds from C++.
        raise Error(f"onnxruntime cannot run this model: {str(fault)[:300]}") from None

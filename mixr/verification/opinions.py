"""A second opinion: the same inputs through onnxruntime, or through another target."""

from collections.abc import Mapping, Sequence
from typing import Any

from mixr import targets
from mixr.compiler.api import resolve_target
from mixr.compiler.lowering import compile_function
from mixr.reference.compare import Verdict
from mixr.runtime.gpu import is_absent
from mixr.support.errors import Error
from mixr.verification.trial import Trial, foreign
from mixr.verification.under_test import ProgramUnderTest

PEER = "onnxruntime"


def opinion(subject: ProgramUnderTest, trial: Trial, name: str) -> tuple[str, list[Verdict]]:
    """Who gave it and where, and its verdicts. It too is judged against the reference."""
    if name == PEER:
        # It computes in f32, so the bounds of a lower precision would be far too wide for it.
        if subject.unrounded and not trial.bounds.on(subject.target.name):
            trial = make_unrounded_trial(subject, trial)
        return PEER, trial.judge(
            _from_peer(subject, trial), foreign(PEER, targets.host()), subject.target.name
        )
    target = resolve_target(name)
    absent = is_absent(target)
    program = compile_function(trial.function, target, absent, subject.program._executable.weights)
    return target.name + " (simulated)" * absent, trial.check(program)


def make_unrounded_trial(subject: ProgramUnderTest, trial: Trial) -> Trial:
    """Give the same inputs to the graph as it was before any lower precision, with derived bounds."""
    if not subject.unrounded:
        return Trial(trial.function, trial.flat)
    function, weights = subject.unrounded
    return Trial(function, [*trial.flat[: len(subject.program.input_names)], *weights])


def _from_peer(subject: ProgramUnderTest, trial: Trial) -> list[Any]:
    if subject.model is None:
        raise Error("onnxruntime runs only .onnx files; name a target for a second opinion")
    tensors = subject.program._plan.arguments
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

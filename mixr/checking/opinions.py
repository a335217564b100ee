"""A second opinion: the same inputs through onnxruntime, or through another target."""

from typing import Any

from mixr import targets
from mixr.checking.subject import Subject
from mixr.checking.trial import Trial, foreign
from mixr.errors import Error
from mixr.reference.compare import Verdict
from mixr.runtime.compiler import resolve_target
from mixr.runtime.gpu import is_absent
from mixr.runtime.lowering import compile_function

PEER = "onnxruntime"


def opinion(subject: Subject, trial: Trial, name: str) -> tuple[str, list[Verdict]]:
    """Who gave it and where, and its verdicts. It too is judged against the reference."""
    if name == PEER:
        return PEER, trial.judge(
            _from_peer(subject, trial), foreign(PEER, targets.host()), subject.target.name
        )
    target = resolve_target(name)
    absent = is_absent(target)
    program = compile_function(trial.function, target, absent, subject.program._executable.weights)
    return target.name + " (simulated)" * absent, trial.check(program)


def _from_peer(subject: Subject, trial: Trial) -> list[Any]:
    if subject.model is None:
        raise Error("onnxruntime runs only .onnx files; name a target for a second opinion")
    try:
        import onnxruntime
    except ImportError:
        raise Error("a second opinion from onnxruntime needs it: pip install onnxruntime") from None
    tensors, options = subject.program._plan.arguments, onnxruntime.SessionOptions()
    options.log_severity_level = 4
    inputs = {t.name: x.view(t.dtype.numpy).copy() for t, x in zip(tensors, trial.arguments)}
    try:
        session = onnxruntime.InferenceSession(
            subject.model.serialized, options, ["CPUExecutionProvider"]
        )
        results: Any = session.run(subject.program.output_names, inputs)
    except Exception as fault:  # It raises its own kinds from C++.
        raise Error(
            f"onnxruntime cannot run this model: {str(fault)[:300]}", subject.model.name
        ) from None
    return [x.view(reference.dtype) for x, reference in zip(results, trial.references)]

"""Two checks look behind the compiled graph: one at a model's importer, one at a lower precision."""

from collections.abc import Sequence

from mixr.dialects import signature
from mixr.reference.draws import Draws
from mixr.runtime.arrays import to_flat
from mixr.verification.findings import Findings
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.opinions import PEER, make_unrounded_trial
from mixr.verification.precision_loss import measure_loss
from mixr.verification.trial import Trial


def check_sources(
    found: Findings, trial: Trial, against: Sequence[str], draws: Draws | None
) -> None:
    """Check the importer and the loss of precision, where they apply, and add to the findings."""
    subject = found.subject
    has_bounds = bool(trial.bounds.on(subject.target.name))
    full = make_unrounded_trial(subject, trial) if subject.precision or has_bounds else trial
    if subject.model:
        # This import loads onnx, which is slow.
        from mixr.verification.importer_check import check_importer, is_quick

        found.importer = check_importer(subject.model, full)
        is_clean = found.importer.passed and not found.importer.skipped
        if is_clean and draws and draws.inputs.free and is_quick(full):
            drawn = zip(draws.draw_ties().arguments, subject.program._plan.arguments)
            flat = [to_flat(x.view(tensor.dtype.numpy), tensor) for x, tensor in drawn]
            tied = Trial(full.function, [*flat, *full.flat[len(flat) :]])
            if not (second := check_importer(subject.model, tied)).passed:
                found.importer = second
    elif subject.is_precompiled and signature.INPUTS in subject.function.attributes:
        found.importer = ImporterFindings("a compiled program no longer has its model")
    # An overflow has a report of its own, and leaves nothing to measure.
    if subject.precision and not trial.overflowing_converts:
        is_judged = PEER in against and not has_bounds
        found.loss = measure_loss(full, trial, subject.precision, is_judged)

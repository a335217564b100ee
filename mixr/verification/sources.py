"""Two checks look behind the compiled graph: one at a model's importer, one at a lower precision."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from mixr.dialects import signature
from mixr.frontend import formats
from mixr.reference.draws import Draws
from mixr.runtime.arrays import to_flat
from mixr.runtime.program import plan_of
from mixr.verification.cross_check import ONNXRUNTIME, make_full_precision_run
from mixr.verification.findings import Findings
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.precision_loss import measure_loss
from mixr.verification.reference_run import ReferenceRun

if TYPE_CHECKING:
    from mixr.frontend.torch.exported import ExportedModel


def check_sources(
    found: Findings,
    run: ReferenceRun,
    against: Sequence[str],
    draws: Draws | None,
    is_brief: bool = False,
) -> None:
    """Check the importer and the loss of precision, where they apply, and add to the findings."""
    subject = found.subject
    has_bounds = bool(run.tolerances.values_for(subject.target.name))
    full = make_full_precision_run(subject, run) if subject.precision or has_bounds else run
    if subject.model and not formats.is_onnx_model(subject.model):
        from mixr.verification.eager_check import check_against_eager  # This import loads PyTorch.

        found.importer = check_against_eager(cast("ExportedModel", subject.model), full)
    elif subject.model and formats.is_onnx_model(subject.model):
        # This import loads onnx, which is slow.
        from mixr.verification.importer_check import check_importer, is_quick

        found.importer = check_importer(subject.model, full, is_brief)
        is_clean = found.importer.passed and not found.importer.skipped
        if is_clean and not is_brief and draws and draws.inputs.free and is_quick(full):
            drawn = zip(draws.draw_ties().arguments, plan_of(subject.program).arguments)
            flat = [to_flat(x.view(tensor.dtype.numpy), tensor) for x, tensor in drawn]
            tied = ReferenceRun(full.function, [*flat, *full.flat_arguments[len(flat) :]])
            if not (second := check_importer(subject.model, tied)).passed:
                found.importer = second
    elif subject.is_precompiled and signature.INPUTS in subject.function.attributes:
        found.importer = ImporterFindings("a compiled program no longer has its model")
    # An overflow has a report of its own, and leaves nothing to measure.
    if subject.precision and not is_brief and not run.overflowing_converts:
        is_judged = ONNXRUNTIME in against and not has_bounds
        found.loss = measure_loss(full, run, str(subject.precision), is_judged)

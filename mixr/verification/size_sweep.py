"""Check a program with open axes at several sizes, all of which run the kernels of its one compile."""

from collections.abc import Callable
from dataclasses import replace

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.sizes import Unfit, Values
from mixr.dialects import functions
from mixr.reference.structure import WORK_PER_ELEMENT, estimate_work, list_ops
from mixr.support.errors import Error, OutOfMemory
from mixr.verification import size_choice, size_findings
from mixr.verification.findings import Findings
from mixr.verification.open_subject import OpenSubject
from mixr.verification.outcomes import FAIL, find_worst
from mixr.verification.size_choice import Budget, SizeChoice, Tiling
from mixr.verification.size_findings import SizeFindings
from mixr.verification.size_requests import format_sizes
from mixr.verification.under_test import ProgramUnderTest

MAX_FAILURES = 3
"""Each failure is diagnosed, so the check ends after this many."""
WORK_PER_OP = 10**6
"""Each op of a graph costs a check about this much, whatever its size."""
FIRST_SHARE = 0.2
"""The first sizes get every check. Typical ones shrink until they take this share of the edges' work."""

Check = Callable[[ProgramUnderTest, bool], Findings]
"""This checks a subject with static shapes. It is told whether that is at the first sizes."""


def check_sizes(subject: ProgramUnderTest, check: Check, keeps_sizes: bool = False) -> Findings:
    """Check a subject, and if it has open axes, at further sizes. Return the worst findings.

    With `keeps_sizes`, the subject's own sizes are checked whatever they cost.
    """
    if (origin := subject.origin) is None:
        return check(subject, True)
    subject.require_graph()
    choice = _choose_sizes(subject, origin, keeps_sizes or origin.is_at_defaults)
    report = SizeFindings({}, requires=origin.list_requirements(), edges=choice.edges)
    report.skipped += (
        (
            origin.name_sizes(x),
            size_findings.TOO_LARGE,
        )
        for x in choice.too_large
    )
    worst, checked, is_cut_short = None, list[Values](), False
    for values in choice.chosen:
        named = origin.name_sizes(values)
        if is_cut_short := [verdict for _, verdict in report.checked].count(FAIL) == MAX_FAILURES:
            report.edges = 0, 0
            break
        try:
            found = check(subject if values == subject.sizes else origin.bind(values), not worst)
        except Error as error:
            if not worst or not isinstance(error, OutOfMemory | Unfit):
                message = f"at {format_sizes(named)}: {error.message}"
                raise type(error)(message, error.location) from error.__cause__
            report.skipped.append((named, error.message))
            continue
        checked.append(values)
        report.checked.append((named, found.verdict))
        if not worst or find_worst([worst.verdict, found.verdict]) != worst.verdict:
            worst, report.shown = found, named
    assert worst is not None
    _note_unreached(report, origin, choice, checked, is_cut_short)
    return replace(worst, sizes=report)


def _choose_sizes(subject: ProgramUnderTest, origin: OpenSubject, keeps_sizes: bool) -> SizeChoice:
    if all(each.low == each.high for each in origin.space.ranges.values()):
        return SizeChoice([dict(subject.sizes)])
    budget = size_choice.RANGE_BUDGET if origin.request.ranges else size_choice.USUAL_BUDGET
    if subject.simulates and isinstance(subject.target, targets.Gpu):
        budget = size_choice.SIMULATED_BUDGET
    work = _estimate_work(origin)
    first = subject.sizes if keeps_sizes else _shrink(origin, subject.sizes, work, budget)
    return size_choice.choose_sizes(origin.space, first, _list_tilings(origin), work, budget)


def _estimate_work(origin: OpenSubject) -> int:
    """Return what the reference spends, as a size. It widens each argument, the weights too."""
    elements = sum(type.count for type in functions.argument_types(origin.graph))
    ops = list_ops(origin.graph)
    return estimate_work(ops) + WORK_PER_ELEMENT * elements + WORK_PER_OP * len(ops)


def _shrink(origin: OpenSubject, values: Values, work: int, budget: Budget) -> Values:
    """Halve some sizes until their work, apart from that on the weights, is modest."""
    varying, wanted = sizes.split_constant(work)[0], dict(values)
    while sizes.estimate(varying, values.__getitem__) > FIRST_SHARE * budget.edges and any(
        wanted.values()
    ):
        wanted = {name: n // 2 for name, n in wanted.items()}
        values = origin.find_nearest(wanted) or values
    return values


def _list_tilings(origin: OpenSubject) -> list[Tiling]:
    """Pair each variant with its kernel's lengths. For edited IR, those of any kernel stand in."""
    lengths = [size_choice.list_tiled_lengths(group.spec) for group in origin.fusion.groups]
    if len(lengths) != len(origin.variants):
        lengths = [tuple(dict.fromkeys(n for each in lengths for n in each))] * len(origin.variants)
    return [Tiling(x, own) for variants, own in zip(origin.variants, lengths) for x in variants]


def _note_unreached(
    report: SizeFindings,
    origin: OpenSubject,
    choice: SizeChoice,
    checked: list[Values],
    is_cut_short: bool,
) -> None:
    """Record the variants that ran at none of the checked sizes. Equal kernels share theirs."""
    variants = {
        (x.launches[0].kernel, x.when): x for each in origin.variants for x in each
    }.values()
    report.variant_count = len(variants)
    for variant in variants:
        if not any(map(variant.runs_at, checked)):
            reason = size_findings.CUT_SHORT if is_cut_short else size_findings.TOO_COSTLY
            reason = reason if variant.when in choice.possible else size_findings.OUTSIDE
            report.unreached.append(variant.as_dict() | {"reason": reason})

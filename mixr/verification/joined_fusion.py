"""Report a graph's kernels as a plan launches them. One launch may join several that fusion made."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from mixr.runtime.plan import Plan
from mixr.transforms.fuse.report import FusedKernel, FusionReport


def follow_plan(report: FusionReport, plan: Plan) -> FusionReport:
    """Return a report with a group for each of the plan's, if the plan is one of the report's graph."""
    counts = [1 + plan.launches[numbers[0]].joins for numbers in plan.launch_groups]
    if len(counts) == len(report.groups) or sum(counts) != len(report.groups):
        return report
    return _JoinedReport(report, counts)


class _JoinedReport(FusionReport):
    def __init__(self, apart: FusionReport, counts: Sequence[int]):
        self._apart, self.function, self.allocated = apart, apart.function, apart.allocated
        self.results, self.overwritten = apart.results, apart.overwritten
        ends = zip(counts, accumulate(counts))
        self._runs = [apart.groups[end - count : end] for count, end in ends]
        self.groups = [self._join(number, run) for number, run in enumerate(self._runs)]

    def _join(self, number: int, run: list[FusedKernel]) -> FusedKernel:
        """A value that only the run itself reads is in no memory."""
        written = [buffer for group in run for buffer in group.writes]
        reads = [*dict.fromkeys(x for group in run for x in group.reads if x not in written)]
        later = self._apart.groups[run[-1].number + 1 :]
        needed = {*self.results, *(buffer.whole for group in later for buffer in group.reads)}
        writes = [x for x in written if len(run) == 1 or x.whole in needed]
        position = {op: i for i, op in enumerate(self.function.body.ops)} if run[1:] else {}
        ops = sorted(
            dict.fromkeys(op for x in run for op in x.ops), key=lambda x: position.get(x, 0)
        )
        return FusedKernel(number, run[-1].spec, reads, writes, ops, tuple(run))

    def explain_boundaries(self, group: FusedKernel, launches: Sequence[int]) -> Iterator[str]:
        every = [launch for run, launch in zip(self._runs, launches) for _ in run]
        own = f"kernel {launches[group.number] + 1} reads it"
        for each in group.parts:
            reasons = self._apart.explain_boundaries(each, every)
            yield from (reason for reason in reasons if not reason.startswith(own))

"""A program with open axes is used one size at a time, as a static program that runs its kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.sizes import Values
from mixr.dialects import functions
from mixr.runtime.executable import Executable
from mixr.runtime.input_shapes import format_size
from mixr.runtime.plan import Plan
from mixr.runtime.symbolic import bind_sizes
from mixr.transforms.fuse.report import FusionReport
from mixr.transforms.graph.calls import isolate_function
from mixr.verification.bound_fusion import BoundFusionReport, pair_values, specialize_graph
from mixr.verification.kernel_variants import KernelVariant, list_variants
from mixr.verification.size_requests import Axes, SizeRequest
from mixr.verification.size_space import SizeSpace, format_condition, holds, is_remote
from mixr.verification.under_test import ProgramUnderTest


@dataclass(frozen=True)
class OpenSubject:
    """An open subject is a compiled program with open axes, and the sizes at which a user wants it."""

    template: ProgramUnderTest
    """Its program and its graphs are symbolic."""
    executable: Executable
    """This has the symbolic plan, with every variant."""
    axes: Axes
    space: SizeSpace
    request: SizeRequest
    is_at_defaults: bool = False
    """This is true if the first sizes are a model's default lengths, and not the typical ones."""

    @property
    def plan(self) -> Plan:
        return self.executable.plan

    @cached_property
    def variants(self) -> list[list[KernelVariant]]:
        return list_variants(self.plan)

    @cached_property
    def graph(self) -> FuncOp:
        """This is the symbolic reference, with its calls inlined."""
        return isolate_function(self.template.function)[1]

    @cached_property
    def fusion(self) -> FusionReport:
        return FusionReport(self.graph)

    def bind(self, values: Values) -> ProgramUnderTest:
        """Return the subject that runs the symbolic kernels at these sizes. Its `source` stays symbolic."""
        template = self.template
        program, unrounded = bind_sizes(template.program, values), template.unrounded
        return replace(
            template,
            program=program,
            function=specialize_graph(self.graph, values)
            if functions.is_graph(self.graph)
            else self.graph,
            unrounded=unrounded and (specialize_graph(unrounded[0], values), unrounded[1]),
            origin=self,
            sizes=dict(values),
        )

    def report_fusion(self, values: Values, reference: FuncOp) -> FusionReport:
        """Report on the kernels that run at these sizes. `reference` is the graph specialized to them."""
        report, moved = BoundFusionReport(self.fusion, values), pair_values(self.graph, reference)
        report.stored = {moved[value] for value in self.fusion.stored}
        return report

    def name_sizes(self, values: Values) -> dict[str, int]:
        """Return the length of each open axis. Of axes that are always equal, only the first is named."""
        names = {
            size: name for name, size in reversed([*self.axes.items()]) if sizes.is_symbolic(size)
        }
        shown = (item for item in self.axes.items() if names.get(item[1]) == item[0])
        return {name: sizes.estimate(size, values.__getitem__) for name, size in shown}

    def list_requirements(self) -> list[str]:
        """Return what the kernels need beyond the symbols' ranges, such as "height = 8*height_by_8"."""
        lengths = {
            name: format_size(size) for name, size in self.axes.items() if sizes.is_symbolic(size)
        }
        equations = [f"{name} = {text}" for name, text in lengths.items() if text != name]
        needs: list[tuple[int, tuple[int, ...]]] = [(size, ()) for size in self.plan.requires]
        needs += ((size, x.when) for x in self.plan.launches for size in x.requires)
        limits = (
            format_condition(size)
            + (f" (for {', '.join(map(format_condition, when))})" if when else "")
            for size, when in dict.fromkeys(needs)
            if not is_remote(size)
        )
        return [*equations, *limits]

    def sample_ranges(self, usual: Values) -> list[dict[str, int]]:
        """Return a few rising sizes: both ends of the requested ranges, `usual`, and one on each side."""
        ranged = sizes.find_symbols(*(self.axes[name] for name in self.request.ranges))
        limits = {name: self.space.ranges[name] for name in ranged}

        def list_wanted() -> Iterator[dict[str, int]]:
            lows = {name: max(each.low, 1) for name, each in limits.items()}
            highs = {name: each.high or usual[name] for name, each in limits.items()}
            for ends, share in (lows, 1), (lows, 0.5), (highs, 0), (highs, 0.5), (highs, 1):
                moved = {x: round(n**share * usual[x] ** (1 - share)) for x, n in ends.items()}
                yield {**usual, **moved}

        found = filter(None, map(self.find_nearest, list_wanted()))
        return [*{tuple(values.values()): values for values in found}.values()]

    def find_nearest(self, wanted: Values) -> dict[str, int] | None:
        """Return sizes of the space, near the wanted ones, at which each launch's requirements hold."""
        space = self.space
        while values := space.find_nearest(wanted):
            running = (x for x in self.plan.launches if x.requires and holds(x.when, values))
            if not (unmet := [n for x in running for n in x.requires if not holds([n], values)]):
                break
            space = space.require(unmet)
        return values

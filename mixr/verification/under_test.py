"""A program under test: the compiled code, its reference graph, and how it was compiled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from xdsl.dialects.func import FuncOp, ReturnOp

from mixr import targets
from mixr.compiler.lowering import compile_function
from mixr.dialects import functions, products
from mixr.dialects.nests import is_nest
from mixr.dialects.syntax import location_of
from mixr.reference.arrays import view
from mixr.reference.draws import Draws
from mixr.reference.evaluate import estimate_footprint
from mixr.runtime.arrays import Array, to_flat
from mixr.runtime.program import Program, executable_of, plan_of, simulated_kernels_of
from mixr.support import memory
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.graph.precision import Precision, lower_precision, mark_unfit
from mixr.verification.reference_run import ReferenceRun, require_reference_memory
from mixr.verification.user_tolerances import UserTolerances

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model
    from mixr.frontend.torch.exported import ExportedModel
    from mixr.verification.open_subject import OpenSubject

AnyModel: TypeAlias = "Model | ExportedModel"
DRAWN_BYTES = 8
"""Each element of an input takes this many bytes while it is drawn."""


@dataclass(frozen=True)
class ProgramUnderTest:
    """A compiled program, with all that a check needs to judge it or to compile parts of it again."""

    program: Program
    source: FuncOp
    """This function was compiled. It may be partly lowered."""
    function: FuncOp
    """This graph is the reference, at the precision that was asked for. Weights are its last arguments."""
    model: "AnyModel | None" = None
    precision: Precision | None = None
    pin: str | None = None
    unrounded: tuple[FuncOp, Sequence[Array]] | None = None
    """These are the graph and the weights before a precision was applied. Kept products are marked."""
    is_precompiled: bool = False
    origin: "OpenSubject | None" = None
    """If it runs the kernels of a program with open axes, this is that program."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The origin's symbols have these values here."""
    notes: tuple[str, ...] = ()
    """These say which open axes had to be fixed, and why."""

    @staticmethod
    def compile(
        function: FuncOp,
        target: targets.Target,
        simulate: bool,
        weights: Sequence[Array] = (),
        model: "AnyModel | None" = None,
        precision: Precision | None = None,
        pin: str | None = None,
    ) -> "ProgramUnderTest":
        """Compile a function, and lower its reference to the same precision."""
        source = functions.find_compiled_function(function)
        reference = functions.find_reference(source)
        unrounded = None
        if precision and not is_nest(source):
            has_reference = reference is not source
            source = isolate_function(source)[1]
            reference = isolate_function(reference)[1] if has_reference else source
            mark_unfit(source, weights, precision)
            products.copy_marks(source, reference)
            unrounded = isolate_function(reference)[1], weights
            if has_reference:
                lower_precision(reference, weights, precision)
            weights = lower_precision(source, weights, precision)
        unapplied = None if unrounded else precision
        program = compile_function(source, target, simulate, weights, unapplied, pin)
        return ProgramUnderTest(program, source, reference, model, precision, pin, unrounded)

    @staticmethod
    def from_program(program: Program) -> "ProgramUnderTest":
        """Wrap a program that is already compiled, with the graph that it carries."""
        graph = executable_of(program).graph
        return ProgramUnderTest(
            program, graph, functions.find_reference(graph), is_precompiled=True
        )

    @property
    def target(self) -> targets.Target:
        return executable_of(self.program).target

    @property
    def simulates(self) -> bool:
        return simulated_kernels_of(self.program) is not None

    def require_memory(self, checked: bool) -> None:
        """Refuse a run whose inputs and buffers, and whose reference if it is `checked`, cannot fit."""
        plan, name = plan_of(self.program), functions.name_of(self.function)
        size = sum(tensor.bytes for tensor in plan.arguments + plan.results)
        if self.simulates or isinstance(self.target, targets.Cpu):
            size += plan.workspace_bytes
        memory.require(size, f"running @{name}", location_of(self.function))
        drawn = max((DRAWN_BYTES * tensor.size for tensor in plan.arguments), default=0)
        memory.require(drawn, f"making the inputs of @{name}", location_of(self.function))
        if checked:
            self.require_graph()
            require_reference_memory(isolate_function(self.function)[1], size)

    def require_graph(self) -> None:
        if functions.is_lowered(self.function):
            message = (
                f"@{functions.name_of(self.function)} is lowered, and has no reference to be checked "
                "against; run the pass keep-reference before the others, as mixr-driver does"
            )
            raise Error(message, location_of(self.function))

    def make_run(
        self, inputs: Sequence[Array], tolerances: UserTolerances | None = None
    ) -> ReferenceRun:
        """Return a run of the reference, which knows the kernels that this program really has."""
        run = ReferenceRun.for_program(self.program, self.function, inputs, tolerances)
        if self.origin:
            run.report_fusion = partial(self.origin.report_fusion, self.sizes)
        return run

    def make_draws(self, given: Mapping[str, Array], seed: int) -> Draws:
        """Return the source of the inputs that are not given."""
        function, tensors = isolate_function(self.function)[1], plan_of(self.program).arguments
        if is_nest(function):  # It has no reference, so only its types can guide the draws.
            function = FuncOp(functions.name_of(function), (functions.argument_types(function), []))
            function.body.block.add_op(ReturnOp())
        types, weights = functions.argument_types(function), executable_of(self.program).weights
        flat = {i: to_flat(given[t.name], t) for i, t in enumerate(tensors) if t.name in given}
        flat |= enumerate(weights, len(tensors))
        known = {i: view(x.view(types[i].dtype.numpy), types[i]) for i, x in flat.items()}
        return Draws(function, seed, len(tensors), known)

    def complete_inputs(
        self, given: Mapping[str, Array], seed: int, tried: bool
    ) -> tuple[list[Array], str]:
        """Return every input, with random values for those that are not given, and a note.

        If the values are `tried` on the reference first, they may be rescaled, and the note says why.
        """
        tensors = plan_of(self.program).arguments
        if len(given) == len(tensors):
            return [given[tensor.name] for tensor in tensors], ""
        draws = self.make_draws(given, seed)
        is_tried = tried and memory.fits(estimate_footprint(draws.function))
        draw = draws.draw_first() if is_tried else draws.draw_untried()
        inputs = [given.get(t.name, x.view(t.dtype.numpy)) for t, x in zip(tensors, draw.arguments)]
        note = f"the random inputs are {draw.reason}" if draw.reason else ""
        return inputs, note

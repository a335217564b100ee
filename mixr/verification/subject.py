"""A program, with the graph that says what it means and the way that it was compiled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.compiler.lowering import compile_function
from mixr.dialects import functions, products
from mixr.dialects.syntax import location_of
from mixr.reference.arrays import view
from mixr.reference.draws import Draws
from mixr.reference.evaluate import footprint
from mixr.runtime.arrays import Array, to_flat
from mixr.runtime.program import Program
from mixr.support import memory
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolated
from mixr.transforms.graph.precision import lower_precision, mark_unfit
from mixr.verification.trial import require_reference

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model

DRAWN_BYTES = 8
"""For each element of an input, while it is drawn."""


@dataclass(frozen=True)
class Subject:
    program: Program
    source: FuncOp
    """What was compiled, which may be partly lowered."""
    function: FuncOp
    """Its graph, at the precision that was asked for. Any weights are the last arguments."""
    model: "Model | None" = None
    precision: str | None = None
    pin: str | None = None
    unrounded: tuple[FuncOp, Sequence[Array]] | None = None
    """With a precision, the graph and the weights before it was applied. Kept products are marked."""
    is_precompiled: bool = False

    @staticmethod
    def compiled(
        function: FuncOp,
        target: targets.Target,
        simulate: bool,
        weights: Sequence[Array] = (),
        model: "Model | None" = None,
        precision: str | None = None,
        pin: str | None = None,
    ) -> "Subject":
        source = functions.compiled_form(function)
        meaning = functions.reference_form(source)
        unrounded = None
        if precision:
            has_reference, source = meaning is not source, isolated(source)[1]
            meaning = isolated(meaning)[1] if has_reference else source
            mark_unfit(source, weights, precision)
            products.copy_marks(source, meaning)
            unrounded = isolated(meaning)[1], weights
            if has_reference:
                lower_precision(meaning, weights, precision)
            weights = lower_precision(source, weights, precision)
        program = compile_function(source, target, simulate, weights, None, pin)
        return Subject(program, source, meaning, model, precision, pin, unrounded)

    @staticmethod
    def of(program: Program) -> "Subject":
        graph = program._executable.graph
        return Subject(program, graph, functions.reference_form(graph), is_precompiled=True)

    @property
    def target(self) -> targets.Target:
        return self.program._executable.target

    @property
    def simulates(self) -> bool:
        return self.program._nests is not None

    def require_memory(self, checked: bool) -> None:
        """To make its inputs and run it, and to hold the reference too if it is `checked`."""
        plan, name = self.program._plan, functions.name_of(self.function)
        size = sum(tensor.bytes for tensor in plan.arguments + plan.results)
        size += plan.workspace_bytes * (self.simulates or isinstance(self.target, targets.Cpu))
        memory.require(size, f"running @{name}", location_of(self.function))
        drawn = max((DRAWN_BYTES * tensor.size for tensor in plan.arguments), default=0)
        memory.require(drawn, f"making the inputs of @{name}", location_of(self.function))
        if checked:
            self._require_graph()
            require_reference(isolated(self.function)[1], size)

    def _require_graph(self) -> None:
        if any(op.dialect_name() == "host" for op in self.function.body.ops):
            message = (
                f"@{functions.name_of(self.function)} is lowered, and has no reference to be checked "
                "against; run the pass keep-reference before the others, as mixr-driver does"
            )
            raise Error(message, location_of(self.function))

    def draws(self, given: Mapping[str, Array], seed: int) -> Draws:
        """Return the source of the inputs that are not given."""
        function, tensors = isolated(self.function)[1], self.program._plan.arguments
        types, weights = functions.argument_types(function), self.program._executable.weights
        flat = {i: to_flat(given[t.name], t) for i, t in enumerate(tensors) if t.name in given}
        flat |= enumerate(weights, len(tensors))
        known = {i: view(x.view(types[i].dtype.numpy), types[i]) for i, x in flat.items()}
        return Draws(function, seed, len(tensors), known)

    def inputs(self, given: Mapping[str, Array], seed: int, tried: bool) -> tuple[list[Array], str]:
        """The others are random. If they are `tried` out, they may be scaled, and the text says why."""
        tensors = self.program._plan.arguments
        if len(given) == len(tensors):
            return [given[tensor.name] for tensor in tensors], ""
        draws = self.draws(given, seed)
        is_tried = tried and memory.fits(footprint(draws.function))
        draw = draws.draw_first() if is_tried else draws.draw_untried()
        inputs = [given.get(t.name, x.view(t.dtype.numpy)) for t, x in zip(tensors, draw.arguments)]
        return inputs, draw.reason and f"the random inputs are {draw.reason}"

"""An executable is the compiler's output: what a `Program` runs, and what a saved file holds."""

from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mixr import plugins, targets
from mixr.backends.codegen import Kernel
from mixr.dialects import functions
from mixr.dialects.interfaces import Decomposable
from mixr.dialects.references import unseal
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.plan import Plan
from mixr.support.errors import Error
from mixr.transforms.graph.decompose import decompose_function


@dataclass(frozen=True)
class Executable:
    """An executable has a target, a launch plan, its kernels' code, and the graph that they compute."""

    target: targets.Target
    plan: Plan
    kernels: list[Kernel]
    """There is one kernel for each of the plan's `launches`, and then for each of its `init_launches`."""
    graph_text: str
    """This is the function before lowering, or empty if it came lowered. It takes the weights last.

    If passes had made it differ from its reference, that is beside it.
    """
    weight_count: int
    """The first constants of the plan are the weights."""

    @property
    def graph(self) -> FuncOp:
        """Each reader gets its own copy of the graph, so none can change what the program is checked by."""
        return functions.select(self._module.clone())

    @cached_property
    def _module(self) -> ModuleOp:
        if not self.graph_text:
            raise Error("this program was compiled from lowered IR, so it has no graph")
        return mlir.parse(self.graph_text, "graph.mlir")

    def decompose_graph(self) -> tuple[str, list[str]]:
        """Return the graph's text without plug-ins' ops, and the dialects of those that it had."""
        if not self.graph_text or not plugins.active_plugins():
            return self.graph_text, []
        with unseal(module := self._module.clone()):
            dialects = {op.dialect_name() for op in module.walk() if isinstance(op, Decomposable)}
            for function in functions.functions(module):
                decompose_function(function)
        return (mlir.text_of(module), sorted(dialects)) if dialects else (self.graph_text, [])

    @property
    def weights(self) -> list[Array]:
        return list(self.plan.constants[: self.weight_count])

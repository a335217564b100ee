"""An executable is the compiler's output: what a `Program` runs, and what a saved file holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from mixr import targets
from mixr.backends.machine_code import Kernel
from mixr.runtime.arrays import Array
from mixr.runtime.plan import Plan

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp

    from mixr.runtime.stored_graph import StoredGraph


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
    def graph(self) -> "FuncOp":
        """Each reader gets its own copy of the graph, so none can change what the program is checked by."""
        return self.stored_graph.copy_function()

    @cached_property
    def stored_graph(self) -> "StoredGraph":
        from mixr.runtime.stored_graph import StoredGraph  # Running a program needs no xDSL.

        return StoredGraph(self.graph_text)

    @property
    def weights(self) -> list[Array]:
        return list(self.plan.constants[: self.weight_count])

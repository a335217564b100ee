"""An executable keeps its graph as text, which is parsed only when something asks for the graph."""

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mixr import plugins
from mixr.algebra.sizes import Values
from mixr.dialects import functions
from mixr.dialects.interfaces import Decomposable
from mixr.dialects.references import unseal
from mixr.frontend import mlir
from mixr.support.errors import Error
from mixr.transforms.graph.decompose import decompose_function
from mixr.transforms.graph.specialize import specialize_module


class StoredGraph:
    """The text is empty if the program was compiled from lowered IR."""

    def __init__(self, text: str):
        self._text = text

    @cached_property
    def _module(self) -> ModuleOp:
        if not self._text:
            raise Error("this program was compiled from lowered IR, so it has no graph")
        return mlir.parse(self._text, "graph.mlir")

    def copy_function(self) -> FuncOp:
        return functions.select(self._module.clone())

    def specialize(self, values: Values) -> str:
        """Return the text with numbers in place of its symbols."""
        if not self._text:
            return ""
        specialize_module(module := self._module.clone(), values)
        return mlir.text_of(module)

    def decompose(self) -> tuple[str, list[str]]:
        """Return the text without plug-ins' ops, and the dialects of those that it had."""
        if not self._text or not plugins.active_plugins():
            return self._text, []
        with unseal(module := self._module.clone()):
            dialects = {op.dialect_name() for op in module.walk() if isinstance(op, Decomposable)}
            for function in functions.functions(module):
                decompose_function(function)
        return (mlir.text_of(module), sorted(dialects)) if dialects else (self._text, [])

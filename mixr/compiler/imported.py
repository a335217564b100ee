"""A model of any format is imported anew for each compile, so that its fixed lengths fold."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.algebra import sizes
from mixr.algebra.sizes import NeedsStatic
from mixr.compiler.sources import Source
from mixr.compiler.specialization import SpecializingProgram
from mixr.dialects import functions
from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import InputShapes
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.runtime.symbolic import Compiled
from mixr.support.errors import Error, OutOfMemory, report_resource_errors
from mixr.transforms.graph.precision import Precision


class ImportedSource(Source):
    """This source compiles what `_import` gives."""

    def __init__(
        self,
        name: str,
        target: targets.Target,
        simulate: bool,
        precision: Precision | None,
        passes: Sequence[ModulePass],
        resources: Resources,
    ):
        super().__init__(resources)
        self._name, self.target, self._simulate = name, target, simulate
        self._precision, self._passes = precision, passes

    @abstractmethod
    def _import(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]] | None:
        """Return the function and its weights, or None if `shape_inputs` has grown."""

    def read_graph(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]] | None:
        return self._import(inputs.substitute(fixed), fixed, values)

    def make_program(self) -> Program:
        """Compile now if every shape is known or ranges are given, and otherwise on first use."""
        program = None
        if self.inputs and not self.inputs.symbols:
            program = self.compile(self.inputs, {}, {})
        return program or SpecializingProgram(self, compiles_now=bool(self.limits))

    def compile(
        self,
        inputs: InputShapes,
        fixed: sizes.Values,
        values: Mapping[str, Array],
    ) -> Compiled | None:
        inputs = inputs.substitute(fixed)
        try:
            return self._import_and_compile(inputs, fixed, values)
        except (NeedsStatic, OutOfMemory):
            raise
        except Exception as error:
            is_traced = not isinstance(error, Error) and os.environ.get("MIXR_TRACEBACK")
            if not inputs.symbols or is_traced:
                raise
            # Whatever went wrong with symbols, the model may still compile without them.
            if not isinstance(error, Error):
                error = Error(f"mixr failed with {type(error).__name__}: {error}", self._name)
            raise NeedsStatic(error.message, error.location, inputs.symbols) from None

    @report_resource_errors()
    @plugins.report_errors()
    def _import_and_compile(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> Compiled | None:
        if not (imported := self._import(inputs, fixed, values)):
            return None
        function, weights = imported
        try:
            return self.compile_graph(function, weights)
        except NeedsStatic as need:
            names = _trace_symbols(need.symbols, function, inputs)
            raise NeedsStatic(need.message, need.location, names) from None


def _trace_symbols(names: frozenset[str], function: FuncOp, inputs: InputShapes) -> set[str]:
    """Return the declared symbols for some of a function's, which the importer may have refined."""
    found, refined = set(names & inputs.symbols.keys()), names - inputs.symbols.keys()
    for shape, type in zip(inputs.shapes, functions.argument_types(function)):
        for declared, length in zip(shape, type.shape):
            if not refined.isdisjoint(sizes.find_symbols(length)):
                found |= sizes.find_symbols(declared).keys()
    return found

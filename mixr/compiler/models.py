"""Compile ONNX models. The axes that a model leaves open stay open, wherever its graph allows."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from onnx import ValueInfoProto
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.algebra import sizes
from mixr.algebra.sizes import NeedsStatic, Unfit
from mixr.compiler.ranges import Dims, read_dims
from mixr.compiler.sources import Source
from mixr.compiler.specialization import SpecializingProgram
from mixr.compiler.stages import compile_graph
from mixr.dialects import functions
from mixr.frontend.onnx import Model, NeedsValues, find_open_shapes, import_model, name_dims
from mixr.frontend.onnx.model import ModelInput, Shapes, dtype_for
from mixr.frontend.onnx.node_names import find_kept_nodes
from mixr.frontend.onnx.open_shapes import guess_ranges
from mixr.runtime.arrays import Array, as_host_array, describe
from mixr.runtime.input_shapes import InputShapes, Shape
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.runtime.symbolic import Compiled
from mixr.runtime.tensor_info import TensorInfo, describe_size
from mixr.support import memory
from mixr.support.errors import Error, OutOfMemory, report_resource_errors
from mixr.support.lru import LruCache

MAX_LOOSENED = 32


class ModelSource(Source):
    """This source imports its model anew for each compile, so that fixed lengths fold."""

    def __init__(
        self,
        model: Model,
        shapes: Shapes,
        dims: Dims | None,
        target: targets.Target,
        simulate: bool,
        precision: str | None,
        keep: Sequence[str],
        passes: Sequence[ModulePass],
        resources: Resources,
    ):
        super().__init__(resources)
        find_kept_nodes(model, keep)  # An unknown name is refused now.
        self._model, self.target, self._simulate = model, target, simulate
        self._precision, self._keep, self._passes = precision, keep, passes
        self.input_names = [each.name for each in model.inputs]
        self.output_names = [each.name for each in model.graph.output]
        self.limits = self._limits = read_dims(dims, name_dims(model))
        may_be_zero = {name: sizes.symbol(name, not x.low) for name, x in self._limits.items()}
        self._declared = {
            name: tuple(sizes.substitute(n, may_be_zero) for n in shape)
            for name, shape in find_open_shapes(model, shapes).items()
        }
        self._fixed_shapes = {name: self._declared[name] for name in shapes}
        is_complete = len(self._declared) == len(self.input_names)
        self.inputs = self._wrap(self._declared) if is_complete else None
        guessed = guess_ranges(self._declared)
        self.ranges = {name: self._limits.get(name, each) for name, each in guessed.items()}
        self._loosened = LruCache[InputShapes](MAX_LOOSENED)
        if shapes and dims:
            declared = find_open_shapes(model, {})
            for name in shapes.keys() & declared.keys():
                for n, given in zip(declared[name], self._declared[name]):
                    alone = dict.fromkeys(sizes.find_symbols(n), given)
                    self._wrap(declared).check_ranges(alone, self._limits)

    def make_program(self) -> Program:
        """Compile now if every shape is known or ranges are given, and otherwise on first use."""
        program = None
        if self.inputs and not self.inputs.symbols:
            program = self.compile(self.inputs, {}, {})
        return program or SpecializingProgram(self, compiles_now=bool(self._limits))

    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        if self.inputs:
            with suppress(Unfit):
                return self.inputs, self.inputs.solve(shapes)
        given = dict(zip(self.input_names, shapes))
        for name, fixed in self._fixed_shapes.items():
            if given[name] != fixed:
                raise Error(f"input '{name}' must have shape {fixed}, but has {given[name]}")
        self._model.resolve(given)  # This refuses a rank or a length that the model fixes.
        loosened = self._loosen(given)
        if self.inputs and not self._loosened.get(loosened.key):
            with suppress(NeedsValues):  # Most such calls are mistakes, which a node can explain.
                import_model(self._model, given, {}, self._keep)
            self._loosened.put(loosened.key, loosened)
        return loosened, loosened.solve(shapes)

    def _loosen(self, given: Mapping[str, Shape]) -> InputShapes:
        """Return open shapes for a call at which axes of one name differ, or an input has no rank.

        Exporters often give one name to lengths that need not be equal. Each then gets a symbol.
        """
        symbols: dict[tuple[int, int], int] = {}

        def loosen(declared: int, length: int) -> int:
            if not sizes.is_symbolic(declared):
                return length
            if (declared, length) not in symbols:
                (name,) = sizes.find_symbols(declared)
                own, earlier = name, sum(size == declared for size, _ in symbols)
                while earlier and (own == name or own in self.ranges):
                    own += f"_{earlier + 1}"
                if name in self._limits:
                    self._limits[own] = self._limits[name]
                symbols[declared, length] = sizes.symbol(own, not sizes.find_least(declared))
            return symbols[declared, length]

        declared = {name: self._declared.get(name, shape) for name, shape in given.items()}
        return self._wrap({x: tuple(map(loosen, declared[x], shape)) for x, shape in given.items()})

    def _wrap(self, shapes: Shapes) -> InputShapes:
        return InputShapes(list(shapes), list(shapes.values()))

    def compile(
        self,
        inputs: InputShapes,
        fixed: sizes.Values,
        values: Mapping[str, Array],
    ) -> Compiled | None:
        inputs = inputs.substitute(fixed)
        try:
            return self._import_and_compile(inputs, values)
        except NeedsValues as need:
            self.shape_inputs |= need.names
            return None
        except (NeedsStatic, OutOfMemory):
            raise
        except Exception as error:
            is_traced = not isinstance(error, Error) and os.environ.get("MIXR_TRACEBACK")
            if not inputs.symbols or is_traced:
                raise
            # Whatever went wrong with symbols, the model may still compile without them.
            if not isinstance(error, Error):
                error = Error(f"mixr failed with {type(error).__name__}: {error}", self._model.name)
            raise NeedsStatic(error.message, error.location, inputs.symbols) from None

    @report_resource_errors()
    @plugins.report_errors()
    def _import_and_compile(self, inputs: InputShapes, values: Mapping[str, Array]) -> Compiled:
        shapes = dict(zip(inputs.names, inputs.shapes))
        ranges = {name: each for name, each in self._limits.items() if name in inputs.symbols}
        function, weights = import_model(self._model, shapes, values, self._keep, ranges)
        try:
            settings = self.target, self._simulate, weights, self._precision, self._passes
            return compile_graph(function, *settings, self.resources)
        except NeedsStatic as need:
            names = _trace_symbols(need.symbols, function, inputs)
            raise NeedsStatic(need.message, need.location, names) from None

    def read_shape_inputs(self, inputs: Sequence[Any]) -> dict[str, Array]:
        pairs = zip(self._model.inputs, inputs) if self.shape_inputs else ()
        return {
            x.name: _copy_to_host(given, x) for x, given in pairs if x.name in self.shape_inputs
        }

    def describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        shapes = {name: tuple(map(describe_size, shape)) for name, shape in self._declared.items()}
        inputs = [TensorInfo(x.name, x.dtype.numpy, shapes.get(x.name)) for x in self._model.inputs]
        return inputs, list(map(_describe_output, self._model.graph.output))


def _trace_symbols(names: frozenset[str], function: FuncOp, inputs: InputShapes) -> set[str]:
    """Return the declared symbols for some of a function's, which the importer may have refined."""
    found, refined = set(names & inputs.symbols.keys()), names - inputs.symbols.keys()
    for shape, type in zip(inputs.shapes, functions.argument_types(function)):
        for declared, length in zip(shape, type.shape):
            if not refined.isdisjoint(sizes.find_symbols(length)):
                found |= sizes.find_symbols(declared).keys()
    return found


def _describe_output(value: ValueInfoProto) -> TensorInfo:
    tensor, dtype = value.type.tensor_type, None
    with suppress(Error):
        dtype = dtype_for(tensor.elem_type).numpy
    lengths = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in tensor.shape.dim
    )
    return TensorInfo(value.name, dtype, tuple(lengths) if tensor.HasField("shape") else None)


def _copy_to_host(given: Any, wanted: ModelInput) -> Array:
    try:
        array = as_host_array(given, f"input '{wanted.name}'")
    except Error:
        raise Error(f"input '{wanted.name}' decides a shape, so it must be a host array") from None
    if array.dtype != wanted.dtype.numpy:
        raise Error(
            f"input '{wanted.name}' must be {wanted}, but is {describe(array.shape, array.dtype)}"
        )
    memory.require(2 * array.nbytes, f"keeping the values of '{wanted.name}'")
    return array.copy()

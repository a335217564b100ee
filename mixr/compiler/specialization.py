"""Compile ONNX models. One with open shapes has to wait for its inputs before it can compile."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.compiler.lowering import apply_user_passes, compile_function
from mixr.frontend.onnx import Model, NeedsValues, import_model
from mixr.frontend.onnx.model import Shapes
from mixr.frontend.onnx.node_names import find_kept_nodes
from mixr.runtime.arrays import Array, as_host_array, describe
from mixr.runtime.program import Program, StaticProgram, expect_count
from mixr.support import forks, memory
from mixr.support.errors import Error, report_resource_errors


@dataclass(frozen=True)
class ModelCompiler:
    """A model compiler holds a model with all the settings of `mixr.compile` but its shapes."""

    model: Model
    target: targets.Target
    simulate: bool
    precision: str | None
    keep: Sequence[str]
    passes: Sequence[ModulePass]

    def make_program(self, shapes: Shapes) -> Program:
        """Compile now if every shape is known, and otherwise on first use."""
        find_kept_nodes(self.model, self.keep)  # An unknown name is refused now.
        fixed = self.model.resolve(shapes)
        if len(fixed) < len(self.model.inputs):
            return SpecializingProgram(self, shapes, set())
        try:
            return self.compile(fixed, {})
        except NeedsValues as need:
            return SpecializingProgram(self, shapes, set(need.names))

    @report_resource_errors()
    @plugins.report_errors()
    def compile(self, shapes: Shapes, values: Mapping[str, Array]) -> StaticProgram:
        function, weights = import_model(self.model, shapes, values, self.keep)
        function = apply_user_passes(function, self.passes, self.target)
        return compile_function(function, self.target, self.simulate, weights, self.precision)


class SpecializingProgram(Program):
    """This program compiles for each new set of shapes, and of input values that decide a shape."""

    def __init__(self, compiler: ModelCompiler, fixed_shapes: Shapes, shape_inputs: set[str]):
        self._compiler, self._model = compiler, compiler.model
        self._inputs, self._fixed_shapes = compiler.model.inputs, fixed_shapes
        self._shape_inputs = shape_inputs
        """The values of these inputs are known to decide a shape."""
        self._programs: dict[Any, StaticProgram] = {}
        self._latest: StaticProgram | None = None
        self._lock = forks.ForkSafeLock()

    @property
    def _static(self) -> StaticProgram:
        if self._latest is None:
            raise Error(
                "this model compiles when it first sees its inputs: run it, or give shapes="
            )
        return self._latest

    def _specialize(self, inputs: Sequence[Any]) -> StaticProgram:
        expect_count(inputs, self.input_names, "inputs")
        given = dict(zip(self.input_names, inputs))
        shapes = {name: _read_shape(x, name) for name, x in given.items()}
        for name, fixed in self._fixed_shapes.items():
            if shapes[name] != tuple(fixed):
                raise Error(
                    f"input '{name}' must have shape {tuple(fixed)}, but has {shapes[name]}"
                )
        with self._lock:
            while True:
                try:
                    program = self._latest = self._find_or_compile(shapes, given)
                    return program
                except NeedsValues as need:
                    self._shape_inputs |= need.names

    def _find_or_compile(self, shapes: Shapes, given: Mapping[str, Any]) -> StaticProgram:
        values = {
            each.name: _copy_to_host(given[each.name], each)
            for each in self._inputs
            if each.name in self._shape_inputs
        }
        key = tuple(shapes.values()), tuple((name, x.tobytes()) for name, x in values.items())
        if key not in self._programs:
            self._programs[key] = self._compiler.compile(self._model.resolve(shapes), values)
        return self._programs[key]

    @property
    def target(self) -> str:
        return self._compiler.target.name

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._inputs]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self._model.graph.output]

    def __call__(self, *inputs: Any) -> list[Array]:
        try:  # Shapes that it has met before need only a look-up.
            program = self._latest = self._programs[tuple([x.shape for x in inputs]), ()]
        except (AttributeError, KeyError, TypeError):
            program = self._specialize(inputs)
        return program(*inputs)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        self._specialize(inputs).launch(inputs, outputs, stream)

    def save(self, path: str | os.PathLike[str]) -> None:
        cause = "give shapes="
        if self._shape_inputs:
            cause = f"the values of {', '.join(sorted(self._shape_inputs))} decide its shapes"
        raise Error(f"only a program with fixed shapes can be saved: {cause}")


def _read_shape(given: Any, name: str) -> tuple[int, ...]:
    """Return an input's shape without converting it, which a device tensor would refuse."""
    try:
        return tuple(map(operator.index, given.shape))
    except (AttributeError, TypeError):
        return as_host_array(given, f"input '{name}'").shape


def _copy_to_host(given: Any, wanted: Any) -> Array:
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

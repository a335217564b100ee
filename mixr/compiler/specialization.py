"""Programs for ONNX models, which may have to wait for their inputs before they can compile."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.compiler.lowering import apply_user_passes, compile_function
from mixr.frontend.onnx import Model, NeedsValues, import_model
from mixr.frontend.onnx.model import Shapes
from mixr.frontend.onnx.node_names import find_kept_nodes
from mixr.runtime.arrays import Array, as_host_array, describe
from mixr.runtime.executable import Executable
from mixr.runtime.program import Program, executable_of, expect_count
from mixr.support import forks, memory
from mixr.support.errors import Error, report_resource_errors


def compile_model(
    model: Model,
    target: targets.Target,
    simulate: bool,
    shapes: Shapes,
    precision: str | None,
    keep: Sequence[str],
    passes: Sequence[ModulePass],
) -> Program:
    """Compiled now if its shapes are known, and otherwise on first use."""
    find_kept_nodes(model, keep)  # An unknown name is refused now, and not on first use.
    program = Specializing(model, target, simulate, shapes, precision, keep, passes)
    fixed = model.resolve(shapes)
    if len(fixed) == len(model.inputs):
        try:
            return program.compiled(fixed, {})
        except NeedsValues as need:
            program.deciding |= need.names
    return program


class Specializing(Program):
    """Compiles for each new set of shapes, and of the inputs whose values decide a shape."""

    def __init__(
        self,
        model: Model,
        target: targets.Target,
        simulate: bool,
        shapes: Shapes,
        precision: str | None,
        keep: Sequence[str],
        passes: Sequence[ModulePass],
    ):
        self.model, self.inputs, self.shapes, self.precision = (
            model,
            model.inputs,
            shapes,
            precision,
        )
        self.chip, self.simulate, self._simulated_kernels = target, simulate, None
        self.keep, self.passes = keep, passes
        self.deciding: set[str] = set()
        self.programs: dict[Any, Program] = {}
        self.latest: Program | None = None
        self.lock = forks.ForkSafeLock()

    @report_resource_errors()
    @plugins.report_errors()
    def compiled(self, shapes: Shapes, values: Mapping[str, Array]) -> Program:
        function, weights = import_model(self.model, shapes, values, self.keep)
        function = apply_user_passes(function, self.passes, self.chip)
        return compile_function(function, self.chip, self.simulate, weights, self.precision)

    def _specialize(self, inputs: Sequence[Any]) -> Program:
        expect_count(inputs, self.input_names, "inputs")
        given = dict(zip(self.input_names, inputs))
        shapes = {name: _shape_of(x, name) for name, x in given.items()}
        for name, fixed in self.shapes.items():
            if shapes[name] != tuple(fixed):
                raise Error(
                    f"input '{name}' must have shape {tuple(fixed)}, but has {shapes[name]}"
                )
        with self.lock:
            while True:
                values = {
                    each.name: _on_host(given[each.name], each)
                    for each in self.inputs
                    if each.name in self.deciding
                }
                key = (
                    tuple(shapes.values()),
                    tuple((name, x.tobytes()) for name, x in values.items()),
                )
                try:
                    if key not in self.programs:
                        self.programs[key] = self.compiled(self.model.resolve(shapes), values)
                except NeedsValues as need:
                    self.deciding |= need.names
                    continue
                self.latest = self.programs[key]
                return self.latest

    @property
    def target(self) -> str:
        return self.chip.name

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self.model.graph.output]

    @property
    def _executable(self) -> Executable:
        if self.latest is None:
            raise Error(
                "this model compiles when it first sees its inputs: run it, or give shapes="
            )
        return executable_of(self.latest)

    def __call__(self, *inputs: Any) -> list[Array]:
        try:  # Shapes that it has met before need no more than a look.
            program = self.latest = self.programs[tuple([x.shape for x in inputs]), ()]
        except (AttributeError, KeyError, TypeError):
            program = self._specialize(inputs)
        return program(*inputs)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        self._specialize(inputs).launch(inputs, outputs, stream)

    def save(self, path: str | os.PathLike[str]) -> None:
        cause = (
            f"the values of {', '.join(sorted(self.deciding))} decide its shapes"
            if self.deciding
            else "give shapes="
        )
        raise Error(f"only a program with fixed shapes can be saved: {cause}")


def _shape_of(given: Any, name: str) -> tuple[int, ...]:
    """A device tensor tells its shape, and cannot be converted."""
    try:
        return tuple(map(operator.index, given.shape))
    except (AttributeError, TypeError):
        return as_host_array(given, f"input '{name}'").shape


def _on_host(given: Any, wanted: Any) -> Array:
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

"""A symbolic program has kernels that take their sizes at run time, so one compile serves all shapes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.frontend import mlir
from mixr.runtime import binding
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.program import Program, StaticProgram
from mixr.support.errors import Error
from mixr.transforms.graph.specialize import specialize_module


class SymbolicProgram(Program):
    def __init__(self, executable: Executable, simulated: Sequence[FuncOp] | None = None):
        self._template, self._nests = executable, simulated
        self._latest: StaticProgram | None = None

    @property
    def _static(self) -> StaticProgram:
        return self._latest or StaticProgram(self._template, self._nests)

    def _specialize(self, inputs: Sequence[Any]) -> StaticProgram:
        arguments = self._template.plan.arguments
        return self._bind(binding.solve_symbols(arguments, [x.shape for x in inputs]))

    def _bind(self, values: sizes.Values) -> StaticProgram:
        template = self._template
        plan = binding.bind(template.plan, values)
        numbers = {kernel.name: i for i, kernel in enumerate(template.kernels)}
        used = [numbers[launch.kernel] for launch in plan.launches + plan.init_launches]
        text = template.graph_text
        if text:
            specialize_module(module := template._module.clone(), values)
            text = mlir.text_of(module)
        kernels = [template.kernels[i] for i in used]
        bound = replace(template, plan=plan, kernels=kernels, graph_text=text)
        self._latest = StaticProgram(bound, self._nests and [self._nests[i] for i in used])
        return self._latest

    def __call__(self, *inputs: Any) -> list[Array]:
        return self._specialize(inputs)(*inputs)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any = 0) -> None:
        self._specialize(inputs).launch(inputs, outputs, stream)

    def save(self, path: str | os.PathLike[str]) -> None:
        raise Error("a program with open axes cannot be saved")


def bind_sizes(program: Program, values: sizes.Values) -> StaticProgram:
    """Return the program with static shapes that runs a symbolic one's kernels at these sizes."""
    assert isinstance(program, SymbolicProgram)
    return program._bind(values)


def ranges_of(program: Program) -> dict[str, SizeRange]:
    """Return the range of each of a program's symbols. A static program has none."""
    return dict(program._template.plan.ranges) if isinstance(program, SymbolicProgram) else {}

"""Compile a graph of PyTorch's ATen operators. Its symbolic sizes stay open, wherever it allows."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import targets
from mixr.algebra import sizes
from mixr.compiler.imported import ImportedSource
from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.values import dtype_for, example_of
from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import InputShapes, Shape
from mixr.runtime.resources import Resources
from mixr.runtime.tensor_info import TensorInfo, describe_size

Import = Callable[[sizes.Values], tuple[FuncOp, list[Array]]]
"""This imports the graph with numbers for some of its symbols."""


class AtenSource(ImportedSource):
    """This source is an `AtenGraph`. A call outside the ranges that PyTorch traced it for is refused."""

    def __init__(
        self,
        graph: AtenGraph,
        import_with: Import,
        target: targets.Target,
        simulate: bool,
        resources: Resources,
        precision: str | None = None,
        passes: Sequence[ModulePass] = (),
    ):
        super().__init__(graph.name, target, simulate, precision, passes, resources)
        self._graph, self._import_with = graph, import_with
        shapes = graph.list_shapes(graph.symbols)
        self.input_names, self.output_names = list(shapes), list(graph.outputs)
        self.inputs = self._declared = InputShapes(self.input_names, list(shapes.values()))
        self.ranges = self.limits = graph.ranges

    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        return self._declared, self._declared.solve(shapes)

    def _import(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]]:
        return self._import_with(fixed)

    def describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        inputs, outputs = (
            [
                TensorInfo(name, dtype_for(example_of(x).dtype).numpy, None)
                for name, x in each.items()
            ]
            for each in (self._graph.inputs, self._graph.outputs)
        )
        shapes = (tuple(map(describe_size, shape)) for shape in self._declared.shapes)
        return [TensorInfo(x.name, x.dtype, shape) for x, shape in zip(inputs, shapes)], outputs

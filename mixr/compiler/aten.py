"""Compile a graph of PyTorch's ATen operators. Its symbolic sizes stay open, wherever it allows."""

from collections.abc import Callable, Collection, Mapping, Sequence

from xdsl.passes import ModulePass

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.compiler.imported import ImportedSource
from mixr.compiler.ranges import Dims, find_fixed, read_dims
from mixr.frontend.torch import AtenGraph, Imported, import_graph, import_if_open
from mixr.frontend.torch.exported import ExportedModel
from mixr.frontend.torch.values import dtype_for, example_of
from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import InputShapes, Shape, check_shape
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.runtime.tensor_info import TensorInfo, describe_size
from mixr.support.errors import Error
from mixr.transforms.graph.precision import Precision

Import = Callable[[sizes.Values], Imported]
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
        precision: Precision | None = None,
        passes: Sequence[ModulePass] = (),
        fixed: Mapping[str, int] = {},
        ranges: Mapping[str, SizeRange] = {},
    ):
        """Some symbols are `fixed` for all calls, and some have other `ranges` than the graph's."""
        super().__init__(graph.name, target, simulate, precision, passes, resources)
        self._graph, self._import_with, self._fixed = graph, import_with, fixed
        shapes = graph.list_shapes({**graph.symbols, **fixed})
        self.input_names, self.output_names = list(shapes), list(graph.outputs)
        self.inputs = self._declared = InputShapes(self.input_names, list(shapes.values()))
        self.ranges = self.limits = {
            x: each for x, each in {**graph.ranges, **ranges}.items() if x not in fixed
        }

    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        return self._declared, self._declared.solve(shapes)

    def _import(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> Imported:
        return self._import_with({**self._fixed, **fixed})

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


def compile_exported(
    model: ExportedModel,
    shapes: Mapping[str, Sequence[int]],
    dims: Dims | None,
    keep: Collection[str],
    target: targets.Target,
    simulate: bool,
    resources: Resources,
    precision: Precision | None,
    passes: Sequence[ModulePass],
) -> Program:
    """Compile a program of `torch.export`, with the arguments of `mixr.compile`."""
    graph = model.graph
    try:
        fixed = graph.solve_shapes({name: check_shape(x, name) for name, x in shapes.items()})
        ranges = read_dims(dims, {name: name for name in graph.symbols})
        fixed = find_fixed(dims, {name: name for name in graph.symbols}) | fixed
        graph.check_ranges(ranges | {name: SizeRange(n, n, n) for name, n in fixed.items()})

        unused = [*filter(None, [import_if_open(graph, fixed, ranges, keep)])]

        def import_with(values: sizes.Values) -> Imported:
            return (
                unused.pop()
                if unused and values == fixed
                else import_graph(graph, values, ranges, keep)
            )

        settings = target, simulate, resources, precision, passes, fixed, ranges
        return AtenSource(graph, import_with, *settings).make_program()
    except Error as error:
        raise error.at(model.name) from None

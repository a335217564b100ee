"""A source is a model or a graph with open axes, which can be compiled with any of them fixed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mixr import plugins, targets
from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import InputShapes, Shape
from mixr.runtime.plan import TensorSpec
from mixr.runtime.resources import Resources
from mixr.runtime.symbolic import Compiled
from mixr.runtime.tensor_info import TensorInfo
from mixr.support.errors import report_resource_errors

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp
    from xdsl.passes import ModulePass

    from mixr.transforms.graph.precision import Precision


class Source(ABC):
    """A source holds all the settings of `mixr.compile`, and the memory that its programs share."""

    target: targets.Target
    input_names: list[str]
    output_names: list[str]
    inputs: InputShapes | None
    """These are the inputs as they are declared, unless the rank of one is unknown."""
    ranges: Mapping[str, SizeRange]
    """This has the range of each symbol of the declared inputs."""
    limits: Mapping[str, SizeRange]
    """A call outside one of these ranges is refused."""
    shape_inputs: frozenset[str] = frozenset()
    """The values of these inputs are known to decide a shape."""
    _simulate: bool
    _precision: Precision | None
    _passes: Sequence[ModulePass]

    def __init__(self, resources: Resources):
        self.resources = resources

    @abstractmethod
    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        """Return open shapes of which a call's are one case, and the values of their symbols."""

    @abstractmethod
    def compile(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> Compiled | None:
        """Compile with numbers for some symbols, and the values of the inputs that decide a shape.

        This raises NeedsStatic for other symbols, and returns None if `shape_inputs` has grown.
        """

    @abstractmethod
    def describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        """Return what is known of the inputs and the outputs without compiling."""

    @property
    def is_on_host(self) -> bool:
        return self._simulate or isinstance(self.target, targets.Cpu)

    @abstractmethod
    def read_graph(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]] | None:
        """Return the function that `compile` would compile, and its weights."""

    def compile_graph(self, function: FuncOp, weights: Sequence[Array]) -> Compiled:
        """Compile a function with this source's settings."""
        # A saved program that holds for its calls needs no compiler.
        from mixr.compiler.stages import compile_graph

        settings = self.target, self._simulate, weights, self._precision, self._passes
        return compile_graph(function, *settings, self.resources)

    def fix_total_lengths(self, capacity: int | None) -> dict[str, Array]:
        """Return a value for each input that only says how long a cache is."""
        return {}

    def read_shape_inputs(self, inputs: Sequence[Any]) -> dict[str, Array]:
        """Return a copy of each of a call's inputs that decides a shape."""
        return {}


class GraphSource(Source):
    """This source is a function with symbols, from MLIR or from a saved program."""

    def __init__(
        self,
        read_function: Callable[[], FuncOp],
        arguments: Sequence[TensorSpec],
        results: Sequence[TensorSpec],
        ranges: Mapping[str, SizeRange],
        target: targets.Target,
        simulate: bool,
        resources: Resources,
        weights: Sequence[Array] = (),
        precision: Precision | None = None,
        passes: Sequence[ModulePass] = (),
    ):
        """The function is read only for a compile, which a saved program may never need."""
        super().__init__(resources)
        self._read_function, self._tensors = read_function, (arguments, results)
        self.target, self._simulate, self._weights = target, simulate, weights
        self._precision, self._passes = precision, passes
        self.input_names, self.output_names = ([x.name for x in each] for each in self._tensors)
        self.inputs = self._declared = InputShapes(self.input_names, [x.shape for x in arguments])
        self.ranges = ranges
        self.limits = {name: x for name, x in ranges.items() if x.high is not None or x.low > 1}

    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        return self._declared, self._declared.solve(shapes)

    @report_resource_errors()
    @plugins.report_errors()
    def compile(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> Compiled:
        return self.compile_graph(*self.read_graph(inputs, fixed, values))

    def read_graph(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]]:
        from mixr.compiler.lowering import fix_symbols

        return fix_symbols(self._read_function(), fixed), list(self._weights)

    def describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        arguments, results = (list(map(TensorInfo.of, each)) for each in self._tensors)
        return arguments, results

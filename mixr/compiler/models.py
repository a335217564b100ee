"""Compile ONNX models. The axes that a model leaves open stay open, wherever its graph allows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from onnx import ValueInfoProto
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import targets
from mixr.algebra import sizes
from mixr.algebra.sizes import Unfit
from mixr.compiler.imported import ImportedSource
from mixr.compiler.ranges import Dims, find_fixed, read_dims
from mixr.frontend.onnx import Model, NeedsValues, find_open_shapes, import_model, name_dims
from mixr.frontend.onnx.caches import fix_total_lengths
from mixr.frontend.onnx.model import ModelInput, Shapes, dtype_for
from mixr.frontend.onnx.node_names import find_kept_nodes
from mixr.frontend.onnx.open_shapes import guess_ranges
from mixr.runtime.arrays import Array, as_host_array, describe
from mixr.runtime.input_shapes import InputShapes, Shape, format_size
from mixr.runtime.resources import Resources
from mixr.runtime.tensor_info import TensorInfo, describe_size
from mixr.support import memory
from mixr.support.errors import Error
from mixr.support.lru import LruCache
from mixr.transforms.graph.precision import Precision

MAX_LOOSENED = 32


class ModelSource(ImportedSource):
    """This source is an ONNX model. It compiles on first use, unless its shapes or ranges are known."""

    def __init__(
        self,
        model: Model,
        shapes: Shapes,
        dims: Dims | None,
        target: targets.Target,
        simulate: bool,
        precision: Precision | None,
        keep: Sequence[str],
        passes: Sequence[ModulePass],
        resources: Resources,
    ):
        super().__init__(model.name, target, simulate, precision, passes, resources)
        find_kept_nodes(model, keep)  # An unknown name is refused now.
        self._model, self._keep = model, keep
        self.input_names = [each.name for each in model.inputs]
        self.output_names = [each.name for each in model.graph.output]
        self.limits = self._limits = read_dims(dims, name_dims(model))
        lengths = {name: sizes.symbol(name, not x.low) for name, x in self._limits.items()}
        lengths |= find_fixed(dims, name_dims(model))
        self._declared = {
            name: tuple(sizes.substitute(n, lengths) for n in shape)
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

    def match(self, shapes: tuple[Shape, ...]) -> tuple[InputShapes, dict[str, int]]:
        if self.inputs:
            with suppress(Unfit):
                return self.inputs, self.inputs.solve(shapes)
        given = dict(zip(self.input_names, shapes))
        for name, fixed in self._fixed_shapes.items():
            if given[name] != fixed:
                raise Error(f"input '{name}' must have shape {fixed}, but has {given[name]}")
        self._model.resolve(given)  # This refuses a rank or a length that the model fixes.
        for name, declared in self._declared.items():
            if any(n != m for n, m in zip(declared, given[name]) if not sizes.is_symbolic(n)):
                wanted = ", ".join(map(format_size, declared))
                raise Error(f"input '{name}' must have shape ({wanted}), but has {given[name]}")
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

    def _import(
        self, inputs: InputShapes, fixed: sizes.Values, values: Mapping[str, Array]
    ) -> tuple[FuncOp, list[Array]] | None:
        shapes = dict(zip(inputs.names, inputs.shapes))
        ranges = {name: each for name, each in self._limits.items() if name in inputs.symbols}
        try:
            return import_model(self._model, shapes, values, self._keep, ranges)
        except NeedsValues as need:
            self.shape_inputs |= need.names
            return None

    def fix_total_lengths(self, capacity: int | None) -> dict[str, Array]:
        return fix_total_lengths(self._model, capacity or 1)

    def read_shape_inputs(self, inputs: Sequence[Any]) -> dict[str, Array]:
        pairs = zip(self._model.inputs, inputs) if self.shape_inputs else ()
        return {
            x.name: _copy_to_host(given, x) for x, given in pairs if x.name in self.shape_inputs
        }

    def describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        shapes = {name: tuple(map(describe_size, shape)) for name, shape in self._declared.items()}
        inputs = [TensorInfo(x.name, x.dtype.numpy, shapes.get(x.name)) for x in self._model.inputs]
        return inputs, list(map(_describe_output, self._model.graph.output))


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

"""Make a program under test of an ONNX model, with its axes open wherever the model allows it."""

from collections.abc import Callable, Collection, Mapping, Sequence

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.frontend.onnx import Model, NeedsValues, find_open_shapes, import_model, name_dims
from mixr.frontend.onnx.default_shapes import DEFAULT_LENGTH, import_with_default_shapes
from mixr.runtime.arrays import Array
from mixr.verification.imported_subjects import OpenImporter, substitute_shapes
from mixr.verification.size_requests import (
    Shapes,
    SizeRequest,
)
from mixr.verification.subjects import (
    read_input_shapes,
)


class ModelImporter(OpenImporter):
    """This imports a model for a request. The axes of `fixed_shapes` get numbers, and others symbols.

    `value_of` takes the name and the shape of an input that decides a shape, and returns its values.
    """

    def __init__(
        self,
        model: Model,
        request: SizeRequest,
        fixed_shapes: Shapes,
        value_of: Callable[[str, Sequence[int]], Array],
        keep: Collection[str] = (),
    ):
        self.onnx, self.value_of, self.keep = model, value_of, keep
        model.bind_symbols(given := {**request.shapes, **fixed_shapes})  # It refuses a wrong shape.
        unranked = {each.name: given[each.name] for each in model.inputs if each.shape is None}
        super().__init__(model, request, find_open_shapes(model, unranked), given, name_dims(model))
        self.shapes = find_open_shapes(model, {**unranked, **fixed_shapes})
        self._fix(self.request.fixed)

    def import_function(self) -> tuple[FuncOp, list[Array]]:
        values: dict[str, Array] = {}
        ranges = {name: each for name, each in self.ranges.items() if name in self.symbols}
        while True:
            try:
                return import_model(self.onnx, self.shapes, values, self.keep, ranges)
            except NeedsValues as need:
                names = sorted(need.names)
            values |= {x: self.value_of(x, self.given_shapes.get(x, self.shapes[x])) for x in names}

    def _find_default_lengths(self, lengths: Mapping[str, int]) -> dict[str, int]:
        bound = substitute_shapes(self.shapes, lengths)
        shapes = {name: shape for name, shape in bound.items() if not sizes.is_symbolic(*shape)}
        function, _ = import_with_default_shapes(self.onnx, shapes, self.value_of, self.keep)
        return self._read_lengths(read_input_shapes(function))

    @property
    def _defaults(self) -> dict[str, int]:
        shapes = {name: [1, *[DEFAULT_LENGTH] * len(x)] for name, x in self.declared.items()}
        return self._read_lengths(shapes)

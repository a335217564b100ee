"""The ONNX importer turns a model into a `migraphx` function and its weights."""

from mixr.frontend.onnx import (  # noqa: F401 - importing them registers their operators.
    activations,
    contrib,
    control_flow,
    convolutions,
    elementwise,
    indexing,
    matmuls,
    noise,
    pools,
    quantization,
    recurrences,
    reductions,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    slices,
)
from mixr.frontend.onnx.importer import NeedsValues, import_model, import_with_value_callback
from mixr.frontend.onnx.model import Model
from mixr.frontend.onnx.open_shapes import find_open_shapes, name_dims

__all__ = [
    "Model",
    "NeedsValues",
    "import_with_value_callback",
    "import_model",
    "find_open_shapes",
    "name_dims",
]

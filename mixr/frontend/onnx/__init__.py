"""ONNX models as migraphx functions."""

from mixr.frontend.onnx import (  # noqa: F401 - importing them registers their operators.
    activations,
    control,
    convolutions,
    elementwise,
    indexing,
    linear,
    quantization,
    reductions,
    shapes,
)
from mixr.frontend.onnx.importer import NeedsValues, import_asking, import_model
from mixr.frontend.onnx.model import Model

__all__ = ["Model", "NeedsValues", "import_asking", "import_model"]

"""Tell an ONNX model and a program of PyTorch from MLIR, without loading any of their readers."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeGuard

from mixr.support.errors import Error

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model
    from mixr.frontend.torch.exported import ExportedModel

IR_VERSION_TAG = b"\x08"


def is_model(source: object) -> bool:
    """Tell whether a source is ONNX. A file of another name is if it starts as every model does."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, bytes) or type(source).__name__ == "ModelProto"
    if "\n" in (name := str(source)) or name.lower().endswith(".onnx"):
        return "\n" not in name
    with suppress(OSError, ValueError):
        if os.path.isfile(name):  # A pipe would lose what is read of it.
            with open(name, "rb") as file:
                return file.read(1) == IR_VERSION_TAG
    return False


def is_onnx_model(model: object) -> "TypeGuard[Model]":
    """Tell whether a model that has been read is from ONNX."""
    return type(model).__name__ == "Model"


def is_exported(source: object) -> bool:
    """Tell whether a source is a program of `torch.export`, or names a file of one."""
    if isinstance(source, str | os.PathLike):
        return "\n" not in (name := str(source)) and name.lower().endswith(".pt2")
    return type(source).__name__ == "ExportedProgram"


def is_torch_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def read_exported(source: Any) -> "ExportedModel":
    if not find_spec("torch"):
        raise Error("reading an exported program needs PyTorch: pip install torch", str(source))
    from mixr.frontend.torch.exported import ExportedModel

    return ExportedModel(source)


def is_imported(source: object) -> bool:
    """Tell whether a source is a model that an importer reads, and not MLIR."""
    return is_exported(source) or is_model(source)

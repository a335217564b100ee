"""Tell an ONNX model from MLIR, without loading either reader."""

import os
from contextlib import suppress

IR_VERSION_TAG = b"\x08"


def is_model(source: object) -> bool:
    """Tell whether a source is ONNX. A file of another name is if it starts as every model does."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, bytes) or type(source).__name__ == "ModelProto"
    if "\n" in (name := str(source)) or name.lower().endswith((".onnx", ".mlir")):
        return "\n" not in name and name.lower().endswith(".onnx")
    with suppress(OSError, ValueError):
        if os.path.isfile(name):  # A pipe would lose what is read of it.
            with open(name, "rb") as file:
                return file.read(1) == IR_VERSION_TAG
    return False

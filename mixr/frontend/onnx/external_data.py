"""The files in which a model keeps weights outside itself. They must be in its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import TensorProto

from mixr.frontend.onnx.protobuf_reader import read_model
from mixr.support.errors import Error


def location_of(tensor: TensorProto) -> str:
    return {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


def path_of(location: str, model: Path) -> Path:
    path, folder = (model.parent / location).resolve(), model.parent.resolve()
    # A hub's cache links the model and its data into one other folder.
    beside_real_file = path.parent == model.resolve().parent and "/" not in location
    if not path.is_relative_to(folder) and not beside_real_file:
        raise Error(f"its external data '{location}' is outside the model's folder")
    if not path.is_file():
        raise Error(f"its external data '{location}' is missing from {folder}")
    return path


def files_of(model: Path) -> dict[str, Path]:
    """By their locations, which are all below the model's folder."""
    locations = {location_of(tensor) for tensor in _external_tensors(read_model(model)[0])}
    try:
        for location in locations:
            if Path(location).is_absolute() or ".." in Path(location).parts:
                raise Error(f"its external data '{location}' is not named from the model's folder")
        return {location: path_of(location, model) for location in locations}
    except (Error, ValueError, TypeError) as fault:
        raise Error(str(fault), str(model)) from None


def _external_tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield from [message] * (message.data_location == TensorProto.EXTERNAL)
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(inner)

"""A model may keep its weights in other files (ONNX's external data), inside its own folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import TensorProto

from mixr.frontend.onnx.protobuf_reader import read_model
from mixr.support.errors import Error


def get_data_location(tensor: TensorProto) -> str:
    """Return the name of the file that holds an external tensor, relative to the model."""
    return {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


def resolve_data_path(location: str, model: Path) -> Path:
    """Return the path of a data file, and refuse one that is missing or outside the folder."""
    path, folder = (model.parent / location).resolve(), model.parent.resolve()
    # A hub's cache links the model and its data into one other folder.
    beside_real_file = path.parent == model.resolve().parent and "/" not in location
    if not path.is_relative_to(folder) and not beside_real_file:
        raise Error(f"its external data '{location}' is outside the model's folder")
    if not path.is_file():
        raise Error(f"its external data '{location}' is missing from {folder}")
    return path


def find_data_files(model: Path) -> dict[str, Path]:
    """Return the path of each of a model's data files, by its location in the model's folder."""
    locations = {
        get_data_location(tensor) for tensor in _walk_external_tensors(read_model(model)[0])
    }
    try:
        for location in locations:
            if Path(location).is_absolute() or ".." in Path(location).parts:
                raise Error(f"its external data '{location}' is not named from the model's folder")
        return {location: resolve_data_path(location, model) for location in locations}
    except (Error, ValueError, TypeError) as error:
        raise Error(str(error), str(model)) from None


def _walk_external_tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            is_repeated = not hasattr(value, "ListFields")
            messages = value if is_repeated else [value]
            for inner in messages:
                yield from _walk_external_tensors(inner)

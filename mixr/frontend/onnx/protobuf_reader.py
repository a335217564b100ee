"""Find a model file's weights in its protobuf encoding, so that each is read once, straight into an array.

Parsing the whole file would copy every weight three times.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import ModelProto

from mixr.support import files, limits
from mixr.support.errors import Error, describe_os_error

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
VARINT, DELIMITED, FIXED_SIZES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True)
class _Field:
    number: int
    """0 unless it is length-delimited."""
    whole: slice
    contents: range


def _varint(data: Any, at: int, end: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    raise DecodeError


def _fields(data: Any, span: range) -> Iterator[_Field]:
    start = span.start
    while start < span.stop:
        key, at = _varint(data, start, span.stop)
        if key & 7 in FIXED_SIZES:
            end = at + FIXED_SIZES[key & 7]
        elif key & 7 in (VARINT, DELIMITED):
            value, at = _varint(data, at, span.stop)
            end = at + value * (key & 7 == DELIMITED)
        else:
            raise DecodeError
        if end > span.stop:
            raise DecodeError
        yield _Field(key >> 3 if key & 7 == DELIMITED else 0, slice(start, end), range(at, end))
        start = end


def read_model(path: Path) -> tuple[ModelProto, dict[str, range]]:
    """The model with no raw data in its initializers, and where in the file that of each is."""
    try:
        with path.open("rb") as file:
            if not path.is_file() or not path.stat().st_size:
                return ModelProto.FromString(bytes(files.read_bounded(file))), {}
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse_without_weights(data)
    except (OSError, ValueError) as fault:
        raise Error(f"cannot read this file: {describe_os_error(fault)}", str(path)) from None
    except Error as fault:
        raise fault.at(str(path)) from None
    except DecodeError:
        raise Error("this is not an ONNX model, or it is cut off", str(path)) from None


def _parse_without_weights(data: Any) -> tuple[ModelProto, dict[str, range]]:
    model, places = ModelProto(), {}

    def merge(message: Any, span: range, apart: int) -> Iterator[range]:
        for count, field in enumerate(_fields(data, span), 1):
            limits.TEXT_OPS.check(count, "this model")
            if field.number == apart:
                yield field.contents
            else:
                message.MergeFromString(data[field.whole])

    for graph in merge(model, range(len(data)), GRAPH):
        for initializer in merge(model.graph, graph, INITIALIZER):
            tensor = model.graph.initializer.add()
            for raw in list(merge(tensor, initializer, RAW_DATA)):
                places[tensor.name] = raw
    return model, places

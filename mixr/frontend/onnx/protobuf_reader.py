"""Locate a model file's weights in the protobuf wire format, without parsing them.

Each weight is then read once, straight into an array. Parsing the whole file would copy every
weight three times.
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
    """A field has its whole encoding at `whole`, and its payload at `contents`."""

    number: int
    """The number is 0 unless the field is length-delimited."""
    whole: slice
    contents: range


def _read_varint(data: Any, offset: int, end: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = 0
    for i, byte in enumerate(data[offset : min(offset + 10, end)]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, offset + i + 1
    raise DecodeError


def _read_fields(data: Any, span: range) -> Iterator[_Field]:
    """Yield the fields of the message that is encoded in `span`."""
    start = span.start
    while start < span.stop:
        key, offset = _read_varint(data, start, span.stop)
        wire_type, number = key & 7, 0
        if wire_type in FIXED_SIZES:
            end = offset + FIXED_SIZES[wire_type]
        elif wire_type == VARINT:
            _, end = _read_varint(data, offset, span.stop)
        elif wire_type == DELIMITED:
            length, offset = _read_varint(data, offset, span.stop)
            number, end = key >> 3, offset + length
        else:
            raise DecodeError
        if end > span.stop:
            raise DecodeError
        yield _Field(number, slice(start, end), range(offset, end))
        start = end


def read_model(path: Path) -> tuple[ModelProto, dict[str, range]]:
    """Return the model without its initializers' raw data, and the byte range of each one's data."""
    try:
        with path.open("rb") as file:
            if not path.is_file() or not path.stat().st_size:
                return ModelProto.FromString(bytes(files.read_bounded(file))), {}
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse_without_weights(data)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read this file: {describe_os_error(error)}", str(path)) from None
    except Error as error:
        raise error.at(str(path)) from None
    except DecodeError:
        raise Error("this is not an ONNX model, or it is cut off", str(path)) from None


def _parse_without_weights(data: Any) -> tuple[ModelProto, dict[str, range]]:
    model, raw_data_ranges = ModelProto(), {}

    def merge_except(message: Any, span: range, excluded: int) -> Iterator[range]:
        """Parse `span` into `message`, but yield the payloads of field `excluded` unparsed."""
        for count, field in enumerate(_read_fields(data, span), 1):
            limits.TEXT_OPS.check(count, "this model")
            if field.number == excluded:
                yield field.contents
            else:
                message.MergeFromString(data[field.whole])

    for graph in merge_except(model, range(len(data)), GRAPH):
        for initializer in merge_except(model.graph, graph, INITIALIZER):
            tensor = model.graph.initializer.add()
            for raw in list(merge_except(tensor, initializer, RAW_DATA)):
                raw_data_ranges[tensor.name] = raw
    return model, raw_data_ranges

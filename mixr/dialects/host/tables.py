"""Spell a table as the shortest decimal numbers that give its bits back, and read it quickly."""

import re
import struct
from typing import Any

from xdsl.dialects.builtin import (
    BytesAttr,
    DenseIntOrFPElementsAttr,
    TensorType,
    f32,
    f64,
    i32,
    i64,
)

from mixr.dialects.syntax import dtype_of

MAX_LISTED = 1 << 16
"""A larger table stays in hex, which is shorter and faster to read."""

_ROW = r"\[[-+\d.e, ]++\]"
_LISTED = re.compile(
    rf"<(?:(?P<vector>{_ROW})|\[(?P<rows>(?:\s*+{_ROW},)*+\s*+{_ROW})\])>"
    r" : tensor<(?P<shape>(?:\d{1,9}x){1,2})(?P<element>[fi](?:32|64))>",
    re.ASCII,
)
_FLOAT, _INTEGER = r"-?\d++\.\d*+(?:e[-+]?\d++)?", r"-?\d{1,19}+"
_ELEMENTS = {"f32": (f32, "f"), "f64": (f64, "d"), "i32": (i32, "i"), "i64": (i64, "q")}
"""Each element type has its code for `struct`."""


def format_rows(table: DenseIntOrFPElementsAttr) -> list[str] | None:
    """Return each row of a vector or a matrix in brackets, or None if it cannot be listed."""
    import numpy as np

    type, element = table.type, table.get_element_type()
    if element not in (f32, f64, i32, i64) or type.get_num_dims() not in (1, 2):
        return None
    values = np.frombuffer(table.data.data, dtype_of(element).numpy)
    if not 0 < values.size == type.element_count() <= MAX_LISTED or not np.isfinite(values).all():
        return None
    spell = _format_float if element in (f32, f64) else str
    return [f"[{', '.join(map(spell, row))}]" for row in values.reshape(-1, type.get_shape()[-1])]


def _format_float(value: Any) -> str:
    text = str(value)
    if type(value)(float(text)) != value:  # A reader rounds twice: to f64, and then to f32.
        text = repr(float(value))
    return text if "." in text else text.replace("e", ".0e")  # MLIR needs the point.


def read_rows(text: str, start: int) -> tuple[DenseIntOrFPElementsAttr, int] | None:
    """Read the `<[...]> : tensor<...>` of a table, and return it with the position of its end.

    xDSL's parser makes a token of each number, and takes twenty times as long. It is left with
    every other spelling, and with every error: for those this function returns None.
    """
    if not (found := _LISTED.match(text, start)):
        return None
    rows = [row[1:-1] for row in re.findall(_ROW, found["vector"] or found["rows"])]
    shape = [int(size) for size in found["shape"].split("x")[:-1]]
    element, code = _ELEMENTS[found["element"]]
    number, convert = (_FLOAT, float) if element in (f32, f64) else (_INTEGER, int)
    if shape[:-1] != ([] if found["vector"] else [len(rows)]) or not shape[-1]:
        return None
    if not all(re.fullmatch(f"{number}(?:, {number})*+", row) for row in rows):
        return None
    try:
        data = [struct.pack(f"<{shape[-1]}{code}", *map(convert, row.split(","))) for row in rows]
    except (struct.error, OverflowError):  # A row has another length, or a number is too large.
        return None
    table = DenseIntOrFPElementsAttr(TensorType(element, shape), BytesAttr(b"".join(data)))
    return table, found.end()

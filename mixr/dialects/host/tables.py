"""Spell a table as the shortest decimal numbers that read back to the same bits."""

from typing import Any

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, f32, f64, i32, i64

from mixr.dialects.syntax import dtype_of

MAX_LISTED = 1 << 16
"""A larger table stays in hex, which parses several hundred times faster."""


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

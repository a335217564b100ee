"""`--csv` writes a report as a table, with a row for each function or problem."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

from mixr.support.errors import escape_unprintable

Entry = dict[str, Any]
FIRST_COLUMNS = "file", "line", "problem", "function", "target", "device"
FORMULA = re.compile(r" *+(?:[=+@]|-.*[(|])")
"""A spreadsheet runs such a cell. A tuning key starts with a dash too, but can call nothing."""


def _summarize_timing(function: Entry) -> Entry:
    kernels, time = function.get("kernels", []), function.get("in_a_row_microseconds")
    if not time:
        return {"microseconds": function.get("microseconds")}
    return {
        "kernels": len(kernels),
        "microseconds": time,
        "tflops": sum(kernel["operations"] for kernel in kernels) / time / 1e6,
        "gbps": sum(kernel["bytes"] for kernel in kernels) / time / 1e3,
        "perf_config": _join_configs(kernels),
    }


def _summarize_tuning(function: Entry) -> Entry:
    kernels = function.get("kernels", [])
    times = {
        name: sum(kernel[name] * kernel["launches"] for kernel in kernels)
        for name in ("microseconds", "untuned_microseconds")
        if kernels and not any(kernel["pinned"] for kernel in kernels)
    }
    return {"kernels": len(kernels), **times, "perf_config": _join_configs(kernels)}


def _summarize_check(function: Entry) -> Entry:
    def find_worst(name: str) -> float | None:
        values = [output[name] for output in function.get("outputs", [])]
        return max(values, key=lambda x: (x != x, x), default=None)  # A NaN is the worst.

    return {
        "verdict": function["verdict"],
        "rms": find_worst("rms"),
        "largest": find_worst("largest"),
    }


def _join_configs(kernels: list[Entry]) -> str:
    return " ".join(dict.fromkeys(filter(None, (kernel["perf_config"] for kernel in kernels))))


COLUMNS: dict[str, tuple[str, Callable[[Entry], Entry]]] = {
    "perf": ("kernels microseconds tflops gbps perf_config", _summarize_timing),
    "tune": ("kernels microseconds untuned_microseconds perf_config", _summarize_tuning),
    "verify": ("verdict rms largest", _summarize_check),
}


def format_csv(action: str, report: Entry) -> str:
    """Return the table for the report that `--json` prints."""
    names, summarize = COLUMNS[action]
    columns, text = [*FIRST_COLUMNS, *names.split(), "error"], io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for entry in report.get("files", [report]):
        for row in _list_rows(entry, summarize):
            writer.writerow({name: _format_cell(x) for name, x in row.items()})
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    """Round a number, and make a text from a user's file one line that is plainly text."""
    if isinstance(value, str):
        return "'" * bool(FORMULA.match(value)) + escape_unprintable(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def _list_rows(entry: Entry, summarize: Callable[[Entry], Entry]) -> Iterator[Entry]:
    source = {name: entry.get(name) for name in ("file", "problem", "target")}
    source["line"] = entry["lines"][0] if "lines" in entry else None
    for function in entry["functions"]:
        facts = {name: function[name] for name in ("function", "target", "device")}
        yield source | facts | summarize(function)
    if entry.get("error"):
        yield source | {"error": entry["error"]}

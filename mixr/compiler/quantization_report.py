"""Report how wide each layer of a quantized program is, and why. Its graph records both."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.func import FuncOp

from mixr.dialects import functions, products
from mixr.dialects.syntax import get_attr
from mixr.runtime.program import Program, executable_of
from mixr.runtime.staged.program import find_stages, list_stages


class LayerWidth(NamedTuple):
    names: list[str]
    """These are the names that `keep` takes."""
    width: str
    reason: str | None
    """This says why the layer is wider than was asked for."""


@dataclass(frozen=True)
class QuantizationReport:
    layers: list[LayerWidth]
    error: float | None
    """This was measured on the calibration inputs. A loaded program does not know it."""

    def __repr__(self) -> str:
        return "\n".join([self.summarize(), *self._format_reasons()])

    def summarize(self) -> str:
        counts = Counter(layer.width for layer in self.layers).most_common()
        text = "products: " + (", ".join(f"{n} in {width}" for width, n in counts) or "none")
        if self.error is None:
            return text
        return f"{text}; relative RMS error {self.error:.3g} on the calibration inputs"

    def _format_reasons(self) -> Iterator[str]:
        for names, width, reason in self.layers:
            if reason:
                listed = ", ".join(map(repr, names)) or "a product"
                yield f"  {listed} stays in {width}, since {reason}"


def list_widths(graphs: Iterable[FuncOp]) -> list[LayerWidth]:
    return [
        LayerWidth(products.names_of(op), str(width), products.find_keep_reason(op))
        for graph in graphs
        for op in products.walk_products(functions.find_compiled_function(graph))
        if (width := get_attr(op, products.WIDTH))
    ]


def report_quantization(program: Program, error: float | None) -> QuantizationReport | None:
    """Return a program's report, or None if mixr quantized nothing in it."""
    staged = find_stages(program)
    parts = [stage.program for stage in list_stages(staged)] if staged else [program]
    layers = list_widths(x.graph for x in map(executable_of, parts) if x.graph_text)
    return QuantizationReport(layers, error) if layers or error is not None else None

"""Make a program under test of a program from `torch.export`, or of a module and its inputs."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.frontend.torch import import_graph
from mixr.frontend.torch.exported import ExportedModel, summarize_error
from mixr.frontend.torch.values import copy_to_host
from mixr.runtime.arrays import Array
from mixr.support.errors import Error
from mixr.verification.imported_subjects import OpenImporter
from mixr.verification.size_requests import Shapes, SizeRequest


class ExportedImporter(OpenImporter):
    """This imports an exported program for a request. The axes of `fixed_shapes` get numbers."""

    def __init__(
        self,
        model: ExportedModel,
        request: SizeRequest,
        fixed_shapes: Shapes,
        keep: Collection[str] = (),
    ):
        self.graph, self.keep = model.graph, keep
        declared = model.graph.list_shapes(model.graph.symbols)
        try:
            fixed = model.graph.solve_shapes(fixed_shapes)
            given = {**request.shapes, **fixed_shapes}
            model.graph.solve_shapes(given)
        except Error as error:
            raise error.at(model.name) from None
        super().__init__(model, request, declared, given, {x: x for x in model.graph.symbols})
        self._fix({**self.request.fixed, **fixed})
        lengths = {name: SizeRange(n, n, n) for name, n in (fixed | {**self.request.fixed}).items()}
        model.graph.check_ranges(self.ranges | lengths)

    def import_function(self) -> tuple[FuncOp, list[Array]]:
        lengths = self._read_lengths(self.shapes)
        fixed = {name: n for name, n in lengths.items() if name not in self.symbols}
        try:
            return import_graph(self.graph, fixed, self.ranges, self.keep)
        except Error as error:
            raise error.at(self.graph.name) from None

    def _read_lengths(self, shapes: Shapes) -> dict[str, int]:
        """An exported axis may be a multiple of its symbol, plus a number."""
        lengths: dict[str, int] = {}
        for name in self.declared.keys() & shapes.keys():
            for size, length in zip(self.declared[name], shapes[name]):
                for own, symbol in sizes.find_symbols(size).items():
                    if (line := sizes.solve_for(size, symbol)) and not sizes.is_symbolic(line[1]):
                        lengths.setdefault(own, (length - line[1]) // line[0])
        return lengths

    @property
    def _defaults(self) -> dict[str, int]:
        return {name: each.typical for name, each in self.graph.ranges.items()}

    def _find_default_lengths(self, lengths: Mapping[str, int]) -> dict[str, int]:
        return self._defaults


def export_module(module: torch.nn.Module, inputs: Any) -> tuple[ExportedModel, dict[str, Array]]:
    """Trace a module on its arguments, given in order or by name. Also return its inputs by name."""
    if inputs is None:
        raise Error("a module is traced on its inputs, so give them: mixr.verify(module, (x, y))")
    is_listed = isinstance(inputs, list | tuple)
    args, kwargs = (
        ((), {**inputs})
        if isinstance(inputs, Mapping)
        else ((*inputs,) if is_listed else (inputs,), {})
    )
    module = getattr(module, "_orig_mod", module)  # `torch.compile` has wrapped it.
    try:
        with torch.no_grad():
            model = ExportedModel(torch.export.export(module, args, kwargs))
    except Error:
        raise
    except Exception as error:  # The module's own code may raise anything.
        raise Error(f"torch.export cannot trace this module: {summarize_error(error)}") from None
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    return model, dict(
        zip(model.graph.inputs, map(copy_to_host, [*tensors, *model.state.values()]))
    )

"""Walk the nodes of an `AtenGraph`, and build one `migraphx` function."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.index import packed_strides
from mixr.algebra.sizes import NeedsStatic
from mixr.dialects import dims, products, signature
from mixr.dialects.control import has_control_flow
from mixr.dialects.migraphx import ContractionOp
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import i1
from mixr.frontend.builder.lengths import NeedsEqual
from mixr.frontend.builder.projections import merge_projections
from mixr.frontend.builder.refinement import OpenAxes
from mixr.frontend.builder.tensors import BYTE, Tensor, TensorBuilder
from mixr.frontend.torch.discontinuities import find_discontinuity_inputs
from mixr.frontend.torch.graph import SIZES_INPUT, AtenGraph
from mixr.frontend.torch.guards import list_requirements
from mixr.frontend.torch.nodes import IMPORTERS, Node, key_of
from mixr.frontend.torch.symbols import SymbolValues, find_dense_order
from mixr.frontend.torch.values import (
    SYMBOLIC,
    copy_to_host,
    describe_place,
    dtype_for,
    example_of,
    find_module_path,
    name_operator,
)
from mixr.support.errors import Error, OutOfMemory

Imported = tuple[FuncOp, list[Array]]
MAX_IMPORTS = 64
"""A graph is imported again after each refinement of its symbols, at most so often."""


class Unsupported(Error):
    """Some nodes cannot be imported. `reasons` has the reason for each, unless it is only a message."""

    reasons: Mapping[fx.Node, str] = {}

    @staticmethod
    def of(reasons: Mapping[fx.Node, str]) -> "Unsupported":
        firsts = {(name_operator(node), why): node for node, why in reversed([*reasons.items()])}
        listed = (f"{op} at {describe_place(x)}: {why}" for (op, why), x in firsts.items())
        error = Unsupported(f"cannot compile {'; '.join(reversed([*listed]))}")
        error.reasons = reasons
        return error


def import_graph(
    graph: AtenGraph,
    fixed: sizes.Values | None = None,
    ranges: Mapping[str, SizeRange] | None = None,
    keep: Collection[str] = (),
) -> Imported:
    """Return a graph's function, in a module of its own, and the flat weights that it takes last.

    Some symbols may be `fixed`, and some have other `ranges`. NeedsStatic names further symbols that
    have to be fixed. The contractions of the modules in `keep` are marked to stay in f32.
    """
    stated = {
        x: each
        for x, each in (graph.usual_ranges | {**(ranges or {})}).items()
        if x not in (fixed or ())
    }
    values = {name: (n,) for name, n in (graph.symbols | {**(fixed or {})}).items()}
    axes = OpenAxes(values, stated, stated)
    try:
        for _ in range(MAX_IMPORTS):
            try:
                return _build_function(graph, axes, keep)
            except NeedsEqual as need:
                axes.equate(need.a, need.b)
        raise sizes.refuse("too many of its lengths depend on each other", *axes.symbols.values())
    except NeedsStatic as need:
        raise axes.restate(need) from None


def import_if_open(
    graph: AtenGraph,
    fixed: sizes.Values | None = None,
    ranges: Mapping[str, SizeRange] | None = None,
    keep: Collection[str] = (),
) -> Imported | None:
    """Do as `import_graph`, but return None if more symbols have to be fixed. Other errors still show."""
    try:
        return import_graph(graph, fixed, ranges, keep)
    except NeedsStatic:
        typical = {name: each.typical for name, each in {**graph.ranges, **(ranges or {})}.items()}
        import_graph(graph, typical | {**(fixed or {})}, None, keep)
        return None


def _build_function(graph: AtenGraph, axes: OpenAxes, keep: Collection[str]) -> Imported:
    builder, values = TensorBuilder(axes.begin_import()), {x: n for x, (n,) in axes.shapes.items()}
    importer = _GraphImporter(builder, graph.read_symbols(values))
    shapes, arguments = graph.list_shapes(values), dict[str, Tensor]()
    builder.assumptions.requirements += list_requirements(graph.guards, importer.symbols)
    for name, node in graph.inputs.items():
        strides = importer.read_strides(example := example_of(node), shapes[name], graph.keeps_gaps)
        arguments[name] = builder.argument(shapes[name], dtype_for(example.dtype), strides)
        importer.values[node] = arguments[name]
    if hidden := shapes.get(SIZES_INPUT):
        arguments[SIZES_INPUT] = builder.argument(hidden, BYTE, [0] * len(hidden))
    builder.input_names = {x.value: name for name, x in arguments.items() if x.value}
    importer.values |= {node: builder.constant(array) for node, array in graph.constants.items()}
    importer.import_nodes(graph.nodes)

    results, layouts = list[Tensor](), list[Sequence[int] | None]()
    for name, node in graph.outputs.items():
        layout = graph.inputs[graph.overwrites[name]] if name in graph.overwrites else node
        results.append(result := importer.look_up(node))
        layouts.append(importer.read_strides(example_of(layout), result.shape, graph.keeps_gaps))
    module = builder.graph.module("forward", [*map(builder.value_of, results)], layouts)
    function = module.body.block.first_op
    assert isinstance(function, FuncOp)
    if axes.symbols:
        dims.write_ranges(function, axes.fit_ranges(builder.assumptions))
        dims.add_requirements(function, builder.assumptions.requirements)
    products.keep_in_module(module, keep)
    merge_projections(function, builder)
    booleans = [i for i, x in enumerate([*arguments.values(), *results]) if x.dtype is i1]
    signature.describe(function, list(arguments), list(graph.outputs), booleans)
    weights = signature.drop_unused_weights(function, builder.weights)
    if graph.overwrites and not has_control_flow(function):
        inputs, outputs = [*graph.inputs], [*graph.outputs]
        pairs = {outputs.index(new): inputs.index(old) for new, old in graph.overwrites.items()}
        signature.mark_overwrites(function, pairs)
    return function, weights


class _GraphImporter:
    """The graph importer hands each node to its operator's importer."""

    def __init__(self, builder: TensorBuilder, symbols: SymbolValues, has_shapes: bool = True):
        """Unless it `has_shapes`, the graph was traced on scalars that now stand for tensors."""
        self.builder, self.symbols, self.has_shapes = builder, symbols, has_shapes
        self.values: dict[fx.Node, Any] = {}

    def read_strides(
        self, example: torch.Tensor, shape: Sequence[int], keeps_gaps: bool
    ) -> list[int] | None:
        """Return the strides of a tensor that lies as an example does, or None if it is row-major."""
        if (order := find_dense_order(example)) is None:
            return [*map(self.symbols.read_size, example.stride())] if keeps_gaps else None
        moving = [axis for axis in order if shape[axis] != 1]
        if moving == sorted(moving) or 0 in shape:
            return None
        packed = packed_strides([shape[axis] for axis in order])
        return [packed[order.index(axis)] for axis in range(len(shape))]

    def look_up(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        if isinstance(example := example_of(node), SYMBOLIC):
            return self.symbols.read_number(example, self.builder)
        if node.op != "get_attr":
            return example
        held = operator.attrgetter(str(node.target))(node.graph.owning_module)
        is_tensor = isinstance(held, torch.Tensor)
        self.values[node] = self.builder.constant(copy_to_host(held)) if is_tensor else held
        return self.values[node]

    def import_nodes(self, nodes: Sequence[fx.Node], feeds_discontinuity: bool = False) -> None:
        """Import nodes in order. Raise one error for all that fail, by going on with stand-ins."""
        reasons, discontinuity_inputs = dict[fx.Node, str](), find_discontinuity_inputs(nodes)
        for node in nodes:
            if node.op != "call_function" or isinstance(example_of(node), SYMBOLIC):
                continue
            before = self.builder.graph.block.last_op
            try:
                is_exact = feeds_discontinuity or node in discontinuity_inputs
                self.values[node] = self._import_node(node, is_exact)
            except NeedsStatic as need:
                raise need.at(describe_place(node)) from None
            except Error as error:
                if isinstance(error, OutOfMemory) or not self.has_shapes:
                    raise
                reasons[node] = error.message
                try:
                    self.values[node] = self._make_stand_in(example_of(node))
                except Error:
                    break
            self._set_locations(node, before)
        if reasons:
            raise Unsupported.of(reasons)

    def _import_node(self, node: fx.Node, feeds_discontinuity: bool) -> Any:
        if node.target is operator.getitem:
            whole, position = node.args
            assert isinstance(whole, fx.Node)
            return self.look_up(whole)[position]
        if not (importer := IMPORTERS.get(key_of(node.target))):
            raise Error("mixr lacks this operator")
        sources = _name_arguments(node)
        arguments = {name: fx.map_arg(x, self.look_up) for name, x in sources.items()}
        import_subgraph = partial(self._import_subgraph, feeds_discontinuity=feeds_discontinuity)
        settings = self.symbols, import_subgraph, self._find_value, feeds_discontinuity
        results = importer(Node(self.builder, node, arguments, sources, *settings))
        return self._conform(results, example_of(node))

    def _find_value(self, node: fx.Node) -> Any:
        return self.look_up(node) if node.op == "get_attr" else self.values.get(node)

    def _import_subgraph(
        self, module: fx.GraphModule, arguments: Sequence[Any], feeds_discontinuity: bool
    ) -> Any:
        inner, nodes = _GraphImporter(self.builder, self.symbols, False), list(module.graph.nodes)
        inner.values |= zip(module.graph.find_nodes(op="placeholder"), arguments)
        inner.import_nodes(nodes, feeds_discontinuity)
        return fx.map_arg(nodes[-1].args[0], inner.look_up)

    def _conform(self, result: Any, example: Any) -> Any:
        """Give results the types that PyTorch inferred, and refuse any with another shape."""
        if isinstance(result, list | tuple):
            return [self._conform(*pair) for pair in zip(result, example)]
        if not isinstance(result, Tensor) or not isinstance(example, torch.Tensor):
            return result
        if self.has_shapes:
            estimate, wanted = self.builder.assumptions.estimate, self.symbols.read_shape(example)
            if result.shape != wanted and [*map(estimate, result.shape)] != [
                *map(estimate, wanted)
            ]:
                raise Error(f"mixr would give the shape {result.shape}, and PyTorch {wanted}")
        return result.to(dtype_for(example.dtype))

    def _make_stand_in(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return list(map(self._make_stand_in, example))
        if not isinstance(example, torch.Tensor):
            return example
        return self.builder.argument(self.symbols.read_shape(example), dtype_for(example.dtype))

    def _set_locations(self, node: fx.Node, before: Operation | None) -> None:
        """Give a node's place to the ops after `before`."""
        if (op := self.builder.graph.block.last_op) is before:
            return
        location = FileLineColLoc(StringAttr(describe_place(node)), IntAttr(0), IntAttr(0))
        while op is not None and op is not before:
            for each in op.walk() if op.regions else [op]:
                if isinstance(each, ContractionOp):
                    products.add_nodes(each, [find_module_path(node) or node.name])
                each.location = location
            op = op.prev_op


def _name_arguments(node: fx.Node) -> dict[str, Any]:
    """Return a node's arguments by name. Those of an operator with no schema go by their positions."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {str(i): x for i, x in enumerate(node.args)} | dict(node.kwargs)
    formals = node.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), node.args)) | dict(node.kwargs)
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}

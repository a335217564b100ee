"""Walk a model's graph, inlining functions, and build one migraphx function."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import products, signature
from mixr.dialects.migraphx import ContractionOp, shaped
from mixr.dtypes import i1
from mixr.frontend.onnx.batch_norms import CONV_BATCH_NORM, pair_batch_norms
from mixr.frontend.onnx.discontinuities import find_decisive_names
from mixr.frontend.onnx.function_bodies import prepare_call
from mixr.frontend.onnx.model import OLDEST_OPSET, Model, opsets_of, walk_nodes
from mixr.frontend.onnx.node_names import find_kept_nodes, name_of
from mixr.frontend.onnx.nodes import IMPORTERS, Importer, Node, NotConstant
from mixr.frontend.onnx.projections import merge_projections
from mixr.frontend.onnx.tensors import Network, Tensor
from mixr.reference.arrays import Array
from mixr.support import limits
from mixr.support.errors import Error

INVALID = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
"""What an importer meets in a node that breaks its operator's rules."""
MAX_KNOWN_ELEMENTS = 64
"""An input this small may decide a shape. The program is then compiled for each of its values."""


class NeedsValues(Exception):
    """The model's shapes depend on the values of these inputs."""

    def __init__(self, names: set[str]):
        self.names = names


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Tensor]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    """Those of the function being inlined."""
    depth: int = 0
    absent: frozenset[str] = frozenset()
    """The function's optional inputs that its caller left out."""
    importers: Mapping[str, Importer] = field(default_factory=dict)
    """Those that take the place of the usual ones in this function, but not in its subgraphs."""


def import_model(
    model: Model,
    shapes: Mapping[str, Sequence[int]],
    values: Mapping[str, Array],
    keep: Collection[str] = (),
) -> tuple[FuncOp, list[Array]]:
    """The function, in a module of its own, and the flat weights that are its last arguments.

    Every input is an argument, even one that `values` makes a constant. The products of the nodes
    in `keep` are marked to stay in f32.
    """
    try:
        _refuse_excess(model)
        _refuse_unsupported(model)
        return _imported(model, shapes, values, find_kept_nodes(model, keep))
    except Error as fault:
        raise fault.at(model.name) from None


def import_with_value_callback(
    model: Model,
    shapes: Mapping[str, Sequence[int]],
    value_of: Callable[[str], Array],
    keep: Collection[str] = (),
) -> tuple[FuncOp, list[Array]]:
    """The same, with `value_of` each input that turns out to decide a shape."""
    values: dict[str, Array] = {}
    while True:
        try:
            return import_model(model, shapes, values, keep)
        except NeedsValues as need:
            names = sorted(need.names)
        values |= {name: value_of(name) for name in names}


def _imported(
    model: Model, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Array], keep: set[str]
) -> tuple[FuncOp, list[Array]]:
    net, inputs = Network(), model.inputs
    arguments = {each.name: net.argument(shapes[each.name], each.dtype) for each in inputs}
    decisive = find_decisive_names(model.graph)
    graph = pair_batch_norms(model.graph, model.weights, decisive)
    constants = {
        name: net.constant(array) for name, array in (model.weights | dict(values)).items()
    }
    input_names = {t.value: name for name, t in arguments.items() if t.value}
    importer = _Importer(model, net, input_names, decisive)
    results = importer.graph(graph, [], _Scope(ChainMap(arguments | constants), model.opsets, {}))

    module = net.g.module("main_graph", [net.value_of(tensor) for tensor in results])
    function = module.body.block.first_op
    assert isinstance(function, FuncOp)
    products.keep_named(function, keep)
    merge_projections(function, net)
    tensors = [*arguments.values(), *results]
    booleans = [i for i, tensor in enumerate(tensors) if tensor.dtype is i1]
    signature.describe(function, list(arguments), [each.name for each in graph.output], booleans)
    return function, signature.drop_unused_weights(function, net.weights)


def _domain(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def _label(node: NodeProto) -> str:
    return f"node '{name_of(node)}'"


def _title(node: NodeProto) -> str:
    return f"{node.op_type.replace(CONV_BATCH_NORM, 'Conv')} {_label(node)}"


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(_domain(node), 1), _domain(node))
    except (onnx.defs.SchemaError, TypeError):  # A name that is not UTF-8 comes as bytes.
        return None


def _refuse_excess(model: Model) -> None:
    """Functions that call functions can stand for any number of nodes."""
    sizes: dict[Any, int] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        limits.NESTING.check(depth, "this model's chain of functions")
        count = 0
        for node in walk_nodes(nodes):
            key = node.domain, node.op_type, node.overload
            if key in model.functions and key not in sizes:
                sizes[key] = size(model.functions[key].node, depth + 1)
            count += 1 + sizes.get(key, 0)
            limits.GRAPH_OPS.check(count, "this model, with its functions inlined,")
        return count

    size(model.graph.node, 0)


def _refuse_unsupported(model: Model) -> None:
    """Lists every operator that is missing, each with one of its nodes."""
    missing: dict[str, str] = {}
    bodies = [(model.graph.node, model.opsets)]
    bodies += [(f.node, model.opsets | opsets_of(f)) for f in model.functions.values()]
    for node, opsets in ((node, opsets) for nodes, opsets in bodies for node in walk_nodes(nodes)):
        domain = _domain(node)
        if (node.domain, node.op_type, node.overload) in model.functions:
            continue
        if domain or node.op_type not in IMPORTERS:
            schema = _schema(node, opsets)
            if not schema or not (schema.has_function or schema.has_context_dependent_function):
                missing.setdefault(f"{domain}.{node.op_type}".lstrip("."), _label(node))
        elif opsets.get("", 0) < OLDEST_OPSET and any(
            a.name == "broadcast" for a in node.attribute
        ):
            missing.setdefault(f"{node.op_type} before opset {OLDEST_OPSET}", _label(node))
    if missing:
        listed = ", ".join(f"{op} ({node})" for op, node in missing.items())
        raise Error(f"these operators are not supported: {listed}")


class _Importer:
    def __init__(
        self, model: Model, net: Network, input_names: dict[SSAValue, str], decisive: set[str]
    ):
        self.model, self.net, self.input_names = model, net, input_names
        self.decisive = decisive
        self.is_decisive = False
        """That of the model's own node, which holds for its functions and subgraphs too."""
        self.count = 0
        """Of the nodes so far. One in a loop or a function counts each time."""

    def graph(self, graph: GraphProto, inputs: Sequence[Tensor], outer: _Scope) -> list[Tensor]:
        own = {t.name: self.net.constant(self.model.array(t)) for t in graph.initializer}
        own |= zip((value.name for value in graph.input), inputs)
        scope = replace(
            outer, values=outer.values.new_child(own), depth=outer.depth + 1, importers={}
        )
        self._nodes(graph.node, scope)
        return [self._value(value.name, scope) for value in graph.output]

    def _value(self, name: str, scope: _Scope) -> Tensor:
        if name not in scope.values:
            raise Error(f"the value '{name}' is used before anything makes it")
        return scope.values[name]

    def _nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        limits.NESTING.check(scope.depth, "the model")
        self.count += len(nodes)
        limits.GRAPH_OPS.check(self.count, "the model")
        for node in nodes:
            before = self.net.g.block.last_op
            if scope.depth == 1:
                self.is_decisive = not self.decisive.isdisjoint(node.output)
            try:
                results = self._node(node, scope)
            except NotConstant as need:
                raise self._needs(need.tensor, node) from None
            except (Error, *INVALID) as fault:
                if scope.depth > 1:  # The model's own node is the one to name.
                    raise
                reason = fault.message if isinstance(fault, Error) else f"it is not valid ({fault})"
                raise Error(f"{_title(node)}: {reason}") from None
            scope.values.update((name, x) for name, x in zip(node.output, results) if name and x)
            self._place(node, before)

    def _place(self, node: NodeProto, before: Operation | None) -> None:
        """Mark the ops after `before` as this node's. The outermost node has the last word."""
        text = f"{self.model.name}: {_title(node)}"
        location, op = (
            FileLineColLoc(StringAttr(text), IntAttr(0), IntAttr(0)),
            self.net.g.block.last_op,
        )
        while op is not None and op is not before:
            if isinstance(op, ContractionOp):
                products.add_nodes(op, [name_of(node)])
            op.location, op = location, op.prev_op

    def _needs(self, tensor: Tensor, node: NodeProto) -> Exception:
        sources, stack = set[SSAValue](), [tensor.value]
        while stack:
            if (value := stack.pop()) is not None and value not in sources:
                sources.add(value)
                stack += value.owner.operands if isinstance(value.owner, Operation) else []
        inputs = {self.input_names[v]: v for v in sources if v in self.input_names}
        large = [name for name, v in inputs.items() if shaped(v).count > MAX_KNOWN_ELEMENTS]
        if inputs and not large:
            return NeedsValues(set(inputs))
        cause = f"the data in '{large[0]}'" if large else "a large constant"
        return Error(f"{_title(node)}: its shape or branch depends on {cause}")

    def _node(self, node: NodeProto, scope: _Scope) -> Sequence[Tensor | None]:
        inputs = [self._input(name, scope) for name in node.input]
        given = {
            a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a
            for a in node.attribute
        }
        attributes = {name: a for name, a in given.items() if a is not None}
        if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {a.name: a for a in function.attribute_proto}
            return self._inline(function, inputs, defaults | attributes, scope, {})
        if not _domain(node) and node.op_type in IMPORTERS:
            _check_kinds(attributes, _schema(node, scope.opsets))
            values = {name: self._attribute(a) for name, a in attributes.items()}

            def run(graph: GraphProto, arguments: Sequence[Tensor], runs: int) -> list[Tensor]:
                before, results = self.count, self.graph(graph, arguments, scope)
                limits.GRAPH_OPS.check(before + runs * (self.count - before), "the unrolled model")
                return results

            seen = Node(
                self.net,
                node.op_type,
                scope.opsets.get("", 1),
                inputs,
                values,
                node.output,
                run,
                self.is_decisive,
            )
            results = scope.importers.get(node.op_type, IMPORTERS[node.op_type])(seen)
            return [results] if isinstance(results, Tensor) else results
        call = prepare_call(_schema(node, scope.opsets), node, attributes, inputs, self.is_decisive)
        results = self._inline(call.function, call.inputs, call.attributes, scope, call.importers)
        return [x.to(to) if x and to else x for x, to in zip(results, call.result_types)]

    def _input(self, name: str, scope: _Scope) -> Tensor | None:
        return None if not name or name in scope.absent else self._value(name, scope)

    def _inline(
        self,
        function: FunctionProto,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, AttributeProto],
        outer: _Scope,
        importers: Mapping[str, Importer],
    ) -> list[Tensor | None]:
        values = {name: x for name, x in zip(function.input, inputs) if x}
        absent = frozenset(function.input) - set(values)
        scope = _Scope(
            ChainMap(values),
            {**outer.opsets, **opsets_of(function)},
            attributes,
            outer.depth + 1,
            absent,
            importers,
        )
        self._nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.model.array(attribute.t)
        value = helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value


def _check_kinds(attributes: Mapping[str, AttributeProto], schema: Any) -> None:
    declared = schema.attributes if schema and attributes else {}
    for name, given in attributes.items():
        if name in declared and given.type != (wanted := int(declared[name].type)):
            kinds = [AttributeProto.AttributeType.Name(kind) for kind in (wanted, given.type)]
            raise Error(f"the attribute '{name}' must be {kinds[0]}, but is {kinds[1]}")

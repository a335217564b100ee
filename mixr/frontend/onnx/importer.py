"""Walk a model's graph, inline its functions, and build one `migraphx` function."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import NeedsStatic
from mixr.dialects import control, dims, products, signature
from mixr.dialects.migraphx import ContractionOp
from mixr.dialects.migraphx.values import Array
from mixr.dialects.plugin_ops import find_onnx_op
from mixr.dtypes import i1
from mixr.frontend.builder.control import place_requirements
from mixr.frontend.builder.lengths import NeedsEqual
from mixr.frontend.builder.origins import MAX_SHAPE_INPUT_ELEMENTS, find_origin
from mixr.frontend.builder.projections import merge_projections
from mixr.frontend.builder.refinement import OpenAxes
from mixr.frontend.builder.tensors import Tensor, TensorBuilder
from mixr.frontend.onnx.batch_norms import CONV_BATCH_NORM, pair_batch_norms
from mixr.frontend.onnx.discontinuities import find_discontinuity_inputs
from mixr.frontend.onnx.function_bodies import prepare_call
from mixr.frontend.onnx.model import OLDEST_OPSET, Model, opsets_of, walk_nodes
from mixr.frontend.onnx.node_names import find_kept_nodes, name_of
from mixr.frontend.onnx.nodes import IMPORTERS, Importer, Node, NotConstant
from mixr.frontend.onnx.open_shapes import guess_ranges
from mixr.frontend.onnx.sequences import TAKE_CONTAINERS, Container
from mixr.support import limits
from mixr.support.errors import Error, OutOfMemory

INVALID_NODE_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
"""An importer raises one of these on a node that breaks its operator's rules."""
MAX_IMPORTS = 32
"""A model is imported at most so often while its symbols are refined. Twice is usual."""


class NeedsValues(Exception):
    """The model's shapes depend on the values of these inputs."""

    def __init__(self, names: set[str]):
        self.names = names


@dataclass(frozen=True)
class _Scope:
    """A scope holds what the nodes of one graph, or of one inlined function, can refer to."""

    values: ChainMap[str, Tensor]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    """These are the attributes of the call that is being inlined."""
    depth: int = 0
    absent: frozenset[str] = frozenset()
    """These are the function's optional inputs that its caller left out."""
    importers: Mapping[str, Importer] = field(default_factory=dict)
    """These replace the usual importers in this function, but not in its subgraphs."""


def import_model(
    model: Model,
    shapes: Mapping[str, Sequence[int]],
    values: Mapping[str, Array],
    keep: Collection[str] = (),
    ranges: Mapping[str, SizeRange] | None = None,
) -> tuple[FuncOp, list[Array]]:
    """Return a model's function, in a module of its own, and the flat weights that it takes last.

    Every input is an argument, even one that `values` makes a constant. The contractions of the
    nodes in `keep` are marked to stay in f32.

    The shapes may be symbolic, with `ranges` for some of their symbols. The function's arguments then
    have refined shapes, and NeedsStatic names the symbols of `shapes` that have to be fixed first.
    """
    try:
        _check_inlined_size(model)
        refuse_unsupported(model)
        axes = OpenAxes(shapes, ranges or {}, guess_ranges(shapes))
        try:
            return _refine_and_build(model, axes, values, find_kept_nodes(model, keep))
        except NeedsStatic as need:
            raise axes.restate(need) from None
    except Error as error:
        raise error.at(model.name) from None


def import_with_value_callback(
    model: Model,
    shapes: Mapping[str, Sequence[int]],
    value_of: Callable[[str], Array],
    keep: Collection[str] = (),
) -> tuple[FuncOp, list[Array]]:
    """Import a model, and call `value_of` for each input that turns out to decide a shape."""
    values: dict[str, Array] = {}
    while True:
        try:
            return import_model(model, shapes, values, keep)
        except NeedsValues as need:
            names = sorted(need.names)
        values |= {name: value_of(name) for name in names}


def _refine_and_build(
    model: Model, axes: OpenAxes, values: Mapping[str, Array], keep: set[str]
) -> tuple[FuncOp, list[Array]]:
    """Import a model until no symbol is refined. An import that refines one goes on to find more."""
    for name, array in values.items():
        for axis, length in enumerate(array.shape):
            if sizes.is_symbolic(declared := axes.shapes[name][axis]):
                axes.equate(declared, length)
    for _ in range(MAX_IMPORTS):
        revision = axes.revision
        try:
            imported = _build_function(model, axes, values, keep)
        except (Error, NeedsValues) as error:
            is_open = isinstance(error, NeedsStatic)
            if axes.revision == revision and not (is_open and axes.exclude_zero(error.symbols)):
                raise
        else:
            if axes.revision == revision:
                return imported
    raise sizes.refuse("too many of its lengths depend on each other", *axes.symbols.values())


def _build_function(
    model: Model, axes: OpenAxes, values: Mapping[str, Array], keep: set[str]
) -> tuple[FuncOp, list[Array]]:
    revision = axes.revision
    builder, inputs, shapes = TensorBuilder(axes.begin_import()), model.inputs, axes.shapes
    arguments = {each.name: builder.argument(shapes[each.name], each.dtype) for each in inputs}
    discontinuity_inputs = find_discontinuity_inputs(model.graph)
    graph = pair_batch_norms(model.graph, model.weights, discontinuity_inputs)
    constants = {
        name: builder.constant(array) for name, array in (model.weights | dict(values)).items()
    }
    builder.input_names = {t.value: name for name, t in arguments.items() if t.value}
    importer = _GraphImporter(model, builder, axes, discontinuity_inputs)
    try:
        scope = _Scope(ChainMap(arguments | constants), model.opsets, {})
        results = importer.import_graph(graph, [], scope)
    except NeedsStatic as need:
        origins = (x for name, x in builder.assumptions.origins.items() if name in need.symbols)
        if names := {name for x in origins if x.is_small for name in x.inputs}:
            raise NeedsValues(names) from None
        raise
    for output, result in zip(graph.output, results):
        if isinstance(result, Container):
            raise Error(f"output '{output.name}': only tensors are supported")

    module = builder.graph.module("main_graph", [builder.value_of(tensor) for tensor in results])
    function = module.body.block.first_op
    assert isinstance(function, FuncOp)
    axes.match_masks(builder.assumptions)
    if axes.symbols and axes.revision == revision:
        ranges = axes.fit_ranges(builder.assumptions)
        used = dims.find_symbols(function) | control.find_defined_symbols(function)
        dims.write_ranges(function, {name: x for name, x in ranges.items() if name in used})
        own, known = builder.assumptions.take_data_requirements(0), dims.find_symbols(function)
        place_requirements(builder, function.body.block, own, set(known))
        dims.add_requirements(function, builder.assumptions.requirements)
    products.keep_named(function, keep)
    merge_projections(function, builder)
    tensors = [*arguments.values(), *results]
    booleans = [i for i, tensor in enumerate(tensors) if tensor.dtype is i1]
    signature.describe(function, list(arguments), [each.name for each in graph.output], booleans)
    return function, signature.drop_unused_weights(function, builder.weights)


def _domain_of(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def _key_of(node: NodeProto) -> str:
    return f"{_domain_of(node)}.{node.op_type}".lstrip(".")


def _find_importer(node: NodeProto) -> Importer | None:
    """Return a node's importer. Outside the standard domain, a plug-in's op comes first."""
    if (domain := _domain_of(node)) and find_onnx_op(domain, node.op_type):
        return None
    return IMPORTERS.get(_key_of(node)) if "." not in str(node.op_type) else None


def _label_of(node: NodeProto) -> str:
    return f"node '{name_of(node)}'"


def _title_of(node: NodeProto) -> str:
    return f"{node.op_type.replace(CONV_BATCH_NORM, 'Conv')} {_label_of(node)}"


def _find_schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(_domain_of(node), 1), _domain_of(node))
    except (onnx.defs.SchemaError, TypeError):  # A name that is not UTF-8 comes as bytes.
        return None


def _has_body(schema: Any) -> bool:
    """Return whether ONNX defines the operator as a function of others."""
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _check_inlined_size(model: Model) -> None:
    """Refuse a model that is too large once inlined. Nested functions multiply its nodes."""
    counts: dict[Any, int] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        limits.NESTING.check(depth, "this model's chain of functions")
        count = 0
        for node in walk_nodes(nodes):
            key = node.domain, node.op_type, node.overload
            if key in model.functions and key not in counts:
                counts[key] = size(model.functions[key].node, depth + 1)
            count += 1 + counts.get(key, 0)
            limits.GRAPH_OPS.check(count, "this model, with its functions inlined,")
        return count

    size(model.graph.node, 0)


def refuse_unsupported(model: Model) -> None:
    """Raise one error that lists every unsupported operator, each with one of its nodes."""
    missing: dict[str, str] = {}
    bodies = [(model.graph.node, model.opsets)]
    bodies += [
        (f.node, model.opsets | model.function_opsets[key]) for key, f in model.functions.items()
    ]
    for node, opsets in ((node, opsets) for nodes, opsets in bodies for node in walk_nodes(nodes)):
        domain = _domain_of(node)
        if (node.domain, node.op_type, node.overload) in model.functions:
            continue
        if not _find_importer(node):
            schema = _find_schema(node, opsets)
            if not _has_body(schema) and not find_onnx_op(domain, node.op_type):
                missing.setdefault(_key_of(node), _label_of(node))
        elif opsets.get("", 0) < OLDEST_OPSET and any(
            a.name == "broadcast" for a in node.attribute
        ):
            missing.setdefault(f"{node.op_type} before opset {OLDEST_OPSET}", _label_of(node))
    if missing:
        listed = ", ".join(f"{op} ({node})" for op, node in missing.items())
        raise Error(f"these operators are not supported: {listed}")


class _GraphImporter:
    """The graph importer hands each node to its operator's importer, or inlines its function."""

    def __init__(
        self,
        model: Model,
        builder: TensorBuilder,
        axes: OpenAxes,
        discontinuity_inputs: set[str],
    ):
        self.model, self.builder = model, builder
        self.axes, self.discontinuity_inputs = axes, discontinuity_inputs
        self.feeds_discontinuity = False
        """This is set for each top-level node, and holds in its functions and subgraphs too."""
        self.count = 0
        """This counts the nodes so far. One in a loop or a function counts each time."""
        self._initializers: dict[int, tuple[GraphProto, dict[str, Tensor]]] = {}
        """The trips of a loop share its weights. Each graph is held too, so that its id stays its own."""

    def import_graph(
        self, graph: GraphProto, inputs: Sequence[Tensor], outer: _Scope
    ) -> list[Tensor]:
        if id(graph) not in self._initializers:
            arrays = {t.name: self.model.read_tensor(t) for t in graph.initializer}
            constants = {name: self.builder.constant(array) for name, array in arrays.items()}
            self._initializers[id(graph)] = graph, constants
        if outer.depth and len(inputs) != len(graph.input):
            raise Error(f"its subgraph takes {len(graph.input)} inputs, but is given {len(inputs)}")
        own = self._initializers[id(graph)][1] | dict(zip((x.name for x in graph.input), inputs))
        scope = replace(
            outer, values=outer.values.new_child(own), depth=outer.depth + 1, importers={}
        )
        self._import_nodes(graph.node, scope)
        return [self._look_up(value.name, scope) for value in graph.output]

    def _look_up(self, name: str, scope: _Scope) -> Tensor:
        if name not in scope.values:
            raise Error(f"the value '{name}' is used before anything makes it")
        return self._refine(scope.values[name]) if self.axes.replaced else scope.values[name]

    def _refine(self, x: Tensor) -> Tensor:
        if isinstance(x, Container) and x.rows:
            return Container.of_rows(self._refine(x.rows), x.joined)
        if isinstance(x, Container):
            return Container.of(self.builder, x.items and map(self._refine, x.items))
        return self.builder.substitute(x, self.axes.replaced)

    def _import_nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        limits.NESTING.check(scope.depth, "the model")
        self.count += len(nodes)
        limits.GRAPH_OPS.check(self.count, "the model")
        for node in nodes:
            before, count = (
                self.builder.graph.block.last_op,
                len(self.builder.assumptions.requirements),
            )
            if scope.depth == 1:
                self.feeds_discontinuity = not self.discontinuity_inputs.isdisjoint(node.output)
            try:
                results = self._refine_and_import(node, scope)
            except NotConstant as need:
                raise self._explain_not_constant(need.tensor, node, scope) from None
            except (Error, *INVALID_NODE_ERRORS) as error:
                raise _explain_refusal(error, node, scope) from None
            scope.values.update((name, x) for name, x in zip(node.output, results) if name and x)
            self._set_locations(node, before, count)

    def _refine_and_import(self, node: NodeProto, scope: _Scope) -> Sequence[Tensor | None]:
        """Import a node, and try it again after each refinement of the symbols that it needs."""
        axes, outer, count = self.axes, self.axes.node, len(self.axes.definitions)
        while True:
            axes.node = *outer, *node.output
            try:
                return self._import_node(node, scope)
            except NeedsEqual as need:
                replaced = dict(axes.replaced)
                if self.builder.assumptions.may_refine(need.a, need.b):
                    axes.equate(need.a, need.b)
                if axes.replaced == replaced:  # Only a new import sees such a refinement.
                    raise sizes.refuse(f"{need.a} must equal {need.b}", need.a, need.b) from None
                del axes.definitions[count:]
            finally:
                axes.node = outer

    def _set_locations(self, node: NodeProto, before: Operation | None, count: int) -> None:
        """Give this node's location to the ops after `before`, and the requirements after `count`.

        It overrides those of inner nodes, except in a region.
        """
        text = f"{self.model.name}: {_title_of(node)}"
        location = FileLineColLoc(StringAttr(text), IntAttr(0), IntAttr(0))
        self.builder.required_at |= dict.fromkeys(
            self.builder.assumptions.requirements[count:], location
        )
        op = self.builder.graph.block.last_op
        while op is not None and op is not before:
            for each in op.walk():
                if isinstance(each, ContractionOp):
                    products.add_nodes(each, [name_of(node)])
                if each is op or not isinstance(each.location, FileLineColLoc):
                    each.location = location
            op = op.prev_op

    def _explain_not_constant(self, tensor: Tensor, node: NodeProto, scope: _Scope) -> Exception:
        """Return NeedsValues or NeedsStatic if that would make the tensor constant, and else an Error."""
        origin = find_origin(tensor)
        counts = origin.inputs
        large = [name for name, n in counts.items() if sizes.is_below(MAX_SHAPE_INPUT_ELEMENTS, n)]
        lengths = [*counts.values()] or origin.lengths
        if large or origin.is_controlled:
            cause = f"the data in '{large[0]}'" if large else "what a loop or a branch computes"
        elif sizes.is_symbolic(*lengths):
            names = " and ".join(sorted(sizes.find_symbols(*lengths)))
            need = sizes.refuse(f"a shape, an attribute or a branch depends on {names}", *lengths)
            return _explain_refusal(need, node, scope)
        elif counts:
            return NeedsValues(set(counts))
        else:
            cause = "a large constant"
        return Error(
            f"{_title_of(node)}: it needs a constant where it has a value that depends on {cause}"
        )

    def _import_node(self, node: NodeProto, scope: _Scope) -> Sequence[Tensor | None]:
        inputs = [self._look_up_input(name, scope) for name in node.input]
        given = {
            a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a
            for a in node.attribute
        }
        attributes = {name: a for name, a in given.items() if a is not None}
        if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {a.name: a for a in function.attribute_proto}
            return self._inline(function, inputs, defaults | attributes, scope, {})
        _check_containers(node, inputs)
        if importer := _find_importer(node):
            _check_attribute_types(attributes, _find_schema(node, scope.opsets))
            values = {name: self._read_attribute(a) for name, a in attributes.items()}

            def import_subgraph(
                graph: GraphProto, arguments: Sequence[Tensor], runs: int
            ) -> list[Tensor]:
                before = self.count
                results = self.import_graph(graph, arguments, scope)
                limits.GRAPH_OPS.check(before + runs * (self.count - before), "the unrolled model")
                return results

            operator_node = Node(
                self.builder,
                node.op_type,
                scope.opsets.get("", 1),
                inputs,
                values,
                node.output,
                import_subgraph,
                self.feeds_discontinuity,
            )
            results = scope.importers.get(node.op_type, importer)(operator_node)
            return [results] if isinstance(results, Tensor) else results
        schema = _find_schema(node, scope.opsets)
        if not _has_body(schema) and (op_class := find_onnx_op(_domain_of(node), node.op_type)):
            if len(node.output) != 1:
                raise Error(f"it has {len(node.output)} outputs, but {op_class.name} has one")
            values = {name: self._read_attribute(a) for name, a in attributes.items()}
            return [self.builder.plugin_op(op_class, inputs, values)]
        call = prepare_call(schema, node, attributes, inputs, self.feeds_discontinuity)
        results = self._inline(call.function, call.inputs, call.attributes, scope, call.importers)
        return [x.to(to) if x and to else x for x, to in zip(results, call.result_types)]

    def _look_up_input(self, name: str, scope: _Scope) -> Tensor | None:
        return None if not name or name in scope.absent else self._look_up(name, scope)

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
        self._import_nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _read_attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.model.read_tensor(attribute.t)
        value = helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value


def _explain_refusal(error: Exception, node: NodeProto, scope: _Scope) -> Exception:
    """Name the model's own node in an error. A refusal of symbolic sizes may not hold at each value."""
    reason = error.message if isinstance(error, Error) else f"it is not valid ({error})"
    inputs = [scope.values[name] for name in node.input if name in scope.values]
    lengths = [n for x in inputs for n in x.shape]
    lengths += [n for x in inputs if x.elements is not None for n in x.elements.flat]
    assumptions = inputs[0].builder.assumptions if inputs else None
    if (
        assumptions
        and not isinstance(error, NeedsStatic | OutOfMemory)
        and assumptions.may_fix(*lengths)
    ):
        error = sizes.refuse(reason, *lengths)
    if scope.depth > 1:
        return error
    if isinstance(error, NeedsStatic):
        return NeedsStatic(f"{_title_of(node)}: {error.message}", None, error.symbols)
    return Error(f"{_title_of(node)}: {reason}")


def _check_containers(node: NodeProto, inputs: Sequence[Tensor | None]) -> None:
    for position, x in enumerate(inputs):
        if isinstance(x, Container) and node.op_type not in TAKE_CONTAINERS:
            raise Error(f"its input {position} must be a tensor, and not a sequence or an optional")


def _check_attribute_types(attributes: Mapping[str, AttributeProto], schema: Any) -> None:
    declared = schema.attributes if schema and attributes else {}
    for name, given in attributes.items():
        if name in declared and given.type != (wanted := int(declared[name].type)):
            kinds = [AttributeProto.AttributeType.Name(kind) for kind in (wanted, given.type)]
            raise Error(f"the attribute '{name}' must be {kinds[0]}, but is {kinds[1]}")

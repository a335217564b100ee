"""Write a kernel form as a `kernel` op, and read it back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, Region, SSAValue

from mixr.algebra import index, scalar
from mixr.algebra.index import Var
from mixr.algebra.kernel_spec import (
    Attention,
    Contract,
    KernelSpec,
    MapReduce,
    Resample,
    Store,
    Taps,
)
from mixr.algebra.scalar import Apply, At, Constant, Index, Input, InRange, Load, Reduce, Scalar
from mixr.dialects import arithmetic
from mixr.dialects.kernel import ops as kernel
from mixr.dialects.syntax import dtype_of, location_of, type_of
from mixr.support.errors import Error

OPS: dict[type[KernelSpec], type[kernel.KernelOp]] = {
    MapReduce: kernel.MapReduceOp,
    Contract: kernel.ContractOp,
    Attention: kernel.AttentionOp,
    Resample: kernel.ResampleOp,
}

PROPERTIES = {
    "m": "rows",
    "n": "columns",
    "k": "depth",
    "seq_q": "rows",
    "head_dim_v": "columns",
    "seq_kv": "keys",
    "head_dim": "depth",
}
"""The ops spell these groups of axes otherwise than the specs do."""


def _arguments(spec: type[KernelSpec], region: str) -> tuple[str, ...]:
    """The names of the values that a form gives to one of its regions."""
    if region == "epilogue":
        return ("acc", "row_max", "row_sum") if spec is Attention else ("acc",)
    return ("qk",) if region == "score" else ()


def write(spec: KernelSpec, buffer_value: Callable[[Any], SSAValue]) -> kernel.KernelOp:
    """The op for a form. Axes of extent 1 are left out."""
    names = {a: Var(f"d{i}", a.extent) for i, a in enumerate(_real(spec.axes, spec))}
    bound = {a: None for node in scalar.walk(spec.roots) for a in node.bound_axes if a.extent > 1}
    names |= {axis: Var(f"r{i}", axis.extent) for i, axis in enumerate(bound)}
    renamed = {old: new.expr for old, new in names.items()}

    def where(at: index.Expr | None, predicate: index.Predicate) -> dict[str, Any]:
        texts = [str(guard) for guard in index.simplify_predicate(predicate, renamed)]
        return {"at": None if at is None else str(at.substitute(renamed)), "guards": texts or None}

    def op_for(node: Scalar, args: list[SSAValue]) -> Operation:
        result = [type_of(node.type)]
        match node:
            case Constant():
                return arithmetic.constant(node.type, node.value)
            case Apply():
                return arithmetic.create(node.op, args, result[0], node.flag)
            case Load():
                buffer = buffer_value(node.buffer)
                return kernel.LoadOp.make([buffer], result, **where(node.offset, node.predicate))
            case At():
                return kernel.AtOp.make(args, result, axis=names[node.axis].name)
            case Index():
                return kernel.IndexOp.make([], result, **where(node.index, ()))
            case InRange():
                return kernel.WithinOp.make(
                    [], result, guards=where(None, node.predicate)["guards"] or []
                )
        assert isinstance(node, Reduce)
        over = [names[axis].name for axis in node.axes if axis in names]
        return kernel.ReduceOp.make(args, result, combiner=node.combiner, over=over)

    def region(label: str, yielded: Sequence[Scalar], stores: Sequence[Store]) -> Region:
        inputs = [getattr(spec, name) for name in _arguments(type(spec), label)]
        block = Block(arg_types=[type_of(node.type) for node in inputs])
        values: dict[Scalar, SSAValue] = dict(zip(inputs, block.args))
        for node, argument in values.items():
            argument.name_hint = node.name if isinstance(node, Input) else None
        for node in scalar.walk([*yielded, *(store.value for store in stores)]):
            if node not in values:
                block.add_op(op := op_for(node, [values[arg] for arg in node.args]))
                values[node] = op.results[0]
        for store in stores:
            operands = [values[store.value], buffer_value(store.buffer)]
            settings = where(store.offset, store.predicate)
            block.add_op(kernel.StoreOp.make(operands, combiner=store.combiner, **settings))
        block.add_op(kernel.YieldOp.make(values[node] for node in yielded))
        return Region(block)

    regions = [region(name, [getattr(spec, name)], []) for name in spec.OPERANDS]
    regions.append(region("body" if isinstance(spec, MapReduce) else "epilogue", [], spec.stores))
    settings: dict[str, Any] = {
        PROPERTIES.get(group, group): [axis.extent for axis in _real(getattr(spec, group), spec)]
        for group in spec.GROUPS
    }
    settings["reduced"] = [axis.extent for axis in bound] or None
    tables: list[SSAValue] = []
    if isinstance(spec, Contract | Attention):
        settings["accumulator"] = type_of(spec.accumulator)
        settings["guards"] = where(None, spec.predicate)["guards"]
    if isinstance(spec, Contract):
        settings["tf32"] = spec.tf32
    if isinstance(spec, Attention):
        settings |= {"product_type": type_of(spec.qk_type), "softmax": spec.softmax}
    if isinstance(spec, Resample):
        settings["taps"] = [taps.count for taps in spec.taps]
        used = (table for taps in spec.taps for table in (taps.first, taps.weights))
        tables = [buffer_value(table) for table in used if table is not None]
    return OPS[type(spec)].make(tables, [], regions, **settings)


def _real(axes: Iterable[Var], spec: KernelSpec) -> list[Var]:
    # A resampled axis is paired with its tables, so it stays even at extent 1.
    paired = spec.outputs + spec.sources if isinstance(spec, Resample) else ()
    return [axis for axis in axes if axis.extent > 1 or axis in paired]


def read(op: kernel.KernelOp) -> KernelSpec:
    """The form of an op. Its buffers are the op's SSA values."""
    spec = next(spec for spec, op_type in OPS.items() if isinstance(op, op_type))
    names: dict[str, Var] = {}
    fields: dict[str, Any] = {}
    for group in spec.GROUPS:
        fields[group] = tuple(
            Var(f"d{len(names) + i}", n) for i, n in enumerate(op[PROPERTIES.get(group, group)])
        )
        names |= {axis.name: axis for axis in fields[group]}
    names |= {f"r{i}": Var(f"r{i}", n) for i, n in enumerate(op["reduced"] or ())}
    if min([1, *(axis.extent for axis in names.values()), *(op["taps"] or ())]) < 1:
        raise Error(f"{op.name} has an axis with no positions", location_of(op))

    stores: list[Store] = []
    for (label, _), region in zip(op.get_irdl_definition().regions, op.regions):
        given = zip(region.block.args, _arguments(spec, label))
        nodes: dict[SSAValue, Scalar] = {a: Input(dtype_of(a.type), name) for a, name in given}
        for inner in region.block.ops:
            try:
                if isinstance(inner, kernel.StoreOp):
                    at, when = index.parse(inner["at"], names), _guards(inner, names)
                    stores.append(
                        Store(nodes[inner.value], inner.buffer, at, when, inner["combiner"])
                    )
                elif not isinstance(inner, kernel.YieldOp):
                    nodes[inner.results[0]] = _node(inner, nodes, names)
                elif label in spec.OPERANDS:
                    if len(inner.values) != 1:
                        raise ValueError(f"the region '{label}' must yield one value")
                    fields[label] = nodes[inner.values[0]]
            except (ValueError, KeyError) as fault:
                reason = fault if isinstance(fault, ValueError) else "it uses an unknown value"
                raise Error(
                    f"{inner.name} is not valid here: {reason}", location_of(inner)
                ) from None

    for name in "accumulator", "product_type":
        if name in op.properties:
            fields[name.replace("product", "qk")] = dtype_of(op.properties[name])
    if spec in (Contract, Attention):
        try:
            fields["predicate"] = _guards(op, names)
        except ValueError as fault:
            raise Error(
                f"{op.name} has a guard that is not valid: {fault}", location_of(op)
            ) from None
    if spec is Contract:
        fields["tf32"] = bool(op["tf32"])
    if spec is Attention:
        fields["softmax"] = bool(op["softmax"])
    if spec is Resample:
        if len(op.operands) != sum(1 + (count > 1) for count in op["taps"]):
            raise Error(f"{op.name} has the wrong number of tables", location_of(op))
        tables = iter(op.operands)
        fields["taps"] = tuple(
            Taps(count, next(tables), next(tables) if count > 1 else None) for count in op["taps"]
        )
    return spec(tuple(stores), **fields)


def _guards(op: kernel.CompactOp, names: dict[str, Var]) -> index.Predicate:
    return index.simplify_predicate(index.parse_bound(text, names) for text in op["guards"] or ())


def _find_axis(name: str, names: dict[str, Var]) -> Var:
    if name not in names:
        raise ValueError(f"'{name}' is not one of the axes {', '.join(names)}")
    return names[name]


def _node(op: Operation, nodes: dict[SSAValue, Scalar], names: dict[str, Var]) -> Scalar:
    if len(op.results) != 1:
        raise ValueError("it is not a scalar op")
    dtype = dtype_of(op.results[0].type)
    match op:
        case kernel.LoadOp():
            return Load(dtype, op.buffer, index.parse(op["at"], names), _guards(op, names))
        case kernel.AtOp():
            return At(dtype, _find_axis(op["axis"], names), nodes[op.position], nodes[op.value])
        case kernel.IndexOp():
            return Index(dtype, index.parse(op["at"], names))
        case kernel.WithinOp():
            return InRange(dtype, _guards(op, names))
        case kernel.ReduceOp() if op["combiner"] in scalar.COMBINERS:
            axes = tuple(_find_axis(name, names) for name in op["over"])
            return Reduce(dtype, op["combiner"], axes, nodes[op.value])
    if op.name == "arith.constant":
        return scalar.constant(dtype, arithmetic.constant_value(op))
    if op.name not in arithmetic.OPS:
        raise ValueError("it is not a scalar op")
    return Apply(dtype, op.name, tuple(nodes[v] for v in op.operands), arithmetic.flag_of(op))

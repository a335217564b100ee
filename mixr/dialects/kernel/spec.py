"""Write a `KernelSpec` as a kernel op, and read one back. Rewrites and lowerings work on specs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from mixr.algebra import scalar
from mixr.algebra.formula import Formula
from mixr.algebra.index import Expr, Predicate, Var, simplify_predicate
from mixr.algebra.kernel_spec import (
    Attention,
    Contract,
    KernelSpec,
    MapReduce,
    Resample,
    Scan,
    Scatter,
    Store,
    Taps,
    TopK,
    drop_unit_axes,
)
from mixr.algebra.scalar import Apply, At, Constant, Index, Input, InRange, Load, Reduce, Scalar
from mixr.dialects import arithmetic, kernel
from mixr.dialects.kernel.attributes import (
    ALWAYS,
    AxisAttr,
    AxisGroup,
    AxisNameAttr,
    Combiner,
    CombinerAttr,
    IndexAttr,
    PredicateAttr,
    RangeCheckAttr,
    SizeAttr,
)
from mixr.dialects.kernel.ops import TapTables
from mixr.dialects.kernel.scope import REDUCED, AxisScope
from mixr.dialects.syntax import type_of

BUFFER_SUFFIX = "_buffer"
"""The memory of `%x` is called `%x_buffer`, and an element that is loaded from it `%x` again."""

_AXIS_NAMES = {
    "rows": "i",
    "columns": "j",
    REDUCED: "r",
    "batch": "b",
    "m": "m",
    "n": "n",
    "k": "k",
    "seq_q": "q",
    "seq_kv": "kv",
    "head_dim": "d",
    "head_dim_v": "dv",
    "kept": "i",
    "outputs": "o",
    "sources": "s",
    "ranks": "k",
    "candidates": "c",
    "scanned": "j",
    "targets": "t",
    "updates": "u",
}
"""The axes of each group get this name, with a number if there are several."""

_VALUE_NAMES = {
    name: hint
    for hint, names in {
        "sum": "addf addi",
        "difference": "subf subi",
        "product": "mulf muli",
        "quotient": "divf divsi divui",
        "remainder": "remui",
        "negated": "negf",
        "max": "maximumf maxsi maxui",
        "min": "minimumf minsi minui",
        "wide": "extf extsi extui",
        "narrow": "truncf trunci",
        "float": "sitofp uitofp",
        "integer": "fptosi fptoui",
        "bits": "bitcast andi ori xori shli shrsi shrui",
        "condition": "cmpf cmpi",
        "selected": "select",
    }.items()
    for name in names.split()
}
"""The result of any other op is named after the op."""


def read(op: kernel.KernelOp) -> KernelSpec:
    """Return the spec of a verified op. Its buffers are the op's SSA values."""
    scope = AxisScope(op.groups)
    yielded: list[Scalar] = []
    stores: list[Store] = []
    for role, region in zip(op.ROLES, op.regions):
        nodes = scope.read_arguments(region.block, role.arguments)
        for inner in region.block.ops:
            if isinstance(inner, kernel.StoreOp):
                stores.append(scope.read_store(inner, nodes))
            elif isinstance(inner, kernel.YieldOp):
                yielded += [nodes[value] for value in inner.values]
            else:
                nodes[inner.results[0]] = scope.read_value(inner, nodes)

    groups = [drop_unit_axes(axes) for axes in scope.groups.values()]
    if isinstance(op, kernel.ContractOp):
        (batch, m, n, k), (lhs, rhs) = groups, yielded
        predicate, tf32 = scope.read_predicate(op.predicate), op.tf32 is not None
        return Contract(
            tuple(stores), batch, m, n, k, lhs, rhs, op.accumulator, tf32, predicate=predicate
        )
    if isinstance(op, kernel.AttentionOp):
        (batch, seq_q, head_dim_v, seq_kv, head_dim, _), (query, key, value, score) = (
            groups,
            yielded,
        )
        return Attention(
            tuple(stores), batch, seq_q, head_dim_v, seq_kv, head_dim, query, key, value, score,
            op.qk_type, op.accumulator, op.softmax is not None,
            predicate=scope.read_predicate(op.predicate),
        )  # fmt: skip
    if isinstance(op, kernel.ResampleOp):
        outputs, sources = scope.groups["outputs"], scope.groups["sources"]
        taps = tuple(Taps(each.count.static, each.first, each.weights) for each in op.tap_tables)
        return Resample(tuple(stores), groups[0], outputs, sources, yielded[0], taps)
    if isinstance(op, kernel.TopKOp):
        flags = op.descending is not None, op.unsigned is not None
        return TopK(tuple(stores), groups[0], groups[1], groups[2], yielded[0], *flags)
    if isinstance(op, kernel.ScanOp):
        combiner, exclusive = op.combiner.data.op_name, op.exclusive is not None
        return Scan(tuple(stores), groups[0], groups[1], yielded[0], combiner, exclusive)
    if isinstance(op, kernel.ScatterOp):
        (batch, targets, updates, columns), (initial, position, update) = groups, yielded
        combiner = None if op.combiner is None else op.combiner.data.op_name
        return Scatter(
            tuple(stores), batch, targets, updates, columns, initial, position, update, combiner
        )
    return MapReduce(tuple(stores), groups[0], groups[1])


def name_axes(op: kernel.KernelOp) -> dict[Var, str]:
    """Return the name that an op declares for each variable of the spec that `read` gives."""
    return AxisScope(op.groups).names


def write(spec: KernelSpec, get_memref: Callable[[Any], SSAValue]) -> kernel.KernelOp:
    """Return the op for a spec. `get_memref` gives the SSA value for each of the spec's buffers."""
    writer = _Writer(spec, get_memref)
    groups, stores = writer.groups, spec.stores
    if isinstance(spec, Contract):
        return kernel.ContractOp(
            groups,
            writer.write_operand(spec.lhs),
            writer.write_operand(spec.rhs),
            writer.write_stores(stores, spec.acc),
            predicate=writer.write_predicate(spec.predicate),
            tf32=spec.tf32,
        )
    if isinstance(spec, Attention):
        return kernel.AttentionOp(
            groups,
            writer.write_operand(spec.query),
            writer.write_operand(spec.key),
            writer.write_operand(spec.value),
            writer.write_operand(spec.score, spec.qk),
            writer.write_stores(stores, spec.acc, spec.row_max, spec.row_sum),
            predicate=writer.write_predicate(spec.predicate),
            softmax=spec.softmax,
        )
    if isinstance(spec, Resample):
        source, epilogue = writer.write_operand(spec.source), writer.write_stores(stores, spec.acc)
        return kernel.ResampleOp(groups, list(map(writer.write_taps, spec.taps)), source, epilogue)
    if isinstance(spec, TopK):
        return kernel.TopKOp(
            groups,
            writer.write_operand(spec.source),
            writer.write_stores(stores, spec.value, spec.position),
            descending=spec.descending,
            unsigned=spec.unsigned,
        )
    if isinstance(spec, Scan):
        return kernel.ScanOp(
            groups,
            writer.write_operand(spec.source),
            writer.write_stores(stores, spec.acc),
            combiner=_write_combiner(spec.combiner),
            exclusive=spec.exclusive,
        )
    if isinstance(spec, Scatter):
        return kernel.ScatterOp(
            groups,
            *map(writer.write_operand, (spec.initial, spec.position, spec.update)),
            writer.write_stores(stores, spec.acc),
            combiner=_write_combiner(spec.combiner),
        )
    return kernel.MapReduceOp(groups, writer.write_stores(stores))


def _write_combiner(name: str | None) -> CombinerAttr | None:
    return None if name is None else CombinerAttr(Combiner.from_op_name(name))


@lru_cache(maxsize=1024)
def _declare_axes(group: str, extents: tuple[int, ...]) -> AxisGroup:
    stem = _AXIS_NAMES[group]
    names = [stem] if len(extents) == 1 else [f"{stem}{i}" for i in range(len(extents))]
    return ArrayAttr(AxisAttr(AxisNameAttr(name), SizeAttr(n)) for name, n in zip(names, extents))


class _Writer:
    """A writer declares a spec's axes, but for those of size 1, and builds regions over them."""

    def __init__(self, spec: KernelSpec, get_memref: Callable[[Any], SSAValue]):
        self.get_memref = get_memref
        groups = {group: drop_unit_axes(axes) for group, axes in spec.groups.items()}
        if isinstance(spec, Resample):
            # A resampled axis is paired with its tables, so it stays even at size 1.
            groups |= {"outputs": spec.outputs, "sources": spec.sources}
        if isinstance(spec, MapReduce | Attention):
            bound = (axis for node in scalar.walk(spec.roots) for axis in node.bound_axes)
            groups[REDUCED] = drop_unit_axes(dict.fromkeys(bound))
        self.groups = {
            group: _declare_axes(group, tuple(axis.extent for axis in axes))
            for group, axes in groups.items()
        }
        self.scope = AxisScope(self.groups)
        self.declared = {
            old: new
            for group in groups
            for old, new in zip(groups[group], self.scope.groups[group])
        }
        self.renamed = {old: new.expr for old, new in self.declared.items()}

    def write_operand(self, value: Scalar, *arguments: Input) -> Region:
        block, values = self._write_values([value], arguments)
        block.add_op(kernel.YieldOp(values[value]))
        return Region(block)

    def write_stores(self, stores: Sequence[Store], *arguments: Input) -> Region:
        block, values = self._write_values([store.value for store in stores], arguments)
        for store in stores:
            block.add_op(
                kernel.StoreOp(
                    values[store.value],
                    self.get_memref(store.buffer),
                    self._write_index(store.offset),
                    self.write_predicate(store.predicate),
                    _write_combiner(store.combiner),
                )
            )
        block.add_op(kernel.YieldOp())
        return Region(block)

    def write_taps(self, taps: Taps) -> TapTables:
        first = self.get_memref(taps.first)
        weights = None if taps.weights is None else self.get_memref(taps.weights)
        return TapTables(SizeAttr(taps.count), first, weights)

    def write_predicate(self, predicate: Predicate) -> PredicateAttr:
        if not predicate:
            return ALWAYS
        names = self.scope.names
        return ArrayAttr(
            RangeCheckAttr(IndexAttr(Formula.from_expr(check.index, names)), SizeAttr(check.limit))
            for check in simplify_predicate(predicate, self.renamed)
        )

    def _write_index(self, index: Expr) -> IndexAttr:
        return IndexAttr(Formula.from_expr(index.substitute(self.renamed), self.scope.names))

    def _write_axis(self, axis: Var) -> AxisNameAttr:
        return AxisNameAttr(self.scope.names[self.declared[axis]])

    def _write_values(
        self, roots: Sequence[Scalar], arguments: Sequence[Input]
    ) -> tuple[Block, dict[Scalar, SSAValue]]:
        block = Block(arg_types=[type_of(node.type) for node in arguments])
        values: dict[Scalar, SSAValue] = {}
        for node, argument in zip(arguments, block.args):
            argument.name_hint, values[node] = node.name, argument
        for node in scalar.walk(roots):
            if node not in values:
                op, name = self._write_op(node, [values[arg] for arg in node.args])
                block.add_op(op)
                values[node] = op.results[0]
                values[node].name_hint = name
        return block, values

    def _write_op(self, node: Scalar, args: list[SSAValue]) -> tuple[Operation, str]:
        """Return the op for a node, and a name for its result."""
        match node:
            case Constant():
                return arithmetic.constant(node.type, node.value), "constant"
            case Apply():
                kind = node.op.partition(".")[2]
                op = arithmetic.create(node.op, args, type_of(node.type), node.flag)
                return op, _VALUE_NAMES.get(kind, kind)
            case Load():
                buffer, offset = self.get_memref(node.buffer), self._write_index(node.offset)
                op = kernel.LoadOp(buffer, offset, self.write_predicate(node.predicate))
                return op, (buffer.name_hint or "").removesuffix(BUFFER_SUFFIX) or "element"
            case At():
                position, value = args
                return kernel.AtOp(value, self._write_axis(node.axis), position), "gathered"
            case Index():
                return kernel.IndexOp(self._write_index(node.index), type_of(node.type)), "position"
            case InRange():
                return kernel.WithinOp(self.write_predicate(node.predicate)), "inside"
            case _:
                assert isinstance(node, Reduce)
                combiner = Combiner.from_op_name(node.combiner)
                over = ArrayAttr(map(self._write_axis, drop_unit_axes(node.axes)))
                op = kernel.ReduceOp(CombinerAttr(combiner), args[0], over)
                return op, f"row_{_VALUE_NAMES[combiner]}"

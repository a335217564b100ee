"""Check a kernel's regions against its axes: all that a lowering assumes of them.

A fault is reported at the inner op that has it, in the names that the kernel gives its axes. With
symbolic sizes, what cannot be proved is checked at a few values that meet the function's requirements.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from mixr.algebra import hints, sizes
from mixr.algebra.accesses import Access, Collision, Position, find_collision, find_out_of_bounds
from mixr.algebra.in_place import may_update_in_place
from mixr.algebra.index import Expr, Predicate, RangeCheck, Var, num_points
from mixr.algebra.kernel_spec import MapReduce, Scatter, Store, drop_unit_axes, is_combinable
from mixr.algebra.samples import choose_samples, format_values
from mixr.algebra.scalar import (
    Apply,
    At,
    Input,
    Load,
    Reduce,
    Scalar,
    find_loads,
    find_reductions,
    find_unsigned_maximum,
    walk,
)
from mixr.dialects import arithmetic, dims, host
from mixr.dialects.kernel.attributes import AxisAttr, IndexAttr, PredicateAttr
from mixr.dialects.kernel.scalar_ops import (
    AtOp,
    BodyOp,
    IndexOp,
    LoadOp,
    ReduceOp,
    StoreOp,
    WithinOp,
    YieldOp,
)
from mixr.dialects.kernel.scope import REDUCED, AxisScope
from mixr.dialects.syntax import dtype_of, length_of, location_of, type_of
from mixr.dtypes import DTYPES, DType, f32, f64
from mixr.support.errors import Error

MAX_INDEX = 2**62
"""Every count of points, and every value of an index, is smaller than this in magnitude."""

T = TypeVar("T")


@dataclass(frozen=True)
class RegionRole:
    """A role says what a kernel op gives to one of its regions, and what it takes from it."""

    name: str
    groups: tuple[str, ...]
    """What the region yields or stores may depend on the axes of these groups."""
    arguments: tuple[str, ...] = ()
    has_stores: bool = False
    """The region holds the kernel's stores, and yields nothing. Any other yields one value."""


def report(op: Operation, message: str) -> Error:
    return Error(f"{op.name} {message}", location_of(op))


def verify_axes(groups: Mapping[str, Iterable[AxisAttr]]) -> None:
    names: set[str] = set()
    for axis in (axis for axes in groups.values() for axis in axes):
        if (name := axis.axis_name.data) in names:
            raise VerifyException(f"declares the axis '{name}' twice")
        if sizes.is_at_most(size := axis.size.data, 0) or sizes.is_at_most(MAX_INDEX, size):
            raise VerifyException(f"needs a size from 1 to 2^62, but has {axis.format_short()}")
        if not sizes.is_length(size):
            raise VerifyException(
                f"has the axis {axis.format_short()}, which may be empty or less;"
                f" write it as {sizes.as_length(size)}"
            )
        names.add(name)


class RegionVerifier:
    """This class verifies the regions of one kernel op, whose inner ops have verified themselves."""

    def __init__(self, kernel: Operation, scope: AxisScope):
        self.kernel, self.scope = kernel, scope
        self.loaded: set[SSAValue] = set(kernel.operands)
        self.stores: dict[StoreOp, Store] = {}
        self.yielded: dict[str, Scalar] = {}
        """This has what each region yields, by the name of its role."""
        self._samples = self._choose_samples()

    def _choose_samples(self) -> list[sizes.Values] | None:
        """Return some values of the function's symbols at which this kernel runs. None is for no symbols."""
        function = self.kernel.parent_op()
        if not isinstance(function, FuncOp) or not (ranges := dims.read_ranges(function)):
            return None
        found: list[sizes.Values] = []
        for values in choose_samples(ranges, dims.read_requirements(function)):
            try:
                extents = [sizes.substitute(axis.extent, values) for axis in self.scope.names]
            except sizes.Unfit as error:
                raise VerifyException(
                    f"is not valid where {format_values(values)}: {error.message};"
                    f" rule that out in {dims.REQUIRES}"
                ) from None
            if 0 not in extents:
                found.append(values)
        return found

    def bind_samples(self, data: T) -> Iterator[tuple[T, str]]:
        """Yield static copies of some data, each with words that say at which sizes it is."""
        if self._samples is None:
            yield data, ""
        for values in self._samples or ():
            yield hints.at_values(data, values), f", where {format_values(values)}"

    def verify_region(self, block: Block, role: RegionRole) -> None:
        if len(block.args) != len(role.arguments):
            wanted = ", ".join(f"%{name}" for name in role.arguments) or "none"
            raise VerifyException(
                f"has {len(block.args)} arguments in its {role.name} region, which takes {wanted}"
            )
        axes = self._list_axes(role.groups)
        if sizes.is_at_most(MAX_INDEX, num_points(axes)):
            raise VerifyException(f"has over 2^62 points in its {role.name} region")
        for argument in block.args:
            _verify_scalar_type(self.kernel, argument.type)
        if not isinstance(block.last_op, YieldOp):
            raise VerifyException(f"needs a kernel.yield at the end of its {role.name} region")

        nodes = self.scope.read_arguments(block, role.arguments)
        for op in block.ops:
            self._verify_structure(op, nodes)
            if isinstance(op, YieldOp):
                if len(op.values) != (0 if role.has_stores else 1):
                    wanted = "no value" if role.has_stores else "one value"
                    raise report(op, f"must give {wanted} in the {role.name} region")
                for value in op.values:
                    self._verify_dependence(op, nodes[value].vars, role)
                    self.yielded[role.name] = nodes[value]
            elif isinstance(op, StoreOp):
                self._verify_store(op, self.scope.read_store(op, nodes), role)
            else:
                node = nodes[op.results[0]] = self.scope.read_value(op, nodes)
                self._verify_value(op, node)
        if role.has_stores:
            self._verify_stores_are_apart(axes)

    def verify_predicate(self, op: Operation, predicate: PredicateAttr) -> None:
        for check in predicate:
            self._verify_index(op, check.index)
            if sizes.is_at_most(MAX_INDEX, check.limit.data):
                raise report(op, f"has a size over 2^62 in {check.format_short()}")

    def _list_axes(self, groups: Iterable[str]) -> tuple[Var, ...]:
        return tuple(a for group in groups for a in self.scope.groups[group] if a.extent > 1)

    def _format_axes(self, axes: Collection[Var]) -> str:
        return ", ".join(name for axis, name in self.scope.names.items() if axis in axes)

    def _format_position(self, position: Position) -> str:
        names, at = self.scope.names, {axis.name: n for axis, n in position.items()}
        parts = [f"{name} = {at[axis.name]}" for axis, name in names.items() if axis.name in at]
        return ", ".join(parts) or "every point"

    def _verify_structure(self, op: Operation, nodes: Mapping[SSAValue, Scalar]) -> None:
        """Check that an op can be read: its kind, its operands and the axes that it names."""
        if not isinstance(op, BodyOp) and op.name not in arithmetic.OPS:
            raise report(op, "cannot be inside a kernel, which takes kernel, arith and math ops")
        for result in op.results:
            _verify_scalar_type(op, result.type)
        buffer = op.buffer if isinstance(op, LoadOp | StoreOp) else None
        if any(operand not in nodes and operand is not buffer for operand in op.operands):
            raise report(op, "uses a value from outside its region; only buffers come from there")
        match op:
            case LoadOp() | StoreOp():
                self._verify_index(op, op.offset)
                self.verify_predicate(op, op.predicate)
            case IndexOp():
                self._verify_index(op, op.index)
            case WithinOp():
                self.verify_predicate(op, op.predicate)
            case ReduceOp() if "rows" not in self.scope.groups:
                raise report(op, f"can be in kernel.map_reduce only, not in {self.kernel.name}")
            case ReduceOp():
                self._verify_bound_axes(op, [axis.data for axis in op.over])
            case AtOp():
                self._verify_bound_axes(op, [op.axis.data])
            case _:
                pass

    def _verify_names(self, op: Operation, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.scope.variables:
                declared = ", ".join(self.scope.variables) or "none"
                raise report(op, f"uses the undeclared axis '{name}'; the kernel has {declared}")

    def _verify_index(self, op: Operation, index: IndexAttr) -> None:
        self._verify_names(op, index.data.find_names())
        extremes = _list_magnitudes(self.scope.read_index(index))
        if any(sizes.is_at_most(MAX_INDEX, end) for n in extremes for end in (n, -n)):
            raise report(op, f"has an index that needs over 62 bits: {index.data}")

    def _verify_bound_axes(self, op: Operation, names: list[str]) -> None:
        if REDUCED not in self.scope.groups:
            places = "kernel.map_reduce and an attention's score"
            raise report(op, f"can be in {places} only, not in {self.kernel.name}")
        self._verify_names(op, names)
        for name in names:
            if self.scope.variables[name] not in self.scope.groups[REDUCED]:
                raise report(op, f"binds '{name}', which is not one of the kernel's reduced axes")
            if names.count(name) > 1:
                raise report(op, f"binds '{name}' twice")
        if sizes.is_at_most(MAX_INDEX, num_points(self.scope.variables[name] for name in names)):
            raise report(op, "has over 2^62 points")

    def _verify_dependence(self, op: Operation, used: frozenset[Var], role: RegionRole) -> None:
        if stray := used.difference(self._list_axes(role.groups)):
            raise report(
                op,
                f"depends on {self._format_axes(stray)}, but the {role.name} region may depend"
                f" only on the axes of {', '.join(role.groups)}",
            )

    def _verify_value(self, op: Operation, node: Scalar) -> None:
        match node:
            case Load():
                self._verify_bounds(op, node.buffer, node.offset, node.predicate)
                self.loaded.add(node.buffer)
            case Apply():
                _verify_arithmetic(op, node)
            case Reduce() if stray := node.vars.difference(self.scope.groups["rows"]):
                axes = self._format_axes(stray)
                raise report(op, f"has a result that depends on {axes}; it may depend only on rows")
            case At() if find_reductions([node.body]):
                raise report(op, "cannot gather from the result of a kernel.reduce")
            case At() if self.may_exceed(node.position, node.axis.extent - 1):
                last, axis = node.axis.extent - 1, self.scope.names[node.axis]
                message = f"has a position that may be past the end of {axis}"
                raise report(op, f"{message}; clamp it by arith.minui with {last}")
            case _:
                pass

    def may_exceed(self, position: Scalar, last: int) -> bool:
        """Tell whether an integer, read as unsigned, is not known to stay at or below a size."""
        cases = self.bind_samples((position, last))
        return any(find_unsigned_maximum(node) > most for (node, most), _ in cases)

    def _verify_bounds(
        self, op: Operation, buffer: SSAValue, offset: Expr, predicate: Predicate
    ) -> None:
        if (whole := RangeCheck(offset, length_of(buffer.type))).always:
            return
        for (access, checks), where in self.bind_samples((whole, predicate)):
            position = find_out_of_bounds(access.index, checks, access.limit)
            if position is not None:
                raise report(
                    op,
                    f"is out of bounds: at {self._format_position(position)} it reaches"
                    f" element {access.index.evaluate(position)} of {buffer.type}{where}",
                )

    def _verify_store(self, op: StoreOp, store: Store, role: RegionRole) -> None:
        if not role.has_stores:
            raise report(op, f"cannot be in the {role.name} region, only in the kernel's last")
        used = store.value.vars.union(*(index.vars for index in store.indices))
        self._verify_dependence(op, used, role)
        if isinstance(owner := op.buffer.owner, host.BufferOp | host.ConstantOp):
            raise report(op, f"cannot write to a {owner.name}, which is read-only")
        if store.combiner:
            self._verify_combined_axes(op, store, self._list_axes(role.groups))
        self._verify_bounds(op, op.buffer, store.offset, store.predicate)
        self.stores[op] = store

    def _verify_combined_axes(self, op: StoreOp, store: Store, axes: tuple[Var, ...]) -> None:
        if "m" not in self.scope.groups:
            raise report(op, f"can have a combiner in kernel.contract only, not {self.kernel.name}")
        combined = tuple(axis for axis in axes if axis not in store.offset.vars)
        if not is_combinable(combined, self._list_axes(["m"]), self._list_axes(["n"])):
            raise report(
                op,
                f"combines over ({self._format_axes(combined)}), which its offset lacks; those must"
                " be the last axes of m or of n, with 4, 8 or 16 points, and m and n need 16 each",
            )
        if any(not check.index.vars.isdisjoint(combined) for check in store.predicate):
            raise report(op, "has a predicate that depends on an axis that it combines over")

    def _verify_stores_are_apart(self, axes: tuple[Var, ...]) -> None:
        """Points run in any order, so no element may be written twice, or both written and read."""
        if not self.stores:
            raise VerifyException("stores nothing")
        by_buffer: dict[SSAValue, list[StoreOp]] = defaultdict(list)
        for op in self.stores:
            if op.buffer in self.loaded and not self._is_read_back(op):
                self._verify_update_in_place(op)
            by_buffer[op.buffer].append(op)
        for ops in by_buffer.values():
            accesses = tuple(_describe_access(self.stores[op], axes) for op in ops)
            for bound, where in self.bind_samples(accesses):
                real = (replace(each, axes=drop_unit_axes(each.axes)) for each in bound)
                if collision := find_collision(tuple(real)):
                    raise self._report_collision(ops, collision, where)

    def _verify_update_in_place(self, op: StoreOp) -> None:
        message = "writes to a buffer that the same kernel reads"
        if host.find_overwritten(op.buffer) is None:
            raise report(op, message)
        stores, axes, spec = tuple(self.stores.values()), self.scope.groups, None
        if REDUCED in axes:
            spec = MapReduce(stores, axes["rows"], axes["columns"])
        elif "targets" in axes:
            batch, targets, updates, columns = (axes[group] for group in Scatter.GROUPS)
            initial, position, update = self.yielded.values()
            spec = Scatter(stores, batch, targets, updates, columns, initial, position, update)
        if spec is None or not may_update_in_place(spec, op.buffer):
            raise report(
                op,
                f"{message}; only elementwise work that reads the element which it stores, and a"
                " scatter that changes nothing but its targets, may update one in place",
            )

    def _is_read_back(self, op: StoreOp) -> bool:
        """Tell whether a store is a GEMM's first, and only later stores that use no sum read its buffer."""
        first, *later = self.stores.values()
        if "m" not in self.scope.groups or self.stores[op] is not first or first.combiner:
            return False

        def reads(root: Scalar) -> bool:
            return any(load.buffer is first.buffer for load in find_loads([root]))

        readers = [store for store in later if reads(store.value)]
        if any(isinstance(x, Input) for x in walk(store.value for store in readers)):
            raise report(op, "writes what a later store reads back, so that one cannot use %acc")
        is_read_early = any(map(reads, [first.value, *self.yielded.values()]))
        return not is_read_early and not any(store.combiner for store in readers)

    def _report_collision(self, ops: list[StoreOp], collision: Collision, where: str) -> Error:
        (earlier, first), (later, second) = collision.first, collision.second
        by_whom = "and at" if earlier == later else "by an earlier store, and here at"
        return report(
            ops[later],
            f"overlaps: element {collision.offset} is written at"
            f" {self._format_position(first)} {by_whom} {self._format_position(second)}{where}",
        )


def _describe_access(store: Store, axes: tuple[Var, ...]) -> Access:
    if store.combiner:
        axes = tuple(axis for axis in axes if axis in store.offset.vars)
    return Access(axes, store.offset, store.predicate)


def _list_magnitudes(expr: Expr) -> Iterator[int]:
    """Yield the extremes of an index and of its parts, and its divisors."""
    yield from expr.bounds
    for division in expr.find_divisions():
        yield from (*division.of.bounds, division.by)


def _verify_scalar_type(op: Operation, type: Attribute) -> None:
    if type not in _SCALAR_TYPES:
        raise report(op, f"has the type {type}; a kernel computes on floats and signless integers")


_SCALAR_TYPES = frozenset(type_of(dtype.stored) for dtype in DTYPES.values())

_CASTS = {
    "arith.extf": ("float", "wider", "float"),
    "arith.truncf": ("float", "narrower", "float"),
    "arith.extsi": ("integer", "wider", "integer"),
    "arith.extui": ("integer", "wider", "integer"),
    "arith.trunci": ("integer", "narrower", "integer"),
    "arith.sitofp": ("integer", "", "float"),
    "arith.uitofp": ("integer", "", "float"),
    "arith.fptosi": ("float", "", "integer"),
    "arith.fptoui": ("float", "", "integer"),
}
"""Each cast takes one kind of type to a wider, a narrower or any type of some kind."""


def _get_kind(dtype: DType) -> str:
    return "float" if dtype.is_float else "integer"


def _verify_arithmetic(op: Operation, node: Apply) -> None:
    source, result = node.args[-1].type, node.type
    if node.op == "arith.select":
        return
    if node.op == "arith.bitcast":
        if source.bits != result.bits:
            raise report(op, f"cannot change the width, as from {source} to {result}")
        return
    if node.op in _CASTS:
        takes, width, gives = _CASTS[node.op]
        fits = {"wider": result.bits > source.bits, "narrower": result.bits < source.bits, "": True}
        if (_get_kind(source), _get_kind(result)) != (takes, gives) or not fits[width]:
            wanted = f"{takes}s to {width} {gives}s".replace("  ", " ")
            raise report(op, f"casts {wanted}, not {source} to {result}")
        return
    if not node.op.startswith(("arith.", "math.")):
        raise report(op, "cannot be inside a kernel, which takes kernel, arith and math ops")
    if node.op.startswith("math.") or node.op.endswith("f"):
        if source not in (f32, f64):
            raise report(op, f"computes in f32 or f64 inside a kernel, not in {source}")
    elif source.is_float:
        raise report(op, f"takes integers, not {source}")


def get_yielded_type(block: Block) -> DType:
    """Return the type of the value that a verified region yields."""
    assert isinstance(block.last_op, YieldOp)
    return dtype_of(block.last_op.values[0].type)

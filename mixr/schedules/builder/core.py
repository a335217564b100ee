"""The part of the builder that places ops: scopes, constants, arithmetic, arguments and scratch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import NoMemoryEffect

from mixr.algebra import sizes
from mixr.algebra.index import Var, num_points
from mixr.algebra.sizes import Size
from mixr.dialects import arithmetic, fast_ir, simt
from mixr.dialects.syntax import buffer_type, dtype_of, value_type
from mixr.dtypes import DType, i1, i32, i64
from mixr.schedules.builder.axes import Axes, sort_axes
from mixr.schedules.builder.rounding import round_up
from mixr.schedules.builder.value import Value
from mixr.support.errors import Error

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Operation)
_ABSENT: Any = object()


class CoreBuilder:
    """Appends ops to a block, and reuses an equal value that is still in scope."""

    def __init__(self) -> None:
        self.entry = self.block = Block()
        self.arguments: dict[SSAValue, SSAValue] = {}
        """The kernel's parameters, by the host value that each is bound to."""
        self.sizes: dict[int, SSAValue] = {}
        """The kernel's last parameters, by the symbolic size whose value each gets."""
        self.requirements: list[int] = []
        """The kernel is right only where each of these sizes is at least 0."""
        self.scratch_bytes = 0
        self._fitted: set[int] = set()
        self._known: dict[Hashable, Any] = {}
        self._scopes: list[list[Hashable]] = [[]]
        """Each open region has the keys of what is known only inside it."""
        self._last_hoisted: Operation | None = None

    def wrap(self, ssa: SSAValue, axes: Axes = ()) -> Value:
        return Value(self, ssa, axes)  # pyright: ignore[reportArgumentType]

    def emit(self, op: OpT) -> OpT:
        fast_ir.append(self.block, op)
        return op

    def emit_value(self, op: Operation, axes: Axes = ()) -> Value:
        """Emit an op with one result, and return that as an array over `axes`."""
        return self.wrap(self.emit(op).results[0], axes)

    def memoize(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave before for this key if that is still in scope, or else call it."""
        if (made := self._known.get(key, _ABSENT)) is _ABSENT:
            made = self._known[key] = make()
            self._scopes[-1].append(key)
        return made

    def emit_once(self, key: Hashable, make: Callable[[], Operation], axes: Axes = ()) -> Value:
        """Emit a pure op, unless one with this key is in scope."""
        if (result := self._known.get(key)) is None:
            (result,) = self.emit(make()).results
            self._known[key] = result
            self._scopes[-1].append(key)
        return self.wrap(result, axes)

    def _hoist(self, key: Hashable, make: Callable[[], Operation]) -> SSAValue:
        """Place an op with no operands at the top of the kernel, unless one has this key."""
        if key not in self._known:
            op, last = make(), self._last_hoisted
            if last:
                self.entry.insert_op_after(op, last)
            elif first := self.entry.first_op:
                self.entry.insert_op_before(op, first)
            else:
                self.entry.add_op(op)
            self._last_hoisted, self._known[key] = op, op.results[0]
        return self._known[key]

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        self._scopes.append([])
        yield
        for key in self._scopes.pop():
            self._known.pop(key, None)
        self.block = outer

    def erase_dead_ops(self) -> None:
        """Erase the loads and the ops without effects whose results nothing uses."""
        for op in reversed(fast_ir.list_nested_ops(self.entry)):
            if _may_be_erased(type(op)) and op.results:
                for result in op.results:
                    if result.first_use is not None:
                        break
                else:
                    Rewriter.erase_op(op)
        for size in [size for size, parameter in self.sizes.items() if parameter.first_use is None]:
            self.entry.erase_arg(cast(BlockArgument, self.sizes.pop(size)))

    # ---- Symbolic sizes

    def assume(self, size: int) -> None:
        """Record that the kernel is right only where a size is at least 0. The host checks it."""
        if not sizes.is_nonnegative(size):
            self._add_requirement(size)

    def _add_requirement(self, size: int) -> None:
        known = self.requirements
        if not any(sizes.is_at_most_by_terms(x, size) for x in known):
            known[:] = [
                *(other for other in known if not sizes.is_at_most_by_terms(size, other)),
                size,
            ]

    def require_room(self, dtype: DType, *numbers: float) -> None:
        """Refuse a kernel whose indices would wrap. A symbolic one is checked at each new size."""
        if dtype not in (i32, i64):
            return
        low, high = dtype.limits
        for number in numbers:
            if not isinstance(number, Size):
                if not low <= number <= high:
                    raise Error(f"this kernel is too large: it would count to {number} in {dtype}")
            elif dtype is i32 and number not in self._fitted:
                # A symbol has no limit here, so a proof would seldom repay its time.
                self._fitted.add(number)
                self._add_requirement(int(high) - sizes.bound_magnitude(number))

    def get_size(self, size: Size) -> Value:
        """Return the i64 parameter that holds the value of a symbolic size."""
        if size not in self.sizes:
            self.sizes[size] = self.entry.insert_arg(simt.SIZE_TYPE, len(self.entry.args))
        return self.wrap(self.sizes[size])

    # ---- Values

    def constant(self, dtype: DType, value: float, axes: Iterable[Var] = ()) -> Value:
        """Return a number, or a symbolic size, as a value."""
        if isinstance(value, Size):
            self.require_room(dtype, value)
            return self.get_size(value).to(dtype).broadcast(axes)
        value = float(value) if dtype.is_float else int(value)
        self.require_room(dtype, value)
        ssa = self._hoist((dtype, repr(value)), lambda: arithmetic.constant(dtype, value))
        return self.wrap(ssa).broadcast(axes) if axes else self.wrap(ssa)

    def constant_array(self, dtype: DType, values: Sequence[float], axes: Axes) -> Value:
        """Return the array over `axes` with these elements."""
        if len(values) == 1:
            return self.constant(dtype, values[0])
        # As numbers, 0.0 and -0.0 would be one key.
        key = dtype, tuple(map(repr, values) if dtype.is_float else values)
        return self.wrap(self._hoist(key, lambda: arithmetic.dense_constant(dtype, values)), axes)

    def apply(
        self, name: str, *operands: Value | float, dtype: DType | None = None, flag: str = ""
    ) -> Value:
        """Emit an `arith` or `math` op. Plain numbers take the type of the last value among them."""
        given = [v for v in operands if isinstance(v, Value)]
        like, axes = given[-1].dtype, sort_axes([axis for v in given for axis in v.axes])
        args: list[SSAValue] = []
        for operand in operands:
            value = operand if isinstance(operand, Value) else self.constant(like, operand)
            args.append((value if value.axes == axes else value.broadcast(axes)).ssa)
        result = i1 if name.startswith("arith.cmp") else dtype or like, num_points(axes)
        key = name, result, flag, *map(id, args)  # The op keeps its operands alive.
        return self.emit_once(
            key, lambda: arithmetic.create(name, args, value_type(*result), flag), axes
        )

    def concat(
        self, parts: Sequence[Value], axes: Axes, elements: Sequence[int] | None = None
    ) -> Value:
        """Lay the parts end to end as an array over `axes`, or take the given elements of that."""
        mask = range(num_points(axes)) if elements is None else elements
        ops, result = arithmetic.shuffle_all([part.ssa for part in parts], mask)
        self.block.add_ops(ops)
        return self.wrap(result, axes)

    # ---- Memory

    def argument(self, host_value: SSAValue) -> SSAValue:
        """Return the kernel's parameter that the launch binds to this buffer or tensor map."""
        if host_value not in self.arguments:
            self.arguments[host_value] = self.entry.insert_arg(host_value.type, len(self.arguments))
        return self.arguments[host_value]

    def allocate_scratch(self, dtype: DType, count: int, alignment: int = 64) -> SSAValue:
        """Reserve a buffer in the block's scratch, which is shared memory on a GPU."""
        offset = round_up(self.scratch_bytes, alignment)
        self.scratch_bytes = offset + count * dtype.bytes
        type = buffer_type(dtype, count)
        return self._hoist(("scratch", offset), lambda: simt.ScratchOp(type, offset))

    def alias_scratch(self, dtype: DType, count: int, offset: int) -> SSAValue:
        """Return a buffer over scratch that is already reserved, from byte `offset` on."""
        return self.emit(simt.ScratchOp(buffer_type(dtype, count), offset)).result

    def load(
        self,
        buffer: SSAValue,
        index: Value,
        offsets: Sequence[int],
        axes: Axes,
        mask: Value | None = None,
    ) -> Value:
        """Load an array over `axes`, as one run for each offset. `common.access` finds the runs."""
        type = value_type(dtype_of(buffer.type), num_points(axes))
        return self.emit_value(simt.LoadOp(buffer, index.ssa, ssa_of(mask), offsets, type), axes)

    def store(
        self,
        value: Value,
        buffer: SSAValue,
        index: Value,
        offsets: Sequence[int],
        mask: Value | None = None,
    ) -> None:
        self.emit(simt.StoreOp(value.ssa, buffer, index.ssa, ssa_of(mask), offsets))


@cache
def _may_be_erased(kind: type[Operation]) -> bool:
    return kind.has_trait(NoMemoryEffect) or issubclass(kind, simt.LoadOp)


def ssa_of(value: Value | None) -> SSAValue | None:
    return None if value is None else value.ssa

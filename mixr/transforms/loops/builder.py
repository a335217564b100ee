"""A builder of `scf` loop nests that leaves no invariant or repeated arithmetic in them.

    total = Carried("sum", b.constant(f32, 0))
    with b.loop("k", 64, total) as k:
        total.value = b.apply("arith.addf", total.value, b.load(x, [k], "term"))

`apply` puts each op in the outermost loop that has all its operands, and finds an equal op that is
already there. So the nest is born as loop-invariant code motion and CSE would leave it.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.dialects import arith, func, memref, scf
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, IntegerAttr, IntegerType, i1
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mixr.dialects import upstream

INDEX = IndexType()
Operand = SSAValue | int | float
"""A number stands for a constant, of the type of the op's last operand that is not a number."""


@dataclass
class Carried:
    """A variable that loops carry as an `iter_arg`, and that conditionals yield."""

    name: str
    value: SSAValue


@dataclass
class _Scope:
    """One open block. It joins the block around it only when it closes."""

    block: Block
    condition: Sequence[SSAValue] = ()
    """In the block of an `scf.if`, all of these are known to be true."""
    known: dict[Hashable, SSAValue] = field(default_factory=dict)


class LoopBuilder:
    """Builds a run of ops for a function. Its constants go to the top of that function."""

    def __init__(self, function: func.FuncOp, constants: dict[Hashable, SSAValue]):
        self._entry, self._constants = function.body.block, constants
        self._scopes = [_Scope(Block())]

    def finish(self, origin: Operation) -> list[Operation]:
        """Return the ops that were built, each with the location of the op that they come from."""
        block = self._scopes[0].block
        for op in block.walk():
            op.location = origin.location
        return [block.detach_op(op) for op in list(block.ops)]

    # Ops

    def insert(self, op: Operation, name: str | None = None) -> Operation:
        """Append an op to the innermost block, as one with side effects needs."""
        self._scopes[-1].block.add_op(op)
        for result in op.results:
            result.name_hint = name
        return op

    def constant(self, type: Attribute, value: int | float) -> SSAValue:
        if isinstance(type, AnyFloat):
            value = float(value)
            attribute = FloatAttr(value, type)
        else:
            assert isinstance(type, IntegerType | IndexType)
            attribute = IntegerAttr(int(value), type, truncate_bits=True)
        key = type, repr(value)  # As floats, 0.0 equals -0.0 and NaN differs from itself.
        if key not in self._constants:
            op = arith.ConstantOp(attribute)
            op.result.name_hint = _name_constant(type, value)
            self._entry.insert_op_before(op, self._entry.ops.first)  # pyright: ignore[reportArgumentType]
            self._constants[key] = op.result
        return self._constants[key]

    def apply(
        self, op: str, *operands: Operand, to: Attribute | None = None, name: str | None = None
    ) -> SSAValue:
        """Return the result of an `arith` or `math` op. A cast gives its result's type as `to`."""
        values = self._as_values(operands)
        types = [to or values[-1].type]
        return self._hoist(
            op,
            values,
            name,
            lambda: upstream.OPS[op].create(operands=values, result_types=types),
            *types,
        )

    def compare(self, predicate: str, lhs: Operand, rhs: Operand, name: str) -> SSAValue:
        left, right = values = self._as_values([lhs, rhs])
        kind = arith.CmpfOp if isinstance(left.type, AnyFloat) else arith.CmpiOp
        return self._hoist(predicate, values, name, lambda: kind(left, right, predicate))

    def call(self, helper: func.FuncOp, *operands: SSAValue, name: str) -> SSAValue:
        """Return the one result of a function that has no side effects."""
        callee, types = helper.sym_name.data, helper.function_type.outputs.data
        return self._hoist(helper, operands, name, lambda: func.CallOp(callee, operands, types))

    def load(self, buffer: SSAValue, subscripts: Sequence[SSAValue], name: str) -> SSAValue:
        return self.insert(memref.LoadOp.get(buffer, subscripts), name).results[0]

    def store(self, value: SSAValue, buffer: SSAValue, subscripts: Sequence[SSAValue]) -> None:
        self.insert(memref.StoreOp.get(value, buffer, subscripts))

    def name(self, value: SSAValue, name: str) -> SSAValue:
        """Rename a value and return it. A constant or a loop's variable keeps the name that it has."""
        if isinstance(value.owner, Operation) and not isinstance(value.owner, arith.ConstantOp):
            value.name_hint = name
        return value

    def _as_values(self, operands: Sequence[Operand]) -> list[SSAValue]:
        type = next(each.type for each in reversed(operands) if isinstance(each, SSAValue))
        return [
            each if isinstance(each, SSAValue) else self.constant(type, each) for each in operands
        ]

    def _hoist(
        self,
        kind: Hashable,
        operands: Sequence[SSAValue],
        name: str | None,
        create: Callable[[], Operation],
        *types: Attribute,
    ) -> SSAValue:
        scope, key = self._scopes[self.depth_of(*operands)], (kind, *operands, *types)
        if key not in scope.known:
            scope.block.add_op(op := create())
            op.results[0].name_hint = name
            scope.known[key] = op.results[0]
        return scope.known[key]

    # Control flow

    @contextmanager
    def loop(self, name: str, extent: int, *carried: Carried) -> Iterator[SSAValue]:
        """Build an `scf.for` from 0 to `extent`, and yield its induction variable."""
        bounds = [self.constant(INDEX, n) for n in (0, extent, 1)]
        initial = [variable.value for variable in carried]
        body = Block(arg_types=[INDEX, *(value.type for value in initial)])
        body.args[0].name_hint = name
        for variable, argument in zip(carried, body.args[1:]):
            variable.value, argument.name_hint = argument, f"{variable.name}_so_far"
        self._scopes.append(_Scope(body))
        yield body.args[0]
        self._close(carried, lambda: scf.ForOp(bounds[0], bounds[1], bounds[2], initial, body))

    @contextmanager
    def when(self, conditions: Sequence[SSAValue], *carried: Carried) -> Iterator[None]:
        """Build what runs only if all conditions hold. Otherwise the variables keep their values."""
        known = {value for scope in self._scopes for value in scope.condition}
        unknown = sorted((value for value in conditions if value not in known), key=self.depth_of)
        if not unknown:
            yield
            return
        condition, kept = self.all_of(unknown), [variable.value for variable in carried]
        then = Block()
        otherwise = Region(Block([scf.YieldOp(*kept)])) if kept else None
        self._scopes.append(_Scope(then, unknown))
        yield
        types = [value.type for value in kept]
        self._close(carried, lambda: scf.IfOp(condition, types, Region(then), otherwise))

    def all_of(self, conditions: Sequence[SSAValue]) -> SSAValue:
        if not conditions:
            return self.constant(i1, 1)
        result = conditions[0]
        for condition in conditions[1:]:
            result = self.apply("arith.andi", result, condition, name="inside")
        return result

    def _close(self, carried: Sequence[Carried], create: Callable[[], Operation]) -> None:
        self.insert(scf.YieldOp(*(variable.value for variable in carried)))
        self._scopes.pop()
        for variable, result in zip(carried, self.insert(create()).results):
            variable.value, result.name_hint = result, variable.name

    # Scopes

    def depth_of(self, *values: SSAValue) -> int:
        """Return the number of loops and conditionals that are around the innermost of the values."""
        blocks = {v.owner if isinstance(v.owner, Block) else v.owner.parent for v in values}
        return max((i for i, scope in enumerate(self._scopes) if scope.block in blocks), default=0)

    @property
    def guarded_depth(self) -> int:
        """The depth of the innermost open conditional, or 0."""
        return max((i for i, scope in enumerate(self._scopes) if scope.condition), default=0)

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """Build in an outer block, just before the loop or conditional that is open in it."""
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        yield
        self._scopes += inner

    def remember(self, key: Hashable, value: SSAValue) -> None:
        """Let `recall` find a value for as long as its block is open."""
        self._scopes[self.depth_of(value)].known[key] = value

    def recall(self, key: Hashable) -> SSAValue | None:
        return next((scope.known[key] for scope in self._scopes if key in scope.known), None)


def _name_constant(type: Attribute, value: int | float) -> str:
    """Name a constant as upstream's printer names integers: %c4, %c-1_i32, and so %c0.5_f32."""
    if type == i1:
        return "true" if value else "false"
    if type == INDEX:
        return f"c{value}"
    if not isinstance(value, float):
        return f"c{value}_{type}"
    if math.isfinite(value):
        return f"c{value:.4g}_{type}".replace("+", "")
    return f"{value}_{type}".replace("-", "minus_")

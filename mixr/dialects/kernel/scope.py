"""Read the ops of a kernel's regions as scalar expressions over its axes.

Variables are named by position, whatever the op calls its axes: d0, d1, ... through its groups in
order, and r0, r1, ... for the `reduced` ones. The order of an index's terms follows those names, so
renaming an axis changes neither the generated code nor the kernel's tuning.
"""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.dialects import arith
from xdsl.ir import Block, Operation, SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Predicate, RangeCheck, Var, simplify_predicate
from mixr.algebra.kernel_spec import Axes, Store
from mixr.algebra.scalar import Apply, At, Index, Input, InRange, Load, Reduce, Scalar
from mixr.dialects import arithmetic
from mixr.dialects.kernel.attributes import AxisAttr, AxisNameAttr, IndexAttr, PredicateAttr
from mixr.dialects.kernel.scalar_ops import AtOp, IndexOp, LoadOp, ReduceOp, StoreOp, WithinOp
from mixr.dialects.syntax import dtype_of

REDUCED = "reduced"
"""This group holds the axes that `kernel.reduce` and `kernel.at` bind."""


class AxisScope:
    """The scope of a kernel op gives the variable for each axis that the op declares."""

    def __init__(self, groups: Mapping[str, Iterable[AxisAttr]]):
        self.variables: dict[str, Var] = {}
        self.groups: dict[str, Axes] = {}
        for group, axes in groups.items():
            prefix, first = ("r", 0) if group == REDUCED else ("d", len(self.variables))
            declared = {
                axis.axis_name.data: Var(f"{prefix}{number}", axis.size.data)
                for number, axis in enumerate(axes, first)
            }
            self.variables |= declared
            self.groups[group] = tuple(declared.values())
        self.names = {variable: name for name, variable in self.variables.items()}

    def read_axis(self, axis: AxisNameAttr) -> Var:
        return self.variables[axis.data]

    def read_index(self, index: IndexAttr) -> Expr:
        return index.data.bind(self.variables)

    def read_predicate(self, predicate: PredicateAttr) -> Predicate:
        if not predicate.data:
            return ()
        return simplify_predicate(
            RangeCheck(self.read_index(check.index), check.limit.data) for check in predicate
        )

    def read_arguments(self, block: Block, names: Sequence[str]) -> dict[SSAValue, Scalar]:
        """Return the values that the kernel supplies to a region, which `names` tell apart."""
        return {arg: Input(dtype_of(arg.type), name) for arg, name in zip(block.args, names)}

    def read_value(self, op: Operation, nodes: Mapping[SSAValue, Scalar]) -> Scalar:
        """Return the expression for an op's result, given those for its operands."""
        dtype = dtype_of(op.results[0].type)
        match op:
            case LoadOp():
                offset, predicate = self.read_index(op.offset), self.read_predicate(op.predicate)
                return Load(dtype, op.buffer, offset, predicate)
            case AtOp():
                return At(dtype, self.read_axis(op.axis), nodes[op.position], nodes[op.value])
            case IndexOp():
                return Index(dtype, self.read_index(op.index))
            case WithinOp():
                return InRange(dtype, self.read_predicate(op.predicate))
            case ReduceOp():
                axes = tuple(axis for axis in map(self.read_axis, op.over) if axis.extent > 1)
                return Reduce(dtype, op.combiner.data.op_name, axes, nodes[op.value])
            case arith.ConstantOp():
                return scalar.constant(dtype, arithmetic.constant_value(op))
            case _:
                operands = tuple(nodes[operand] for operand in op.operands)
                return Apply(dtype, op.name, operands, arithmetic.flag_of(op))

    def read_store(self, op: StoreOp, nodes: Mapping[SSAValue, Scalar]) -> Store:
        offset, predicate = self.read_index(op.offset), self.read_predicate(op.predicate)
        combiner = None if op.combiner is None else op.combiner.data.op_name
        return Store(nodes[op.value], op.buffer, offset, predicate, combiner)

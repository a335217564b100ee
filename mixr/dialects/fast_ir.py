# pyright: reportPrivateUsage=false
"""Make and list the ops of loop nests several times as fast as xDSL's general methods do.

A model's nests have some hundred thousand ops. These functions write the fields of the pinned xDSL
directly, and a test holds them to what its own methods give.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import TypeVar

from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation, OptionalDef

OpT = TypeVar("OpT", bound=Operation)


def initialize(
    op: OpT,
    operands: Iterable[SSAValue],
    result_types: Iterable[Attribute],
    properties: Mapping[str, Attribute],
) -> OpT:
    """Do as `Operation.__init__`, for a new op with no regions and no other attributes."""
    op._operands = given = SSAValues(operands)
    uses: list[Use] = []
    for index, operand in enumerate(given):
        use = Use(op, index, None, earlier := operand.first_use)
        if earlier is not None:
            earlier._prev_use = use
        operand.first_use = use
        uses.append(use)
    op._operand_uses = tuple(uses)
    op.results = SSAValues([OpResult(each, op, i) for i, each in enumerate(result_types)])
    op.properties = {**properties}
    for name, value in _list_defaults(type(op)):
        op.properties.setdefault(name, value)
    op.attributes, op.location, op.regions = {}, UNKNOWN_LOC, ()
    op.parent = op._prev_op = op._next_op = None
    return op


def create(
    kind: type[OpT],
    operands: Iterable[SSAValue],
    result: Attribute,
    properties: Mapping[str, Attribute],
) -> OpT:
    """Do as `kind.create`, for an op with one result."""
    return initialize(object.__new__(kind), operands, (result,), properties)


@cache
def _list_defaults(kind: type[IRDLOperation]) -> list[tuple[str, Attribute]]:
    return [
        (name, each.default_value)
        for name, each in kind.get_irdl_definition().properties.items()
        if not isinstance(each, OptionalDef) and each.default_value is not None
    ]


def append(block: Block, op: Operation) -> None:
    """Do as `block.add_op`, for an op that is in no block and does not hold this one."""
    op.parent, op._prev_op = block, (last := block._last_op)
    if last is None:
        block._first_op = op
    else:
        last._next_op = op
    block._last_op = op


def list_ops(block: Block) -> list[Operation]:
    """Return the ops of a block, without those in their regions."""
    ops, op = list[Operation](), block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def list_nested_ops(block: Block) -> list[Operation]:
    """Return the ops of `block.walk()`."""
    ops, op = list[Operation](), block._first_op
    while op is not None:
        ops.append(op)
        for region in op.regions:
            for inner in region.blocks:
                ops += list_nested_ops(inner)
        op = op._next_op
    return ops

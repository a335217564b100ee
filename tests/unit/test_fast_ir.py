"""The short cuts of `fast_ir` give what xDSL's own methods give."""

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import Block, Operation

from mixr.dialects import fast_ir


def describe(block):
    """Return every field of a block's ops, with positions for the objects that those refer to."""
    ops = [*block.walk()]
    values = [*block.args, *(result for op in ops for result in op.results)]
    uses = [[(ops.index(use.operation), use.index) for use in value.uses] for value in values]
    fields = [
        (op.properties, op.attributes, op.location, op.regions, op.successors, op.parent is block)
        for op in ops
    ]
    return str(block.last_op), uses, fields, [ops.index(op) for op in reversed(block.ops)]


def test_ops_are_made_and_appended_as_by_xdsl():
    def build(create, append):
        block = Block(arg_types=[f32])
        (x,) = block.args
        append(block, square := create(arith.MulfOp, [x, x]))
        append(block, unused := create(arith.SubfOp, [x, square.result]))
        append(block, create(arith.AddfOp, [square.result, x]))
        block.erase_op(unused)
        return block

    ours = build(lambda kind, operands: fast_ir.create(kind, operands, f32, {}), fast_ir.append)
    theirs = build(lambda kind, xs: kind.create(operands=xs, result_types=[f32]), Block.add_op)
    assert describe(ours) == describe(theirs)
    assert all(hasattr(ours.last_op, field) for field in Operation.__dataclass_fields__)


def test_ops_are_listed_in_the_order_of_a_walk():
    block = Block(arg_types=[i1])

    def branch(*inner):
        return scf.IfOp(
            block.args[0], [], [Block([*inner, scf.YieldOp()])], [Block([scf.YieldOp()])]
        )

    block.add_ops([branch(branch(), branch()), branch()])
    assert fast_ir.list_nested_ops(block) == [*block.walk()]
    assert fast_ir.list_ops(block) == [*block.ops]

"""Cut a part out of a graph, as a function of its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import Rewriter

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped


def find_ops_between(given: Collection[SSAValue], wanted: Sequence[SSAValue]) -> set[mx.TensorOp]:
    """Find the ops that compute the `wanted` values from the `given` ones and the arguments."""
    found, frontier = set[mx.TensorOp](), list(wanted)
    while frontier:
        op = (value := frontier.pop()).owner
        if value not in given and isinstance(op, mx.TensorOp) and op not in found:
            found.add(op)
            frontier += op.operands
    return found


@dataclass(frozen=True)
class Subgraph:
    function: FuncOp
    sources: list[SSAValue]
    """The value of the whole graph that each argument stands for."""
    moved: dict[SSAValue, SSAValue]


def extract_subgraph(
    function: FuncOp,
    given: Collection[SSAValue],
    wanted: Sequence[SSAValue],
    layouts: Mapping[SSAValue, Shaped] | None = None,
    results: Sequence[Shaped] = (),
    name: str = "reduced",
) -> Subgraph:
    """Copy the ops between some values into a function, in a module of its own.

    Its arguments and results are packed, unless `layouts` and `results` give their types. One of
    another shape is reshaped.
    """
    needed, block, moved = find_ops_between(given, wanted), Block(), dict[SSAValue, SSAValue]()
    ops = [op for op in function.body.ops if op in needed and isinstance(op, mx.TensorOp)]
    made = {op.result for op in ops}
    used = [value for op in ops for value in op.operands] + list(wanted)
    sources = [value for value in dict.fromkeys(used) if value not in made]
    for value in sources:
        own = shaped(value) if isinstance(value.owner, Block) else _make_packed_type(value)
        moved[value] = block.insert_arg((layouts or {}).get(value, own), len(block.args))
        if shaped(moved[value]).shape != own.shape:
            block.add_op(view := mx.ReshapeOp.make([moved[value]], [own], dims=own.shape))
            moved[value] = view.result
    block.add_ops([op.clone(moved) for op in ops])
    returned = []
    for value, type in zip(wanted, results or list(map(_make_packed_type, wanted))):
        new = moved[value]
        if new.type != type and (
            value not in made or new in returned or shaped(new).shape != type.shape
        ):
            block.add_op(view := mx.ReshapeOp.make([new], [type], dims=type.shape))
            new = view.result
        elif new.type != type:
            new = moved[value] = Rewriter.replace_value_with_new_type(new, type)
        returned.append(new)
    block.add_op(ReturnOp(*returned))
    part = FuncOp(name, (block.arg_types, [value.type for value in returned]), Region(block))
    part.location = function.location
    ModuleOp([part])
    return Subgraph(part, sources, moved)


def _make_packed_type(value: SSAValue) -> Shaped:
    return Shaped.of(shaped(value).shape, shaped(value).dtype)

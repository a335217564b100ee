"""Cut one kernel out of a function that is already fused or scheduled."""

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from mixr.dialects import functions, host, kernel
from mixr.dialects.syntax import buffer_type
from mixr.transforms.fuse.report import Account
from mixr.transforms.graph.calls import mark_as_reference
from mixr.verification.kernels import Part


def lowered_part(source: FuncOp, account: Account, wrong: Part) -> FuncOp:
    """A function of just the part's launches, with the part's graph beside it as its reference."""
    ops = list(source.body.ops)
    allocations = (op.result for op in ops if isinstance(op, host.AllocOp) and not op["constant"])
    old = dict(zip(account.allocated, allocations))
    reference = wrong.trial.function.clone()
    block, moved = Block(arg_types=reference.function_type.inputs.data), dict[SSAValue, SSAValue]()
    arguments = dict(zip(wrong.cut.sources, block.args))

    def copied(value: SSAValue) -> SSAValue:
        if value not in moved:
            op = value.owner
            if isinstance(op, host.BufferOp):  # Its graph does not read this argument.
                op = host.AllocOp.make([], [value.type])
            assert not isinstance(op, Block)
            for operand in op.operands:
                copied(operand)
            block.add_op(new := op.clone(moved))
            moved[value] = new.results[0]
        return moved[value]

    for buffer in wrong.reads:
        assert buffer.value is not None
        type = buffer_type(buffer.type.dtype, buffer.type.size)
        homes = (
            [old[buffer]]
            if buffer in old
            else [
                op.result
                for op in ops
                if isinstance(op, host.BufferOp)
                and source.args.index(op.argument) == account.function.args.index(buffer.value)  # pyright: ignore[reportArgumentType]
            ]
        )
        for home in homes:
            constant = host.is_constant(home)
            block.add_op(
                new := host.BufferOp.make([arguments[buffer.value]], [type], constant=constant)
            )
            moved[home] = new.result

    launches = [
        op for op in ops if isinstance(op, kernel.KernelOp | host.LaunchOp) and not op["once"]
    ]
    chosen = [launches[group.number] for group in wrong.groups]
    used = {
        value for op in chosen for value in op.operands if isinstance(value.owner, host.AllocOp)
    }
    packing = [
        op for op in ops if isinstance(op, host.LaunchOp) and op["once"] and used & set(op.operands)
    ]
    for op in packing + chosen:
        for value in (value for inner in op.walk() for value in inner.operands):
            if value.owner in ops:
                copied(value)
        block.add_op(op.clone(moved))
    results = [host.ResultOp.make([copied(old[buffer])], [buffer.type]) for buffer in wrong.writes]
    block.add_ops([*results, ReturnOp(*results)])
    for op in block.ops:
        if isinstance(op, host.AllocOp):
            op.properties.pop("offset", None)

    function = FuncOp("reduced", reference.function_type, Region(block))
    reference.sym_name = StringAttr("reduced_reference")
    mark_as_reference(reference)
    function.attributes[functions.ORIGINAL] = SymbolRefAttr(reference.sym_name)
    if functions.TARGET in source.attributes:
        function.attributes[functions.TARGET] = source.attributes[functions.TARGET]
    names = {op["kernel"] for op in packing + chosen if isinstance(op, host.LaunchOp)}
    nests = [op for op in functions.top_module(source).walk() if isinstance(op, FuncOp)]
    ModuleOp([function, reference, *(op.clone() for op in nests if functions.name_of(op) in names)])
    return function

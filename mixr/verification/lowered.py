"""Cut one kernel out of a function that is already fused or scheduled."""

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from mixr.dialects import functions, host, kernel, simt
from mixr.dialects.syntax import get_attr
from mixr.transforms.fuse.report import FusionReport
from mixr.transforms.graph.calls import mark_as_reference
from mixr.verification.kernel_isolation import KernelCheck


def extract_lowered_part(source: FuncOp, account: FusionReport, wrong: KernelCheck) -> FuncOp:
    """Return a function of just the part's launches, with the part's graph as its reference."""
    ops = list(source.body.ops)
    allocations = filter(host.is_fused_alloc, (result for op in ops for result in op.results))
    allocation_of = dict(zip(account.allocated, allocations))
    reference = wrong.run.function.clone()
    block, moved = Block(arg_types=reference.function_type.inputs.data), dict[SSAValue, SSAValue]()
    arguments = dict(zip(wrong.cut.sources, block.args))

    def copy_definition(value: SSAValue) -> SSAValue:
        """Return the new function's copy of a value, and make it if it is not there yet."""
        if value not in moved:
            op = value.owner
            if isinstance(op, host.BufferOp):  # Its graph does not read this argument.
                op = host.AllocOp(value.type)
            assert not isinstance(op, Block)
            for operand in op.operands:
                copy_definition(operand)
            block.add_op(new := op.clone(moved))
            moved[value] = new.results[0]
        return moved[value]

    for buffer in wrong.reads:
        assert buffer.value is not None
        if buffer in allocation_of:
            memrefs = [allocation_of[buffer]]
        else:
            argument = dict[SSAValue, SSAValue](zip(account.function.args, source.args))[
                buffer.value
            ]
            views = (op for op in ops if isinstance(op, host.BufferOp))
            memrefs = [op.result for op in views if op.argument is argument]
        for memref in memrefs:
            constant = host.is_constant(memref)
            block.add_op(new := host.BufferOp(arguments[buffer.value], constant=constant))
            moved[memref] = new.result

    nests = [op for op in functions.top_module(source).walk() if isinstance(op, FuncOp)]
    joins = {functions.name_of(op): get_attr(op, simt.FACTS["joins"], 0) for op in nests}
    launches: list[list[Operation]] = []
    for op in ops:
        if isinstance(op, host.LaunchOp) and op.continues and launches:
            launches[-1].append(op)
        elif isinstance(op, kernel.KernelOp | host.LaunchOp) and not _runs_once(op):
            launches += [[]] * joins[op.kernel] if isinstance(op, host.LaunchOp) else []
            launches.append([op])
    parts = (part for group in wrong.groups for part in group.parts or [group])
    chosen = [op for part in parts for op in launches[part.number]]
    used = {
        value
        for op in chosen
        for value in _list_operands(op)
        if isinstance(value.owner, host.AllocOp)
    }
    packing = [op for op in ops if _runs_once(op) and used.intersection(_list_operands(op))]
    for op in packing + chosen:
        for value in _list_operands(op):
            if value.owner in ops:
                copy_definition(value)
        block.add_op(op.clone(moved))
    results = [
        host.ResultOp(copy_definition(allocation_of[buffer]), buffer.type)
        for buffer in wrong.writes
    ]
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
    names = {op.kernel for op in packing + chosen if isinstance(op, host.LaunchOp)}
    ModuleOp([function, reference, *(op.clone() for op in nests if functions.name_of(op) in names)])
    return function


def _list_operands(op: Operation) -> list[SSAValue]:
    return [value for inner in op.walk() for value in inner.operands]


def _runs_once(op: Operation) -> bool:
    """Tell whether a launch or a kernel op fills constant memory."""
    if isinstance(op, host.LaunchOp):
        return op.init
    return any(isinstance(x, kernel.StoreOp) and host.is_constant(x.buffer) for x in op.walk())

"""Write a fusion plan as IR: kernel ops, and the host ops that give them their buffers."""

from xdsl.dialects.builtin import StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, BlockArgument, SSAValue

from mixr.dialects import host, signature
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import buffer_type, get_attr
from mixr.transforms.fuse.buffers import Buffer, StagingBuffer, TapTable
from mixr.transforms.fuse.planning import FusionPlan


def emit_kernels(function: FuncOp, plan: FusionPlan) -> None:
    """Replace a function's graph by the kernels that were planned for it."""
    block = function.body.block
    graph = list(block.ops)
    _Emitter(function, plan, block).emit()
    for op in reversed(graph):
        block.erase_op(op)


def list_allocations(function: FuncOp, plan: FusionPlan) -> list[Buffer]:
    """Return what each `host.alloc` of the fused function would hold, and leave the graph as it is."""
    emitter = _Emitter(function, plan, scratch := Block())
    emitter.emit()
    found = [x for x, memref in emitter.memrefs.items() if host.is_fused_alloc(memref)]
    scratch.drop_all_references()
    return found


class _Emitter:
    """An emitter appends a plan's ops to a block. Each buffer is defined before its first use."""

    def __init__(self, function: FuncOp, plan: FusionPlan, block: Block):
        self.function, self.plan, self.block = function, plan, block
        self.arguments = set[SSAValue](function.args)
        self.weights = set[SSAValue](function.args[len(signature.input_names(function)) :])
        self.results = set(plan.results)
        self.memrefs: dict[Buffer, SSAValue] = {}

    def emit(self) -> None:
        for planned in self.plan.kernels:
            op = kernel_spec.write(planned.spec, self._get_memref)
            op.location = (*planned.sources, planned.prepares or self.function)[0].location
            pinned = [source for source in planned.sources if PERF_CONFIG in source.attributes]
            if pins := [str(get_attr(source, PERF_CONFIG)) for source in pinned]:
                op.attributes[PERF_CONFIG] = StringAttr(" ".join(pins))
            self.block.add_op(op)
        outputs = [host.ResultOp(self._get_memref(x), x.type) for x in self.plan.results]
        self.block.add_ops([*outputs, ReturnOp(*outputs)])

    def _get_memref(self, buffer: Buffer) -> SSAValue:
        buffer = buffer.whole
        if buffer not in self.memrefs:
            op, name = self._define(buffer)
            op.result.name_hint = name
            self.block.add_op(op)
            self.memrefs[buffer] = op.result
        return self.memrefs[buffer]

    def _define(self, buffer: Buffer) -> tuple[host.ConstantOp | host.BufferOp | host.AllocOp, str]:
        """Return the op that gives a buffer its memory, and a name for that."""
        dtype, value, suffix = buffer.type.dtype, buffer.value, kernel_spec.BUFFER_SUFFIX
        if buffer.data is not None:
            if isinstance(buffer, TapTable):
                return host.ConstantOp.from_table(buffer.data, dtype), buffer.name
            return host.ConstantOp.of(buffer.data, dtype), f"literal{suffix}"
        if value is None:
            name = buffer.name if isinstance(buffer, TapTable) else f"temp{suffix}"
            return host.AllocOp(buffer_type(dtype, buffer.type.size)), name
        if first := self.plan.overwritten.get(buffer):
            assert isinstance(argument := first.value, BlockArgument)
            op = host.AllocOp(buffer_type(dtype, buffer.type.size), overwrites=argument.index)
            return op, f"{argument.name_hint or 'input'}{suffix}"
        is_copy = buffer in self.results or isinstance(buffer, StagingBuffer)
        if value in self.arguments and not is_copy:
            op = host.BufferOp(value, constant=value in self.weights)
            return op, f"{value.name_hint or 'input'}{suffix}"
        op = host.AllocOp(
            buffer_type(dtype, buffer.type.size), constant=buffer in self.plan.prepared
        )
        return op, "out" if buffer in self.results else f"{value.name_hint or 'temp'}{suffix}"

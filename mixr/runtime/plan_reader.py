"""Read a scheduled function's `host` ops into a launch plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import dims, functions, host, signature, simt
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of
from mixr.dtypes import i1
from mixr.runtime.plan import BufferSlice, Launch, Plan, Space, TensorMapArgument, TensorSpec
from mixr.support.errors import Error


def read_plan(function: FuncOp, weights: Sequence[NDArray[Any]] = ()) -> tuple[Plan, list[FuncOp]]:
    """Return the plan of a scheduled function, and the kernel of each launch and then init launch.

    The weights, which are the function's last arguments, become the first constants.
    """
    reader = _PlanReader(function, weights)
    for op in function.body.ops:
        reader.read(op)
    tensors, inputs = read_signature(function, reader.input_count), reader.input_count
    workspace = (buffer.end for buffer in reader.buffers.values() if buffer.space == "workspace")
    plan = Plan(
        arguments=tuple(tensors[:inputs]),
        results=tuple(map(_mark_overwrite, tensors[inputs:], reader.result_numbers)),
        constants=tuple(reader.constants),
        workspace_bytes=0 if reader.ranges else max(workspace, default=0),
        launches=tuple(reader.launches),
        init_launches=tuple(reader.init_launches),
        allocations=tuple(b for value, b in reader.buffers.items() if host.is_fused_alloc(value)),
        ranges=reader.ranges,
        requires=dims.read_requirements(function) if reader.ranges else (),
    )
    return plan, [reader.kernels[launch.kernel] for launch in plan.launches + plan.init_launches]


class _PlanReader:
    """Collects the buffers and launches of a function that `host.verify_plans` would accept."""

    def __init__(self, function: FuncOp, weights: Sequence[NDArray[Any]]):
        self.input_count = len(function.args) - len(weights)
        self.ranges = dims.read_ranges(function)
        self.argument_numbers: dict[SSAValue, int] = {x: i for i, x in enumerate(function.args)}
        self.result_numbers = _number_results(function)
        siblings = function.parent.ops if function.parent else ()
        self.kernels = {op.sym_name.data: op for op in siblings if isinstance(op, FuncOp)}
        self.buffers: dict[SSAValue, BufferSlice] = {}
        self.constants = list(weights)
        self.launches: list[Launch] = []
        self.init_launches: list[Launch] = []

    def read(self, op: Operation) -> None:
        if isinstance(op, host.LaunchOp):
            (self.init_launches if op.init else self.launches).append(self._read_launch(op))
        elif isinstance(op, host.BufferOp | host.ConstantOp | host.AllocOp):
            type = op.result.type
            self.buffers[op.result] = BufferSlice(*self._place(op), dtype_of(type), length_of(type))
        elif not isinstance(op, host.TensorMapOp | host.ResultOp | ReturnOp):
            raise Error(f"{op.name} cannot be part of a launch plan", location_of(op))

    def _place(self, op: host.BufferOp | host.ConstantOp | host.AllocOp) -> tuple[Space, int, int]:
        """Return a buffer's space, the number of its memory there, and its offset in that."""
        if isinstance(op, host.BufferOp):
            number = self.argument_numbers[op.argument]
            if number < self.input_count:
                return "argument", number, 0
            return "constant", number - self.input_count, 0
        if isinstance(op, host.ConstantOp):
            self.constants.append(op.data.copy())
            return "constant", len(self.constants) - 1, 0
        if op.result in self.result_numbers:
            return "result", self.result_numbers[op.result], 0
        space = "prepared" if op.constant else "workspace"
        return (space, len(self.buffers), 0) if self.ranges else (space, 0, op.offset or 0)

    def _read_launch(self, op: host.LaunchOp) -> Launch:
        kernel = self.kernels[op.kernel]
        facts = {
            name: get_attr(kernel, mark)
            for name, mark in simt.FACTS.items()
            if mark in kernel.attributes
        }
        return Launch(
            kernel=op.kernel,
            blocks=op.blocks,
            threads=get_attr(kernel, simt.THREADS),
            scratch_bytes=get_attr(kernel, simt.SCRATCH_BYTES),
            arguments=tuple(map(self._read_argument, op.arguments)),
            pdl=any(isinstance(inner, simt.GridDependencyWaitOp) for inner in kernel.body.ops),
            continues=op.continues,
            sizes=op.sizes,
            when=op.when if self.ranges else (),
            requires=op.requires if self.ranges else (),
            **facts,
        )

    def _read_argument(self, argument: SSAValue) -> BufferSlice | TensorMapArgument:
        if isinstance(op := argument.owner, host.TensorMapOp):
            return TensorMapArgument(*op.layout.layout, buffer=self.buffers[op.buffer])
        return self.buffers[argument]


def _number_results(function: FuncOp) -> dict[SSAValue, int]:
    """Return the position among the function's results of each buffer that is one."""
    last = function.body.block.last_op
    assert last is not None
    owners = [value.owner for value in last.operands]
    numbers = {op.buffer: i for i, op in enumerate(owners) if isinstance(op, host.ResultOp)}
    if len(numbers) < len(owners):
        raise Error("each result must be the host.result of a buffer of its own", location_of(last))
    return numbers


def _mark_overwrite(result: TensorSpec, buffer: SSAValue) -> TensorSpec:
    return replace(result, overwrites=host.find_overwritten(buffer))


def read_signature(function: FuncOp, input_count: int) -> list[TensorSpec]:
    """Return the function's inputs, and then its results."""
    names = signature.argument_names(function)[:input_count]
    types = functions.argument_types(function)[:input_count] + functions.result_types(function)
    tensors = list(map(describe_tensor, names + signature.output_names(function), types))
    # Where weights have become inputs, the positions of the booleans no longer hold.
    if len(names) != len(signature.input_names(function)):
        return tensors
    booleans = get_attr(function, signature.BOOLEANS, ())
    return [replace(spec, dtype=i1) if i in booleans else spec for i, spec in enumerate(tensors)]


def describe_tensor(name: str, type: Shaped) -> TensorSpec:
    return TensorSpec(name, type.dtype, type.shape, type.strides, type.size)

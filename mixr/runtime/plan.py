"""A function's launch plan as plain data. Every device runs this and nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.algebra.index import packed_strides
from mixr.dialects import functions, host, signature, simt
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of
from mixr.dtypes import DType, i1
from mixr.support.errors import Error


@dataclass(frozen=True)
class TensorSpec:
    """An argument or a result. `size` counts the elements of its flat buffer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int

    @staticmethod
    def of(name: str, type: Shaped) -> "TensorSpec":
        return TensorSpec(name, type.dtype, type.shape, type.strides, type.size)

    @cached_property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, packed_strides(self.shape))
        return self.size == self.count and all(n == 1 or a == b for n, a, b in steps)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True)
class BufferSlice:
    """`count` elements, from byte `offset` of the memory with that `number` in its `space`."""

    space: Literal["argument", "result", "constant", "workspace", "prepared"]
    number: int
    offset: int
    dtype: DType
    count: int

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.bytes


@dataclass(frozen=True, kw_only=True)
class TensorMapArgument(simt.TensorLayout):
    buffer: BufferSlice


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    scratch_bytes: int
    arguments: tuple[BufferSlice | TensorMapArgument, ...]
    starts_early: bool = False
    """Whether the kernel itself waits for the launches before it."""
    config: str = ""
    """The `perf_config` that gives its schedule."""
    operations: int = 0
    bytes: int = 0
    unit: str = ""
    """The type in which it multiplies."""

    @property
    def buffers(self) -> list[BufferSlice]:
        return [
            given if isinstance(given, BufferSlice) else given.buffer for given in self.arguments
        ]


@dataclass(frozen=True)
class Plan:
    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    constants: tuple[NDArray[Any], ...]
    workspace_bytes: int
    launches: tuple[Launch, ...]
    init_launches: tuple[Launch, ...] = ()
    """These run once, before any call, and fill the `prepared` space from the constants."""
    allocations: tuple[BufferSlice, ...] = ()
    """Each result and intermediate, in the order in which fusion made them."""

    @property
    def prepared_bytes(self) -> int:
        buffers = (buffer for launch in self.init_launches for buffer in launch.buffers)
        return max((buffer.end for buffer in buffers if buffer.space == "prepared"), default=0)


def read_plan(function: FuncOp, weights: Sequence[NDArray[Any]] = ()) -> tuple[Plan, list[FuncOp]]:
    """The plan of a scheduled function, and the simt function of each launch and preparation.

    The weights, which are the function's last arguments, become the first constants.
    """
    inputs = len(function.args) - len(weights)
    positions: dict[SSAValue, int] = {argument: i for i, argument in enumerate(function.args)}
    *body, last = function.body.ops
    returned = [
        v.owner.buffer if isinstance(v.owner, host.ResultOp) else None for v in last.operands
    ]
    if None in returned or len(set(returned)) < len(returned):
        raise Error("each result must be the host.result of a buffer of its own", location_of(last))
    numbers = {buffer: i for i, buffer in enumerate(returned)}
    nests = {
        op.sym_name.data: op
        for op in functions.top_module(function).walk()
        if isinstance(op, FuncOp)
    }
    known: dict[SSAValue, BufferSlice | TensorMapArgument] = {}
    constants = list(weights)
    launches: list[Launch] = []
    preparations: list[Launch] = []

    for op in body:
        if isinstance(op, host.LaunchOp):
            nest = nests.get(op.kernel)
            if (
                not nest
                or simt.THREADS not in nest.attributes
                or op.operand_types != nest.function_type.inputs.data
            ):
                raise Error(
                    f"there is no kernel @{op.kernel} that takes these arguments",
                    location_of(op),
                )
            sizes = get_attr(nest, simt.THREADS), get_attr(nest, simt.SCRATCH_BYTES)
            arguments = tuple(known[v] for v in op.arguments)
            early = any(isinstance(inner, simt.GridDependencyWaitOp) for inner in nest.body.ops)
            facts = {name: get_attr(nest, mark) for name, mark in simt.FACTS.items()}
            facts = {name: fact for name, fact in facts.items() if fact is not None}
            launch = Launch(op.kernel, op.blocks, *sizes, arguments, early, **facts)
            (preparations if op.init else launches).append(launch)
        elif isinstance(op, host.TensorMapOp):
            buffer = known[op.buffer]
            assert isinstance(buffer, BufferSlice)
            known[op.result] = TensorMapArgument(*op.layout.layout, buffer=buffer)
        elif isinstance(op, host.BufferOp | host.ConstantOp | host.AllocOp):
            contents = dtype_of(op.result.type), length_of(op.result.type)
            if isinstance(op, host.BufferOp) and op.argument in positions:
                i = positions[op.argument]
                known[op.result] = (
                    BufferSlice("argument", i, 0, *contents)
                    if i < inputs
                    else BufferSlice("constant", i - inputs, 0, *contents)
                )
            elif isinstance(op, host.ConstantOp):
                known[op.result] = BufferSlice("constant", len(constants), 0, *contents)
                constants.append(op.data.copy())
            elif op.result in numbers:
                known[op.result] = BufferSlice("result", numbers[op.result], 0, *contents)
            elif isinstance(op, host.BufferOp):
                raise Error("host.buffer needs an argument of its function", location_of(op))
            else:
                space = "prepared" if op.constant else "workspace"
                known[op.result] = BufferSlice(space, 0, op.offset or 0, *contents)
        elif not isinstance(op, host.ResultOp):
            raise Error(f"{op.name} cannot be part of a launch plan", location_of(op))

    names = signature.argument_names(function)[:inputs]
    types = functions.argument_types(function)[:inputs] + functions.result_types(function)
    tensors = list(map(TensorSpec.of, names + signature.output_names(function), types))
    for i in (
        get_attr(function, signature.BOOLEANS, ())
        if len(names) == len(signature.input_names(function))
        else ()
    ):
        tensors[i] = replace(tensors[i], dtype=i1)
    plan = Plan(
        tuple(tensors[:inputs]),
        tuple(tensors[inputs:]),
        tuple(constants),
        max(
            (
                b.end
                for b in known.values()
                if isinstance(b, BufferSlice) and b.space == "workspace"
            ),
            default=0,
        ),
        tuple(launches),
        tuple(preparations),
        tuple(
            b
            for b in known.values()
            if isinstance(b, BufferSlice) and b.space in ("result", "workspace")
        ),
    )
    return plan, [nests[launch.kernel] for launch in launches + preparations]

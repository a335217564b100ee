"""A function's launch plan as plain data. Every device runs this and nothing else."""

import math
from dataclasses import dataclass
from typing import Literal

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import functions, host, simt
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import dtype_of, length_of, place_of, setting
from mixr.dtypes import DType
from mixr.errors import Error


@dataclass(frozen=True)
class Tensor:
    """An argument or a result. `size` counts the elements of its flat buffer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int

    @staticmethod
    def of(name: str, type: Shaped) -> "Tensor":
        return Tensor(name, type.dtype, type.shape, type.strides, type.size)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True)
class Buffer:
    """`count` elements, from byte `offset` of the argument, result, constant or workspace `number`."""

    space: Literal["argument", "result", "constant", "workspace"]
    number: int
    offset: int
    dtype: DType
    count: int

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.bytes


@dataclass(frozen=True)
class TensorMap:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()

    @property
    def layout(self) -> tuple[tuple[int, ...], ...]:
        return self.shape, self.strides, self.box, self.steps, self.lower, self.upper


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    scratch_bytes: int
    arguments: tuple[Buffer | TensorMap, ...]
    starts_early: bool = False
    """Whether the kernel itself waits for the launches before it."""


@dataclass(frozen=True)
class Plan:
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    constants: tuple[bytes, ...]
    workspace_bytes: int
    launches: tuple[Launch, ...]


def read_plan(function: FuncOp) -> tuple[Plan, list[FuncOp]]:
    """The plan of a scheduled function, and the simt function of each launch."""
    *body, last = function.body.ops
    returned = [
        v.owner.buffer if isinstance(v.owner, host.ResultOp) else None for v in last.operands
    ]
    if None in returned or len(set(returned)) < len(returned):
        raise Error("each result must be the host.result of a buffer of its own", place_of(last))
    nests = {
        op.sym_name.data: op
        for op in functions.top_module(function).walk()
        if isinstance(op, FuncOp)
    }
    known: dict[SSAValue, Buffer | TensorMap] = {}
    constants: list[bytes] = []
    launches: list[Launch] = []

    for op in body:
        if isinstance(op, host.LaunchOp):
            nest = nests.get(op["kernel"])
            if (
                not nest
                or simt.THREADS not in nest.attributes
                or op.operand_types != nest.function_type.inputs.data
            ):
                raise Error(
                    f"there is no kernel @{op['kernel']} that takes these arguments", place_of(op)
                )
            sizes = setting(nest, simt.THREADS), setting(nest, simt.SCRATCH_BYTES)
            arguments = tuple(known[v] for v in op.arguments)
            early = any(isinstance(inner, simt.AwaitEarlierOp) for inner in nest.body.ops)
            launches.append(Launch(op["kernel"], op["blocks"], *sizes, arguments, early))
        elif isinstance(op, host.TensorMapOp):
            buffer = known[op.buffer]
            assert isinstance(buffer, Buffer)
            window = (op[name] or () for name in ("steps", "lower", "upper"))
            known[op.result] = TensorMap(buffer, op["shape"], op["strides"], op["box"], *window)
        elif isinstance(op, host.BufferOp | host.ConstantOp | host.AllocOp):
            contents = dtype_of(op.result.type), length_of(op.result.type)
            if isinstance(op, host.BufferOp) and op.argument in function.args:
                known[op.result] = Buffer(
                    "argument", function.args.index(op.argument), 0, *contents
                )
            elif isinstance(op, host.ConstantOp):
                known[op.result] = Buffer("constant", len(constants), 0, *contents)
                constants.append(op.data.tobytes())
            elif op.result in returned:
                known[op.result] = Buffer("result", returned.index(op.result), 0, *contents)
            else:
                known[op.result] = Buffer("workspace", 0, op["offset"] or 0, *contents)
        elif not isinstance(op, host.ResultOp):
            raise Error(f"{op.name} cannot be part of a launch plan", place_of(op))

    names = [a.name_hint if a.name_hint not in (None, "arg") else None for a in function.args]
    if len(set(names)) < len(names) or None in names:
        names = [f"arg{i}" for i in range(len(names))]
    plan = Plan(
        tuple(
            Tensor.of(str(name), type)
            for name, type in zip(names, functions.argument_types(function))
        ),
        tuple(
            Tensor.of(f"output{i}", type) for i, type in enumerate(functions.result_types(function))
        ),
        tuple(constants),
        max(
            (b.end for b in known.values() if isinstance(b, Buffer) and b.space == "workspace"),
            default=0,
        ),
        tuple(launches),
    )
    return plan, [nests[launch.kernel] for launch in launches]

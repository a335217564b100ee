"""A function's launch plan as plain data. Every device runs this and nothing else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra.hints import SizeRange
from mixr.algebra.index import packed_strides
from mixr.dialects import dims, functions, host, signature, simt
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import dtype_of, get_attr, length_of, location_of
from mixr.dtypes import DType, i1
from mixr.support.errors import Error

Space = Literal["argument", "result", "constant", "workspace", "prepared"]

CHECKED = "checked loops"
"""A launch with this `config` is a function of plain loop nests, which may report an error."""
FIRST_PARAMETER = 2
"""A launch's words have its blocks and its scratch bytes before the kernel's parameters."""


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

    def with_numbers(
        self, shape: tuple[int, ...], strides: tuple[int, ...], size: int
    ) -> "TensorSpec":
        """Return a symbolic tensor at one call's sizes."""
        bound = TensorSpec(self.name, self.dtype, shape, strides, size)
        if self.is_row_major:  # It is so at all sizes, which spares each call the proof.
            vars(bound)["is_row_major"] = True
        return bound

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
    """A buffer of `count` elements, from byte `offset` of the memory with that `number` in its `space`."""

    space: Space
    number: int
    offset: int
    dtype: DType
    count: int

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.bytes

    @property
    def end(self) -> int:
        return self.offset + self.bytes


@dataclass(frozen=True, kw_only=True)
class TensorMapArgument(simt.TensorLayout):
    """A launch's argument that the device encodes as a tensor map for TMA."""

    buffer: BufferSlice


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. `operations` and `bytes` are the least work that it must do."""

    kernel: str
    blocks: int
    threads: int
    scratch_bytes: int
    arguments: tuple[BufferSlice | TensorMapArgument, ...]
    pdl: bool = False
    """Whether it may overlap the launch before it, by programmatic dependent launch (PDL)."""
    config: str = ""
    """The `perf_config` that gives its schedule."""
    operations: int = 0
    bytes: int = 0
    unit: str = ""
    """The type in which it multiplies."""
    continues: bool = False
    """Whether it does more of the same kernel op as the launch before it."""
    sizes: tuple[int, ...] = ()
    """The kernel's last parameters get these values."""
    when: tuple[int, ...] = ()
    """In a symbolic plan, it runs only where each of these is at least 0."""
    requires: tuple[int, ...] = ()
    """If it runs, each of these must be at least 0 too."""

    @property
    def buffers(self) -> list[BufferSlice]:
        return [
            given if isinstance(given, BufferSlice) else given.buffer for given in self.arguments
        ]

    def list_words(self) -> list[BufferSlice | int]:
        """Return all that may differ from call to call, in the order in which devices take it.

        That is the blocks, the scratch bytes, the kernel's parameters, and each tensor map's layout.
        """
        maps = (given for given in self.arguments if isinstance(given, TensorMapArgument))
        layouts = (n for given in maps for numbers in given.layout for n in numbers)
        return [self.blocks, self.scratch_bytes, *self.buffers, *self.sizes, *layouts]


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
    """These are the results and intermediates, in the order in which fusion made them."""
    ranges: Mapping[str, SizeRange] = field(default_factory=dict)
    """A plan with symbols is a template: its numbers may be sizes, and each workspace or prepared
    buffer has a number of its own and no place yet. A `Binder` fits it to each call."""
    requires: tuple[int, ...] = ()
    """A template holds only where each of these sizes is at least 0."""

    @property
    def is_checked(self) -> bool:
        """This says whether its one launch runs plain loop nests, in place of all of a graph's kernels."""
        return [launch.config for launch in self.launches] == [CHECKED]

    @property
    def launch_groups(self) -> list[list[int]]:
        """This has the numbers of each kernel op's launches. A split reduction has several."""
        groups: list[list[int]] = []
        for number, launch in enumerate(self.launches):
            if not launch.continues or not groups:
                groups.append([])
            groups[-1].append(number)
        return groups

    @property
    def prepared_bytes(self) -> int:
        buffers = (buffer for launch in self.init_launches for buffer in launch.buffers)
        return max((buffer.end for buffer in buffers if buffer.space == "prepared"), default=0)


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
        results=tuple(tensors[inputs:]),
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


def read_signature(function: FuncOp, input_count: int) -> list[TensorSpec]:
    """Return the function's inputs, and then its results."""
    names = signature.argument_names(function)[:input_count]
    types = functions.argument_types(function)[:input_count] + functions.result_types(function)
    tensors = list(map(TensorSpec.of, names + signature.output_names(function), types))
    # Where weights have become inputs, the positions of the booleans no longer hold.
    if len(names) != len(signature.input_names(function)):
        return tensors
    booleans = get_attr(function, signature.BOOLEANS, ())
    return [replace(spec, dtype=i1) if i in booleans else spec for i, spec in enumerate(tensors)]

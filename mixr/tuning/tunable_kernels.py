"""A program cut into its kernels, each a function of flat buffers that runs alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from mixr import targets
from mixr.compiler.lowering import compile_function
from mixr.dialects import functions, host, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import dtype_of, length_of
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of
from mixr.schedules.common.space import Config
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolated
from mixr.transforms.lower import choices
from mixr.verification.reference_run import allocate_poisoned_results


@dataclass(frozen=True, eq=False)
class TunableKernel:
    op: kernel.KernelOp
    target: targets.Target
    pin: Config | None

    @cached_property
    def identity(self) -> choices.Identity:
        return choices.Identity.of(self.op)

    @cached_property
    def written(self) -> list[SSAValue]:
        stored = {op.buffer for op in self.op.walk() if isinstance(op, kernel.StoreOp)}
        return [buffer for buffer in self.identity.buffers if buffer in stored]

    @cached_property
    def read(self) -> list[SSAValue]:
        """Constants are not among them: they stay in the function."""
        others = (buffer for buffer in self.identity.buffers if buffer not in self.written)
        return [buffer for buffer in others if not isinstance(buffer.owner, host.ConstantOp)]

    @cached_property
    def candidates(self) -> list[Config]:
        """The first is the one that it gets untuned."""
        each = choices.candidates(kernel_spec.read(self.op), self.target)
        kind = choices.kind_of(self.op)
        return [self.pin] if self.pin else [Config(self.target.name, kind, c.knobs) for c in each]

    @property
    def description(self) -> str:
        spec = kernel_spec.read(self.op)
        groups = ((name, "x".join(map(str, self.op[name]))) for name in spec.GROUPS)
        return ", ".join([choices.kind_of(self.op), *(f"{name} {n}" for name, n in groups if n)])

    @cached_property
    def text(self) -> str:
        block = Block(arg_types=map(_flat, self.read))
        moved: dict[SSAValue, SSAValue] = {}
        for buffer in self.identity.buffers:
            if buffer in self.read:
                argument, constant = block.args[self.read.index(buffer)], host.is_constant(buffer)
                source = host.BufferOp.make([argument], [buffer.type], constant=constant)
            elif isinstance(buffer.owner, host.ConstantOp):
                source = buffer.owner.clone()
            else:
                source = host.AllocOp.make([], [buffer.type])
            block.add_op(source)
            moved[buffer] = source.result
        results = [host.ResultOp.make([moved[buffer]], [_flat(buffer)]) for buffer in self.written]
        block.add_ops([self.op.clone(moved), *results, ReturnOp(*results)])
        types = block.arg_types, [result.result.type for result in results]
        return mlir.text_of(ModuleOp([FuncOp("piece", types, Region(block))]))


def _flat(buffer: SSAValue) -> Shaped:
    return Shaped.of([length_of(buffer.type)], dtype_of(buffer.type))


def compile_candidate(
    text: str, target: targets.Target, config: str, simulate: bool = False
) -> Program:
    (function,) = functions.outer_functions(mlir.parse(text))
    function.attributes[functions.PERF_CONFIG] = StringAttr(config)
    return compile_function(function, target, simulate)


class KernelSequence:
    def __init__(self, graph: FuncOp, target: targets.Target):
        module, self.function = isolated(graph)
        pipelines.run(pipelines.fused(), module)
        pins, ops = choices.pins(self.function, target), self.function.body.ops
        self.kernels = [
            TunableKernel(x, target, pins.get(x)) for x in ops if isinstance(x, kernel.KernelOp)
        ]
        self.results: list[Array] = []
        self._programs: dict[tuple[str, str], Program] = {}

    def run(
        self, arguments: Sequence[Array], tuned: Mapping[str, str] = {}
    ) -> Iterator[tuple[TunableKernel, list[Array], list[Array]]]:
        """Run them in order. Gives each with what it read and wrote, and sets `results`.

        They are untuned, but for those whose keys have a perf_config in `tuned`.
        """
        given: dict[SSAValue, Array] = dict(zip(self.function.args, arguments))
        ops = list(self.function.body.ops)
        memory: dict[SSAValue, Array] = {
            op.result: given[op.argument] for op in ops if isinstance(op, host.BufferOp)
        }
        results = [op.buffer for op in ops if isinstance(op, host.ResultOp)]
        last_reader = {buffer: piece for piece in self.kernels for buffer in piece.read}
        programs = self._programs
        for piece in self.kernels:
            config = (not piece.pin and tuned.get(piece.identity.key)) or str(piece.candidates[0])
            if (key := (piece.identity.code, config)) not in programs:
                programs[key] = compile_candidate(piece.text, piece.target, config)
            inputs = [memory[buffer].view(dtype_of(buffer.type).numpy) for buffer in piece.read]
            device_of(programs[key]).run(
                inputs, outputs := allocate_poisoned_results(programs[key])
            )
            memory |= zip(piece.written, outputs)
            yield piece, inputs, outputs
            for buffer in piece.read:
                if last_reader[buffer] is piece and buffer not in results:
                    del memory[buffer]
        self.results = [memory.get(buffer, np.empty(0)) for buffer in results]

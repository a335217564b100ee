"""The tuner outlines each kernel of a fused program into a function that runs by itself."""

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
from mixr.dialects.multiprocessors import record_multiprocessors
from mixr.dialects.syntax import dtype_of, length_of
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of
from mixr.schedules.common.space import PerfConfig
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.lower import choices
from mixr.transforms.lower.identity import KernelIdentity
from mixr.verification.reference_run import allocate_poisoned_results


@dataclass(frozen=True, eq=False)
class TunableKernel:
    """This is one `kernel` op of a fused function. A `pin` is a perf_config that fixes its schedule."""

    op: kernel.KernelOp
    target: targets.Target
    pin: PerfConfig | None

    @cached_property
    def identity(self) -> KernelIdentity:
        return KernelIdentity.compute(self.op)

    @cached_property
    def written(self) -> list[SSAValue]:
        """The kernel stores to these buffers, which become the results of its outlined function."""
        stored = {op.buffer for op in self.op.walk() if isinstance(op, kernel.StoreOp)}
        return [buffer for buffer in self.identity.buffers if buffer in stored]

    @cached_property
    def read(self) -> list[SSAValue]:
        """These buffers become the function's arguments. Constants stay inside the function."""
        others = (buffer for buffer in self.identity.buffers if buffer not in self.written)
        return [buffer for buffer in others if not isinstance(buffer.owner, host.ConstantOp)]

    @cached_property
    def candidates(self) -> list[PerfConfig]:
        """These schedules are the search space. The first is the default, which it gets untuned."""
        if self.pin:
            return [self.pin]
        space = choices.list_search_space(kernel_spec.read(self.op), self.target)
        return [PerfConfig(self.target.name, self.op.kind, knobs) for knobs in space]

    @property
    def description(self) -> str:
        """The description has the kernel's kind and sizes, as in "contract, m 64, n 32, k 3x3x16"."""
        spec = kernel_spec.read(self.op)
        parts = [self.op.kind]
        for group in spec.GROUPS:
            if axes := getattr(spec, group):
                parts.append(f"{group} {'x'.join(str(axis.extent) for axis in axes)}")
        return ", ".join(parts)

    @cached_property
    def text(self) -> str:
        """This is the MLIR of the outlined function, which takes and returns flat buffers."""
        block = Block(arg_types=map(_flat_type_of, self.read))
        value_map: dict[SSAValue, SSAValue] = {}
        for buffer in self.identity.buffers:
            if buffer in self.read:
                argument, constant = block.args[self.read.index(buffer)], host.is_constant(buffer)
                source = host.BufferOp(argument, constant=constant)
            elif isinstance(buffer.owner, host.ConstantOp):
                source = buffer.owner.clone()
            else:
                source = host.AllocOp(buffer.type)
            block.add_op(source)
            value_map[buffer] = source.result
        results = [
            host.ResultOp(value_map[buffer], _flat_type_of(buffer)) for buffer in self.written
        ]
        block.add_ops([self.op.clone(value_map), *results, ReturnOp(*results)])
        types = block.arg_types, [result.result.type for result in results]
        function = FuncOp("piece", types, Region(block))
        record_multiprocessors(function, self.target)
        return mlir.text_of(ModuleOp([function]))


def _flat_type_of(buffer: SSAValue) -> Shaped:
    return Shaped.of([length_of(buffer.type)], dtype_of(buffer.type))


def compile_candidate(
    text: str, target: targets.Target, config: str, simulate: bool = False
) -> Program:
    """Compile an outlined kernel with the schedule that `config` names."""
    (function,) = functions.outer_functions(mlir.parse(text))
    function.attributes[functions.PERF_CONFIG] = StringAttr(config)
    return compile_function(function, target, simulate)


class KernelSequence:
    """This runs a graph kernel by kernel, so that the data between its kernels can be seen."""

    def __init__(self, graph: FuncOp, target: targets.Target):
        module, self.function = isolate_function(graph)
        pipelines.run(pipelines.build_fusion_passes(), module)
        pins, ops = choices.find_pins(self.function, target), self.function.body.ops
        self.kernels = [
            TunableKernel(x, target, pins.get(x)) for x in ops if isinstance(x, kernel.KernelOp)
        ]
        self.results: list[Array] = []
        self._programs: dict[tuple[str, str], Program] = {}

    def run(
        self, arguments: Sequence[Array], tuned: Mapping[str, str] = {}
    ) -> Iterator[tuple[TunableKernel, list[Array], list[Array]]]:
        """Run the kernels in order, yield each with its inputs and outputs, and then set `results`.

        Each has its default schedule, unless `tuned` has a perf_config for its key.
        """
        given: dict[SSAValue, Array] = dict(zip(self.function.args, arguments))
        ops = list(self.function.body.ops)
        memory: dict[SSAValue, Array] = {
            op.result: given[op.argument] for op in ops if isinstance(op, host.BufferOp)
        }
        results = [op.buffer for op in ops if isinstance(op, host.ResultOp)]
        last_reader = {buffer: tunable for tunable in self.kernels for buffer in tunable.read}
        programs = self._programs
        for tunable in self.kernels:
            config = str(tunable.candidates[0])
            if not tunable.pin:
                config = tuned.get(tunable.identity.key, config)
            if (key := (tunable.identity.code, config)) not in programs:
                programs[key] = compile_candidate(tunable.text, tunable.target, config)
            inputs = [memory[buffer].view(dtype_of(buffer.type).numpy) for buffer in tunable.read]
            outputs = allocate_poisoned_results(programs[key])
            device_of(programs[key]).run_poisoned(inputs, outputs)
            memory |= zip(tunable.written, outputs)
            yield tunable, inputs, outputs
            for buffer in tunable.read:
                if last_reader[buffer] is tunable and buffer not in results:
                    del memory[buffer]
        self.results = [memory.get(buffer, np.empty(0)) for buffer in results]

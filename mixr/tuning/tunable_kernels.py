"""The tuner outlines each kernel of a fused program into a function that runs by itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from mixr import records, targets
from mixr.algebra import hints, sizes
from mixr.algebra.hints import Scenario, SizeRange
from mixr.algebra.sizes import Values
from mixr.compiler.lowering import compile_function
from mixr.dialects import dims, functions, host, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.migraphx import Shaped
from mixr.dialects.multiprocessors import apply_multiprocessors, record_multiprocessors
from mixr.dialects.syntax import dtype_of, length_of
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, device_of
from mixr.runtime.symbolic import bind_sizes
from mixr.schedules.common.space import PerfConfig
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.kernel.patterns import apply_patterns
from mixr.transforms.lower import choices, joining, schedule, variants
from mixr.transforms.lower.identity import KernelIdentity
from mixr.verification.reference_run import allocate_poisoned_results


@dataclass(frozen=True, eq=False)
class TunableKernel:
    """This is one `kernel` op of a fused function. A `pin` is a perf_config that fixes its schedule."""

    op: kernel.KernelOp
    target: targets.Target
    pin: PerfConfig | None
    values: Values = field(default_factory=dict)
    """If the function has symbols, the kernel is tuned where they have these values."""
    symbols: Mapping[str, int] = field(default_factory=dict)
    scenario: Scenario = field(default_factory=Scenario)
    """A symbolic kernel's candidates are made for this, as its winner will be."""
    requires: Sequence[int] = ()
    """Its function holds only where each of these sizes is at least 0."""

    @cached_property
    def identity(self) -> KernelIdentity:
        return KernelIdentity.compute(self.op)

    @cached_property
    def key(self) -> str:
        """Its trials and its winner are stored under this key."""
        if not sizes.is_symbolic(variants.find_measure(kernel_spec.read(self.op))):
            return self.identity.key
        return variants.make_tuning_key(self.identity, self.values)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """These are the lengths of its axes, and then of its buffers, at the sizes of its tuning."""
        own = [axis.extent for axis in kernel_spec.read(self.op).axes]
        own += (length_of(buffer.type) for buffer in self.identity.buffers)
        return tuple(sizes.substitute(n, self.values) for n in own)

    @property
    def is_idle(self) -> bool:
        """A symbolic kernel is not launched where one of its axes is empty."""
        return bool(self.values) and 0 in self.lengths[: -len(self.identity.buffers)]

    @cached_property
    def written(self) -> list[SSAValue]:
        """The kernel stores to these buffers, which become the results of its outlined function."""
        stored = {op.buffer for op in self.op.walk() if isinstance(op, kernel.StoreOp)}
        return [buffer for buffer in self.identity.buffers if buffer in stored]

    @cached_property
    def read(self) -> list[SSAValue]:
        """These buffers become the function's arguments. Constants stay inside the function.

        A buffer that overwrites an argument is one too, since what it holds already matters.
        """
        filled = [buffer for buffer in self.written if host.find_overwritten(buffer) is None]
        others = (buffer for buffer in self.identity.buffers if buffer not in filled)
        return [buffer for buffer in others if not isinstance(buffer.owner, host.ConstantOp)]

    @cached_property
    def candidates(self) -> list[PerfConfig]:
        """These schedules are the search space. The first is the default, which it gets untuned."""
        if self.pin:
            return [self.pin]
        with hints.expecting(self.scenario):
            space = choices.list_search_space(kernel_spec.read(self.op), self.target)
        return [PerfConfig(self.target.name, self.op.kind, knobs) for knobs in space]

    @property
    def description(self) -> str:
        """The description has the kernel's kind and sizes, as in "contract, m 64, n 32, k 3x3x16"."""
        spec = kernel_spec.read(self.op)
        parts = [self.op.kind]
        for group in spec.GROUPS:
            if axes := getattr(spec, group):
                lengths = (sizes.substitute(axis.extent, self.values) for axis in axes)
                parts.append(f"{group} {'x'.join(map(str, lengths))}")
        return ", ".join(parts)

    @cached_property
    def text(self) -> str:
        """This is the MLIR of the outlined function, which takes and returns flat buffers.

        It then takes an unused buffer for each symbol, so that its arguments' lengths name them all.
        """
        ranges = self.scenario.ranges
        markers = (Shaped.of([self.symbols[name]], "ui8") for name in ranges)
        block = Block(arg_types=[*map(_flat_type_of, self.read), *markers])
        value_map: dict[SSAValue, SSAValue] = {}
        for buffer in self.identity.buffers:
            if buffer in self.read and buffer in self.written:
                source = host.AllocOp(buffer.type, overwrites=self.read.index(buffer))
            elif buffer in self.read:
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
        if ranges:
            dims.write_ranges(function, ranges)
            dims.add_requirements(function, self.requires)
            dims.add_requirements(function, (most - n for n, most in self.scenario.bounds.items()))
        return mlir.text_of(ModuleOp([function]))


def _flat_type_of(buffer: SSAValue) -> Shaped:
    return Shaped.of([length_of(buffer.type)], dtype_of(buffer.type))


def compile_candidate(
    text: str, target: targets.Target, config: str, simulate: bool = False
) -> Program:
    """Compile an outlined kernel with the schedule that `config` names."""
    (function,) = functions.outer_functions(mlir.parse(text))
    function.attributes[functions.PERF_CONFIG] = StringAttr(config)
    if ranges := dims.read_ranges(function):
        _schedule_within_bounds(function, target, ranges)
    return compile_function(function, target, simulate)


def _schedule_within_bounds(
    function: FuncOp, target: targets.Target, ranges: Mapping[str, SizeRange]
) -> None:
    """Schedule an outlined kernel as a variant is: knowing the limit that its requirement states."""
    limits = map(sizes.split_constant, dims.read_requirements(function))
    scenario = Scenario(ranges, {-negated: most for negated, most in limits if most > 0})
    names = functions.SymbolNamer(functions.top_module(function))
    scheduler = schedule.Scheduler(function, apply_multiprocessors(function, target), names)
    ops = [op for op in function.body.ops if isinstance(op, kernel.KernelOp)]
    with hints.expecting(scenario):
        apply_patterns([pattern(scheduler) for pattern in schedule.PATTERNS], ops)


def bind_candidate(program: Program, values: Values) -> Program:
    """Return a compiled candidate at the sizes of its tuning, or as it is if it has no symbols."""
    return bind_sizes(program, values) if values else program


def list_markers(values: Values) -> list[Array]:
    """Return the last arguments of an outlined kernel, which only have the symbols as their lengths."""
    return [np.zeros(n, np.uint8) for n in values.values()]


def _place_on_ladders(
    kernels: Sequence[TunableKernel], function: FuncOp, values: Values, tuned: Sequence[Values]
) -> list[TunableKernel]:
    """Give each kernel of a symbolic function its sizes, and the scenario of its rung at those."""
    symbols, placed = dims.find_symbols(function), list[TunableKernel]()
    values = {name: values[name] for name in symbols}
    stored = records.read_winning_configs(kernels[0].target.name) if kernels else {}
    with hints.expecting(dims.read_scenario(function)):
        for each in kernels:
            spec, identity = kernel_spec.read(each.op), each.identity
            planned = {variants.make_tuning_key(identity, x): "untried" for x in tuned}
            scenario = variants.find_tuning_scenario(spec, identity, stored | planned, values)
            scenario = hints.get_scenario() if each.pin else scenario
            each = replace(each, values=values, symbols=symbols, scenario=scenario)
            placed.append(replace(each, requires=dims.read_requirements(function)))
    return placed


class KernelSequence:
    """This runs a graph kernel by kernel, so that the data between its kernels can be seen."""

    def __init__(
        self,
        graph: FuncOp,
        target: targets.Target,
        values: Values | None = None,
        tuned: Sequence[Values] = (),
    ):
        """Fuse a graph. A symbolic one runs at these values, and is also tuned at those in `tuned`."""
        module, self.function = isolate_function(graph)
        pipelines.run(pipelines.build_fusion_passes(), module)
        pins, ops = choices.find_pins(self.function, target), self.function.body.ops
        identities = {x: KernelIdentity.compute(x) for x in ops if isinstance(x, kernel.KernelOp)}
        runs = joining.find_runs(identities, target, pins, {})
        self.joined = {op for run in runs for op in run.ops}
        """These ops share launches that overlap, so their times alone would mislead."""
        self.kernels = [  # The pin of a joined launch may not fit one of its ops alone.
            TunableKernel(x, target, None if x in self.joined else pins.get(x)) for x in identities
        ]
        if values:
            self.kernels = _place_on_ladders(self.kernels, self.function, values, tuned)
        self.results: list[Array] = []
        self._programs: dict[tuple[str, int, str], Program] = {}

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
        for buffer in results:
            if (number := host.find_overwritten(buffer)) is not None:
                memory[buffer] = arguments[number]
        last_reader = {buffer: tunable for tunable in self.kernels for buffer in tunable.read}
        programs = self._programs
        for tunable in self.kernels:
            if tunable.is_idle:
                for buffer in tunable.written:
                    memory.setdefault(buffer, np.empty(0, dtype_of(buffer.type).numpy))
                continue
            config = str(tunable.candidates[0])
            if not tunable.pin:
                config = tuned.get(tunable.key, config)
            if (key := (tunable.identity.code, len(tunable.read), config)) not in programs:
                compiled = compile_candidate(tunable.text, tunable.target, config)
                programs[key] = bind_candidate(compiled, tunable.values)
            inputs = [memory[buffer].view(dtype_of(buffer.type).numpy) for buffer in tunable.read]
            inputs += list_markers(tunable.values)
            outputs = allocate_poisoned_results(programs[key])
            device_of(programs[key]).run_poisoned(inputs, outputs)
            memory |= zip(tunable.written, outputs)
            yield tunable, inputs, outputs
            for buffer in tunable.read:
                if last_reader[buffer] is tunable and buffer not in results:
                    del memory[buffer]
        self.results = [memory.get(buffer, np.empty(0)) for buffer in results]

"""Fault isolation finds a program's first wrong kernel, by running each alone on reference inputs.

An earlier kernel's error, or rounding that piles up, cannot reach a kernel that way. The chained
check instead runs each on what the earlier kernels really wrote. That can show that a program is
right when it is too deep for its error bounds to mean anything.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx import ContractionOp
from mixr.dialects.migraphx.rounding import find_rounded_values
from mixr.dtypes import DTYPES
from mixr.reference.arrays import write_tensor
from mixr.reference.compare import Difference, Verdict
from mixr.reference.evaluate import evaluate
from mixr.reference.structure import list_ops
from mixr.runtime.arrays import Array
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument, TensorSpec
from mixr.runtime.program import (
    Program,
    StaticProgram,
    device_of,
    executable_of,
    plan_of,
    simulated_kernels_of,
)
from mixr.transforms.fuse import buffers
from mixr.transforms.fuse.report import FusedKernel, FusionReport
from mixr.transforms.graph.cuts import Subgraph, extract_subgraph
from mixr.verification.joined_fusion import follow_plan
from mixr.verification.reference_run import ReferenceRun, allocate_poisoned_results, numerics_of

SAME_RMS = 1e-7
"""Two evaluations in float64 of one graph differ by less than this RMS, over their peak."""


@dataclass(frozen=True)
class KernelCheck:
    """This is the check of one kernel, which runs after any that began a reduction for it."""

    groups: list[FusedKernel]
    reads: list[buffers.Buffer]
    writes: list[buffers.Buffer]
    cut: Subgraph
    """This is the part of the graph that the kernel computes."""
    run: ReferenceRun
    verdicts: list[Verdict]
    outputs: list[Array]
    """The kernel wrote these flat buffers."""

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)


def can_isolate_kernels(program: Program, account: FusionReport) -> bool:
    """Return whether a program's launches and buffers are those that fusion makes of its graph.

    They may not be after a hand edit, or if another version compiled it.
    """
    held = [(b.type.dtype.stored, b.type.size) for b in account.allocated]
    planned = [(b.dtype, b.count) for b in plan_of(program).allocations]
    groups = follow_plan(account, plan_of(program)).groups
    return len(groups) == len(plan_of(program).launch_groups) and held == planned


def passes_chained_check(program: Program, run: ReferenceRun) -> bool:
    """Return whether the kernels, run in a chain, are each surely right and give the same bits."""
    is_single = len(plan_of(program).launch_groups) < 2
    if is_single or not can_isolate_kernels(program, run.fusion_report):
        return False
    # The kernels are cut from the graph after its first passes, which could have changed its meaning.
    simplified = evaluate(run.fusion_report.function, run.arguments)
    if not all(Difference(*pair).rms <= SAME_RMS for pair in zip(simplified, run.full_references)):
        return False
    results, written = run.fusion_report.results, dict[buffers.Buffer, Array]()
    written |= _copy_overwritten_arguments(run)
    for check in check_kernels(program, run, chained=True):
        if not all(verdict.passed and verdict.is_conclusive for verdict in check.verdicts):
            return False
        for buffer, value in zip(check.writes, check.run.view_results(check.outputs)):
            if buffer.whole in results:
                _write_buffer(written, buffer, value)
    if not written.keys() >= set(results):
        return False
    chained = run.view_results([written[buffer] for buffer in results])
    return all(Difference(*pair).equal.all() for pair in zip(chained, run.run_program(program)))


def check_kernels(
    program: Program, run: ReferenceRun, chained: bool = False
) -> Iterator[KernelCheck]:
    """Check each kernel in turn: on reference inputs, or if `chained` on the earlier ones' outputs."""
    plan = plan_of(program)
    report = follow_plan(run.fusion_report, plan)
    function, input_count = report.function, len(plan.arguments)
    argument_index: dict[SSAValue | None, int] = {x: i for i, x in enumerate(function.args)}
    slices = dict(zip(report.allocated, plan.allocations))
    memory = _copy_overwritten_arguments(run)
    last_reader = {b.whole: group.number for group in report.groups for b in group.reads}
    last_reader |= dict.fromkeys(memory, len(report.groups))
    for buffer in last_reader.keys() - slices.keys():
        i = argument_index[buffer.value]
        contents = buffer.type.dtype.stored, buffer.type.size
        if i < input_count:
            slices[buffer] = BufferSlice("argument", i, 0, *contents)
        else:
            slices[buffer] = BufferSlice("constant", i - input_count, 0, *contents)
        memory[buffer] = run.flat_arguments[i]
    partial_writers: dict[buffers.Buffer, FusedKernel] = {
        buffer: group
        for group in report.groups
        for buffer in group.writes
        if isinstance(buffer, buffers.PartialReductionBuffer) or buffer.value is None
    }
    for buffer in last_reader.keys() - memory.keys():
        if not buffer.type.size:  # No kernel writes it.
            memory[buffer] = np.empty(0, buffer.type.dtype.numpy)
    launch_groups = plan.launch_groups
    rounded = _find_values_rounded_for_others(run.fusion_report)

    for group in report.groups:
        groups = _list_steps(group, partial_writers)
        internal = {buffer for each in groups for buffer in each.writes}
        reads = [b for b in dict.fromkeys(b for g in groups for b in g.reads) if b not in internal]
        writes = [buffer for buffer in group.writes if buffer not in partial_writers]
        whole_reads, whole_writes = (
            list(dict.fromkeys(b.whole for b in x)) for x in (reads, writes)
        )
        if not writes or not set(whole_reads) <= set(memory):
            continue

        buffer_of: dict[SSAValue, buffers.Buffer] = {b.value: b for b in reads if b.value}
        layouts = {value: buffer.type for value, buffer in buffer_of.items()}
        wanted = [buffer.value for buffer in writes if buffer.value]
        subgraph = extract_subgraph(
            function, buffer_of, wanted, layouts, [buffer.type for buffer in writes]
        )
        arguments = []
        for value in subgraph.sources:
            if value in buffer_of:
                arguments.append(_cut_buffer(memory[buffer_of[value].whole], buffer_of[value]))
            else:  # The kernel never loads an argument that has no effect, or is sliced away.
                arguments.append(run.flat_arguments[argument_index[value]])
        kernel_run = ReferenceRun(subgraph.function, arguments, run.tolerances)
        kernel_program = _extract_launches(
            program,
            [number for each in groups for number in launch_groups[each.number]],
            [slices[buffer] for buffer in whole_reads],
            [slices[buffer] for buffer in whole_writes],
        )

        # A comparison in a later kernel can make this one round, which its subgraph does not show.
        marked = {new for old, new in subgraph.moved.items() if old in rounded}
        copies = zip(list_ops(subgraph.function), list_ops(kernel_run.function))
        rounded_here = {copy.result for op, copy in copies if op.result in marked}
        kernel_run.prepare(kernel_program, rounded_here)
        filled = dict(zip(whole_writes, allocate_poisoned_results(kernel_program)))
        outputs = kernel_run.blank_out([_cut_buffer(filled[b.whole], b) for b in writes])
        for whole in filled.keys() & whole_reads:  # The kernel updates it in place.
            filled[whole].view(np.uint8)[:] = memory[whole].view(np.uint8)
        device_of(kernel_program).run_poisoned(
            [memory[buffer].view(np.uint8).copy() for buffer in whole_reads], [*filled.values()]
        )
        results = kernel_run.view_results(outputs)
        verdicts = kernel_run.judge(
            results, numerics_of(kernel_program), program.target, rounded_here
        )
        yield KernelCheck(groups, reads, writes, subgraph, kernel_run, verdicts, outputs)

        for buffer, value in zip(writes, results if chained else kernel_run.full_references):
            _write_buffer(memory, buffer, value)
        if not partial_writers:
            memory = {b: x for b, x in memory.items() if last_reader.get(b, -1) > group.number}


def _copy_overwritten_arguments(run: ReferenceRun) -> dict[buffers.Buffer, Array]:
    """Return what the memory of each result that overwrites an argument holds at first."""
    report = run.fusion_report
    flat = dict[SSAValue | None, Array](zip(report.function.args, run.flat_arguments))
    return {result: flat[first.value].copy() for result, first in report.overwritten.items()}


def _list_steps(
    group: FusedKernel, partial_writers: Mapping[buffers.Buffer, FusedKernel]
) -> list[FusedKernel]:
    """Return a kernel after those that begin its reduction or fill its tables, which no check can judge."""
    earlier = (partial_writers[buffer] for buffer in group.reads if buffer in partial_writers)
    return [
        *dict.fromkeys(x for each in earlier for x in _list_steps(each, partial_writers)),
        group,
    ]


def _find_values_rounded_for_others(report: FusionReport) -> set[SSAValue]:
    """Find the values that a kernel may round because another stores, compares or multiplies them."""
    ops = list_ops(report.function)
    stored = [b.value for group in report.groups for b in group.writes if b.value]
    factors = [x for op in ops if isinstance(op, ContractionOp) for x in op.operands]
    shared = {x for x in find_rounded_values(ops, [*stored, *factors]) if not x.has_one_use()}
    return find_rounded_values(ops, stored) | shared


def _cut_buffer(whole: Array, buffer: buffers.Buffer) -> Array:
    """Return the stretch of a flat memory that holds a buffer, which may be a window of it."""
    return whole.view(buffer.type.dtype.numpy)[buffer.start : buffer.start + buffer.type.size]


def _write_buffer(
    memory: dict[buffers.Buffer, Array], buffer: buffers.Buffer, value: Array
) -> None:
    """Write a tensor to its buffer, and keep what other windows of that memory hold."""
    if (whole := buffer.whole) not in memory:
        memory[whole] = np.zeros(whole.type.size, whole.type.dtype.numpy)
    write_tensor(value, _cut_buffer(memory[whole], buffer), buffer.type)


def _extract_launches(
    program: Program,
    numbers: Sequence[int],
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice],
) -> Program:
    """Return a program of just these launches, which takes `reads` and returns `writes` as bytes."""
    plan, executable = plan_of(program), executable_of(program)
    constants: list[Array] = []
    rebound: dict[BufferSlice, BufferSlice] = {}
    for i, buffer in enumerate(reads):
        rebound[buffer] = replace(buffer, space="argument", number=i, offset=0)
    for i, buffer in enumerate(writes):
        rebound[buffer] = replace(buffer, space="result", number=i, offset=0)

    def rebind(given: BufferSlice | TensorMapArgument) -> BufferSlice | TensorMapArgument:
        if isinstance(given, TensorMapArgument):
            return replace(given, buffer=rebind(given.buffer))
        if given not in rebound and given.space == "constant":
            rebound[given] = replace(given, number=len(constants))
            constants.append(plan.constants[given.number])
        elif given not in rebound and given.space in ("argument", "result"):
            # The kernel is bound to memory that its graph does not use, so it gets NaNs there.
            rebound[given] = replace(given, space="constant", number=len(constants))
            constants.append(np.full(given.end, 255, np.uint8))
        return rebound.get(given, given)

    def make_byte_tensors(buffers: Sequence[BufferSlice]) -> tuple[TensorSpec, ...]:
        sizes = [buffer.end - buffer.offset for buffer in buffers]
        return tuple(TensorSpec("", DTYPES["ui8"], (n,), (1,), n) for n in sizes)

    all_launches: list[Launch] = [*plan.launches, *plan.init_launches]
    packed = {b for n in numbers for b in all_launches[n].buffers if b.space == "prepared"}
    init_numbers: list[int] = []
    for n in reversed(range(len(plan.launches), len(all_launches))):
        if packed & set(all_launches[n].buffers):
            packed |= {b for b in all_launches[n].buffers if b.space == "prepared"}
            init_numbers.insert(0, n)
    chosen = [*numbers, *init_numbers]
    launches = tuple(
        replace(all_launches[n], arguments=tuple(map(rebind, all_launches[n].arguments)))
        for n in chosen
    )
    workspace_ends = [b.end for x in launches for b in x.buffers if b.space == "workspace"]
    isolated_plan = Plan(
        arguments=make_byte_tensors(reads),
        results=make_byte_tensors(writes),
        constants=tuple(constants),
        workspace_bytes=max(workspace_ends, default=0),
        launches=launches[: len(numbers)],
        init_launches=launches[len(numbers) :],
    )
    kernels = [executable.kernels[n] for n in chosen]
    isolated = replace(
        executable, plan=isolated_plan, kernels=kernels, graph_text="", weight_count=0
    )
    simulated = simulated_kernels_of(program)
    return StaticProgram(isolated, None if simulated is None else [simulated[n] for n in chosen])

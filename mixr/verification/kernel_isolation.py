"""Find a program's first wrong kernel, by running each alone on what the reference would give it.

An error that an earlier kernel made, or rounding that piles up, cannot reach it that way. Run on
what the kernels before it really give, each can also vouch for a program that is too deep to bound.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from mixr.dialects.migraphx.rounding import find_rounded_values
from mixr.dtypes import DTYPES
from mixr.reference.arrays import place
from mixr.reference.compare import Difference, Verdict
from mixr.reference.evaluate import evaluate
from mixr.reference.structure import list_ops
from mixr.runtime.arrays import Array
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument, TensorSpec
from mixr.runtime.program import Program, device_of, executable_of, plan_of, simulated_kernels_of
from mixr.transforms.fuse import buffers
from mixr.transforms.fuse.report import Account, Group
from mixr.transforms.graph.cuts import Cut, cut
from mixr.verification.reference_run import ReferenceRun, numerics_of

SAME = 1e-7
"""Two evaluations in float64 of one graph differ by less than this RMS, over their peak."""


@dataclass(frozen=True)
class KernelCheck:
    """One kernel, after any that began a reduction for it, with its inputs and what it means."""

    groups: list[Group]
    reads: list[buffers.Buffer]
    writes: list[buffers.Buffer]
    cut: Cut
    run: ReferenceRun
    verdicts: list[Verdict]
    outputs: list[Array]
    """What it wrote, as flat buffers."""

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)


def can_isolate_kernels(program: Program, account: Account) -> bool:
    """False if its launches are not those of its graph, as after an edit or with another version."""
    held = [(b.type.dtype.stored, b.type.size) for b in account.allocated]
    planned = [(b.dtype, b.count) for b in plan_of(program).allocations]
    return len(account.groups) == len(plan_of(program).launches) and held == planned


def passes_chained_check(program: Program, trial: ReferenceRun) -> bool:
    """Whether its kernels, in a chain, are each surely right and give its results to the bit."""
    if len(program.kernels) < 2 or not can_isolate_kernels(program, trial.fusion_report):
        return False
    # The parts are cut from the graph after its first passes, which could have changed its meaning.
    simplified = evaluate(trial.fusion_report.function, trial.arguments)
    if not all(Difference(*pair).rms <= SAME for pair in zip(simplified, trial.full_references)):
        return False
    results, written = trial.fusion_report.results, dict[buffers.Buffer, Array]()
    for part in check_kernels(program, trial, chained=True):
        if not all(verdict.passed and verdict.is_conclusive for verdict in part.verdicts):
            return False
        written |= {b: x for b, x in zip(part.writes, part.outputs) if b in results}
    if not written.keys() >= set(results):
        return False
    chained = trial.view_results([written[buffer] for buffer in results])
    return all(Difference(*pair).equal.all() for pair in zip(chained, trial.run_program(program)))


def check_kernels(
    program: Program, trial: ReferenceRun, chained: bool = False
) -> Iterator[KernelCheck]:
    """Judge each kernel in turn. If `chained`, it reads what the earlier ones wrote."""
    account, plan = trial.fusion_report, plan_of(program)
    function, inputs = account.function, len(plan.arguments)
    places = dict(zip(account.allocated, plan.allocations))
    memory: dict[buffers.Buffer, Array] = {}
    for buffer in {buffer for group in account.groups for buffer in group.reads} - set(places):
        i = function.args.index(buffer.value)  # pyright: ignore[reportArgumentType]
        home = ("argument", i) if i < inputs else ("constant", i - inputs)
        places[buffer] = BufferSlice(
            home[0], home[1], 0, buffer.type.dtype.stored, buffer.type.size
        )  # pyright: ignore[reportArgumentType]
        memory[buffer] = trial.flat_arguments[i]
    last_reader = {buffer: group.number for group in account.groups for buffer in group.reads}
    begun: dict[buffers.Buffer, Group] = {
        b: g for g in account.groups for b in g.writes if isinstance(b, buffers.Partials)
    }

    stored = [b.value for group in account.groups for b in group.writes if b.value]
    rounded = find_rounded_values(list_ops(function), stored)

    for group in account.groups:
        groups = [*dict.fromkeys(begun[b] for b in group.reads if b in begun), group]
        made = {buffer for each in groups for buffer in each.writes}
        reads = [b for b in dict.fromkeys(b for g in groups for b in g.reads) if b not in made]
        writes = [buffer for buffer in group.writes if buffer not in begun]
        if not writes or not set(reads) <= set(memory):
            continue
        by_value: dict[SSAValue, buffers.Buffer] = {b.value: b for b in reads if b.value}
        layouts, wanted = (
            {v: b.type for v, b in by_value.items()},
            [b.value for b in writes if b.value],
        )
        part = cut(function, by_value, wanted, layouts, [buffer.type for buffer in writes])
        # An argument that only scales by nothing, or is sliced away, is never loaded.
        flat = [memory[by_value[v]] if v in by_value else _unread(trial, v) for v in part.sources]
        own = ReferenceRun(part.function, flat, trial.tolerances)

        alone = _alone(
            program,
            [g.number for g in groups],
            [places[b] for b in reads],
            [places[b] for b in writes],
        )
        # A comparison in a later kernel can make this one round, which the part alone does not show.
        marked = {new for old, new in part.moved.items() if old in rounded}
        copies = zip(list_ops(part.function), list_ops(own.function))
        rounds = {copy.result for op, copy in copies if op.result in marked}
        own.prepare(alone, rounds)
        outputs = own.make_blank_results(alone)
        device_of(alone).run([memory[buffer].view(np.uint8).copy() for buffer in reads], outputs)
        target = executable_of(program).target
        verdicts = own.judge(own.view_results(outputs), numerics_of(alone), target.name, rounds)
        yield KernelCheck(groups, reads, writes, part, own, verdicts, outputs)

        for buffer, value in zip(
            writes, own.view_results(outputs) if chained else own.full_references
        ):
            blank = np.zeros(buffer.type.size, buffer.type.dtype.numpy)
            memory[buffer] = place(value, blank, buffer.type)
        if not begun:
            memory = {b: x for b, x in memory.items() if last_reader.get(b, -1) > group.number}


def _unread(trial: ReferenceRun, value: SSAValue) -> Array:
    return trial.flat_arguments[list(trial.fusion_report.function.args).index(value)]  # pyright: ignore[reportArgumentType]


def _alone(
    program: Program,
    numbers: Sequence[int],
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice],
) -> Program:
    """Some of its launches as a program from bytes to bytes."""
    plan, executable, constants = plan_of(program), executable_of(program), list[Array]()
    moved = {old: replace(old, space="argument", number=i, offset=0) for i, old in enumerate(reads)}
    moved |= {old: replace(old, space="result", number=i, offset=0) for i, old in enumerate(writes)}

    def bound(given: BufferSlice | TensorMapArgument) -> BufferSlice | TensorMapArgument:
        if isinstance(given, TensorMapArgument):
            return replace(given, buffer=bound(given.buffer))
        if given not in moved and given.space == "constant":
            moved[given] = replace(given, number=len(constants))
            constants.append(plan.constants[given.number])
        elif given not in moved and given.space in ("argument", "result"):
            # It is bound to memory that its graph does not use.
            moved[given] = replace(given, space="constant", number=len(constants))
            constants.append(np.full(given.end, 255, np.uint8))
        return moved.get(given, given)

    def tensors(buffers: Sequence[BufferSlice]) -> tuple[TensorSpec, ...]:
        sizes = [buffer.end - buffer.offset for buffer in buffers]
        return tuple(TensorSpec("", DTYPES["ui8"], (n,), (1,), n) for n in sizes)

    every: list[Launch] = [*plan.launches, *plan.init_launches]
    packed = {b for n in numbers for b in every[n].buffers if b.space == "prepared"}
    chosen = [
        *numbers,
        *(n for n in range(len(plan.launches), len(every)) if packed & set(every[n].buffers)),
    ]
    launches = tuple(
        replace(every[n], arguments=tuple(map(bound, every[n].arguments))) for n in chosen
    )
    workspace = max(
        (b.end for x in launches for b in x.buffers if b.space == "workspace"), default=0
    )
    own = Plan(
        tensors(reads),
        tensors(writes),
        tuple(constants),
        workspace,
        launches[: len(numbers)],
        launches[len(numbers) :],
    )
    kernels, nests = [executable.kernels[n] for n in chosen], simulated_kernels_of(program)
    made = replace(executable, plan=own, kernels=kernels, graph_text="", weight_count=0)
    return Program(made, None if nests is None else [nests[n] for n in chosen])

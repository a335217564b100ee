"""The `schedule` pass: one pattern for each kernel op turns it into a loop nest and a launch."""

import re
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from mixr import records, targets
from mixr.algebra import hints, scalar, sizes, work
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects import dims, functions, host, kernel, simt
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.multiprocessors import apply_multiprocessors
from mixr.dialects.syntax import get_attr, length_of, location_of, to_attr
from mixr.dtypes import f64
from mixr.schedules.common.caches import clear_caches
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.schedules.common.space import PerfConfig
from mixr.support.errors import Error
from mixr.support.progress import with_progress
from mixr.transforms.kernel.parts import list_new_allocs
from mixr.transforms.kernel.patterns import apply_patterns
from mixr.transforms.lower import choices, joining, variants
from mixr.transforms.lower.identity import KernelIdentity
from mixr.transforms.lower.shared_packing import (
    fill_constants_once,
    reuse_earlier_copies,
    share_packed_weights,
)

MAX_VARIED_KERNELS = 36
"""With more distinct kernels, each gets one variant on a CPU, where the others gain little for their time."""
NEST_WATCHER = ContextVar[Callable[[FuncOp], None] | None]("NEST_WATCHER", default=None)
"""If this is set, it is given each loop nest as soon as the pass is done with it."""


class Scheduler:
    """A scheduler holds what the patterns share in one function: its target, pins and loop nests."""

    def __init__(self, function: FuncOp, target: targets.Target, names: functions.SymbolNamer):
        self.function, self.target, self.names = function, target, names
        self.pins = choices.find_pins(function, target)
        self.winners = records.read_winning_configs(target.name)
        self._done: dict[Hashable, tuple[list[SSAValue], list[Operation]]] = {}
        self._copies: dict[Hashable, SSAValue] = {}
        ops = (op for op in function.body.ops if isinstance(op, kernel.KernelOp))
        self._identities = {op: KernelIdentity.compute(op) for op in ops}
        runs = joining.find_runs(self._identities, target, self.pins, self.winners)
        self._runs = {op: run for run in runs for op in run.ops}
        count = len({identity.code for identity in self._identities.values()})
        is_large = count > MAX_VARIED_KERNELS or dims.FEW_VARIANTS in function.attributes
        self._is_sparing = is_large and isinstance(target, targets.Cpu)
        # The name of a loop nest is a symbol in PTX and in object files too.
        stem = re.sub(r"^[\W\d_]+|\W", "_", functions.name_of(function), flags=re.ASCII)
        self._stem = stem.lstrip("_")[:80] or "kernel"

    def lower(self, op: kernel.KernelOp, suffix: str, rewriter: PatternRewriter) -> None:
        """Replace an op by its launch. Equal kernels share a loop nest, whose name ends in `suffix`."""
        if (run := self._runs.get(op)) and op is not run.ops[-1]:
            return  # The last op of its run stands for it.
        identity = self._identities.pop(op, None) or KernelIdentity.compute(op)
        key = run.key if run else (identity.code, str(self.pins.get(op)))
        buffers = run.buffers if run else identity.buffers
        if key in self._done:
            first_buffers, first_ops = self._done[key]
            moved = dict(zip(first_buffers, buffers))
            host_ops = [each.clone(moved) for each in first_ops]
        else:
            try:
                if run:
                    host_ops = self._build_run(run, rewriter)
                else:
                    host_ops = self._build_variants(op, identity, suffix, rewriter)
            except Error as error:
                raise error.at(location_of(op)) from None
            self._done[key] = buffers, host_ops
        for earlier in run.ops[:-1] if run else ():
            rewriter.erase(earlier)
        rewriter.replace(op, reuse_earlier_copies(host_ops, self._copies))

    def _build_run(self, run: joining.JoinedRun, rewriter: PatternRewriter) -> list[Operation]:
        """Add the loop nest of a run to the module, and return the host ops that launch it."""
        assert isinstance(self.target, targets.Gpu)
        main = next(op for op in run.ops if isinstance(op, kernel.ContractOp))
        candidate, specs = run.choose_schedule(self.target), run.read_specs()
        choice = choices.Choice(candidate.knobs, [(kernel_spec.read(main), candidate)])
        host_ops, nests = self._build_launches(main, main.kind, choice)
        facts = {
            "operations": sum(map(work.count_operations, specs)),
            "bytes": sum(work.count_bytes(x, lambda y: length_of(y.type)) for x in specs),
            "joins": len(specs) - 1,
        }
        nests[0].attributes |= {simt.FACTS[name]: to_attr(n) for name, n in facts.items()}
        rewriter.insert(nests, InsertPoint.before(self.function))
        if watch := NEST_WATCHER.get():
            for nest in nests:
                watch(nest)
        return host_ops

    def _build_variants(
        self, op: kernel.KernelOp, identity: KernelIdentity, suffix: str, rewriter: PatternRewriter
    ) -> list[Operation]:
        """Add an op's loop nests to the module, and return the host ops that launch them."""
        spec, pin = kernel_spec.read(op), self.pins.get(op)
        build = partial(self._build_launches, op, suffix)
        has_points, requires = _require_points(spec)
        host_ops: list[Operation] = []
        nests: dict[str, FuncOp] = {}
        for variant in variants.build_variants(
            spec, self.target, identity, pin, self.winners, build, self._is_sparing
        ):
            ops, own_nests = variant.built
            for launch in ops:
                if isinstance(launch, host.LaunchOp) and not launch.init:
                    _add_conditions(launch, [*has_points, *variant.when], requires)
            host_ops += [x for x in ops if x not in host_ops]  # Variants may share a copy's buffer.
            nests |= {functions.name_of(nest): nest for nest in own_nests}
        rewriter.insert([*nests.values()], InsertPoint.before(self.function))
        if any(map(_has_condition, host_ops)):
            host_ops = share_packed_weights(host_ops, nests)
        if watch := NEST_WATCHER.get():
            for name in dict.fromkeys(x.kernel for x in host_ops if isinstance(x, host.LaunchOp)):
                watch(nests[name])
        return host_ops

    def _build_launches(
        self, op: kernel.KernelOp, suffix: str, choice: choices.Choice
    ) -> tuple[list[Operation], list[FuncOp]]:
        """Return the host ops of one schedule, and its loop nests."""
        config = str(PerfConfig(self.target.name, op.kind, choice.knobs))
        nests: list[FuncOp] = []

        def add_nest(
            name: str, scheduled: ScheduledKernel, init: bool = False, continues: bool = False
        ) -> tuple[FuncOp, Operation]:
            nests.append(nest := build_loop_nest(name, scheduled, self.target))
            b = scheduled.builder
            requires = [*b.requirements, *_limit_buffers(b.arguments, self.target)]
            launch = host.LaunchOp(
                name,
                b.arguments,
                scheduled.blocks,
                sizes=[*b.sizes],
                requires=requires,
                init=init,
                continues=continues,
            )
            nest.location = launch.location = op.location
            return nest, launch

        sources: list[Operation] = []
        steps: list[tuple[ScheduledKernel, dict[str, int | str]]] = []
        for part, candidate in choice.launches:
            scheduled = candidate.build()
            sources += [*list_new_allocs(part), *scheduled.host_ops]
            for each in *scheduled.earlier_kernels, scheduled, *scheduled.later_kernels:
                if each is scheduled:
                    steps.append((each, _count_work(part, each)))
                    continue
                sources += each.host_ops
                buffers = {host.buffer_behind(argument) for argument in each.builder.arguments}
                steps.append((each, {"bytes": sum(map(host.buffer_bytes, buffers))}))

        launches: list[Operation] = []
        first_name = self.names.make_unique(f"{self._stem}_{suffix}")
        for number, (scheduled, facts) in enumerate(steps, 1):
            name = self.names.make_unique(f"{first_name}_step{number}") if launches else first_name
            nest, launch = add_nest(name, scheduled, continues=bool(launches))
            facts = {"config": config, **facts}
            nest.attributes |= {simt.FACTS[key]: to_attr(fact) for key, fact in facts.items()}
            for each in scheduled.init_kernels:
                launches.append(
                    add_nest(self.names.make_unique(f"{name}_pack"), each, init=True)[1]
                )
            launches.append(launch)
        return [*sources, *launches], nests


def _add_conditions(launch: host.LaunchOp, when: list[int], requires: list[int]) -> None:
    if when:
        launch.when = tuple(when)
    if requires:
        launch.requires = (*launch.requires, *requires)


def _has_condition(op: Operation) -> bool:
    return isinstance(op, host.LaunchOp) and bool(op.when)


def _require_points(spec: KernelSpec) -> tuple[list[int], list[int]]:
    """Return when a kernel has something to store, and what it then requires: that no axis is empty.

    So no schedule need handle an axis of length 0.
    """
    stored = {axis for store in spec.stores for axis in store.offset.vars}
    bound = (axis for node in scalar.walk(spec.roots) for axis in node.bound_axes)
    when, requires = list[int](), list[int]()
    for axis in dict.fromkeys([*spec.axes, *bound]):
        if not sizes.is_nonnegative(axis.extent - 1):
            is_parallel = all(axis in store.offset.vars for store in spec.stores)
            (when if is_parallel and axis in stored else requires).append(axis.extent - 1)
    return when, requires


def _limit_buffers(arguments: Iterable[SSAValue], target: targets.Target) -> list[int]:
    """AMD's buffer instructions reach 2 GiB, and a buffer of symbolic length is taken to be smaller."""
    if not target.name.startswith("gfx"):
        return []
    lengths = dict.fromkeys(map(host.buffer_bytes, arguments))
    return [2**31 - 1 - length for length in lengths if sizes.is_symbolic(length)]


def _count_work(spec: KernelSpec, scheduled: ScheduledKernel) -> dict[str, int | str]:
    """Return the facts of a launch from which reports draw its roofline."""
    has_doubles = any(node.type is f64 for node in scalar.walk(spec.roots))
    try:
        operations = work.count_operations(spec)
        moved = work.count_bytes(spec, lambda buffer: length_of(buffer.type))
    except Error:  # The counts have no closed form, so they are those of typical sizes.
        operations = work.count_operations(spec := hints.at_hints(spec))
        moved = work.count_bytes(spec, lambda buffer: hints.hint(length_of(buffer.type)))
    if sizes.is_symbolic(operations):
        share = Fraction(scheduled.work_fraction).limit_denominator(1024)
        operations = operations * share.numerator // share.denominator
    else:
        operations = int(operations * scheduled.work_fraction)
    unit = scheduled.unit or ("f64" if has_doubles else "f32")
    return {"operations": operations, "bytes": moved, "unit": unit}


@dataclass
class SchedulePattern(RewritePattern):
    """Each subclass lowers one kernel op, by the best of its target's schedules for that op."""

    scheduler: Scheduler


class ScheduleMapReduce(SchedulePattern):
    """kernel.map_reduce becomes a parallel loop over rows, each reduced and then stored."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.MapReduceOp, rewriter: PatternRewriter) -> None:
        self.scheduler.lower(op, "map_reduce", rewriter)


class ScheduleContract(SchedulePattern):
    """kernel.contract becomes a tiled GEMM, or a reduction if tiles would reuse little."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.ContractOp, rewriter: PatternRewriter) -> None:
        self.scheduler.lower(op, "contract", rewriter)


class ScheduleAttention(SchedulePattern):
    """kernel.attention becomes flash attention, or two chained GEMMs if it has no softmax."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.AttentionOp, rewriter: PatternRewriter) -> None:
        self.scheduler.lower(op, "gemm_gemm" if op.softmax is None else "attention", rewriter)


class ScheduleResample(SchedulePattern):
    """kernel.resample becomes strips of outputs, each with a sliding window of source rows."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.ResampleOp, rewriter: PatternRewriter) -> None:
        self.scheduler.lower(op, "resample", rewriter)


class ScheduleOrdered(SchedulePattern):
    """kernel.topk, kernel.scan and kernel.scatter become one launch, or several for long rows."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: kernel.OrderedOp, rewriter: PatternRewriter) -> None:
        self.scheduler.lower(op, op.kind, rewriter)


PATTERNS = ScheduleMapReduce, ScheduleContract, ScheduleAttention, ScheduleResample, ScheduleOrdered


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Turn each kernel op into a loop nest for the target, and a launch of it."""

    name = "schedule"

    target: str | None = None
    """This target wins over a function's own `arch`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        names = functions.SymbolNamer(op)
        for function in functions.list_lowerable(op):
            ops = [inner for inner in function.body.ops if isinstance(inner, kernel.KernelOp)]
            if ops or any(isinstance(inner, host.ResultOp) for inner in function.body.ops):
                scheduler = Scheduler(function, self._assign_target(function), names)
                patterns = [pattern(scheduler) for pattern in PATTERNS]
                with hints.expecting(dims.read_scenario(function)):
                    apply_patterns(patterns, with_progress(ops, len(ops), "Scheduling"))
                fill_constants_once(function)
        clear_caches()

    def _assign_target(self, function: FuncOp) -> targets.Target:
        symbol, location = f"@{functions.name_of(function)}", location_of(function)
        name = self.target or functions.arch_of(function)
        if name is None:
            raise Error(f"{symbol} has no arch: name a target to schedule it for", location)
        target = targets.get_target(name, location)
        if (before := get_attr(function, functions.TARGET, target.name)) != target.name:
            raise Error(f"{symbol} is already scheduled for {before}, not {name}", location)
        function.attributes[functions.TARGET] = StringAttr(target.name)
        return apply_multiprocessors(function, target)


def build_loop_nest(name: str, scheduled: ScheduledKernel, target: targets.Target) -> FuncOp:
    """Finish a schedule's ops as a function, without those whose results nothing uses."""
    b = scheduled.builder
    b.emit(ReturnOp())
    b.erase_dead_ops()
    nest = FuncOp(name, (b.entry.arg_types, ()), Region(b.entry), "private")
    nest.attributes[functions.TARGET] = StringAttr(target.name)
    nest.attributes[simt.THREADS] = to_attr(scheduled.threads)
    nest.attributes[simt.SCRATCH_BYTES] = to_attr(b.scratch_bytes)
    if scheduled.min_blocks:
        nest.attributes[simt.MIN_BLOCKS] = to_attr(scheduled.min_blocks)
    return nest

"""Report what fusion makes of a graph: each kernel's ops and buffers, and why it ends where it does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra.kernel_spec import KernelSpec, MapReduce, list_read_buffers
from mixr.algebra.read_backs import find_read_backs
from mixr.algebra.sizes import measure_magnitude
from mixr.dialects import migraphx as mx
from mixr.support.lazy_fields import cached_property
from mixr.transforms import pipelines
from mixr.transforms.fuse.buffers import Buffer, PartialReductionBuffer, StagingBuffer, Version
from mixr.transforms.fuse.complexity import MAX_DEPTH
from mixr.transforms.fuse.elements import is_anchor
from mixr.transforms.fuse.emit import list_allocations
from mixr.transforms.fuse.graph import MAX_COPIES
from mixr.transforms.fuse.planning import PlannedKernel, plan_fusion
from mixr.transforms.fuse.structure import skip_views
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.graph.cuts import find_ops_between


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """A fused kernel computes a group of the graph's ops, from some buffers into others."""

    number: int
    spec: KernelSpec
    reads: list[Buffer]
    writes: list[Buffer]
    ops: list[mx.TensorOp]
    parts: tuple["FusedKernel", ...] = ()
    """In a report that follows a plan, these are the kernels of `fuse` that its launch joins."""

    @property
    def main(self) -> mx.TensorOp | None:
        """The main op is the one that best stands for the kernel."""
        heavy = [op for op in self.ops if is_anchor(op)]
        heavy += [op for op in self.ops if isinstance(op, mx.ReduceOp | mx.SoftmaxOp | mx.GatherOp)]
        light = [op for op in self.ops[::-1] if op.operands and not isinstance(op, mx.ViewOp)]
        return next(iter([*heavy, *light, *self.ops[::-1]]), None)


class FusionReport:
    """A report has a group for each kernel of a call. `function` is a copy of the graph that `fuse` sees."""

    def __init__(self, graph: FuncOp):
        module, self.function = isolate_function(graph)
        self._original = dict(zip(self.function.body.ops, graph.body.ops))
        pipelines.run(pipelines.build_graph_passes(), module)
        self._plan = plan_fusion(self.function)
        self.results, self.overwritten = self._plan.results, self._plan.overwritten
        self._position = {op: i for i, op in enumerate(self.function.body.ops)}
        prepared = self._plan.prepared
        in_each_call = (x for x in self._plan.kernels if x.spec.stores[0].buffer not in prepared)
        self.groups = [self._describe(i, x) for i, x in enumerate(in_each_call)]

    def _describe(self, number: int, planned: PlannedKernel) -> FusedKernel:
        spec = planned.spec
        reads = [buffer for buffer in list_read_buffers(spec) if buffer.data is None]
        reads = [buffer for buffer in reads if buffer not in self._plan.prepared]
        writes = list(dict.fromkeys(store.buffer for store in spec.stores))
        reads = [*dict.fromkeys(self._find_earlier_version(x) if x in writes else x for x in reads)]
        given = {buffer.value for buffer in reads}
        if any(
            buffer.value is None for buffer in reads
        ):  # An earlier step reads the op's operands.
            given.update(value for op in planned.sources[:1] for value in op.operands)
        ops = find_ops_between(
            {*filter(None, given)}, [b.value for b in writes if b.value is not None]
        )
        if planned.prepares:
            ops.add(planned.prepares)
        return FusedKernel(number, spec, reads, writes, sorted(ops, key=self._position.__getitem__))

    def _find_earlier_version(self, written: Buffer) -> Buffer:
        """Return the version whose elements a scatter in place starts from."""
        assert isinstance(written, Version) and written.updates is not None
        versions = self.overwritten[written.whole], *written.history
        source = skip_views(written.updates)
        return next(version for version in reversed(versions) if version.value is source)

    @cached_property
    def allocated(self) -> list[Buffer]:
        """This list has what each `host.alloc` of the fused function holds, in their order."""
        return list_allocations(self.function, self._plan)

    @cached_property
    def stored(self) -> set[SSAValue]:
        """These values of the graph that was given, which has no calls, pass between kernels."""
        read = {buffer.value for group in self.groups for buffer in self.list_pieces_read(group)}
        read |= {x.buffer.value for group in self.groups for x in find_read_backs(group.spec)}
        found: set[SSAValue] = set()
        for value in filter(None, read):
            value = skip_views(value)
            if value.owner in self._original and isinstance(value.owner, Operation):
                found.update(self._original[value.owner].results)
            elif isinstance(value.owner, Operation):  # A pass made it, in place of another value.
                uses = (use for use in value.uses if use.operation in self._original)
                found.update(
                    skip_views(self._original[x.operation].operands[x.index]) for x in uses
                )
        return found

    def explain_boundaries(self, group: FusedKernel, launches: Sequence[int]) -> Iterator[str]:
        """Say why each value that a kernel stores goes to memory.

        `launches` has the number of each group's first launch, by which reports name it.
        """
        for buffer in group.writes:
            if isinstance(buffer, Version):
                yield f"it overwrites an argument, for result {self.results.index(buffer.whole)}"
            elif buffer.whole in self.results:
                part = "" if buffer is buffer.whole else "a part of "
                yield f"it is {part}result {self.results.index(buffer.whole)} of the function"
            if any(load.buffer is buffer for load in find_read_backs(group.spec)):
                yield "its later stores read it back, at other columns"
            for reader in self.groups[group.number + 1 :]:
                number = launches[reader.number] + 1
                if buffer in reader.reads:
                    reason = self._plan.reasons.get(buffer.value) if buffer.value else None
                    reason = reason or _explain(group, buffer, reader)
                    yield f"kernel {number} reads it: {reason}"
                elif buffer is not buffer.whole and buffer in self.list_pieces_read(reader):
                    where = "in an argument" if isinstance(buffer, Version) else "in a concat"
                    yield f"kernel {number} reads it: it is written in place {where}"

    def list_pieces_read(self, group: FusedKernel) -> list[Buffer]:
        """Return a kernel's reads, with a concat that is written in place replaced by its parts."""
        return [piece for buffer in group.reads for piece in self._plan.list_pieces(buffer)]


def _find_users(value: SSAValue, among: list[mx.TensorOp]) -> Iterator[mx.TensorOp]:
    """Yield every op that follows from a value."""
    reached = {value}
    for op in among:
        if not reached.isdisjoint(op.operands):
            reached.add(op.result)
            yield op


def _is_spread(count: int, source_count: int) -> bool:
    return measure_magnitude(count) > MAX_COPIES * measure_magnitude(source_count)


def _explain(writer: FusedKernel, buffer: Buffer, reader: FusedKernel) -> str:
    if buffer.value is None:
        return (
            "a resize of a symbolic axis works out its taps in each call, or filters axis by axis"
        )
    if isinstance(buffer, StagingBuffer):
        return "the argument that it overwrites is needed until then, so that kernel copies it"
    if isinstance(buffer, Version):
        return "it is written in place in an argument"
    users = list(_find_users(buffer.value, reader.ops))
    wide = mx.ReduceOp | mx.SoftmaxOp | mx.GatherOp | mx.ConcatOp | mx.PadOp
    needy = next((op for op in users if is_anchor(op) or isinstance(op, wide)), None)
    name = needy.name.removeprefix("migraphx.") if needy else ""
    if isinstance(buffer, PartialReductionBuffer):
        return "a reduction spans many tiles, so this kernel begins it and that one ends it"
    if isinstance(needy, mx.AnyTopKOp | mx.PrefixScanOp | mx.ScatterOp):
        return f"its {name} has a kernel of its own, which takes in only views and elementwise work"
    if needy and is_anchor(needy):
        return f"its {name} uses each element in many tiles, which would each compute it again"
    if not isinstance(reader.spec, MapReduce):
        if isinstance(writer.spec, MapReduce) and any(isinstance(op, wide) for op in writer.ops):
            return "it takes a reduction or a gather, which a product or a resize does not take in"
        return "the ops that use it also need that kernel's result, so they joined it"
    if not isinstance(writer.spec, MapReduce):
        if needy:
            return f"its {name} needs elements that different tiles hold"
        if any(_is_spread(op.type.count, buffer.type.count) for op in users):
            return f"a broadcast makes more than {MAX_COPIES} copies of each element"
        if len(writer.ops) < MAX_DEPTH:
            return "it is combined with a value that lies otherwise, or is not ready until later"
    elif any(isinstance(op, wide) for op in writer.ops) and len(writer.ops) < MAX_DEPTH // 2:
        return "it takes a reduction or a gather over other rows, which would be repeated"
    return "the chain of ops is too long for one kernel"

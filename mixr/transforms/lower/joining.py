"""Find the runs of kernel ops that a GPU does in one launch: a few rows' products, and their neighbours.

A decoder's step is bound by its weights, and memory idles for a few microseconds between two launches.
So a norm, the products that read it, a rotary embedding and the writes to a cache are one launch.
`schedules/gpu/skinny/` says which kernels can be.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from xdsl.ir import SSAValue

from mixr import targets
from mixr.algebra.kernel_spec import MAX_BUFFERS, KernelSpec
from mixr.algebra.scalar import Load
from mixr.dialects import host, kernel
from mixr.dialects.kernel import spec as kernel_spec
from mixr.schedules.common.space import Candidate, PerfConfig
from mixr.schedules.gpu.narrow import streaming
from mixr.schedules.gpu.skinny import kernel as wide
from mixr.schedules.gpu.skinny import runs as skinny
from mixr.schedules.gpu.skinny.kernel import RING, Place
from mixr.schedules.gpu.skinny.problem import SkinnyProducts
from mixr.transforms.lower import choices
from mixr.transforms.lower.identity import KernelIdentity

MAX_RUN = 10
"""A run has at most so many kernel ops after its norm. Trying each further one joins them all again."""


@dataclass(frozen=True)
class JoinedRun:
    """A run is some kernel ops in a row, of which one launch does the work."""

    ops: list[kernel.KernelOp]
    buffers: list[SSAValue]
    needed: set[SSAValue]
    """Of the buffers that it writes, later ops read these."""
    pin: PerfConfig | None
    place: Place
    key: Hashable
    """Runs with equal keys differ only in their buffers."""

    def read_specs(self) -> list[KernelSpec]:
        return [_read_spec(op) for op in self.ops]

    def choose_schedule(self, gpu: targets.Gpu) -> Candidate:
        problem = skinny.join(self.read_specs(), self.needed)
        assert problem is not None
        candidates = list_candidates(problem, gpu, self.place)
        return self.pin.pick(candidates) if self.pin else next(candidates)


def list_candidates(problem: SkinnyProducts, gpu: targets.Gpu, place: Place) -> Iterator[Candidate]:
    weights = (each for section in problem.sections for each in section.weights)
    schedule = wide if all(isinstance(each, Load) for each in weights) else streaming
    return schedule.list_candidates(problem, gpu, place)


def _read_spec(op: kernel.KernelOp) -> KernelSpec:
    return skinny.orient(kernel_spec.read(op))


def find_runs(
    identities: Mapping[kernel.KernelOp, KernelIdentity],
    target: targets.Target,
    pins: Mapping[kernel.KernelOp, PerfConfig],
    winners: Mapping[str, str],
) -> list[JoinedRun]:
    """Return the runs among all of a function's kernel ops, in their order.

    An op that is pinned to another schedule joins none, nor does a product that is tuned to one. Nor does a
    function's only such product, since it has no launch to overlap.
    """
    if not isinstance(target, targets.Gpu) or not target.has_cp_async:
        return []
    ops, read_spec = list(identities), cache(_read_spec)
    verdicts: dict[Hashable, bool] = {}

    def is_free(op: kernel.KernelOp) -> bool:
        if any(map(host.is_constant, _list_written(op))):  # It runs only once.
            return False
        if op in pins:
            return RING in pins[op].knobs
        # A norm may have a winner just because an equal one stands alone elsewhere.
        return not (
            isinstance(op, kernel.ContractOp) and choices.find_winner(identities[op], winners)
        )

    def is_product(op: kernel.KernelOp) -> bool:
        if (code := identities[op].code) not in verdicts:
            verdicts[code] = isinstance(op, kernel.ContractOp) and skinny.is_skinny(read_spec(op))
        return verdicts[code] and is_free(op)

    def can_join(start: int, end: int) -> bool:
        if start < 0 or end > len(ops) or not all(map(is_free, run := ops[start:end])):
            return False
        buffers = {buffer for op in run for buffer in identities[op].buffers}
        if len(buffers) > MAX_BUFFERS or len({str(pins[op]) for op in run if op in pins}) > 1:
            return False
        if (key := _describe([identities[op] for op in run])) not in verdicts:
            written = {buffer for op in run for buffer in _list_written(op)}
            problem = skinny.join([*map(read_spec, run)], written)
            verdicts[key] = bool(
                problem and next(list_candidates(problem, target, Place.FIRST), None)
            )
        return verdicts[key]

    spans, end = list[range](), 0
    for first, op in enumerate(ops):
        if first >= end and is_product(op) and can_join(first, first + 1):
            last = first + 1
            while last - first < MAX_RUN and can_join(first, last + 1):
                last += 1
            has_norm = first > end and isinstance(ops[first - 1], kernel.MapReduceOp)
            start = first - (has_norm and can_join(first - 1, last))
            spans.append(range(start, end := last))
    if sum(map(len, spans)) == 1 and ops[spans[0][0]] not in pins:
        return []
    runs: list[JoinedRun] = []
    for span in spans:
        if not runs:
            place = Place.FIRST
        elif isinstance(ops[span.start - 1], kernel.AttentionOp):
            place = Place.AFTER_GAP
        else:
            place = Place.LATER
        runs.append(_make_run(ops[span.start : span.stop], identities, pins, place))
    return runs


def _describe(identities: Sequence[KernelIdentity]) -> Hashable:
    """Return what tells a run from others: its kernels, and which of their buffers are the same."""
    numbers: dict[SSAValue, int] = {}
    return tuple(
        (each.code, *(numbers.setdefault(x, len(numbers)) for x in each.buffers))
        for each in identities
    )


def _list_written(op: kernel.KernelOp) -> list[SSAValue]:
    return [inner.buffer for inner in op.walk() if isinstance(inner, kernel.StoreOp)]


def _make_run(
    ops: list[kernel.KernelOp],
    identities: Mapping[kernel.KernelOp, KernelIdentity],
    pins: Mapping[kernel.KernelOp, PerfConfig],
    place: Place,
) -> JoinedRun:
    own = [identities[op] for op in ops]
    buffers = [*dict.fromkeys(buffer for each in own for buffer in each.buffers)]
    inner = {each for op in ops for each in op.walk()}
    needed = {
        buffer
        for op in ops
        for buffer in _list_written(op)
        if any(use.operation not in inner for use in buffer.uses)
    }
    products = (op for op in ops if isinstance(op, kernel.ContractOp))
    weights = (skinny.find_weight_buffers(_read_spec(op)) for op in products)
    if not all(host.is_read_only(buffer) for each in weights for buffer in each):
        place = Place.FIRST  # An earlier launch of this call writes its weights.
    pin = next((pins[op] for op in ops if op in pins), None)
    key = _describe(own), tuple(x in needed for x in buffers), place, str(pin)
    return JoinedRun(ops, buffers, needed, pin, place, key)

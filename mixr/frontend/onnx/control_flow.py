"""Control flow is resolved at import time: an If takes one branch, and loops are unrolled.

Where a condition comes from data, both of its outcomes are computed, and one is selected.
"""

from collections.abc import Sequence

from mixr.dtypes import i1, i64
from mixr.frontend.builder.tensors import Tensor, stack
from mixr.frontend.onnx.nodes import Node, NotConstant, decide_condition, imports, require_constant
from mixr.frontend.onnx.sequences import Container
from mixr.support.errors import Error

MAX_TRIP_COUNT = 1024
BRANCHES = "then_branch", "else_branch"


@imports("If")
def _if(node: Node) -> list[Tensor]:
    if node.is_data(condition := node[0]):
        taken, other = (node.import_subgraph(node.require(x), [], 1) for x in BRANCHES)
        return _select_all(condition, taken, other)
    return node.import_subgraph(node.require(BRANCHES[not decide_condition(condition)]), [], 1)


def _select_all(
    condition: Tensor, taken: Sequence[Tensor], other: Sequence[Tensor]
) -> list[Tensor]:
    """Select between two outcomes. If their shapes differ, the condition has to be a constant."""
    for a, b in zip(taken, other, strict=True):
        if a.shape != b.shape or isinstance(a, Container) or isinstance(b, Container):
            raise NotConstant(condition)
    return [a if a is b else condition.reshape().select(a, b) for a, b in zip(taken, other)]


def check_trip_count(count: int, least: int = 0) -> None:
    if not least <= count <= MAX_TRIP_COUNT:
        raise Error(
            f"only loops of {least} to {MAX_TRIP_COUNT} trips are supported, since they are unrolled"
        )


def _stack_trips(slices: Sequence[Tensor], count: int, axis: int) -> Tensor:
    """Stack the results of `count` trips. A loop with none is imported once, only for its shapes."""
    if count:
        return stack(slices, axis)
    return slices[0].builder.make_empty((0, *slices[0].shape), slices[0].dtype).move_axis(0, axis)


@imports("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset < 9:
        raise Error("the batched form of opset 8 is not supported")
    count = node.require("num_scan_inputs")
    if not 0 < count <= len(node.inputs):
        raise Error(f"it cannot scan {count} of its {len(node.inputs)} inputs")
    state, scanned = node.tensors[:-count], node.tensors[-count:]
    input_axes = node.get("scan_input_axes", [0] * count)
    scanned = [x.move_axis(axis, 0) for x, axis in zip(scanned, input_axes)]
    trip_count = scanned[0].shape[0]
    check_trip_count(trip_count)
    if not trip_count:
        scanned = [x.like(0).broadcast((1, *x.shape[1:])) for x in scanned]

    scan_outputs = []
    for trip in range(trips := max(trip_count, 1)):
        slices = []
        for x, is_reversed in zip(scanned, node.get("scan_input_directions", [0] * count)):
            i = trips - 1 - trip if is_reversed else trip
            slices.append(x.take(0, range(i, i + 1)).reshape(*x.shape[1:]))
        results = node.import_subgraph(node.require("body"), state + slices, trips - trip)
        state = results[: len(state)] if trip_count else state
        scan_outputs.append(results[len(state) :])

    zeros = [0] * len(scan_outputs[0])
    axes = node.get("scan_output_axes", zeros)
    directions = node.get("scan_output_directions", zeros)
    return state + [
        _stack_trips(slices[::-1] if is_reversed else slices, trip_count, axis)
        for slices, axis, is_reversed in zip(zip(*scan_outputs), axes, directions)
    ]


@imports("Loop")
def _loop(node: Node) -> list[Tensor]:
    limit = node.optional(0)
    trip_count = int(require_constant(limit).reshape(-1)[0]) if limit else MAX_TRIP_COUNT + 1
    has_condition = node.optional(1) is not None
    condition = node.optional(1) or node.builder.constant(True, i1)
    state = [node[i] for i in range(2, len(node.inputs))]

    body, scan_outputs = node.require("body"), list[Sequence[Tensor]]()
    has_scans = any(node.outputs[len(state) :])
    is_bounded = trip_count <= MAX_TRIP_COUNT and not has_scans
    for trip in range(trip_count):
        # A loop that may end on data takes all its trips, and keeps its state once it has ended.
        may_end = has_condition and is_bounded and node.is_data(condition)
        if has_condition and not may_end and not require_constant(condition).any():
            break
        check_trip_count(trip + 1)
        arguments = [node.builder.constant(trip, i64), condition, *state]
        remaining = trip_count - trip if trip_count <= MAX_TRIP_COUNT else 1
        goes_on, *results = node.import_subgraph(body, arguments, remaining)
        scan_outputs.append(results[len(state) :])
        results = results[: len(state)]
        state = _select_all(condition, results, state) if may_end else results
        condition = condition & goes_on if may_end else goes_on
    if not (trips := len(scan_outputs)) and has_scans:
        results = node.import_subgraph(body, [node.builder.constant(0, i64), condition, *state], 1)
        scan_outputs.append(results[1 + len(state) :])
    return state + [_stack_trips(slices, trips, 0) for slices in zip(*scan_outputs)]

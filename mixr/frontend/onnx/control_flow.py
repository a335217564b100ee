"""Control flow is resolved at import time: an If takes one branch, and loops are unrolled."""


from mixr.dtypes import i1, i64
from mixr.frontend.builder.tensors import Tensor, stack
from mixr.frontend.onnx.nodes import Node, decide_condition, imports, require_constant
from mixr.support.errors import Error

MAX_TRIP_COUNT = 1024


@imports("If")
def _if(node: Node) -> list[Tensor]:
    branch = "then_branch" if decide_condition(node[0]) else "else_branch"
    return node.import_subgraph(node.require(branch), [], 1)


def _check_trip_count(count: int) -> None:
    if not 0 < count <= MAX_TRIP_COUNT:
        raise Error(
            f"only loops of 1 to {MAX_TRIP_COUNT} trips are supported, since they are unrolled"
        )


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
    _check_trip_count(trip_count)

    scan_outputs = []
    for trip in range(trip_count):
        slices = []
        for x, is_reversed in zip(scanned, node.get("scan_input_directions", [0] * count)):
            i = trip_count - 1 - trip if is_reversed else trip
            slices.append(x.take(0, range(i, i + 1)).reshape(*x.shape[1:]))
        results = node.import_subgraph(node.require("body"), state + slices, trip_count - trip)
        state = results[: len(state)]
        scan_outputs.append(results[len(state) :])

    zeros = [0] * len(scan_outputs[0])
    axes = node.get("scan_output_axes", zeros)
    directions = node.get("scan_output_directions", zeros)
    return state + [
        stack(slices[::-1] if is_reversed else slices, axis)
        for slices, axis, is_reversed in zip(zip(*scan_outputs), axes, directions)
    ]


@imports("Loop")
def _loop(node: Node) -> list[Tensor]:
    limit = node.optional(0)
    trip_count = int(require_constant(limit).reshape(-1)[0]) if limit else MAX_TRIP_COUNT + 1
    has_condition = node.optional(1) is not None
    condition = node.optional(1) or node.builder.constant(True, i1)
    state = [node[i] for i in range(2, len(node.inputs))]

    scan_outputs = []
    for trip in range(trip_count):
        if has_condition and not require_constant(condition).any():
            break
        _check_trip_count(trip + 1)
        arguments = [node.builder.constant(trip, i64), condition, *state]
        remaining = trip_count - trip if trip_count <= MAX_TRIP_COUNT else 1
        condition, *results = node.import_subgraph(node.require("body"), arguments, remaining)
        state = results[: len(state)]
        scan_outputs.append(results[len(state) :])
    if len(node.outputs) > len(state):
        _check_trip_count(len(scan_outputs))
    return state + [stack(slices, 0) for slices in zip(*scan_outputs)]

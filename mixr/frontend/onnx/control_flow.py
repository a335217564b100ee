"""Control flow that is decided while importing: branches are chosen, and loops unrolled."""

from collections.abc import Sequence

from mixr.dtypes import i1, i64
from mixr.frontend.onnx.nodes import Node, imports, known
from mixr.frontend.onnx.tensors import Tensor
from mixr.support.errors import Error

MAX_TRIPS = 1024


@imports("If")
def _if(node: Node) -> list[Tensor]:
    return node.import_subgraph(
        node.require("then_branch" if known(node[0]).any() else "else_branch"), [], 1
    )


def _stacked(steps: Sequence[Tensor], axis: int) -> Tensor:
    return (
        steps[0]
        .builder.op("concat", *(x.reshape(1, *x.shape) for x in steps), axis=0)
        .move_axis(0, axis)
    )


def _check_trips(count: int) -> None:
    if not 0 < count <= MAX_TRIPS:
        raise Error(f"only loops of 1 to {MAX_TRIPS} trips are supported, since they are unrolled")


@imports("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset < 9:
        raise Error("the batched form of opset 8 is not supported")
    count = node.require("num_scan_inputs")
    if not 0 < count <= len(node.inputs):
        raise Error(f"it cannot scan {count} of its {len(node.inputs)} inputs")
    state, scanned = node.tensors[:-count], node.tensors[-count:]
    scanned = [
        x.move_axis(axis, 0) for x, axis in zip(scanned, node.get("scan_input_axes", [0] * count))
    ]
    _check_trips(trips := scanned[0].shape[0])
    steps = []
    for trip in range(trips):
        at = [
            trips - 1 - trip if back else trip
            for back in node.get("scan_input_directions", [0] * count)
        ]
        slices = [x.take(0, range(i, i + 1)).reshape(*x.shape[1:]) for x, i in zip(scanned, at)]
        results = node.import_subgraph(node.require("body"), state + slices, trips - trip)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    zeros = [0] * len(steps[0])
    outputs = zip(
        zip(*steps), node.get("scan_output_axes", zeros), node.get("scan_output_directions", zeros)
    )
    return state + [_stacked(parts[:: -1 if back else 1], axis) for parts, axis, back in outputs]


@imports("Loop")
def _loop(node: Node) -> list[Tensor]:
    limit, going = node.optional(0), node.optional(1) or node.builder.constant(True, i1)
    trips = int(known(limit).reshape(-1)[0]) if limit else MAX_TRIPS + 1
    state, steps = [node[i] for i in range(2, len(node.inputs))], []
    while len(steps) < trips and (node.optional(1) is None or known(going).any()):
        _check_trips(len(steps) + 1)
        given = [node.builder.constant(len(steps), i64), going, *state]
        left = trips - len(steps) if trips <= MAX_TRIPS else 1
        going, *results = node.import_subgraph(node.require("body"), given, left)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    if len(node.outputs) > len(state):
        _check_trips(len(steps))
    return state + [_stacked(parts, 0) for parts in zip(*steps)]

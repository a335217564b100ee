"""These importers make a loop of an LSTM, a GRU or an RNN. The state is in f32 at least.

An export has ATen's operators. For `torch.compile`, the back end traces them as `mixr::recur`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.recurrences import Cell, State, Step, run_steps
from mixr.frontend.builder.tensors import Tensor, stack, widen_to_f32
from mixr.frontend.torch.nodes import Node, imports
from mixr.frontend.torch.values import example_of
from mixr.support.errors import Error

GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
"""A cell takes PyTorch's gates in this order."""
ACTIVATIONS = {
    "lstm": ("sigmoid", "tanh", "tanh"),
    "gru": ("sigmoid", "tanh"),
    "rnn_tanh": ("tanh",),
    "rnn_relu": ("relu",),
}


@torch.library.custom_op("mixr::recur", mutates_args=())
def _recur(
    kind: str,
    input: torch.Tensor,
    hx: Sequence[torch.Tensor],
    params: Sequence[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    """Run the layers in PyTorch, for a graph that mixr cannot take."""
    settings = has_biases, num_layers, 0.0, False, bidirectional, batch_first
    return list(getattr(torch, kind)(input, hx if kind == "lstm" else hx[0], params, *settings))


@_recur.register_fake
def _infer_results(
    kind: str, x: torch.Tensor, hx: Sequence[torch.Tensor], *settings: Any
) -> list[torch.Tensor]:
    """As in eager, the steps are the outermost axis in memory."""
    bidirectional, batch_first = settings[-2:]
    x = x.transpose(0, 1) if batch_first else x
    y = x.new_empty(*x.shape[:2], hx[0].shape[-1] * (1 + bidirectional))
    return [y.transpose(0, 1) if batch_first else y, *(x.new_empty(each.shape) for each in hx)]


RECUR = torch.ops.mixr.recur.default


def _reorder_gates(x: Tensor, order: Sequence[int]) -> Tensor:
    width = x.shape[0] // len(order)
    gates = [x.take_run(0, gate * width, width) for gate in order]
    return x.builder.op("concat", *gates, axis=0) if gates[1:] else x


def _multiply(x: Tensor, matrix: Tensor) -> Tensor:
    return matmul(x.to(matrix.dtype), matrix, matrix.dtype.computed)


def _run_direction(
    node: Node, x: Tensor, parameters: list[Tensor], state: State, is_reversed: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer. It has two matrices, maybe two biases, and maybe a projection."""
    name = node.get("kind", node.name)
    order, count = GATE_ORDERS[name], 4 if node["has_biases"] else 2
    outer_matrix, inner_matrix, *biases = (
        _reorder_gates(each, order) for each in parameters[:count]
    )
    outer_matrix, inner_matrix = outer_matrix.transpose(1, 0), inner_matrix.transpose(1, 0)
    zeros = widen_to_f32(x).like(0).broadcast(inner_matrix.shape[1:])
    outer, inner = map(widen_to_f32, biases or [zeros, zeros])
    activations = [partial(Tensor.op, kind=kind) for kind in ACTIVATIONS[name]]
    cell = Cell(lambda hidden, _: _multiply(hidden, inner_matrix), activations)
    step: Step = partial(cell.step_lstm, None, False) if name == "lstm" else cell.step_plain
    if name == "gru":  # The reset gate applies to the last gate's inner bias too.
        width = inner.count // 3
        step = partial(cell.step_gru, inner.take_run(0, 2 * width, width))
        inner = (inner.iota(0) < 2 * width).select(inner, 0)
    if parameters[count:]:
        step = partial(_project, step, parameters[count].transpose(1, 0))
    return run_steps(step, _multiply(x, outer_matrix) + (outer + inner), state, None, is_reversed)


def _project(step: Step, matrix: Tensor, given: Tensor, state: State) -> State:
    hidden, cell = step(given, state)
    return _multiply(hidden, matrix), cell


@imports("lstm.input gru.input rnn_tanh.input rnn_relu.input mixr::recur")
def _recurrent_layers(node: Node) -> list[Tensor]:
    if node.get("train") and node["dropout"]:
        raise Error("its dropout draws random numbers")
    x = node["input"].transpose(1, 0, 2) if node["batch_first"] else node["input"]
    initial = [node["hx"]] if isinstance(node["hx"], Tensor) else node["hx"]
    directions, last_states = 1 + node["bidirectional"], list[State]()
    count = len(node["params"]) // (node["num_layers"] * directions)
    for layer in range(node["num_layers"]):
        outputs = list[Tensor]()
        for direction in range(directions):
            number = layer * directions + direction
            state = tuple(
                widen_to_f32(s.take_run(0, number, 1)).reshape(*s.shape[1:]) for s in initial
            )
            parameters = node["params"][number * count :][:count]
            rows, state = _run_direction(node, x, parameters, state, bool(direction))
            outputs.append(rows.to(x.dtype))
            last_states.append(state)
        x = node.builder.op("concat", *outputs, axis=2) if outputs[1:] else outputs[0]
    y = x.transpose(1, 0, 2) if node["batch_first"] else x
    states = [stack(each, 0) for each in zip(*last_states)]
    for number, (state, traced) in enumerate(zip(states, example_of(node.source)[1:]), 1):
        if traced.dim() != state.rank and node.uses_result(number):
            raise Error("PyTorch before 2.13 traces an LSTM's last states with a wrong shape")
    return [y, *(node.fit(state, number) for number, state in enumerate(states, 1))]

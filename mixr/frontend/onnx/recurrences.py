"""These importers handle RNN, GRU and LSTM. The state is in f32 at least."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mixr.frontend.builder.narrow_products import Levels
from mixr.frontend.builder.products import matmul, multiply_quantized
from mixr.frontend.builder.recurrences import Activation, Cell, Step, run_steps
from mixr.frontend.builder.tensors import Tensor, stack, widen_to_f32
from mixr.frontend.onnx.activations import make_activation
from mixr.frontend.onnx.nodes import Node, imports, imports_contrib
from mixr.support.errors import Error

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
PARAMETERS = {
    "Affine": 2,
    "Elu": 1,
    "HardSigmoid": 2,
    "LeakyRelu": 1,
    "ScaledTanh": 2,
    "ThresholdedRelu": 1,
}
"""Each of these takes the next alpha of the node's list, and with 2 also the next beta."""

Product = Callable[[int, int, Tensor, range], Tensor]
"""This takes the position of W or R, a direction, what to multiply by it, and the gates to compute."""


def _list_directions(node: Node) -> list[bool]:
    """Return whether each of a node's directions is reversed."""
    direction = node.choose("direction", "forward", "reverse", "bidirectional")
    return [False, True] if direction == "bidirectional" else [direction == "reverse"]


def _read_activations(node: Node, kind: str, directions: int) -> Iterator[Activation]:
    names = [x.decode() for x in node.get("activations", [])] or ACTIVATIONS[kind] * directions
    if len(names) < (needed := len(ACTIVATIONS[kind]) * directions):
        raise Error(f"it needs {needed} activations, but has {len(names)}")
    given = {key: [*node.get(f"activation_{key}", [])] for key in ("alpha", "beta")}
    for name in names:
        count = next((n for known, n in PARAMETERS.items() if known.lower() == name.lower()), 0)
        own = {key: values.pop(0) for key, values in [*given.items()][:count] if values}
        yield make_activation(node, name, own)


def _choose_step(
    node: Node, kind: str, cell: Cell, direction: int, biases: Sequence[Tensor]
) -> tuple[Step, Tensor]:
    """Return a direction's step, and the bias that joins the product of its input."""
    outer, inner = biases
    if kind == "LSTM":
        peepholes = node.optional(7) and widen_to_f32(node[7]).take_run(0, direction, 1)
        return partial(cell.step_lstm, peepholes, bool(node.get("input_forget"))), outer + inner
    if kind == "RNN":
        return cell.step_plain, outer + inner
    if not node.get("linear_before_reset"):
        return partial(cell.step_gru, None), outer + inner
    width = inner.count // 3
    gated = inner.take_run(0, 2 * width, width)
    return partial(cell.step_gru, gated), outer + (inner.iota(0) < 2 * width).select(inner, 0)


def _import_layer(node: Node, kind: str, width: int, product: Product) -> list[Tensor]:
    x, reversals, gates = (
        node.get_shaped(0, "input", None, None, None),
        _list_directions(node),
        GATES[kind],
    )
    is_batch_first, dtype = bool(node.get("layout")), widen_to_f32(x).dtype
    x = x.transpose(1, 0, 2) if is_batch_first else x
    batch, directions = x.shape[1], len(reversals)

    def read(position: int, name: str, *shape: int) -> Tensor:
        if node.optional(position):
            return node.get_shaped(position, name, *shape).to(dtype)
        return node.builder.constant(0, dtype).broadcast(shape)

    biases = read(3, "bias", directions, 2 * gates * width).reshape(directions, 2, gates * width)
    lengths = node.optional(4) and node.get_shaped(4, "lengths", batch)
    read(7, "peepholes", directions, 3 * width)
    state_shape = (batch, directions, width) if is_batch_first else (directions, batch, width)
    initial = [read(5 + i, "initial state", *state_shape) for i in range(1 + (kind == "LSTM"))]
    activations, results = _read_activations(node, kind, directions), list[Sequence[Tensor]]()
    for direction, is_reversed in enumerate(reversals):
        own = [next(activations) for _ in ACTIVATIONS[kind]]
        cell = Cell(partial(product, 2, direction), own, node.get("clip"))
        halves = [
            biases.take_run(0, direction, 1).take_run(1, i, 1).reshape(gates * width)
            for i in range(2)
        ]
        step, bias = _choose_step(node, kind, cell, direction, halves)
        state = tuple(
            s.take_run(int(is_batch_first), direction, 1).reshape(batch, width) for s in initial
        )
        products = product(1, direction, x, range(gates)) + bias
        outputs, state = run_steps(step, products, state, lengths, is_reversed)
        results.append([outputs, *state])
    outputs, *states = zip(*results)
    y = stack(outputs, 1).transpose(2, 0, 1, 3) if is_batch_first else stack(outputs, 1)
    return [each.to(x.dtype) for each in (y, *(stack(s, int(is_batch_first)) for s in states))]


@imports(*GATES)
def _recurrent_layer(node: Node) -> list[Tensor]:
    directions, gates = len(_list_directions(node)), GATES[node.op_type]
    width = node.get_shaped(2, "recurrent weights", directions, None, None).shape[2]
    node.get_shaped(1, "weights", directions, gates * width, node[0].shape[-1])
    node.get_shaped(2, "recurrent weights", directions, gates * width, node.get("hidden_size"))
    matrices: dict[tuple[int, int, range], Tensor] = {}

    def multiply(position: int, direction: int, x: Tensor, wanted: range) -> Tensor:
        if (key := (position, direction, wanted)) not in matrices:  # All steps share one copy.
            own = node[position].take_run(0, direction, 1)
            rows = own.take_run(1, wanted.start * width, len(wanted) * width)
            matrices[key] = rows.reshape(*rows.shape[1:]).transpose(1, 0)
        return matmul(x.to(matrices[key].dtype), matrices[key], x.dtype.computed)

    return _import_layer(node, node.op_type, width, multiply)


@imports_contrib(
    "DynamicQuantizeLSTM",
    inputs=12,
    attributes="activations activation_alpha activation_beta clip direction hidden_size input_forget",
)
def _quantized_lstm(node: Node) -> list[Tensor]:
    directions = len(_list_directions(node))
    hidden = node.get("hidden_size")
    width = node.get_shaped(2, "recurrent weights", directions, hidden, None).shape[1]
    matrices: dict[tuple[int, int], tuple[Levels, Tensor]] = {}
    for position, depth in (1, node[0].shape[-1]), (2, width):
        weights = node.get_shaped(position, "weights", directions, depth, 4 * width)
        scale, zero = (node[6 + 2 * position + i].reshape(directions, 1, -1) for i in range(2))
        for direction in range(directions):
            own = [x.take_run(0, direction, 1) for x in (weights, zero, scale)]
            levels = Levels.of(own[0].reshape(depth, 4 * width), own[1].reshape(-1))
            matrices[position, direction] = levels, own[2].reshape(-1)
    return _import_layer(
        node,
        "LSTM",
        width,
        lambda i, direction, x, _: multiply_quantized(x, *matrices[i, direction]),
    )

"""These are the cells of recurrent layers, and the loop over their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixr.dtypes import i64
from mixr.frontend.builder.control import Trip, scan
from mixr.frontend.builder.tensors import Tensor

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
"""A state has the hidden vector first, and for an LSTM then its cell."""
Step = Callable[[Tensor, State], State]
"""A step takes the product of its input, with the bias, and the state before."""


def _split_gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.take_run(x.rank - 1, i * width, width) for i in range(count)]


@dataclass(frozen=True)
class Cell:
    """A cell's gates lie side by side, in ONNX's order. Each method is the step of one kind of layer."""

    multiply: Callable[[Tensor, range], Tensor]
    """This multiplies a hidden vector by the recurrent weights of some gates."""
    activations: Sequence[Activation]
    clip: float | None = None

    def _activate(self, number: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else x.op("max", -self.clip).op("min", self.clip)
        return self.activations[number](clipped)

    def step_plain(self, given: Tensor, state: State) -> State:
        return (self._activate(0, given + self.multiply(state[0], range(1))),)

    def step_gru(self, inner_bias: Tensor | None, given: Tensor, state: State) -> State:
        """With an `inner_bias`, the reset gate follows the product of the hidden vector."""
        (hidden,), (update, reset, new) = state, _split_gates(given, 3)
        count = 3 if inner_bias else 2
        products = _split_gates(self.multiply(hidden, range(count)), count)
        update = self._activate(0, update + products[0])
        reset = self._activate(0, reset + products[1])
        if inner_bias:
            new += reset * (products[2] + inner_bias)
        else:
            new += self.multiply(reset * hidden, range(2, 3))
        return ((1 - update) * self._activate(1, new) + update * hidden,)

    def step_lstm(
        self, peepholes: Tensor | None, is_coupled: bool, given: Tensor, state: State
    ) -> State:
        """If the gates are coupled, the cell forgets as much as it takes in."""
        hidden, cell = state
        *gates, new = _split_gates(given + self.multiply(hidden, range(4)), 4)

        def open_gate(number: int, seen: Tensor) -> Tensor:
            x = gates[number]
            return self._activate(
                0, x + _split_gates(peepholes, 3)[number] * seen if peepholes else x
            )

        taken = open_gate(0, cell)
        kept = 1 - taken if is_coupled else open_gate(2, cell)
        cell = kept * cell + taken * self._activate(1, new)
        return open_gate(1, cell) * self.activations[2](cell), cell


def run_steps(
    step: Step, products: Tensor, state: State, lengths: Tensor | None, is_reversed: bool
) -> tuple[Tensor, State]:
    """Return the hidden vectors of all steps, and the last state. `products` is (step, batch, gate).

    Past its length, a sequence keeps its state and gives zeros. An empty one ends with a state of zeros.
    """

    def run_step(_: Tensor, states: list[Tensor], slices: list[Tensor]) -> Trip:
        after = step(slices[0], tuple(states))
        if not lengths:
            return Trip(after, after[:1])
        kept = [slices[1].select(new, old) for new, old in zip(after, states)]
        return Trip(kept, [slices[1].select(after[0], 0)])

    lengths = lengths and lengths.reshape(lengths.count, 1)
    is_live = [products.iota(0) < lengths.to(i64)] if lengths else []
    *last, outputs = scan(run_step, state, [products, *is_live], is_reversed)
    return outputs, tuple((lengths > 0).select(x, 0) if lengths else x for x in last)

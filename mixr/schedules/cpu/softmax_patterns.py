"""This module recognizes a softmax among a row's reductions, so that it can take cheaper arithmetic.

Its weights exp(x - max(x)) cannot overflow. Their sum is at least 1, so a multiplication by its
reciprocal can replace the division. And a NaN reaches the result through the weights, so the maximum
need not keep it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.scalar import Apply, Reduce, Scalar


def list_pass_nodes(
    roots: Sequence[Scalar], stop: Callable[[Scalar], bool] = lambda _: False
) -> list[Scalar]:
    """List the nodes that one pass over a row computes, without the insides of other reductions."""
    return scalar.walk(roots, stop=lambda node: bool(node.bound_axes) or stop(node))


@dataclass(frozen=True)
class SoftmaxMatcher:
    """A matcher knows each reduction's body, in a form in which equal work is the same node."""

    bodies: dict[Reduce, Scalar]

    def is_weight(self, node: Scalar) -> bool:
        """Tell whether a node is exp(x - max(x)), which is at most 1."""
        match node:
            case Apply(op="math.exp", operands=[Apply(op="arith.subf", operands=[x, shift])]):
                if isinstance(shift, Reduce) and shift.combiner == "arith.maximumf":
                    return self.bodies.get(shift) is x
        return False

    def is_sum_of_weights(self, node: Scalar) -> bool:
        if not isinstance(node, Reduce) or node.combiner != "arith.addf":
            return False
        return self.is_weight(self.bodies[node])

    def is_only_a_shift(self, maximum: Reduce, stored: Sequence[Scalar]) -> bool:
        """Tell whether a maximum reaches the stored values only through weight / sum of weights."""
        sums = [
            node
            for node, body in self.bodies.items()
            if self.is_sum_of_weights(node) and body.args[0].args[1] is maximum
        ]
        if not sums:
            return False

        def is_probability(node: Scalar) -> bool:
            match node:
                case Apply(op="arith.divf", operands=[weight, divisor]):
                    return divisor in sums and self.is_weight(weight)
                case Apply(op="arith.mulf", operands=[weight, Apply(op="arith.divf") as inverse]):
                    return inverse.args[1] in sums and self.is_weight(weight)
            return False

        other_bodies = [body for node, body in self.bodies.items() if node not in sums]
        return maximum not in list_pass_nodes([*other_bodies, *stored], stop=is_probability)

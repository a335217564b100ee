"""Find the nodes that feed a discontinuous op, such as a comparison or a floor.

The last bit of such a value can change a result by a whole step. So the operator that makes it is
imported with no algebraic shortcut, and rounds only its result.
"""

from collections.abc import Sequence

from torch import fx

from mixr.frontend.torch.values import list_tensors

ROUNDINGS = {"ceil", "floor", "floor_divide", "fmod", "remainder", "round", "sign", "trunc"}
ENDS_PROPAGATION = {
    "addmm", "bmm", "convolution", "linear", "matmul", "mm", "scaled_dot_product_attention",
}  # fmt: skip
"""These operators preserve no last bit, since they sum in an order of their own."""


def _is_discontinuous(node: fx.Node, name: str) -> bool:
    """Tell whether a node rounds, or gives integers or 8-bit floats that are used."""
    if name in ROUNDINGS or node.kwargs.get("rounding_mode"):
        return True
    examples = [*list_tensors(node)]
    if name.endswith("_with_indices") and all(user.args[1:] == (0,) for user in node.users):
        examples = examples[:1]
    return any(not x.is_floating_point() or x.element_size() == 1 for x in examples)


def find_discontinuity_inputs(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Return the nodes whose values reach a discontinuous one, directly or not."""
    found = set[fx.Node]()
    for node in reversed(nodes):
        name = getattr(node.target, "_opname", "")
        if (node in found and name not in ENDS_PROPAGATION) or _is_discontinuous(node, name):
            found.update(node.all_input_nodes)
    return found

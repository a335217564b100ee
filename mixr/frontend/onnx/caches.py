"""Find the inputs that only tell a model how long its cache is, which a session fixes at its capacity."""

import numpy as np

from mixr.dialects.migraphx.values import Array
from mixr.frontend.onnx.model import Model, walk_nodes

TOTAL_LENGTH = 6
"""This input of a GroupQueryAttention gives only the least length of its caches."""


def fix_total_lengths(model: Model, capacity: int) -> dict[str, Array]:
    """Return a value for each input that nothing but GroupQueryAttention takes, as its total length."""
    totals, others = set[str](), set[str]()
    for node in walk_nodes(model.graph.node):
        for position, name in enumerate(node.input):
            is_total = (node.op_type, position) == ("GroupQueryAttention", TOTAL_LENGTH)
            (totals if is_total else others).add(name)
    inputs = (each for each in model.inputs if each.name in totals - others)
    return {x.name: np.full([1] * len(x.shape or ()), capacity, x.dtype.numpy) for x in inputs}

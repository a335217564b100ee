"""The ATen importer turns a functional FX graph of PyTorch into a `migraphx` function and its weights.

Only this package and `mixr.pytorch` import PyTorch, and nothing imports them until it is needed.
"""

from mixr.frontend.torch import (  # noqa: F401 - importing them registers their operators.
    activations,
    bags,
    compositions,
    elementwise,
    factories,
    flex,
    gradients,
    images,
    indexing,
    norms,
    order,
    products,
    recurrences,
    reductions,
    selections,
    special,
    transformers,
    views,
)
from mixr.frontend.torch.graph import AtenGraph
from mixr.frontend.torch.importer import Imported, Unsupported, import_graph, import_if_open

__all__ = ["AtenGraph", "Imported", "Unsupported", "import_graph", "import_if_open"]

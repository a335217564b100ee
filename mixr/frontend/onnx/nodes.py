"""A node as its operator's importer sees it, and the table of those importers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto

from mixr.dtypes import DType
from mixr.frontend.onnx.tensors import Network, Tensor, table_of
from mixr.reference.arrays import Array
from mixr.support import limits
from mixr.support.errors import Error


class NotConstant(Exception):
    """A node needs to know the elements of a tensor that depends on the model's inputs."""

    def __init__(self, tensor: Tensor):
        self.tensor = tensor


def known(tensor: Tensor) -> Array:
    if tensor.data is None:
        raise NotConstant(tensor)
    if not all(tensor.data.strides):
        table_of(tensor.count)
    return tensor.data


@dataclass
class Node:
    builder: Network
    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]
    import_subgraph: Callable[[GraphProto, Sequence[Tensor], int], list[Tensor]]
    """Imports a subgraph, which sees the values around the node. The number is its runs to come."""
    feeds_discontinuity: bool
    """Whether the last bit of a result can decide a comparison, a floor or the like."""

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def tensors(self) -> list[Tensor]:
        return [self[i] for i in range(len(self.inputs))]

    def get(self, name: str, default: Any = None) -> Any:
        """A float attribute is an f32, and so is its default."""
        default = float(np.float32(default)) if isinstance(default, float) else default
        return self.attributes.get(name, default)

    def require(self, name: str) -> Any:
        if name not in self.attributes:
            raise Error(f"the attribute '{name}' is missing")
        return self.attributes[name]

    def get_list(self, name: str, position: int) -> list[Any] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if (tensor := self.optional(position)) is None:
            return self.get(name)
        if tensor.dtype.is_float and tensor.count and name not in ("scales", "roi"):
            raise Error(f"its {name} must be integers, but are {tensor.dtype.numpy}")
        limits.LIST_ITEMS.check(tensor.count, f"its {name}")
        return known(tensor).reshape(-1).tolist()

    def has_output(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


def rounds_each_step(inputs: Sequence[Tensor | None], is_decisive: bool) -> bool:
    """Whether an operator's 16-bit steps would each be rounded, where a kernel keeps them in f32."""
    return is_decisive or all(x.data is not None for x in inputs if x)


def find_biased_type(node: Node) -> DType | None:
    """Find the type for a product that has its third input added, if not that of its operands.

    It is f32 where a 16-bit product would otherwise be rounded before that sum.
    """
    dtype = node[0].dtype
    rounds_twice = node.optional(2) and rounds_each_step(node.inputs, node.feeds_discontinuity)
    return dtype.computed if rounds_twice and dtype.is_float else None


Importer = Callable[[Node], Tensor | Sequence[Tensor | None]]
IMPORTERS: dict[str, Importer] = {}


def imports(*op_types: str) -> Callable[[Importer], Importer]:
    def register(importer: Importer) -> Importer:
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return importer

    return register

"""Each ONNX operator has an importer, which is registered here and is given a `Node`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from onnx import GraphProto

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType
from mixr.frontend.builder.assumptions import Assumptions
from mixr.frontend.builder.data_sizes import has_data_sizes, read_sizes
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.origins import find_origin
from mixr.frontend.builder.size_folding import Condition, to_size
from mixr.frontend.builder.tensors import Tensor, TensorBuilder, check_table_size
from mixr.support import limits
from mixr.support.errors import Error


class NotConstant(Exception):
    """A node needs to know the elements of a tensor that depends on the model's inputs."""

    def __init__(self, tensor: Tensor):
        self.tensor = tensor


def require_constant(tensor: Tensor) -> Array:
    """Return the elements of a constant tensor, and raise NotConstant for any other."""
    if (data := tensor.evaluate().data) is None:
        raise NotConstant(tensor)
    if not all(data.strides):
        check_table_size(tensor.count)
    return data


def require_sizes(tensor: Tensor, is_count: bool = False) -> list[Any]:
    """Return the elements of an integer tensor as a flat list of numbers and sizes.

    Those from data become symbols. What a caller gives as it is needs a compile for each value instead,
    as it may have a -1, unless it `is_count`.
    """
    if has_data_sizes(tensor) and (is_count or not find_origin(tensor).is_given):
        return read_sizes(tensor)
    if tensor.elements is None or tensor.dtype.is_float:
        return require_constant(tensor).reshape(-1).tolist()
    return [*map(to_size, tensor.elements.flat)]


def decide_condition(tensor: Tensor) -> bool:
    """Tell whether a condition holds. If it varies with the sizes, each call must give the typical answer."""
    element = tensor.elements.item() if tensor.elements is not None and tensor.count == 1 else None
    if isinstance(element, Condition):
        return tensor.builder.assumptions.decide(element.margin)
    return bool(require_constant(tensor).any())


@dataclass
class Node:
    """A node has its inputs as tensors and its attributes as values. `node[i]` is input i."""

    builder: TensorBuilder
    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]
    import_subgraph: Callable[[GraphProto, Sequence[Tensor], int], list[Tensor]]
    """This imports a subgraph, which sees the values around the node.

    The integer is how often it is still to be imported, so that too long a loop is refused early.
    """
    feeds_discontinuity: bool
    """This is true if the last bit of a result can decide a comparison, a floor or the like."""

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        """Return an optional input, or None if the node leaves it out."""
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def assumptions(self) -> Assumptions:
        return self.builder.assumptions

    @property
    def tensors(self) -> list[Tensor]:
        """The list holds every input. A missing one is an error."""
        return [self[i] for i in range(len(self.inputs))]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute, or its default. A float default is rounded to f32, as attributes are."""
        default = float(np.float32(default)) if isinstance(default, float) else default
        return self.attributes.get(name, default)

    def require(self, name: str) -> Any:
        """Return an attribute that has no default."""
        if name not in self.attributes:
            raise Error(f"the attribute '{name}' is missing")
        return self.attributes[name]

    def get_list(self, name: str, position: int) -> list[Any] | None:
        """Return a list that older opsets give as an attribute, and newer ones as a constant input."""
        if (tensor := self._find_list(name, position)) is None:
            return self.get(name)
        return require_constant(tensor).reshape(-1).tolist()

    def get_sizes(self, name: str, position: int, is_count: bool = False) -> list[Any]:
        """Do as `get_list`, for integers that may be symbolic. A missing list is empty."""
        if (tensor := self._find_list(name, position)) is None:
            return self.get(name) or []
        return require_sizes(tensor, is_count)

    def _find_list(self, name: str, position: int) -> Tensor | None:
        if (tensor := self.optional(position)) is None:
            return None
        if tensor.dtype.is_float and not tensor.is_empty and name not in ("scales", "roi"):
            raise Error(f"its {name} must be integers, but are {tensor.dtype.numpy}")
        if tensor.is_symbolic:
            raise NotConstant(tensor)
        limits.LIST_ITEMS.check(tensor.count, f"its {name}")
        return tensor

    def get_shaped(self, position: int, name: str, *shape: int | None) -> Tensor:
        """Return an input that must have this shape, in which None stands for any length."""
        x = self[position]
        pairs = zip(x.shape, shape)
        if x.rank != len(shape) or not all(n is None or match_lengths(m, n) for m, n in pairs):
            wanted = ", ".join("?" if n is None else str(n) for n in shape)
            raise Error(f"its {name} must have the shape ({wanted}), and not {x.shape}")
        return x

    def check_rank(self, position: int, name: str, *ranks: int) -> None:
        """Refuse an input that is given, and has none of these ranks."""
        if (x := self.optional(position)) and x.rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise Error(f"its {name} must have {wanted} axes, but has the shape {x.shape}")

    def check_paired(self, first: int, second: int, names: str) -> None:
        """Refuse a node that has only one of two inputs."""
        if (self.optional(first) is None) != (self.optional(second) is None):
            raise Error(f"its {names} must be given together")

    def choose(self, name: str, *choices: str) -> str:
        """Return an attribute that is one of some words. The first is its default."""
        if (word := self.get(name, choices[0])) not in choices:
            raise Error(f"its {name} must be one of {', '.join(choices)}, but is {word!r}")
        return word

    def count(self, name: str, default: int | None = None) -> int:
        """Return an attribute that is a positive integer."""
        number = self.require(name) if default is None else self.get(name, default)
        if not isinstance(number, int) or number < 1:
            raise Error(f"its {name} must be a positive integer, but is {number!r}")
        return number

    def import_as(self, op_type: str, inputs: Sequence[Tensor | None], **attributes: Any) -> Tensor:
        """Import a step of this node as a standard operator with one result, at `opset` if given."""
        opset = attributes.get("opset", self.opset)
        step = replace(self, op_type=op_type, inputs=inputs, attributes=attributes, opset=opset)
        result = IMPORTERS[op_type](step)
        return result if isinstance(result, Tensor) else cast(Tensor, result[0])

    def has_output(self, output: int) -> bool:
        """Return whether the model asks for this optional output."""
        return output < len(self.outputs) and bool(self.outputs[output])


def rounds_each_step(inputs: Sequence[Tensor | None], feeds_discontinuity: bool) -> bool:
    """Return whether each step of an operator's decomposition would be rounded to its 16-bit type.

    A kernel usually keeps such steps in f32. It does not if they feed a discontinuous op, and
    constant folding never does.
    """
    return feeds_discontinuity or all(x.data is not None for x in inputs if x)


def find_accumulator_type(node: Node) -> DType | None:
    """Return the result type for a Conv or a Gemm that adds a bias, or None for its operands' type.

    It is f32 where a 16-bit product would otherwise be rounded before the bias is added.
    """
    dtype = node[0].dtype
    rounds_twice = node.optional(2) and rounds_each_step(node.inputs, node.feeds_discontinuity)
    return dtype.computed if rounds_twice and dtype.is_float else None


Importer = Callable[[Node], Tensor | Sequence[Tensor | None]]
IMPORTERS: dict[str, Importer] = {}
"""An operator outside the standard domain has its domain and a dot before its name."""
CONTRIB = "com.microsoft"


def imports(*op_types: str) -> Callable[[Importer], Importer]:
    """Register the decorated function as the importer of these operators."""

    def register(importer: Importer) -> Importer:
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return importer

    return register


def imports_contrib(
    *op_types: str,
    inputs: int | None = None,
    outputs: int | None = None,
    attributes: str = "",
    neutral: Mapping[str, object] = {},
) -> Callable[[Importer], Importer]:
    """Register an importer of `com.microsoft` that knows so many inputs, and these attributes.

    Those operators gain features without a new version. So any other input or output is refused, and so
    is any other attribute, unless it is 0 or has its `neutral` value.
    """

    def register(importer: Importer) -> Importer:
        def check_and_import(node: Node) -> Tensor | Sequence[Tensor | None]:
            for role, given, known in (
                ("input", node.inputs, inputs),
                ("output", node.outputs, outputs),
            ):
                for position in range(len(given) if known is None else known, len(given)):
                    if given[position]:
                        raise Error(f"its {role} {position} is not supported")
            for name, value in node.attributes.items():
                if name not in attributes.split() and value not in (0, neutral.get(name)):
                    raise Error(f"its attribute {name}={value!r} is not supported")
            return importer(node)

        imports(*(f"{CONTRIB}.{op_type}" for op_type in op_types))(check_and_import)
        return importer

    return register

"""Each ATen operator has an importer, which is registered here and is given a `Node`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import _prims_common, fx

from mixr.algebra import sizes
from mixr.dtypes import DType, f32, i1
from mixr.frontend.builder.tensors import Tensor, TensorBuilder, widen_to_f32
from mixr.frontend.torch.symbols import SymbolValues
from mixr.frontend.torch.values import dtype_for, example_of, list_tensors


@dataclass
class Node:
    """A node has its arguments by their names in the operator's schema, with the defaults filled in.

    A tensor is a `Tensor`, a SymInt is a size, and a SymFloat is a `Tensor` of rank 0. The importer's
    results are converted to the types that PyTorch inferred, so it may return wider ones.
    """

    builder: TensorBuilder
    source: fx.Node
    arguments: dict[str, Any]
    sources: dict[str, Any]
    """These are the arguments as the FX graph has them."""
    symbols: SymbolValues
    import_subgraph: Callable[[fx.GraphModule, Sequence[Any]], Any]
    """This imports an elementwise graph that was traced on scalars, for tensors that broadcast."""
    find_value: Callable[[fx.Node], Any]
    """This returns what an earlier node of the graph was imported as, or None."""
    feeds_discontinuity: bool
    """This is true if the last bit of a result can decide a comparison, a floor or the like."""

    def __getitem__(self, key: int | str) -> Any:
        return self.arguments[key] if isinstance(key, str) else [*self.arguments.values()][key]

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument, or the default if it is None or this overload lacks it."""
        given = self.arguments.get(name)
        return default if given is None else given

    @property
    def name(self) -> str:
        """This is the operator's name, without its namespace and its overload."""
        return getattr(self.source.target, "_opname", "")

    @property
    def example(self) -> torch.Tensor:
        """This is the fake tensor of the first result."""
        return next(list_tensors(self.source))

    @property
    def dtype(self) -> DType:
        return dtype_for(self.example.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbols.read_shape(self.example)

    def fit(self, x: Tensor, result: int = 0) -> Tensor:
        """Reshape a tensor to the shape of one of the results."""
        return x.reshape(*self.symbols.read_shape([*list_tensors(self.source)][result]))

    def uses_result(self, number: int) -> bool:
        return any(user.args[1:] == (number,) or user.op == "output" for user in self.source.users)

    def get_axis(self, name: str = "dim") -> tuple[Tensor, int]:
        """Return the first argument and an axis of it. A tensor of rank 0 counts as a vector."""
        x = self[0] if self[0].rank else self[0].reshape(1)
        return x, x.normalize_axis(self[name])

    def get_list(self, name: str, length: int) -> list[Any]:
        """Return a list with an entry for each of some axes. One number stands for all of them."""
        given = self[name] if isinstance(self[name], list | tuple) else [self[name]]
        return [*given] * (length if len(given) == 1 else 1)

    def require_numbers(self, *names: str) -> None:
        """Ask for a compile for each value of the symbols in some arguments, such as strides."""
        for name in names:
            if name in self.arguments and sizes.is_symbolic(*(given := self.get_list(name, 1))):
                raise sizes.refuse(f"its {name} varies", *given)

    def make(self, value: Any, dtype: DType | None = None) -> Tensor:
        """Return a tensor, a size or a number as a tensor of a type, by default that of the result."""
        dtype = dtype or self.dtype
        if sizes.is_symbolic(value):
            value = self.builder.list_sizes(value)
        if isinstance(value, Tensor):
            return value.to(dtype)
        return self.builder.constant(bool(value) if dtype is i1 else value, dtype)

    def promote(self, *operands: Any) -> list[Tensor]:
        """Return operands in the type of the result's arithmetic.

        That is f32 for a result of 16 bits if a scalar needs it, since PyTorch does not round those.
        """
        dtype = self.dtype
        if dtype.is_narrow_float and not all(_is_exact_in(x, dtype) for x in operands):
            dtype = f32
        return [self.make(x, dtype) for x in operands]

    def widen_unless_fused(self, x: Tensor) -> Tensor:
        """Widen a tensor to f32 only if the steps after it would each be rounded.

        A 16-bit type selects a chip's fast instructions, so it is worth keeping.
        """
        return widen_to_f32(x) if self.feeds_discontinuity or x.data is not None else x

    def find_common_type(self, *names: str) -> DType:
        """Return the type to which PyTorch promotes some arguments."""
        common = _prims_common
        kind = common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        examples = (example_of(self.sources[name]) for name in names)
        return dtype_for(common.elementwise_dtypes(*examples, type_promotion_kind=kind)[1])


def _is_exact_in(x: Any, dtype: DType) -> bool:
    """Tell whether an operand loses nothing in a narrow type that PyTorch would have kept."""
    if isinstance(x, Tensor):
        return x.dtype is dtype or x.rank > 0
    if sizes.is_symbolic(x):
        return False
    with np.errstate(all="ignore"):
        return float(np.asarray(float(x)).astype(dtype.numpy)) == x


Function = TypeVar("Function", bound=Callable[..., Any])
Importer = Callable[[Node], Any]
IMPORTERS: dict[str, Importer] = {}
"""The keys are names such as `aten::add.Tensor`, `aten::relu` and `prims::iota`."""


def imports(names: str) -> Callable[[Importer], Importer]:
    """Register the decorated function for some overloads. A name with no namespace is ATen's."""

    def register(importer: Importer) -> Importer:
        IMPORTERS.update({x if "::" in x else f"aten::{x}": importer for x in names.split()})
        return importer

    return register


DECOMPOSITIONS: dict[torch._ops.OpOverload, Callable[..., Any]] = {}
"""Tracing replaces these operators by others. A function that returns NotImplemented keeps its own."""


def find_overloads(names: str) -> list[torch._ops.OpOverload]:
    pairs = (x.partition(".")[::2] for x in names.split())
    return [
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, overload in pairs
    ]


def decomposes(names: str) -> Callable[[Function], Function]:
    """Register a function on PyTorch's tensors for some overloads of ATen. It must change no tensor."""

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(find_overloads(names), function))
        return function

    return register


def key_of(target: Any) -> str:
    """Return the name under which an operator's importer is registered, if it has one."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return target.name() if isinstance(target, torch._ops.OpOverload) else ""

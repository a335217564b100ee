"""A program describes its inputs and outputs to its users with these records."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mixr.algebra import sizes
from mixr.runtime.input_shapes import format_size
from mixr.runtime.plan import TensorSpec


@dataclass(frozen=True)
class TensorInfo:
    """An open length or stride is text, such as "past + length". What is not known yet is None."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    strides: tuple[int | str, ...] | None = None

    @staticmethod
    def of(tensor: TensorSpec) -> "TensorInfo":
        shape, strides = (tuple(map(describe_size, x)) for x in (tensor.shape, tensor.strides))
        return TensorInfo(tensor.name, tensor.dtype.numpy, shape, strides)


def describe_size(size: int) -> int | str:
    return format_size(size) if sizes.is_symbolic(size) else size

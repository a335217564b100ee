"""Find what a tensor is computed from. That decides whether a compile for each of its values could serve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.iota import PositionOp

if TYPE_CHECKING:
    from mixr.frontend.builder.tensors import Tensor

MAX_SHAPE_INPUT_ELEMENTS = 64
"""An input this small may be a constant, in a program that is compiled for each of its values."""


@dataclass(frozen=True)
class Origin:
    inputs: dict[str, int]
    """The tensor depends on these inputs. Each has its count of elements."""
    lengths: tuple[int, ...]
    """It also depends on these symbolic sizes."""
    is_controlled: bool
    """It comes through a branch or a loop."""
    is_computed: bool
    """It comes through floats or a reduction."""

    @property
    def is_small(self) -> bool:
        """This says whether the values of some small inputs would make it a constant."""
        fits = (sizes.is_at_most(n, MAX_SHAPE_INPUT_ELEMENTS) for n in self.inputs.values())
        return bool(self.inputs) and all(fits) and not self.is_controlled

    @property
    def is_given(self) -> bool:
        """This says whether a caller gives it nearly as it is, as a shape or a flag."""
        return self.is_small and not self.is_computed


def find_origin(tensor: Tensor) -> Origin:
    builder, ops = tensor.builder, list[mx.TensorOp]()
    seen, pending = set[SSAValue](), [builder.value_of(tensor)]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if isinstance(op := value.owner, mx.TensorOp):
                ops.append(op)
                pending += op.operands
    ends = seen - {op.result for op in ops} - builder.weights.keys()
    inputs = {name: shaped(x).count for x, name in builder.input_names.items() if x in ends}
    lengths = [n for op in ops for n in op.type.shape]
    lengths += [op.extreme for op in ops if isinstance(op, PositionOp)]
    is_reduced = any(isinstance(op, mx.ReduceOp) and op.num_reduced != 1 for op in ops)
    return Origin(
        inputs,
        tuple(filter(sizes.is_symbolic, lengths)),
        is_controlled=len(inputs) < len(ends),
        is_computed=is_reduced or any(shaped(x).dtype.is_float for x in ends),
    )

"""How much one kernel would hold if it computed a value.

Work on a kernel, here and in LLVM, grows faster than its size. With each kernel bounded, a compile
grows in step with the graph. Real models stay far below all of these but the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx

MAX_DEPTH = 100
"""The longest chain of ops. It also bounds recursion."""
REDUCTION_DEPTH = 15
"""A reduction counts as this many ops, since each doubles the work of expanding those before it."""
MAX_RESHAPES = 8
"""In one chain. Each can multiply the terms of an index by its rank."""
MAX_ELEMENTS = 400
MAX_BUFFERS = 100
"""A GPU kernel takes about 500 arguments."""
MAX_FORKS = 32
"""In one epilogue. Each may become a store."""


@dataclass(frozen=True)
class Size:
    depth: int
    reshapes: int
    elements: tuple[int, ...]
    """A hash for each value, and for each chain of views through which it is seen."""
    buffers: tuple[SSAValue, ...]

    @staticmethod
    def loaded(value: SSAValue) -> "Size":
        return Size(0, 0, (id(value),), (value,))

    @staticmethod
    def of(op: mx.TensorOp, operands: Sequence["Size"]) -> "Size":
        reduces = isinstance(op, mx.ReduceOp | mx.SoftmaxOp)
        depth = max((x.depth for x in operands), default=0) + (REDUCTION_DEPTH if reduces else 1)
        reshapes = max((x.reshapes for x in operands), default=0) + _regroups(op)
        elements = {each for x in operands for each in x.elements}
        if not isinstance(op, mx.ElementwiseOp):
            elements = {hash((each, id(op))) for each in elements}
        buffers = tuple({value: None for x in operands for value in x.buffers})
        return Size(depth, reshapes, (*elements, id(op)), buffers)

    def exceeds(self, share: int = 1) -> bool:
        """Whether it is too much for a kernel, or for one of that many parts of it."""
        is_long = self.depth > MAX_DEPTH or self.reshapes > MAX_RESHAPES
        return (
            is_long or share * len(self.elements) > MAX_ELEMENTS or len(self.buffers) > MAX_BUFFERS
        )


def _regroups(op: mx.TensorOp) -> bool:
    if not isinstance(op, mx.ReshapeOp):
        return isinstance(op, mx.ReindexOp)
    return [n for n in op.source.shape if n != 1] != [n for n in op.type.shape if n != 1]

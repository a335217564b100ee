"""Measure how much one kernel would hold if it computed a value.

Work on a kernel, here and in LLVM, grows faster than its size. With each kernel bounded, a compile
grows in step with the graph. Real models stay far below all of these but the depth.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mixr.algebra.kernel_spec import MAX_BUFFERS
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.elementary import FunctionOp
from mixr.dialects.migraphx.traits import CorrectlyRounded

MAX_DEPTH = 100
"""A kernel holds no longer chain of ops. This also bounds recursion."""
REDUCTION_DEPTH = 15
"""A reduction counts as this many ops, since each doubles the work of expanding those before it."""
MAX_RESHAPES = 8
"""One chain holds no more reshapes, since each can multiply the terms of an index by its rank."""
MAX_ELEMENTS = 400
MAX_FUNCTIONS = 10
"""A kernel holds no more functions at full precision, such as tanh. Each expands to dozens of ops."""
MAX_FORKS = 32
"""One epilogue holds no more uses of shared values, since each may become a store."""
MAX_CONCAT_ELEMENTS = 40
"""A kernel reads through a concat of no more values, since each element computes every part."""


@dataclass(frozen=True)
class Complexity:
    depth: int
    reshapes: int
    elements: tuple[int, ...]
    """There is a hash for each value, and for each chain of views through which it is seen."""
    buffers: tuple[SSAValue, ...]
    functions: tuple[int, ...] = ()
    """These are the hashes of those elements that are functions at full precision."""

    @staticmethod
    def of_load(value: SSAValue) -> "Complexity":
        return Complexity(0, 0, (id(value),), (value,))

    @staticmethod
    def of_op(op: mx.TensorOp, operands: Sequence["Complexity"]) -> "Complexity":
        reduces = isinstance(op, mx.ReduceOp | mx.SoftmaxOp)
        depth = max((x.depth for x in operands), default=0) + (REDUCTION_DEPTH if reduces else 1)
        reshapes = max((x.reshapes for x in operands), default=0)
        if _regroups(op):
            reshapes += 1
        elements = _merge_hashes(op, (x.elements for x in operands))
        functions = _merge_hashes(op, (x.functions for x in operands))
        is_function = isinstance(op, FunctionOp) and not op.has_trait(CorrectlyRounded)
        if is_function and op.type.dtype.bits >= 32:
            functions.add(id(op))
        buffers = tuple({value: None for x in operands for value in x.buffers})
        return Complexity(depth, reshapes, (*elements, id(op)), buffers, tuple(functions))

    @property
    def is_heavy(self) -> bool:
        """This says whether it takes over half of what a kernel may hold."""
        return 2 * self.depth > MAX_DEPTH or self.is_excessive(2)

    def is_excessive(self, share: int = 1) -> bool:
        """Tell whether it is too much for a kernel, or for one of that many parts of it."""
        is_long = self.depth > MAX_DEPTH or self.reshapes > MAX_RESHAPES
        is_wide = share * len(self.elements) > MAX_ELEMENTS or len(self.buffers) > MAX_BUFFERS
        return is_long or is_wide or share * len(self.functions) > MAX_FUNCTIONS


def _merge_hashes(op: mx.TensorOp, parts: Iterable[tuple[int, ...]]) -> set[int]:
    """An elementwise op shares its operands' elements. Any other sees them at positions of its own."""
    hashes = {each for part in parts for each in part}
    return hashes if isinstance(op, mx.ElementwiseOp) else {hash((each, id(op))) for each in hashes}


def _regroups(op: mx.TensorOp) -> bool:
    if not isinstance(op, mx.ReshapeOp):
        return isinstance(op, mx.ReindexOp)
    return [n for n in op.source.shape if n != 1] != [n for n in op.type.shape if n != 1]

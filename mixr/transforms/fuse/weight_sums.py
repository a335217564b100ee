"""Find the kernels that only sum quantized weights, as a zero point's correction does.

Such a kernel runs once, as the program is loaded. Its result is a constant of the other kernels.
"""

from collections.abc import Collection, Iterable

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.algebra.kernel_spec import KernelSpec, list_read_buffers
from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dtypes import i32
from mixr.transforms.fuse.buffers import Buffer

_SUMS = mx.ReduceSumOp | mx.QuantConvolutionOp
_STEPS = mx.ElementwiseOp | mx.TransposeOp | mx.ReshapeOp | mx.AnyBroadcastOp | mx.LiteralOp | _SUMS


def find_weight_sums(
    function: FuncOp, specs: Iterable[KernelSpec], results: Collection[Buffer]
) -> set[Buffer]:
    """Return the buffers that such kernels fill."""
    weights = set[SSAValue](function.args[len(signature.input_names(function)) :])
    constants, sums = set(weights), set[SSAValue]()
    for op in function.body.ops:
        if isinstance(op, _STEPS) and constants.issuperset(op.operands) and not op.type.is_symbolic:
            constants.add(op.result)
            is_summed = isinstance(op, _SUMS) or not sums.isdisjoint(op.operands)
            if is_summed and op.type.dtype is i32:
                sums.add(op.result)
    found: set[Buffer] = set()
    for spec in specs if sums and weights else ():
        written = [store.buffer for store in spec.stores]
        if not all(type(x) is Buffer and x.value in sums and x not in results for x in written):
            continue
        if all(x.data is not None or x.value in weights for x in list_read_buffers(spec)):
            found.update(written)
    return found

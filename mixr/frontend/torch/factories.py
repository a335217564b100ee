"""These importers handle the operators that make tensors from numbers. An empty one is zeros."""

from mixr.algebra import sizes
from mixr.dtypes import f64, i64
from mixr.frontend.builder.tensors import Tensor, arange
from mixr.frontend.torch.nodes import Node, imports


@imports("full full_like new_full scalar_tensor fill.Scalar fill.Tensor prims::fill")
@imports("zeros zeros_like new_zeros zero ones ones_like new_ones")
@imports("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _fill(node: Node) -> Tensor:
    value = node.get("fill_value", node.get("value", node.get("s", int("ones" in node.name))))
    return node.make(value).broadcast(node.shape)


@imports("arange arange.start arange.start_step prims::iota")
def _count(node: Node) -> Tensor:
    (count,), start, step = node.shape, node.get("start", 0), node.get("step", 1)
    if sizes.is_symbolic(count):
        steps = node.builder.iota([count], 0, i64)
    else:
        steps = node.builder.constant(arange(count), i64)
    is_whole = all(sizes.is_symbolic(n) or isinstance(n, int) for n in (start, step))
    dtype = f64 if node.dtype.is_float and not is_whole else i64
    steps = steps.to(dtype) if step == 1 else steps.to(dtype) * node.make(step, dtype)
    return steps if start == 0 else steps + node.make(start, dtype)

"""Read what tracing recorded of a node of an FX graph: its example value, its type and its origin."""

import os
import re
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DTYPES, DType, i1
from mixr.support.errors import Error

TORCH_TYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.numpy_name.removesuffix("_"))
    for name, dtype in DTYPES.items()
    if (dtype.bits >= 8 or dtype is i1) and not name.startswith("si")
}
_MIXR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def dtype_for(dtype: torch.dtype) -> DType:
    if dtype not in _MIXR_TYPES:
        raise Error(f"the type {dtype} is not supported")
    return _MIXR_TYPES[dtype]


def example_of(node: Any) -> Any:
    """Return a node's fake tensor, symbolic number or list of those. A plain value stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def list_tensors(node: fx.Node) -> Iterator[torch.Tensor]:
    """Yield the fake tensors that a node gives."""
    example = example_of(node)
    leaves = tree_leaves(example) if isinstance(example, list | tuple | dict) else [example]
    return (x for x in leaves if isinstance(x, torch.Tensor))


def list_outputs(graph: fx.Graph) -> list[Any]:
    """Return what a flat graph gives: nodes, and plain values."""
    return list(cast(Any, graph.output_node().args[0]))


def copy_to_host(tensor: torch.Tensor) -> Array:
    """Return a copy of a real tensor's elements, which lie in the same order if they are dense."""
    with _disable_current_modes():
        copy = tensor.detach().to("cpu", copy=True)
        bits = copy.view(getattr(torch, f"int{8 * copy.element_size()}")).numpy()
    return bits.view(dtype_for(tensor.dtype).numpy)


def name_operator(node: fx.Node) -> str:
    """Return the name of a node's operator, such as `aten.add.Tensor`.

    Tracing wraps an operator that has side effects in another. That wrapper is not the one to name.
    """
    wrapped = (x for x in node.args if isinstance(x, torch._ops.OpOverload))
    target = next(wrapped, node.target)
    return str(target if hasattr(target, "_schema") else getattr(target, "__name__", target))


def find_module_path(node: fx.Node) -> str:
    """Return the path of the innermost module that a node is from, such as `layers.0.mlp`."""
    stack = [*node.meta.get("nn_module_stack", {}).values()]
    path = re.sub(r"\._modules\b|^L\['\w+'\]", "", stack[-1][0]) if stack else ""
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".")


def describe_place(node: fx.Node) -> str:
    """Return a node's line in the user's source, its module and its operator.

    An example is `model.py:12: layers.0.mlp (gelu)`. The operator is the one before any decomposition.
    """
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    source = node.meta.get("original_aten")
    source = source if isinstance(source, torch._ops.OpOverload) else name_operator(node)
    operator, path = re.sub(r"^aten\.|\.default$", "", str(source)), find_module_path(node)
    title = f"{path} ({operator})" if path else operator
    return f"{':'.join(own[-1])}: {title}" if own else title

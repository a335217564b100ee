"""Give a result the strides of eager PyTorch where tracing would infer others.

Tracing takes strides from decompositions that are written in Python, and not from the real kernels.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

Layout = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""Given a traced result and the tensors among the operands, this returns one that lies as eager's does."""

_is_inside = ContextVar("is_inside", default=False)


def _follow_operands(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    return torch.eq(operands[0], operands[-1])


def _follow_images_on_cpu(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    if result.device.type != "cpu":
        return result
    return torch.empty_like(result, memory_format=suggest_memory_format(operands[0]))


LAYOUTS: dict[str, Layout] = {
    "copysign.Tensor div.Tensor_mode floor_divide heaviside logaddexp logaddexp2 "
    "logical_and logical_or logical_xor": _follow_operands,
    "channel_shuffle max_unpool2d reflection_pad3d replication_pad3d _native_batch_norm_legit_no_training "
    "_batch_norm_with_update_functional _batch_norm_no_update "
    "_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats": _follow_images_on_cpu,
    "nll_loss2d_forward": lambda result, _: result.contiguous(),
}


def keep_layout(
    op: OpOverload, layout: Layout, decompose: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Return a decomposition that follows `decompose`, or else the operator itself, by a change of layout."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        if decompose:
            results = decompose(*args, **kwargs)
        elif _is_inside.get():
            return NotImplemented
        else:
            token = _is_inside.set(True)
            try:
                results = op(*args, **kwargs)
            finally:
                _is_inside.reset(token)
        operands = [x for x in args if isinstance(x, Tensor)]
        if isinstance(results, Tensor):
            return _lay_out(results, layout(results, operands))
        return _lay_out(results[0], layout(results[0], operands)), *results[1:]

    return trace


def _lay_out(x: Tensor, model: Tensor) -> Tensor:
    axes = zip(x.shape, x.stride(), model.stride())
    if all(statically_known_true(n <= 1) or statically_known_true(a == b) for n, a, b in axes):
        return x
    return torch.ops.aten.copy(x.new_empty_strided(x.shape, model.stride()), x)

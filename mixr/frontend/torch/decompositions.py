"""Tell PyTorch's tracers which operators to decompose: those that mixr has no importer for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch._decomp
from torch._export.utils import _special_op_to_preserve_cia
from torch._ops import OpOverload
from torch.export.exported_program import _override_composite_implicit_decomp

from mixr.frontend.torch.images import RESIZES
from mixr.frontend.torch.layouts import LAYOUTS, keep_layout
from mixr.frontend.torch.nodes import DECOMPOSITIONS, IMPORTERS, find_overloads, key_of

COMPOSITES = (
    "scaled_dot_product_attention linear matmul rms_norm adaptive_avg_pool2d adaptive_avg_pool3d "
    "max_pool1d"
)
"""PyTorch expands these before any table is asked. Kept whole, they reach the kernels that ONNX's do."""
WRITE_IN_PLACE = "complex", "polar"
"""PyTorch's decompositions of these change a tensor, which a functional graph must not."""


@cache
def list_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Return mixr's and PyTorch's decompositions. A random operator has none, so it draws as in eager."""
    table = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    table = {op: function for op, function in table.items() if _may_decompose(op)} | DECOMPOSITIONS
    for names, layout in LAYOUTS.items():
        table |= {op: keep_layout(op, layout, table.get(op)) for op in find_overloads(names)}
    return table


def _may_decompose(op: Any) -> bool:
    if not isinstance(op, OpOverload) or key_of(op) in IMPORTERS or op.namespace != "aten":
        return False
    if op._opname in WRITE_IN_PLACE:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not is_random and not op._schema.is_mutable and "fft" not in op.name()


def list_whole_operators() -> list[OpOverload]:
    aten, resizes = torch.ops.aten, RESIZES.split()
    whole = [getattr(aten, name).default for name in (*COMPOSITES.split(), *resizes)]
    whole += [getattr(aten, name).vec for name in resizes]
    return [op for op in whole if op._can_decompose()]


def keep_composites_whole() -> AbstractContextManager[None]:
    """Keep tracing from expanding attention, resizes, norms and linear layers, inside the block."""
    kept = dict.fromkeys(list_whole_operators(), _special_op_to_preserve_cia)
    return _override_composite_implicit_decomp(kept | {torch.ops.aten.dropout.default: _drop_out})


def _drop_out(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Return the input itself if nothing is dropped, as eager does. Tracing would copy it."""
    return torch.native_dropout(x, p, train)[0] if train and p != 0 else x

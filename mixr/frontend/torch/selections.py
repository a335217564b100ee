"""Decompose the operators whose lengths depend on data, such as `nonzero` and `unique`.

Kernels compute a result of the greatest length, and how much of it counts. The host reads that number,
as it does in eager, and later kernels take it as a symbolic size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mixr.frontend.torch.nodes import decomposes

KEY_BITS = 62


def _read_count(counts: Tensor) -> Any:
    """Return a sum as a size. It has no upper bound here, which could clash with the one of Dynamo's."""
    total = counts.sum().item() if counts.numel() else 0
    torch._check(total >= 0)
    return total


def _take_first(x: Tensor, count: Any) -> Tensor:
    return x.index_select(0, torch.arange(count, device=x.device))


def _has_known_shape(*tensors: Tensor) -> bool:
    return not free_unbacked_symbols(tensors)


@decomposes("nonzero")
def _list_nonzero(x: Tensor) -> Tensor:
    if not _has_known_shape(x):
        return NotImplemented
    count = _read_count(x != 0)
    rows = _take_first(torch.nonzero_static(x, size=x.numel()), count)
    return torch.ops.aten.copy(rows.new_empty_strided(rows.shape, (1, count)), rows)


@decomposes("masked_select")
def _select_by_mask(x: Tensor, mask: Tensor) -> Tensor:
    if not _has_known_shape(x, mask):
        return NotImplemented
    x, mask = (each.reshape(-1) for each in torch.broadcast_tensors(x, mask))
    return x[_take_first(torch.nonzero_static(mask, size=mask.numel())[:, 0], _read_count(mask))]


@decomposes("repeat_interleave.Tensor")
def _repeat_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is not None:
        return NotImplemented
    return torch.ops.aten.repeat_interleave.Tensor(repeats, output_size=_read_count(repeats))


@decomposes("index.Tensor")
def _index_by_masks(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    is_mask = [each is not None and each.element_size() == 1 for each in indices]
    if not any(is_mask) or any(each is not None and each.dim() == 0 for each in indices):
        return NotImplemented
    plain = list[Tensor | None]()
    for each, selects in zip(indices, is_mask):
        plain += each.nonzero().unbind(1) if each is not None and selects else [each]
    return torch.ops.aten.index(x, plain)


def _mark_changes(rows: Tensor) -> Tensor:
    """Tell whether each element differs from the one in the row before. Those of the first row do."""
    at = torch.arange(rows.shape[0], device=rows.device)
    return (rows != rows.index_select(0, (at - 1).clamp(min=0))) | (at == 0)[:, None]


def _sort_rows(rows: Tensor) -> Tensor:
    """Return the lexicographic order. Each round packs the ranks in several columns into one key."""
    while rows.shape[1] > 1:
        ordered, order = rows.sort(dim=0)
        ranks = order.scatter(0, order, _mark_changes(ordered).cumsum(0) - 1)
        bits = int(rows.shape[0]).bit_length()
        packed = min(KEY_BITS // bits, rows.shape[1])
        padded = torch.constant_pad_nd(ranks, [0, -rows.shape[1] % packed])
        fields = padded.unflatten(1, (-1, packed))
        rows = (fields << bits * torch.arange(packed - 1, -1, -1, device=rows.device)).sum(2)
    return rows[:, 0].argsort(stable=True)


def _merge_equal(x: Tensor, dim: int | None, sorts: bool, *wanted: bool) -> Any:
    """Return the distinct slices, and if they are `wanted`, each slice's kind and their counts."""
    if not _has_known_shape(x):
        return NotImplemented
    slices = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    nothing = x.new_empty(0, dtype=torch.int64)
    if (length := slices.shape[0]) == 0:
        inverse = nothing.new_empty(x.shape if wanted[0] and dim is None else 0)
        return (slices if dim is None else x).clone(), inverse, nothing
    order = _sort_rows(slices.reshape(length, -1)) if sorts else None
    slices = slices if order is None else slices.index_select(0, order)
    is_first = _mark_changes(slices.reshape(length, -1)).any(1)
    starts = torch.nonzero_static(is_first, size=length + 1, fill_value=length)[:, 0]
    kinds = is_first.cumsum(0) - 1
    kinds = kinds if order is None else kinds.scatter(0, order, kinds)
    count, has_all = _read_count(is_first), dim is not None and x.device.type == "cpu"
    firsts = _take_first(starts, count)
    # PyTorch keeps each slice together on a CPU, and gives a contiguous result on a GPU.
    if dim is None or x.device.type == "cpu":
        distinct = slices.index_select(0, firsts).movedim(0, dim or 0)
    else:
        distinct = slices.movedim(0, dim).index_select(dim, firsts)
    return (
        distinct,
        (kinds.view(x.shape) if dim is None else kinds) if wanted[0] or has_all else nothing,
        _take_first(starts.diff(), count) if wanted[1] or has_all else nothing.clone(),
    )


@decomposes("_unique2")
def _find_unique(x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _merge_equal(x, None, True, inverse, counts)


@decomposes("unique_dim")
def _find_unique_slices(
    x: Tensor, dim: int, _: bool = True, inverse: bool = False, counts: bool = False
) -> Any:
    return _merge_equal(x, dim, True, inverse, counts)


@decomposes("unique_consecutive")
def _merge_runs(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _merge_equal(x, dim, False, inverse, counts)

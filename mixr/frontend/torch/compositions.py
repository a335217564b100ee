"""These operators are composed of others as a graph is traced. PyTorch has no fit decomposition of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import get_computation_dtype

from mixr.frontend.torch.nodes import decomposes

aten = torch.ops.aten


def _widen(x: Tensor) -> Tensor:
    return x.to(get_computation_dtype(x.dtype))


@decomposes("addbmm")
def _add_products(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("_trilinear")
def _multiply_three(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    *new_axes, summed = settings[:4]
    axes = range(a.dim() + len(new_axes[0]))
    own = ([axis for axis in axes if axis not in absent] for absent in new_axes)
    operands = [each for pair in zip(map(_widen, (a, b, c)), own) for each in pair]
    result = torch.einsum(*operands, [axis for axis in axes if axis not in summed])
    return result.to(a.dtype).contiguous()


@decomposes("max_pool1d")
def _pool_rows(x: Tensor, *settings: Any) -> Tensor:
    """On a CPU, eager has a kernel of its own for this, whose result is row-major."""
    maxima, _ = aten.max_pool1d_with_indices(x, *settings)
    return maxima.contiguous() if x.device.type == "cpu" else maxima


@decomposes("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return aten.copy(torch.empty_like(x), flat.view(x.shape))


@decomposes("diagonal_scatter")
def _replace_diagonal(
    x: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    if new.numel() == 0:
        return x.clone()
    moved = x.movedim([dim1, dim2], [-2, -1])
    rows, columns = (torch.arange(n, device=x.device) for n in moved.shape[-2:])
    at = (rows + min(offset, 0)).clamp(0, new.shape[-1] - 1)
    is_replaced = columns - rows[:, None] == offset
    result = torch.where(is_replaced, new.to(x.dtype).index_select(-1, at)[..., None], moved)
    return aten.copy(x, result.movedim([-2, -1], [dim1, dim2]))


@decomposes("embedding_renorm")
def _limit_norms(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = _widen(weight[indices.reshape(-1)])
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    scaled = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight.index_put([indices.reshape(-1)], scaled.to(weight.dtype))


@decomposes("rrelu_with_noise_functional")
def _leak_evenly(
    x: Tensor, noise: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False, *_: Any
) -> Any:
    return NotImplemented if training else (aten.leaky_relu(x, (low + high) / 2), noise.clone())


@decomposes("_histogramdd_bin_edges")
def _find_edges(x: Tensor, bins: Sequence[int], **settings: Any) -> list[Tensor]:
    edges, given = list[Tensor](), settings.get("range")
    for i, (column, count) in enumerate(zip(x.unbind(-1), bins)):
        if given or x.numel() == 0:
            ends = given[2 * i : 2 * i + 2] if given else (0, 1)
            low, high = (torch.full([], end, dtype=torch.float64) for end in ends)
        else:
            low, high = column.amin().double(), column.amax().double()
        margin = (low == high) / 2
        edges.append(torch.linspace(low - margin, high + margin, count + 1, dtype=x.dtype))
    return edges


@decomposes("_histogramdd_from_bin_tensors")
def _count_between_edges(x: Tensor, edges: Sequence[Tensor], **settings: Any) -> Tensor:
    """The last bin of each axis includes its upper edge."""
    points, shape = x.reshape(math.prod(x.shape[:-1]), len(edges)), [len(e) - 1 for e in edges]
    weights = settings.get("weight")
    weights = x.new_ones(points.shape[0]) if weights is None else weights.reshape(-1)
    cells, volumes = x.new_zeros([], dtype=torch.int64), x.new_ones([])
    for column, bounds, count in zip(points.unbind(1), edges, shape):
        at = torch.searchsorted(bounds, column, right=True) - 1
        cells, volumes = cells * count + at.clamp(0, count - 1), volumes[..., None] * bounds.diff()
        weights = torch.where((column >= bounds[0]) & (column <= bounds[-1]), weights, 0)
    counts = x.new_zeros(math.prod(shape)).index_add(0, cells, weights).view(shape)
    return counts / counts.sum() / volumes if settings.get("density") else counts


@decomposes("_histogramdd_from_bin_cts")
def _count_in_cells(x: Tensor, bins: Sequence[int], **settings: Any) -> Tensor:
    return _count_between_edges(x, _find_edges(x, bins, **settings), **settings)


@decomposes("histogram.bin_ct histogram.bins_tensor")
def _count_in_bins(x: Tensor, bins: Tensor | int = 100, **settings: Any) -> tuple[Tensor, Tensor]:
    x = x.reshape(x.numel(), 1)
    edges = [bins.clone()] if isinstance(bins, Tensor) else _find_edges(x, [bins], **settings)
    return _count_between_edges(x, edges, **settings), edges[0]

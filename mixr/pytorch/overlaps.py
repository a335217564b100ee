"""Notice a call whose arguments overlap otherwise than when it was traced, if the graph updates one.

Dynamo has no guard for this, and kernels would read what they have already overwritten.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mixr.pytorch.partition import make_picker

Function = Callable[..., Any]


def divert_overlaps(
    compiled: Function,
    fallback: Function,
    traced: Sequence[Any],
    updated: Collection[int],
    has_merged: bool,
) -> Function:
    """Return a function that calls `fallback` if an `updated` argument overlaps another in a new way.

    If tracing `has_merged` views of one storage into one input, they must also stay where they were.
    Weights and static tensors are left out, so that a decoder's step pays nothing for its caches.
    """
    watched = [i for i, x in enumerate(traced) if _is_argument(x)]
    if len(watched) < 2 or not any(i in updated for i in watched):
        return compiled
    pairs = [(i, j) for i, j in combinations(watched, 2) if i in updated or j in updated]
    places = {(i, j): _relate_views(traced[i], traced[j]) for i, j in pairs}
    merged = [pair for pair in pairs if has_merged and places[pair]]
    distances = {
        (i, j): traced[i].data_ptr() - traced[j].data_ptr() for i, j in pairs if places[i, j]
    }
    pick = make_picker(watched)

    def is_new_overlap(inputs: Sequence[Any], i: int, j: int) -> bool:
        """Views that interleave as they did when traced are known to have no element in common."""
        a, b = inputs[i], inputs[j]
        return _may_overlap(a, b) and a.data_ptr() - b.data_ptr() != distances.get((i, j))

    def call(*inputs: Any) -> Any:
        if merged and any(_relate_views(inputs[i], inputs[j]) != places[i, j] for i, j in merged):
            return fallback(*inputs)
        storages = {*map(UntypedStorage.data_ptr, map(Tensor.untyped_storage, pick(inputs)))}
        if len(storages) < len(watched) and any(is_new_overlap(inputs, *pair) for pair in pairs):
            return fallback(*inputs)
        return compiled(*inputs)

    return call


def _relate_views(a: Tensor, b: Tensor) -> Hashable | None:
    """Return where two tensors lie in their storage, or None if each has its own."""
    storage = a.untyped_storage()
    if not storage.nbytes() or storage.data_ptr() != b.untyped_storage().data_ptr():
        return None
    return storage.nbytes(), a.storage_offset(), b.storage_offset()


def _is_argument(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout == torch.strided
    return is_plain and not hasattr(x, "_dynamo_static_input_type")


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < _find_end(b) and b.data_ptr() < _find_end(a)


def _find_end(x: Tensor) -> int:
    span = 1 + sum(stride * (n - 1) for n, stride in zip(x.shape, x.stride()))
    return x.data_ptr() + span * x.element_size() if x.numel() else 0

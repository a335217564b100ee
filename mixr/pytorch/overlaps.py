"""Notice a call whose arguments overlap otherwise than when it was traced, if the graph updates one.

Dynamo has no guard for this, and kernels would read what they have already overwritten.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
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

    def has_new_overlap(inputs: Sequence[Any]) -> bool:
        """Views that interleave as they did when traced are known to have no element in common."""
        return any(
            inputs[i].data_ptr() - inputs[j].data_ptr() != distances.get((i, j))
            for i, j in _list_overlaps(inputs, watched)
            if (i, j) in places
        )

    def call(*inputs: Any) -> Any:
        if merged and any(_relate_views(inputs[i], inputs[j]) != places[i, j] for i, j in merged):
            return fallback(*inputs)
        storages = {*map(UntypedStorage.data_ptr, map(Tensor.untyped_storage, pick(inputs)))}
        if len(storages) < len(watched) and has_new_overlap(inputs):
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


def _list_overlaps(inputs: Sequence[Any], positions: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of positions, the lower first, whose tensors span some of the same memory."""
    begun: list[tuple[int, int]] = []
    for start, i in sorted((inputs[i].data_ptr(), i) for i in positions if inputs[i].numel()):
        begun = [(end, j) for end, j in begun if end > start]
        yield from ((min(i, j), max(i, j)) for _, j in begun)
        begun.append((_find_end(inputs[i]), i))


def _find_end(x: Tensor) -> int:
    span = 1 + sum(stride * (n - 1) for n, stride in zip(x.shape, x.stride()))
    return x.data_ptr() + span * x.element_size()

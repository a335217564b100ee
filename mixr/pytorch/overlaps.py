"""Notice a call whose arguments overlap, if the graph updates one and was traced for separate ones.

Dynamo has no guard for this, and kernels would read what they have already overwritten.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mixr.pytorch.partition import make_picker

Function = Callable[..., Any]


def divert_overlaps(
    compiled: Function, fallback: Function, traced: Sequence[Any], updated: Collection[int]
) -> Function:
    """Return a function that calls `fallback` if an `updated` argument newly overlaps another.

    Weights and static tensors are left out, so that a decoder's step pays nothing for its caches.
    """
    watched = [i for i, x in enumerate(traced) if _is_argument(x)]
    if len(watched) < 2 or not any(i in updated for i in watched):
        return compiled
    storages, pick = {i: _find_storage(traced[i]) for i in watched}, make_picker(watched)

    def call(*inputs: Any) -> Any:
        if len({*map(UntypedStorage.data_ptr, map(Tensor.untyped_storage, pick(inputs)))}) < len(
            watched
        ):
            for i, j in combinations(watched, 2):
                is_new = storages[i] != storages[j] and (i in updated or j in updated)
                if is_new and _may_overlap(inputs[i], inputs[j]):
                    return fallback(*inputs)
        return compiled(*inputs)

    return call


def _is_argument(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout == torch.strided
    return is_plain and not hasattr(x, "_dynamo_static_input_type")


def _find_storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < _find_end(b) and b.data_ptr() < _find_end(a)


def _find_end(x: Tensor) -> int:
    span = 1 + sum(stride * (n - 1) for n, stride in zip(x.shape, x.stride()))
    return x.data_ptr() + span * x.element_size() if x.numel() else 0

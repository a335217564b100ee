"""Results that are kept while kernels are scheduled.

Their keys reach the IR, and through it a model's weights, so they must not outlive the pass.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_clearers: list[Callable[[], None]] = []


def cache_while_scheduling(function: Function) -> Function:
    cached = lru_cache(maxsize=256)(function)
    _clearers.append(cached.cache_clear)
    return cast(Function, cached)


def clear_caches() -> None:
    for clear in _clearers:
        clear()

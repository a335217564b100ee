"""The programs that are compiled from one source share their weights and their memory for calls."""

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from itertools import count
from numbers import Integral
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from mixr import targets
from mixr.runtime.arrays import Array, ResultPool
from mixr.runtime.plan import TensorSpec
from mixr.support import memory
from mixr.support.errors import Error
from mixr.targets.threads import MAX_THREADS

SAMPLED_BYTES = 4096
COMPARED_BYTES = 1 << 20
RESULT_BLOCKS = 4
"""Each result keeps this many blocks, since results of very different sizes do not share one."""

State = TypeVar("State")


class ArraySet:
    """The set knows flat arrays by their contents, for as long as something else refers to them."""

    def __init__(self) -> None:
        self._arrays = WeakValueDictionary[Hashable, Array]()

    def intern(self, array: Array) -> Array:
        """Return a known array with the same type and bytes, or else this one, which must not change."""
        data = array.view(np.uint8)
        sample = zlib.crc32(data[:: data.size // SAMPLED_BYTES | 1].tobytes())
        for attempt in count():
            known = self._arrays.setdefault((array.dtype.name, data.size, sample, attempt), array)
            if known is array or _have_equal_bytes(known.view(np.uint8), data):
                return known
        raise AssertionError("the attempts never end")


def _have_equal_bytes(a: Array, b: Array) -> bool:
    chunks = (slice(start, start + COMPARED_BYTES) for start in range(0, a.size, COMPARED_BYTES))
    return a.ctypes.data == b.ctypes.data or all(np.array_equal(a[x], b[x]) for x in chunks)


class Resources:
    """These are the weights, the blocks for results, and what each kind of device keeps."""

    def __init__(self, ordinal: int | None = None, threads: int | None = None) -> None:
        """The arguments are a user's `device=` and `threads=`."""
        for name, given, least in ("device", ordinal, 0), ("threads", threads, 1):
            is_valid = isinstance(given, Integral) and least <= int(given) <= MAX_THREADS
            if given is not None and (not is_valid or isinstance(given, bool)):
                raise Error(
                    f"{name} must be an integer from {least} to {MAX_THREADS}, not {given!r}"
                )
        self.ordinal, self.threads = (x if x is None else int(x) for x in (ordinal, threads))
        self.constants = ArraySet()
        self._result_blocks = defaultdict[int, deque[Array]](lambda: deque(maxlen=RESULT_BLOCKS))
        self._device_states: dict[Hashable, Any] = {}
        self._granted_bytes = 0

    def check_target(self, target: targets.Target) -> None:
        """Refuse a card for a program that runs on the CPU. Any program may be given `threads`."""
        if self.ordinal is not None and not isinstance(target, targets.Gpu):
            raise Error(f"device={self.ordinal} names a GPU, but the target is {target.name}")

    def get_device_state(self, device: Hashable, make: Callable[[], State]) -> State:
        """Return what a device keeps, which the first program on it makes."""
        if device in self._device_states:
            return self._device_states[device]
        return self._device_states.setdefault(device, make())

    def make_result_pool(self, number: int, tensor: TensorSpec) -> ResultPool:
        return ResultPool(tensor, self._result_blocks[number])

    def require_call_memory(self, size: int) -> None:
        """Refuse a call that needs too much more than the largest so far, whose memory it reuses."""
        if size > self._granted_bytes:
            memory.require(size - self._granted_bytes, "a call of this program")
            self._granted_bytes = size

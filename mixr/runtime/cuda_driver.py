"""The few calls of the CUDA driver that mixr makes. ctypes keeps the install free of NVIDIA packages."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from mixr.errors import Error

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
KILOHERTZ, MULTIPROCESSORS, MEMORY_KILOHERTZ, BUS_BITS, L2_BYTES = 13, 16, 36, 37, 38
CAPTURE_RELAXED = 2
PROGRAMMATIC_STREAM_SERIALIZATION = 6


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


def call(name: str, *arguments: Any) -> None:
    """Plain integers pass as C ints; wrap wider ones."""
    library = _library()
    assert library is not None
    if status := getattr(library, name)(*arguments):
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        raise Error(f"the CUDA driver failed in {name}: {(text.value or b'').decode()} ({status})")


def quietly(name: str, *arguments: Any) -> None:
    """After a kernel faults every call fails, and the first failure is the one to report."""
    with suppress(Error):
        call(name, *arguments)


def made(name: str, *arguments: Any, type: Any = c_void_p) -> Any:
    """What a call writes through its first parameter."""
    result = type()
    call(name, byref(result), *arguments)
    return result


@dataclass(frozen=True)
class Card:
    ordinal: int
    name: str
    capability: tuple[int, int]

    @property
    def bytes_per_second(self) -> float:
        """Its memory moves data on both edges of the clock."""
        kilohertz, bits = (_attribute(x, self.ordinal) for x in (MEMORY_KILOHERTZ, BUS_BITS))
        return 2e3 * kilohertz * bits / 8

    @property
    def multiprocessor_cycles_per_second(self) -> float:
        return 1e3 * _attribute(KILOHERTZ, self.ordinal) * _attribute(MULTIPROCESSORS, self.ordinal)

    @property
    def cache_bytes(self) -> int:
        return _attribute(L2_BYTES, self.ordinal)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes its primary context current, which PyTorch and CuPy use too.

        Allocating and loading are allowed inside, even while the thread captures a graph.
        """
        call("cuCtxPushCurrent_v2", _primary_context(self.ordinal))
        mode = c_int(CAPTURE_RELAXED)
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            made("cuCtxPopCurrent_v2")


def _attribute(which: int, ordinal: int) -> int:
    return made("cuDeviceGetAttribute", which, ordinal, type=c_int).value


@cache
def _primary_context(ordinal: int) -> c_void_p:
    return made("cuDevicePrimaryCtxRetain", ordinal)


def present_card() -> Card | None:
    """The card of the current context, or else the first."""
    if _library() is None or not made("cuDeviceGetCount", type=c_int).value:
        return None
    ordinal = made("cuCtxGetDevice", type=c_int).value if made("cuCtxGetCurrent") else 0
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), ordinal)
    major, minor = (_attribute(which, ordinal) for which in (CAPABILITY_MAJOR, CAPABILITY_MINOR))
    return Card(ordinal, name.value.decode(), (major, minor))


def allocate(size: int) -> int:
    return made("cuMemAlloc_v2", c_size_t(max(size, 1)), type=c_uint64).value


def load_module(ptx: bytes) -> c_void_p:
    error_log, error_log_size = 5, 6
    log = ctypes.create_string_buffer(4096)
    options = (c_int * 2)(error_log, error_log_size)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log))
    try:
        return made("cuModuleLoadDataEx", c_char_p(ptx), 2, options, values)
    except Error as fault:
        raise Error(f"{fault} {' '.join(log.value.decode().split())[:400]}") from None


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_int),
    )


def launch(
    function: c_void_p,
    blocks: int,
    threads: int,
    shared_bytes: int,
    stream: c_void_p,
    arguments: Any,
    early: bool,
) -> None:
    """With `early`, the kernel may start while the one before it in the stream still runs."""
    attribute = (c_uint64 * 9)(PROGRAMMATIC_STREAM_SERIALIZATION, 1)
    sizes = blocks, 1, 1, threads, 1, 1, shared_bytes
    config = _LaunchConfig(sizes, stream, ctypes.addressof(attribute), early)
    call("cuLaunchKernelEx", byref(config), function, arguments, None)


def captured(start: Callable[[], None], stream: c_void_p) -> c_void_p:
    """A graph, ready to replay, of all that `start` puts in the stream."""
    call("cuStreamBeginCapture_v2", stream, CAPTURE_RELAXED)
    try:
        start()
    finally:
        call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
    replay = made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
    call("cuGraphDestroy", graph)
    return replay


def encode_tensor_map(address: int, size: int, *layout: tuple[int, ...]) -> Any:
    """The 128 bytes of a map with the 128-byte swizzle, for elements of `size` bytes."""
    shape, strides, box, steps, lower, upper = layout
    unsigned_types = {1: 0, 2: 1, 4: 2, 8: 4}
    no_interleave, swizzle_128, fill_zeros = 0, 3, 0
    # L2 fetches this much at once, which pays only where lines start on such a boundary.
    promotion = {256: 3, 128: 2, 64: 1}.get(math.gcd(256, strides[0] * size), 0)
    rank, memory = len(shape), ctypes.create_string_buffer(128 + 64)
    encoded = (c_uint64 * 16).from_buffer(memory, -ctypes.addressof(memory) % 64)
    ints = c_int * rank
    if steps:
        kind, moved = "Im2col", (ints(*lower), ints(*upper), *box, ints(1, *steps, 1))
    else:
        kind, moved = "Tiled", (ints(*box), ints(*[1] * rank))
    call(
        f"cuTensorMapEncode{kind}", encoded, unsigned_types[size], rank, c_void_p(address),
        (c_uint64 * rank)(*shape), (c_uint64 * rank)(*(stride * size for stride in strides)),
        *moved, no_interleave, swizzle_128, promotion, fill_zeros,
    )  # fmt: skip
    return encoded

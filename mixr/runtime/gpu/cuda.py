"""This binds the CUDA driver API with ctypes, which keeps the install free of NVIDIA packages."""

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

from mixr.runtime.gpu.driver import NO_DEVICE, Card, Driver, pointers_to
from mixr.runtime.plan import BufferSlice, Launch
from mixr.support.errors import Error, note

STUB_LIBRARY = 34
ATTRIBUTES = 75, 76, 13, 16, 36, 37, 38
"""These CUdevice_attributes are the major and minor compute capability, the clock, the count of
SMs, the memory clock, the bus width and the size of L2.
"""
MAX_DYNAMIC_SHARED_BYTES = 8
PROGRAMMATIC_STREAM_SERIALIZATION = 6
V2_FUNCTIONS = (
    "CtxPopCurrent CtxPushCurrent EventDestroy MemcpyDtoDAsync MemcpyDtoHAsync MemcpyHtoDAsync "
    "StreamBeginCapture StreamDestroy"
)


def targets_for(capability: tuple[int, int]) -> tuple[str, ...]:
    """Return the targets that a card runs, the best first.

    The driver compiles sm_80's PTX for any later card, but sm_90a's only for its own.
    """
    if capability == (9, 0):
        return "sm_90a", "sm_80"
    return ("sm_80",) if capability >= (8, 0) else ()


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_int),
    )


class Cuda(Driver):
    """This is NVIDIA's driver. It works in each card's primary context, as PyTorch does."""

    TITLE, PREFIX = "the CUDA driver", "cu"
    VISIBLE = "CUDA_VISIBLE_DEVICES"
    NAMES = {name: f"{name}_v2" for name in V2_FUNCTIONS.split()}
    NAMES |= {"Malloc": "MemAlloc_v2", "Free": "MemFree_v2"}
    DLPACK_DEVICES = 2, 13  # Device memory and managed memory.

    def __init__(self, library: ctypes.CDLL):
        super().__init__(library)
        self._context_of = cache(
            lambda ordinal: self.call_for_result("DevicePrimaryCtxRetain", ordinal)
        )

    @staticmethod
    @cache
    def load() -> "Cuda | None":
        """Load and initialise the driver, once. Return None if it is absent or cannot start."""
        try:
            library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return None
        driver, status = Cuda(library), library.cuInit(0)
        if status not in (0, NO_DEVICE, STUB_LIBRARY):
            text = (driver.error_text(status) or b"").decode()
            note(f"the CUDA driver is here, but it cannot start: {text} ({status})")
        return None if status else driver

    def error_text(self, status: int) -> bytes | None:
        self.library.cuGetErrorString(status, byref(text := c_char_p()))
        return text.value

    def count_cards(self) -> int:
        return self.call_for_result("DeviceGetCount", type=c_int).value

    def get_card(self, ordinal: int | None = None) -> Card:
        if ordinal is None:
            in_use = self.call_for_result("CtxGetCurrent")
            ordinal = int(self.call_for_result("CtxGetDevice", type=c_int).value) if in_use else 0
        name = ctypes.create_string_buffer(256)
        self.call("DeviceGetName", name, len(name), ordinal)
        major, minor, kilohertz, multiprocessors, memory_kilohertz, bits, cache_bytes = (
            self.call_for_result("DeviceGetAttribute", which, ordinal, type=c_int).value
            for which in ATTRIBUTES
        )
        names = name.value.decode(), f"sm_{major}{minor}", targets_for((major, minor))
        # Memory moves data on both edges of its clock.
        rates = 1e3 * kilohertz * multiprocessors, 2e3 * memory_kilohertz * bits / 8
        return Card(self, ordinal, *names, *rates, cache_bytes, multiprocessors)

    @contextmanager
    def use_card(self, ordinal: int) -> Iterator[None]:
        self.call("CtxPushCurrent", self._context_of(ordinal))
        try:
            yield
        finally:
            self.call_ignoring_errors("CtxPopCurrent", byref(c_void_p()))

    def load_module(self, binary: bytes) -> c_void_p:
        error_log, error_log_size = 5, 6
        log = ctypes.create_string_buffer(4096)
        options = (c_int * 2)(error_log, error_log_size)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            return self.call_for_result("ModuleLoadDataEx", c_char_p(binary), 2, options, values)
        except Error as error:
            raise Error(f"{error} {' '.join(log.value.decode().split())[:400]}") from None

    def prepare(self, function: c_void_p, launch: Launch) -> None:
        self.call("FuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, launch.scratch_bytes)

    def launch(
        self, function: c_void_p, launch: Launch, addresses: Sequence[int], stream: c_void_p
    ) -> None:
        if launch.blocks >= 2**31:
            raise Error(f"{launch.kernel} needs 2^31 blocks or more, which CUDA cannot launch")
        values = [
            c_uint64(address)
            if isinstance(given, BufferSlice)
            else self._encode_tensor_map(address, given.buffer.dtype.bytes, *given.layout)
            for given, address in zip(launch.arguments, addresses)
        ]
        values += map(c_uint64, launch.sizes)
        attribute = (c_uint64 * 9)(PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        sizes = launch.blocks, 1, 1, launch.threads, 1, 1, launch.scratch_bytes
        config = _LaunchConfig(sizes, stream, ctypes.addressof(attribute), launch.pdl)
        self.call("LaunchKernelEx", byref(config), function, pointers_to(values), None)

    def _encode_tensor_map(self, address: int, size: int, *layout: tuple[int, ...]) -> Any:
        """Encode a TMA descriptor (CUtensorMap) with the 128-byte swizzle, for `size`-byte elements."""
        shape, strides, box, steps, lower, upper = layout
        unsigned_types = {1: 0, 2: 1, 4: 2, 8: 4}
        no_interleave, swizzle_128, fill_zeros = 0, 3, 0
        # L2 fetches this much at once, which pays only where lines start on such a boundary.
        promotion = {256: 3, 128: 2, 64: 1}.get(math.gcd(256, strides[0] * size), 0)
        rank, memory = len(shape), ctypes.create_string_buffer(128 + 64)
        encoded = (c_uint64 * 16).from_buffer(memory, -ctypes.addressof(memory) % 64)
        ints = c_int * rank
        if steps:
            kind, box_arguments = "Im2col", (ints(*lower), ints(*upper), *box, ints(1, *steps, 1))
        else:
            kind, box_arguments = "Tiled", (ints(*box), ints(*[1] * rank))
        self.call(
            f"TensorMapEncode{kind}", encoded, unsigned_types[size], rank, c_void_p(address),
            (c_uint64 * rank)(*shape), (c_uint64 * rank)(*(stride * size for stride in strides)),
            *box_arguments, no_interleave, swizzle_128, promotion, fill_zeros,
        )  # fmt: skip
        return encoded

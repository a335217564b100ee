"""This binds the CUDA driver API with ctypes, which keeps the install free of NVIDIA packages."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache, lru_cache
from itertools import compress
from typing import Any

from mixr.algebra.sizes import is_symbolic
from mixr.runtime.gpu.driver import NO_DEVICE, Card, Driver, Enqueue, Parameters
from mixr.runtime.gpu.tensor_maps import TensorMapEncoder
from mixr.runtime.plan import FIRST_PARAMETER, Launch, TensorMapArgument
from mixr.support.errors import Error, note

STUB_LIBRARY = 34
LEAST_VERSION = 12000
"""CUDA 12.0, in driver 525, is the first that reads PTX 8.0 and loads libraries."""
ATTRIBUTES = 75, 76, 13, 16, 36, 37, 38
"""These CUdevice_attributes are the major and minor compute capability, the clock, the count of
SMs, the memory clock, the bus width and the size of L2.
"""
MAX_DYNAMIC_SHARED_BYTES = 8
PROGRAMMATIC_STREAM_SERIALIZATION = 6
V2_FUNCTIONS = (
    "CtxPopCurrent CtxPushCurrent EventDestroy MemcpyDtoDAsync MemcpyDtoHAsync MemcpyHtoDAsync "
    "Memcpy2DAsync StreamBeginCapture StreamDestroy"
)


def targets_for(capability: tuple[int, int]) -> tuple[str, ...]:
    """Return the targets that a card runs, the best first.

    The driver compiles the PTX of sm_75 and sm_80 for any later card, but sm_90a's only for its own.
    """
    fits = capability == (9, 0), capability >= (8, 0), capability >= (7, 5)
    return tuple(compress(("sm_90a", "sm_80", "sm_75"), fits))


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
    DEFAULT_STREAM = 1

    def __init__(self, library: ctypes.CDLL):
        super().__init__(library)
        self._context_of = cache(
            lambda ordinal: self.call_for_result("DevicePrimaryCtxRetain", ordinal)
        )

    @staticmethod
    @cache
    def load() -> "Cuda | None":
        """Load and initialise the driver, once. Return None if it is absent, is too old or cannot start."""
        try:
            library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return None
        driver, status = Cuda(library), library.cuInit(0)
        if status not in (0, NO_DEVICE, STUB_LIBRARY):
            text = (driver.error_text(status) or b"").decode()
            note(f"the CUDA driver is here, but it cannot start: {text} ({status})")
        if status:
            return None
        if (
            version := driver.call_for_result("DriverGetVersion", type=c_int).value
        ) < LEAST_VERSION:
            found = f"{version // 1000}.{version % 1000 // 10}"
            note(f"the NVIDIA driver here is for CUDA {found}; mixr needs 12.0, from driver 525")
            return None
        return driver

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

    def load_in_parallel(self, binary: bytes) -> tuple[c_void_p, Callable[[], None]]:
        """The driver assembles the PTX of one module at a time, but that of many libraries at once."""
        with ExitStack() as undo:
            try:
                no_options = None, None, 0
                library = self.call_for_result(
                    "LibraryLoadData", c_char_p(binary), *no_options, *no_options
                )
                undo.callback(self.call_ignoring_errors, "LibraryUnload", library)
                return self.call_for_result("LibraryGetModule", library), undo.pop_all().close
            except Error:
                self.call("ModuleUnload", self.load_module(binary))  # Its error has ptxas's log.
                raise

    def should_load_early(self, ordinal: int) -> bool:
        self.call("DevicePrimaryCtxGetState", ordinal, byref(c_int()), byref(is_active := c_int()))
        return bool(is_active.value)

    def prepare(
        self, functions: Mapping[str, c_void_p], launches: Sequence[Launch]
    ) -> list[Enqueue]:
        # The maps of weights recur in every call, and those of the workspace in every layer.
        room = 2 * sum(
            isinstance(x, TensorMapArgument) for each in launches for x in each.arguments
        )
        make_encoder = cache(lambda *kind: lru_cache(room)(TensorMapEncoder(self, *kind).encode))
        shared = {function.value: _Kernel(self, function) for function in functions.values()}
        kernels = {name: shared[function.value] for name, function in functions.items()}
        return [_Launcher(kernels[x.kernel], x, make_encoder).enqueue for x in launches]


class _Kernel:
    """This is a loaded function, and the dynamic shared memory that it has been allowed so far."""

    def __init__(self, driver: Cuda, function: c_void_p):
        self.driver, self.function, self.shared_bytes = driver, function, -1

    def allow_shared_memory(self, size: int) -> None:
        if size > self.shared_bytes:
            self.driver.call("FuncSetAttribute", self.function, MAX_DYNAMIC_SHARED_BYTES, size)
            self.shared_bytes = size


class _Launcher:
    """A launcher keeps the C structures of one launch, so that a call only writes numbers into them."""

    def __init__(self, kernel: _Kernel, launch: Launch, make_encoder: Callable[..., Any]):
        self._kernel, self._name = kernel, launch.kernel
        self._launch = kernel.driver.find_function("LaunchKernelEx")
        kernel.allow_shared_memory(0 if is_symbolic(launch.scratch_bytes) else launch.scratch_bytes)
        self._parameters = Parameters(launch)
        self._attribute = (c_uint64 * 9)(PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        sizes = 0, 1, 1, launch.threads, 1, 1, 0
        self._config = _LaunchConfig(sizes, None, ctypes.addressof(self._attribute), launch.pdl)
        self._sizes, pointers = self._config.sizes, self._parameters.pointers
        self._arguments = byref(self._config), kernel.function, pointers, None
        self._maps: list[tuple[int, Callable[..., Any], slice]] = []
        """Each tensor map has its position, its encoder, and its layout's words."""
        start = FIRST_PARAMETER + len(pointers)
        for i, given in enumerate(launch.arguments):
            if isinstance(given, TensorMapArgument):
                count = sum(map(len, given.layout))
                encode = make_encoder(given.buffer.dtype.bytes, len(given.shape), count)
                self._maps.append((i, encode, slice(start, start := start + count)))

    def enqueue(self, words: Sequence[int], stream: c_void_p) -> None:
        kernel, blocks, shared_bytes = self._kernel, words[0], words[1]
        if blocks >= 2**31:
            raise Error(f"{self._name} needs 2^31 blocks or more, which CUDA cannot launch")
        if shared_bytes > kernel.shared_bytes:
            kernel.allow_shared_memory(shared_bytes)
        self._parameters.fill(words)
        # The cache has room for all of one launch's maps, so it keeps each alive until the launch.
        for i, encode, span in self._maps:
            encoded = encode(words[FIRST_PARAMETER + i], *words[span])
            self._parameters.pointers[i] = ctypes.addressof(encoded)
        self._sizes[0], self._sizes[6], self._config.stream = blocks, shared_bytes, stream
        if status := self._launch(*self._arguments):
            raise kernel.driver.describe_failure("LaunchKernelEx", status)

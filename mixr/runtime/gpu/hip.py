"""This binds the HIP runtime with ctypes, as HIP 6's hip_runtime_api.h declares it."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_uint, c_void_p
from functools import cache, partial
from pathlib import Path

from mixr.runtime.gpu.driver import Card, Driver, Enqueue, Parameters
from mixr.runtime.plan import Launch
from mixr.support.errors import Error, note

PROPERTIES_BYTES = 1472
# These are offsets in hipDeviceProp_tR0600, which starts with the card's name.
KILOHERTZ = 348
MULTIPROCESSORS = 388
MEMORY_KILOHERTZ = 608
BUS_BITS = 612
L2_BYTES = 616
ARCH = 1160


def _list_library_names() -> Iterator[str]:
    """Yield the libraries to try. A loaded one is first, as PyTorch's streams belong to its copy."""
    if given := os.environ.get("MIXR_HIP_LIBRARY"):
        yield given
        return
    with suppress(OSError):
        yield from re.findall(
            r"(/.*/libamdhip64[^/]*)$", Path("/proc/self/maps").read_text(), re.M
        )[:1]
    if sys.platform == "win32":
        yield from ("amdhip64_7.dll", "amdhip64_6.dll")
    else:
        yield from ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
        yield os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libamdhip64.so")


class Hip(Driver):
    """This is AMD's runtime."""

    TITLE, PREFIX, DLPACK_DEVICES = "HIP", "hip", (10,)
    DEFAULT_STREAM = 0
    VISIBLE = "HIP_VISIBLE_DEVICES"
    NAMES = {"EventCreate": "EventCreateWithFlags", "StreamCreate": "StreamCreateWithFlags"}
    NAMES |= {"Memcpy2DAsync": "MemcpyParam2DAsync"}

    @staticmethod
    @cache
    def load() -> "Hip | None":
        """Load the first HIP library that is new enough, once. Return None if there is none."""
        too_old = list[str]()
        for name in _list_library_names():
            try:
                library = ctypes.CDLL(name)
            except OSError as error:
                if name == os.environ.get("MIXR_HIP_LIBRARY"):
                    raise Error(f"MIXR_HIP_LIBRARY cannot be loaded: {error}") from None
                continue
            if hasattr(library, "hipGetDevicePropertiesR0600"):
                return Hip(library)
            too_old.append(name)
        if too_old:
            note(f"{too_old[0]} is older than ROCm 6, which mixr needs")
        return None

    def error_text(self, status: int) -> bytes | None:
        self.library.hipGetErrorString.restype = c_char_p
        return self.library.hipGetErrorString(status)

    def count_cards(self) -> int:
        count = c_int()
        status = self.library.hipGetDeviceCount(ctypes.byref(count))
        return 0 if status else count.value

    def get_card(self, ordinal: int | None = None) -> Card:
        ordinal = (
            int(self.call_for_result("GetDevice", type=c_int).value) if ordinal is None else ordinal
        )
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        self.call("GetDevicePropertiesR0600", properties, ordinal)
        kilohertz, multiprocessors, memory_kilohertz, bits, cache_bytes = (
            c_int.from_buffer(properties, offset).value
            for offset in (KILOHERTZ, MULTIPROCESSORS, MEMORY_KILOHERTZ, BUS_BITS, L2_BYTES)
        )
        chip = properties.raw[ARCH:].partition(b"\0")[0].partition(b":")[0].decode()
        rates = 1e3 * kilohertz * multiprocessors, 2e3 * memory_kilohertz * bits / 8
        name = properties.value.decode() or chip
        return Card(self, ordinal, name, chip, (chip,), *rates, cache_bytes, multiprocessors)

    @contextmanager
    def use_card(self, ordinal: int) -> Iterator[None]:
        before = self.call_for_result("GetDevice", type=c_int).value
        self.call("SetDevice", ordinal)
        try:
            yield
        finally:
            self.call_ignoring_errors("SetDevice", before)

    def load_module(self, binary: bytes) -> c_void_p:
        return self.call_for_result("ModuleLoadData", c_char_p(binary))

    def prepare(
        self, functions: Mapping[str, c_void_p], launches: Sequence[Launch]
    ) -> list[Enqueue]:
        return [partial(self._launch, functions[x.kernel], x, Parameters(x)) for x in launches]

    def _launch(
        self,
        function: c_void_p,
        launch: Launch,
        parameters: Parameters,
        words: Sequence[int],
        stream: c_void_p,
    ) -> None:
        if (blocks := words[0]) * launch.threads >= 2**32:
            raise Error(f"{launch.kernel} needs 2^32 threads or more, which HIP cannot launch")
        parameters.fill(words)
        # The code object declares its own shared memory, so none is added.
        sizes = c_uint(blocks), 1, 1, launch.threads, 1, 1, 0
        self.call("ModuleLaunchKernel", function, *sizes, stream, parameters.pointers, None)

"""`Driver` holds what CUDA's driver and HIP have in common. Most calls differ only in their names."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from mixr.runtime.plan import FIRST_PARAMETER, Launch
from mixr.support.errors import Error, GpuFault, OutOfMemory
from mixr.support.memory import format_bytes

REGISTERS = 4
CAPTURE_RELAXED, EVENT_WITHOUT_TIMING, POINTER_DEVICE = 2, 2, 9
DEVICE_MEMORY = 2
OUT_OF_MEMORY, NO_DEVICE = 2, 100
KERNEL_FAULTS = 700, 702, 710, 714, 715, 716, 717, 718, 719
"""These statuses are the same in CUDA and HIP."""

Enqueue = Callable[[Sequence[int], c_void_p], None]
"""Such a function enqueues one launch, given its words (`Launch.list_words`) and a stream."""


@dataclass(frozen=True)
class Card:
    """A card is one GPU that is present, with the peak rates that its driver reports."""

    driver: "Driver"
    ordinal: int
    name: str
    chip: str
    targets: tuple[str, ...]
    """The card runs code for these targets. The best is first."""
    multiprocessor_cycles_per_second: float
    bytes_per_second: float
    cache_bytes: int
    multiprocessors: int

    def count_registers(self, ptx: bytes, name: str) -> int:
        """Return a kernel's registers per thread, once NVIDIA's driver has assembled its PTX."""
        with self.make_current():
            module = self.driver.load_module(ptx)
            function = self.driver.call_for_result("ModuleGetFunction", module, name.encode())
            count = self.driver.call_for_result(
                "FuncGetAttribute", REGISTERS, function, type=c_int
            ).value
            self.driver.call_ignoring_errors("ModuleUnload", module)
        return count

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make this the thread's card. It may allocate and load, even while it captures a graph."""
        with self.driver.use_card(self.ordinal):
            mode = c_int(CAPTURE_RELAXED)
            self.driver.call("ThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.driver.call_ignoring_errors("ThreadExchangeStreamCaptureMode", byref(mode))


class _RowsEnd(ctypes.Structure):
    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("address", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _RowsCopy(ctypes.Structure):
    """This is CUDA_MEMCPY2D, and hip_Memcpy2D."""

    _fields_ = ("source", _RowsEnd), ("to", _RowsEnd), ("bytes", c_size_t), ("rows", c_size_t)


class Driver:
    """A driver calls the function `PREFIX + name`, unless `NAMES` has another name for it."""

    TITLE: ClassVar[str]
    PREFIX: ClassVar[str]
    NAMES: ClassVar[Mapping[str, str]]
    VISIBLE: ClassVar[str]
    """This environment variable lists the cards that a process may see."""
    DLPACK_DEVICES: ClassVar[tuple[int, ...]]
    DEFAULT_STREAM: ClassVar[int]
    """DLPack and the array interface have this number for the stream whose handle is 0."""

    def __init__(self, library: ctypes.CDLL):
        self.library = library

    def count_cards(self) -> int:
        """Return how many cards this process can see."""
        raise NotImplementedError

    def get_card(self, ordinal: int | None = None) -> Card:
        """Return the card with this ordinal. The default is the thread's card, or else the first."""
        raise NotImplementedError

    def use_card(self, ordinal: int) -> AbstractContextManager[None]:
        """Make a card the thread's current one inside the block, as PyTorch would see it."""
        raise NotImplementedError

    def load_module(self, binary: bytes) -> c_void_p:
        raise NotImplementedError

    def load_in_parallel(self, binary: bytes) -> tuple[c_void_p, Callable[[], None]]:
        """Load a module, beside other threads that do so. Also return the function that unloads it."""
        module = self.load_module(binary)
        return module, partial(self.call, "ModuleUnload", module)

    def should_load_early(self, ordinal: int) -> bool:
        """Tell whether loading is slow, and the process has already paid for the use of this card."""
        return False

    def prepare(
        self, functions: Mapping[str, c_void_p], launches: Sequence[Launch]
    ) -> list[Enqueue]:
        """Return a function that enqueues each of a plan's launches. One thread at a time calls them."""
        raise NotImplementedError

    def error_text(self, status: int) -> bytes | None:
        raise NotImplementedError

    def call(self, name: str, *arguments: Any) -> None:
        """Call the driver, and raise an Error if it fails. Plain integers pass as C ints; wrap wider ones."""
        if status := self.find_function(name)(*arguments):
            raise self.describe_failure(name, status)

    def find_function(self, name: str) -> Callable[..., int]:
        """Return a function of the driver. It returns a status, which is 0 for success."""
        symbol = self.PREFIX + self.NAMES.get(name, name)
        if (function := getattr(self.library, symbol, None)) is None:
            raise Error(f"{self.TITLE} has no {symbol}; it needs an upgrade")
        return function

    def describe_failure(self, name: str, status: int) -> Error:
        text = (self.error_text(status) or b"").decode()
        if status in KERNEL_FAULTS:
            advice = "this process cannot use the card again, and the simulator may find the op"
            return GpuFault(f"a kernel faulted on the GPU: {text} ({status}); {advice}")
        symbol = self.PREFIX + self.NAMES.get(name, name)
        kind = OutOfMemory if status == OUT_OF_MEMORY else Error
        return kind(f"{self.TITLE} failed in {symbol}: {text} ({status})")

    def call_ignoring_errors(self, name: str, *arguments: Any) -> None:
        """Make a clean-up call. After a kernel faults every call fails, and only the first is reported."""
        with suppress(Error):
            self.call(name, *arguments)

    def call_for_result(self, name: str, *arguments: Any, type: Any = c_void_p) -> Any:
        """Make a call, and return what it writes through its first parameter."""
        result = type()
        self.call(name, byref(result), *arguments)
        return result

    def allocate(self, size: int) -> int:
        try:
            return self.call_for_result("Malloc", c_size_t(max(size, 1)), type=c_uint64).value
        except OutOfMemory:
            raise OutOfMemory(
                f"the GPU is out of memory: it has no room for {format_bytes(size)}"
            ) from None

    def copy(self, direction: str, to: int, source: int, size: int, stream: c_void_p) -> None:
        """Enqueue a copy of `size` bytes. `direction` is HtoD, DtoH or DtoD."""
        if size:
            self.call(
                f"Memcpy{direction}Async", c_uint64(to), c_uint64(source), c_size_t(size), stream
            )

    def copy_rows(
        self, to: int, source: int, size: int, rows: int, pitches: tuple[int, int], stream: c_void_p
    ) -> None:
        """Enqueue a copy of rows on the card. They are the first pitch apart at `to`."""
        ends = (
            _RowsEnd(memory_type=DEVICE_MEMORY, address=at, pitch=pitch)
            for at, pitch in ((source, pitches[1]), (to, pitches[0]))
        )
        self.call("Memcpy2DAsync", byref(_RowsCopy(*ends, size, rows)), stream)

    def is_capturing(self, stream: c_void_p) -> bool:
        self.call("StreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def find_owner(self, address: int) -> int | None:
        """Return the card that has some memory, where there are several cards."""
        if not address or self.count_cards() < 2:
            return None
        asked = POINTER_DEVICE, c_uint64(address)
        return self.call_for_result("PointerGetAttribute", *asked, type=c_int).value

    def wait_for_stream(self, stream: c_void_p, other: c_void_p) -> None:
        """Make a stream's later work wait for all that another has queued."""
        event = self.call_for_result("EventCreate", EVENT_WITHOUT_TIMING)
        try:
            self.call("EventRecord", event, other)
            self.call("StreamWaitEvent", stream, event, 0)
        finally:
            self.call_ignoring_errors("EventDestroy", event)

    def capture_graph(self, start: Callable[[], None], stream: c_void_p) -> c_void_p:
        """Capture all that `start` enqueues in the stream, and return the instantiated graph."""
        self.call("StreamBeginCapture", stream, CAPTURE_RELAXED)
        try:
            start()
        finally:
            self.call("StreamEndCapture", stream, byref(graph := c_void_p()))
        replay = self.call_for_result("GraphInstantiateWithFlags", graph, c_uint64(0))
        self.call("GraphDestroy", graph)
        return replay


class Parameters:
    """These are a kernel's parameters as a driver takes them: an array of pointers to their values."""

    def __init__(self, launch: Launch):
        count = len(launch.arguments) + len(launch.sizes)
        self._values, self._end = (c_uint64 * count)(), FIRST_PARAMETER + count
        self._pack = struct.Struct(f"{count}q").pack_into
        start = ctypes.addressof(self._values)
        self.pointers = (c_void_p * count)(*range(start, start + 8 * count, 8))

    def fill(self, words: Sequence[int]) -> None:
        self._pack(self._values, 0, *words[FIRST_PARAMETER : self._end])

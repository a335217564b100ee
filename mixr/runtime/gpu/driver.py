"""What CUDA's driver and HIP have in common. Most calls differ only in their names."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar

from mixr.runtime.plan import Launch
from mixr.support.errors import Error, GpuFault, OutOfMemory
from mixr.support.memory import format_bytes

REGISTERS = 4
CAPTURE_RELAXED = 2
OUT_OF_MEMORY, NO_DEVICE = 2, 100
KERNEL_FAULTS = 700, 702, 710, 714, 715, 716, 717, 718, 719
"""These statuses are the same in CUDA and HIP."""


@dataclass(frozen=True)
class Card:
    driver: "Driver"
    ordinal: int
    name: str
    chip: str
    targets: tuple[str, ...]
    """Those whose code it runs, the best first."""
    multiprocessor_cycles_per_second: float
    bytes_per_second: float
    cache_bytes: int

    def count_registers(self, ptx: bytes, name: str) -> int:
        """Of each thread of a kernel, once NVIDIA's driver has assembled it."""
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
        """Allocating and loading are allowed inside, even while the thread captures a graph."""
        with self.driver.use_card(self.ordinal):
            mode = c_int(CAPTURE_RELAXED)
            self.driver.call("ThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.driver.call_ignoring_errors("ThreadExchangeStreamCaptureMode", byref(mode))


class Driver:
    """A call's name is the prefix and the name given, unless `NAMES` has another ending for it."""

    TITLE: ClassVar[str]
    PREFIX: ClassVar[str]
    NAMES: ClassVar[Mapping[str, str]]
    VISIBLE: ClassVar[str]
    """The variable of the environment that lists the cards to see."""
    DLPACK_DEVICES: ClassVar[tuple[int, ...]]

    def __init__(self, library: ctypes.CDLL):
        self.library = library

    def count_cards(self) -> int:
        """Of the cards that this process can see."""
        raise NotImplementedError

    def get_card(self, ordinal: int | None = None) -> Card:
        """Without an ordinal, the one that the thread is using, or else the first."""
        raise NotImplementedError

    def use_card(self, ordinal: int) -> AbstractContextManager[None]:
        """Makes a card the thread's own for a while, as PyTorch would see it."""
        raise NotImplementedError

    def load_module(self, binary: bytes) -> c_void_p:
        raise NotImplementedError

    def prepare(self, function: c_void_p, launch: Launch) -> None:
        """Before a kernel's first launch."""

    def launch(
        self, function: c_void_p, launch: Launch, addresses: Sequence[int], stream: c_void_p
    ) -> None:
        """With the address of each argument's buffer."""
        raise NotImplementedError

    def error_text(self, status: int) -> bytes | None:
        raise NotImplementedError

    def call(self, name: str, *arguments: Any) -> None:
        """Plain integers pass as C ints; wrap wider ones."""
        symbol = self.PREFIX + self.NAMES.get(name, name)
        if not hasattr(self.library, symbol):
            raise Error(f"{self.TITLE} has no {symbol}; it needs an upgrade")
        if status := getattr(self.library, symbol)(*arguments):
            text = (self.error_text(status) or b"").decode()
            if status in KERNEL_FAULTS:
                advice = "this process cannot use the card again, and the simulator may find the op"
                raise GpuFault(f"a kernel faulted on the GPU: {text} ({status}); {advice}")
            kind = OutOfMemory if status == OUT_OF_MEMORY else Error
            raise kind(f"{self.TITLE} failed in {symbol}: {text} ({status})")

    def call_ignoring_errors(self, name: str, *arguments: Any) -> None:
        """After a kernel faults every call fails, and the first failure is the one to report."""
        with suppress(Error):
            self.call(name, *arguments)

    def call_for_result(self, name: str, *arguments: Any, type: Any = c_void_p) -> Any:
        """What a call writes through its first parameter."""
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

    def copy(self, way: str, to: int, source: int, size: int, stream: c_void_p) -> None:
        """`way` is HtoD, DtoH or DtoD."""
        if size:
            self.call(f"Memcpy{way}Async", c_uint64(to), c_uint64(source), c_size_t(size), stream)

    def capture_graph(self, start: Callable[[], None], stream: c_void_p) -> c_void_p:
        """A graph, ready to replay, of all that `start` puts in the stream."""
        self.call("StreamBeginCapture", stream, CAPTURE_RELAXED)
        try:
            start()
        finally:
            self.call("StreamEndCapture", stream, byref(graph := c_void_p()))
        replay = self.call_for_result("GraphInstantiateWithFlags", graph, c_uint64(0))
        self.call("GraphDestroy", graph)
        return replay


def pointers_to(values: Sequence[Any]) -> Any:
    """The array of a launch's parameters. The values must outlive the launch call."""
    return (c_void_p * len(values))(*map(ctypes.addressof, values))

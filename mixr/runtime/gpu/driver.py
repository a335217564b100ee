"""What CUDA's driver and HIP have in common. Most calls differ only in their names."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar

from mixr.runtime.plan import Launch
from mixr.support.errors import Error, GpuFault, OutOfMemory
from mixr.support.memory import amount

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

    def registers(self, ptx: bytes, name: str) -> int:
        """Of each thread of a kernel, once NVIDIA's driver has assembled it."""
        with self.current():
            module = self.driver.load_module(ptx)
            function = self.driver.made("ModuleGetFunction", module, name.encode())
            count = self.driver.made("FuncGetAttribute", REGISTERS, function, type=c_int).value
            self.driver.quietly("ModuleUnload", module)
        return count

    @contextmanager
    def current(self) -> Iterator[None]:
        """Allocating and loading are allowed inside, even while the thread captures a graph."""
        with self.driver.using(self.ordinal):
            mode = c_int(CAPTURE_RELAXED)
            self.driver.call("ThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.driver.quietly("ThreadExchangeStreamCaptureMode", byref(mode))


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

    def count(self) -> int:
        """Of the cards that this process can see."""
        raise NotImplementedError

    def card(self, ordinal: int | None = None) -> Card:
        """Without an ordinal, the one that the thread is using, or else the first."""
        raise NotImplementedError

    def using(self, ordinal: int) -> AbstractContextManager[None]:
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

    def quietly(self, name: str, *arguments: Any) -> None:
        """After a kernel faults every call fails, and the first failure is the one to report."""
        with suppress(Error):
            self.call(name, *arguments)

    def made(self, name: str, *arguments: Any, type: Any = c_void_p) -> Any:
        """What a call writes through its first parameter."""
        result = type()
        self.call(name, byref(result), *arguments)
        return result

    def allocate(self, size: int) -> int:
        try:
            return self.made("Malloc", c_size_t(max(size, 1)), type=c_uint64).value
        except OutOfMemory:
            raise OutOfMemory(
                f"the GPU is out of memory: it has no room for {amount(size)}"
            ) from None

    def copy(self, way: str, to: int, source: int, size: int, stream: c_void_p) -> None:
        """`way` is HtoD, DtoH or DtoD."""
        if size:
            self.call(f"Memcpy{way}Async", c_uint64(to), c_uint64(source), c_size_t(size), stream)

    def captured(self, start: Callable[[], None], stream: c_void_p) -> c_void_p:
        """A graph, ready to replay, of all that `start` puts in the stream."""
        self.call("StreamBeginCapture", stream, CAPTURE_RELAXED)
        try:
            start()
        finally:
            self.call("StreamEndCapture", stream, byref(graph := c_void_p()))
        replay = self.made("GraphInstantiateWithFlags", graph, c_uint64(0))
        self.call("GraphDestroy", graph)
        return replay


def pointers_to(values: Sequence[Any]) -> Any:
    """The array of a launch's parameters. The values must outlive the launch call."""
    return (c_void_p * len(values))(*map(ctypes.addressof, values))

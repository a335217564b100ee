"""This stand-in for NVIDIA's driver library poses as an H100, and records each call.

Its device memory is host memory, so copies take effect. It runs no kernel. It reads each argument
as the C function would, and imports nothing of mixr, so it is a second statement of that interface.
"""

import ctypes
import itertools
import mmap
import re
import struct
from ctypes import c_int
from typing import NamedTuple

OUT_OF_MEMORY = 2
MEMORY_BYTES = 80 << 30
NO_RESERVE = 0x4000
DEVICE_ATTRIBUTES = {75: 9, 76: 0, 13: 1_980_000, 16: 132, 36: 2_619_000, 37: 5120, 38: 50 << 20}
MAX_DYNAMIC_SHARED_BYTES = 8
ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 4: 8}
"""Each unsigned CUtensorMapDataType maps to its size."""


class Address(NamedTuple):
    """An address is an offset into an allocation. Those are numbered in the order of their making."""

    allocation: int
    offset: int


class TensorMap(NamedTuple):
    """These are the arguments of cuTensorMapEncodeTiled, or with corners, of cuTensorMapEncodeIm2col."""

    address: Address
    element_bytes: int
    shape: tuple
    byte_strides: tuple
    box: tuple
    element_strides: tuple
    corners: tuple
    interleave: int
    swizzle: int
    l2_promotion: int
    fill: int


class Launch(NamedTuple):
    kernel: str
    grid: tuple
    block: tuple
    shared_bytes: int
    attributes: dict
    parameters: tuple


def read_ints(array, count, code="i"):
    layout = struct.Struct(f"{count}{code}")
    return layout.unpack_from(array)


def read_struct(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def convert_argument(argument):
    """Return what C receives. ctypes cuts a plain integer down to an int."""
    if isinstance(argument, int):
        return c_int(argument).value
    if isinstance(argument, ctypes._SimpleCData):
        return argument.value or 0
    return getattr(argument, "_obj", argument)  # `byref(x)` gives x.


class CudaStandIn:
    """The method `Name` is the library's function `cuName`. What it returns is recorded in `calls`."""

    def __init__(self):
        self.version = 13000
        self.calls = []
        """Each call is its name, followed by its decoded arguments."""
        self.executed = []
        """These are the launches that reached the card, directly or by a graph, with their streams."""
        self.handles = {}
        """Each module, stream, event or graph that is alive maps to what it holds."""
        self.allocations, self.captures, self.active_cards = {}, {}, set()
        self.card_count, self.owners, self._contexts = 1, {}, []
        """Each allocation, by its number, and each module belongs to the card whose context made it."""
        self._tensor_maps, self._shared_limits = [], {}
        self._handle_numbers, self._allocation_numbers = itertools.count(1 << 40), itertools.count()

    def __getattr__(self, symbol):
        method = getattr(type(self), symbol.removeprefix("cu"))

        def call(*arguments):
            try:
                decoded = method(self, *map(convert_argument, arguments))
            except MemoryError:
                return OUT_OF_MEMORY
            self.calls.append((symbol, *(decoded or ())))
            return 0

        return call

    @property
    def context_depth(self):
        return len(self._contexts)

    def list_calls(self, symbol):
        return [call[1:] for call in self.calls if call[0] == symbol]

    def allocate(self, size, card=0):
        """Return the pointer to new device memory. Its pages cost nothing until they are touched."""
        if size > MEMORY_BYTES:
            raise MemoryError
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | NO_RESERVE)
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.allocations[number := next(self._allocation_numbers)] = pointer, memory
        self.owners[number] = card
        return pointer

    def locate(self, pointer, size=0):
        for number, (start, memory) in self.allocations.items():
            if start <= pointer < start + len(memory) and pointer + size <= start + len(memory):
                return Address(number, pointer - start)
        raise AssertionError(f"the {size} bytes at {pointer:#x} are not in one allocation")

    def execute(self, launch, stream):
        self.executed.append((launch, stream))

    def _create(self, result, content=None):
        assert self.context_depth
        result.value = next(self._handle_numbers)
        self.handles[result.value] = content

    def _destroy(self, handle):
        del self.handles[handle]
        return (handle,)

    ModuleUnload = LibraryUnload = StreamDestroy_v2 = EventDestroy_v2 = _destroy
    GraphDestroy = GraphExecDestroy = _destroy

    # ---- The card and its context

    def Init(self, flags):
        assert flags == 0

    def DriverGetVersion(self, version):
        version.value = self.version

    def GetErrorString(self, status, text):
        text.value = b"out of memory"

    def DeviceGetCount(self, count):
        count.value = self.card_count

    def DeviceGetName(self, name, size, ordinal):
        name.value = b"NVIDIA H100 80GB HBM3"

    def DeviceGetAttribute(self, result, attribute, ordinal):
        result.value = DEVICE_ATTRIBUTES[attribute]

    def DevicePrimaryCtxRetain(self, context, ordinal):
        context.value = 1 + ordinal
        self.active_cards.add(ordinal)

    def DevicePrimaryCtxGetState(self, ordinal, flags, is_active):
        is_active.value = ordinal in self.active_cards

    def CtxGetCurrent(self, context):
        context.value = self._contexts[-1] if self._contexts else 0

    def CtxGetDevice(self, ordinal):
        ordinal.value = self._contexts[-1] - 1

    def CtxPushCurrent_v2(self, context):
        self._contexts.append(context)

    def CtxPopCurrent_v2(self, context):
        self._contexts.pop()

    # ---- Memory

    def MemAlloc_v2(self, pointer, size):
        assert self.context_depth
        pointer.value = self.allocate(size, self._contexts[-1] - 1)
        return (size,)

    def MemFree_v2(self, pointer):
        number, offset = self.locate(pointer)
        assert offset == 0
        del self.allocations[number]
        return (number,)

    def MemcpyHtoDAsync_v2(self, to, source, size, stream):
        decoded = self.locate(to, size), size, stream
        ctypes.memmove(to, source, size)
        return decoded

    def MemcpyDtoHAsync_v2(self, to, source, size, stream):
        decoded = self.locate(source, size), size, stream
        ctypes.memmove(to, source, size)
        return decoded

    def MemcpyDtoDAsync_v2(self, to, source, size, stream):
        decoded = self.locate(to, size), self.locate(source, size), size, stream
        ctypes.memmove(to, source, size)
        return decoded

    def Memcpy2DAsync_v2(self, copy, stream):
        *ends, size, rows = struct.unpack_from("QQiPQPQ" * 2 + "QQ", copy)
        (source, source_pitch), (to, pitch) = ends[4:7:2], ends[11:14:2]
        assert ends[2] == ends[9] == 2 and size <= min(pitch, source_pitch)  # Both are on the card.
        for row in range(rows):
            self.MemcpyDtoDAsync_v2(to + row * pitch, source + row * source_pitch, size, stream)
        return size, rows, source_pitch, pitch

    def PointerGetAttribute(self, result, attribute, pointer):
        result.value = {9: self.owners[self.locate(pointer).allocation]}[attribute]

    # ---- Kernels

    def ModuleLoadDataEx(self, module, ptx, count, options, values):
        self._create(module, ptx.decode())
        self.owners[module.value] = self._contexts[-1] - 1

    def LibraryLoadData(self, library, ptx, *options):
        assert options == (None, None, 0) * 2
        self.ModuleLoadDataEx(library, ptx, 0, None, None)

    def LibraryGetModule(self, module, library):
        module.value = library

    def ModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self.handles[module]
        function.value = module  # Each module has one kernel.
        return (name.decode(),)

    def FuncSetAttribute(self, function, attribute, value):
        assert attribute == MAX_DYNAMIC_SHARED_BYTES and value <= 227 * 1024
        self._shared_limits[function] = value
        return function, value

    def FuncGetAttribute(self, result, attribute, function):
        result.value = {4: 168}[attribute]  # The registers of a thread.

    def TensorMapEncodeTiled(self, encoded, type, rank, pointer, shape, strides, box, *rest):
        box = read_ints(box, rank)
        self._encode(encoded, type, rank, pointer, shape, strides, box, (), *rest)

    def TensorMapEncodeIm2col(self, encoded, type, rank, pointer, shape, strides, *rest):
        lower, upper, channels, pixels, *rest = rest
        corners = read_ints(lower, rank - 2), read_ints(upper, rank - 2)
        self._encode(
            encoded, type, rank, pointer, shape, strides, (channels, pixels), corners, *rest
        )

    def _encode(self, encoded, type, rank, pointer, shape, strides, box, corners, steps, *modes):
        shape, strides = read_ints(shape, rank, "Q"), read_ints(strides, rank - 1, "Q")
        assert ctypes.addressof(encoded) % 64 == 0
        assert all(each % 16 == 0 for each in (pointer, *strides))
        size, steps = ELEMENT_BYTES[type], read_ints(steps, rank)
        extent = size * shape[0] + sum((n - 1) * step for n, step in zip(shape[1:], strides))
        address = self.locate(pointer, extent)
        encoded[0] = len(self._tensor_maps)
        self._tensor_maps.append(
            TensorMap(address, size, shape, strides, box, steps, corners, *modes)
        )

    def LaunchKernelEx(self, config, function, pointers, extra):
        *sizes, shared_bytes, stream, table, count = struct.unpack_from("7IPPI", config)
        attributes = dict(read_struct(table + 72 * i, "i4xi") for i in range(count))
        assert self.context_depth and shared_bytes <= self._shared_limits[function]
        name, declared = re.search(r"\.entry (\S+)\(([^)]*)\)", self.handles[function]).groups()
        parameters = []
        for declaration, pointer in zip(re.findall(r"\.param.*", declared), pointers, strict=True):
            (word,) = read_struct(pointer, "Q")
            if "[128]" in declaration:
                parameters.append(self._tensor_maps[word])
            else:  # A parameter that is no pointer is a size, and an empty tensor may be anywhere.
                is_address = ".ptr" in declaration and word
                parameters.append(self.locate(word) if is_address else word)
        used = (self.owners[x.allocation] for x in parameters if isinstance(x, Address))
        assert {self.owners[function], *used} == {self._contexts[-1] - 1}
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        launch = Launch(name, grid, block, shared_bytes, attributes, tuple(parameters))
        if stream in self.captures:
            self.captures[stream].append(launch)
        else:
            self.execute(launch, stream)
        return launch, stream

    # ---- Streams, graphs and events

    def StreamCreate(self, stream, flags):
        self._create(stream)
        return (flags,)

    def StreamSynchronize(self, stream):
        assert stream not in self.captures
        return (stream,)

    def ThreadExchangeStreamCaptureMode(self, mode):
        return (mode.value,)

    def StreamIsCapturing(self, stream, status):
        status.value = stream in self.captures

    def StreamBeginCapture_v2(self, stream, mode):
        self.captures[stream] = []
        return stream, mode

    def StreamEndCapture(self, stream, graph):
        self._create(graph, self.captures.pop(stream))

    def GraphInstantiateWithFlags(self, executable, graph, flags):
        self._create(executable, self.handles[graph])
        return graph, flags

    def GraphLaunch(self, executable, stream):
        for launch in self.handles[executable]:
            self.execute(launch, stream)
        return executable, stream

    def EventCreate(self, event, flags):
        self._create(event)

    def EventRecord(self, event, stream):
        self.handles[event] = len(self.executed)
        return event, stream

    def StreamWaitEvent(self, stream, event, flags):
        return stream, event

    def EventSynchronize(self, event):
        return (event,)

    def EventElapsedTime(self, milliseconds, start, end):
        """Each launch takes 10 microseconds."""
        milliseconds.value = 0.01 * (self.handles[end] - self.handles[start])

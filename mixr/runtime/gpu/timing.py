"""Launches are timed as replayed graphs, which leaves out the host's launch overhead."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_float, c_uint64, c_void_p
from itertools import accumulate

from mixr.runtime.gpu.driver import Card, Driver
from mixr.runtime.plan import BufferSlice

MAX_BUFFER_SETS = 32
MIN_LAUNCHES = 10

Addresses = Callable[[BufferSlice], int]


def time_graph(driver: Driver, start: Callable[[], None], stream: c_void_p, repeats: int) -> float:
    """Return the median seconds of all that `start` enqueues in the stream."""
    with ExitStack() as stack:
        replay = driver.capture_graph(start, stream)
        stack.callback(driver.call_ignoring_errors, "GraphExecDestroy", replay)
        before, after = events = [driver.call_for_result("EventCreate", 0) for _ in range(2)]
        for event in events:
            stack.callback(driver.call_ignoring_errors, "EventDestroy", event)
        samples = []
        for _ in range(repeats + 1):
            driver.call("EventRecord", before, stream)
            driver.call("GraphLaunch", replay, stream)
            driver.call("EventRecord", after, stream)
            driver.call("EventSynchronize", after)
            samples.append(
                driver.call_for_result("EventElapsedTime", before, after, type=c_float).value
            )
    return statistics.median(samples[1:]) / 1000


def time_with_cold_cache(
    card: Card,
    start: Callable[[Addresses], None],
    buffers: Sequence[BufferSlice],
    addresses: Addresses,
    stream: c_void_p,
    repeats: int,
) -> float:
    """Return the seconds of one launch, cycling through enough copies of its buffers to flush L2."""
    sizes = [buffer.end - buffer.offset for buffer in buffers]
    *starts, total = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    driver, copies = card.driver, min(MAX_BUFFER_SETS - 1, 3 * card.cache_bytes // max(total, 1))
    with ExitStack() as stack:
        base, sets = driver.allocate(copies * total), [addresses]
        stack.callback(driver.call_ignoring_errors, "Free", c_uint64(base))
        for i in range(copies):
            copy = {buffer: base + i * total + at for buffer, at in zip(buffers, starts)}
            sets.append(copy.__getitem__)
            for buffer, size in zip(buffers, sizes):
                driver.copy("DtoD", copy[buffer], addresses(buffer), size, stream)
        sets *= -(-MIN_LAUNCHES // len(sets))

        def start_all() -> None:
            for each in sets:
                start(each)

        return time_graph(driver, start_all, stream, repeats) / len(sets)

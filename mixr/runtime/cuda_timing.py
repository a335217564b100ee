"""Time launches on an NVIDIA card, from CUDA graphs, so that the host's share is left out."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_float, c_size_t, c_uint64, c_void_p
from itertools import accumulate

from mixr.runtime import cuda_driver as driver
from mixr.runtime.cuda_driver import call, made, quietly
from mixr.runtime.plan import Buffer

MOST_SETS = 32
FEWEST_LAUNCHES = 10

Addresses = Callable[[Buffer], int]


def seconds_of(start: Callable[[], None], stream: c_void_p, repeats: int) -> float:
    """The median time of all that `start` puts in the stream."""
    with ExitStack() as stack:
        replay = driver.captured(start, stream)
        stack.callback(quietly, "cuGraphExecDestroy", replay)
        before, after = events = [made("cuEventCreate", 0) for _ in range(2)]
        for event in events:
            stack.callback(quietly, "cuEventDestroy_v2", event)
        samples = []
        for _ in range(repeats + 1):
            call("cuEventRecord", before, stream)
            call("cuGraphLaunch", replay, stream)
            call("cuEventRecord", after, stream)
            call("cuEventSynchronize", after)
            samples.append(made("cuEventElapsedTime", before, after, type=c_float).value)
    return statistics.median(samples[1:]) / 1000


def seconds_from_memory(
    start: Callable[[Addresses], None],
    buffers: Sequence[Buffer],
    addresses: Addresses,
    cache_bytes: int,
    stream: c_void_p,
    repeats: int,
) -> float:
    """Of one launch, which goes round enough copies of its buffers to overflow the L2 cache."""
    sizes = [buffer.end - buffer.offset for buffer in buffers]
    *starts, total = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    copies = min(MOST_SETS - 1, 3 * cache_bytes // max(total, 1))
    with ExitStack() as stack:
        base, sets = driver.allocate(copies * total), [addresses]
        stack.callback(quietly, "cuMemFree_v2", c_uint64(base))
        for i in range(copies):
            copy = {buffer: base + i * total + at for buffer, at in zip(buffers, starts)}
            sets.append(copy.__getitem__)
            for buffer, size in zip(buffers, sizes):
                ends = c_uint64(copy[buffer]), c_uint64(addresses(buffer))
                call("cuMemcpyDtoDAsync_v2", *ends, c_size_t(size), stream)
        sets *= -(-FEWEST_LAUNCHES // len(sets))

        def start_all() -> None:
            for each in sets:
                start(each)

        return seconds_of(start_all, stream, repeats) / len(sets)

"""Place buffers in one arena, so that those which are never live at once share memory."""

from bisect import bisect
from collections.abc import Iterable
from heapq import heappop, heappush

ALIGNMENT = 256
_ENDLESS = 1 << 256


def align(size: int) -> int:
    return size + -size % ALIGNMENT


def place_buffers(buffers: Iterable[tuple[int, int, int]]) -> list[int]:
    """Return each buffer's offset, which is the first that fits.

    A buffer is its bytes and the times of its first and last uses. They come in order of first use.
    """
    starts, ends = [0], [_ENDLESS]  # These bound the gaps, in order.
    live: list[tuple[int, int, int]] = []  # Each is a last use, a start and an end.
    offsets: list[int] = []
    for size, first, last in buffers:
        while live and live[0][0] < first:
            _, start, end = heappop(live)
            if starts[i := bisect(starts, start)] == end:
                starts[i] = start
            else:
                starts.insert(i, start)
                ends.insert(i, end)
            if i and ends[i - 1] == start:
                del starts[i], ends[i - 1]
        if size <= 0:
            offsets.append(0)
            continue
        i, size = 0, size + -size % ALIGNMENT
        while ends[i] - starts[i] < size:
            i += 1
        offsets.append(start := starts[i])
        heappush(live, (last, start, start + size))
        starts[i] += size
        if starts[i] == ends[i]:
            del starts[i], ends[i]
    return offsets

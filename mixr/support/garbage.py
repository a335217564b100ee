"""Nearly all IR lives until a compile ends, so Python's collector waits until then."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

RARE_COLLECTION, NEVER = 4_000_000, 1 << 30
LONG_COMPILE_SECONDS = 1


@contextmanager
def collect_rarely(and_afterwards: bool = False) -> Iterator[None]:
    """Collect rarely inside the block. Of nested blocks, only the outermost does anything.

    To collect once after a long compile keeps a later call from stalling for a tenth of a second.
    """
    before, start = gc.get_threshold(), time.perf_counter()
    if not 0 < before[0] < RARE_COLLECTION:
        yield
        return
    gc.set_threshold(RARE_COLLECTION, NEVER, NEVER)
    try:
        yield
        if and_afterwards and gc.isenabled() and time.perf_counter() - start > LONG_COMPILE_SECONDS:
            _collect_what_is_due()
    finally:
        gc.set_threshold(*before)


def _collect_what_is_due() -> None:
    """Free the IR. The oldest generation is far larger with PyTorch loaded, so Python decides on that.

    At these thresholds the next allocations collect it, if it has grown by a quarter since the last time.
    """
    gc.collect(1)
    gc.set_threshold(1, NEVER, 0)
    _ = [set[int]() for _ in range(4)]

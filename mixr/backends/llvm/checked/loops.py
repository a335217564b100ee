"""Counted loops in LLVM IR, which both `scf` and `memref.copy` need."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mixr.backends.llvm.checked.emitter import Emitter


@contextmanager
def count(e: Emitter, type: str, start: str, end: str, step: str) -> Iterator[str]:
    """Open a loop, and yield its counter. The caller has made sure that the counter cannot overflow."""
    counter, head, body, after = (
        e.reserve(type),
        e.new_name("head"),
        e.new_name("body"),
        e.new_name("after"),
    )
    e.do(f"store {type} {start}, ptr {counter}")
    e.do(f"br label %{head}")
    e.start(head)
    i = e.emit(f"load {type}, ptr {counter}")
    e.do(f"br i1 {e.emit(f'icmp slt {type} {i}, {end}')}, label %{body}, label %{after}")
    e.start(body)
    yield i
    e.do(f"store {type} {e.emit(f'add nsw {type} {i}, {step}')}, ptr {counter}")
    e.do(f"br label %{head}")
    e.start(after)


@contextmanager
def count_up(e: Emitter, sizes: Sequence[str]) -> Iterator[list[str]]:
    """Open one loop from 0 for each size, and yield their counters."""
    with ExitStack() as stack:
        yield [stack.enter_context(count(e, "i64", "0", size, "1")) for size in sizes]

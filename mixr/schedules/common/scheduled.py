"""This module holds what a schedule builds. The `schedule` pass makes a function and a launch of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from mixr.schedules.builder import Builder


@dataclass(frozen=True)
class ScheduledKernel:
    """A scheduled kernel is a loop nest, with all that is needed to launch it."""

    builder: Builder
    """The builder holds the kernel's body and its parameters."""
    blocks: int
    """This counts the thread blocks on a GPU, and the tasks on a CPU."""
    threads: int = 1
    """This counts the threads of one block."""
    host_ops: Sequence[Operation] = ()
    """These ops make the arguments that the schedule adds, such as tensor maps and packed weights."""
    unit: str = ""
    """This names the type in which matrix instructions multiply, if the kernel uses any."""
    work_fraction: float = 1.0
    """A mask leaves this fraction of the spec's arithmetic to do."""
    min_blocks: int = 0
    """A multiprocessor must hold so many blocks, and need hold no more. With 0, the assembler decides."""
    init_kernels: Sequence[ScheduledKernel] = ()
    """These kernels run once, before the first call. They fill buffers of `host_ops` from constants."""
    earlier_kernels: Sequence[ScheduledKernel] = ()
    later_kernels: Sequence[ScheduledKernel] = ()
    """In each call these run before and after this one, and share the `internal` buffers of `host_ops`."""

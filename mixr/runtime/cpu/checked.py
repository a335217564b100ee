"""This device runs a function of plain loop nests, and raises the error that they report."""

import ctypes
import statistics
import threading
import time
from collections.abc import Sequence

import numpy as np

from mixr.backends.machine_code import Kernel
from mixr.backends.nest_state import BUDGET, REPORT, REPORT_BYTES, STOP
from mixr.runtime.arrays import Array, address_of
from mixr.runtime.cpu.linker import Linker
from mixr.runtime.device import Device, Timing
from mixr.runtime.plan import Plan
from mixr.support import memory
from mixr.support.errors import Error

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class CheckedDevice(Device):
    name = "the CPU"

    def __init__(self, plan: Plan, kernel: Kernel):
        self.plan, self._linker = plan, Linker()
        self._entry = Entry(self._linker.link(kernel.binary, [kernel.name])[kernel.name])
        self._budget = max(memory.find_available_bytes() or 2**62, 0)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """The nest gets a thread of its own, so that Ctrl-C can end a loop that an edit made endless."""
        (launch,) = self.plan.launches
        spaces = {"argument": inputs, "constant": self.plan.constants, "result": outputs}
        buffers = [spaces[each.space][each.number] for each in launch.buffers]
        state = np.zeros(max(launch.scratch_bytes, REPORT + REPORT_BYTES), np.uint8)
        state[BUDGET:][:8].view(np.int64)[0] = self._budget

        def call() -> None:
            addresses = np.array([address_of(buffer) for buffer in buffers], np.uint64)
            self._entry(address_of(addresses), address_of(state))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        try:
            thread.join()
        finally:
            state[STOP] = 1
        if report := state[REPORT:][:REPORT_BYTES].tobytes().rstrip(b"\0"):
            location, _, message = report.decode(errors="replace").rpartition("\n")
            raise Error(message, location or None)

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        def measure() -> float:
            start = time.perf_counter()
            self.run(inputs, outputs)
            return time.perf_counter() - start

        seconds = statistics.median(measure() for _ in range(repeats))
        return Timing([seconds], seconds)

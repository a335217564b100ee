"""Each kind of device implements this interface to run a program's launch plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mixr.runtime.arrays import Array
from mixr.support.errors import Error

POISON = 255
"""Bytes of all ones are a NaN or -1, so a read of what no kernel wrote shows in a result."""


class Timing(NamedTuple):
    """A timing has the median seconds of each launch alone, and of all of them in a row."""

    per_launch: list[float]
    total: float


class Device:
    """A device holds one loaded plan, on the CPU, on a GPU or in the simulator."""

    name: str

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Run the plan on flat host buffers. Gaps in the outputs keep what they hold."""
        raise NotImplementedError

    def run_poisoned(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Run the plan after filling its workspace with POISON, so that no stale value is right.

        A device that keeps its workspace from one run to the next overrides this.
        """
        self.run(inputs, outputs)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        """Enqueue the kernels in a stream, on tensors that are already in device memory."""
        raise Error(
            f"launch takes device tensors, but this program runs on {self.name}: call it instead"
        )

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        """Time the plan's launches. The outputs get the results, as they do from `run`."""
        raise Error(f"{self.name} cannot time kernels")

"""Each kind of device implements this interface to run a program's launch plan."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from mixr.runtime.arrays import Array, copy_elements, wrap_address
from mixr.runtime.binding import Binder, Binding, Words
from mixr.runtime.plan import TensorSpec
from mixr.support.errors import Error

POISON = 255
"""Bytes of all ones are a NaN or -1, so a read of what no kernel wrote shows in a result."""


class Timing(NamedTuple):
    """A timing has the median seconds of each launch alone, and of all of them in a row."""

    per_launch: list[float]
    total: float


class Device:
    """A device holds one loaded plan, on the CPU, on a GPU or in the simulator.

    It runs one binding of that plan. For a plan with symbols, `bind` gives a device for each binding.
    """

    name: str

    def __init__(self, binder: Binder):
        self.binder = binder
        results = enumerate(binder.plan.results)
        self._overwrites = [(x.overwrites, i) for i, x in results if x.overwrites is not None]
        """Each pair has the number of an argument, and that of the result that overwrites it."""
        if not binder.plan.ranges:
            self._adopt(binder.bind({}))

    def bind(self, binding: Binding) -> Self:
        """Return a device for one call's sizes, which shares all that this one has loaded."""
        bound = copy.copy(self)
        bound._adopt(binding)
        return bound

    def _adopt(self, binding: Binding) -> None:
        """Set up what belongs to one binding."""
        self.binding = binding

    def _copy_overwritten(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Give each result the argument that it overwrites, unless it has that very memory."""
        for argument, result in self._overwrites:
            copy_elements(inputs[argument], outputs[result], self.binding.results[result])

    def _list_copies(self, addresses: Sequence[int]) -> list[tuple[int, int, TensorSpec]]:
        """Return where each overwritten argument is, and where it must go, if that is elsewhere."""
        results, count = self.binding.results, len(self.binding.arguments)
        return [
            (addresses[argument], addresses[count + result], results[result])
            for argument, result in self._overwrites
            if addresses[argument] != addresses[count + result]
        ]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Run the plan on flat host buffers. Gaps in the outputs keep what they hold."""
        raise NotImplementedError

    def run_at(self, addresses: Sequence[int], stream: int) -> None:
        """Run the plan on the arguments and results at these addresses of the device's own memory."""
        count, tensors = len(self.binding.arguments), self.binding.arguments + self.binding.results
        flat = [wrap_address(at, x.size, x.dtype.numpy) for at, x in zip(addresses, tensors)]
        self.run(flat[:count], flat[count:])

    def repeat_at(self, table: Words, stream: int) -> None:
        """Do as `run_at` for each row of a table, in order."""
        for addresses in table.tolist():
            self.run_at(addresses, stream)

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
        """Time the plan's launches. The outputs get the results, unless they overwrite arguments."""
        raise Error(f"{self.name} cannot time kernels")

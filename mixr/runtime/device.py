"""What each kind of device does for a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mixr.runtime.arrays import Array
from mixr.support.errors import Error


class Timing(NamedTuple):
    """Median seconds: of each launch alone, and of them all in a row."""

    per_launch: list[float]
    total: float


class Device:
    name: str

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Run the plan on flat host buffers. Gaps in the outputs keep what they hold."""
        raise NotImplementedError

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        raise Error(
            f"launch takes device tensors, but this program runs on {self.name}: call it instead"
        )

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> Timing:
        """The outputs get the results, as they do from `run`."""
        raise Error(f"{self.name} cannot time kernels")

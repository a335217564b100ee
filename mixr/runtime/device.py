"""What each kind of device does for a program."""

from collections.abc import Sequence
from typing import Any

from mixr.errors import Error
from mixr.runtime.arrays import Array


class Device:
    name: str

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Run the plan on flat host buffers. Gaps in the outputs keep what they hold."""
        raise NotImplementedError

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        raise Error(
            f"launch takes device tensors, but this program runs on {self.name}: call it instead"
        )

    def time(self, inputs: Sequence[Array], outputs: Sequence[Array], repeats: int) -> list[float]:
        """The median seconds of each launch."""
        raise Error(f"{self.name} cannot time kernels")

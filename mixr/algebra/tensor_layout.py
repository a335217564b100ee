"""A tensor map's layout is plain data, which both the IR and a saved launch plan hold."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorLayout:
    """A tensor map holds this beside its address. `host.tensor_map` says what each list means."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()

    @property
    def box_elements(self) -> int:
        return math.prod(self.box)

    @property
    def layout(self) -> tuple[tuple[int, ...], ...]:
        return self.shape, self.strides, self.box, self.steps, self.lower, self.upper

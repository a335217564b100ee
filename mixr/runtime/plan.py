"""A function's launch plan as plain data. Every device runs this and nothing else."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray

from mixr.algebra.hints import SizeRange
from mixr.algebra.index import packed_strides
from mixr.algebra.tensor_layout import TensorLayout
from mixr.dtypes import DType

Space = Literal["argument", "result", "constant", "workspace", "prepared"]

CHECKED = "checked loops"
"""A launch with this `config` is a function of plain loop nests, which may report an error."""
FIRST_PARAMETER = 2
"""A launch's words have its blocks and its scratch bytes before the kernel's parameters."""


@dataclass(frozen=True)
class TensorSpec:
    """An argument or a result. `size` counts the elements of its flat buffer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    overwrites: int | None = None
    """A result's memory must hold this argument when the launches start. They use only that memory."""

    def with_numbers(
        self, shape: tuple[int, ...], strides: tuple[int, ...], size: int
    ) -> "TensorSpec":
        """Return a symbolic tensor at one call's sizes."""
        bound = TensorSpec(self.name, self.dtype, shape, strides, size, self.overwrites)
        if self.is_row_major:  # It is so at all sizes, which spares each call the proof.
            vars(bound)["is_row_major"] = True
        return bound

    @cached_property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, packed_strides(self.shape))
        return self.size == self.count and all(n == 1 or a == b for n, a, b in steps)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True)
class BufferSlice:
    """A buffer of `count` elements, from byte `offset` of the memory with that `number` in its `space`."""

    space: Space
    number: int
    offset: int
    dtype: DType
    count: int

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.bytes

    @property
    def end(self) -> int:
        return self.offset + self.bytes


@dataclass(frozen=True, kw_only=True)
class TensorMapArgument(TensorLayout):
    """A launch's argument that the device encodes as a tensor map for TMA."""

    buffer: BufferSlice


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. `operations` and `bytes` are the least work that it must do."""

    kernel: str
    blocks: int
    threads: int
    scratch_bytes: int
    arguments: tuple[BufferSlice | TensorMapArgument, ...]
    pdl: bool = False
    """Whether it may overlap the launch before it, by programmatic dependent launch (PDL)."""
    config: str = ""
    """The `perf_config` that gives its schedule."""
    operations: int = 0
    bytes: int = 0
    unit: str = ""
    """The type in which it multiplies."""
    continues: bool = False
    """Whether it does more of the same kernel op as the launch before it."""
    joins: int = 0
    """It also does the work of so many of the kernel ops that follow its first."""
    sizes: tuple[int, ...] = ()
    """The kernel's last parameters get these values."""
    when: tuple[int, ...] = ()
    """In a symbolic plan, it runs only where each of these is at least 0."""
    requires: tuple[int, ...] = ()
    """If it runs, each of these must be at least 0 too."""

    @property
    def buffers(self) -> list[BufferSlice]:
        return [
            given if isinstance(given, BufferSlice) else given.buffer for given in self.arguments
        ]

    def list_words(self) -> list[BufferSlice | int]:
        """Return all that may differ from call to call, in the order in which devices take it.

        That is the blocks, the scratch bytes, the kernel's parameters, and each tensor map's layout.
        """
        maps = (given for given in self.arguments if isinstance(given, TensorMapArgument))
        layouts = (n for given in maps for numbers in given.layout for n in numbers)
        return [self.blocks, self.scratch_bytes, *self.buffers, *self.sizes, *layouts]


@dataclass(frozen=True)
class Plan:
    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    constants: tuple[NDArray[Any], ...]
    workspace_bytes: int
    launches: tuple[Launch, ...]
    init_launches: tuple[Launch, ...] = ()
    """These run once, before any call, and fill the `prepared` space from the constants."""
    allocations: tuple[BufferSlice, ...] = ()
    """These are the results and intermediates, in the order in which fusion made them."""
    ranges: Mapping[str, SizeRange] = field(default_factory=dict)
    """A plan with symbols is a template: its numbers may be sizes, and each workspace or prepared
    buffer has a number of its own and no place yet. A `Binder` fits it to each call."""
    requires: tuple[int, ...] = ()
    """A template holds only where each of these sizes is at least 0."""

    @property
    def is_checked(self) -> bool:
        """This says whether its one launch runs plain loop nests, in place of all of a graph's kernels."""
        return [launch.config for launch in self.launches] == [CHECKED]

    @property
    def launch_groups(self) -> list[list[int]]:
        """This has the numbers of each kernel op's launches. A split reduction has several."""
        groups: list[list[int]] = []
        for number, launch in enumerate(self.launches):
            if not launch.continues or not groups:
                groups.append([])
            groups[-1].append(number)
        return groups

    @property
    def prepared_bytes(self) -> int:
        buffers = (buffer for launch in self.init_launches for buffer in launch.buffers)
        return max((buffer.end for buffer in buffers if buffer.space == "prepared"), default=0)

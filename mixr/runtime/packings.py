"""A packing is the init launches that together fill some buffers of a plan's `prepared` space."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from mixr.algebra.sizes import is_symbolic
from mixr.backends.machine_code import Kernel
from mixr.runtime.arrays import Array
from mixr.runtime.plan import BufferSlice, Launch, Plan
from mixr.support.arena import align

Region = tuple[int, int, int]
"""A prepared buffer is known by its number, its offset and its bytes."""


@dataclass(frozen=True)
class Packing:
    """A packing has its launches, by their numbers among the plan's kernels, and its buffers' bytes."""

    launches: dict[int, Launch]
    regions: dict[Region, int]

    @cached_property
    def is_fixed(self) -> bool:
        """This says whether it gives the same data in every call, and so need run only once.

        A launch's `when` matters only if it chooses between launches.
        """
        launches = self.launches.values()
        if not launches or (len(launches) > 1 and any(launch.when for launch in launches)):
            return False
        words = [word for launch in launches for word in (*launch.list_words(), *launch.requires)]
        return not any(
            word.space not in ("constant", "prepared") or is_symbolic(word.count)
            if isinstance(word, BufferSlice)
            else is_symbolic(word)
            for word in words
        )

    @cached_property
    def offsets(self) -> dict[Region, int]:
        """The buffers of a fixed packing lie one after another."""
        return dict(zip(self.regions, accumulate(map(align, self.regions.values()), initial=0)))

    @property
    def bytes(self) -> int:
        return max(
            (self.offsets[region] + size for region, size in self.regions.items()), default=0
        )

    def list_words(self, launch: Launch, constants: Sequence[int], start: int) -> list[int]:
        """Return the words of one of its launches, given the constants' addresses and its own."""

        def locate(buffer: BufferSlice) -> int:
            if buffer.space == "constant":
                return constants[buffer.number] + buffer.offset
            return start + self.offsets[region_of(buffer)]

        return [locate(x) if isinstance(x, BufferSlice) else x for x in launch.list_words()]

    def list_constants(self) -> list[int]:
        buffers = (buffer for launch in self.launches.values() for buffer in launch.buffers)
        return [x.number for x in buffers if x.space == "constant"]

    def list_sources(self, plan: Plan) -> list[Array]:
        return [plan.constants[number] for number in self.list_constants()]

    def identify(self, plan: Plan, kernels: Sequence[Kernel]) -> Hashable:
        """Return a key that is equal for the same code on the same arrays, as long as those live."""

        def describe(word: BufferSlice | int) -> Hashable:
            if not isinstance(word, BufferSlice):
                return word
            if word.space == "constant":
                return replace(word, number=id(plan.constants[word.number]))
            return replace(word, number=0, offset=self.offsets[region_of(word)])

        return tuple(
            (_digest_code(kernels[number]), launch.threads, *map(describe, launch.list_words()))
            for number, launch in self.launches.items()
        )


@dataclass(eq=False)
class Placement:
    """A placement is where some fixed data is. It keeps that memory, and its sources, alive."""

    address: int
    memory: object
    sources: Sequence[Array]


def region_of(buffer: BufferSlice) -> Region:
    return buffer.number, buffer.offset, buffer.bytes


def list_packings(plan: Plan) -> list[Packing]:
    """Group a plan's init launches. A prepared buffer that none of them fills has a packing too."""
    packings: dict[Region | int, Packing] = {}
    for number, launch in enumerate(plan.init_launches, len(plan.launches)):
        launches, regions = {number: launch}, _measure_regions(launch)
        for other in [packings[region] for region in regions if region in packings]:
            launches, regions = launches | other.launches, other.regions | regions
        merged = Packing(dict(sorted(launches.items())), regions)
        packings |= dict.fromkeys(regions or [number], merged)
    for launch in plan.launches:
        for region, size in _measure_regions(launch).items():
            packings.setdefault(region, Packing({}, {region: size}))
    return list({id(packing): packing for packing in packings.values()}.values())


def _measure_regions(launch: Launch) -> dict[Region, int]:
    return {region_of(x): x.bytes for x in launch.buffers if x.space == "prepared"}


def _digest_code(kernel: Kernel) -> bytes:
    code = kernel._llvm.encode() or kernel.binary
    return hashlib.sha256(code.replace(kernel.name.encode(), b"\0")).digest()

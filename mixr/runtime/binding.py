"""Bind a plan to the sizes of one call: choose its launches, lay out its arena, and fill in its words.

A launch is a row of 64-bit words (`Launch.list_words`), and each word is a base address plus a number.
A `Binder` lists the words of all launches once, so that a binding takes one pass over the distinct
sizes and a few array operations. A static plan has just one binding.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixr.algebra import sizes
from mixr.algebra.samples import format_values
from mixr.algebra.sizes import Unfit
from mixr.runtime.input_shapes import InputShapes, format_size
from mixr.runtime.packings import Packing, Region, list_packings, region_of
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument, TensorSpec
from mixr.runtime.size_table import SizeTable, list_assumptions
from mixr.support import limits
from mixr.support.arena import align, place_buffers
from mixr.support.errors import Error, OutOfMemory
from mixr.support.memory import format_bytes

Words = NDArray[np.int64]
Indices = NDArray[np.intp]

NO_BASE, WORKSPACE_BASE, FIRST_TENSOR_BASE = range(3)
"""The bases are 0, the workspace, and then each argument, result, constant and fixed packing."""
MAX_WORKSPACE_BYTES = 1 << 62


@dataclass(eq=False)
class Binding:
    """A binding is what a device needs to run a plan at one set of sizes."""

    values: dict[str, int]
    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    launches: Indices
    """These launches run, in this order. They have the numbers of their kernels."""
    repack_count: int
    """So many of the first are init launches, whose data differs from call to call."""
    starts: Indices
    """Each launch's words start at one of these."""
    bases: Indices
    addends: Words
    offsets: Words
    """Each slot of the binder has this offset in the workspace."""
    workspace_bytes: int
    memory_bytes: int
    """This counts the workspace, and after it what the init launches of a call write."""
    scratch_bytes: int

    def resolve(self, addresses: Words) -> Words:
        """Return the words of all the launches, given the address of each base."""
        return addresses[self.bases] + self.addends


class _Repacking(NamedTuple):
    """This is a packing that runs in each call. It has positions in the binder's order of launches."""

    writers: list[int]
    readers: list[int]
    slots: list[int]


class _Pairs(NamedTuple):
    """These are some numbers, each with the position of the launch that it belongs to."""

    owners: Indices
    numbers: Indices

    @staticmethod
    def of(lists: Iterable[Iterable[int]]) -> "_Pairs":
        pairs = [(owner, n) for owner, each in enumerate(lists) for n in dict.fromkeys(each)]
        return _Pairs(*np.array(pairs, np.intp).reshape(-1, 2).T.copy())


class Binder:
    """A binder makes the bindings of one plan. A slot is a buffer that each binding places anew."""

    def __init__(self, plan: Plan):
        self.plan, self.launches = plan, plan.launches + plan.init_launches
        names, shapes = [x.name for x in plan.arguments], [x.shape for x in plan.arguments]
        self.inputs = InputShapes(names, shapes)
        packings = list_packings(plan)
        self.packings = [packing for packing in packings if packing.is_fixed]
        repackings = [packing for packing in packings if not packing.is_fixed]
        order = sorted(number for packing in repackings for number in packing.launches)
        self._repack_count = len(order)
        self._order = np.array([*order, *range(len(plan.launches))], np.intp)
        launches = [self.launches[number] for number in self._order]

        self._table, self._slot_rows = SizeTable(), [0]
        self.workspace_slots: dict[int, int] = {}
        self._prepared: dict[Region, tuple[int, int, int]] = {}
        self._repackings = self._place_packings(repackings, launches)
        self._tabulate_words(launches)
        self._tensor_rows = list(map(self._tabulate_tensor, plan.arguments + plan.results))
        self._conditions: dict[int, int] = {}
        """The row of each requirement maps to its size."""
        self._tabulate_conditions(launches)
        self._evaluate = self._table.build_evaluator()

    def list_bases(self, constants: Sequence[int], packings: Sequence[int]) -> Words:
        """Return the address of each base, with 0 for those that only a call knows."""
        return np.array([*[0] * self._first_bases["constant"], *constants, *packings], np.int64)

    def bind(self, values: sizes.Values) -> Binding:
        """Return the binding for some values of the symbols, or raise `Unfit`."""
        values = {name: values[name] for name in self.plan.ranges}
        self.inputs.check_ranges(values, self.plan.ranges)
        self.inputs.check_ranges(values, self.inputs.least_ranges)
        numbers = self._evaluate(values)
        words, is_negative = _convert_to_words(numbers)
        running = self._choose_launches(is_negative, values)
        offsets, workspace_bytes, memory_bytes = self._lay_out(running, numbers)

        lengths, chosen = self._lengths[running], np.repeat(running, self._lengths)
        starts = lengths.cumsum() - lengths
        addends = words[self._word_rows[chosen]] + offsets[self._word_slots[chosen]]
        tensors, count = self._bind_tensors(numbers), len(self.plan.arguments)
        return Binding(
            values,
            tensors[:count],
            tensors[count:],
            self._order[running],
            int(running[: self._repack_count].sum()),
            starts,
            self._word_bases[chosen],
            addends,
            offsets,
            workspace_bytes,
            memory_bytes,
            int(addends[starts + 1].max(initial=0)),
        )

    @cached_property
    def largest_memory_bytes(self) -> int:
        """This is a call's memory where each symbol has its greatest value, or 0 if that is unknown."""
        values = {name: each.high for name, each in self.plan.ranges.items() if each.high}
        try:
            return self.bind(values).memory_bytes if len(values) == len(self.plan.ranges) else 0
        except Error:  # The greatest values need not be possible all at once.
            return 0

    @cached_property
    def constants_of_calls(self) -> list[int]:
        """A call may read the constants of these numbers. Others are only packed, once."""
        buffers = (x for number in self._order for x in self.launches[number].buffers)
        return sorted({x.number for x in buffers if x.space == "constant"})

    # ---- Once for a plan

    @cached_property
    def _first_bases(self) -> dict[str, int]:
        results = FIRST_TENSOR_BASE + len(self.plan.arguments)
        constants = results + len(self.plan.results)
        packings = constants + len(self.plan.constants)
        return {
            "argument": FIRST_TENSOR_BASE,
            "result": results,
            "constant": constants,
            "prepared": packings,
        }

    def _add_slot(self, size: int) -> int:
        self._slot_rows.append(self._table.add(size))
        return len(self._slot_rows) - 1

    def _place_packings(
        self, repackings: list[Packing], launches: list[Launch]
    ) -> list[_Repacking]:
        """Give each prepared buffer its base, and an offset from that or else a slot."""
        for base, packing in enumerate(self.packings, self._first_bases["prepared"]):
            for region, offset in packing.offsets.items():
                self._prepared[region] = base, self._table.add(offset), 0
        owners: dict[Region, _Repacking] = {}
        placed = [_Repacking([], [], []) for _ in repackings]
        for packing, own in zip(repackings, placed):
            for region, size in packing.regions.items():
                own.slots.append(slot := self._add_slot(size))
                self._prepared[region], owners[region] = (WORKSPACE_BASE, 0, slot), own
        for position, launch in enumerate(launches if owners else ()):
            for buffer in launch.buffers:
                if buffer.space == "prepared" and (own := owners.get(region_of(buffer))):
                    (own.writers if position < self._repack_count else own.readers).append(position)
        return placed

    def _tabulate_words(self, launches: list[Launch]) -> None:
        listed = [list(map(self._locate, launch.list_words())) for launch in launches]
        self._lengths = np.array(list(map(len, listed)), np.intp)
        columns = np.array([word for words in listed for word in words], np.intp).reshape(-1, 3)
        self._word_bases, self._word_rows, self._word_slots = columns.T.copy()
        own = set(self.workspace_slots.values())
        self._uses = _Pairs.of([slot for _, _, slot in words if slot in own] for words in listed)

    def _locate(self, word: BufferSlice | int) -> tuple[int, int, int]:
        """Return a word's base, and the row and the slot whose values are added to that."""
        if not isinstance(word, BufferSlice):
            return NO_BASE, self._table.add(word), 0
        if word.space == "prepared":
            return self._prepared[region_of(word)]
        if word.space != "workspace":
            return self._first_bases[word.space] + word.number, self._table.add(word.offset), 0
        if self.plan.ranges and word.number not in self.workspace_slots:
            self.workspace_slots[word.number] = self._add_slot(word.end)
        return (
            WORKSPACE_BASE,
            self._table.add(word.offset),
            self.workspace_slots.get(word.number, 0),
        )

    def _tabulate_tensor(self, tensor: TensorSpec) -> list[int] | None:
        numbers = *tensor.shape, *tensor.strides, tensor.size
        return list(map(self._table.add, numbers)) if sizes.is_symbolic(*numbers) else None

    def _tabulate_conditions(self, launches: list[Launch]) -> None:
        """List when each launch runs, and what it and the whole plan require. A static plan just runs."""
        assumptions_of = cache(list_assumptions)

        def tabulate(required: Iterable[int], used: Iterable[int]) -> list[int]:
            assumed = [x for n in used if isinstance(n, sizes.Size) for x in assumptions_of(n)]
            rows = {self._table.add(size): size for size in [*required, *assumed]}
            self._conditions |= rows
            return list(rows)

        def tabulate_launch(x: Launch) -> list[int]:
            words = [
                word.count if isinstance(word, BufferSlice) else word for word in x.list_words()
            ]
            maps = [given for given in x.arguments if isinstance(given, TensorMapArgument)]
            extents = [n - 1 for given in maps for n in given.shape]  # TMA takes no empty tensor.
            return tabulate([*x.requires, *extents], [*words, *x.when, *x.requires])

        plan, launches = self.plan, launches if self.plan.ranges else []
        lengths = [n for x in plan.arguments + plan.results for n in (*x.shape, *x.strides, x.size)]
        self._required = np.array(tabulate(plan.requires, [*plan.requires, *lengths]), np.intp)
        self._when = _Pairs.of(map(self._table.add, [*x.when, x.blocks - 1]) for x in launches)
        self._requires = _Pairs.of(map(tabulate_launch, launches))

    # ---- Once for a binding

    def _choose_launches(
        self, is_negative: NDArray[Any], values: sizes.Values
    ) -> NDArray[np.bool_]:
        """Return which launches run, and refuse values at which one of those would be wrong."""
        running = np.ones(len(self._order), np.bool_)
        running[self._when.owners[is_negative[self._when.numbers]]] = False
        for each in self._repackings if values else ():
            running[each.writers] &= running[each.readers].any()
        needed = self._requires.numbers[running[self._requires.owners]]
        for rows in self._required, needed:
            if (broken := rows[is_negative[rows]]).size:
                raise refuse_requirement(self._conditions[broken[0]], values)
        return running

    def _lay_out(
        self, running: NDArray[np.bool_], numbers: Sequence[int]
    ) -> tuple[Words, int, int]:
        """Return the offset of each slot, the bytes of the workspace, and those of all the slots."""
        is_used = running[self._uses.owners]
        slots, times = self._uses.numbers[is_used].tolist(), self._uses.owners[is_used].tolist()
        last, first = dict(zip(slots, times)), dict(zip(reversed(slots), reversed(times)))
        lengths = [numbers[self._slot_rows[slot]] for slot in last]
        starts = place_buffers(zip(lengths, map(first.__getitem__, last), last.values()))
        end = workspace_bytes = max([self.plan.workspace_bytes, *map(int.__add__, starts, lengths)])
        slots = list(last)
        for each in self._repackings:
            for slot in each.slots if running[each.writers + each.readers].any() else ():
                slots.append(slot)
                starts.append(align(end))
                end = starts[-1] + max(numbers[self._slot_rows[slot]], 0)
        if end >= MAX_WORKSPACE_BYTES:
            raise OutOfMemory(f"a call of this program needs {format_bytes(end)} of memory")
        offsets = np.zeros(len(self._slot_rows), np.int64)
        offsets[slots] = starts
        return offsets, workspace_bytes, end

    def _bind_tensors(self, numbers: Sequence[int]) -> tuple[TensorSpec, ...]:
        bound: list[TensorSpec] = []
        for tensor, rows in zip(self.plan.arguments + self.plan.results, self._tensor_rows):
            if rows:
                *axes, size = map(numbers.__getitem__, rows)
                shape, strides = tuple(axes[: len(tensor.shape)]), tuple(axes[len(tensor.shape) :])
                tensor = tensor.with_numbers(shape, strides, size if all(shape) else 0)
                limits.ELEMENTS.check(size, tensor.name)
            bound.append(tensor)
        return tuple(bound)


def refuse_requirement(size: int, values: sizes.Values) -> Unfit:
    own = {name: values[name] for name in sizes.find_symbols(size) if name in values}
    where = f", which fails at {format_values(own)}" if own else ""
    return Unfit(f"the program for all sizes needs {format_size(size)} to be at least 0{where}")


def _convert_to_words(numbers: Sequence[int]) -> tuple[Words, NDArray[np.bool_]]:
    """Return numbers as 64-bit words, which wrap, and whether each number is below 0."""
    try:
        words = np.array(numbers, np.int64)
    except OverflowError:
        words = np.array([n % 2**64 for n in numbers], np.uint64).view(np.int64)
        return words, np.array([n < 0 for n in numbers])
    return words, words < 0

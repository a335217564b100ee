"""The interpreter runs one call of a staged program: it follows the driver, and launches the stages."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from mixr.algebra import sizes
from mixr.algebra.samples import format_values
from mixr.runtime.input_shapes import Shape, format_size
from mixr.runtime.program import StaticProgram
from mixr.runtime.staged.driver import Body, Branch, Call, Driver, Loop, ReadSizes, Requirement
from mixr.runtime.staged.memory import Span, StageMemory
from mixr.support.errors import Error

Values = dict[str, int]
Observer = Callable[[Call, Values, StaticProgram, list[Span]], None]
"""An observer is shown each run of a stage: the call, the sizes, the bound stage and its inputs."""

WORD, BYTE = np.dtype(np.int64), np.dtype(np.uint8)
MAX_TRIPS_AT_ONCE = 1024
"""A device is given at most so many trips of a loop in one table. The number is even."""


class Interpreter:
    """`bind` gives a numbered stage at some sizes."""

    def __init__(
        self,
        driver: Driver,
        bind: Callable[[int, Values], StaticProgram],
        memory: StageMemory,
        observer: Observer | None = None,
    ):
        self.driver, self.bind, self.memory, self.observer = driver, bind, memory, observer
        self._spans: dict[int, Span] = {}
        self._nothing = memory.allocate(1)
        """This stands for each tensor that has only a length."""
        self._destinations: Mapping[int, Span] = {}

    def run(
        self, inputs: Sequence[Span], values: Values, destinations: Mapping[int, Span]
    ) -> list[Span]:
        """Return the results, and add the sizes from data to `values`.

        A stage writes a tensor that has a destination straight there.
        """
        self._destinations = destinations
        return self._run_body(self.driver.body, inputs, values)

    def _run_body(self, body: Body, arguments: Sequence[Span], values: Values) -> list[Span]:
        try:
            results = self._run_steps(body, arguments, values)
        except Error:
            _check_requirements(body.requires, values)  # That names the node whose stage failed.
            raise
        _check_requirements(body.requires, values)
        return results

    def _run_steps(self, body: Body, arguments: Sequence[Span], values: Values) -> list[Span]:
        spans = self._spans
        spans.update(zip(body.arguments, arguments))
        for step, freed in zip(body.steps, body.last_uses):
            operands = [spans.get(number, self._nothing) for number in step.operands]
            match step:
                case Call():
                    results = self._call(step, operands, values)
                case ReadSizes():
                    found = self.memory.read(operands[0], len(step.sizes), WORD).tolist()
                    results = []
                    _define(step.sizes, found, values, step.location)
                case Branch():
                    results = self._branch(step, operands[0], values)
                case Loop():
                    results = self._loop(step, operands, values)
            spans.update(zip(step.results, results))
            del operands, results
            for number in freed:
                del spans[number]
        results = [spans[number] for number in body.results]
        for number in *body.arguments, *(x for step in body.steps for x in step.results):
            spans.pop(number, None)
        return results

    def _call(self, call: Call, operands: list[Span], values: Values) -> list[Span]:
        if 0 in values.values() and all(0 in x for x in self._measure(call.results, values)):
            return [self.memory.allocate(0) for _ in call.results]  # Its kernels may not hold here.
        stage = self.bind(call.stage, values)
        if self.observer:
            self.observer(call, values, stage, operands)
        results = [
            self._destinations.get(number) or self.memory.allocate(tensor.bytes)
            for number, tensor in zip(call.results, stage._results)
        ]
        addresses = [span.address for span in operands + results]
        self.memory.run(stage, addresses)
        return results

    def _is_true(self, condition: Span) -> bool:
        return bool(self.memory.read(condition, 1, BYTE)[0])

    def _measure(self, numbers: Iterable[int], values: Values) -> list[Shape]:
        """Return the shapes of some tensors. A symbol of a trip that never ran counts as 0."""
        shapes = (self.driver.tensors[number].shape for number in numbers)
        return [tuple([sizes.estimate(n, lambda x: values.get(x, 0)) for n in x]) for x in shapes]

    def _count_bytes(self, number: int, shape: Shape) -> int:
        return math.prod(shape) * self.driver.tensors[number].dtype.bytes

    def _match(
        self, numbers: Sequence[int], shapes: Sequence[Shape], values: Values, location: str
    ) -> None:
        for number, shape in zip(numbers, shapes):
            _define(self.driver.tensors[number].shape, shape, values, location)

    def _branch(self, branch: Branch, condition: Span, values: Values) -> list[Span]:
        body, inner = branch.then if self._is_true(condition) else branch.otherwise, dict(values)
        results = self._run_body(body, (), inner)
        self._match(branch.results, self._measure(body.results, inner), values, branch.location)
        return results

    # ---- Loops

    def _loop(self, loop: Loop, operands: list[Span], values: Values) -> list[Span]:
        body, count = loop.body, loop.states
        limit = sizes.estimate(loop.limit[0], values.__getitem__) if loop.limit else None
        shapes, inner = self._measure(loop.operands[:count], values), dict(values)
        self._match(body.arguments[:count], shapes, inner, loop.location)
        slices = [
            self._align(span, self._count_bytes(number, shape), limit or 0)
            for span, number, shape in zip(
                operands[count:],
                body.arguments[count:],
                self._measure(body.arguments[count:], inner),
            )
        ]
        if limit and self._can_repeat(loop, shapes, inner):
            results = self._repeat(loop, limit, operands[:count], slices, inner)
            shapes += [(limit, *shape) for shape in self._measure(body.results[count:], inner)]
        else:
            results, shapes = self._iterate(loop, limit, operands[:count], shapes, slices, values)
        self._match(loop.results, shapes, values, loop.location)
        return results

    def _align(self, rows: Span, size: int, count: int) -> tuple[Span, int]:
        """Return some rows where a stage can take each, and the pitch from one to the next."""
        if not (gap := -size % self.memory.ALIGNMENT) or count < 2:
            return rows, size
        padded = self.memory.allocate((size + gap) * count)
        self.memory.copy_rows(padded, rows, size, count, (size + gap, size))
        return padded, size + gap

    def _can_repeat(self, loop: Loop, shapes: list[Shape], values: Values) -> bool:
        """Tell whether each trip is the same one call, so that the device can run all by itself."""
        match loop.body.steps:
            case [Call() as call] if call.results == loop.body.results:
                is_steady = self._measure(call.results[: loop.states], values) == shapes
                return is_steady and not loop.conditional and not self.observer
            case _:
                return False

    def _repeat(
        self,
        loop: Loop,
        trips: int,
        states: list[Span],
        slices: list[tuple[Span, int]],
        values: Values,
    ) -> list[Span]:
        """Run all trips from a table of addresses. Each state goes to and fro between two buffers."""
        memory, body, (call,) = self.memory, loop.body, loop.body.steps
        assert isinstance(call, Call)
        _check_requirements(body.requires, values)
        stage = self.bind(call.stage, values)
        lengths = [tensor.bytes for tensor in stage._results]
        pairs = [(memory.allocate(n), memory.allocate(n)) for n in lengths[: loop.states]]
        pitches = [n + -n % memory.ALIGNMENT for n in lengths[loop.states :]]
        stacks = [(memory.allocate(trips * pitch), pitch) for pitch in pitches]
        spare = self._nothing
        for first in range(0, trips, MAX_TRIPS_AT_ONCE):
            trip = np.arange(first, min(first + MAX_TRIPS_AT_ONCE, trips))
            row = trips - 1 - trip if loop.reverse else trip
            written = [np.where(trip % 2, b.address, a.address) for a, b in pairs]
            written += [span.address + row * pitch for span, pitch in stacks]
            read = [
                np.where(trip == 0, initial.address, np.where(trip % 2, a.address, b.address))
                for initial, (a, b) in zip(states, pairs)
            ]
            own = dict(zip(body.arguments, read + [x.address + row * n for x, n in slices]))
            table = np.empty((len(trip), len(call.operands) + len(written)), np.int64)
            columns = [
                own[x] if x in own else self._spans.get(x, spare).address for x in call.operands
            ]
            for i, column in enumerate(columns + written):
                table[:, i] = column
            memory.repeat(stage, table)
        results = [pair[(trips - 1) % 2] for pair in pairs]
        for (stack, pitch), size in zip(stacks, lengths[loop.states :]):
            results.append(stack if pitch == size else memory.allocate(trips * size))
            if pitch != size:
                memory.copy_rows(results[-1], stack, size, trips, (size, pitch))
        return results

    def _iterate(
        self,
        loop: Loop,
        limit: int | None,
        states: list[Span],
        shapes: list[Shape],
        slices: list[tuple[Span, int]],
        values: Values,
    ) -> tuple[list[Span], list[Shape]]:
        """Run trip by trip. Return the results and their shapes."""
        body, count, trip = loop.body, loop.states, 0
        stacked, inner = body.results[count:], dict(values)
        stacks = [_Stack(self.memory, None if loop.conditional else limit) for _ in stacked]
        items: list[Shape] | None = None
        while (limit is None or trip < limit) and (
            not loop.conditional or self._is_true(states[0])
        ):
            self._match(body.arguments[:count], shapes, inner := dict(values), loop.location)
            row = (limit or 0) - 1 - trip if loop.reverse else trip
            given = [*states, *(span.advance(row * pitch) for span, pitch in slices)]
            results, measured = (
                self._run_body(body, given, inner),
                self._measure(body.results, inner),
            )
            if items not in (None, measured[count:]):
                change = f"{items} in one trip, and {measured[count:]} in the next"
                raise Error(f"what it stacks has the shapes {change}", loop.location)
            states, shapes, items, trip = (
                results[:count],
                measured[:count],
                measured[count:],
                trip + 1,
            )
            for stack, span, number, shape in zip(stacks, results[count:], stacked, items):
                stack.put(row, span, self._count_bytes(number, shape))
        items = self._measure(stacked, inner) if items is None else items
        return states + [x.span for x in stacks], shapes + [(trip, *shape) for shape in items]


class _Stack:
    """A stack gathers a value of each trip. Where the count of those is not known, it doubles."""

    def __init__(self, memory: StageMemory, trips: int | None):
        self._memory, self._trips, self._room = memory, trips, 0
        self.span = memory.allocate(0)

    def put(self, row: int, item: Span, size: int) -> None:
        if row >= self._room:
            room = self._trips or max(2 * self._room, 16)
            larger = self._memory.allocate(room * size)
            self._memory.copy(larger, self.span, self._room * size)
            self.span, self._room = larger, room
        self._memory.copy(self.span.advance(row * size), item, size)


def _define(declared: Sequence[int], found: Sequence[int], values: Values, location: str) -> None:
    """Give each new symbol the value at which its size is as found, and check the other sizes."""
    for size, number in zip(declared, found):
        if number < 0:
            raise Error(f"a size that it takes from data is {number}, below 0", location or None)
        symbols = sizes.find_symbols(size) if size != number else {}
        for name in (new := symbols.keys() - values.keys()):
            factor, rest = sizes.solve_for(size, symbols[name]) or (1, 0)
            value = (number - sizes.estimate(rest, values.__getitem__)) // factor
            values[name] = max(value, sizes.find_least(symbols[name]))
        if size != number and (wanted := sizes.estimate(size, values.__getitem__)) != number:
            need = f"{format_size(size)}, which is {wanted}" if symbols else wanted
            message = f"a size that it takes from data is {number}, but the model needs {need}"
            for name in new:
                del values[name]
            raise Error(message, location or None)


def _check_requirements(required: Sequence[Requirement], values: Values) -> None:
    """Those whose symbols have no values yet are passed over."""
    for each in required:
        with suppress(KeyError):
            if sizes.estimate(size := each.least, values.__getitem__) < 0:
                own = format_values({name: values[name] for name in sizes.find_symbols(size)})
                message = f"it needs {format_size(size)} to be at least 0, but its data give {own}"
                raise Error(message, each.location or None) from None

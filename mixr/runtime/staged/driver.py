"""A driver is the control flow of a staged program, as plain data. Its tensors are known by number.

`dialects/control.py` says what each step means. The field names are keys in a saved program.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from mixr.algebra.hints import SizeRange
from mixr.runtime.plan import TensorSpec


@dataclass(frozen=True)
class Call:
    """A call runs a stage. Its operands leave out the stage's weights."""

    stage: int
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class ReadSizes:
    operands: tuple[int, ...]
    sizes: tuple[int, ...]
    location: str
    results: tuple[int, ...] = ()


@dataclass(frozen=True)
class Branch:
    operands: tuple[int, ...]
    results: tuple[int, ...]
    then: Body
    otherwise: Body
    location: str


@dataclass(frozen=True)
class Loop:
    operands: tuple[int, ...]
    results: tuple[int, ...]
    body: Body
    states: int
    limit: tuple[int, ...]
    """This has the count of trips, or is empty if only the condition ends the loop."""
    conditional: bool
    reverse: bool
    location: str


Step = Call | ReadSizes | Branch | Loop


@dataclass(frozen=True)
class Requirement:
    """A body holds only where this size is at least 0."""

    least: int
    location: str


@dataclass(frozen=True)
class Body:
    """A body is the whole driver's, a branch's or a loop's."""

    arguments: tuple[int, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    requires: tuple[Requirement, ...] = ()

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """For each step, this has the body's own tensors that no later step needs."""
        last = {number: i for i, step in enumerate(self.steps) for number in step.results}
        for i, step in enumerate(self.steps):
            last |= dict.fromkeys(last.keys() & _list_used(step), i)
        freed: list[list[int]] = [[] for _ in self.steps]
        for number in last.keys() - set(self.results):
            freed[last[number]].append(number)
        return freed

    def walk(self) -> Iterator[Step]:
        """Yield each step, followed by those of its bodies."""
        for step in self.steps:
            yield step
            for body in list_bodies(step):
                yield from body.walk()


def list_bodies(step: Step) -> tuple[Body, ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Loop) else ()


def _list_used(step: Step) -> Iterator[int]:
    yield from step.operands
    for body in list_bodies(step):
        yield from body.results
        for inner in body.steps:
            yield from _list_used(inner)


@dataclass(frozen=True)
class Driver:
    name: str
    tensors: tuple[TensorSpec, ...]
    """A tensor that nothing makes has only a length, which tells a stage a symbol."""
    body: Body
    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    """These two have the names and the types that a user sees."""
    ranges: Mapping[str, SizeRange]
    requires: tuple[int, ...]
    """These two are about the symbols of the arguments."""

"""The table that says how the simulator runs each op."""

from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.ir import Operation

Handler = Callable[..., Any]
"""A handler takes the lane group and the op's operands. That of an op that may wait is a generator."""

HANDLERS: dict[type[Operation], Callable[[Any], Handler]] = {}
"""For each kind of op, the function that prepares an op's handler, once, before any thread runs."""

Prepare = TypeVar("Prepare", bound=Callable[[Any], Handler])


def handles(*op_types: type[Operation]) -> Callable[[Prepare], Prepare]:
    """Register a function in `HANDLERS`."""

    def register(prepare: Prepare) -> Prepare:
        HANDLERS.update(dict.fromkeys(op_types, prepare))
        return prepare

    return register

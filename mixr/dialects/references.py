"""Seal the references of a module, and all else that decides what they compute.

These functions are sealed:

- each reference: one that is marked `mixr.reference`, named by an `original_func`, or a twin;
- each function that a sealed one calls, unless it has a reference for the call to mean;
- each wrapper of a function that is sealed or has a reference, since it has none of its own.

The text of a module alone decides this, so the same ones are sealed after it is parsed again.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mixr.dialects import functions, sealed
from mixr.dialects.sealed import SealedOp, Symbol
from mixr.dialects.syntax import get_attr


def seal_references(module: ModuleOp) -> None:
    symbols, named = list(functions.symbols(module)), functions.symbols_by_name(module)
    references: dict[Symbol, Symbol] = {}
    for symbol in symbols:
        if functions.may_have_reference(symbol, named):
            reference = named.get(functions.reference_name(symbol) or "", symbol)
            if reference is not symbol:
                references[symbol] = reference
    marked = [each for each in symbols if functions.REFERENCE in sealed.peek(each).attributes]
    pending = [*marked, *references.values()]
    if not pending:
        return

    def list_callees(caller: Symbol) -> list[Symbol]:
        names = (
            get_attr(op, "callee") for op in sealed.peek(caller).walk() if functions.is_call(op)
        )
        return [named[name] for name in names if name in named]

    wrappers = defaultdict[Symbol, list[Symbol]](list)
    for symbol in symbols:
        if isinstance(symbol, FuncOp) and functions.is_wrapper(symbol):
            for callee in list_callees(symbol):
                wrappers[callee].append(symbol)
    pending += [wrapper for symbol in references for wrapper in wrappers[symbol]]

    reached = set[Symbol]()
    while pending:
        if (symbol := pending.pop()) not in reached:
            reached.add(symbol)
            pending += [callee for callee in list_callees(symbol) if callee not in references]
            pending += wrappers[symbol]
    for symbol in reached:
        if isinstance(symbol, FuncOp):
            sealed.seal(symbol)


@contextmanager
def unseal(module: ModuleOp) -> Iterator[None]:
    """Open the seals for a step that adds or renames references. It must leave their bodies alone."""
    for symbol in list(functions.symbols(module)):
        if isinstance(symbol, SealedOp):
            sealed.unseal(symbol)
    try:
        yield
    finally:
        seal_references(module)

"""Run a pass that is not mixr's own, and check what it leaves behind."""

import inspect
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass

from mixr import plugins
from mixr.algebra.sizes import NeedsStatic
from mixr.dialects import functions
from mixr.dialects.sealed import SealedOp, peek
from mixr.dialects.syntax import location_of
from mixr.frontend import mlir
from mixr.support.errors import Error


def apply_checked(foreign: ModulePass, context: Context, module: ModuleOp) -> None:
    """Apply a pass. If it fails, leaves invalid IR or changes a reference, the error names its line."""
    references = _print_references(module)
    try:
        foreign.apply(context, module)
    except (MemoryError, BrokenPipeError):
        raise
    except NeedsStatic as need:  # The pass may work once those symbols are fixed.
        explained = _explain_failure(foreign, need)
        raise NeedsStatic(explained.message, explained.location, need.symbols) from need
    except (Exception, SystemExit) as error:
        raise _explain_failure(foreign, error) from error
    try:
        _check_attributes(module)
        _drop_stray_uses(module)
        mlir.check(module)
    except Error as error:
        where = f" at {error.location}" if error.location else ""
        message = f"the pass '{foreign.name}' left invalid IR{where}: {error.message}"
        raise Error(message, plugins.locate(type(foreign))) from None
    now = _print_references(module)
    for name, text in references.items():
        if text is not None and now.get(name, text) != text:
            message = f"the pass '{foreign.name}' changed or removed the reference of @{name}"
            raise Error(message, plugins.locate(type(foreign)))


def _check_attributes(module: ModuleOp) -> None:
    """Refuse plain Python values where attributes and types belong. No parser could put them there."""
    for op in module.walk():
        for value in (*op.attributes.values(), *op.properties.values(), *op.result_types):
            if not isinstance(value, Attribute):
                message = f"{op.name} holds a Python {type(value).__name__}, not an xDSL attribute"
                raise Error(message, location_of(op))


def _drop_stray_uses(module: ModuleOp) -> None:
    """Unlink the ops that the pass built or detached but left out, since they still count as uses."""
    ops = set(module.walk())
    for op in ops:
        arguments = (x for region in op.regions for block in region.blocks for x in block.args)
        for value in (*op.results, *arguments):
            for stray in {use.operation for use in value.uses} - ops:
                stray.operands = ()


def _explain_failure(foreign: ModulePass, error: BaseException) -> Error:
    code = getattr(inspect.unwrap(type(foreign).apply), "__code__", None)
    explained = plugins.explain_error(error, [Path(code.co_filename)] if code else [])
    if explained is None:
        explained = Error(plugins.describe_exception(error), plugins.locate(type(foreign)))
    return Error(f"the pass '{foreign.name}' failed: {explained.message}", explained.location)


def _print_references(module: ModuleOp) -> dict[str, str | None]:
    """Return the text of the sealed function that each function is judged by, or None if it has none.

    A sealed function stands for itself. Only an attempt to get around the seal changes this table.
    """
    symbols, named = list(functions.symbols(module)), functions.symbols_by_name(module)
    sealed = {
        functions.name_of(symbol): mlir.text_of(peek(symbol))
        for symbol in symbols
        if isinstance(symbol, SealedOp)
    }
    table: dict[str, str | None] = {}
    for symbol in symbols:
        if functions.may_have_reference(symbol, named):
            table[functions.name_of(symbol)] = sealed.get(functions.reference_name(symbol) or "")
    return dict.fromkeys(named) | table | sealed

"""The `specialize` pass gives symbols their values, which turns a graph into one with static shapes."""

from dataclasses import dataclass
from typing import Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.arg_spec import ArgSpec
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.samples import format_values
from mixr.algebra.sizes import Unfit, Values, find_symbols, is_below, is_nonnegative, is_symbolic
from mixr.dialects import dims, functions, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.references import unseal
from mixr.dialects.sealed import peek
from mixr.dialects.sizes import substitute_loosely
from mixr.dialects.substitution import substitute_arguments, substitute_op, substitute_signature
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error


@dataclass(frozen=True)
class Specialize(ModulePass):
    """Put numbers in place of a graph's symbols, as in specialize{batch=2 length=128}."""

    name = "specialize"

    values: tuple[tuple[str, int], ...] = ()
    """Each option is the name of a symbol, with its value. Any other symbols stay."""

    @classmethod
    def from_spec(cls, spec: ArgSpec) -> Self:
        values: list[tuple[str, int]] = []
        for name, given in spec.parameters.items():
            match given:
                case [int(value)] if value >= 0 and not isinstance(value, bool):
                    values.append((name, value))
                case _:
                    raise ValueError(f"the size of '{name}' must be one integer, of 0 or more")
        return cls(tuple(values))

    def spec(self, *, include_default: bool = False) -> ArgSpec:
        return ArgSpec(self.name, {name: (value,) for name, value in self.values})

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        known = {
            name: None for each in functions.symbols(op) for name in dims.find_symbols(peek(each))
        }
        listed = f"its symbols are {', '.join(known)}" if known else "its shapes are static"
        for name, _ in self.values:
            if name not in known:
                raise Error(f"this module has no symbol '{name}'; {listed}", location_of(op))
        if known and not self.values:
            example = f"specialize{{{next(iter(known))}=8}}"
            raise Error(f"specialize needs a value, as in '{example}'; {listed}", location_of(op))
        specialize_module(op, dict(self.values))


def specialize_module(module: ModuleOp, values: Values) -> None:
    """Specialize each graph of a module, and its reference. Values that do not fit raise `Unfit`."""
    with unseal(module):
        for function in functions.functions(module):
            specialize_function(function, values)


def specialize_function(function: FuncOp, values: Values) -> None:
    values = {name: values[name] for name in dims.find_symbols(function) if name in values}
    if not values:
        return
    if functions.is_lowered(function):
        message = f"@{functions.name_of(function)} is lowered already; specialize it before 'fuse'"
        raise Error(message, location_of(function))
    _check_ranges(function, values)
    if signature.INPUTS in function.attributes:
        _check_empty_axes(function, values)
    ranges, requirements = (
        dims.read_stated_ranges(function),
        _substitute_requirements(function, values),
    )
    for op in list(function.walk()):
        try:
            if isinstance(op, FuncOp):
                substitute_arguments(op, values)
                continue
            substitute_op(op, values)
            if isinstance(op, mx.TensorOp):
                _make_valid(op)
        except (VerifyException, Error) as error:
            cause = error.message if isinstance(error, Error) else f"{op.name} {error}"
            raise Unfit(f"where {format_values(values)}, {cause}", location_of(op)) from None
    substitute_signature(function, values)
    for name in dims.DIMS, dims.REQUIRES:
        function.attributes.pop(name, None)
    if left := {name: each for name, each in ranges.items() if name not in values}:
        dims.write_ranges(function, left)
    dims.add_requirements(function, requirements)


def _check_ranges(function: FuncOp, values: Values) -> None:
    """A symbol that has no limit of its own may also be 0."""
    for name, each in dims.read_stated_ranges(function).items():
        if name not in values or is_symbolic(value := values[name]):
            continue
        if each.high is None:
            fits, allowed = value >= each.low or each.low == 1, f"{each.low} or more"
        else:
            fits, allowed = each.low <= value <= each.high, f"{each.low} to {each.high}"
        if not fits:
            message = f"{name} = {value} is out of its range, which is {allowed}"
            raise Unfit(message, location_of(function))


def _check_empty_axes(function: FuncOp, values: Values) -> None:
    """The importer folded a model on its symbols' least values, so below those only no result is right."""
    symbols = dims.find_symbols(function)
    empty = [name for name, n in values.items() if n == 0 and is_nonnegative(symbols[name] - 1)]
    counts = (substitute_loosely(type.count, values) for type in functions.result_types(function))
    if empty and any(count != 0 for count in counts):
        message = f"this model was imported for {empty[0]} of 1 or more, but it is 0"
        raise Unfit(f"{message}; give it a range that starts at 0", location_of(function))


def _substitute_requirements(function: FuncOp, values: Values) -> list[int]:
    found: list[int] = []
    for size in dims.read_requirements(function):
        found.append(substitute_loosely(size, values))
        if is_below(found[-1], 0):
            used = {name: values[name] for name in find_symbols(size) if name in values}
            raise Unfit(
                f"@{functions.name_of(function)} requires {size} to be at least 0, but it is"
                f" {found[-1]} where {format_values(used)}",
                location_of(function),
            )
    return found


def _make_valid(op: mx.TensorOp) -> None:
    """Verify an op. Where its static form takes no empty tensor, put what it stands for in its place."""
    try:
        op.verify_()
    except VerifyException:
        has_empty_operand = any(type.count == 0 for type in op.inputs)
        if op.type.count == 0 and (has_empty_operand or isinstance(op, mx.SliceOp)):
            _replace(op, mx.LiteralOp.fill(op.type, 0))
        elif isinstance(op, mx.ScatterOp) and has_empty_operand:
            _replace(op, mx.ReshapeOp.make([op.input], [op.type], dims=op.type.shape))
        else:
            raise
        return
    if isinstance(op, mx.DimOp) and not is_symbolic(op.extreme):
        _replace(op, mx.LiteralOp.fill(op.type, op.extreme))


def _replace(old: mx.TensorOp, new: mx.TensorOp) -> None:
    new.location = old.location
    Rewriter.replace_op(old, new)

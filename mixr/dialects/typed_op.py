"""Ops whose properties read and write as plain Python values.

An op declares `pending = int_prop()` where xDSL would have `prop_def(IntegerAttr)`. The IR holds
the same attribute, but `op.pending` is an `int`, for pyright too.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from xdsl.dialects.builtin import (
    ArrayAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mixr.algebra import sizes
from mixr.dialects import fast_ir
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import (
    attr_value,
    create_op,
    location_of,
    parse_list,
    print_settings,
    to_attr,
)
from mixr.support.errors import Error


@dataclass(frozen=True)
class _PlainProperty:
    """A declaration that `define_op` turns into xDSL's definition and a Python property."""

    definition: Any
    when_absent: Any = None


def int_prop() -> int:
    return cast(int, _PlainProperty(prop_def(IntegerAttr)))


def opt_int_prop() -> int | None:
    return cast(int, _PlainProperty(opt_prop_def(IntegerAttr)))


def ints_prop() -> tuple[int, ...]:
    return cast(tuple[int, ...], _PlainProperty(prop_def(ArrayAttr[IntegerAttr])))


def opt_ints_prop() -> tuple[int, ...]:
    """Declare a list of integers that reads as empty when it is absent."""
    return cast(tuple[int, ...], _PlainProperty(opt_prop_def(ArrayAttr[IntegerAttr]), ()))


def size_prop() -> int:
    """Declare an integer that may be a symbolic size."""
    return cast(int, _PlainProperty(prop_def(IntegerAttr | SymbolicSizeAttr)))


def sizes_prop() -> tuple[int, ...]:
    return cast(
        tuple[int, ...], _PlainProperty(prop_def(ArrayAttr[IntegerAttr | SymbolicSizeAttr]))
    )


def opt_sizes_prop() -> tuple[int, ...]:
    definition = opt_prop_def(ArrayAttr[IntegerAttr | SymbolicSizeAttr])
    return cast(tuple[int, ...], _PlainProperty(definition, ()))


def flag_prop() -> bool:
    """Declare a unit attribute, which reads as whether it is present."""
    return cast(bool, _PlainProperty(opt_prop_def(UnitAttr), False))


def float_prop() -> float:
    return cast(float, _PlainProperty(prop_def(FloatAttr)))


def string_prop() -> str:
    return cast(str, _PlainProperty(prop_def(StringAttr)))


def symbol_prop() -> str:
    """Declare a reference to a symbol, which reads as the symbol's name."""
    return cast(str, _PlainProperty(prop_def(SymbolRefAttr)))


class TypedOp(IRDLOperation):
    """An op with a typed constructor, which refuses attributes that it does not declare.

    It is written `name %operands {attributes} label {region} : operand types -> result types`.
    """

    def _initialize(
        self,
        operands: Iterable[SSAValue | None] = (),
        result_types: Sequence[Attribute] = (),
        regions: Sequence[Region] = (),
        /,
        **properties: object,
    ) -> None:
        """Fill in the op, leaving out operands that are None and properties that are None or False.

        This skips IRDL's constructor, which takes several times as long. A kernel has thousands of ops.
        """
        given = {
            name: to_attr(value)
            for name, value in properties.items()
            if value is not None and value is not False
        }
        fast_ir.initialize(self, [x for x in operands if x is not None], result_types, given)
        for region in regions:
            self.add_region(region)

    def verify(self, verify_nested_ops: bool = True) -> None:
        for name in self.attributes:
            if "." not in name:  # As in MLIR, a name with a dialect's prefix is a free annotation.
                known = ", ".join(sorted(self.get_irdl_definition().properties)) or "none"
                raise VerifyException(f"has no attribute '{name}'; it takes {known}")
        super().verify(verify_nested_ops)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        # An empty list of operands is written (), or the next op's result would be taken for one.
        takes_operands = bool(cls.get_irdl_definition().operands)
        operands = parse_list(parser, parser.parse_unresolved_operand) if takes_operands else []
        settings = parser.parse_optional_attr_dict()
        regions = []
        for label, _ in cls.get_irdl_definition().regions:
            parser.parse_keyword(label)
            regions.append(parser.parse_region())
        types: list[Attribute] = []
        results: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        if parser.parse_optional_punctuation("->"):
            results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        resolved = parser.resolve_operands(operands, types, start)
        return create_op(cls, resolved, results, settings, regions)

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        elif self.get_irdl_definition().operands:
            printer.print_string(" ()")
        print_settings(printer, {**self.attributes, **self.properties})
        for (label, _), region in zip(self.get_irdl_definition().regions, self.regions):
            printer.print_string(f" {label} ")
            printer.print_region(region)
        for mark, types in (" : ", self.operand_types), (" -> ", self.result_types):
            if types:
                printer.print_string(mark)
                printer.print_list(types, printer.print_attribute)


OpT = TypeVar("OpT", bound=TypedOp)


def define_op(op_type: type[OpT]) -> type[OpT]:
    """Define an op as `irdl_op_definition` does, with the plain properties of this module."""
    plain = {
        name: field
        for base in reversed(op_type.mro())
        for name, field in vars(base).items()
        if isinstance(field, _PlainProperty)
    }
    for name, field in plain.items():
        setattr(op_type, name, field.definition)
    irdl_op_definition(op_type)
    for name, field in plain.items():
        setattr(op_type, name, _make_accessor(name, field.when_absent))
    return op_type


def _make_accessor(name: str, when_absent: object) -> property:
    def read(op: Operation) -> object:
        attribute = op.properties.get(name)
        return when_absent if attribute is None else attr_value(attribute)

    def write(op: Operation, value: object) -> None:
        if value is None:
            op.properties.pop(name, None)
        else:
            op.properties[name] = to_attr(value)

    return property(read, write)


@contextmanager
def blame(op: Operation, subject: str = "") -> Iterator[None]:
    """Report a failed check as an error at this op. The subject is the op's name by default."""
    try:
        yield
    except VerifyException as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"{subject or op.name} {cause}", location_of(op)) from None
    except Error as error:
        raise error.at(location_of(op)) from None


def require(condition: object, message: str) -> None:
    """Fail an op's verification unless the condition holds. The message follows the op's name."""
    if not condition:
        raise VerifyException(message)


def require_range(name: str, value: int, low: int, high: int, multiple_of: int = 1) -> None:
    """Fail an op's verification unless `low <= value <= high`, in steps of `multiple_of`.

    A symbolic value fails only if it is always out of range, or not always such a multiple.
    """
    is_outside = sizes.is_below(value, low) or sizes.is_below(high, value)
    if is_outside or not sizes.divides(multiple_of, value):
        kind = f"a multiple of {multiple_of} " if multiple_of > 1 else ""
        raise VerifyException(f"has {name} = {value}, which must be {kind}from {low} to {high}")

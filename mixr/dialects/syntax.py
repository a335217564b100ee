"""What our ops share: element types, attributes as plain Python values, and pieces of syntax."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial, wraps
from typing import Any, TypeVar

from xdsl.dialects import builtin
from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    MemRefType,
    Signedness,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    VectorType,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.algebra.sizes import Size
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dtypes import DTYPES, DType
from mixr.support.errors import Error

_FLOATS: dict[str, Attribute] = {
    "f64": builtin.Float64Type(),
    "f32": builtin.Float32Type(),
    "f16": builtin.Float16Type(),
    "bf16": builtin.BFloat16Type(),
    "f8E4M3FN": builtin.Float8E4M3FNType(),
    "f8E4M3FNUZ": builtin.Float8E4M3FNUZType(),
    "f8E5M2": builtin.Float8E5M2Type(),
    "f8E5M2FNUZ": builtin.Float8E5M2FNUZType(),
    "f8E8M0FNU": builtin.Float8E8M0FNUType(),
    "f4E2M1FN": builtin.Float4E2M1FNType(),
}
_SIGNS = {"s": Signedness.SIGNED, "u": Signedness.UNSIGNED, "i": Signedness.SIGNLESS}


T = TypeVar("T")
TypeT = TypeVar("TypeT", bound=Attribute)


def cache_by_identity(function: Callable[[TypeT], T]) -> Callable[[TypeT], T]:
    """Cache a function of types while they live. To hash a type would visit every attribute inside it."""
    found: dict[int, tuple[object, T]] = {}

    @wraps(function)
    def look_up(type: TypeT) -> T:
        if (entry := found.get(id(type))) is None:
            forget = partial(found.pop, id(type))
            entry = found[id(type)] = weakref.ref(type, forget), function(type)
        return entry[1]

    return look_up


@cache
def type_of(dtype: DType) -> Any:
    return _FLOATS[dtype.name] if dtype.is_float else IntegerType(dtype.bits, _SIGNS[dtype.name[0]])


@cache_by_identity
@lru_cache(maxsize=4096)
def dtype_of(type: Attribute) -> DType:
    """Return the element type of a scalar, vector or memref type."""
    if isinstance(type, VectorType | MemRefType):
        return dtype_of(type.element_type)
    if (dtype := DTYPES.get(str(type))) is None:
        raise Error(f"{type} is not an element type that mixr supports")
    return dtype


@lru_cache(maxsize=4096)
def buffer_type(dtype: DType, length: int) -> MemRefType:
    """Return the type of a flat buffer. A symbolic length stands in the place of a memory space."""
    if isinstance(length, Size):
        element, space = type_of(dtype.stored), SymbolicSizeAttr(length)
        return MemRefType(element, [builtin.DYNAMIC_INDEX], memory_space=space)
    return MemRefType(type_of(dtype.stored), [length])


@cache
def value_type(dtype: DType, length: int) -> Attribute:
    """Return a scalar type for length 1, and otherwise a vector type."""
    return type_of(dtype) if length == 1 else VectorType(type_of(dtype), [length])


@cache_by_identity
def length_of(type: Attribute) -> int:
    if isinstance(type, MemRefType) and isinstance(type.memory_space, SymbolicSizeAttr):
        return type.memory_space.data
    return type.element_count() if isinstance(type, VectorType | MemRefType) else 1


def to_attr(value: Any) -> Attribute:
    """Convert a Python value to an attribute. True is a unit attribute, and a sequence an array."""
    if type(value) is int:
        return _integer(value)
    match value:
        case Attribute():
            return value
        case True:
            return UnitAttr()
        case Size():
            return SymbolicSizeAttr(value)
        case int():
            return _integer(value)
        case float():
            return FloatAttr(value, builtin.f64)
        case str():
            return StringAttr(value)
        case _:
            return ArrayAttr([to_attr(item) for item in value])


@lru_cache(maxsize=4096)
def _integer(value: int) -> Attribute:
    return IntegerAttr(value, builtin.i64)


def attr_value(value: Attribute | None) -> Any:
    """Convert an attribute to a Python value, as the reverse of `to_attr`. An absent attribute is None."""
    if type(value) is IntegerAttr:  # To match an abstract class, as below, is far slower.
        return value.value.data
    match value:
        case UnitAttr():
            return True
        case IntegerAttr() | FloatAttr():
            return value.value.data
        case StringAttr() | SymbolicSizeAttr():
            return value.data
        case SymbolRefAttr():
            return value.string_value()
        case ArrayAttr():
            return tuple(attr_value(item) for item in value.data)
        case _:
            return value


def is_splat(dense: builtin.DenseIntOrFPElementsAttr) -> bool:
    """Return whether all elements have the same bits. xDSL's method takes -0.0 for 0.0."""
    data = dense.data.data
    return data == data[: dense.get_element_type().compile_time_size] * len(dense)


def get_attr(op: Operation, name: str, default: Any = None) -> Any:
    """Return a property or attribute of an op, as a Python value."""
    found = op.properties.get(name, op.attributes.get(name))
    return default if found is None else attr_value(found)


def location_of(op: Operation | None) -> str | None:
    """Return the `file:line:col` of the op, or of the nearest op around it that has one.

    An op from a model has no line, and its location is the file and the node.
    """
    while op is not None:
        if isinstance(at := op.location, FileLineColLoc):
            if not at.line.data:
                return at.filename.data
            return f"{at.filename.data}:{at.line.data}:{at.column.data}"
        op = op.parent_op()
    return None


def print_settings(printer: Printer, settings: Mapping[str, Attribute]) -> None:
    """Print an attribute dictionary, with i64 list items bare as MLIR writes them."""

    def print_value(value: Attribute) -> None:
        if isinstance(value, ArrayAttr):
            with printer.in_square_brackets():
                printer.print_list(value.data, print_value)
        elif isinstance(value, IntegerAttr) and value.type == builtin.i64:
            printer.print_string(str(value.value.data))
        elif isinstance(value, FloatAttr) and value.type == builtin.f64:
            printer.print_string(
                str(value).removesuffix(" : f64") if "0x" not in str(value) else str(value)
            )
        else:
            printer.print_attribute(value)

    def print_entry(name: str) -> None:
        printer.print_identifier_or_string_literal(name)
        if not isinstance(settings[name], UnitAttr):
            printer.print_string(" = ")
            print_value(settings[name])

    if settings:
        printer.print_string(" {")
        printer.print_list(sorted(settings), print_entry)
        printer.print_string("}")


OpT = TypeVar("OpT", bound=IRDLOperation)


def create_op(
    op_type: type[OpT],
    operands: Iterable[SSAValue],
    results: Sequence[Attribute],
    settings: Mapping[str, Attribute],
    regions: Sequence[Region] = (),
) -> OpT:
    """Build an op from one dictionary, whose names that the op declares are its properties."""
    known = _property_names(op_type)
    return op_type.create(
        operands=list(operands),
        result_types=results,
        regions=regions,
        properties={name: value for name, value in settings.items() if name in known},
        attributes={name: value for name, value in settings.items() if name not in known},
    )


def parse_list(parser: Parser, parse_item: Callable[[], Any]) -> list[Any]:
    """Parse items between commas, with or without parentheses around them."""
    items = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parse_item)
    return (
        parser.parse_comma_separated_list(parser.Delimiter.NONE, parse_item)
        if items is None
        else items
    )


@cache
def _property_names(op_type: type[IRDLOperation]) -> frozenset[str]:
    return frozenset(op_type.get_irdl_definition().properties)

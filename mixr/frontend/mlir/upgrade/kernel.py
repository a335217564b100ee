"""Read `kernel` ops as release e213fc6 printed them, in custom or in generic form.

That release listed only the sizes of axes, named the axes d0, d1, ... and r0, r1, ... by position,
and held indices, predicates and combiners as strings:

    kernel.map_reduce {columns = [], rows = [300]} body {
      %0 = kernel.load %x {at = "d0 // 2", guards = ["0 <= d0 < 8"]} : memref<4xf32> -> f32
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, Region
from xdsl.irdl import IRDLOperation
from xdsl.parser import AttrParser, Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from mixr.dialects import kernel
from mixr.dialects.kernel.attributes import (
    AxisAttr,
    AxisNameAttr,
    CombinerAttr,
    IndexAttr,
    RangeCheckAttr,
    SizeAttr,
)
from mixr.dialects.kernel.scalar_ops import BodyOp
from mixr.dialects.kernel.scope import REDUCED
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error

RELEASED_GROUPS = {
    "m": "rows",
    "n": "columns",
    "k": "depth",
    "seq_q": "rows",
    "head_dim_v": "columns",
    "seq_kv": "keys",
    "head_dim": "depth",
}
"""The release had these names for groups of axes. The other groups have kept theirs."""

_RELEASED_SYNTAX = re.compile(
    r"(?:%[\w$.-]++,?\s*+)*+(?:\(\)\s*+)?\{\s*+[a-z]\w*+\s*+[=,]|\(\)(?!\s*+[:<({])"
)
"""After its name, a released op has its operands and then a dictionary. An empty yield has `()`."""

_Parsed = TypeVar("_Parsed")


def find_released_syntax(op_type: type[Operation], text: str, position: int) -> Any:
    """Return what parses an op whose name ends before `position`: its class, or a stand-in."""
    if issubclass(op_type, kernel.KernelOp | BodyOp) and _RELEASED_SYNTAX.match(text, position):
        is_generic = text.startswith('"', text.rfind(op_type.name, 0, position) + len(op_type.name))
        if not is_generic:
            return _make_stand_in(op_type)
    return op_type


@cache
def _make_stand_in(op_type: type[IRDLOperation]) -> type:
    class ReleasedSyntax:
        dialect_name = op_type.dialect_name

        @staticmethod
        def parse(parser: Parser) -> Operation:
            return _parse_released_op(op_type, parser)

    return ReleasedSyntax


def _parse_released_op(op_type: type[IRDLOperation], parser: Parser) -> Operation:
    """Parse `%operands {dictionary} label {region} : types -> types`, as the generic form would."""
    start = parser.pos
    names = parser.parse_optional_undelimited_comma_separated_list(
        parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
    )
    if names is None and parser.parse_optional_punctuation("("):
        parser.parse_punctuation(")")
    entries = parser.parse_optional_attr_dict()
    regions: list[Region] = []
    for label, _ in op_type.get_irdl_definition().regions:
        parser.parse_keyword(label)
        regions.append(parser.parse_region())

    def parse_types(mark: Any) -> list[Attribute]:
        if not parser.parse_optional_punctuation(mark):
            return []
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)

    operand_types, result_types = parse_types(":"), parse_types("->")
    own = op_type.get_irdl_definition().properties.keys() | _RELEASED_PROPERTIES
    return op_type.create(
        operands=parser.resolve_operands(names or [], operand_types, start),
        result_types=result_types,
        properties={name: value for name, value in entries.items() if name in own},
        attributes={name: value for name, value in entries.items() if name not in own},
        regions=regions,
    )


_RELEASED_PROPERTIES = {"at", "guards", "accumulator", "product_type", *RELEASED_GROUPS.values()}


def upgrade(module: ModuleOp) -> None:
    """Give each op of the dialect today's properties, where it has the release's."""
    for op in module.walk():
        if isinstance(op, kernel.KernelOp | BodyOp):
            _upgrade_properties(op)


def _upgrade_properties(op: Operation) -> None:
    properties = op.properties
    if "guards" in properties:
        guards = _get_items(op, properties.pop("guards"))
        properties["predicate"] = ArrayAttr(
            _parse_string(op, guard, RangeCheckAttr.parse_short) for guard in guards
        )
    if "at" in properties:
        name = "index" if isinstance(op, kernel.IndexOp) else "offset"
        properties[name] = _parse_string(op, properties.pop("at"), IndexAttr.parse_short)
    if isinstance(combiner := properties.get("combiner"), StringAttr):
        kind = StringAttr(combiner.data.removeprefix("arith."))
        properties["combiner"] = CombinerAttr(_parse_string(op, kind, CombinerAttr.parse_parameter))
    if isinstance(axis := properties.get("axis"), StringAttr):
        properties["axis"] = _parse_string(op, axis, AxisNameAttr.parse_short)
    if over := _find_items(properties.get("over"), StringAttr):
        properties["over"] = ArrayAttr(_parse_string(op, x, AxisNameAttr.parse_short) for x in over)
    if taps := _find_items(properties.get("taps"), IntegerAttr):
        properties["taps"] = ArrayAttr(_read_size(op, count) for count in taps)
    if isinstance(op, kernel.KernelOp):
        _upgrade_axes(op)
        _drop_type(op, "accumulator", "epilogue", -1)
        _drop_type(op, "product_type", "score", -2)


def _upgrade_axes(op: kernel.KernelOp) -> None:
    declared = 0
    for group in op.GROUPS:
        old_name = RELEASED_GROUPS.get(group, group)
        if old_name != group and old_name in op.properties:
            op.properties[group] = op.properties.pop(old_name)
        prefix, first = ("r", 0) if group == REDUCED else ("d", declared)
        if sizes := _find_items(op.properties.get(group), IntegerAttr):
            op.properties[group] = ArrayAttr(
                AxisAttr(AxisNameAttr(f"{prefix}{number}"), _read_size(op, size))
                for number, size in enumerate(sizes, first)
            )
            declared += len(sizes)


def _drop_type(op: Operation, name: str, label: str, region: int) -> None:
    """Drop a property that only repeats the type of a region's first argument."""
    if (stated := op.properties.pop(name, None)) is not None:
        blocks = [block for each in op.regions[region:][:1] for block in each.blocks]
        if any(argument.type != stated for block in blocks for argument in block.args[:1]):
            message = f"{op.name} has the {name} {stated}, but its {label} takes another type"
            raise Error(message, location_of(op))


def _get_items(op: Operation, value: Attribute) -> tuple[Attribute, ...]:
    if not isinstance(value, ArrayAttr):
        raise Error(f"{op.name} needs a list here, not {value}", location_of(op))
    return value.data


def _find_items(value: Attribute | None, kind: type[Attribute]) -> tuple[Any, ...]:
    """Return the items of a list in the release's spelling, and nothing for any other value."""
    if isinstance(value, ArrayAttr) and all(isinstance(item, kind) for item in value.data):
        return value.data
    return ()


def _read_size(op: Operation, size: IntegerAttr) -> SizeAttr:
    return _parse_string(op, StringAttr(str(size.value.data)), SizeAttr.parse_short)


def _parse_string(
    op: Operation, value: Attribute, parse: Callable[[AttrParser], _Parsed]
) -> _Parsed:
    if not isinstance(value, StringAttr):
        raise Error(f"{op.name} needs a string here, not {value}", location_of(op))
    text = value.data.replace("//", " floordiv ").replace("%", " mod ")
    try:
        parser = Parser(Context(), text)
        parsed = parse(parser)
        if parser._current_token.kind != MLIRTokenKind.EOF:  # pyright: ignore[reportPrivateUsage]
            parser.raise_error("expected it to end sooner")
    except ParseError as error:
        raise Error(f"{op.name} cannot read '{value.data}': {error.msg}", location_of(op)) from None
    return parsed

"""Upstream's `scf`, `memref`, `arith` and `math`, as MLIR writes them.

These are xDSL's ops. Those for which it has no custom syntax get MLIR's here, in a subclass, so
that patterns on xDSL's classes match them too. A few that it lacks are added.
"""

from collections.abc import Sequence
from math import isfinite
from typing import Self

from xdsl.dialects import arith, math, memref, scf
from xdsl.dialects.builtin import (
    AnyFloat,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
    i1,
)
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from mixr.dialects import arithmetic

LONGEST_DECIMAL_LIST = 1024
"""A global with more elements is printed in hex, which parses far sooner."""


class ParallelOp(scf.ParallelOp):
    """scf.parallel (%i, %j) = (%c0, %c0) to (%m, %n) step (%c1, %c1) init (%zero) -> f32 { ... }"""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_indices() -> list[SSAValue]:
            return parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parser.parse_operand(IndexType())
            )

        variables = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
        )
        parser.parse_punctuation("=")
        lower = parse_indices()
        parser.parse_keyword("to")
        upper = parse_indices()
        parser.parse_keyword("step")
        steps = parse_indices()
        start, names = parser.pos, []
        if parser.parse_optional_keyword("init"):
            names = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, parser.parse_unresolved_operand
            )
        initial = parser.resolve_operands(names, _parse_result_types(parser), start)
        body = parser.parse_region([variable.resolve(IndexType()) for variable in variables])
        if not (last := body.block.last_op) or not last.has_trait(IsTerminator):
            body.block.add_op(scf.ReduceOp())
        op = cls(lower, upper, steps, body, initial)
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        def print_operands(before: str, values: Sequence[SSAValue]) -> None:
            printer.print_string(before)
            with printer.in_parens():
                printer.print_list(values, printer.print_operand)

        print_operands(" ", self.body.block.args)
        print_operands(" = ", self.lowerBound)
        print_operands(" to ", self.upperBound)
        print_operands(" step ", self.step)
        if self.initVals:
            print_operands(" init ", self.initVals)
            printer.print_string(f" -> ({', '.join(map(str, self.result_types))})")
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        printer.print_op_attributes(self.attributes)


class ForOp(scf.ForOp):
    """MLIR needs no parentheses around a single result type."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, counter = parser.pos, parser.parse_argument(expect_type=False)
        bounds = []
        for word in "=", "to", "step":
            parser.parse_characters(word)
            bounds.append(parser.parse_unresolved_operand())
        carried = []
        if parser.parse_optional_keyword("iter_args"):
            carried = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parse_assignment(parser)
            )
        types = _parse_result_types(parser)
        initial = parser.resolve_operands([value for _, value in carried], types, start)
        counter_type = (
            parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
        )
        lower, upper, step = (parser.resolve_operand(bound, counter_type) for bound in bounds)
        arguments = [name.resolve(type) for (name, _), type in zip(carried, types)]
        body = parser.parse_region([counter.resolve(counter_type), *arguments])
        if not (last := body.block.last_op) or not last.has_trait(IsTerminator):
            body.block.add_op(scf.YieldOp())
        op = cls(lower, upper, step, initial, body)
        op.attributes |= parser.parse_optional_attr_dict()
        return op


class IfOp(scf.IfOp):
    """MLIR needs no parentheses around a single result type."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition, types = parser.parse_operand(i1), _parse_result_types(parser)
        then = cls.parse_region_with_yield(parser)
        otherwise = (
            cls.parse_region_with_yield(parser) if parser.parse_optional_keyword("else") else None
        )
        return cls(condition, types, then, otherwise, parser.parse_optional_attr_dict())


def _parse_result_types(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation("->"):
        return []
    listed = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    return [parser.parse_type()] if listed is None else list(listed)


class GlobalOp(memref.GlobalOp):
    """memref.global "private" constant @table : memref<2xf32> = dense<[1.0, 2.0]>"""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {
            "sym_visibility": StringAttr(parser.parse_optional_str_literal() or "public")
        }
        if parser.parse_optional_keyword("constant"):
            properties["constant"] = UnitAttr()
        properties["sym_name"] = parser.parse_symbol_name()
        parser.parse_punctuation(":")
        start = parser.pos
        properties["type"] = type = parser.parse_type()
        if not isinstance(type, MemRefType) or not type.has_static_shape():
            parser.raise_error("a memref.global must be a memref of static shape", start)
        parser.parse_punctuation("=", " and the global's value, since nothing else can define it")
        if parser.parse_optional_keyword("uninitialized"):
            properties["initial_value"] = UnitAttr()
        else:
            parser.parse_keyword("dense")
            tensor = TensorType(type.element_type, type.shape)
            properties["initial_value"] = parser.parse_dense_int_or_fp_elements_attr(tensor)  # pyright: ignore[reportArgumentType]
        attributes = parser.parse_optional_attr_dict()
        if "alignment" in attributes:
            properties["alignment"] = attributes.pop("alignment")
        return cls.create(properties=properties, attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(
            f" {self.sym_visibility} constant " if self.constant else f" {self.sym_visibility} "
        )
        printer.print_symbol_name(self.sym_name.data)
        printer.print_string(f" : {self.type} = ")
        if isinstance(self.initial_value, DenseIntOrFPElementsAttr):
            _print_elements(printer, self.initial_value)
        else:
            printer.print_string("uninitialized")
        alignment = {"alignment": self.alignment} if self.alignment else {}
        printer.print_op_attributes(self.attributes | alignment)


def _print_elements(printer: Printer, dense: DenseIntOrFPElementsAttr) -> None:
    """Print `dense<...>` without its type, in decimals unless they would lose a bit of it."""
    values = dense.get_values() if len(dense) <= LONGEST_DECIMAL_LIST else ()
    printer.print_string("dense<")
    if values and all(isinstance(value, int | float) and isfinite(value) for value in values):
        if len(values) == 1:
            dense._print_one_elem(values[0], printer)  # pyright: ignore[reportPrivateUsage]
        else:
            dense._print_dense_list(values, dense.get_shape(), printer)  # pyright: ignore[reportPrivateUsage]
    elif len(dense):
        printer.print_string(f'"0x{dense.data.data.hex().upper()}"')
    printer.print_string(">")


class AtomicRMWOp(memref.AtomicRMWOp):
    """memref.atomic_rmw addf %x, %sums[%i] : (f32, memref<4xf32>) -> f32"""

    KINDS = (
        "addf", "addi", "assign", "maximumf", "maxs", "maxu", "minimumf", "mins", "minu",
        "mulf", "muli", "ori", "andi", "maxnumf", "minnumf",
    )  # fmt: skip

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, kind = parser.pos, parser.parse_identifier()
        if kind not in cls.KINDS:
            parser.raise_error(f"the kind must be one of {', '.join(cls.KINDS)}", start)
        names = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_unresolved_operand
        )
        subscripts = parser.parse_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: parser.parse_operand(IndexType())
        )
        parser.parse_punctuation(":")
        type = parser.parse_function_type()
        return cls.create(
            operands=[*parser.resolve_operands(names, type.inputs.data, start), *subscripts],
            result_types=type.outputs.data,
            properties={"kind": IntegerAttr(cls.KINDS.index(kind), 64)},
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.KINDS[self.kind.value.data]} ")
        printer.print_list([self.value, self.memref], printer.print_operand)
        with printer.in_square_brackets():
            printer.print_list(self.indices, printer.print_operand)
        printer.print_string(f" : ({self.value.type}, {self.memref.type}) -> {self.result.type}")

    def verify_(self) -> None:
        kind = self.kind.value.data
        if not 0 <= kind < len(self.KINDS):
            raise VerifyException(f"has no kind {kind}")
        if self.KINDS[kind] != "assign" and self.KINDS[kind].endswith("f") != isinstance(
            self.value.type, AnyFloat
        ):
            raise VerifyException(f"cannot apply {self.KINDS[kind]} to an {self.value.type}")
        if isinstance(type := self.memref.type, MemRefType) and type.get_num_dims() != len(
            self.indices
        ):
            raise VerifyException("needs a subscript for each axis")


class CastOp(memref.CastOp):
    """memref.cast %x : memref<4xf32> to memref<?xf32>"""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parser.parse_unresolved_operand()
        before, after = _parse_conversion(parser)
        return cls.create(operands=[parser.resolve_operand(source, before)], result_types=[after])

    def print(self, printer: Printer) -> None:
        _print_conversion(printer, self.operands, self.source.type, self.dest.type)


class CopyOp(memref.CopyOp):
    """memref.copy %from, %to : memref<4xf32> to memref<4xf32>"""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        names = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_unresolved_operand
        )
        return cls.create(operands=parser.resolve_operands(names, _parse_conversion(parser), start))

    def print(self, printer: Printer) -> None:
        _print_conversion(printer, self.operands, self.source.type, self.destination.type)


def _parse_conversion(parser: Parser) -> tuple[Attribute, Attribute]:
    parser.parse_punctuation(":")
    before = parser.parse_type()
    parser.parse_keyword("to")
    return before, parser.parse_type()


def _print_conversion(
    printer: Printer, operands: Sequence[SSAValue], before: Attribute, after: Attribute
) -> None:
    printer.print_string(" ")
    printer.print_list(operands, printer.print_operand)
    printer.print_string(f" : {before} to {after}")


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    name = "arith.remf"
    traits = traits_def(Pure())


@irdl_op_definition
class IndexCastUIOp(IRDLOperation):
    name = "arith.index_castui"
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"


def _amend(dialect: Dialect, *ops: type[Operation]) -> Dialect:
    """Return a dialect with these ops too, each in the place of any that has its name."""
    by_name = {op.name: op for op in (*dialect.operations, *ops)}
    return Dialect(
        dialect.name, list(by_name.values()), list(dialect.attributes), list(dialect._interfaces)
    )  # pyright: ignore[reportPrivateUsage]


Scf = _amend(scf.Scf, ParallelOp, ForOp, IfOp)
MemRef = _amend(memref.MemRef, GlobalOp, AtomicRMWOp, CastOp, CopyOp)
Arith = _amend(arith.Arith, *arithmetic.Arith.operations, RemfOp, IndexCastUIOp)
Math = math.Math
OPS = {op.name: op for dialect in (Arith, Math) for op in dialect.operations}
"""These are the scalar ops, by name."""

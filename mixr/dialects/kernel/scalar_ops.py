"""The ops that stand inside a kernel's regions, beside `arith` and `math`.

Each verifies here what it can tell alone. What depends on the kernel's axes is in `verify.py`.
"""

from typing import Self, cast

from xdsl.dialects.builtin import ArrayAttr, IntegerType, MemRefType, NoneAttr, i1
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, MemoryReadEffect, MemoryWriteEffect, OpTrait, Pure
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.hints import isa

from mixr.algebra.sizes import is_symbolic
from mixr.dialects.kernel.attributes import (
    ALWAYS,
    AxisNameAttr,
    CombinerAttr,
    IndexAttr,
    PredicateAttr,
    format_if_clause,
    format_predicate,
    parse_if_clause,
    parse_predicate,
)
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import DType, f32, f64


class IsKernel(OpTrait):
    """An op with this trait declares axes for the ops in its regions."""


class BodyOp(IRDLOperation):
    """A body op has a meaning only directly inside a kernel op."""

    def verify_(self) -> None:
        parent = self.parent_op()
        if parent is None or not parent.has_trait(IsKernel):
            raise VerifyException("must be directly inside a kernel op")
        self.verify_types()

    def verify_types(self) -> None:
        """Check the types of the operands and the result against each other."""

    def with_attributes(self, attributes: dict[str, Attribute]) -> Self:
        self.attributes = attributes
        return self

    def print_types(self, printer: Printer, *types: Attribute) -> None:
        """Print the end of the op: any discardable attributes, and the types."""
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_list(types, printer.print_attribute)


def get_element_type(buffer: SSAValue) -> Attribute:
    return cast(MemRefType, buffer.type).element_type


def verify_buffer(buffer: SSAValue) -> None:
    """Check that a buffer is flat and packed, and that its length is known."""
    type = cast(MemRefType, buffer.type)
    is_flat = isinstance(type.layout, NoneAttr) and type.get_num_dims() == 1
    if is_flat and type.get_shape()[0] < 0:
        is_flat = is_symbolic(length_of(type))
    elif not isinstance(type.memory_space, NoneAttr):
        is_flat = False
    if not is_flat:
        raise VerifyException(f"needs a flat buffer such as memref<64xf32>, not {type}")


def _parse_buffer(parser: Parser, name: UnresolvedOperand) -> SSAValue:
    """Parse the type that ends a load or a store, and return the buffer."""
    parser.parse_punctuation(":")
    start, type = parser.pos, parser.parse_type()
    if not isa(type, MemRefType):
        parser.raise_error(f"expected the buffer's memref type, not {type}", start)
    return parser.resolve_operand(name, type)


def _parse_offset(parser: Parser) -> IndexAttr:
    parser.parse_punctuation("[", " and an offset after the buffer")
    offset = IndexAttr.parse_short(parser)
    parser.parse_punctuation("]", " after the offset")
    return offset


def verify_combiner(combiner: CombinerAttr, dtype: DType) -> None:
    if combiner.data.is_float != dtype.is_float:
        raise VerifyException(f"cannot combine {dtype} values by {combiner.data}")
    if dtype.is_float and dtype not in (f32, f64):
        raise VerifyException(f"combines floats in f32 or f64; extend this {dtype} first")


@irdl_op_definition
class LoadOp(BodyOp):
    """A load reads one element. Where its predicate is false, it reads nothing and gives zero bits.

    %x = kernel.load %image[15*i + j - 1] if 0 <= j - 1 < 15 : memref<225xf32>
    """

    name = "kernel.load"
    buffer = operand_def(MemRefType)
    offset = prop_def(IndexAttr)
    predicate = prop_def(PredicateAttr, default_value=ALWAYS)
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def __init__(self, buffer: SSAValue, offset: IndexAttr, predicate: PredicateAttr = ALWAYS):
        super().__init__(
            operands=[buffer],
            result_types=[get_element_type(buffer)],
            properties={"offset": offset, "predicate": predicate},
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, offset = parser.parse_unresolved_operand(), _parse_offset(parser)
        predicate, attributes = parse_if_clause(parser), parser.parse_optional_attr_dict()
        return cls(_parse_buffer(parser, name), offset, predicate).with_attributes(attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.buffer)
        printer.print_string(f"[{self.offset.data}]{format_if_clause(self.predicate)}")
        self.print_types(printer, self.buffer.type)

    def verify_types(self) -> None:
        verify_buffer(self.buffer)
        if self.result.type != get_element_type(self.buffer):
            raise VerifyException(f"cannot read {self.result.type} from {self.buffer.type}")


@irdl_op_definition
class StoreOp(BodyOp):
    """A store writes one element wherever its predicate is true.

    With a combiner, it first combines the value over the axes that its offset lacks.

    kernel.store %y, %out[256*i + j] : memref<76800xf32>
    """

    name = "kernel.store"
    value = operand_def()
    buffer = operand_def(MemRefType)
    offset = prop_def(IndexAttr)
    predicate = prop_def(PredicateAttr, default_value=ALWAYS)
    combiner = opt_prop_def(CombinerAttr)
    traits = traits_def(MemoryWriteEffect())

    def __init__(
        self,
        value: SSAValue,
        buffer: SSAValue,
        offset: IndexAttr,
        predicate: PredicateAttr = ALWAYS,
        combiner: CombinerAttr | None = None,
    ):
        super().__init__(
            operands=[value, buffer],
            properties={"offset": offset, "predicate": predicate, "combiner": combiner},
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = None
        if (value_name := parser.parse_optional_unresolved_operand()) is None:
            combiner = CombinerAttr(CombinerAttr.parse_parameter(parser))
            value_name = parser.parse_unresolved_operand()
        parser.parse_punctuation(",")
        name, offset = parser.parse_unresolved_operand(), _parse_offset(parser)
        predicate, attributes = parse_if_clause(parser), parser.parse_optional_attr_dict()
        buffer = _parse_buffer(parser, name)
        value = parser.resolve_operand(value_name, get_element_type(buffer))
        return cls(value, buffer, offset, predicate, combiner).with_attributes(attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" " if self.combiner is None else f" {self.combiner.data} ")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_string(f"[{self.offset.data}]{format_if_clause(self.predicate)}")
        self.print_types(printer, self.buffer.type)

    def verify_types(self) -> None:
        verify_buffer(self.buffer)
        if self.value.type != get_element_type(self.buffer):
            raise VerifyException(f"cannot write {self.value.type} to {self.buffer.type}")
        if self.combiner is not None:
            verify_combiner(self.combiner, dtype_of(self.value.type))


@irdl_op_definition
class IndexOp(BodyOp):
    """This op gives the value of an index as an integer.

    %position = kernel.index 2*i + 1 : i32
    """

    name = "kernel.index"
    index = prop_def(IndexAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, index: IndexAttr, type: Attribute):
        super().__init__(result_types=[type], properties={"index": index})

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        index, attributes = IndexAttr.parse_short(parser), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls(index, parser.parse_type()).with_attributes(attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.index.data}")
        self.print_types(printer, self.result.type)

    def verify_types(self) -> None:
        _verify_position_type(self.result.type, "a result")


def _verify_position_type(type: Attribute, role: str) -> None:
    if type not in (IntegerType(32), IntegerType(64)):
        raise VerifyException(f"needs {role} of type i32 or i64, not {type}")


@irdl_op_definition
class WithinOp(BodyOp):
    """This op gives the value of a predicate as an i1.

    %inside = kernel.within 0 <= i - 1 < 15 and 0 <= j < 8
    """

    name = "kernel.within"
    predicate = prop_def(PredicateAttr, default_value=ALWAYS)
    result = result_def(i1)
    traits = traits_def(Pure())

    def __init__(self, predicate: PredicateAttr):
        super().__init__(result_types=[i1], properties={"predicate": predicate})

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_predicate(parser)).with_attributes(parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {format_predicate(self.predicate)}")
        printer.print_op_attributes(self.attributes)


@irdl_op_definition
class ReduceOp(BodyOp):
    """A reduction combines a value over all positions of some `reduced` axes, in any order.

    %max = kernel.reduce maximumf %x over(r) : f32
    """

    name = "kernel.reduce"
    value = operand_def()
    combiner = prop_def(CombinerAttr)
    over = prop_def(ArrayAttr[AxisNameAttr])
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, combiner: CombinerAttr, value: SSAValue, over: ArrayAttr[AxisNameAttr]):
        super().__init__(
            operands=[value],
            result_types=[value.type],
            properties={"combiner": combiner, "over": over},
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = CombinerAttr(CombinerAttr.parse_parameter(parser))
        name = parser.parse_unresolved_operand()
        parser.parse_keyword("over")
        over = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: AxisNameAttr.parse_short(parser)
        )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        value = parser.resolve_operand(name, parser.parse_type())
        return cls(combiner, value, ArrayAttr(over)).with_attributes(attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data} ")
        printer.print_operand(self.value)
        printer.print_string(f" over({', '.join(axis.data for axis in self.over)})")
        self.print_types(printer, self.result.type)

    def verify_types(self) -> None:
        if self.result.type != self.value.type:
            raise VerifyException(f"cannot reduce {self.value.type} to {self.result.type}")
        verify_combiner(self.combiner, dtype_of(self.value.type))


@irdl_op_definition
class AtOp(BodyOp):
    """This op is a gather: it gives a value with one `reduced` axis at a position from data.

    %row = kernel.at %table[r = %position] : f32, i32
    """

    name = "kernel.at"
    position = operand_def()
    value = operand_def()
    axis = prop_def(AxisNameAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, value: SSAValue, axis: AxisNameAttr, position: SSAValue):
        super().__init__(
            operands=[position, value], result_types=[value.type], properties={"axis": axis}
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value_name = parser.parse_unresolved_operand()
        with parser.in_square_brackets():
            axis = AxisNameAttr.parse_short(parser)
            parser.parse_punctuation("=")
            position_name = parser.parse_unresolved_operand()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        value = parser.resolve_operand(value_name, parser.parse_type())
        parser.parse_punctuation(",", " and the position's type")
        position = parser.resolve_operand(position_name, parser.parse_type())
        return cls(value, axis, position).with_attributes(attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.value)
        with printer.in_square_brackets():
            printer.print_string(f"{self.axis.data} = ")
            printer.print_operand(self.position)
        self.print_types(printer, self.value.type, self.position.type)

    def verify_types(self) -> None:
        _verify_position_type(self.position.type, "a position")
        if self.result.type != self.value.type:
            raise VerifyException(f"cannot give {self.result.type} from {self.value.type}")


@irdl_op_definition
class YieldOp(BodyOp):
    """A yield ends a region. The custom syntax leaves it out of the region that holds the stores."""

    name = "kernel.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())
    assembly_format = "attr-dict ($values^ `:` type($values))?"

    def __init__(self, *values: SSAValue):
        super().__init__(operands=[values])

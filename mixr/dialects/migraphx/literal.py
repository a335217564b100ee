"""`migraphx.literal`, the dialect's constant."""

from typing import Any, Self

from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, TensorType
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.algebra.index import Predicate, packed_strides
from mixr.algebra.scalar import Scalar
from mixr.algebra.sizes import is_symbolic
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import TensorOp, parse_type, require
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import Exact
from mixr.dialects.migraphx.values import Array, widen
from mixr.dialects.syntax import dtype_of, is_splat, print_settings, type_of
from mixr.dtypes import DType
from mixr.support.lazy_numpy import np


@irdl_op_definition
class LiteralOp(TensorOp, ElementLowering):
    """A constant. A splat fills any shape; other values are in logical row-major order."""

    name = "migraphx.literal"
    value = prop_def(DenseIntOrFPElementsAttr)
    traits = traits_def(Exact())

    @staticmethod
    def of(values: Any, dtype: DType) -> "LiteralOp":
        """Build a literal of the values' shape. One number has the shape (1,)."""
        array = np.atleast_1d(np.asarray(values)).astype(dtype.numpy)
        if dtype.bits < 8 and not dtype.is_float:
            array = array.astype(np.int8)  # The attribute holds each sign-extended to a byte.
        tensor = TensorType(type_of(dtype), array.shape)
        dense = DenseIntOrFPElementsAttr(tensor, BytesAttr(array.tobytes()))
        return LiteralOp.build_inferred([], Shaped.of(array.shape, dtype), value=dense)

    @staticmethod
    def fill(type: Shaped, value: float) -> "LiteralOp":
        """Build a splat of any shape."""
        return LiteralOp.make([], [type], value=LiteralOp.of(value, type.dtype).value)

    @property
    def is_splat(self) -> bool:
        return bool(len(self.value)) and is_splat(self.value)

    @property
    def array(self) -> Array:
        """The values. A splat has stride 0, and length 1 along its symbolic axes."""
        data = np.frombuffer(self.value.data.data, np.uint8)
        data = (data & (1 << min(self.type.dtype.bits, 8)) - 1).view(self.type.dtype.numpy)
        if self.is_splat:
            shape = [1 if is_symbolic(n) else n for n in self.type.shape]
            return np.broadcast_to(data[:1].reshape(()), shape)
        return data.reshape(self.type.shape)

    @property
    def distinct(self) -> Array:
        """The values, but just one element of a splat, however large."""
        return array if any((array := self.array).strides) else array.flat[:1]

    def infer(self) -> Shaped:
        given, wanted = dtype_of(self.value.get_element_type()), self.type.dtype
        require(
            (given.stored, given.bits) == (wanted.stored, wanted.bits),
            f"holds {given} values, but its result is declared as {self.type.brief}",
        )
        if not self.is_splat:
            require(
                tuple(self.value.get_shape()) == self.type.shape,
                f"holds a {self.value.type}, but its result is declared as {self.type.brief}",
            )
            axes = zip(self.type.shape, self.type.strides, packed_strides(self.type.shape))
            require(
                all(n <= 1 or stride == packed for n, stride, packed in axes),
                f"lists its values, so its strides must be packed and row-major, unlike {self.type}",
            )
        return self.type

    def evaluate(self) -> Array:
        stored = self.array
        if stored.size and not any(stored.strides):
            stored = np.asarray(stored.flat[0])
        return np.broadcast_to(widen(stored, self.type.dtype), self.type.shape)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        return source.read_literal(self, at, when)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_attribute)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        if len(values) == 1:
            settings["value"] = values[0]
        else:  # The older form has the value among the attributes, and a function type.
            for mark in "(", ")", "->":
                parser.parse_punctuation(mark)
        return cls.make([], [parse_type(parser)], **settings)

    def print(self, printer: Printer) -> None:
        with printer.in_parens():
            printer.print_attribute(self.value)
        print_settings(printer, self.attributes)
        printer.print_string(" : ")
        self.type.print_parameters(printer)

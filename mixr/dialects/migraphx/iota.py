"""`migraphx.iota` and `migraphx.dim`, from which masks and indices are computed without a table."""

from typing import Self

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.algebra import sizes
from mixr.algebra.hints import hint
from mixr.algebra.index import ZERO, Expr, Predicate
from mixr.algebra.scalar import Index, Scalar, cast, constant
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import AnySize, TensorOp, normalize_axis, parse_type, require
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import Exact
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import attr_value, print_settings
from mixr.dtypes import i32, i64
from mixr.support.lazy_numpy import np


class PositionOp(TensorOp, ElementLowering):
    """An op without operands, whose every element is an index. The declared result gives the shape."""

    traits = traits_def(Exact())

    @property
    def extreme(self) -> int:
        """This is the element that lies farthest from 0."""
        raise NotImplementedError

    def to_index(self, at: Coordinates) -> Expr:
        """Return the element `at`."""
        raise NotImplementedError

    def infer(self) -> Shaped:
        type, extreme = self.type, self.extreme
        is_wide = not type.dtype.is_float and type.dtype.bits >= 32
        require(is_wide, f"gives integers of 32 or 64 bits, but is declared as {type.brief}")
        low, high = map(int, type.dtype.limits)
        is_outside = sizes.is_below(high, extreme) or sizes.is_below(extreme, low)
        require(not is_outside, f"cannot count to {extreme} in {type.dtype}")
        return type

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        counted = i32 if hint(sizes.bound_magnitude(self.extreme)) < 2**31 else i64
        return cast(Index(counted, self.to_index(at)), self.type.dtype.computed)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.make([], [parse_type(parser)], **settings)

    def print(self, printer: Printer) -> None:
        print_settings(printer, {**self.attributes, **self.properties})
        printer.print_string(" : ")
        self.type.print_parameters(printer)


@irdl_op_definition
class IotaOp(PositionOp):
    """Each element is its own coordinate along `axis`."""

    name = "migraphx.iota"
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.type)

    @property
    def extreme(self) -> int:
        length = self.type.shape[self.along]
        return 0 if length == 0 else length - 1

    def evaluate(self) -> Array:
        shape, axis = self.type.shape, self.along
        positions = np.arange(shape[axis], dtype=self.type.dtype.numpy)
        return np.broadcast_to(positions.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)

    def to_index(self, at: Coordinates) -> Expr:
        return at[self.along]


@irdl_op_definition
class DimOp(PositionOp):
    """Each element is `size`, such as the length of an open axis."""

    name = "migraphx.dim"
    size = prop_def(AnySize)

    @property
    def extreme(self) -> int:
        return attr_value(self.size)

    def evaluate(self) -> Array:
        return np.broadcast_to(np.array(int(self.extreme), self.type.dtype.numpy), self.type.shape)

    def to_index(self, at: Coordinates) -> Expr:
        return ZERO + self.extreme

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        """A size as large as a count of elements may pass 32 bits, so it keeps its declared width."""
        if not sizes.is_symbolic(self.extreme):
            return constant(self.type.dtype.computed, self.extreme)
        if self.type.dtype.bits == 64 and sizes.find_degree(self.extreme) > 1:
            return Index(i64, self.to_index(at))
        return super().lower_element(source, at, when)

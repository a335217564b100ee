"""`migraphx.iota`, from which masks are computed without a table of positions."""

from typing import Self

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mixr.algebra.hints import hint
from mixr.algebra.index import Predicate
from mixr.algebra.scalar import Index, Scalar, cast
from mixr.dialects.interfaces import Coordinates, ElementLowering, ElementSource
from mixr.dialects.migraphx.base import TensorOp, normalize_axis, parse_type, require
from mixr.dialects.migraphx.shaped import Shaped
from mixr.dialects.migraphx.traits import Exact
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import print_settings
from mixr.dtypes import i32, i64
from mixr.support.lazy_numpy import np


@irdl_op_definition
class IotaOp(TensorOp, ElementLowering):
    """Each element is its own coordinate along `axis`. The declared result gives the shape."""

    name = "migraphx.iota"
    axis = prop_def(IntegerAttr)
    traits = traits_def(Exact())

    @property
    def along(self) -> int:
        return normalize_axis(self.axis, self.type)

    def infer(self) -> Shaped:
        type, last = self.type, self.type.shape[self.along] - 1
        is_wide = not type.dtype.is_float and type.dtype.bits >= 32
        require(is_wide, f"gives integers of 32 or 64 bits, but is declared as {type.brief}")
        require(hint(last) <= type.dtype.limits[1], f"cannot count to {last} in {type.dtype}")
        return type

    def evaluate(self) -> Array:
        shape, axis = self.type.shape, self.along
        positions = np.arange(shape[axis], dtype=self.type.dtype.numpy)
        return np.broadcast_to(positions.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)

    def lower_element(self, source: ElementSource, at: Coordinates, when: Predicate) -> Scalar:
        counted = i32 if hint(self.type.shape[self.along]) <= 2**31 else i64
        return cast(Index(counted, at[self.along]), self.type.dtype.computed)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.make([], [parse_type(parser)], **settings)

    def print(self, printer: Printer) -> None:
        print_settings(printer, {**self.attributes, **self.properties})
        printer.print_string(" : ")
        self.type.print_parameters(printer)
